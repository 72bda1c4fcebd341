// The arithmetic of int8's epilogue. Both devices take it from here, so that they give the same bits.
#pragma once

#include "portable/affine.h"

namespace spconv::detail {

constexpr int kInt8Channels = 16;  // widths are multiples of this
constexpr int kInt8Limit = 127;

// What int8 adds to an Epilogue, whose scale and shift are the weight's scales and the bias.
struct Int8Scales {
  float input = 1;
  float residual = 0;             // 0 if the residual has `dtype`
  float output_reciprocal = 0;    // likewise
  DType dtype = DType::kFloat32;  // of whatever is not int8
};

SPCONV_HD float scaled_sum(int32_t sum, float scale, float shift) {
  return fmaf(static_cast<float>(sum), scale, shift);
}

SPCONV_HD float with_residual(float value, int residual, float scale) {
  return fmaf(static_cast<float>(residual), scale, value);
}

// Keeps NaN, as fmaxf would not.
SPCONV_HD float at_least(float value, float lowest) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(lowest));
  return value;
#else
  return value <= lowest ? lowest : value;
#endif
}

// Four int8 values, the first in the lowest byte. A `lowest` of 0 applies a ReLU.
SPCONV_HD uint32_t quantized(const float (&values)[4], float reciprocal, float lowest = -kInt8Limit) {
  float steps[4];
  SPCONV_UNROLL
  for (int i = 0; i < 4; ++i) steps[i] = at_least(values[i] * reciprocal, lowest);
  uint32_t word = 0;
#ifdef __CUDA_ARCH__
  SPCONV_UNROLL
  for (int i = 2; i >= 0; i -= 2) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(steps[i + 1])), "r"(__float2int_rn(steps[i])));
  }
#else
  for (int i = 0; i < 4; ++i) {
    const int step = std::isnan(steps[i]) ? 0 : steps[i] < kInt8Limit ? static_cast<int>(rintf(steps[i])) : kInt8Limit;
    word |= (step & 0xffU) << 8 * i;
  }
#endif
  return word;
}

}  // namespace spconv::detail
