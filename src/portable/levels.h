// The rows of several levels as one list, on a grid that lacks their first axis.
#pragma once

#include <vector>

#include "spconv/sites.h"

namespace spconv::detail {

struct Level {
  const Sites* sites;  // with a capacity
  int scale;           // of the coordinates that remain
  const void* features;
};

// The rows in use, level after level, in arrays with room for all the capacities.
struct Stack {
  int64_t capacity = 0;
  Buffer<int32_t> ends;     // of each level
  Buffer<int32_t> indices;  // -1 past the last row, and for a row outside its own grid
  Buffer<std::byte> features;
};

Stack stack_levels(const Context& context, const std::vector<Level>& levels, int row_bytes);

}  // namespace spconv::detail
