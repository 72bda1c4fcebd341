// The problem that the convolution kernels solve, and their launchers.
#pragma once

#include "conv/math.h"
#include "dataflow.h"
#include "portable/int8.h"

namespace spconv::cuda {

// A layer with few rows has too few tiles to fill the device, so each tile's sum is cut by taps into splits, which a
// second kernel adds in order. Their number follows from the rows in use alone, and neither from a capacity nor from
// the tile or the row order, none of which may change a bit of the result.
struct Splitting {
  static constexpr int kRows = 128;

  int most = 1;
  int room = 0;               // for so many times kRows rows of partial sums
  float* partials = nullptr;  // [splits, rows in use, y_pitch]

  SPCONV_HD int splits(int rows) const {
    const int fitting = most == 1 || rows <= 0 ? 1 : room / detail::ceil_div(rows, kRows);
    return fitting < 2 ? 1 : fitting < most ? fitting : most;
  }
};

// y[row] = epilogue(sum over taps of weight[:, tap] x[entries[tap, row]]): the convolution and its input gradient.
struct GatherGemm {
  const void* x;       // [source rows, in_channels]
  const void* weight;  // [out_channels, taps, in_channels], or as conv/weights.h arranges it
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
  Splitting splitting{};    // for run_wgmma and run_fp32
  detail::Int8Scales int8{};
  const Table::Tile* tiles = nullptr;  // for the persistent kernels: those of Table::Sorted that have their tile's rows

  // Sorting moves the padding anywhere.
  int64_t positions() const { return order != nullptr ? pitch : rows; }

  // On the device.
  SPCONV_HD int rows_in_use() const { return count != nullptr ? *count : static_cast<int>(rows); }
  SPCONV_HD int tiles_in_use(int tile_rows) const {
    const int used = rows_in_use();
    return detail::ceil_div(order != nullptr ? detail::round_up(used, Table::kRowAlignment) : used, tile_rows);
  }
};

struct Tile {
  int rows, columns;
};

// The tiles that each kernel is compiled for.
inline constexpr Tile kMmaTiles[] = {{128, 16}, {128, 32}, {128, 64}, {128, 96}, {128, 128}};
inline constexpr Tile kWgmmaTiles[] = {{128, 32},  {128, 64}, {128, 96}, {128, 128}, {128, 192},
                                       {128, 256}, {256, 64}, {256, 96}, {256, 128}};
inline constexpr Tile kFp32Tiles[] = {{128, 16}, {128, 32}, {128, 64}, {128, 96}, {128, 128}};
inline constexpr Tile kManyTapsTiles[] = {{256, 32}, {256, 64}};
constexpr int kManyTapsChannels = 64;  // the most that come in

int narrow_shared_bytes(int taps, int row_bytes, int columns);
void run_narrow(const Context& context, const GatherGemm& problem, Math math, int columns);
void run_mma(const Context& context, const GatherGemm& problem, Math math, Tile tile);

// The persistent kernels, each with about one block for each of `multiprocessors`.
void run_wgmma(const Context& context, const GatherGemm& problem, Math math, Tile tile, int multiprocessors);
void run_fp32(const Context& context, const GatherGemm& problem, Tile tile, int multiprocessors);
void run_many_taps(const Context& context, const GatherGemm& problem, Math math, Tile tile, int multiprocessors);

// Adds the splits, if there are several, and applies the epilogue.
void add_splits(const Context& context, const GatherGemm& problem, Math math);

// A copy of `count` floats, a multiple of four. In TF32, run_wgmma needs x and the weight so rounded.
Buffer<std::byte> rounded_to_tf32(const Context& context, const void* values, int64_t count);

}  // namespace spconv::cuda
