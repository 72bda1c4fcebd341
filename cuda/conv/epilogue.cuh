// From a warp's sums to rows of y.
#pragma once

#include "conv/problem.h"
#include "portable/affine.h"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

namespace spconv::cuda {

template <int kColumns>
struct alignas(16) Affines {
  detail::Affine<float> of[kColumns];

  // The block synchronizes before it reads them.
  __device__ void load(const GatherGemm& problem, int first_column) {
    for (int i = threadIdx.x; i < kColumns; i += blockDim.x) {
      of[i] = detail::affine_of<float>(problem.epilogue, min(first_column + i, problem.out_channels - 1));
    }
  }
};

// The row of y at a position of the table; problem.rows or more if there is none.
__device__ __forceinline__ int row_at(const GatherGemm& problem, int position) {
  return problem.order != nullptr ? __ldg(problem.order + position) : position;
}

// Among four adjacent lanes, lane t ends with everyone's value t.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&values)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? values[i] : values[i + bit], bit);
      values[i] = upper ? received : values[i];
      values[i + bit] = upper ? values[i + bit] : received;
    }
  }
}

// Stores 16 rows of kTiles * 8 columns. `rows` are the lane's two, and `affines` begins at `first_column`.
template <class T, int kTiles>
__device__ __forceinline__ void store_sums(const GatherGemm& problem, float (&sums)[kTiles][4], const int (&rows)[2],
                                           int first_column, const detail::Affine<float>* affines) {
  const int t = threadIdx.x % 4;
  const int columns = problem.y_pitch - first_column;
  const auto offset_of = [&](int row) { return int64_t{row} * problem.y_pitch + first_column; };
  const float floor = problem.epilogue.relu ? 0.0F : -INFINITY;
  const auto finish = [&](float value) { return value < floor ? floor : value; };  // keeps NaN, as fmax would not

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const float4 pair = *reinterpret_cast<const float4*>(affines + 8 * tile + 2 * t);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[tile][2 * half] = fmaf(sums[tile][2 * half], pair.x, pair.y);
      sums[tile][2 * half + 1] = fmaf(sums[tile][2 * half + 1], pair.z, pair.w);
    }
  }
  if (problem.epilogue.residual != nullptr) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* residual = static_cast<const T*>(problem.epilogue.residual) + offset_of(rows[half]) + 2 * t;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (rows[half] >= problem.rows || 8 * tile >= columns) continue;
        const auto pair = *reinterpret_cast<const detail::Pack<T, 2>*>(residual + 8 * tile);
        sums[tile][2 * half] += detail::widen(pair.values[0]);
        sums[tile][2 * half + 1] += detail::widen(pair.values[1]);
      }
    }
  }

  T* y = static_cast<T*>(problem.y);
  if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int half = i / kTiles;
      const int tile = i % kTiles;
      if (rows[half] >= problem.rows || 8 * tile >= columns) continue;
      *reinterpret_cast<float2*>(y + offset_of(rows[half]) + 8 * tile + 2 * t) = {finish(sums[tile][2 * half]),
                                                                                  finish(sums[tile][2 * half + 1])};
    }
  } else {
    // Four lanes trade four 8-column pieces, so that each stores 16 bytes.
    static_assert(kTiles == 2 || kTiles % 4 == 0);
#pragma unroll
    for (int first = 0; first < 2 * kTiles; first += 4) {
      uint32_t values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[(first + i) % kTiles][2 * ((first + i) / kTiles)];
        values[i] = pack_pair<T>(finish(pair[0]), finish(pair[1]));
      }
      transpose_in_quad(values);
      const int row = kTiles == 2 ? (t < 2 ? rows[0] : rows[1]) : rows[first / kTiles];
      const int column = 8 * (kTiles == 2 ? t % 2 : first % kTiles + t);
      if (row < problem.rows && column < columns) {
        *reinterpret_cast<uint4*>(y + offset_of(row) + column) = {values[0], values[1], values[2], values[3]};
      }
    }
  }
}

}  // namespace spconv::cuda
