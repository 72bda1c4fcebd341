// A ring of shared-memory stages between one producer warpgroup and two consumer warpgroups (compute capability 9.0).
#pragma once

#include "portable/portable.h"
#include "ptx/copy.cuh"

namespace spconv::cuda {

constexpr int kWarpgroup = 128;
constexpr int kConsumers = 2;
constexpr int kPipelineThreads = (1 + kConsumers) * kWarpgroup;

template <int kStageBytes>
class Pipeline {
 public:
  static constexpr int kAlignment = 1024;
  static constexpr int kBudget = 222 * 1024;
  static constexpr int kStages = kBudget / kStageBytes < 8 ? kBudget / kStageBytes : 8;
  static constexpr int kSharedBytes = kAlignment + kStages * (kStageBytes + 16);
  static_assert(kStageBytes % kAlignment == 0);

  // Every thread makes one, and the block synchronizes before using it.
  __device__ Pipeline(const void* shared, int tensor_copies)
      : base_(detail::round_up(shared_address(shared), kAlignment)) {
    if (threadIdx.x != 0) return;
    for (int stage = 0; stage < kStages; ++stage) {
      initialize(full(stage), kWarpgroup + tensor_copies);
      initialize(empty(stage), kConsumers * kWarpgroup / 32);
    }
    fence_async_proxy();
  }

  // Producer: returns the next stage once the consumers have left it.
  __device__ uint32_t acquire() const {
    wait(empty(stage_), phase_ ^ 1);
    return base_ + stage_ * kStageBytes;
  }

  // Producer, one thread: copies a box of a three-dimensional tensor into the acquired stage.
  __device__ void copy_box(uint32_t target, int bytes, const void* tensor_map, int inner, int middle, int outer) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(stage_)), "r"(bytes) : "memory");
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(target),
        "l"(tensor_map), "r"(inner), "r"(middle), "r"(outer), "r"(full(stage_))
        : "memory");
  }

  // Producer: the stage counts as full when every thread's copies so far have landed.
  __device__ void publish() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full(stage_)) : "memory");
    advance();
  }

  // Producer: a thread may not exit under its own copies.
  __device__ void drain() const { asm volatile("cp.async.wait_all;" ::: "memory"); }

  // Consumer: returns the next stage once it is full.
  __device__ uint32_t receive() const {
    wait(full(stage_), phase_);
    fence_async_proxy();  // cp.async wrote it through the generic proxy, and wgmma reads through the other
    return base_ + stage_ * kStageBytes;
  }

  // Consumer: moves on, holding the stage just received and releasing the one held before.
  __device__ void hold() {
    release();
    held_ = stage_;
    advance();
  }

  __device__ void release() {
    if (held_ >= 0 && threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty(held_)) : "memory");
    }
    held_ = -1;
  }

 private:
  __device__ uint32_t full(int stage) const { return base_ + kStages * kStageBytes + 16 * stage; }
  __device__ uint32_t empty(int stage) const { return full(stage) + 8; }

  __device__ void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ static void initialize(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

  __device__ static void wait(uint32_t barrier, int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            barrier),
        "r"(phase)
        : "memory");
  }

  __device__ static void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  uint32_t base_;
  int stage_ = 0;
  int phase_ = 0;
  int held_ = -1;
};

}  // namespace spconv::cuda
