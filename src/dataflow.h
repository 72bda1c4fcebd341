// What the two dataflows have in common: the two products that each must compute, and ways to ready their operands.
#pragma once

#include "implied.h"
#include "spconv/convolution.h"

namespace spconv::detail {

using Bytes = Buffer<std::byte>;

inline Bytes borrowed(const void* data) { return Bytes::borrow(static_cast<std::byte*>(const_cast<void*>(data))); }

inline bool has_affine(const Epilogue& parts) {
  return parts.bias.data != nullptr || parts.mean.data != nullptr || parts.variance.data != nullptr ||
         parts.scale.data != nullptr || parts.shift.data != nullptr;
}

// A weight as [out_channels, taps, in_channels / groups]. If `transposed`, the memory is
// [in_channels, taps, out_channels / groups].
struct Weight {
  const void* data;
  DType dtype;
  int out_channels, taps, in_channels;
  bool transposed;
  bool mirrored;  // the memory has the taps in the opposite order
  int groups = 1;
};

// y[row] = epilogue(sum over taps of weight[:, tap] x[table[tap, row]])
struct Product {
  const Table& table;
  const void* x;
  Weight weight;
  void* y;
  const Epilogue& epilogue;
};

// Calls visit(conv, product) for each slab of rows. The sizes are those of a value of y and of the residual.
template <class Visit>
void for_each_slab(const Context& context, const Convolution& conv, const Product& whole, int y_size, int residual_size,
                   const Visit& visit) {
  if (whole.table.implied_by() == nullptr) return visit(conv, whole);
  for_each_slab(context, whole.table, [&](const Table& slab, int64_t first) {
    Convolution part = conv;
    // Sorts run on the sites' stream, which could outlast the slab, and whose memory is not reused.
    if (&context.for_sites() != &context) part.row_order = RowOrder::kNatural;
    // Rows few enough to be split all lie in the first slab: see Planner::splitting_of. A later slab may look as
    // empty, and must keep the bits.
    if (first > 0) part.tiling.splits = 1;

    const int64_t before = first * whole.weight.out_channels;
    Epilogue epilogue = whole.epilogue;
    if (epilogue.residual != nullptr) {
      epilogue.residual = static_cast<const std::byte*>(epilogue.residual) + before * residual_size;
    }
    visit(part, Product{slab, whole.x, whole.weight, static_cast<std::byte*>(whole.y) + before * y_size, epilogue});
  });
}

// weight_grad[:, tap] = sum over the tap's pairs of y_grad^T x. Rows of the table are y's, or x's for an inverse layer.
struct WeightProduct {
  const void* x;
  const void* y_grad;
  void* weight_grad;
};

// Takes the kernel that suits the product.
void multiply(const Context& context, const Convolution& conv, const Product& product);

// The ways to run groups. The weight gradient takes `bundle` adjacent groups as one layer without groups, and drops
// the weights that lie between them.
void depthwise(const Context& context, const Convolution& conv, const Product& product);
void depthwise(const Context& context, const Convolution& conv, const WeightProduct& product);
void group_by_group(const Context& context, const Convolution& conv, const Product& product);
void bundle_by_bundle(const Context& context, const Convolution& conv, const WeightProduct& product, int bundle);

// All that follows knows no groups.
void gather_scatter(const Context& context, const Convolution& conv, const Product& product);
void gather_scatter(const Context& context, const Convolution& conv, const WeightProduct& product);

// The weight in plain order and `dtype`, with in_channels padded by zeros to `pitch`. Copies only if it must.
Bytes pack_weight(const Context& context, const Weight& weight, DType dtype, int pitch);

// Copies [rows, source_width] to [rows, target_width], dropping columns or adding zeros.
void copy_columns(const Context& context, DType dtype, int64_t rows, const void* source, int source_width, void* target,
                  int target_width);

// [rows, width] with zeros added up to `pitch` columns. Copies only if it must.
Bytes pad_columns(const Context& context, DType dtype, int64_t rows, const void* source, int width, int pitch);

// A product over Rulebook::reverse_table with submanifold duplicates, whose sources are x and then x's sums by site.
void multiply_with_site_sums(const Context& context, const Convolution& conv, const Product& product);

}  // namespace spconv::detail

namespace spconv::cuda {
Kernel fused_kernel(const Context& context, const Convolution& conv, int in_channels, int out_channels);
void fused(const Context& context, const Convolution& conv, const detail::Product& product, Kernel kernel);
void fused(const Context& context, const Convolution& conv, const detail::WeightProduct& product);
}  // namespace spconv::cuda
