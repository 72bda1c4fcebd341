// The general weight-gradient kernel. A block sums one square tile over its share of a tap's pairs, gathering both
// operands. On small tiles the warps divide the pairs instead of the tile, and add their sums at the end.
#include "conv/dispatch.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.h"
#include "weight_gradient/share.cuh"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kThreads = 256;

template <Math kMath, int kWidth>
struct Layout {
  using T = Element<kMath>;
  static constexpr int kWarpRows = kWidth < 32 ? kWidth : 32;
  static constexpr int kWarpColumns = kWidth < 64 ? kWidth : 64;
  static constexpr int kTileWarps = kWidth / kWarpRows * (kWidth / kWarpColumns);
  static constexpr int kPairWarps = kThreads / 32 / kTileWarps;
  static constexpr int kWarpPairs = kWidth == 128 ? 64 / sizeof(T) : 32 / sizeof(T);
  static constexpr int kChunk = kPairWarps * kWarpPairs;
  static constexpr int kPitch = kWidth + 8;  // keeps both kinds of fragment load free of bank conflicts
  static constexpr int kOperandSize = kChunk * kPitch;
  static constexpr int kStages = kWidth == 32 ? 3 : 4;
  static constexpr int kStagesBytes = kStages * 2 * kOperandSize * sizeof(T);
  static constexpr int kListSlots = 2 * (kStages - 1);
  static constexpr int kSharedBytes = kStagesBytes + kListSlots * 2 * kChunk * sizeof(int32_t);
  static_assert(kPairWarps * kWidth * kWidth * sizeof(float) <= kSharedBytes);
};

// Where a lane's sums[i / 2][tile][2 * (i % 2)] lies in its warp's tile; the next value lies beside it. Exact fp32 is
// not tied to an instruction's layout, and takes adjacent rows and columns, which load together.
template <Math kMath, int kRowTiles>
__device__ __forceinline__ int2 row_and_column(int i, int tile) {
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  if constexpr (kMath == Math::kFloat32) return {2 * kRowTiles * g + i, 16 * (tile / 2) + 4 * t + 2 * (tile % 2)};
  return {8 * i + g, 8 * tile + 2 * t};
}

// sums += a^T b over 32 bytes' worth of pairs. Both are [pair, channel].
template <Math kMath, int kPitch, int kRowTiles, int kTiles>
__device__ __forceinline__ void multiply(float (&sums)[kRowTiles][kTiles][4], const Element<kMath>* a,
                                         const Element<kMath>* b) {
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  if constexpr (kMath == Math::kFloat32) {
#pragma unroll 2
    for (int pair = 0; pair < 8; ++pair) {
      const auto left = reinterpret_cast<const detail::Pack<float, 2 * kRowTiles>*>(a + pair * kPitch)[g];
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        const auto right = reinterpret_cast<const detail::Pack<float, 4>*>(b + pair * kPitch + 8 * tile)[t];
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            float& sum = sums[i / 2][tile + j / 2][2 * (i % 2) + j % 2];
            sum = fmaf(left.values[i], right.values[j], sum);
          }
        }
      }
    }
  } else {
    uint32_t left[kRowTiles][4];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if constexpr (kMath == Math::kTf32) {
#pragma unroll
        for (int i = 0; i < 4; ++i) left[m][i] = round_to_tf32(a[(t + i / 2 * 4) * kPitch + 16 * m + i % 2 * 8 + g]);
      } else {
        load_matrices_transposed(left[m],
                                 shared_address(a + (lane / 16 * 8 + lane % 8) * kPitch + 16 * m + lane / 8 % 2 * 8));
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      uint32_t right[4];
      if constexpr (kMath == Math::kTf32) {
#pragma unroll
        for (int i = 0; i < 4; ++i) right[i] = round_to_tf32(b[(t + i % 2 * 4) * kPitch + 8 * (tile + i / 2) + g]);
      } else {
        load_matrices_transposed(right, shared_address(b + lane % 16 * kPitch + 8 * (tile + lane / 16)));
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        mma<Element<kMath>>(sums[m][tile], left[m], right[0], right[1]);
        mma<Element<kMath>>(sums[m][tile + 1], left[m], right[2], right[3]);
      }
    }
  }
}

template <Math kMath, int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth <= 32 ? 3 : 2) pair_mma_kernel(const PairGemm problem) {
#if __CUDA_ARCH__ >= 800
  using L = Layout<kMath, kWidth>;
  using T = typename L::T;
  constexpr int kPieceWidth = 16 / sizeof(T);
  constexpr int kRowPieces = kWidth / kPieceWidth;
  constexpr int kOwnPairs = L::kChunk * kRowPieces / kThreads;
  constexpr int kPairsAtOnce = kThreads / kRowPieces;  // adjacent, since their rows often share a cache line
  extern __shared__ uint4 shared[];
  T* stages = reinterpret_cast<T*>(shared);

  static_assert(kOwnPairs * kPairsAtOnce == L::kChunk, "the threads cover a chunk");
  static_assert(2 * L::kChunk <= 4 * kThreads, "one copy from each thread brings both lists");

  // The block's tile and pairs.
  const Place place(problem, kWidth, kWidth);
  const Share share = find_share<L::kChunk>(problem, place.split);
  if (share.chunks == 0 && problem.partials != nullptr) return;

  const int own_pair = threadIdx.x / kRowPieces;
  const int own_channel = threadIdx.x % kRowPieces * kPieceWidth;

  // Load. A chunk's row numbers are copied with the gathers of an earlier chunk. Loaded in the ordinary way they would
  // queue behind those gathers, and every chunk would wait out a full trip to memory.
  auto* lists = reinterpret_cast<int32_t*>(shared + L::kStagesBytes / sizeof(uint4));  // [slot, y or x, pair]
  const auto lists_of = [&](unsigned chunk) { return lists + chunk % L::kListSlots * 2 * L::kChunk; };
  const int32_t* own_list =
      (4 * threadIdx.x < L::kChunk ? problem.pairs.y_rows(share.tap) : problem.pairs.x_rows(share.tap)) +
      share.first * L::kChunk + 4 * threadIdx.x % L::kChunk;
  const auto load_lists = [&](int chunk) {
    if (4 * threadIdx.x >= 2 * L::kChunk || chunk >= share.chunks) return;
    copy_async(shared_address(lists_of(chunk) + 4 * threadIdx.x), own_list + chunk * share.stride * L::kChunk);
  };

  // Channels past the end are left as they are: they only reach sums that are not stored.
  const T* y_grad = static_cast<const T*>(problem.y_grad) + place.row + own_channel;
  const T* x = static_cast<const T*>(problem.x) + place.column + own_channel;
  const auto gather = [&](uint32_t target, const T* matrix, const int32_t* list, int first_channel, int channels) {
    int rows[kOwnPairs];
#pragma unroll
    for (int i = 0; i < kOwnPairs; ++i) rows[i] = list[own_pair + i * kPairsAtOnce];
    if (first_channel + own_channel >= channels) return;
#pragma unroll
    for (int i = 0; i < kOwnPairs; ++i) {
      copy_async(target + i * kPairsAtOnce * L::kPitch * sizeof(T), row_address(matrix, rows[i], channels * sizeof(T)),
                 rows[i] >= 0);
    }
  };
  const uint32_t own_target = shared_address(stages + own_pair * L::kPitch + own_channel);
  const auto load = [&](unsigned chunk) {
    load_lists(chunk + L::kStages - 1);
    if (chunk < share.chunks) {
      const uint32_t target = own_target + chunk % L::kStages * (L::kStagesBytes / L::kStages);
      gather(target, y_grad, lists_of(chunk), place.row, problem.out_channels);
      gather(target + L::kOperandSize * sizeof(T), x, lists_of(chunk) + L::kChunk, place.column, problem.in_channels);
    }
    commit_copies();
  };
  for (int chunk = 0; chunk < L::kStages - 1; ++chunk) load_lists(chunk);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  // Multiply.
  const int warp = threadIdx.x / 32;
  const int pair_warp = warp / L::kTileWarps;
  const int warp_row = warp % (kWidth / L::kWarpRows) * L::kWarpRows;
  const int warp_column = warp % L::kTileWarps / (kWidth / L::kWarpRows) * L::kWarpColumns;
  const bool inside = place.row + warp_row < problem.out_channels && place.column + warp_column < problem.in_channels;
  float sums[L::kWarpRows / 16][L::kWarpColumns / 8][4] = {};

#pragma unroll 1
  for (int chunk = 0; chunk < L::kStages - 1; ++chunk) load(chunk);
#pragma unroll 1
  for (int chunk = 0; chunk < share.chunks; ++chunk) {
    wait_for_copies<L::kStages - 2>();
    __syncthreads();
    load(chunk + L::kStages - 1);
    if (!inside) continue;
    const T* first = stages + chunk % L::kStages * 2 * L::kOperandSize + pair_warp * L::kWarpPairs * L::kPitch;
#pragma unroll
    for (int k = 0; k < L::kWarpPairs; k += 2 * kPieceWidth) {
      multiply<kMath, L::kPitch>(sums, first + k * L::kPitch + warp_row,
                                 first + L::kOperandSize + k * L::kPitch + warp_column);
    }
  }

  // Add the warps' sums through shared memory, and store.
  wait_for_copies<0>();
  __syncthreads();
  constexpr int kCells = kWidth * kWidth / 2;
  auto* cells = reinterpret_cast<float2*>(shared);  // [pair warp, row, column / 2]
#pragma unroll
  for (int i = 0; i < L::kWarpRows / 8; ++i) {
#pragma unroll
    for (int tile = 0; tile < L::kWarpColumns / 8; ++tile) {
      const auto [row, column] = row_and_column<kMath, L::kWarpRows / 16>(i, tile);
      const float* sum = &sums[i / 2][tile][2 * (i % 2)];
      cells[pair_warp * kCells + ((warp_row + row) * kWidth + warp_column + column) / 2] = {sum[0], sum[1]};
    }
  }
  __syncthreads();
  const Target target = target_of(problem, place);
  for (int cell = threadIdx.x; cell < kCells; cell += kThreads) {
    float2 total = cells[cell];
#pragma unroll
    for (int other = 1; other < L::kPairWarps; ++other) {
      total.x += cells[other * kCells + cell].x;
      total.y += cells[other * kCells + cell].y;
    }
    const int row = place.row + 2 * cell / kWidth;
    const int column = place.column + 2 * cell % kWidth;
    if (row >= target.rows || column >= target.columns) continue;
    const int64_t offset = row * target.pitch + column;
    if (target_dtype(problem) == DType::kFloat32) {
      *reinterpret_cast<float2*>(static_cast<float*>(target.data) + offset) = total;
    } else if constexpr (!std::is_same_v<T, float>) {
      *reinterpret_cast<uint32_t*>(static_cast<T*>(target.data) + offset) = pack_pair<T>(total.x, total.y);
    }
  }
#else
  __trap();
#endif
}

struct Variant {
  void (*kernel)(PairGemm);
  int shared_bytes;
};

Variant variant_of(Math math, int width) {
  Variant variant{};
  with_math(math, [&](auto kMath) {
    with_constant<16, 32, 64, 128>(width, [&](auto kWidth) {
      variant = {pair_mma_kernel<decltype(kMath)::value, decltype(kWidth)::value>,
                 Layout<decltype(kMath)::value, decltype(kWidth)::value>::kSharedBytes};
    });
  });
  return variant;
}
}  // namespace

int resident_pair_mma_blocks(const Context& context, Math math, int width) {
  const Variant variant = variant_of(math, width);
  return resident_blocks(context, reinterpret_cast<const void*>(variant.kernel), kThreads, variant.shared_bytes);
}

void run_pair_mma(const Context& context, const PairGemm& problem, Math math, int width) {
  const Variant variant = variant_of(math, width);
  const int64_t tiles = int64_t{ceil_div(problem.out_channels, width)} * ceil_div(problem.in_channels, width);
  launch(context, variant.kernel, {problem.splits * tiles, kThreads, variant.shared_bytes}, problem);
}

}  // namespace spconv::cuda
