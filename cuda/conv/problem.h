// The fused dataflow: the two problems that its kernels solve, and their launchers.
#pragma once

#include "portable/pair_lists.h"
#include "spconv/convolution.h"

namespace spconv::cuda {

enum class Math { kFloat16, kBFloat16, kTf32, kFloat32 };

inline Math math_of(const Convolution& conv) {
  if (conv.dtype == DType::kFloat32) return conv.allow_tf32 ? Math::kTf32 : Math::kFloat32;
  return conv.dtype == DType::kFloat16 ? Math::kFloat16 : Math::kBFloat16;
}

// The least of 16, 32, 64 and 128 that holds `channels`, or 128.
constexpr int width_for(int channels) { return channels <= 16 ? 16 : channels <= 32 ? 32 : channels <= 64 ? 64 : 128; }

// y[row] = epilogue(sum over taps of weight[:, tap] x[entries[tap, row]]): the convolution and its input gradient.
struct GatherGemm {
  const void* x;       // [source rows, in_channels]
  const void* weight;  // [out_channels, taps, in_channels]
  void* y;             // [rows, y_pitch]
  const int32_t* entries;
  const int32_t* order;   // as in Table::Sorted; null for natural order
  const uint32_t* masks;  // likewise
  const int32_t* count;   // as in Table; null if every row is in use
  int64_t rows, pitch;
  int taps, taps_per_bit;
  uint32_t full_mask;
  int in_channels;  // rows of x are whole 16-byte pieces; the narrow kernel also takes 8-byte ones
  int out_channels;
  int y_pitch;  // a multiple of 8
  Epilogue epilogue;
  bool has_affine = false;  // the epilogue has a bias or a norm

  // Sorting moves the padding anywhere.
  int64_t positions() const { return order != nullptr ? pitch : rows; }

  // On the device.
  SPCONV_HD int tiles_in_use(int tile_rows) const {
    const int used = count != nullptr ? *count : static_cast<int>(rows);
    return detail::ceil_div(order != nullptr ? detail::round_up(used, Table::kRowAlignment) : used, tile_rows);
  }
};

struct Tile {
  int rows, columns;
};

int narrow_shared_bytes(int taps, int in_channels, int columns);
void run_narrow(const Context& context, const GatherGemm& problem, Math math, int columns);
void run_mma(const Context& context, const GatherGemm& problem, Math math, int columns);
void run_wgmma(const Context& context, const GatherGemm& problem, Math math, Tile tile);

// A copy of `count` floats, a multiple of four. In TF32, run_wgmma needs x and the weight so rounded.
Buffer<std::byte> rounded_to_tf32(const Context& context, const void* values, int64_t count);

// For each tap, the sum over its pairs of y_grad[y_rows[i]]^T x[x_rows[i]]: the weight gradient. The pairs are dealt
// out to `splits` blocks, each of which serves one tap; their partial sums are then added in a fixed order.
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
};

int resident_pair_mma_blocks(const Context& context, Math math, int width);
void run_pair_mma(const Context& context, const PairGemm& problem, Math math, int width);
void run_pair_wgmma(const Context& context, const PairGemm& problem, Math math, int columns);

}  // namespace spconv::cuda
