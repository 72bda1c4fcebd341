// The problem that the weight-gradient kernels solve, and their launchers.
#pragma once

#include "conv/math.h"
#include "portable/pair_lists.h"

namespace spconv::cuda {

// For each tap, the sum over its pairs of y_grad[y_rows[i]]^T x[x_rows[i]]. The pairs are dealt out to `splits` blocks
// for each tile, each of which serves one tap; their partial sums are then added in a fixed order. Without `partials`,
// split t is all of tap t, and is stored where it belongs.
struct PairGemm {
  struct Range {
    int first, count;
  };

  const void* y_grad;  // [.., out_channels]
  const void* x;       // [.., in_channels]
  detail::PairLists pairs;
  int out_channels, in_channels;  // whole 16-byte pieces
  int splits;                     // taps or more
  float* partials;                // [splits, out_channels, in_channels]
  Range* ranges;                  // [taps]: the splits of each tap that has pairs
  void* weight_grad;              // [out_channels, taps, in_channels], less any padding of the channels
  DType weight_dtype;             // that of x, or fp32
};

constexpr int kPairWgmmaRows = 128;  // output channels in a tile of the two Hopper kernels

int resident_pair_mma_blocks(const Context& context, Math math, int width);
void run_pair_mma(const Context& context, const PairGemm& problem, Math math, int width);
void run_pair_wgmma(const Context& context, const PairGemm& problem, Math math, int columns);
void run_pair_fp32(const Context& context, const PairGemm& problem, int columns);

}  // namespace spconv::cuda
