// Functors that gather through a table, a slab of its rows at a time.
#pragma once

#include "implied.h"
#include "portable/for_each.h"

namespace spconv::detail {

// The sources that a slab's rows read. Rows are numbered as in the whole table.
struct Windows {
  const int32_t* entries;
  int64_t pitch, first_row, rows;
  int taps;

  Windows(const Context& context, const Table& slab, int64_t first_row)
      : entries(slab.entries(context)),
        pitch(slab.pitch()),
        first_row(first_row),
        rows(slab.rows()),
        taps(slab.taps()) {}

  SPCONV_HD bool holds(int64_t row) const { return row >= first_row && row < first_row + rows; }

  // Calls visitor(source) in tap order. Entries are loaded in batches, to overlap their latency.
  template <class Visitor>
  SPCONV_HD void visit(int64_t row, Visitor&& visitor) const {
    constexpr int kBatch = 4;
    const int32_t* own = entries + (row - first_row);
    for (int first = 0; first < taps; first += kBatch) {
      int32_t sources[kBatch];
      SPCONV_UNROLL
      for (int i = 0; i < kBatch; ++i) sources[i] = first + i < taps ? own[(first + i) * pitch] : -1;
      SPCONV_UNROLL
      for (const int32_t source : sources) {
        if (source >= 0) visitor(int64_t{source});
      }
    }
  }
};

template <class Body>
struct OnSlab {
  Body body;

  SPCONV_HD void operator()(int64_t row, int column) const { body(body.windows.first_row + row, column); }
};

// Runs Body{windows, width, fields...}(row, column) on every row of the table.
template <class Body, class... Fields>
void for_each_window(const Context& context, const Table& table, int width, Fields... fields) {
  for_each_slab(context, table, [&](const Table& slab, int64_t first) {
    for_each_cell(context, slab.rows(), width, OnSlab<Body>{{Windows(context, slab, first), width, fields...}});
  });
}

}  // namespace spconv::detail
