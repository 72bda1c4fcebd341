// Steps of a network that compute each row from itself. Arrays are aligned to 16 bytes, and sums are in fp32.
#pragma once

#include "portable/portable.h"
#include "spconv/context.h"

namespace spconv::detail {

struct Features {
  const void* data;
  DType dtype;  // not fp64
  Rows rows;
  int channels;
};

enum class Activation { kGelu, kGeluTanh, kSilu, kLeakyRelu, kSigmoid };

// Only a leaky ReLU has a slope.
void activate(const Context& context, const Features& x, Activation function, float slope, void* y);

// `scale` and `shift` are [channels], or null.
void layer_norm(const Context& context, const Features& x, const float* scale, const float* shift, float epsilon,
                void* y);

// Each of y's channels, whose number divides x's, is the sum of a run of adjacent ones.
void sum_channels(const Context& context, const Features& x, int channels, void* y);

}  // namespace spconv::detail
