// Reductions down the columns of [rows, channels], in a fixed order and without a launch of their own to finish them.
//
// The channels are cut into slabs of up to 128 bytes and the rows are dealt out among parts; a block takes one part of
// one slab. A first phase leaves each block's result in memory, and every block of the next phase merges its slab's.
// That is cheap, since slabs are narrow and there is only about one block for each multiprocessor.
#pragma once

#include <algorithm>

#include "portable/portable.h"

namespace spconv::cuda::norm {

constexpr int kThreads = 512;
constexpr int kMaxSlabChannels = 64;

struct Tiling {
  int64_t rows;
  int width;   // packs in a row
  int lanes;   // packs in a slab
  int height;  // rows that a block takes at once
  int slabs, parts;

  // `depth` is the number of rows that a thread should have, at least.
  Tiling(int64_t rows, int channels, int pack_length, int depth, int multiprocessors)
      : rows(rows), width(channels / pack_length) {
    slabs = detail::ceil_div(width, pack_length == 1 ? 32 : 8);
    lanes = detail::ceil_div(width, slabs);
    height = kThreads / lanes;
    const int64_t wanted = detail::ceil_div(rows, height * depth);
    parts = static_cast<int>(std::clamp<int64_t>(multiprocessors / slabs, 1, wanted));
  }

  int blocks() const { return slabs * parts; }
};

// A thread's share: one pack from each of `count` rows, at the offsets first, first + step, and so on.
struct Place {
  int slab, part, lane, level;
  int count;
  int64_t first, step;

  __device__ explicit Place(const Tiling& tiling)
      : slab(static_cast<int>(blockIdx.x) % tiling.slabs),
        part(static_cast<int>(blockIdx.x) / tiling.slabs),
        lane(static_cast<int>(threadIdx.x) % tiling.lanes),
        level(static_cast<int>(threadIdx.x) / tiling.lanes) {
    const int column = slab * tiling.lanes + lane;
    const int row = part * tiling.height + level, stride = tiling.parts * tiling.height;
    const bool idle = column >= tiling.width || level >= tiling.height || row >= tiling.rows;
    count = idle ? 0 : static_cast<int>(detail::ceil_div(tiling.rows - row, stride));
    first = int64_t{row} * tiling.width + column;
    step = int64_t{stride} * tiling.width;
  }

  __device__ int64_t at(int row) const { return first + row * step; }
};

// A Sum has `float words[kWords]`, all zero when empty, and merge(other). In memory, each word has a row to itself.
template <class Sum>
__device__ Sum load_sum(const float* memory, int pitch, int i) {
  Sum sum;
#pragma unroll
  for (int word = 0; word < Sum::kWords; ++word) sum.words[word] = memory[word * pitch + i];
  return sum;
}

template <class Sum>
__device__ void store_sum(float* memory, int pitch, int i, const Sum& sum) {
#pragma unroll
  for (int word = 0; word < Sum::kWords; ++word) memory[word * pitch + i] = sum.words[word];
}

// Merges the sums of all levels. Afterwards shared[word * kThreads + lane] holds the block's, for every thread to read.
template <class Sum>
__device__ void merge_levels(const Tiling& tiling, const Place& place, Sum sum, int levels, float* shared) {
  const int thread = static_cast<int>(threadIdx.x);
  store_sum(shared, kThreads, thread, sum);
  __syncthreads();
  while (levels > 1) {
    const int half = (levels + 1) / 2;
    if (place.level + half < levels) {
      sum.merge(load_sum<Sum>(shared, kThreads, thread + half * tiling.lanes));
      store_sum(shared, kThreads, thread, sum);
    }
    levels = half;
    __syncthreads();
  }
}

template <class Sum>
int64_t partial_words(const Tiling& tiling) {
  return int64_t{Sum::kWords} * tiling.blocks() * tiling.lanes;
}

// Ends the first phase. `partials` is [slabs, words, parts, lanes], and `shared` [words, kThreads].
template <class Sum>
__device__ void write_partial(const Tiling& tiling, const Place& place, const Sum& sum, float* partials,
                              float* shared) {
  merge_levels(tiling, place, sum, tiling.height, shared);
  if (place.level > 0) return;
  const int pitch = tiling.parts * tiling.lanes;
  store_sum(partials + int64_t{place.slab} * Sum::kWords * pitch, pitch, place.part * tiling.lanes + place.lane,
            load_sum<Sum>(shared, kThreads, place.lane));
}

// Begins the second phase. Leaves the slab's totals in `shared`, as merge_levels does.
template <class Sum>
__device__ void merge_partials(const Tiling& tiling, const Place& place, const float* partials, float* shared) {
  const int pitch = tiling.parts * tiling.lanes;
  const int levels = tiling.parts < tiling.height ? tiling.parts : tiling.height;
  Sum sum = {};
  if (place.level < levels) {
    for (int part = place.level; part < tiling.parts; part += levels) {
      sum.merge(
          load_sum<Sum>(partials + int64_t{place.slab} * Sum::kWords * pitch, pitch, part * tiling.lanes + place.lane));
    }
  }
  merge_levels(tiling, place, sum, levels, shared);
}

}  // namespace spconv::cuda::norm
