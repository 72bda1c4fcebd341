// Rounds operands for the wgmma kernel, whose instructions read them from shared memory and would truncate them.
#include "conv/problem.h"
#include "ptx/mma.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

namespace {
constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) round_kernel(const float4* values, int64_t quads, uint4* rounded) {
  wait_for_earlier_kernels();
#if __CUDA_ARCH__ >= 800
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= quads) return;
  const float4 quad = values[i];
  rounded[i] = {round_to_tf32(quad.x), round_to_tf32(quad.y), round_to_tf32(quad.z), round_to_tf32(quad.w)};
#else
  __trap();
#endif
}
}  // namespace

Buffer<std::byte> rounded_to_tf32(const Context& context, const void* values, int64_t count) {
  Buffer<std::byte> rounded(context, count * sizeof(float));
  launch(context, round_kernel, {detail::ceil_div(count / 4, kThreads), kThreads}, static_cast<const float4*>(values),
         count / 4, reinterpret_cast<uint4*>(rounded.on(context)));
  return rounded;
}

}  // namespace spconv::cuda
