// From a warp's int32 sums to rows of y.
#pragma once

#include "conv/epilogue.cuh"

namespace spconv::cuda {

// Calls body(T{}) with the type of a residual or a result that is not int8.
template <class Body>
__device__ __forceinline__ void with_float_type(const GatherGemm& problem, const Body& body) {
  if (problem.int8.dtype == DType::kFloat16) return body(Half{});
  if (problem.int8.dtype == DType::kBFloat16) return body(BFloat16{});
  body(float{});
}

__device__ __forceinline__ void scale_pair(float* pair, int32_t first, int32_t second,
                                           const detail::Affine<float>* affines) {
  const float4 both = *reinterpret_cast<const float4*>(affines);
  pair[0] = detail::scaled_sum(first, both.x, both.y);
  pair[1] = detail::scaled_sum(second, both.z, both.w);
}

// Adds the word's lower or upper two bytes. Converting a byte takes a slow unit, so a dot product widens it first.
__device__ __forceinline__ void add_int8_pair(const GatherGemm& problem, float* pair, uint32_t word, int half) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int residual = __dp4a(static_cast<int>(word), 1 << 8 * (2 * half + i), 0);
    pair[i] = detail::with_residual(pair[i], residual, problem.int8.residual);
  }
}

// With the ReLU, if there is one.
__device__ __forceinline__ uint32_t quantize_pairs(const GatherGemm& problem, const float* first, const float* second) {
  return detail::quantized({first[0], first[1], second[0], second[1]}, problem.int8.output_reciprocal,
                           problem.epilogue.relu ? 0 : -detail::kInt8Limit);
}

// A quad holds 32 columns of two rows, which are four pieces of 16 bytes. In memory lane t has piece t / 2 of row t
// % 2. Beside the sums, word i has the lane's two pairs from the piece of lane i.
class QuadPieces {
 public:
  __device__ QuadPieces(const GatherGemm& problem, const int (&rows)[2], int first_column) {
    const int row = threadIdx.x % 2 == 0 ? rows[0] : rows[1];
    const int column = first_column + 16 * (threadIdx.x % 4 / 2);
    offset_ = int64_t{row} * problem.y_pitch + column;
    columns_ = row < problem.rows ? problem.y_pitch - column : 0;
  }

  __device__ uint4 load(const void* matrix, int column) const {
    if (column >= columns_) return {};
    return *reinterpret_cast<const uint4*>(static_cast<const int8_t*>(matrix) + offset_ + column);
  }

  __device__ static void deal(uint4 piece, uint32_t (&words)[4]) {
    words[0] = __byte_perm(piece.x, piece.z, kLowPairs);
    words[1] = __byte_perm(piece.x, piece.z, kHighPairs);
    words[2] = __byte_perm(piece.y, piece.w, kLowPairs);
    words[3] = __byte_perm(piece.y, piece.w, kHighPairs);
    transpose_in_quad(words);
  }

  __device__ void store(void* matrix, int column, uint32_t (&words)[4], bool has_piece) const {
    transpose_in_quad(words);
    if (column >= columns_ || !has_piece) return;
    *reinterpret_cast<uint4*>(static_cast<int8_t*>(matrix) + offset_ + column) = {
        __byte_perm(words[0], words[1], kLowPairs), __byte_perm(words[2], words[3], kLowPairs),
        __byte_perm(words[0], words[1], kHighPairs), __byte_perm(words[2], words[3], kHighPairs)};
  }

 private:
  static constexpr int kLowPairs = 0x5410, kHighPairs = 0x7632;

  int64_t offset_;
  int columns_;
};

// As finish in epilogue.cuh.
template <class T, int kRowTiles, int kTiles>
__device__ __forceinline__ void finish(const GatherGemm& problem, int32_t (&sums)[kRowTiles][kTiles][4],
                                       const int (&rows)[kRowTiles][2], int first_column,
                                       const detail::Affine<float>* affines) {
  static_assert(std::is_same_v<T, int8_t> && (kTiles == 2 || kTiles % 4 == 0));
  constexpr int kGroups = (kTiles + 3) / 4;    // of 32 columns
  constexpr int kWords = kTiles == 2 ? 2 : 4;  // in use
  const bool has_int8_residual = problem.epilogue.residual != nullptr && problem.int8.residual != 0;
  uint4 residuals[kRowTiles][kGroups];
  if (has_int8_residual) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kGroups; ++i) {
      residuals[i / kGroups][i % kGroups] =
          QuadPieces(problem, rows[i / kGroups], first_column).load(problem.epilogue.residual, 32 * (i % kGroups));
    }
  }

  float values[kRowTiles][kTiles][4];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int32_t* pair = &sums[i / 2][tile][2 * (i % 2)];
      scale_pair(&values[i / 2][tile][2 * (i % 2)], pair[0], pair[1], affines + 8 * tile + 2 * (threadIdx.x % 4));
    }
  }
  const auto pair_in = [&](int m, int group, int word, int pair) {
    return &values[m][4 * group + word / 2 * 2 + pair][2 * (word % 2)];
  };

  if (has_int8_residual) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kGroups; ++i) {
      uint32_t words[4];
      QuadPieces::deal(residuals[i / kGroups][i % kGroups], words);
#pragma unroll
      for (int j = 0; j < 2 * kWords; ++j) {
        add_int8_pair(problem, pair_in(i / kGroups, i % kGroups, j / 2, j % 2), words[j / 2], j % 2);
      }
    }
  } else if (problem.epilogue.residual != nullptr) {
    with_float_type(problem, [&](auto zero) {
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) add_residual<decltype(zero)>(problem, values[m], rows[m], first_column);
    });
  }

  if (problem.int8.output_reciprocal != 0) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const QuadPieces pieces(problem, rows[m], first_column);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        uint32_t words[4] = {};
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          words[i] = quantize_pairs(problem, pair_in(m, group, i, 0), pair_in(m, group, i, 1));
        }
        pieces.store(problem.y, 32 * group, words, threadIdx.x % 4 < kWords);
      }
    }
    return;
  }
  if (problem.epilogue.relu) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles * kTiles; ++i) apply_relu(&values[i / 2 / kTiles][i / 2 % kTiles][2 * (i % 2)]);
  }
  const Target y{problem.y, problem.rows, problem.y_pitch, problem.y_pitch};
  with_float_type(problem, [&](auto zero) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) store_rows<decltype(zero)>(y, values[m], rows[m], first_column);
  });
}

}  // namespace spconv::cuda
