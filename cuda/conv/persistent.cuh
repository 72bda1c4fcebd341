// What the persistent Hopper kernels share: how tiles are dealt to blocks, and how rows of x reach shared memory.
//
// A block keeps one tile of columns, and takes tiles of rows in turn. A stage holds 128 bytes of one tap.
#pragma once

#include <algorithm>

#include "conv/epilogue.cuh"
#include "conv/taps.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace spconv::cuda {

template <class T>
constexpr int kStageChannels = kPanelRowBytes / sizeof(T);

// A tile of rows, or one split of its taps.
struct RowTile : Table::Tile {
  int split;

  __device__ uint32_t mask() const { return first_half | second_half; }
  __device__ uint32_t mask_of(int half) const { return half == 0 ? first_half : second_half; }
};

template <int kRows, int kColumns>
class Schedule {
 public:
  static int blocks(const GatherGemm& problem, int multiprocessors) {
    const int column_tiles = detail::ceil_div(problem.out_channels, kColumns);
    const int64_t turns = detail::ceil_div(problem.positions(), kRows) * problem.splitting.most;
    return column_tiles * static_cast<int>(std::clamp<int64_t>(multiprocessors / column_tiles, 1, turns));
  }

  // Whole warps call this.
  __device__ explicit Schedule(const GatherGemm& problem)
      : column_tiles_(detail::ceil_div(problem.out_channels, kColumns)),
        splits_(uniform(problem.splitting.splits(problem.rows_in_use()))),
        turns_(uniform(problem.tiles_in_use(kRows)) * splits_) {}

  __device__ int column_tile() const { return blockIdx.x % column_tiles_; }
  __device__ int first_column() const { return column_tile() * kColumns; }
  __device__ bool is_split() const { return splits_ > 1; }

  // Calls visit(tile) for this block's tiles, each of which is loaded one ahead. Sorted tables put heavy tiles first,
  // so dealing them back and forth evens the load. The last round goes backward, as the first blocks have the heaviest.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const GatherGemm& problem, const Visit& visit) const {
    static_assert(kRows == Table::kRowAlignment || 2 * kRows == Table::kRowAlignment, "a sorted table lists these");
    const auto number_of = [&](unsigned turn) -> int { return is_split() ? turn / splits_ : turn; };
    const auto tile_of = [&](int turn) {
      Table::Tile tile{number_of(turn) * kRows, problem.full_mask, problem.full_mask};
      if (problem.tiles != nullptr && turn < turns_) tile = problem.tiles[number_of(turn)];
      return tile;
    };
    const int blocks = gridDim.x / column_tiles_;
    int turn = blockIdx.x / column_tiles_;
    Table::Tile next = tile_of(turn);
#pragma unroll 1
    for (int dealt = blocks; turn < turns_; dealt += blocks) {
      const int split = turn - number_of(turn) * splits_;
      const uint32_t own = is_split() ? bits_of(split) : ~0U;
      const RowTile current{{next.first_position, next.first_half & own, next.second_half & own}, split};
      turn = dealt + blocks < turns_ ? 2 * dealt - 1 - turn : dealt + blocks - 1 - blockIdx.x / column_tiles_;
      next = tile_of(turn);
      visit(current);
    }
  }

 private:
  // Splits take the bits of a mask in rotation, so that each has taps from all over the kernel.
  __device__ uint32_t bits_of(int split) const {
    uint32_t bits = 0;
#pragma unroll 1
    for (int bit = split; bit < 32; bit += splits_) bits |= 1U << bit;
    return bits;
  }

  int column_tiles_, splits_, turns_;
};

// One thread: brings the tile's entries for each of its taps, by TMA.
template <int kRows, class Sources>
__device__ __forceinline__ void feed_sources(const GatherGemm& problem, const RowTile& tile, Sources& sources) {
  constexpr int kBytes = kRows * sizeof(int32_t);
  for (TapWalk taps(tile.mask()); taps.next(problem);) {
    const int32_t* entries = problem.entries + taps.tap() * problem.pitch + tile.first_position;
    const uint32_t target = sources.acquire();
    sources.publish_tma(kBytes, [&](uint32_t barrier) { tma_copy(target, entries, kBytes, barrier); });
  }
}

// One warpgroup: gathers the tile's rows of x into a swizzled panel at the start of each stage. TMA cannot gather, so
// these are cp.async copies, which write zeros for a hole. The consumers read kStepChannels channels at a time.
//
// A thread copies one piece of adjacent positions, whose sources load together, to every eighth row of the panel, which
// are swizzled alike. So within each half of a tile, panel row 8i + j holds position j * kOwnRows + i.
template <class T, int kRows, int kStepChannels, class Pipe>
__device__ __forceinline__ void gather_tile(const GatherGemm& problem, const RowTile& tile, Pipe& pipe) {
  constexpr int kBytes = sizeof(T);
  constexpr int kOwnRows = kRows * kPanelPieces / kWarpgroup;
  static_assert(kOwnRows * kSwizzleRows * kConsumers == kRows, "a thread's rows span one half");
  static_assert(kOwnRows % 4 == 0, "sources are read four at a time");
  static_assert((kStepChannels & (kStepChannels - 1)) == 0, "a mask rounds a channel down to its step");
  const int piece = threadIdx.x % kPanelPieces;
  const int owner = threadIdx.x % kWarpgroup / kPanelPieces;
  const int half = uniform(owner / kSwizzleRows);
  const int own_channel = 16 / kBytes * piece;
  const uint32_t own_sources = owner * kOwnRows * sizeof(int32_t);
  const uint32_t own_target = swizzled(half * (kRows / kConsumers) + owner % kSwizzleRows, piece);
  const uint32_t needed = uniform(tile.mask_of(half));
  for (TapCount taps(problem, tile.mask()); taps.next(problem);) {
    // The rows that this tap reads.
    const uint32_t slot = pipe.sources.receive() + own_sources;
    int sources[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 4) load_shared(sources + i, slot + 4 * i);

    // A stage for each 128 bytes of them. A piece that only completes the last step is zero-filled.
    int first_channel = 0;
#pragma unroll 1
    do {
      const uint32_t target = pipe.stages.acquire() + own_target;
      const int channel = first_channel + own_channel;
      if (taps.is_in(needed) && (channel & -kStepChannels) < problem.in_channels) {
        const void* x = row_address(problem.x, channel, kBytes);
        const int lowest = channel < problem.in_channels ? 0 : INT_MAX;
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          copy_async(target + i * kSwizzleRows * kPanelRowBytes,
                     row_address(x, sources[i], kBytes * problem.in_channels), sources[i] >= lowest);
        }
      }
      pipe.stages.publish_copies();
    } while ((first_channel += kStageChannels<T>) < problem.in_channels);
    pipe.sources.leave();
  }
}

// A consumer lane's two rows of y for each 64 panel rows of the half that begins at `first_position`.
template <int kRowTiles>
__device__ __forceinline__ void find_rows(const GatherGemm& problem, int first_position, int (&rows)[kRowTiles][2]) {
  constexpr int kOwnRows = kRowTiles * kWgmmaRows / kSwizzleRows;
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int panel_row = i / 2 * kWgmmaRows + lane_row() + i % 2 * 8;
    rows[i / 2][i % 2] =
        row_at(problem, first_position + panel_row % kSwizzleRows * kOwnRows + panel_row / kSwizzleRows);
  }
}

// Stores one split's sums as they are, for add_splits.
template <int kRowTiles, int kTiles>
__device__ __forceinline__ void store_split(const GatherGemm& problem, const float (&sums)[kRowTiles][kTiles][4],
                                            const int (&rows)[kRowTiles][2], int split, int first_column) {
  const int used = problem.rows_in_use();
  const Target target{problem.splitting.partials + int64_t{split} * used * problem.y_pitch, used, problem.y_pitch,
                      problem.y_pitch};
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) store_rows<float>(target, sums[m], rows[m], first_column);
}

}  // namespace spconv::cuda
