// The dataflow that takes every dtype and device: for each tap, gather, library GEMM, scatter-add. Sums are kept in
// fp32 or fp64, and a tap has each row at most once, so the additions need no atomics and have a fixed order.
#include <algorithm>

#include "bytes.h"
#include "cuda_entry.h"
#include "dataflow.h"
#include "portable/affine.h"
#include "portable/for_each.h"
#include "portable/pair_lists.h"
#include "require.h"

namespace spconv::detail {

namespace {
template <class T, class Operand>
struct Gather {
  const T* values;
  const int32_t* rows;
  int64_t count;
  int width;
  Operand* gathered;

  SPCONV_HD void operator()(int64_t pair, int column) const {
    gathered[pair * width + column] =
        pair < count ? static_cast<Operand>(values[int64_t{rows[pair]} * width + column]) : Operand{};
  }
};

template <class W>
struct ScatterAdd {
  const W* products;
  const int32_t* rows;
  int width;
  W* sums;

  SPCONV_HD void operator()(int64_t pair, int column) const {
    sums[int64_t{rows[pair]} * width + column] += products[pair * width + column];
  }
};

template <class W>
struct FindAffine {
  Epilogue epilogue;
  Affine<W>* affines;

  SPCONV_HD void operator()(int64_t channel) const {
    affines[channel] = affine_of<W>(epilogue, static_cast<int>(channel));
  }
};

template <class T>
struct Finish {
  const Wide<T>* sums;
  const Affine<Wide<T>>* affines;
  const T* residual;
  bool relu;
  int width;
  T* y;

  SPCONV_HD void operator()(int64_t row, int column) const {
    const int64_t i = row * width + column;
    Wide<T> value = sums[i] * affines[column].scale + affines[column].shift;
    if (residual != nullptr) value += widen(residual[i]);
    y[i] = T(relu && value < 0 ? 0 : value);
  }
};

template <class W>
struct Convert {
  const W* sums;
  DType dtype;
  void* target;

  SPCONV_HD void operator()(int64_t i) const { store_as(target, dtype, i, sums[i]); }
};

// The dtype in which the device's GEMM takes its operands.
DType operand_dtype([[maybe_unused]] const Context& context, DType dtype) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda() && cuda::has_gemm(context, dtype)) return dtype;
  }
  return wide_dtype(dtype);
}

void multiply(const Context& context, [[maybe_unused]] const Convolution& conv, const Gemm& gemm) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::gemm(context, gemm, conv.allow_tf32 && conv.dtype == DType::kFloat32);
  }
  context.cpu_gemm(gemm);
}

// Rows from `count` to `padded` are zeros.
template <class T>
void gather(const Context& context, DType operand, const void* values, const int32_t* rows, int64_t count,
            int64_t padded, int width, void* gathered) {
  const auto run = [&](auto* target) {
    using Operand = std::remove_pointer_t<decltype(target)>;
    for_each_cell(context, padded, width,
                  Gather<T, Operand>{static_cast<const T*>(values), rows, count, width, target});
  };
  size_of(operand) == sizeof(T) ? run(static_cast<T*>(gathered)) : run(static_cast<Wide<T>*>(gathered));
}

template <class W>
Buffer<W> zeros(const Context& context, int64_t size) {
  Buffer<W> buffer(context, size);
  fill_bytes(context, buffer.on(context), 0, size * sizeof(W));
  return buffer;
}

template <class T>
void run(const Context& context, const Convolution& conv, const Product& product) {
  using W = Wide<T>;
  const Table& table = product.table;
  const int in = product.weight.in_channels;
  const int out = product.weight.out_channels;
  const DType operand = operand_dtype(context, conv.dtype);
  const PairLists pairs(context, table, false);
  const std::vector<int32_t>& counts = table.host_pair_counts(context);
  // With a capacity, memory may not depend on the sites.
  const int64_t most = table.count() ? table.rows() : *std::max_element(counts.begin(), counts.end());

  const Bytes weight = pack_weight(context, product.weight, operand, in);
  const Bytes gathered(context, most * in * size_of(operand));
  const Buffer<W> products(context, most * out);
  const Buffer<W> sums = zeros<W>(context, table.rows() * out);
  for (int tap = 0; tap < table.taps(); ++tap) {
    const int64_t count = counts[pairs.list_of(tap)];
    if (count == 0) continue;
    gather<T>(context, operand, product.x, pairs.x_rows(tap), count, count, in, gathered.on(context));
    multiply(context, conv,
             {operand, count, out, in, gathered.on(context), in, false,
              weight.on(context) + int64_t{tap} * in * size_of(operand), int64_t{table.taps()} * in, true,
              products.on(context), out});
    for_each_cell(context, count, out, ScatterAdd<W>{products.on(context), pairs.y_rows(tap), out, sums.on(context)});
  }

  const Buffer<Affine<W>> affines(context, out);
  for_each(context, out, FindAffine<W>{product.epilogue, affines.on(context)});
  for_each_cell(context, table.rows(), out,
                Finish<T>{sums.on(context), affines.on(context), static_cast<const T*>(product.epilogue.residual),
                          product.epilogue.relu, out, static_cast<T*>(product.y)});
}

template <class T>
void run(const Context& context, const Convolution& conv, const WeightProduct& product) {
  using W = Wide<T>;
  const Table& table = conv.rulebook->table();
  const int in = conv.in_channels;
  const int out = conv.out_channels;
  const DType operand = operand_dtype(context, conv.dtype);
  const PairLists pairs(context, table, conv.inverse);
  const std::vector<int32_t>& counts = table.host_pair_counts(context);
  // cuBLAS 13.1 on Hopper gets this product wrong in 16 bits when the number of pairs is just past a multiple of 128.
  const int multiple = context.is_cuda() ? 256 : 1;
  const int64_t most = round_up(int64_t{*std::max_element(counts.begin(), counts.end())}, multiple);

  const Bytes x(context, most * in * size_of(operand));
  const Bytes y_grad(context, most * out * size_of(operand));
  const int64_t pitch = int64_t{table.taps()} * in;
  const Buffer<W> sums = zeros<W>(context, out * pitch);
  for (int tap = 0; tap < table.taps(); ++tap) {
    const int64_t count = counts[pairs.list_of(tap)];
    if (count == 0) continue;
    const int64_t padded = round_up(count, multiple);
    gather<T>(context, operand, product.x, pairs.x_rows(tap), count, padded, in, x.on(context));
    gather<T>(context, operand, product.y_grad, pairs.y_rows(tap), count, padded, out, y_grad.on(context));
    multiply(context, conv,
             {operand, out, in, padded, y_grad.on(context), out, true, x.on(context), in, false,
              sums.on(context) + int64_t{tap} * in, pitch});
  }
  for_each(context, out * pitch, Convert<W>{sums.on(context), conv.weight_dtype, product.weight_grad});
}
}  // namespace

void gather_scatter(const Context& context, const Convolution& conv, const Product& product) {
  require(
      !context.is_cuda() || !product.table.count(),
      "gather, GEMM, scatter-add waits for the device, so it takes no sites with a capacity and cannot be captured. "
      "ConvAlgo.GatherScatter, fp64 and compute capability 7.5 use it");
  with_type(conv.dtype, [&](auto element) { run<decltype(element)>(context, conv, product); });
}

void gather_scatter(const Context& context, const Convolution& conv, const WeightProduct& product) {
  with_type(conv.dtype, [&](auto element) { run<decltype(element)>(context, conv, product); });
}

}  // namespace spconv::detail
