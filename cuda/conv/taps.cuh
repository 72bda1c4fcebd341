// The taps that a tile of rows uses.
#pragma once

#include "conv/problem.h"
#include "ptx/warp.cuh"

namespace spconv::cuda {

__device__ __forceinline__ int count_taps(const GatherGemm& problem, uint32_t mask) {
  const int up_to_last = (32 - __clz(mask)) * problem.taps_per_bit;  // the last bit may stand for fewer than the others
  return __popc(mask) * problem.taps_per_bit - max(up_to_last - problem.taps, 0);
}

// Walks a mask's taps in ascending order.
class TapWalk {
 public:
  __device__ explicit TapWalk(uint32_t mask) : rest_(mask) {}

  // Moves to the next tap; false from the end on.
  __device__ bool next(const GatherGemm& problem) {
    if (++tap_ < end_) return true;
    if (rest_ == 0) return false;
    tap_ = (__ffs(rest_) - 1) * problem.taps_per_bit;
    end_ = min(tap_ + problem.taps_per_bit, problem.taps);
    rest_ &= rest_ - 1;
    return true;
  }

  __device__ int tap() const { return tap_; }

 private:
  uint32_t rest_;
  int tap_ = 0;
  int end_ = 0;
};

// The same walk without the taps' numbers, which are slow to find, for a whole warp.
class TapCount {
 public:
  __device__ TapCount(const GatherGemm& problem, uint32_t mask)
      : rest_(uniform(mask)), left_(uniform(count_taps(problem, mask))) {}

  __device__ bool next(const GatherGemm& problem) {
    if (--left_in_bit_ <= 0) {
      bit_ = rest_ & -rest_;
      rest_ ^= bit_;
      left_in_bit_ = problem.taps_per_bit;
    }
    return left_-- > 0;
  }

  __device__ bool is_in(uint32_t mask) const { return (mask & bit_) != 0; }

 private:
  uint32_t rest_;
  uint32_t bit_ = 0;
  int left_;
  int left_in_bit_ = 0;
};

}  // namespace spconv::cuda
