// Sorting and scanning on the context's device: CUB on CUDA. At most kMaxRows elements.
#pragma once

#include "spconv/context.h"

namespace spconv::detail {

// Sorts both arrays by key, stably. Every key is below 2^bits. Either buffer may be replaced by another.
void sort_pairs(const Context& context, Buffer<uint64_t>& keys, Buffer<int32_t>& values, int64_t count, int bits);

// Replaces each value by the sum of it and those before it.
void inclusive_sum(const Context& context, int32_t* values, int64_t count);

}  // namespace spconv::detail
