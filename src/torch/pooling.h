// Windowed pooling, differentiable to any order.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/rulebook.h"

namespace spconv::pytorch {

at::Tensor max_pool(const at::Tensor& features, const std::shared_ptr<const Rulebook>& rulebook, bool floor_at_zero);
at::Tensor avg_pool(const at::Tensor& features, const std::shared_ptr<const Rulebook>& rulebook);
at::Tensor sum_pool(const at::Tensor& features, const std::shared_ptr<const Rulebook>& rulebook);

// The derivatives, not differentiable themselves: from the input rows to the output rows, or `backwards`. The maximum's
// is taken at x, where the result was y.
at::Tensor max_pool_pass(const at::Tensor& values, const at::Tensor& x, const at::Tensor& y, const Rulebook& rulebook,
                         bool backwards);
at::Tensor average_pass(const at::Tensor& values, const Rulebook& rulebook, bool backwards);
at::Tensor sum_pass(const at::Tensor& values, const Rulebook& rulebook, bool backwards);

}  // namespace spconv::pytorch
