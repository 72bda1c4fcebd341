// Convolution in int8, for inference. An int8 value q with a scale s stands for q * s.
//
// Arrays are contiguous, aligned to 16 bytes and on the context's device. A scale is positive, and both it and its
// reciprocal are normal numbers. Every result has the same bits on the CPU and on a GPU, NaN's aside.
#pragma once

#include <optional>

#include "spconv/convolution.h"

namespace spconv {

// y = relu(sum * (input_scale * weight_scale) + bias + residual), in fp32 with each product fused into its addition.
// The residual and y are int8 if they have a scale, and otherwise of the convolution's dtype.
struct Int8Epilogue {
  float input_scale = 1;
  const float* weight_scale = nullptr;  // [out_channels]
  const float* bias = nullptr;          // likewise; optional
  const void* residual = nullptr;       // optional
  std::optional<float> residual_scale;
  bool relu = false;
  std::optional<float> output_scale;
};

// Sums exactly, in int32. The weight is [out_channels, taps, in_channels], both widths are multiples of 16, and there
// are no groups. A GPU needs compute capability 8.0.
void convolve_int8(const Context& context, const Convolution& conv, const int8_t* x, const int8_t* weight, void* y,
                   const Int8Epilogue& epilogue);

// A matrix in fp16, bf16 or fp32, and its like in int8.
struct Quantization {
  int64_t rows = 0;
  int channels = 0;
  DType dtype = DType::kFloat32;
  float scale = 1;
  const int32_t* count = nullptr;  // as Sites::count; optional
};

// y = x * (1 / scale), rounded to nearest with ties to even, and clamped to [-127, 127]. NaN gives 0.
void quantize(const Context& context, const Quantization& matrix, const void* x, int8_t* y);
void dequantize(const Context& context, const Quantization& matrix, const int8_t* x, void* y);

}  // namespace spconv
