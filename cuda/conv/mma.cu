// The general kernel: mma.sync where the GPU has it for the dtype, and otherwise multiply-adds in the same layout.
//
// A block owns 128 rows. It walks the taps that any of them uses, 64 bytes of channels to a stage, gathering with zeros
// for the holes, and stores once. A warp skips the taps that its own rows lack.
#include "conv/dispatch.cuh"
#include "conv/int8_epilogue.cuh"
#include "conv/taps.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kThreads = 128;
constexpr int kRows = 128;
constexpr int kPieces = 4;  // of 16 bytes, in a row of a stage
constexpr int kRowBytes = 16 * kPieces;

// Two blocks or more fit every multiprocessor: 100 KiB, less one for each block, or 64 KiB without cp.async.
template <Math kMath, int kColumns>
struct Layout {
  static constexpr int kColumnWarps = kColumns == 128 ? 2 : 1;  // square warps read shared memory least
  static constexpr int kRowTiles = 2 * kColumnWarps;
  static constexpr int kTiles = kColumns / kColumnWarps / 8;
  // For the widest 16-bit tile, a third block hides more latency than a third stage.
  static constexpr bool kThreeBlocks = kColumns == 128 && sizeof(Element<kMath>) == 2;
  static constexpr int kStages = kHasAsyncCopies && kColumns != 64 && !kThreeBlocks ? 3 : 2;
  static constexpr int kStageBytes = (kRows + kColumns) * kRowBytes;
  static constexpr int kBlocksWithAsyncCopies = kColumns == 16 ? 6 : kColumns <= 64 ? 4 : kThreeBlocks ? 3 : 2;
  static constexpr int kBlocks = kHasAsyncCopies ? kBlocksWithAsyncCopies : kColumns <= 32 ? 3 : 2;
  static_assert(kRows == kThreads / 32 / kColumnWarps * 16 * kRowTiles, "the warps cover the tile");
  static_assert(2 * kStages * kStageBytes <= (kHasAsyncCopies ? 98 : 64) * 1024);
};

// Swizzled, so that eight consecutive rows of one piece fall in different banks. Columns follow the rows.
__device__ __forceinline__ uint32_t piece_at(unsigned row, unsigned piece) {
  return row * kRowBytes + 16 * (piece ^ (row / 2 % kPieces));
}

// A warp's share of a stage, as the addresses of a lane's first reads.
template <Math kMath, class L>
class WarpTile {
 public:
  using T = Element<kMath>;
  using Sums = Sum<T>[L::kRowTiles][L::kTiles][4];

  __device__ WarpTile(uint32_t stages, int first_row, int first_column) {
    const int lane = threadIdx.x % 32;
    first_column += kRows;
    if constexpr (kOnTensorCores<kMath>) {
      x_ = kept(stages + piece_at(first_row + lane % 16, lane / 16));
      weight_ = kept(stages + piece_at(first_column + lane / 16 * 8 + lane % 8, lane / 8 % 2));
    } else {
      x_ = kept(stages + piece_at(first_row + lane / 4, 0));
      weight_ = kept(stages + piece_at(first_column + 2 * (lane % 4), 0));
    }
  }

  // sums += x weight^T over the stage at this offset. Past its first `pieces`, it holds zeros.
  __device__ __forceinline__ void multiply(Sums& sums, uint32_t stage, int pieces) const {
    if constexpr (kOnTensorCores<kMath>) {
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        multiply_matrices(sums, (x_ + stage) ^ 16 * piece, (weight_ + stage) ^ 16 * piece);
      }
    } else if constexpr (kMath != Math::kInt8) {
#pragma unroll 1
      for (int piece = 0; piece < min(pieces, kPieces); ++piece) {
        multiply_and_add(sums, (x_ + stage) ^ 16 * piece, (weight_ + stage) ^ 16 * piece);
      }
    }
  }

 private:
  // Two pieces.
  __device__ __forceinline__ static void multiply_matrices(Sums& sums, uint32_t x, uint32_t weight) {
    static_assert(L::kTiles % 2 == 0, "one ldmatrix brings the weights of two");
    const auto load = [](uint32_t(&fragment)[4], uint32_t address) {
      load_matrices(fragment, address);
      if constexpr (kMath == Math::kTf32) {
#pragma unroll
        for (uint32_t& value : fragment) value = round_to_tf32(__uint_as_float(value));
      }
    };
    uint32_t left[L::kRowTiles][4];
#pragma unroll
    for (int m = 0; m < L::kRowTiles; ++m) load(left[m], x + 16 * m * kRowBytes);
#pragma unroll
    for (int tile = 0; tile < L::kTiles; tile += 2) {
      uint32_t right[4];
      load(right, weight + 8 * tile * kRowBytes);
#pragma unroll
      for (int m = 0; m < L::kRowTiles; ++m) {
        mma<T>(sums[m][tile], left[m], right[0], right[1]);
        mma<T>(sums[m][tile + 1], left[m], right[2], right[3]);
      }
    }
  }

  // One piece.
  __device__ __forceinline__ static void multiply_and_add(Sums& sums, uint32_t x, uint32_t weight) {
    constexpr int kChannels = 16 / sizeof(T);
    using Piece = detail::Pack<T, kChannels>;
    Piece left[2 * L::kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * L::kRowTiles; ++i) left[i] = read_shared<Piece>(x + 8 * i * kRowBytes);
#pragma unroll
    for (int n = 0; n < 2 * L::kTiles; ++n) {
      const auto right = read_shared<Piece>(weight + (n / 2 * 8 + n % 2) * kRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * L::kRowTiles; ++i) {
        float& sum = sums[i / 2][n / 2][2 * (i % 2) + n % 2];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          sum = fmaf(detail::widen(left[i].values[c]), detail::widen(right.values[c]), sum);
        }
      }
    }
  }

  uint32_t x_, weight_;
};

template <Math kMath, int kColumns>
__global__ void __launch_bounds__(kThreads, Layout<kMath, kColumns>::kBlocks)
    mma_kernel(const __grid_constant__ GatherGemm problem) {
  wait_for_earlier_kernels();
  if ((kMath == Math::kTf32 || kMath == Math::kInt8) && !kOnTensorCores<kMath>) __trap();
  using L = Layout<kMath, kColumns>;
  using T = Element<kMath>;
  __shared__ union alignas(128) {
    char stages[L::kStages * L::kStageBytes];
    Affines<kColumns> affines;
  } shared;
  const uint32_t stages = shared_address(shared.stages);

  // The block's tile, and the warp's.
  const int column_tiles = ceil_div(problem.out_channels, kColumns);
  if (blockIdx.x / column_tiles >= problem.tiles_in_use(kRows)) return;
  const int first_position = blockIdx.x / column_tiles * kRows;
  const int first_column = blockIdx.x % column_tiles * kColumns;
  const int row_pieces = problem.in_channels / static_cast<int>(16 / sizeof(T));
  const int row_bytes = 16 * row_pieces;
  const int warp = uniform(threadIdx.x / 32);
  const int warp_row = warp / L::kColumnWarps * 16 * L::kRowTiles;
  const int warp_column = warp % L::kColumnWarps * 8 * L::kTiles;

  static_assert(kRows == 2 * Table::kMaskRows && Table::kRowAlignment % kRows == 0, "two whole masks are read");
  const uint2 masks = problem.masks != nullptr
                          ? __ldg(reinterpret_cast<const uint2*>(problem.masks) + first_position / kRows)
                          : uint2{problem.full_mask, problem.full_mask};
  const uint32_t mask = masks.x | masks.y;
  const uint32_t warp_mask = warp_row < Table::kMaskRows ? masks.x : masks.y;

  // Fetch a tap's sources, one tap ahead of loading. A thread owns a piece of four adjacent positions. In a stage they
  // lie eight rows apart, where they are swizzled alike, and so a lane ends with adjacent positions too.
  constexpr int kOwners = kThreads / kPieces;
  constexpr int kOwnRows = kRows / kOwners;
  constexpr int kOwnColumns = ceil_div(kColumns, kOwners);
  static_assert(kOwnRows == 4 && (kOwnColumns == 1 || kColumns % kOwners == 0));
  const int owner = threadIdx.x / kPieces;
  const int own_piece = threadIdx.x % kPieces;
  const int4* own_entries = reinterpret_cast<const int4*>(problem.entries + first_position) + owner;
  TapWalk walk(mask);
  int next_tap;  // -1 past the last
  int4 next_sources;
  const auto fetch = [&] {
    next_tap = walk.next(problem) ? walk.tap() : -1;
    const void* entries = row_address(own_entries, 16 * max(next_tap, 0), static_cast<int>(problem.pitch / 4));
    next_sources = __ldg(static_cast<const int4*>(entries));
  };

  // Load, kStages - 1 steps ahead of multiplying. Past the last tap, it loads zeros.
  const uint32_t x_target = kept(stages + piece_at(owner / 8 * 32 + owner % 8, own_piece));
  const uint32_t weight_target = kept(stages + piece_at(kRows + owner, own_piece));
  const bool owns_columns = kColumns >= kOwners || owner < kColumns;
  const int columns_left = problem.out_channels - first_column - owner;
  const void* own_weight = row_address(problem.weight, (first_column + owner) * problem.taps, row_bytes);
  Copies<kOwnRows> x_copies;
  Copies<kOwnColumns> weight_copies;
  int tap;
  int sources[kOwnRows];
  int first_piece = row_pieces;
  const auto load = [&](uint32_t stage) {
    if ((first_piece += kPieces) >= row_pieces) {
      first_piece = 0;
      tap = next_tap;
      memcpy(sources, &next_sources, sizeof(sources));
    }
    const int piece = first_piece + own_piece;
    const bool inside = tap >= 0 && piece < row_pieces;
    const void* x = row_address(problem.x, piece, 16);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      x_copies.start(i, x_target + stage + 8 * i * kRowBytes, row_address(x, sources[i], row_bytes),
                     inside && sources[i] >= 0);
    }
    // In the branch above, the assembler would fetch into other registers, and wait at once to move them.
    if (first_piece == 0) fetch();
    const void* weight = row_address(row_address(own_weight, piece, 16), tap, row_bytes);
#pragma unroll
    for (int i = 0; i < kOwnColumns && owns_columns; ++i) {
      weight_copies.start(i, weight_target + stage + i * kOwners * kRowBytes,
                          row_address(weight, i * kOwners * problem.taps, row_bytes),
                          inside && i * kOwners < columns_left);
    }
    commit_copies();
  };
  const auto land = [&] {
    x_copies.land();
    if (owns_columns) weight_copies.land();
  };
  fetch();
#pragma unroll 1
  for (int i = 0; i < L::kStages - 1; ++i) {
    load(i * L::kStageBytes);
    land();
  }

  // Multiply.
  constexpr uint32_t kLastStage = (L::kStages - 1) * L::kStageBytes;
  const WarpTile<kMath, L> tile(stages, warp_row, warp_column);
  typename WarpTile<kMath, L>::Sums sums = {};
  uint32_t stage = 0, free_stage = kLastStage;
  for (TapCount taps(problem, mask); taps.next(problem);) {
    const bool wanted = __any_sync(kAllLanes, taps.is_in(warp_mask));
    int pieces = row_pieces;
#pragma unroll 1
    do {
      wait_for_copies<L::kStages - 2>();
      __syncthreads();
      load(free_stage);
      if (wanted) tile.multiply(sums, stage, pieces);
      land();
      free_stage = stage;
      stage = stage == kLastStage ? 0 : stage + L::kStageBytes;
    } while ((pieces -= kPieces) > 0);
  }

  // Store. The affines take the place of the stages.
  int rows[L::kRowTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * L::kRowTiles; ++i) {
    rows[i / 2][i % 2] = row_at(problem, first_position + warp_row + i / 4 * 32 + threadIdx.x % 32 / 4 * 4 + i % 4);
  }
  wait_for_copies<0>();
  if (problem.has_affine) {
    __syncthreads();
    shared.affines.load(problem, first_column, kThreads);
    __syncthreads();
  }
  finish<T>(problem, sums, rows, first_column + warp_column, shared.affines.of + warp_column);
}
}  // namespace

void run_mma(const Context& context, const GatherGemm& problem, Math math, Tile tile) {
  void (*kernel)(GatherGemm) = nullptr;
  with_constant<Math::kFloat16, Math::kBFloat16, Math::kTf32, Math::kFloat32, Math::kInt8>(math, [&](auto kMath) {
    with_tile<kMmaTiles>(tile, [&](auto /*rows*/, auto columns) {
      kernel = mma_kernel<decltype(kMath)::value, decltype(columns)::value>;
    });
  });
  const int64_t blocks = ceil_div(problem.positions(), tile.rows) * ceil_div(problem.out_channels, tile.columns);
  launch(context, kernel, {blocks, kThreads}, problem);
}

}  // namespace spconv::cuda
