// Chooses the weight gradient's kernel and its number of splits, launches it, and adds the partial sums.
#include <algorithm>

#include "choices.h"
#include "conv/problem.h"
#include "dataflow.h"
#include "portable/scalar.h"
#include "runtime/launch.h"
#include "tuning.h"
#include "weight_gradient/problem.h"

namespace spconv::cuda {

using namespace detail;

namespace {
// kLanes adjacent threads share the splits of four adjacent weights, and add their sums in a fixed tree.
template <int kLanes>
__global__ void __launch_bounds__(256) add_partials_kernel(const PairGemm problem, int out_channels, int in_channels) {
  wait_for_earlier_kernels();
  const int64_t thread = int64_t{blockIdx.x} * 256 + threadIdx.x;
  const int64_t quad = thread / kLanes;
  const int row_quads = problem.in_channels / 4;
  const auto line = static_cast<unsigned>(quad >> 32 == 0 ? static_cast<unsigned>(quad) / row_quads : quad / row_quads);
  const auto in = static_cast<int>(quad - int64_t{line} * row_quads) * 4;
  const int out = line / problem.pairs.taps();
  const int tap = line % problem.pairs.taps();

  float sums[4] = {};
  if (out < out_channels && problem.pairs.count(tap) > 0) {
    const PairGemm::Range range = problem.ranges[tap];
#pragma unroll 4
    for (int split = range.first + threadIdx.x % kLanes; split < range.first + range.count; split += kLanes) {
      const float4 partial = __ldg(reinterpret_cast<const float4*>(
          problem.partials + (int64_t{split} * problem.out_channels + out) * problem.in_channels + in));
      sums[0] += partial.x;
      sums[1] += partial.y;
      sums[2] += partial.z;
      sums[3] += partial.w;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) sums[i] += __shfl_xor_sync(~0U, sums[i], distance);
    if (threadIdx.x % kLanes == 0 && out < out_channels && in + i < in_channels) {
      store_as(problem.weight_grad, problem.weight_dtype, int64_t{line} * in_channels + in + i, sums[i]);
    }
  }
}

// Each split serves one tap, so there must be several for each tap to share the pairs evenly; but each also writes
// a whole tile. Whole waves of blocks, where there is work enough for them.
int splits_for(const Table& table, int wave) {
  if (table.taps() >= tuning::kWavesOfWholeTaps * wave) return table.taps();
  const int for_balance = round_up(tuning::kPairSplitsPerTap * table.taps(), wave);
  const int64_t affordable =
      std::max<int64_t>(table.rows() * table.taps() / tuning::kEntriesPerPairSplit, table.taps());
  if (affordable >= for_balance) return for_balance;
  const auto whole_waves = static_cast<int>(affordable / wave * wave);
  return whole_waves >= table.taps() ? whole_waves : static_cast<int>(affordable);
}

struct Plan {
  bool wgmma;
  Tile tile;
  int splits;
};

Plan plan_for(const Context& context, const Convolution& conv, int in, int out) {
  const Device& device = device_of(context);
  const Math math = math_of(device, conv);
  const auto tiles_of = [&](Tile tile) { return ceil_div(out, tile.rows) * ceil_div(in, tile.columns); };
  const auto with_splits = [&](bool wgmma, Tile tile, int resident) {
    return Plan{wgmma, tile, splits_for(conv.rulebook->table(), std::max(1, resident / tiles_of(tile)))};
  };
  if (!device.has_wgmma || math == Math::kTf32 || conv.kernel == Kernel::kMma ||
      (conv.kernel != Kernel::kWgmma && std::max(in, out) <= tuning::kMostPairMmaChannels)) {
    const int width = width_for(std::max(in, out));
    return with_splits(false, {width, width}, resident_pair_mma_blocks(context, math, width));
  }

  // The fewest equal tiles of columns, and narrower ones if those would leave half the device idle.
  const int multiprocessors = conv.tiling.multiprocessors > 0 ? conv.tiling.multiprocessors : device.multiprocessors;
  const auto with_columns_up_to = [&](int most) {
    const int columns = round_up(ceil_div(in, ceil_div(in, most)), math == Math::kFloat32 ? 32 : 64);
    return with_splits(true, {kPairWgmmaRows, std::max(columns, 64)}, multiprocessors);
  };
  Plan plan = with_columns_up_to(math == Math::kFloat32 ? 128 : 256);
  for (const int most : {128, 64}) {
    if (2 * plan.splits * tiles_of(plan.tile) <= multiprocessors) plan = with_columns_up_to(most);
  }
  return plan;
}
}  // namespace

void fused(const Context& context, const Convolution& conv, const WeightProduct& product) {
  // Choose.
  const Table& table = conv.rulebook->table();
  const Math math = math_of(device_of(context), conv);
  const int in = round_up(conv.in_channels, 16 / size_of(conv.dtype));
  const int out = round_up(conv.out_channels, 16 / size_of(conv.dtype));
  const Plan plan = plan_for(context, conv, in, out);
  const bool in_place = plan.splits == table.taps() && in == conv.in_channels && out == conv.out_channels;
  print_choice("weight gradient", table.rows(), table.taps(), conv.in_channels, conv.out_channels,
               plan.wgmma ? "wgmma" : "mma", " in ", name_of(math), ", tile ", plan.tile.rows, "x", plan.tile.columns,
               ", ", plan.splits, in_place ? " whole taps" : " splits");

  // Ready the operands, and multiply.
  const PairLists pairs(context, table, conv.inverse);
  const Bytes x = pad_columns(context, conv.dtype, conv.x_rows(), product.x, conv.in_channels, in);
  const Bytes y_grad = pad_columns(context, conv.dtype, conv.y_rows(), product.y_grad, conv.out_channels, out);
  Buffer<float> partials;
  Buffer<PairGemm::Range> ranges;
  if (!in_place) {
    partials = {context, int64_t{plan.splits} * out * in};
    ranges = {context, table.taps()};
  }
  const PairGemm problem{
      y_grad.on(context),  x.on(context),    pairs, out, in, plan.splits, partials.on(context), ranges.on(context),
      product.weight_grad, conv.weight_dtype};
  if (!plan.wgmma) {
    run_pair_mma(context, problem, math, plan.tile.columns);
  } else if (math == Math::kFloat32) {
    run_pair_fp32(context, problem, plan.tile.columns);
  } else {
    run_pair_wgmma(context, problem, math, plan.tile.columns);
  }
  if (in_place) return;

  // Add the partial sums. A small weight has many splits, and too few values to fill the device.
  const int64_t quads = int64_t{conv.out_channels} * table.taps() * in / 4;
  const int lanes = quads < tuning::kFewWeightQuads ? 8 : 1;
  launch(context, lanes == 8 ? add_partials_kernel<8> : add_partials_kernel<1>, {ceil_div(quads * lanes, 256), 256},
         problem, conv.out_channels, conv.in_channels);
}

}  // namespace spconv::cuda
