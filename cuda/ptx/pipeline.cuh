// The skeleton of the warp-specialised kernels (sm_90a).
//
// Two consumer warpgroups multiply stages that a third gathers. The row numbers that it gathers by come through a
// ring of their own, fed by one thread of a fourth: loaded in the ordinary way they would queue behind the gathers,
// and every stage would wait out a full trip to memory.
#pragma once

#include "portable/portable.h"
#include "ptx/copy.cuh"
#include "ptx/warp.cuh"

namespace spconv::cuda {

constexpr int kWarpgroup = 128;
constexpr int kConsumers = 2;
constexpr int kPipelineThreads = (kConsumers + 2) * kWarpgroup;

// Orders ordinary accesses to shared memory, cp.async's too, before those of wgmma and the bulk copy engine.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void synchronize_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers * kWarpgroup) : "memory");
}

__device__ __forceinline__ void copy_bulk(uint32_t target, const void* source, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// A box of a three-dimensional tensor.
__device__ __forceinline__ void copy_box(uint32_t target, const void* tensor_map, int inner, int middle, int outer,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(target),
      "l"(tensor_map), "r"(inner), "r"(middle), "r"(outer), "r"(barrier)
      : "memory");
}

// Slots of shared memory that writers fill and readers empty, in turn. Each thread keeps its own place in the ring.
template <int kSlots, int kSlotBytes>
class Ring {
 public:
  static constexpr int kBytes = kSlots * (kSlotBytes + 16);

  __device__ explicit Ring(uint32_t base) : base_(base) {}

  // One thread, before the block synchronizes.
  __device__ void initialize(int writers, int readers) const {
    for (int slot = 0; slot < kSlots; ++slot) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full(slot)), "r"(writers) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(slot)), "r"(readers) : "memory");
    }
    fence_async_proxy();
  }

  // Writer: the next slot, once its readers have left.
  __device__ uint32_t acquire() const {
    wait(empty(slot_), phase_ ^ 1);
    return base_ + slot_ * kSlotBytes;
  }

  // Writer: has done its part when the asynchronous copies that it has begun are complete.
  __device__ void publish_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full(slot_)) : "memory");
    advance();
  }

  // Writer: has done its part when the bulk copies that copy(barrier) begins have brought `bytes`.
  template <class Copy>
  __device__ void publish_bulk(int bytes, const Copy& copy) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(slot_)), "r"(bytes) : "memory");
    copy(full(slot_));
    advance();
  }

  // Reader: the next slot, once it is full.
  __device__ uint32_t receive() const {
    wait(full(slot_), phase_);
    return base_ + slot_ * kSlotBytes;
  }

  // Reader: has done with the slot just received.
  __device__ void leave() {
    arrive(empty(slot_));
    advance();
  }

  // Reading warp, whose wgmmas read on after it has moved: holds the slot just received, and releases the one before.
  __device__ void hold() {
    release();
    held_ = slot_;
    advance();
  }

  __device__ void release() {
    __syncwarp();
    if (held_ >= 0 && threadIdx.x % 32 == 0) arrive(empty(held_));
    held_ = -1;
  }

 private:
  __device__ uint32_t full(int slot) const { return base_ + kSlots * kSlotBytes + 16 * slot; }
  __device__ uint32_t empty(int slot) const { return full(slot) + 8; }

  __device__ void advance() {
    if (++slot_ == kSlots) {
      slot_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ static void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  __device__ static void wait(uint32_t barrier, int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            barrier),
        "r"(phase)
        : "memory");
  }

  uint32_t base_;
  int slot_ = 0;
  int phase_ = 0;
  int held_ = -1;
};

template <int kStageBytes, int kSourceBytes>
struct Pipeline {
  static constexpr int kAlignment = 1024;
  static constexpr int kFitting = 214 * 1024 / kStageBytes;
  static_assert(kStageBytes % kAlignment == 0);
  using Stages = Ring<(kFitting < 8 ? kFitting : 8), kStageBytes>;
  using Sources = Ring<8, kSourceBytes>;
  static constexpr int kSourcesOffset = detail::round_up(Stages::kBytes, 128);
  static constexpr int kSharedBytes = kAlignment + kSourcesOffset + Sources::kBytes;

  Stages stages;
  Sources sources;

  // `bulk_writers` threads add to each stage besides the gatherers. The block synchronizes before run().
  __device__ Pipeline(const void* shared, int bulk_writers)
      : stages(detail::round_up(shared_address(shared), kAlignment)),
        sources(detail::round_up(shared_address(shared), kAlignment) + kSourcesOffset) {
    if (threadIdx.x == 0) stages.initialize(kWarpgroup + bulk_writers, kConsumers * kWarpgroup / 32);
    if (threadIdx.x == 32) sources.initialize(1, kWarpgroup);
  }

  // Gives each warpgroup its role, and the registers for it. feed(warp) runs in one thread of each of the last four
  // warps.
  template <class Consume, class Gather, class Feed>
  __device__ __forceinline__ void run(const Consume& consume, const Gather& gather, const Feed& feed) {
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4 * kConsumers) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
      consume(warp / 4);
    } else if (warp < 4 * kConsumers + 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
      gather();
      asm volatile("cp.async.wait_all;" ::: "memory");  // a thread may not exit under its own copies
    } else {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (threadIdx.x % 32 == 0) feed(warp % 4);
    }
  }
};

}  // namespace spconv::cuda
