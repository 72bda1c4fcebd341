// Convolution on tensors. The weight is [out_channels, *kernel, in_channels / groups].
#pragma once

#include <ATen/core/Tensor.h>

#include "batch_norm.h"
#include "spconv/convolution.h"

namespace spconv::pytorch {

// What a convolution and its two gradients share.
struct Layer {
  std::shared_ptr<const Rulebook> rulebook;
  bool inverse = false;
  bool gather_scatter = false;
  bool allow_tf32 = false;            // PyTorch's own switch also allows it
  bool weight_is_transposed = false;  // its memory is [in_channels, taps, out_channels / groups], whatever its shape
  int groups = 1;
};

// Follows autocast, and is differentiable to any order. The bias may be undefined.
at::Tensor conv(const Layer& layer, const at::Tensor& features, const at::Tensor& weight, const at::Tensor& bias);

// For operands that are cast already: the weight has the features' dtype, or is fp32 beside 16-bit features.
at::Tensor conv_without_autocast(const Layer& layer, const at::Tensor& features, const at::Tensor& weight,
                                 const at::Tensor& bias);

// relu(batch_norm(conv) + residual); in one kernel when no batch statistics and no gradient are needed. The residual
// may be undefined, and a norm with no statistics of either kind is left out, but for its ReLU.
at::Tensor conv_norm(const Layer& layer, const at::Tensor& features, const at::Tensor& weight, const at::Tensor& bias,
                     const Norm& norm, const at::Tensor& residual);

// The two gradients, differentiable too. Of `like`, a weight, only the shape and dtype are used.
at::Tensor conv_input_gradient(const Layer& layer, const at::Tensor& y_grad, const at::Tensor& weight);
at::Tensor conv_weight_gradient(const Layer& layer, const at::Tensor& features, const at::Tensor& y_grad,
                                const at::Tensor& like);

Kernel chosen_kernel(const Layer& layer, const at::Tensor& features, const at::Tensor& weight);

// For tests and benchmarks; process-wide, as backward runs on other threads.
void override_choice(Kernel kernel, RowOrder row_order);
void override_tiling(Tiling tiling);

}  // namespace spconv::pytorch
