// Tables that are implied by their reverse. A transposed layer with a stride of 8 has 512 taps and 512 rows for each
// source, and one pair in each row: stored whole, its table would be 512 times the size of its pairs.
#pragma once

#include <algorithm>

#include "spconv/rulebook.h"

namespace spconv::detail {

// A convolution makes such a table a slab of rows at a time, and each slab reads the whole reverse table.
constexpr int64_t kLeastSlabEntries = 1 << 23;
constexpr int kLeastSlabRowsPerSource = 16;

inline int64_t slabs_for(int taps, int64_t rows, int64_t source_rows) {
  return rows / std::max(kLeastSlabEntries / taps, kLeastSlabRowsPerSource * source_rows);
}

inline bool is_worth_implying(int taps, int64_t rows, int64_t source_rows) {
  return slabs_for(taps, rows, source_rows) >= 2;
}

// The entries of `rows` rows from `first` on, as those of a table of their own.
Buffer<int32_t> implied_entries(const Context& context, const Table& table, int64_t first, int64_t rows);

}  // namespace spconv::detail
