#include <algorithm>
#include <numeric>

#include "bytes.h"
#include "dataflow.h"
#include "portable/for_each.h"
#include "portable/scalar.h"

#ifdef __CUDACC__
#include <cub/device/device_radix_sort.cuh>
#endif

namespace spconv::detail {

namespace {
struct Count {
  int32_t* rows;
  SPCONV_HD void operator()(int64_t row) const { rows[row] = static_cast<int32_t>(row); }
};

// The rows ordered by site, and ascending within one.
Buffer<int32_t> rows_by_site(const Context& context, int64_t rows, const int32_t* first_row) {
  Buffer<int32_t> order(context, rows);
  for_each(context, rows, Count{order.on(context)});
#ifdef __CUDACC__
  if (context.is_cuda()) {
    const Buffer<int32_t> keys(context, rows);
    Buffer<int32_t> sorted(context, rows);
    size_t bytes = 0;
    const auto sort = [&](void* scratch) {
      cuda::check(cub::DeviceRadixSort::SortPairs(scratch, bytes, first_row, keys.on(context), order.on(context),
                                                  sorted.on(context), static_cast<int>(rows), 0, 32, context.stream()));
    };
    sort(nullptr);
    sort(Bytes(context, bytes).on(context));
    return sorted;
  }
#endif
  std::stable_sort(order.on(context), order.on(context) + rows,
                   [&](int32_t a, int32_t b) { return first_row[a] < first_row[b]; });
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
