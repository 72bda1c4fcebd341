// Windowed pooling, differentiable to any order.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/rulebook.h"

namespace spconv::pytorch {

at::Tensor max_pool(const at::Tensor& features, const std::shared_ptr<const Rulebook>& rulebook, bool floor_at_zero);
at::Tensor avg_pool(const at::Tensor& features, const std::shared_ptr<const Rulebook>& rulebook);

}  // namespace spconv::pytorch
