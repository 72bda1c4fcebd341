// Which pairs a block sums, and where it stores the sum.
#pragma once

#include "portable/portable.h"
#include "ptx/pipeline.cuh"
#include "ptx/store.cuh"
#include "weight_gradient/problem.h"

namespace spconv::cuda {

// Chunks first, first + stride, ... of one tap's list. Interleaving makes all blocks sweep the rows together, so
// that a row fetched for one tap is still in the L2 cache for the others.
struct Share {
  int tap;
  int first, stride;
  int chunks;  // 0 for a block with nothing to do
};

// Taps get splits in proportion to their pairs: the centre may have twenty times a corner's. Every warp of every
// block works the same answer out for itself, which is quicker than one more launch.
template <int kChunk>
__device__ __forceinline__ Share find_share(const PairGemm& problem, int split) {
  static_assert(Table::kRowAlignment % kChunk == 0, "lists are padded to whole chunks");
  const int lane = threadIdx.x % 32;
  const auto chunks_of = [&](int tap) {
    return tap < problem.pairs.taps() ? detail::ceil_div(static_cast<unsigned>(problem.pairs.count(tap)), kChunk) : 0U;
  };
  if (problem.partials == nullptr) return {split, 0, 1, static_cast<int>(chunks_of(split))};

  // The least quota of chunks for which the splits suffice.
  unsigned quota = 1;
  for (auto enough = static_cast<unsigned>(problem.pairs.pitch() / kChunk); quota < enough;) {
    const unsigned tried = (quota + enough) / 2;
    int needed = 0;
    for (int tap = lane; tap < problem.pairs.taps(); tap += 32) {
      needed = min(needed + static_cast<int>(detail::ceil_div(chunks_of(tap), tried)), problem.splits + 1);
    }
    if (warp_sum(needed) <= problem.splits) {
      enough = tried;
    } else {
      quota = tried + 1;
    }
  }

  // The tap that this split falls to, by a running sum of each tap's splits.
  for (int first_tap = 0, before = 0; first_tap < problem.pairs.taps(); first_tap += 32) {
    const int chunks = chunks_of(first_tap + lane);
    const int splits = detail::ceil_div(static_cast<unsigned>(chunks), quota);
    int end = splits;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += other;
    }
    end += before;
    if (const unsigned past = __ballot_sync(kAllLanes, end > split); past != 0) {
      const int owner = __ffs(past) - 1;
      const int stride = __shfl_sync(kAllLanes, splits, owner);
      const int first = split - (__shfl_sync(kAllLanes, end, owner) - stride);
      const int tap = first_tap + owner;
      if (first == 0 && threadIdx.x == 0) problem.ranges[tap] = {split, stride};
      return {tap, first, stride, detail::ceil_div(__shfl_sync(kAllLanes, chunks, owner) - first, stride)};
    }
    before = __shfl_sync(kAllLanes, end, 31);
  }
  return {};
}

// A block's split, and the corner of its tile of [out_channels, in_channels].
struct Place {
  int split, row, column;

  __device__ Place(const PairGemm& problem, int tile_rows, int tile_columns) {
    const int row_tiles = detail::ceil_div(problem.out_channels, tile_rows);
    const int column_tiles = detail::ceil_div(problem.in_channels, tile_columns);
    split = blockIdx.x / (row_tiles * column_tiles);
    row = blockIdx.x / column_tiles % row_tiles * tile_rows;
    column = blockIdx.x % column_tiles * tile_columns;
  }
};

// The matrix [out_channels, in_channels] that the block's sums belong in, and its dtype.
__device__ __forceinline__ DType target_dtype(const PairGemm& problem) {
  return problem.partials != nullptr ? DType::kFloat32 : problem.weight_dtype;
}

__device__ __forceinline__ Target target_of(const PairGemm& problem, const Place& place) {
  const int out = problem.out_channels;
  const int in = problem.in_channels;
  if (problem.partials != nullptr) return {problem.partials + int64_t{place.split} * out * in, out, in, in};
  return {static_cast<char*>(problem.weight_grad) + int64_t{place.split} * in * size_of(problem.weight_dtype), out, in,
          int64_t{problem.pairs.taps()} * in};
}

// One thread of a Hopper kernel: brings each chunk's rows of y, then those of x, by TMA.
template <int kChunk, class Sources>
__device__ __forceinline__ void feed_lists(const PairGemm& problem, const Share& share, Sources& sources) {
  constexpr int kListBytes = kChunk * sizeof(int32_t);
#pragma unroll 1
  for (int chunk = 0; chunk < share.chunks; ++chunk) {
    const int first = (share.first + chunk * share.stride) * kChunk;
    const uint32_t lists = sources.acquire();
    sources.publish_tma(2 * kListBytes, [&](uint32_t barrier) {
      tma_copy(lists, problem.pairs.y_rows(share.tap) + first, kListBytes, barrier);
      tma_copy(lists + kListBytes, problem.pairs.x_rows(share.tap) + first, kListBytes, barrier);
    });
  }
}

}  // namespace spconv::cuda
