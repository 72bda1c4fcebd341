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
    T sum = 0;
    for (; position < rows && first_row[order[position]] == row; ++position) {
      sum += values[int64_t{order[position]} * width + column];
    }
    sums[row * width + column] = sum;
  }
};

// Copies an element, rounded on the way as the 16-bit kernels would round an operand of dtype `through`.
struct Convert {
  const void* source;
  DType source_dtype, through;
  void* target;
  DType target_dtype;

  SPCONV_HD void operator()(int64_t i) const {
    auto value = load_as<double>(source, source_dtype, i);
    if (through == DType::kFloat16) value = widen(Half(static_cast<float>(value)));
    if (through == DType::kBFloat16) value = widen(BFloat16(static_cast<float>(value)));
    store_as(target, target_dtype, i, value);
  }
};
}  // namespace

// A sum of 16-bit values may overflow their type, or cancel against another sum, so the whole product is taken in fp32.
void multiply_with_site_sums(const Context& context, const Convolution& conv, const Product& product) {
  const DType wide = wide_dtype(conv.dtype);
  const auto widened = [&](const void* values, DType dtype, int64_t size, int64_t room) {
    Bytes copy(context, room * size_of(wide));
    for_each(context, size, Convert{values, dtype, conv.dtype, copy.on(context), wide});
    return copy;
  };

  const int64_t rows = conv.rulebook->output_rows();
  Weight weight = product.weight;
  const int64_t x_size = rows * weight.in_channels, y_size = rows * weight.out_channels;
  const Bytes sources = widened(product.x, conv.dtype, x_size, 2 * x_size);
  const int32_t* first_row = conv.rulebook->submanifold().first_row.on(context);
  const Buffer<int32_t> order = rows_by_site(context, rows, first_row);
  const auto append_sums = [&](auto element) {
    using T = decltype(element);
    T* const values = reinterpret_cast<T*>(sources.on(context));
    for_each_cell(context, rows, weight.in_channels,
                  SumSite<T>{values, first_row, order.on(context), rows, weight.in_channels, values + x_size});
  };
  wide == DType::kFloat64 ? append_sums(double{}) : append_sums(float{});
  if (wide == conv.dtype) {
    return multiply(context, conv, {product.table, sources.on(context), weight, product.y, product.epilogue});
  }

  Convolution wide_conv = conv;
  wide_conv.dtype = wide_conv.weight_dtype = wide;
  wide_conv.allow_tf32 = false;
  const int64_t weight_size = int64_t{weight.out_channels} * weight.taps * (weight.in_channels / weight.groups);
  const Bytes weights = widened(weight.data, weight.dtype, weight_size, weight_size);
  weight.data = weights.on(context);
  weight.dtype = wide;
  Epilogue epilogue = product.epilogue;
  const Bytes residual =
      epilogue.residual != nullptr ? widened(epilogue.residual, conv.dtype, y_size, y_size) : Bytes();
  epilogue.residual = residual.on(context);
  const Bytes y(context, y_size * size_of(wide));
  multiply(context, wide_conv, {product.table, sources.on(context), weight, y.on(context), epilogue});
  for_each(context, y_size, Convert{y.on(context), wide, wide, product.y, conv.dtype});
}

}  // namespace spconv::detail
