// The cost model: chooses a kernel, a tile and a row order from shapes alone, readies the operands, and launches.
#include <algorithm>
#include <cmath>
#include <limits>

#include "conv/problem.h"
#include "dataflow.h"
#include "portable/portable.h"
#include "runtime/launch.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr double kCyclesPerMicrosecond = 1700;
constexpr double kTapsLeftBySorting = 0.45;  // typical of LiDAR scans

int narrow_pitch(int in_channels) { return round_up(in_channels, 4); }

bool narrow_fits(const Device& device, int taps, int in_channels, int out_channels) {
  constexpr int kStaticBytes = 2048;
  return in_channels <= 64 && out_channels <= 64 &&
         narrow_shared_bytes(taps, narrow_pitch(in_channels), width_for(out_channels)) <=
             device.shared_bytes - kStaticBytes;
}

// Cycles for one tile and tap. Shared memory binds every tile: the stage is written once and read by each instruction.
double wgmma_tap_cycles(Tile tile, int row_bytes) {
  const double full_stage =
      tile.rows / 64.0 * (64 * ceil_div(tile.columns, 192) + tile.columns) + tile.rows + tile.columns;
  return ceil_div(row_bytes, 128) * (200 + 0.35 * full_stage) + round_up(row_bytes, 32) / 128.0 * 0.5 * full_stage;
}

double wgmma_microseconds(const Device& device, const Product& product, Math math, Tile tile, bool sorted) {
  const int bytes = math == Math::kTf32 ? 4 : 2;
  const double full_tile = product.table.taps() * wgmma_tap_cycles(tile, product.weight.in_channels * bytes);
  const double store = 500 + tile.rows * tile.columns * bytes / 48.0;
  const int blocks = std::max(1, device.multiprocessors / ceil_div(product.weight.out_channels, tile.columns));
  const double rounds = static_cast<double>(ceil_div(product.table.rows(), tile.rows)) / blocks;
  // However well the rows sort, some tile uses every tap.
  const double tiles = sorted ? 1 + kTapsLeftBySorting * std::max(rounds - 1, 0.0) : std::ceil(rounds);
  return (tiles * full_tile + std::ceil(rounds) * store) / kCyclesPerMicrosecond;
}

struct Estimate {
  Tile tile;
  double microseconds;
};

Estimate best_wgmma(const Device& device, const Product& product, Math math, bool sorted) {
  constexpr Tile kTiles[] = {{128, 32},  {128, 64}, {128, 96}, {128, 128}, {128, 192},
                             {128, 256}, {256, 64}, {256, 96}, {256, 128}};
  Estimate best{{}, std::numeric_limits<double>::infinity()};
  for (const Tile tile : kTiles) {
    const double microseconds = wgmma_microseconds(device, product, math, tile, sorted);
    if (microseconds < best.microseconds) best = {tile, microseconds};
  }
  return best;
}

// Microseconds that this call would save if the table were sorted.
double saving_by_sorting(const Device& device, const Product& product, Kernel kernel, Math math) {
  if (kernel == Kernel::kWgmma) {
    return best_wgmma(device, product, math, false).microseconds - best_wgmma(device, product, math, true).microseconds;
  }
  const double per_cycle = math == Math::kFloat32 ? 70 : math == Math::kTf32 ? 400 : 1000;  // multiply-adds, on one SM
  const double work = static_cast<double>(product.table.rows()) * product.table.taps() * product.weight.in_channels *
                      round_up(product.weight.out_channels, 16);
  const double share = kernel == Kernel::kNarrow ? 0.25 : 1 - kTapsLeftBySorting;  // gathers bind the narrow kernel
  return share * work / per_cycle / device.multiprocessors / kCyclesPerMicrosecond;
}

const Table::Sorted* sorted_rows(const Context& context, const Convolution& conv, const Product& product,
                                 Kernel kernel) {
  if (conv.row_order == RowOrder::kNatural) return nullptr;
  // A table that is sorted already needs no estimate.
  if (const Table::Sorted* sorted = product.table.sorted_if_worthwhile(context, 0)) return sorted;
  // Layers come in runs on the same sites, so the saving is likely to come again.
  const double uses = conv.rulebook->submanifold().centre >= 0 && kernel != Kernel::kNarrow ? 2 : 1;
  const double saving = conv.row_order == RowOrder::kSorted
                            ? std::numeric_limits<double>::infinity()
                            : saving_by_sorting(device_of(context), product, kernel, math_of(conv));
  return product.table.sorted_if_worthwhile(context, std::max(saving, 0.0), uses);
}
}  // namespace

Kernel fused_kernel(const Context& context, const Convolution& conv, int in_channels, int out_channels) {
  const Device& device = device_of(context);
  if (conv.dataflow == Dataflow::kGatherScatter || conv.kernel == Kernel::kGatherScatter ||
      conv.dtype == DType::kFloat64 || device.capability < 80) {
    return Kernel::kGatherScatter;
  }
  if (math_of(conv) == Math::kFloat32 || conv.kernel == Kernel::kMma) return Kernel::kMma;
  if (conv.kernel == Kernel::kWgmma && device.has_wgmma) return Kernel::kWgmma;
  if (math_of(conv) == Math::kTf32) return device.has_wgmma && in_channels > 16 ? Kernel::kWgmma : Kernel::kMma;
  if (narrow_fits(device, conv.rulebook->taps(), in_channels, out_channels) &&
      (conv.kernel == Kernel::kNarrow || in_channels <= 32)) {
    return Kernel::kNarrow;
  }
  return device.has_wgmma ? Kernel::kWgmma : Kernel::kMma;
}

void fused(const Context& context, const Convolution& conv, const Product& product, Kernel kernel) {
  const Table& table = product.table;
  const int in = product.weight.in_channels;
  const int out = product.weight.out_channels;
  const int x_pitch = kernel == Kernel::kNarrow ? narrow_pitch(in) : round_up(in, 16 / size_of(conv.dtype));
  const int y_pitch = round_up(out, 8);
  const Table::Sorted* sorted = sorted_rows(context, conv, product, kernel);
  const Buffer<int32_t> entries = sorted != nullptr ? sorted->entries : table.entries_for_now(context);

  const Math math = math_of(conv);
  Bytes x = pad_columns(context, conv.dtype, table.source_rows(), product.x, in, x_pitch);
  Bytes weight = pack_weight(context, product.weight, conv.dtype, x_pitch);
  if (kernel == Kernel::kWgmma && math == Math::kTf32) {
    x = rounded_to_tf32(context, x.on(context), table.source_rows() * x_pitch);
    weight = rounded_to_tf32(context, weight.on(context), int64_t{out} * table.taps() * x_pitch);
  }
  const Bytes padded_y = y_pitch != out ? Bytes(context, table.rows() * y_pitch * size_of(conv.dtype)) : Bytes();
  const Bytes residual = product.epilogue.residual != nullptr
                             ? pad_columns(context, conv.dtype, table.rows(), product.epilogue.residual, out, y_pitch)
                             : Bytes();
  GatherGemm problem{x.on(context),
                     weight.on(context),
                     padded_y ? padded_y.on(context) : product.y,
                     entries.on(context),
                     sorted != nullptr ? sorted->order.on(context) : nullptr,
                     sorted != nullptr ? sorted->masks.on(context) : nullptr,
                     table.count().on(context),
                     table.rows(),
                     table.pitch(),
                     table.taps(),
                     table.taps_per_bit(),
                     ~0U >> (31 - (table.taps() - 1) / table.taps_per_bit()),
                     x_pitch,
                     out,
                     y_pitch,
                     product.epilogue};
  problem.epilogue.residual = residual.on(context);
  problem.has_affine = has_affine(product.epilogue);

  if (kernel == Kernel::kNarrow) {
    run_narrow(context, problem, math, width_for(out));
  } else if (kernel == Kernel::kWgmma) {
    run_wgmma(context, problem, math, best_wgmma(device_of(context), product, math, sorted != nullptr).tile);
  } else {
    run_mma(context, problem, math, width_for(out));
  }
  if (padded_y) copy_columns(context, conv.dtype, table.rows(), problem.y, y_pitch, product.y, out);
}

}  // namespace spconv::cuda
