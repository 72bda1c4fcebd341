// Sorting, scanning and searching on the context's device: CUB on CUDA. At most kMaxRows elements.
#pragma once

#include "portable/portable.h"
#include "spconv/context.h"

namespace spconv::detail {

// The fewest bits that hold `value`.
inline int bit_width(uint64_t value) {
  int bits = 0;
  for (; value != 0; value >>= 1) ++bits;
  return bits;
}

// Sorts both arrays by key, stably. Every key is below 2^bits. Either buffer may be replaced by another.
void sort_pairs(const Context& context, Buffer<uint64_t>& keys, Buffer<int32_t>& values, int64_t count, int bits);

// Replaces each value by the sum of it and those before it.
void inclusive_sum(const Context& context, int32_t* values, int64_t count);

// How many of the values are below `bound`.
template <class T>
SPCONV_HD int64_t count_below(const T* ascending, int64_t count, int64_t bound) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (static_cast<int64_t>(ascending[middle]) < bound) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

}  // namespace spconv::detail
