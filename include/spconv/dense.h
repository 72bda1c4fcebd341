// From rows of features to a dense array, and back. Elements are only moved, so their size is all that matters.
#pragma once

#include <vector>

#include "spconv/sites.h"

namespace spconv {

enum class DenseLayout {
  kChannelsFirst,  // [batch, channels, *shape]
  kChannelsLast,   // [batch, *shape, channels]
};

// Features are [rows, channels], contiguous, aligned to 16 bytes and on the context's device.
struct Dense {
  const Sites* sites = nullptr;
  int channels = 0;
  int element_bytes = 4;  // 1, 2, 4 or 8
  DenseLayout layout = DenseLayout::kChannelsFirst;
};

// Writes every element of `array`, once; it is contiguous and aligned to 16 bytes. Of duplicates it takes the first.
void to_dense(const Context& context, const Dense& dense, const void* features, void* array);

// The gradient of to_dense: later duplicates get zeros. `strides` has one entry, in elements, for each axis of `array`.
void from_dense(const Context& context, const Dense& dense, const void* array, const std::vector<int64_t>& strides,
                void* features);

}  // namespace spconv
