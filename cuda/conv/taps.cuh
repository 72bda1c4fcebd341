// The taps that a tile of rows uses.
#pragma once

#include "conv/problem.h"

namespace spconv::cuda {

// Walks a mask's taps in ascending order.
class TapWalk {
 public:
  __device__ explicit TapWalk(uint32_t mask) : rest_(mask) {}

  // Moves to the next tap; false from the end on.
  __device__ bool next(const GatherGemm& problem) {
    if (++tap_ < end_) return true;
    if (rest_ == 0) return false;
    bit_ = rest_ & -rest_;
    tap_ = (__ffs(rest_) - 1) * problem.taps_per_bit;
    end_ = min(tap_ + problem.taps_per_bit, problem.taps);
    rest_ ^= bit_;
    return true;
  }

  __device__ int tap() const { return tap_; }
  __device__ bool is_in(uint32_t mask) const { return (mask & bit_) != 0; }

 private:
  uint32_t rest_;
  uint32_t bit_ = 0;
  int tap_ = 0;
  int end_ = 0;
};

}  // namespace spconv::cuda
