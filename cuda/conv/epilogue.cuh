// From a warp's sums to rows of y.
#pragma once

#include "conv/problem.h"
#include "portable/affine.h"
#include "ptx/store.cuh"

namespace spconv::cuda {

template <int kColumns>
struct alignas(16) Affines {
  detail::Affine<float> of[kColumns];

  // The block's first `threads` call this, and synchronize before they read.
  __device__ void load(const GatherGemm& problem, int first_column, int threads) {
    if (!problem.has_affine) return;
    for (int i = threadIdx.x; i < kColumns; i += threads) {
      of[i] = detail::affine_of<float>(problem.epilogue, min(first_column + i, problem.out_channels - 1));
      of[i].scale *= problem.int8.input;
    }
  }
};

// The row of y at a position of the table; problem.rows or more if there is none.
__device__ __forceinline__ int row_at(const GatherGemm& problem, int position) {
  return problem.order != nullptr ? __ldg(problem.order + position) : position;
}

// The epilogue's three steps, on two adjacent channels.
__device__ __forceinline__ void apply_affine(float* pair, const detail::Affine<float>* affines) {
  const float4 both = *reinterpret_cast<const float4*>(affines);
  pair[0] = fmaf(pair[0], both.x, both.y);
  pair[1] = fmaf(pair[1], both.z, both.w);
}

// Two adjacent channels of the residual, as the words that a load leaves. Callers load many before they add any, or
// each load would wait out a trip to memory alone.
template <class T>
struct ResidualPair {
  detail::Pack<uint32_t, sizeof(T) / 2> words;

  __device__ void load(const GatherGemm& problem, int row, int column) {
    const T* source = static_cast<const T*>(problem.epilogue.residual) + int64_t{row} * problem.y_pitch + column;
    words = {};
    if (row < problem.rows && column < problem.y_pitch) words = *reinterpret_cast<const decltype(words)*>(source);
  }

  __device__ void add_to(float* pair) const {
    const auto residual = detail::bit_cast<detail::Pack<T, 2>>(words);
    pair[0] += detail::widen(residual.values[0]);
    pair[1] += detail::widen(residual.values[1]);
  }
};

__device__ __forceinline__ void apply_relu(float* pair) {
  pair[0] = relu(pair[0]);
  pair[1] = relu(pair[1]);
}

// Adds the residual to 16 rows of kTiles * 8 columns. `rows` are the lane's two.
template <class T, int kTiles>
__device__ __forceinline__ void add_residual(const GatherGemm& problem, float (&sums)[kTiles][4], const int (&rows)[2],
                                             int first_column) {
  constexpr int kBatch = kTiles == 2 ? 2 : 4;  // tiles whose loads the registers hold
  static_assert(kTiles % kBatch == 0);
  const int column = first_column + 2 * (threadIdx.x % 4);
#pragma unroll
  for (int first = 0; first < kTiles; first += kBatch) {
    ResidualPair<T> pairs[kBatch][2];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) pairs[i / 2][i % 2].load(problem, rows[i % 2], column + 8 * (first + i / 2));
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) pairs[i / 2][i % 2].add_to(&sums[first + i / 2][2 * (i % 2)]);
  }
}

// Applies the epilogue to a warp's sums and stores them. `affines` begins at `first_column`.
template <class T, int kRowTiles, int kTiles>
__device__ __forceinline__ void finish(const GatherGemm& problem, float (&sums)[kRowTiles][kTiles][4],
                                       const int (&rows)[kRowTiles][2], int first_column,
                                       const detail::Affine<float>* affines) {
  const int t = threadIdx.x % 4;
  const auto for_each_pair = [&](const auto& visit) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) visit(&sums[i / 2][tile][2 * (i % 2)], 8 * tile + 2 * t);
    }
  };
  if (problem.has_affine) {
    for_each_pair([&](float* pair, int column) { apply_affine(pair, affines + column); });
  }
  if (problem.epilogue.residual != nullptr) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) add_residual<T>(problem, sums[m], rows[m], first_column);
  }
  if (problem.epilogue.relu) for_each_pair([&](float* pair, int /*column*/) { apply_relu(pair); });
  const Target y{problem.y, problem.rows, problem.y_pitch, problem.y_pitch};
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) store_rows<T>(y, sums[m], rows[m], first_column);
}

}  // namespace spconv::cuda
