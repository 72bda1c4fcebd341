#pragma once

#include <vector>

#include "spconv/context.h"

namespace spconv::detail {

constexpr int kMaxPermutedAxes = 8;

// Axis i of y is axis axes[i] of x, which has this shape. Both are contiguous, with elements of 2 or 4 bytes, and y is
// aligned to 16.
void permute(const Context& context, const void* x, int element_bytes, const std::vector<int64_t>& shape,
             const std::vector<int64_t>& axes, void* y);

}  // namespace spconv::detail
