// The pinned memory that kernels write their findings to.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "report.h"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::Findings;

namespace {
struct Pool {
  std::mutex mutex;
  std::vector<Findings*> free;
  std::vector<Findings*> pending;  // released before their kernel wrote to them
};

Pool& pool() {
  static auto* const instance = new Pool;  // outlives the static objects that may hold sites
  return *instance;
}

bool arrived(const Findings* findings) {
  return reinterpret_cast<const std::atomic<int64_t>&>(findings->distinct_sites).load(std::memory_order_acquire) >= 0;
}

cudaError_t stream_status(int device, Stream stream) {
  int current = 0;
  check(cudaGetDevice(&current));
  // The default stream is the current device's. Setting the same device again would leave a green context.
  if (current != device) check(cudaSetDevice(device));
  const cudaError_t status = cudaStreamQuery(stream);
  if (status == cudaErrorNotReady) cudaGetLastError();
  if (current != device) check(cudaSetDevice(current));
  return status;
}
}  // namespace

Findings* take_findings() {
  auto& [mutex, free, pending] = pool();
  const std::lock_guard lock(mutex);
  if (free.empty()) {
    const auto done = std::partition(pending.begin(), pending.end(), [](Findings* slot) { return !arrived(slot); });
    free.assign(done, pending.end());
    pending.erase(done, pending.end());
  }
  if (free.empty()) {
    constexpr int kSlots = 128;
    void* page = nullptr;
    check(cudaHostAlloc(&page, kSlots * sizeof(Findings), cudaHostAllocPortable | cudaHostAllocMapped));
    for (int i = 0; i < kSlots; ++i) free.push_back(static_cast<Findings*>(page) + i);
  }
  Findings* findings = free.back();
  free.pop_back();
  return findings;
}

void release_findings(Findings* findings, bool pending) {
  const std::lock_guard lock(pool().mutex);
  (pending && !arrived(findings) ? pool().pending : pool().free).push_back(findings);
}

void wait_for_findings(const Findings& findings, int device, Stream stream) {
  if (arrived(&findings)) return;
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kFirstQuery(50), kBetweenQueries(2000), kSpin(1000);
  const auto start = Clock::now();
  // The stream is asked soon, because a driver that batches launches, as WSL2's does, holds them back until then; and
  // again now and then, because after a fault anywhere on the device the kernel never runs.
  for (auto next_query = start + kFirstQuery; !arrived(&findings);) {
    const auto now = Clock::now();
    if (now - start > kSpin) std::this_thread::yield();
    if (now < next_query) continue;
    const cudaError_t status = stream_status(device, stream);
    if (status != cudaErrorNotReady) {
      check(status);
      if (!arrived(&findings)) throw std::runtime_error("spconv's index kernel ended without a report");
    }
    next_query = now + kBetweenQueries;
  }
}

}  // namespace spconv::cuda
