// The cost model: chooses a kernel, a tile and a row order from shapes alone, readies the operands, and launches.
#include <algorithm>
#include <cmath>
#include <limits>

#include "choices.h"
#include "conv/problem.h"
#include "conv/weights.h"
#include "dataflow.h"
#include "implied.h"
#include "int8_layer.h"
#include "portable/portable.h"
#include "require.h"
#include "runtime/launch.h"
#include "tuning.h"

namespace spconv::cuda {

using namespace detail;
using namespace tuning;

namespace {
// Kernel::kWgmma is three kernels.
enum class Variant { kNarrow, kMma, kWgmma, kFp32, kManyTaps };

const char* name_of(Variant variant) {
  constexpr const char* kNames[] = {"narrow", "mma", "wgmma", "wgmma on bf16 parts", "wgmma for many taps"};
  return kNames[static_cast<int>(variant)];
}

int narrow_pitch(int in_channels) { return round_up(in_channels, 4); }

bool narrow_fits(const Device& device, int taps, int row_bytes, int out_channels) {
  constexpr int kStaticBytes = 2048;
  return row_bytes <= 128 && out_channels <= 64 &&
         narrow_shared_bytes(taps, row_bytes, width_for(out_channels)) <= device.shared_bytes - kStaticBytes;
}

// The choices for one product. The variant and the splits bear on its bits, so they look at neither the row order nor
// a capacity.
class Planner {
 public:
  Planner(const Context& context, const Convolution& conv, const Product& product, Kernel kernel, Math math)
      : conv_(conv),
        table_(product.table),
        in_(product.weight.in_channels),
        out_(product.weight.out_channels),
        math_(math),
        multiprocessors_(conv.tiling.multiprocessors > 0 ? conv.tiling.multiprocessors
                                                         : device_of(context).multiprocessors),
        variant_(variant_of(kernel)),
        splitting_(splitting_of()) {}

  Math math() const { return math_; }
  Variant variant() const { return variant_; }
  int multiprocessors() const { return multiprocessors_; }
  const Splitting& splitting() const { return splitting_; }
  int splits() const { return splitting_.splits(static_cast<int>(likely_rows())); }

  Tile tile(bool sorted) const {
    if (variant_ == Variant::kNarrow) return {32, width_for(out_)};
    if (variant_ == Variant::kMma) return mma_tile();
    if (conv_.tiling.rows > 0) return {conv_.tiling.rows, conv_.tiling.columns};
    if (variant_ == Variant::kManyTaps) return kManyTapsTiles[out_ <= kManyTapsTiles[0].columns ? 0 : 1];
    return quickest(sorted).tile;
  }

  const Table::Sorted* sorted_rows(const Context& context) const {
    if (conv_.row_order == RowOrder::kNatural) return nullptr;
    if (const Table::Sorted* sorted = table_.sorted()) return sorted;
    const bool comes_again = conv_.rulebook->submanifold().centre >= 0 && variant_ != Variant::kNarrow;
    const double saving =
        conv_.row_order == RowOrder::kSorted ? std::numeric_limits<double>::infinity() : saving_by_sorting();
    return table_.sorted_if_worthwhile(context, std::max(saving, 0.0), comes_again ? kUsesOfASubmanifoldTable : 1);
  }

 private:
  struct Estimate {
    Tile tile{};
    double cycles = std::numeric_limits<double>::infinity();
  };

  int value_bytes() const { return math_ == Math::kInt8 ? 1 : size_of(conv_.dtype); }
  int row_bytes() const { return in_ * value_bytes(); }

  int64_t likely_rows() const {
    return table_.count() ? std::llround(static_cast<double>(table_.rows()) * kCapacityInUse) : table_.rows();
  }

  Variant variant_of(Kernel kernel) const {
    if (kernel == Kernel::kNarrow) return Variant::kNarrow;
    if (kernel == Kernel::kMma) return Variant::kMma;
    if (math_ == Math::kFloat32) return Variant::kFp32;
    const bool few_channels = std::max(in_, out_) <= kManyTapsChannels;
    return value_bytes() == 2 && few_channels && table_.taps() >= kLeastManyTaps ? Variant::kManyTaps : Variant::kWgmma;
  }

  Splitting splitting_of() const {
    if (math_ == Math::kInt8 || (variant_ != Variant::kWgmma && variant_ != Variant::kFp32)) return {};
    // A slab of an implied table must give the bits of the whole, and with so many taps it might be small enough.
    if (kLeastSlabEntries / table_.taps() < multiprocessors_ * Splitting::kRows / 2) return {};
    const bool fp32 = variant_ == Variant::kFp32;
    const int stages = table_.taps() * ceil_div(row_bytes(), 128);
    if (!fp32 && stages < kLeastStagesToSplit) return {};
    Splitting splitting;
    splitting.most =
        std::min({kMostSplits, table_.mask_bits(), stages / (fp32 ? kLeastFp32StagesPerSplit : kLeastStagesPerSplit)});
    splitting.room = multiprocessors_ / ceil_div(out_, 128);
    if (const int splits = conv_.tiling.splits; splits > 0) {
      splitting = {splits, splits * static_cast<int>(ceil_div(table_.rows(), Splitting::kRows))};
    }
    if (std::min(splitting.most, splitting.room) < 2) return {};
    // Without a count, the number is known here.
    if (!table_.count()) splitting.most = splitting.splits(static_cast<int>(table_.rows()));
    return splitting;
  }

  // Of the fewest tiles of columns, the narrowest; and more of them while half the device would idle.
  Tile mma_tile() const {
    const int rows = kMmaTiles[0].rows;
    const auto tiles_of = [&](const Tile* tile) { return ceil_div(out_, tile->columns); };
    const Tile* tile = std::end(kMmaTiles) - 1;
    for (; tile > kMmaTiles; --tile) {
      const bool idles = 2 * ceil_div(likely_rows(), rows) * tiles_of(tile) <= multiprocessors_;
      if (tiles_of(tile - 1) > tiles_of(tile) && !(idles && tile->columns > kLeastMmaColumnsToFill)) break;
    }
    return *tile;
  }

  // Cycles for one tile and tap.
  double tap_cycles(Tile tile) const {
    const int stages = ceil_div(row_bytes(), 128);
    if (variant_ == Variant::kFp32) {
      return stages * kFp32StageCycles +
             ceil_div(in_, kBlockChannels) * (kFp32StepCycles + kFp32StepCyclesPerColumn * tile.columns);
    }
    // Shared memory binds every tile: the stage is written once and read by each instruction.
    const double stage_rows =
        tile.rows / 64.0 * (64 * ceil_div(tile.columns, 192) + tile.columns) + tile.rows + tile.columns;
    return stages * (kStageCycles + kCyclesPerStageRow * stage_rows) +
           round_up(row_bytes(), 32) / 128.0 * kCyclesPerFilledStageRow * stage_rows;
  }

  // For both row orders at once, since a small layer's time is the host's.
  const Estimate& quickest(bool sorted) const {
    if (best_[0].tile.rows > 0) return best_[sorted];
    const int parts = splits();
    const int taps = ceil_div(table_.taps(), parts);
    const auto rows = static_cast<unsigned>(likely_rows());
    const auto try_each = [&](const auto& tiles) {
      for (const Tile tile : tiles) {
        const double full_tile = taps * tap_cycles(tile);
        const int stored_bytes = tile.rows * tile.columns * (parts > 1 ? 4 : value_bytes());
        const double store = kStoreCycles + stored_bytes / kStoredBytesPerCycle;
        const int blocks = std::max(1, multiprocessors_ / ceil_div(out_, tile.columns));
        const double rounds = static_cast<double>(ceil_div(rows, tile.rows)) * parts / blocks;
        const double whole_rounds = std::ceil(rounds);
        // However well the rows sort, some tile uses about every tap.
        const double full_tiles[] = {whole_rounds,
                                     kHeaviestSortedTile + kTapsLeftBySorting * std::max(rounds - 1, 0.0)};
        for (const int order : {0, 1}) {
          const double cycles = full_tiles[order] * full_tile + whole_rounds * store;
          if (cycles < best_[order].cycles) best_[order] = {tile, cycles};
        }
      }
    };
    variant_ == Variant::kFp32 ? try_each(kFp32Tiles) : try_each(kWgmmaTiles);
    return best_[sorted];
  }

  // Microseconds that this call would save if the table were sorted.
  double saving_by_sorting() const {
    if (variant_ != Variant::kNarrow && variant_ != Variant::kMma) {
      return (quickest(false).cycles - quickest(true).cycles) / kCyclesPerMicrosecond;
    }
    const double per_cycle = math_ == Math::kFloat32 ? kMultiplyAddsPerCycleInFp32
                             : math_ == Math::kTf32  ? kMultiplyAddsPerCycleInTf32
                             : math_ == Math::kInt8  ? 2 * kMultiplyAddsPerCycleIn16Bits
                                                     : kMultiplyAddsPerCycleIn16Bits;
    const double work = static_cast<double>(table_.rows()) * table_.taps() * in_ * round_up(out_, 16);
    const double share = variant_ == Variant::kNarrow ? kNarrowTimeSavedBySorting : 1 - kTapsLeftBySorting;
    return share * work / per_cycle / multiprocessors_ / kCyclesPerMicrosecond;
  }

  const Convolution& conv_;
  const Table& table_;
  int in_, out_;
  Math math_;
  int multiprocessors_;
  Variant variant_;
  Splitting splitting_;
  mutable Estimate best_[2];  // by whether the rows are sorted
};

Bytes weight_for(const Context& context, const Convolution& conv, const Weight& weight, const Planner& plan, Tile tile,
                 int pitch) {
  if (plan.variant() == Variant::kFp32) return weight_in_parts(context, weight, tile.columns);
  if (plan.variant() == Variant::kManyTaps) return weight_in_blocks(context, weight, plan.math(), tile.columns);
  return plain_weight(context, weight, conv.dtype, pitch);
}

void run(const Context& context, const GatherGemm& problem, const Planner& plan, Tile tile) {
  switch (plan.variant()) {
    case Variant::kNarrow:
      return run_narrow(context, problem, plan.math(), tile.columns);
    case Variant::kMma:
      return run_mma(context, problem, plan.math(), tile);
    case Variant::kWgmma:
      return run_wgmma(context, problem, plan.math(), tile, plan.multiprocessors());
    case Variant::kFp32:
      return run_fp32(context, problem, tile, plan.multiprocessors());
    case Variant::kManyTaps:
      return run_many_taps(context, problem, plan.math(), tile, plan.multiprocessors());
  }
}
}  // namespace

Kernel fused_kernel(const Context& context, const Convolution& conv, int in_channels, int out_channels) {
  const Device& device = device_of(context);
  if (conv.dataflow == Dataflow::kGatherScatter || conv.kernel == Kernel::kGatherScatter || !has_math(conv.dtype)) {
    return Kernel::kGatherScatter;
  }
  if (conv.kernel == Kernel::kMma) return Kernel::kMma;
  const Kernel wide = device.has_wgmma ? Kernel::kWgmma : Kernel::kMma;
  if (conv.kernel == Kernel::kWgmma && device.has_wgmma) return wide;
  switch (math_of(device, conv)) {
    case Math::kFloat32:
      return in_channels * width_for(out_channels) > kMostMultiplyAddWeights ? wide : Kernel::kMma;
    case Math::kTf32:
      return in_channels > kMostMmaTf32Channels ? wide : Kernel::kMma;
    case Math::kBFloat16:
      if (device.capability < 80) return Kernel::kMma;  // by multiply-adds
      break;
    case Math::kFloat16:
    case Math::kInt8:
      break;
  }
  const bool narrow = conv.kernel == Kernel::kNarrow || in_channels <= kMostNarrowChannels;
  return narrow && narrow_fits(device, conv.rulebook->taps(), 2 * narrow_pitch(in_channels), out_channels)
             ? Kernel::kNarrow
             : wide;
}

namespace {
// The operands of int8 are whole pieces in plain order, so none is copied.
void plan_and_run(const Context& context, const Convolution& conv, const Product& product, Kernel kernel, Math math,
                  const Int8Scales& int8) {
  // Choose.
  const Table& table = product.table;
  const int in = product.weight.in_channels;
  const int out = product.weight.out_channels;
  const Planner plan(context, conv, product, kernel, math);
  const Table::Sorted* sorted = plan.sorted_rows(context);
  const Tile tile = plan.tile(sorted != nullptr);
  print_choice("product", table.rows(), table.taps(), in, out, name_of(plan.variant()), " in ", name_of(plan.math()),
               ", tile ", tile.rows, "x", tile.columns, ", splits ", plan.splits(), ", rows ",
               sorted != nullptr ? "sorted" : "as given");

  // Ready the operands.
  const int x_pitch = kernel == Kernel::kNarrow ? narrow_pitch(in) : round_up(in, 16 / size_of(conv.dtype));
  const int y_pitch = round_up(out, 8);
  const Buffer<int32_t> entries = sorted != nullptr ? sorted->entries : table.entries_for_now(context);
  Bytes x = pad_columns(context, conv.dtype, table.source_rows(), product.x, in, x_pitch);
  Bytes weight = weight_for(context, conv, product.weight, plan, tile, x_pitch);
  if (kernel == Kernel::kWgmma && plan.math() == Math::kTf32) {
    x = rounded_to_tf32(context, x.on(context), table.source_rows() * x_pitch);
    weight = rounded_to_tf32(context, weight.on(context), int64_t{out} * table.taps() * x_pitch);
  }
  const Bytes padded_y = y_pitch != out ? Bytes(context, table.rows() * y_pitch * size_of(conv.dtype)) : Bytes();
  const Bytes residual = product.epilogue.residual != nullptr
                             ? pad_columns(context, conv.dtype, table.rows(), product.epilogue.residual, out, y_pitch)
                             : Bytes();
  Splitting splitting = plan.splitting();
  Buffer<float> partials;
  if (splitting.most > 1) {
    partials = {context, std::min(splitting.most * table.rows(), int64_t{splitting.room} * Splitting::kRows) * y_pitch};
    splitting.partials = partials.on(context);
  }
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
                     ~0U >> (32 - table.mask_bits()),
                     x_pitch,
                     out,
                     y_pitch,
                     product.epilogue,
                     has_affine(product.epilogue),
                     splitting};
  problem.int8 = int8;
  if (sorted != nullptr) problem.tiles = sorted->tiles.on(context) + table.first_tile_of(tile.rows);
  problem.epilogue.residual = residual.on(context);

  // Launch.
  run(context, problem, plan, tile);
  add_splits(context, problem, plan.math());
  if (padded_y) copy_columns(context, conv.dtype, table.rows(), problem.y, y_pitch, product.y, out);
}
}  // namespace

void fused(const Context& context, const Convolution& conv, const Product& product, Kernel kernel) {
  plan_and_run(context, conv, product, kernel, math_of(device_of(context), conv), {});
}

void multiply_int8(const Context& context, const Convolution& conv, const Product& product, const Int8Scales& scales) {
  const Device& device = device_of(context);
  require(device.capability >= 80,
          "int8 needs compute capability 8.0 or later, but the code that this GPU runs is for ", device.capability / 10,
          ".", device.capability % 10);
  Kernel kernel = device.has_wgmma && conv.kernel != Kernel::kMma ? Kernel::kWgmma : Kernel::kMma;
  const bool narrow =
      conv.kernel == Kernel::kNarrow || (conv.kernel == Kernel::kAuto && conv.in_channels <= kMostNarrowChannels);
  if (narrow && narrow_fits(device, product.table.taps(), conv.in_channels, conv.out_channels))
    kernel = Kernel::kNarrow;
  plan_and_run(context, conv, product, kernel, Math::kInt8, scales);
}

}  // namespace spconv::cuda
