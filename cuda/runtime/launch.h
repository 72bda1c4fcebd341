// Launching kernels.
#pragma once

#include <cuda_runtime.h>

#include "device.h"

namespace spconv::cuda {

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status);

bool is_capturing(const Context& context);

// Makes one stream wait for what is queued on another.
cudaError_t order_after(Stream waiting, Stream other);

// A kernel that does nothing, compiled for the same targets as all the others.
const void* probe_kernel();

struct Shape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  bool cooperative = false;  // the kernel synchronizes its whole grid
};

#ifdef __CUDACC__
// Every kernel's first statement. On Hopper a launch does not wait for the kernel before it to be complete, which
// saves the host and the device about a microsecond each, so the kernel does.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  int zero;
  asm volatile("griddepcontrol.wait; mov.b32 %0, 0;" : "=r"(zero)::"memory");
  if (zero != 0) __trap();  // without a branch, the compiler may move read-only loads ahead of the wait
#endif
}
#endif

void launch_untyped(const Context& context, const void* kernel, Shape shape, void** arguments);

// How many blocks of this kernel the whole device runs at once.
int resident_blocks(const Context& context, const void* kernel, int threads, int shared_bytes);

template <class T>
struct Exactly {
  using Type = T;
};

template <class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), const Shape& shape,
            typename Exactly<Parameters>::Type... arguments) {
  void* pointers[] = {&arguments...};
  launch_untyped(context, reinterpret_cast<const void*>(kernel), shape, pointers);
}

}  // namespace spconv::cuda
