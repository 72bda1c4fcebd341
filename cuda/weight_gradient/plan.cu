// Chooses the weight gradient's kernel and its number of splits, launches it, and adds the partial sums.
#include <algorithm>

#include "conv/problem.h"
#include "dataflow.h"
#include "portable/scalar.h"
#include "runtime/launch.h"

namespace spconv::cuda {

using namespace detail;

namespace {
// kLanes adjacent threads share the splits of four adjacent weights, and add their sums in a fixed tree.
template <int kLanes>
__global__ void __launch_bounds__(256)
    add_partials_kernel(const PairGemm problem, int out_channels, int in_channels, DType dtype, void* weight_grad) {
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
      store_as(weight_grad, dtype, int64_t{line} * in_channels + in + i, sums[i]);
    }
  }
}

// Each split serves one tap, so there must be several for each tap to share the pairs evenly; but each also writes
// a whole tile. Whole waves of blocks, where there is work enough for them.
int splits_for(const Table& table, int wave) {
  constexpr int kSplitsPerTap = 4;
  constexpr int kEntriesPerSplit = 4096;
  const int for_balance = round_up(kSplitsPerTap * table.taps(), wave);
  const int64_t affordable = std::max<int64_t>(table.rows() * table.taps() / kEntriesPerSplit, table.taps());
  if (affordable >= for_balance) return for_balance;
  const auto whole_waves = static_cast<int>(affordable / wave * wave);
  return whole_waves >= table.taps() ? whole_waves : static_cast<int>(affordable);
}
}  // namespace

void fused(const Context& context, const Convolution& conv, const WeightProduct& product) {
  const Device& device = device_of(context);
  const Table& table = conv.rulebook->table();
  const PairLists pairs(context, table, conv.inverse);
  const Math math = math_of(conv);
  const int in = round_up(conv.in_channels, 16 / size_of(conv.dtype));
  const int out = round_up(conv.out_channels, 16 / size_of(conv.dtype));

  const bool wgmma = device.has_wgmma && size_of(conv.dtype) == 2 && conv.kernel != Kernel::kMma &&
                     (conv.kernel == Kernel::kWgmma || std::max(in, out) > 32);
  const int width = width_for(std::max(in, out));
  const Tile tile = wgmma ? Tile{128, round_up(ceil_div(in, ceil_div(in, 256)), 64)} : Tile{width, width};
  const int resident = wgmma ? device.multiprocessors : resident_pair_mma_blocks(context, math, width);
  const int splits = splits_for(table, std::max(1, resident / (ceil_div(out, tile.rows) * ceil_div(in, tile.columns))));

  const Bytes x = pad_columns(context, conv.dtype, conv.x_rows(), product.x, conv.in_channels, in);
  const Bytes y_grad = pad_columns(context, conv.dtype, conv.y_rows(), product.y_grad, conv.out_channels, out);
  const Buffer<float> partials(context, int64_t{splits} * out * in);
  const Buffer<PairGemm::Range> ranges(context, table.taps());
  const PairGemm problem{y_grad.on(context),   x.on(context),     pairs, out, in, splits,
                         partials.on(context), ranges.on(context)};
  wgmma ? run_pair_wgmma(context, problem, math, tile.columns) : run_pair_mma(context, problem, math, width);

  const int64_t quads = int64_t{conv.out_channels} * table.taps() * in / 4;
  const int lanes = quads < 16384 ? 8 : 1;  // a small weight has many splits and too few values to fill the device
  launch(context, lanes == 8 ? add_partials_kernel<8> : add_partials_kernel<1>, {ceil_div(quads * lanes, 256), 256},
         problem, conv.out_channels, conv.in_channels, conv.weight_dtype, product.weight_grad);
}

}  // namespace spconv::cuda
