// Features as a dense tensor, differentiable to any order.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/sites.h"

namespace spconv::pytorch {

at::Tensor dense(const at::Tensor& features, const std::shared_ptr<const Sites>& sites, bool channels_first);

}  // namespace spconv::pytorch
