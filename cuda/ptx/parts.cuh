// fp32 on bf16 tensor cores (sm_90a).
//
// Three bf16 parts hold the 24 bits of an fp32 number, down to 2^-133. Of the nine products of two numbers' parts, the
// three smallest lie below fp32's rounding, which leaves six.
#pragma once

#include "ptx/wgmma.cuh"

namespace spconv::cuda {

enum Part { kHigh, kMiddle, kLow, kParts };

// The parts of two numbers, as pairs of bf16.
//
// Cutting towards zero gives all parts the number's sign, and saturating leaves an infinity in the low part alone,
// which meets only high parts. So an infinity is never multiplied by a part that happens to be zero or of the other
// sign, and gives NaN only where fp32 would.
__device__ __forceinline__ void split_pair(float first, float second, uint32_t& high, uint32_t& middle, uint32_t& low) {
  const auto take = [&](uint32_t& part) {
    asm("cvt.rz.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(part) : "f"(second), "f"(first));
    first -= __uint_as_float(part << 16);
    second -= __uint_as_float(part & 0xffff0000U);
  };
  take(high);
  take(middle);
  low = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

// totals += a b, over kSteps steps of 16. `a` is in registers, and b(step, part) describes b in shared memory.
//
// Tensor cores truncate when they add, so the error of a sum that they keep grows with its length. They keep only this
// short one, in `sums`, smallest products first, and ordinary additions take it from there.
//
// It waits for the products: across a loop's turn, the assembler would reuse the registers of `a` while they are read.
template <bool kTransposed, int kSteps, int kTiles, class Describe>
__device__ __forceinline__ void multiply_parts(float (&totals)[kTiles][4], float (&sums)[kTiles][4],
                                               uint32_t (&a)[kSteps][kParts][4], const Describe& b) {
  constexpr Part kOrder[][2] = {{kLow, kHigh},    {kHigh, kLow},    {kMiddle, kMiddle},
                                {kMiddle, kHigh}, {kHigh, kMiddle}, {kHigh, kHigh}};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) pin(a[step]);
  pin(sums);
  begin_wgmmas();
#pragma unroll
  for (int i = 0; i < 6 * kSteps; ++i) {
    const int step = i % kSteps;
    wgmma<BFloat16, kTransposed>(sums, a[step][kOrder[i / kSteps][0]], b(step, kOrder[i / kSteps][1]), i > 0);
  }
  commit_wgmmas();
  wait_for_wgmmas<0>();
  pin(sums);
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
}

}  // namespace spconv::cuda
