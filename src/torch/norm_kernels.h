// The two halves of a batch norm on the CUDA kernels, for autograd functions to be made of.
#pragma once

#include <array>
#include <optional>

#include "batch_norm.h"
#include "spconv/batch_norm.h"

namespace spconv::pytorch {

// Whether the norms that this thread calls from now on, and their gradients, may assume that nothing else runs on the
// device. Gives the earlier value.
bool set_device_to_itself(bool value);

// The norm of [rows, channels] with the dtype and device of `like`, if the kernels can take it. ATen takes the rest,
// mistakes included, so that every error is PyTorch's own.
std::optional<BatchNorm> describe_norm(const at::Tensor& like, int64_t rows, int64_t channels, const Norm& norm);

// What forward leaves for backward. There is a mask only for a ReLU after a residual.
struct SavedNorm {
  at::Tensor x, scale, shift, statistics, mask;
};

// The residual is undefined, or like x. `saved` may be null.
at::Tensor norm_forward(const BatchNorm& description, const Norm& norm, const at::Tensor& x, const at::Tensor& residual,
                        SavedNorm* saved);

struct NormGradients {
  at::Tensor x, scale, shift, residual;
};

// `wanted` is for x, scale and shift. In grad mode, the results can be differentiated again.
NormGradients norm_backward(const BatchNorm& description, const SavedNorm& saved, const at::Tensor& y_grad,
                            std::array<bool, 3> wanted);

// Adds the residual inside the norm. The residual is undefined, or like the features.
at::Tensor batch_norm(const at::Tensor& features, const Norm& norm, const at::Tensor& residual);

// Whether each of an autograd function's tensors needs its gradient. An absent one has no edge, and so no number.
template <size_t N, class AutogradContext>
std::array<bool, N> gradients_wanted(AutogradContext* ctx, const std::array<bool, N>& present) {
  std::array<bool, N> wanted = {};
  for (size_t i = 0, edge = 0; i < N; ++i) wanted[i] = present[i] && ctx->needs_input_grad(edge++);
  return wanted;
}

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace spconv::pytorch
