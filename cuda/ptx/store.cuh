// From a warp's sums, laid out as in mma.cuh, to rows in global memory.
#pragma once

#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

namespace spconv::cuda {

// A row-major matrix. What falls outside it is not stored.
struct Target {
  void* data;
  int64_t rows;
  int columns;  // whole 16-byte pieces
  int64_t pitch;
};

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

// Stores 16 rows of kTiles * 8 columns. `rows` are the lane's two.
template <class T, int kTiles>
__device__ __forceinline__ void store_rows(const Target& target, const float (&sums)[kTiles][4], const int (&rows)[2],
                                           int first_column) {
  const int t = threadIdx.x % 4;
  const int columns = target.columns - first_column;
  const auto start_of = [&](int row) { return static_cast<T*>(target.data) + row * target.pitch + first_column; };
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int half = i / kTiles;
      const int tile = i % kTiles;
      if (rows[half] >= target.rows || 8 * tile >= columns - 2 * t) continue;
      *reinterpret_cast<float2*>(start_of(rows[half]) + 8 * tile + 2 * t) = {sums[tile][2 * half],
                                                                             sums[tile][2 * half + 1]};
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
        values[i] = pack_pair<T>(pair[0], pair[1]);
      }
      transpose_in_quad(values);
      const int row = kTiles == 2 ? (t < 2 ? rows[0] : rows[1]) : rows[first / kTiles];
      const int column = 8 * (kTiles == 2 ? t % 2 : first % kTiles + t);
      if (row < target.rows && column < columns) {
        *reinterpret_cast<uint4*>(start_of(row) + column) = {values[0], values[1], values[2], values[3]};
      }
    }
  }
}

}  // namespace spconv::cuda
