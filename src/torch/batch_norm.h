// BatchNorm1d with an optional ReLU, on [rows, channels].
#pragma once

#include <ATen/core/Tensor.h>

namespace spconv::pytorch {

// Any of the tensors may be undefined.
struct Norm {
  at::Tensor scale, shift, running_mean, running_var, batches_tracked;
  bool use_batch_statistics;
  double momentum, epsilon;
  bool relu;
};

at::Tensor batch_norm(const at::Tensor& features, const Norm& norm);

}  // namespace spconv::pytorch
