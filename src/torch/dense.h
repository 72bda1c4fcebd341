// Features as a dense tensor, differentiable to any order.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/sites.h"

namespace spconv::pytorch {

at::Tensor dense(const at::Tensor& features, const std::shared_ptr<const Sites>& sites, bool channels_first);

// The array's values at the sites; not differentiable itself. The array must cover their grid.
at::Tensor dense_gradient(const at::Tensor& array, const Sites& sites, bool channels_first);

}  // namespace spconv::pytorch
