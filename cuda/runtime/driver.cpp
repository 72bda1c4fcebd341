#include "runtime/driver.h"

#include <cuda.h>

#include <stdexcept>

#include "runtime/launch.h"

namespace spconv::cuda {

void* driver_function(const char* name, int version) {
  void* function = nullptr;
  int driver = 0, runtime = 0;
  check(cudaDriverGetVersion(&driver));
  check(cudaRuntimeGetVersion(&runtime));
  if (driver < version || runtime < version) return nullptr;
#if CUDART_VERSION >= 13000
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault));
#else
  // The runtime that is loaded is PyTorch's, which may be older than this toolkit. Before 12.5 it has only this.
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  return function;
}

int stream_multiprocessors(const Context& context) {
#if CUDA_VERSION >= 12040
  static const auto green_context_of =
      reinterpret_cast<decltype(&cuStreamGetGreenCtx)>(driver_function("cuStreamGetGreenCtx", 12040));
  static const auto resource_of =
      reinterpret_cast<decltype(&cuGreenCtxGetDevResource)>(driver_function("cuGreenCtxGetDevResource", 12040));
  CUgreenCtx green = nullptr;
  // A thread that has no context yet gets an error here, and then the primary one.
  if (green_context_of != nullptr && green_context_of(context.stream(), &green) == CUDA_SUCCESS && green != nullptr) {
    CUdevResource resource{};
    if (resource_of(green, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) {
      throw std::runtime_error("CUDA error in spconv: the green context does not tell its multiprocessors");
    }
    return static_cast<int>(resource.sm.smCount);
  }
#endif
  return real_device_of(context).multiprocessors;
}

}  // namespace spconv::cuda
