#include <mutex>
#include <set>

#include "cuda_entry.h"
#include "runtime/launch.h"

namespace spconv::cuda {

cudaError_t order_after(Stream waiting, Stream other) {
  cudaEvent_t event = nullptr;
  cudaError_t status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (status != cudaSuccess) return status;
  status = cudaEventRecord(event, other);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(waiting, event);
  cudaEventDestroy(event);
  return status;
}

namespace {
struct Release {
  Stream owner;
  std::set<Stream> users;

  void operator()(void* memory) const {
    for (Stream user : users) order_after(owner, user);
    cudaFreeAsync(memory, owner);
  }
};
}  // namespace

std::shared_ptr<void> allocate(const Context& context, size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes == 0 ? 1 : bytes, context.stream()));
  return {memory, Release{context.stream(), {}}};
}

void record_use(const Context& context, const std::shared_ptr<void>& memory) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (auto* release = std::get_deleter<Release>(memory)) release->users.insert(context.stream());
}

void wait_for_stream(const Context& context, Stream other) { check(order_after(context.stream(), other)); }

void fill_bytes(const Context& context, void* target, int value, size_t bytes) {
  check(cudaMemsetAsync(target, value, bytes, context.stream()));
}

void copy_bytes(const Context& context, void* target, const void* source, size_t bytes) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, context.stream()));
}

void copy_to_host(const Context& context, void* target, const void* source, size_t bytes) {
  require_not_capturing(context);
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, context.stream()));
  synchronize(context);
}

void synchronize(const Context& context) { check(cudaStreamSynchronize(context.stream())); }

}  // namespace spconv::cuda
