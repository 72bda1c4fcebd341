// The general weight-gradient kernel. A block sums one square tile over its share of a tap's pairs, gathering both
// operands. On small tiles the warps divide the pairs instead of the tile, and add their sums at the end.
#include <algorithm>

#include "conv/dispatch.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.h"
#include "weight_gradient/share.cuh"

namespace spconv::cuda {

using detail::ceil_div;
using detail::Pack;

namespace {
constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

template <Math kOwnMath, int kOwnWidth>
struct Layout {
  static constexpr Math kMath = kOwnMath;
  static constexpr int kWidth = kOwnWidth;
  using T = Element<kMath>;
  static constexpr int kWarpRows = kWidth == 128 ? 64 : std::min(kWidth, 32);
  static constexpr int kWarpColumns = std::min(kWidth, 64);
  static constexpr int kTileWarps = kWidth / kWarpRows * (kWidth / kWarpColumns);
  static constexpr int kPairWarps = kWarps / kTileWarps;
  static constexpr int kStepPairs = 32 / sizeof(T);
  static constexpr int kWarpPairs = (kWidth == 128 ? 2 : 1) * kStepPairs;
  static constexpr int kBlocks = kWidth == 128 ? 2 : kWidth == 64 ? 3 : 5;  // that the registers hold
  static constexpr int kChunk = kPairWarps * kWarpPairs;
  static constexpr int kOperandSize = kChunk * kWidth;
  static constexpr int kStageBytes = 2 * kOperandSize * sizeof(T);

  // Chunks whose copies are under way. Without cp.async, there is one, which waits in registers.
  static constexpr int ahead(bool async) { return !async ? 1 : kWidth == 16 ? 3 : 2; }
  static constexpr int stages(bool async) { return async ? ahead(async) + 1 : 1; }
  static constexpr int shared_bytes(bool async) {
    const int list_bytes = 2 * ahead(async) * 2 * kChunk * sizeof(int32_t);
    const int joining_bytes = (kWarps - kTileWarps) * 16 * kWarpColumns * sizeof(float);
    return std::max(stages(async) * kStageBytes + list_bytes, joining_bytes);
  }

  // Where a pair's channel lies in an operand. The swizzle keeps every kind of fragment load free of bank conflicts.
  static constexpr int kLineWidth = 128 / sizeof(T);
  __device__ static int at(unsigned pair, unsigned channel) {
    constexpr int kLinePairs = std::max(kLineWidth / kWidth, 1);
    constexpr int kGroups = std::min(+kLineWidth, +kWidth) / 8;
    return pair * kWidth + (channel ^ pair / kLinePairs % kGroups * 8);
  }
};

// The row of a warp's tile that a lane's sums[i / 2][..][2 * (i % 2)] belongs to. Multiply-adds are not tied to an
// instruction's layout, and take adjacent rows, which load together.
template <class L>
__device__ __forceinline__ int row_in_tile(int i) {
  const int g = threadIdx.x % 32 / 4;
  return kOnTensorCores<L::kMath> ? 8 * i + g : L::kWarpRows / 8 * g + i;
}

// Where a lane's first values lie in the two operands, for a warp's tile from `row` and `column` on.
template <class L>
__device__ __forceinline__ int2 first_reads(int row, int column) {
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  if constexpr (!kOnTensorCores<L::kMath>) return {L::at(0, row + row_in_tile<L>(0)), L::at(0, column + 2 * t)};
  if constexpr (L::kMath == Math::kTf32) return {L::at(t, row + g), L::at(t, column + g)};
  return {L::at(lane / 16 * 8 + lane % 8, row + lane / 8 % 2 * 8), L::at(lane % 16, column + lane / 16 * 8)};
}

// sums += a^T b over a step's pairs. Both are [pair, channel], and given by the addresses of the lane's first reads.
template <class L, int kRowTiles, int kTiles>
__device__ __forceinline__ void multiply(float (&sums)[kRowTiles][kTiles][4], uint32_t a, uint32_t b, int first_pair) {
  using T = typename L::T;
  // A lane's address, moved on by pairs and channels. The swizzle is linear in both, so it only flips bits of a line.
  const auto at = [&](uint32_t address, int pair, int channel) {
    const uint32_t offset = L::at(first_pair + pair, channel) * sizeof(T);
    return (address ^ offset % 128) + offset / 128 * 128;
  };
  if constexpr (!kOnTensorCores<L::kMath>) {
#pragma unroll(kRowTiles* kTiles > 16 ? 2 : 8)
    for (int pair = 0; pair < L::kStepPairs; ++pair) {
      constexpr int kAtOnce = std::min(2 * kRowTiles, 4);
      Pack<T, kAtOnce> left[2 * kRowTiles / kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; i += kAtOnce) {
        left[i / kAtOnce] = read_shared<Pack<T, kAtOnce>>(at(a, pair, i));
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto right = read_shared<Pack<T, 2>>(at(b, pair, 8 * tile));
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            float& sum = sums[i / 2][tile][2 * (i % 2) + j];
            sum = fmaf(detail::widen(left[i / kAtOnce].values[i % kAtOnce]), detail::widen(right.values[j]), sum);
          }
        }
      }
    }
  } else {
    uint32_t left[kRowTiles][4];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if constexpr (L::kMath == Math::kTf32) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          left[m][i] = round_to_tf32(read_shared<float>(at(a, i / 2 * 4, 16 * m + i % 2 * 8)));
        }
      } else {
        load_matrices_transposed(left[m], at(a, 0, 16 * m));
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      uint32_t right[4];
      if constexpr (L::kMath == Math::kTf32) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          right[i] = round_to_tf32(read_shared<float>(at(b, i % 2 * 4, 8 * (tile + i / 2))));
        }
      } else {
        load_matrices_transposed(right, at(b, 0, 8 * tile));
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        mma<T>(sums[m][tile], left[m], right[0], right[1]);
        mma<T>(sums[m][tile + 1], left[m], right[2], right[3]);
      }
    }
  }
}

// Adds the sums of the warps that divided the pairs, in order, to those of the first.
template <class L, int kTiles>
__device__ __forceinline__ void join(float (&sums)[kTiles][4], float4* cells) {
  constexpr int kTileThreads = 32 * L::kTileWarps;
  constexpr int kOthers = kThreads - kTileThreads;
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kTiles && threadIdx.x >= kTileThreads; ++tile) {
    cells[tile * kOthers + threadIdx.x - kTileThreads] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
  }
  __syncthreads();
  if (threadIdx.x >= kTileThreads) return;
#pragma unroll
  for (int i = 0; i < kTiles * (L::kPairWarps - 1); ++i) {
    const float4 other = cells[i * kTileThreads + threadIdx.x];
    float* sum = sums[i / (L::kPairWarps - 1)];
    sum[0] += other.x;
    sum[1] += other.y;
    sum[2] += other.z;
    sum[3] += other.w;
  }
}

template <class L>
__global__ void __launch_bounds__(kThreads, L::kBlocks) pair_mma_kernel(const PairGemm problem) {
  wait_for_earlier_kernels();
  if (L::kMath == Math::kTf32 && !kOnTensorCores<L::kMath>) __trap();
  using T = typename L::T;
  constexpr int kWidth = L::kWidth;
  constexpr int kAhead = L::ahead(kHasAsyncCopies);
  constexpr int kStages = L::stages(kHasAsyncCopies);
  constexpr int kPieceWidth = 16 / sizeof(T);
  constexpr int kRowPieces = kWidth / kPieceWidth;
  constexpr int kOwnPairs = L::kChunk * kRowPieces / kThreads;
  constexpr int kPairsAtOnce = kThreads / kRowPieces;  // adjacent, since their rows often share a cache line
  extern __shared__ __align__(128) uint4 shared[];
  T* stages = reinterpret_cast<T*>(shared);

  static_assert(kOwnPairs * kPairsAtOnce == L::kChunk, "the threads cover a chunk");
  static_assert(kPairsAtOnce % (L::kStepPairs / 2) == 0, "a thread's pairs are swizzled alike");
  static_assert(2 * L::kChunk <= 4 * kThreads, "one copy from each thread brings both lists");

  // The block's tile and pairs.
  const Place place(problem, kWidth, kWidth);
  const Share share = find_share<L::kChunk>(problem, place.split);
  if (share.chunks == 0 && problem.partials != nullptr) return;

  const int own_pair = threadIdx.x / kRowPieces;
  const int own_channel = threadIdx.x % kRowPieces * kPieceWidth;

  // Load. A chunk's row numbers are copied with the gathers of an earlier chunk. Loaded in the ordinary way they would
  // queue behind those gathers, and every chunk would wait out a full trip to memory.
  auto* lists = reinterpret_cast<int32_t*>(shared + kStages * L::kStageBytes / sizeof(uint4));  // [slot, y or x, pair]
  const auto lists_of = [&](unsigned chunk) { return lists + chunk % (2 * kAhead) * 2 * L::kChunk; };
  const int32_t* own_list =
      (4 * threadIdx.x < L::kChunk ? problem.pairs.y_rows(share.tap) : problem.pairs.x_rows(share.tap)) +
      share.first * L::kChunk + 4 * threadIdx.x % L::kChunk;
  const bool copies_lists = 4 * threadIdx.x < 2 * L::kChunk;
  Copies<1> list_copy;
  const auto load_lists = [&](int chunk) {
    if (!copies_lists) return;
    list_copy.start(0, shared_address(lists_of(chunk) + 4 * threadIdx.x),
                    row_address(own_list, chunk, share.stride * L::kChunk * sizeof(int32_t)), chunk < share.chunks);
  };

  // Channels and chunks past the end are zeros.
  const T* y_grad = static_cast<const T*>(problem.y_grad) + place.row + own_channel;
  const T* x = static_cast<const T*>(problem.x) + place.column + own_channel;
  const uint32_t own_target = shared_address(stages + L::at(own_pair, own_channel));
  Copies<2 * kOwnPairs> copies;
  const auto load = [&](int chunk, int stage) {
    int rows[2][kOwnPairs];
#pragma unroll
    for (int i = 0; i < 2 * kOwnPairs; ++i) {
      rows[i / kOwnPairs][i % kOwnPairs] = lists_of(chunk)[own_pair + i * kPairsAtOnce];
    }
    load_lists(chunk + kAhead);
    const auto gather = [&](int operand, const T* matrix, int first_channel, int channels) {
      const bool inside = chunk < share.chunks && first_channel + own_channel < channels;
#pragma unroll
      for (int i = 0; i < kOwnPairs; ++i) {
        const int copy = operand * kOwnPairs + i;
        copies.start(copy, own_target + stage * L::kStageBytes + copy * kThreads * 16,
                     row_address(matrix, rows[operand][i], channels * sizeof(T)), inside && rows[operand][i] >= 0);
      }
    };
    gather(0, y_grad, place.row, problem.out_channels);
    gather(1, x, place.column, problem.in_channels);
    commit_copies();
  };
  const auto land = [&] {
    if (copies_lists) list_copy.land();
    copies.land();
  };
  for (int chunk = 0; chunk < kAhead; ++chunk) load_lists(chunk);
  if (copies_lists) list_copy.land();
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int chunk = 0; chunk < kAhead; ++chunk) {
    load(chunk, chunk);
    land();
  }

  // Multiply.
  const int warp = uniform(threadIdx.x / 32);
  const int pair_warp = warp / L::kTileWarps;
  const int warp_row = warp % (kWidth / L::kWarpRows) * L::kWarpRows;
  const int warp_column = warp % L::kTileWarps / (kWidth / L::kWarpRows) * L::kWarpColumns;
  const bool inside = place.row + warp_row < problem.out_channels && place.column + warp_column < problem.in_channels;
  const T* own_pairs = stages + pair_warp * L::kWarpPairs * kWidth;
  const int2 reads = first_reads<L>(warp_row, warp_column);
  const uint32_t own_a = kept(shared_address(own_pairs + reads.x));
  const uint32_t own_b = kept(shared_address(own_pairs + L::kOperandSize + reads.y));
  float sums[L::kWarpRows / 16][L::kWarpColumns / 8][4] = {};
#pragma unroll 1
  for (int chunk = 0, stage = 0, free_stage = kStages - 1; chunk < share.chunks; ++chunk) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    load(chunk + kAhead, free_stage);
#pragma unroll
    for (int k = 0; k < L::kWarpPairs && inside; k += L::kStepPairs) {
      multiply<L>(sums, own_a + stage * L::kStageBytes, own_b + stage * L::kStageBytes, k);
    }
    if constexpr (kStages == 1) __syncthreads();
    land();
    free_stage = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  wait_for_copies<0>();

  // Store.
  const Target target = target_of(problem, place);
#pragma unroll
  for (int m = 0; m < L::kWarpRows / 16; ++m) {
    if constexpr (L::kPairWarps > 1) join<L>(sums[m], reinterpret_cast<float4*>(shared));
    if (pair_warp > 0) continue;
    const int rows[] = {place.row + warp_row + row_in_tile<L>(2 * m), place.row + warp_row + row_in_tile<L>(2 * m + 1)};
    if (std::is_same_v<T, float> || target_dtype(problem) == DType::kFloat32) {
      store_rows<float>(target, sums[m], rows, place.column + warp_column);
    } else {
      store_rows<T>(target, sums[m], rows, place.column + warp_column);
    }
  }
}

struct Variant {
  void (*kernel)(PairGemm);
  int shared_bytes;
};

Variant variant_of(const Context& context, Math math, int width) {
  const bool async = real_device_of(context).capability >= 80;  // as the code was compiled
  Variant variant{};
  with_math(math, [&](auto kMath) {
    with_constant<16, 32, 64, 128>(width, [&](auto kWidth) {
      using L = Layout<decltype(kMath)::value, decltype(kWidth)::value>;
      // So many blocks fit 100 KiB, less one for each, or 64 KiB without cp.async.
      constexpr int kFitting = std::min(L::kBlocks, 3);
      static_assert(kFitting * (L::shared_bytes(true) + 1024) <= 100 * 1024);
      static_assert(kFitting * L::shared_bytes(false) <= 64 * 1024);
      variant = {pair_mma_kernel<L>, L::shared_bytes(async)};
    });
  });
  return variant;
}
}  // namespace

int resident_pair_mma_blocks(const Context& context, Math math, int width) {
  const Variant variant = variant_of(context, math, width);
  return resident_blocks(context, reinterpret_cast<const void*>(variant.kernel), kThreads, variant.shared_bytes);
}

void run_pair_mma(const Context& context, const PairGemm& problem, Math math, int width) {
  const Variant variant = variant_of(context, math, width);
  const int64_t tiles = int64_t{ceil_div(problem.out_channels, width)} * ceil_div(problem.in_channels, width);
  launch(context, variant.kernel, {problem.splits * tiles, kThreads, variant.shared_bytes}, problem);
}

}  // namespace spconv::cuda
