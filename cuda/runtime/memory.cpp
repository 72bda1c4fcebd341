#include "cuda_entry.h"
#include "runtime/launch.h"

namespace spconv::cuda {

std::shared_ptr<void> allocate(const Context& context, size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes == 0 ? 1 : bytes, context.stream()));
  return {memory, [stream = context.stream()](void* released) { cudaFreeAsync(released, stream); }};
}

void wait_for_stream(const Context& context, Stream other) {
  require_not_capturing(context);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  cudaError_t status = cudaEventRecord(event, other);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(context.stream(), event);
  cudaEventDestroy(event);
  check(status);
}

void fill_bytes(const Context& context, void* target, int value, size_t bytes) {
  check(cudaMemsetAsync(target, value, bytes, context.stream()));
}

void copy_bytes(const Context& context, void* target, const void* source, size_t bytes) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, context.stream()));
}

void copy_to_host(const Context& context, void* target, const void* source, size_t bytes) {
  require_not_capturing(context);
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, context.stream()));
  check(cudaStreamSynchronize(context.stream()));
}

}  // namespace spconv::cuda
