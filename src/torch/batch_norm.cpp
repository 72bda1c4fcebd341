#include "batch_norm.h"

#include <ATen/ops/batch_norm.h>

namespace spconv::pytorch {

at::Tensor batch_norm(const at::Tensor& features, const Norm& norm) {
  if (norm.batches_tracked.defined()) norm.batches_tracked.add_(1);
  const at::Tensor y = at::batch_norm(features, norm.scale, norm.shift, norm.running_mean, norm.running_var,
                                      norm.use_batch_statistics, norm.momentum, norm.epsilon, true);
  return norm.relu ? y.relu() : y;
}

}  // namespace spconv::pytorch
