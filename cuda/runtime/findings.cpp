// The pinned memory that kernels write their findings to.
#include <algorithm>
#include <chrono>
#include <mutex>
#include <stdexcept>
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

bool arrived(const Findings* findings) { return __atomic_load_n(&findings->distinct_sites, __ATOMIC_ACQUIRE) >= 0; }

cudaError_t stream_status(int device, Stream stream) {
  int current = 0;
  check(cudaGetDevice(&current));
  check(cudaSetDevice(device));  // the default stream is the current device's
  const cudaError_t status = cudaStreamQuery(stream);
  if (status == cudaErrorNotReady) cudaGetLastError();
  check(cudaSetDevice(current));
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
  constexpr std::chrono::milliseconds kPatience(2);
  // After a fault anywhere on the device the kernel never runs, so the stream is asked now and then.
  for (auto asked = Clock::now(); !arrived(&findings);) {
    if (Clock::now() - asked < kPatience) continue;
    const cudaError_t status = stream_status(device, stream);
    if (status != cudaErrorNotReady) {
      check(status);
      if (!arrived(&findings)) throw std::runtime_error("spconv's index kernel ended without a report");
    }
    asked = Clock::now();
  }
}

}  // namespace spconv::cuda
