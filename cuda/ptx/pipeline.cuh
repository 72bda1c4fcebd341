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
constexpr int kRegisterFile = 65536;

// setmaxnreg: a whole warpgroup changes its registers for each thread, within what its block was launched with.
template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Orders ordinary accesses to shared memory, cp.async's too, before those of wgmma and TMA.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void synchronize_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers * kWarpgroup) : "memory");
}

// TMA: adjacent bytes. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void tma_copy(uint32_t target, const void* source, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// TMA: a box of a three-dimensional tensor, swizzled as its map says.
__device__ __forceinline__ void tma_copy_box(uint32_t target, const void* tensor_map, int inner, int middle, int outer,
                                             uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(target),
      "l"(tensor_map), "r"(inner), "r"(middle), "r"(outer), "r"(barrier)
      : "memory");
}

// Who reports that a slot has been read. Where only wgmma reads it, one lane speaks for its warp. Threads that load
// from it each speak for themselves, so that racecheck can follow the order.
enum class Readers { kWarps, kThreads };

// Slots of shared memory that writers fill and readers empty, in turn, with an mbarrier for each of the two. Each
// thread keeps its own place in the ring.
template <int kSlots, int kSlotBytes, Readers kReaders>
class Ring {
 public:
  static_assert(kSlots >= 2 && kSlotBytes % 16 == 0);
  static constexpr int kSlotsBytes = kSlots * kSlotBytes;
  static constexpr int kBytes = kSlotsBytes + kSlots * 16;

  // Whole warps call this. Through uniform(), the compiler cannot work the address out anew for every slot, which takes
  // a role longer than all its other bookkeeping.
  __device__ explicit Ring(uint32_t base) : base_(uniform(base)) {}

  __device__ uint32_t first_address() const { return base_; }
  __device__ uint32_t address() const { return base_ + slot_ * kSlotBytes; }

  __device__ void advance() {
    if (++slot_ == kSlots) {
      slot_ = 0;
      phase_ ^= 1;
    }
  }

  // One thread, before the block synchronizes. Both counts are of threads.
  __device__ void initialize(int writers, int readers) const {
    const int arrivals = kReaders == Readers::kWarps ? readers / 32 : readers;
    for (int slot = 0; slot < kSlots; ++slot) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full(slot)), "r"(writers) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(slot)), "r"(arrivals) : "memory");
    }
    fence_async_proxy();
  }

  // Writer: the next slot, once its readers have left.
  __device__ uint32_t acquire() const {
    wait(empty(slot_), phase_ ^ 1);
    return address();
  }

  // Writer: has done its part.
  __device__ void publish() {
    arrive(full(slot_));
    advance();
  }

  // Writer: has done its part when the cp.async copies that it has begun are complete.
  __device__ void publish_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full(slot_)) : "memory");
    advance();
  }

  // Writer: has done its part when the TMA copies that copy(barrier) begins have brought `bytes`.
  template <class Copy>
  __device__ void publish_tma(int bytes, const Copy& copy) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(slot_)), "r"(bytes) : "memory");
    copy(full(slot_));
    advance();
  }

  // Reading warp: the next slot, once it is full.
  __device__ uint32_t receive() const {
    wait(full(slot_), phase_);
    return address();
  }

  // Reading warp: has done with the slot just received.
  __device__ void leave() {
    arrive_as_reader(empty(slot_));
    advance();
  }

  // Reading warp, whose wgmmas read on after it has moved: holds the slot just received, and releases the one before.
  __device__ void hold() {
    release();
    held_ = slot_;
    advance();
  }

  __device__ void release() {
    if (held_ >= 0) arrive_as_reader(empty(held_));
    held_ = -1;
  }

 private:
  __device__ uint32_t full(int slot) const { return base_ + kSlotsBytes + 16 * slot; }
  __device__ uint32_t empty(int slot) const { return full(slot) + 8; }

  __device__ static void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  __device__ static void arrive_as_reader(uint32_t barrier) {
    if (kReaders == Readers::kThreads) return arrive(barrier);
    __syncwarp();
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier)
        : "memory");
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

// The block's shared memory: as many stages as fit, the ring of sources, and scratch space.
template <int kStageBytes, int kSourceBytes, Readers kStageReaders = Readers::kWarps, int kScratchBytes = 0>
struct Pipeline {
  static constexpr int kAlignment = 1024;    // of a swizzled panel
  static constexpr int kStaticBytes = 2048;  // that a kernel may declare besides
  static constexpr int kFitting = (214 * 1024 - kScratchBytes) / kStageBytes;
  static constexpr int kStages = kFitting < 8 ? kFitting : 8;
  using Stages = Ring<kStages, kStageBytes, kStageReaders>;
  using Sources = Ring<8, kSourceBytes, Readers::kThreads>;
  static constexpr int kSourcesOffset = detail::round_up(Stages::kBytes, 128);
  static constexpr int kScratchOffset = kSourcesOffset + detail::round_up(Sources::kBytes, 128);
  static constexpr int kSharedBytes = kAlignment + kScratchOffset + kScratchBytes;
  static_assert(kStageBytes % kAlignment == 0);
  static_assert(kSharedBytes + kStaticBytes <= 227 * 1024, "the most that a block has on Hopper");

  // Were these to ask for more than there is, the consumers would wait for theirs for ever.
  static constexpr int kConsumerRegisters = 200;
  static constexpr int kGathererRegisters = 72;
  static constexpr int kFeederRegisters = 40;
  static_assert((kConsumers * kConsumerRegisters + kGathererRegisters + kFeederRegisters) * kWarpgroup ==
                kRegisterFile);

  Stages stages;
  Sources sources;
  uint32_t scratch;

  // `tma_writers` threads add to each stage besides the gatherers. The block synchronizes before run().
  __device__ Pipeline(const void* shared, int tma_writers)
      : stages(detail::round_up(shared_address(shared), kAlignment)),
        sources(stages.first_address() + kSourcesOffset),
        scratch(stages.first_address() + kScratchOffset) {
    if (threadIdx.x == 0) stages.initialize(kWarpgroup + tma_writers, kConsumers * kWarpgroup);
    if (threadIdx.x == 32) sources.initialize(1, kWarpgroup);
  }

  // Gives each warpgroup its role, and the registers for it. feed(warp) runs in one thread of each of the last four
  // warps.
  template <class Consume, class Gather, class Feed>
  __device__ __forceinline__ void run(const Consume& consume, const Gather& gather, const Feed& feed) {
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4 * kConsumers) {
      take_registers<kConsumerRegisters>();
      consume(warp / 4);
    } else if (warp < 4 * kConsumers + 4) {
      give_registers<kGathererRegisters>();
      gather();
      asm volatile("cp.async.wait_all;" ::: "memory");  // a thread may not exit under its own copies
    } else {
      give_registers<kFeederRegisters>();
      if (threadIdx.x % 32 == 0) feed(warp % 4);
    }
  }
};

}  // namespace spconv::cuda
