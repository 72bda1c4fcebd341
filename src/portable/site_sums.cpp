#include "bytes.h"
#include "dataflow.h"
#include "portable/for_each.h"
#include "portable/scalar.h"
#include "portable/sort.h"

namespace spconv::detail {

namespace {
struct KeyBySite {
  const int32_t* first_row;
  uint64_t* keys;
  int32_t* rows;

  SPCONV_HD void operator()(int64_t row) const {
    keys[row] = first_row[row];
    rows[row] = static_cast<int32_t>(row);
  }
};

// The rows ordered by site, and ascending within one.
Buffer<int32_t> rows_by_site(const Context& context, int64_t rows, const int32_t* first_row) {
  Buffer<uint64_t> keys(context, rows);
  Buffer<int32_t> order(context, rows);
  for_each(context, rows, KeyBySite{first_row, keys.on(context), order.on(context)});
  sort_pairs(context, keys, order, rows, 31);
  return order;
}

template <class T>
struct SumSite {
  const T* values;
  const int32_t* first_row;
  const int32_t* order;
  int64_t rows;
  int width;
  T* sums;

  SPCONV_HD void operator()(int64_t position, int column) const {
    const int64_t row = order[position];
    Wide<T> sum = 0;
    for (; position < rows && first_row[order[position]] == row; ++position) {
      sum += widen(values[int64_t{order[position]} * width + column]);
    }
    sums[row * width + column] = T(sum);
  }
};
}  // namespace

Bytes append_site_sums(const Context& context, DType dtype, int64_t rows, int width, const void* values,
                       const int32_t* first_row) {
  const int64_t bytes = rows * width * size_of(dtype);
  Bytes both(context, 2 * bytes);
  copy_bytes(context, both.on(context), values, bytes);
  const Buffer<int32_t> order = rows_by_site(context, rows, first_row);
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_cell(context, rows, width,
                  SumSite<T>{static_cast<const T*>(values), first_row, order.on(context), rows, width,
                             reinterpret_cast<T*>(both.on(context) + bytes)});
  });
  return both;
}

}  // namespace spconv::detail
