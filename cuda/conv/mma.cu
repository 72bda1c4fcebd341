// The general kernel: int8, 16 bits and TF32 through mma.sync, fp32 through plain multiply-adds in the same layout.
//
// A block owns 128 rows. It walks the taps that any of them uses, 64 bytes of channels to a stage, gathering with
// zero-filling cp.async, and stores once.
#include "conv/dispatch.cuh"
#include "conv/int8_epilogue.cuh"
#include "conv/taps.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kThreads = 256;
constexpr int kRows = 128;
constexpr int kStages = 4;
constexpr int kPieces = 4;  // of 16 bytes, in a row of a stage

// Swizzled, so that eight consecutive rows of one piece fall in different banks. Unused below sm_80.
[[maybe_unused]] __device__ __forceinline__ int piece_at(int row, int piece) {
  return row * kPieces + (piece ^ (row / 2 % kPieces));
}

// sums += x[first_row...] weight[first_column...]^T over the first `pieces` of a stage. Columns follow the rows in it.
template <Math kMath, int kRowTiles, int kTiles>
__device__ __forceinline__ void multiply(Sum<Element<kMath>> (&sums)[kRowTiles][kTiles][4], const float4* stage,
                                         int first_row, int first_column, int pieces) {
  const int lane = threadIdx.x % 32;
  if constexpr (kMath == Math::kFloat32) {
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      float4 x[kRowTiles][2];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) x[i / 2][i % 2] = stage[piece_at(first_row + 8 * i + lane / 4, piece)];
#pragma unroll
      for (int n = 0; n < 2 * kTiles; ++n) {
        const float4 w = stage[piece_at(kRows + first_column + 8 * (n / 2) + 2 * (lane % 4) + n % 2, piece)];
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const float4& v = x[i / 2][i % 2];
          float& sum = sums[i / 2][n / 2][2 * (i % 2) + n % 2];
          sum = fmaf(v.w, w.w, fmaf(v.z, w.z, fmaf(v.y, w.y, fmaf(v.x, w.x, sum))));
        }
      }
    }
  } else {
    const auto load = [&](uint32_t(&fragment)[4], int row, int piece) {
      load_matrices(fragment, shared_address(stage + piece_at(row, piece)));
      if constexpr (kMath == Math::kTf32) {
#pragma unroll
        for (uint32_t& value : fragment) value = round_to_tf32(__uint_as_float(value));
      }
    };
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      uint32_t x[kRowTiles][4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) load(x[m], first_row + 16 * m + lane % 16, piece + lane / 16);
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        uint32_t w[4];
        load(w, kRows + first_column + 8 * (tile + lane / 16) + lane % 8, piece + lane / 8 % 2);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          mma<Element<kMath>>(sums[m][tile], x[m], w[0], w[1]);
          mma<Element<kMath>>(sums[m][tile + 1], x[m], w[2], w[3]);
        }
      }
    }
  }
}

template <Math kMath, int kColumns>
__global__ void __launch_bounds__(kThreads, 2) mma_kernel(const __grid_constant__ GatherGemm problem) {
#if __CUDA_ARCH__ >= 800
  using T = Element<kMath>;
  constexpr int kColumnWarps = kColumns > 16 ? 2 : 1;
  constexpr int kRowTiles = kColumnWarps;
  constexpr int kTiles = kColumns / kColumnWarps / 8;
  constexpr int kStageSize = (kRows + kColumns) * kPieces;
  extern __shared__ float4 stages[];
  __shared__ Affines<kColumns> affines;

  static_assert(kRows == kThreads / 32 / kColumnWarps * 16 * kRowTiles, "the warps cover the tile");
  static_assert(kTiles % 2 == 0, "one ldmatrix brings the weights of two");

  // The block's tile.
  const int column_tiles = ceil_div(problem.out_channels, kColumns);
  if (blockIdx.x / column_tiles >= problem.tiles_in_use(kRows)) return;
  const int first_position = blockIdx.x / column_tiles * kRows;
  const int first_column = blockIdx.x % column_tiles * kColumns;
  const int row_pieces = problem.in_channels / static_cast<int>(16 / sizeof(T));
  const int row_bytes = 16 * row_pieces;

  // Load. It runs kStages - 1 steps ahead of multiplying, and a tap's sources are fetched one tap ahead of that.
  const int own_row = threadIdx.x / kPieces;
  const int own_piece = threadIdx.x % kPieces;
  constexpr int kOwners = kThreads / kPieces;
  // A thread's two rows are swizzled alike, as are its columns, which lie kOwners apart.
  static_assert(kRows == 2 * kOwners && kOwners % (2 * kPieces) == 0);
  const uint32_t x_target = shared_address(stages + piece_at(2 * own_row, own_piece));
  const uint32_t weight_target = shared_address(stages + piece_at(kRows + own_row, own_piece));
  static_assert(kRows == 2 * Table::kMaskRows && Table::kRowAlignment % kRows == 0, "two whole masks are read");
  const int first_mask = first_position / Table::kMaskRows;
  TapWalk walk(problem.masks != nullptr ? problem.masks[first_mask] | problem.masks[first_mask + 1]
                                        : problem.full_mask);
  int tap = -1;
  int next_tap;
  int2 sources;
  int2 next_sources = {};
  const auto fetch = [&] {
    next_tap = walk.next(problem) ? walk.tap() : -1;
    if (next_tap < 0) return;
    next_sources =
        __ldg(reinterpret_cast<const int2*>(problem.entries + next_tap * problem.pitch + first_position) + own_row);
  };
  int loaded_pieces = row_pieces;
  unsigned loaded_steps = 0;
  const auto load = [&] {
    if (loaded_pieces >= row_pieces && next_tap >= 0) {
      tap = next_tap;
      sources = next_sources;
      loaded_pieces = 0;
      fetch();
    }
    if (loaded_pieces < row_pieces) {
      const uint32_t stage = loaded_steps++ % kStages * kStageSize * 16;
      const int piece = loaded_pieces + own_piece;
      const bool inside = piece < row_pieces;
      const void* x = row_address(problem.x, piece, 16);
      copy_async(x_target + stage, row_address(x, sources.x, row_bytes), inside && sources.x >= 0);
      copy_async(x_target + stage + kPieces * 16, row_address(x, sources.y, row_bytes), inside && sources.y >= 0);
      const void* weight = row_address(problem.weight, piece, 16);
#pragma unroll
      for (int i = 0; i < kColumns; i += kOwners) {
        if (kColumns < kOwners && own_row >= kColumns) break;
        const int column = first_column + own_row + i;
        copy_async(weight_target + stage + i * kPieces * 16,
                   row_address(weight, column * problem.taps + tap, row_bytes),
                   inside && column < problem.out_channels);
      }
      loaded_pieces += kPieces;
    }
    commit_copies();
  };

  fetch();
  affines.load(problem, first_column, kThreads);
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) load();

  // Multiply.
  const int warp_row = threadIdx.x / 32 / kColumnWarps * 16 * kRowTiles;
  const int warp_column = threadIdx.x / 32 % kColumnWarps * 8 * kTiles;
  Sum<T> sums[kRowTiles][kTiles][4] = {};
#pragma unroll 1
  for (unsigned step = 0, pieces_left = row_pieces; step < loaded_steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load();
    multiply<kMath>(sums, stages + step % kStages * kStageSize, warp_row, warp_column, min(pieces_left, kPieces));
    pieces_left = pieces_left > kPieces ? pieces_left - kPieces : row_pieces;
  }

  // Store.
  __syncthreads();  // for the affines, had there been no step
  int rows[kRowTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    rows[i / 2][i % 2] = row_at(problem, first_position + warp_row + 8 * i + threadIdx.x % 32 / 4);
  }
  finish<T>(problem, sums, rows, first_column + warp_column, affines.of + warp_column);
#else
  __trap();
#endif
}
}  // namespace

void run_mma(const Context& context, const GatherGemm& problem, Math math, int columns) {
  void (*kernel)(GatherGemm) = nullptr;
  with_constant<Math::kFloat16, Math::kBFloat16, Math::kTf32, Math::kFloat32, Math::kInt8>(math, [&](auto kMath) {
    with_constant<16, 32, 64, 128>(
        columns, [&](auto kColumns) { kernel = mma_kernel<decltype(kMath)::value, decltype(kColumns)::value>; });
  });
  const int64_t blocks = ceil_div(problem.positions(), kRows) * ceil_div(problem.out_channels, columns);
  launch(context, kernel, {blocks, kThreads, kStages * (kRows + columns) * kPieces * 16}, problem);
}

}  // namespace spconv::cuda
