#include "runtime/driver.h"

#include <cuda.h>

#include <map>
#include <stdexcept>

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

bool launch_by_driver(const Context& context, const void* kernel, const Shape& shape, void** arguments) {
  static const auto id_of = SPCONV_DRIVER_FUNCTION(cuCtxGetId, 12000);
  static const auto launch_kernel = SPCONV_DRIVER_FUNCTION(cuLaunchKernelEx, 12000);
  unsigned long long current = 0;  // which no later context has, even at the same address
  if (id_of == nullptr || launch_kernel == nullptr || id_of(nullptr, &current) != CUDA_SUCCESS) return false;
  thread_local std::map<std::pair<const void*, unsigned long long>, CUfunction> functions;
  CUfunction& function = functions[{kernel, current}];
  if (function == nullptr) check(cudaGetFuncBySymbol(&function, kernel));

  CUlaunchConfig config{};
  config.gridDimX = static_cast<unsigned>(shape.blocks);
  config.blockDimX = shape.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shape.shared_bytes;
  config.hStream = context.stream();
  CUlaunchAttribute attributes[2]{};
  config.attrs = attributes;
  if (shape.cooperative) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[config.numAttrs++].value.cooperative = 1;
  }
  // Only the code with wgmma has the instruction of wait_for_earlier_kernels. A graph gains nothing by it.
  if (real_device_of(context).has_wgmma && !is_capturing(context)) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  return launch_kernel(&config, function, arguments, nullptr) == CUDA_SUCCESS;
}

int stream_multiprocessors(const Context& context) {
#if CUDA_VERSION >= 12040
  static const auto green_context_of = SPCONV_DRIVER_FUNCTION(cuStreamGetGreenCtx, 12040);
  static const auto resource_of = SPCONV_DRIVER_FUNCTION(cuGreenCtxGetDevResource, 12040);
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
