// Tables that are implied by their reverse. A transposed layer with a stride of 8 has 512 taps and 512 rows for each
// source, and one pair in each row: stored whole, its table would be 512 times the size of its pairs.
#pragma once

#include <algorithm>

#include "spconv/rulebook.h"

namespace spconv::detail {

// Such a table is made a slab of rows at a time, and each slab reads the whole reverse table.
constexpr int kLeastImpliedTaps = 32;  // also in the operators' fake kernels
constexpr int64_t kLeastSlabEntries = 1 << 23;
constexpr int kLeastSlabRowsPerSource = 16;

inline int64_t slabs_for(int taps, int64_t rows, int64_t source_rows) {
  return rows / std::max(kLeastSlabEntries / taps, kLeastSlabRowsPerSource * source_rows);
}

inline bool is_worth_implying(int taps, int64_t rows, int64_t source_rows) {
  return taps >= kLeastImpliedTaps && slabs_for(taps, rows, source_rows) >= 2;
}

// The entries of `rows` rows from `first` on, as those of a table of their own.
Buffer<int32_t> implied_entries(const Context& context, const Table& table, int64_t first, int64_t rows);

// Those rows as a table. If the whole has a count, the slab has its share of it.
Table slab_of(const Context& context, const Table& table, int64_t first, int64_t rows);

// Calls visit(slab, its first row). A table that is stored is its own only slab.
template <class Visit>
void for_each_slab(const Context& context, const Table& table, const Visit& visit) {
  if (table.implied_by() == nullptr) return visit(table, 0);
  const int64_t slabs = std::max<int64_t>(slabs_for(table.taps(), table.rows(), table.source_rows()), 1);
  const auto start_of = [&](int64_t slab) {
    return std::min(Table::pitch_for(slab * table.rows() / slabs), table.rows());
  };
  for (int64_t slab = 0; slab < slabs; ++slab) {
    const int64_t first = start_of(slab);
    const int64_t rows = start_of(slab + 1) - first;
    if (rows == 0) continue;
    visit(slab_of(context, table, first, rows), first);
  }
}

}  // namespace spconv::detail
