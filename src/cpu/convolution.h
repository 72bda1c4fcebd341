// Gather, product and scatter-add in one pass on the CPU, with no copy of the gathered rows or of their products.
#pragma once

#include "dataflow.h"

namespace spconv::cpu {

void fused(const Context& context, const Convolution& conv, const detail::Product& product);
void fused(const Context& context, const Convolution& conv, const detail::WeightProduct& product);

}  // namespace spconv::cpu
