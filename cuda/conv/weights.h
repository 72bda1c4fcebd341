// Weights in the forms that the Hopper kernels read.
#pragma once

#include "conv/math.h"
#include "dataflow.h"

namespace spconv::cuda {

// As pack_weight, but quicker for a large 16-bit weight that must be transposed.
detail::Bytes plain_weight(const Context& context, const detail::Weight& weight, DType dtype, int pitch);

// The two below are images of shared memory, so that plain TMA copies bring them. A block is `columns` output channels
// by a step of 16 input channels, in wgmma's core matrices. Channels past the end are zeros. The kernels load x in
// whatever way is quickest, which permutes the input channels, and these are permuted alike.
constexpr int kBlockChannels = 16;
constexpr int block_bytes(int columns) { return columns * kBlockChannels * 2; }

// For run_fp32: [column tile, tap, step, part] of blocks.
detail::Bytes weight_in_parts(const Context& context, const detail::Weight& weight, int columns);

// For run_many_taps: [column tile, tap, step] of blocks, with an even number of steps. One more tap is all zeros.
detail::Bytes weight_in_blocks(const Context& context, const detail::Weight& weight, Math math, int columns);

}  // namespace spconv::cuda
