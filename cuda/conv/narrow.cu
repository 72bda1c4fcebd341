// The kernel for narrow layers in int8 or 16 bits, which are bound by indices and gathers, not by arithmetic.
//
// All the weights sit in shared memory, and warps work alone, 32 rows at a time, with no barrier. The reduction runs
// over [tap, channel] in pieces of 8 or 16 bytes, four to a step, so that with few channels one step covers several
// taps. Each lane loads its piece from global memory straight into a matrix fragment. That permutes the reduction
// axis, which is harmless as the weights are permuted alike; holes cost no load, and empty steps no arithmetic.
// Rows of x are the instruction's columns, whose fragments are adjacent registers as a load leaves them.
#include <algorithm>

#include "conv/dispatch.cuh"
#include "conv/int8_epilogue.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kWarpRows = 32;

constexpr int piece_words(int row_bytes) { return row_bytes % 16 == 0 ? 4 : 2; }

// Lane 4g + t ends with kColumns / 8 adjacent channels, from g times that on, of rows 8t to 8t + 7.
template <class T, int kColumns>
__device__ __forceinline__ void store(const GatherGemm& problem, const float (&sums)[kColumns / 16][4][4],
                                      int first_position, const Affines<kColumns>& affines) {
  constexpr int kPairs = kColumns / 16;
  const int column = threadIdx.x % 32 / 4 * 2 * kPairs;
  if (column >= problem.y_pitch) return;
  int rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i] = row_at(problem, first_position + 8 * (threadIdx.x % 4) + i);
  const auto store_row = [&](int i, const ResidualPair<T>* residuals) {
    if (rows[i] >= problem.rows) return;
    const int64_t offset = int64_t{rows[i]} * problem.y_pitch + column;
    detail::Pack<uint32_t, kPairs> packed;
#pragma unroll
    for (int m = 0; m < kPairs; ++m) {
      float pair[2] = {sums[m][i % 4][i / 4], sums[m][i % 4][2 + i / 4]};
      if (problem.has_affine) apply_affine(pair, affines.of + column + 2 * m);
      if (residuals != nullptr) residuals[m].add_to(pair);
      if (problem.epilogue.relu) apply_relu(pair);
      packed.values[m] = pack_pair<T>(pair[0], pair[1]);
    }
    *reinterpret_cast<decltype(packed)*>(static_cast<T*>(problem.y) + offset) = packed;
  };
  if (problem.epilogue.residual == nullptr) {
#pragma unroll
    for (int i = 0; i < 8; ++i) store_row(i, nullptr);
    return;
  }
  constexpr int kBatch = kColumns == 64 ? 2 : 8;  // rows whose loads the registers hold
#pragma unroll
  for (int first = 0; first < 8; first += kBatch) {
    ResidualPair<T> residuals[kBatch][kPairs];
#pragma unroll
    for (int i = 0; i < kBatch * kPairs; ++i) {
      residuals[i / kPairs][i % kPairs].load(problem, rows[first + i / kPairs], column + 2 * (i % kPairs));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) store_row(first + i, residuals[i]);
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void store(const GatherGemm& problem, const int32_t (&sums)[kColumns / 16][4][4],
                                      int first_position, const Affines<kColumns>& affines) {
  constexpr int kPairs = kColumns / 16;
  using Bytes = std::conditional_t<kPairs == 1, uint16_t, std::conditional_t<kPairs == 2, uint32_t, uint64_t>>;
  const int column = threadIdx.x % 32 / 4 * 2 * kPairs;
  if (column >= problem.y_pitch) return;
  int rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i] = row_at(problem, first_position + 8 * (threadIdx.x % 4) + i);
  const auto offset_of = [&](int i) { return int64_t{rows[i]} * problem.y_pitch + column; };
  float values[8][kPairs][2];
  const auto for_each_pair = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < 8 * kPairs; ++i) visit(values[i % 8][i / 8], i % 8, i / 8);
  };
  for_each_pair([&](float* pair, int i, int m) {
    scale_pair(pair, sums[m][i % 4][i / 4], sums[m][i % 4][2 + i / 4], affines.of + column + 2 * m);
  });

  if (const auto* residual = static_cast<const int8_t*>(problem.epilogue.residual)) {
    if (problem.int8.residual != 0) {
      Bytes bytes[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (rows[i] < problem.rows) bytes[i] = *reinterpret_cast<const Bytes*>(residual + offset_of(i));
      }
      for_each_pair(
          [&](float* pair, int i, int m) { add_int8_pair(problem, pair, uint64_t{bytes[i]} >> 32 * (m / 2), m % 2); });
    } else {
      with_float_type(problem, [&](auto zero) {
        for_each_pair([&](float* pair, int i, int m) {
          ResidualPair<decltype(zero)> addend;
          addend.load(problem, rows[i], column + 2 * m);
          addend.add_to(pair);
        });
      });
    }
  }

  if (problem.int8.output_reciprocal != 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint64_t bytes = 0;
#pragma unroll
      for (int m = 0; m < kPairs; m += 2) {
        bytes |= uint64_t{quantize_pairs(problem, values[i][m], values[i][(m + 1) % kPairs])} << 16 * m;
      }
      if (rows[i] < problem.rows) *reinterpret_cast<Bytes*>(static_cast<int8_t*>(problem.y) + offset_of(i)) = bytes;
    }
    return;
  }
  with_float_type(problem, [&](auto zero) {
    using F = decltype(zero);
    for_each_pair([&](float* pair, int i, int m) {
      if (problem.epilogue.relu) apply_relu(pair);
      if (rows[i] >= problem.rows) return;
      reinterpret_cast<detail::Pack<F, 2>*>(static_cast<F*>(problem.y) + offset_of(i))[m] = {F(pair[0]), F(pair[1])};
    });
  });
}

// Each round, a block takes `warps` adjacent tiles of 32 rows. With kMasked, a tile skips the steps whose taps it
// lacks.
template <class T, int kWords, int kColumns, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1) narrow_kernel(const __grid_constant__ GatherGemm problem, int warps) {
  wait_for_earlier_kernels();
  if (!kHasMma<T>) __trap();
  using Fragment = detail::Pack<uint32_t, 4>;
  constexpr int kTiles = kColumns / 16;
  constexpr int kPieceBytes = 4 * kWords;
  // Steps whose loads are in flight together: as many as the registers hold.
  constexpr int kBatch = kWords == 2 ? (kColumns == 64 ? 2 : 4) : (kColumns == 64 ? 2 : kColumns == 32 ? 3 : 4);
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;
  static_assert(kWarpRows == 32, "a lane's sources are one int4, and its results eight rows");
  static_assert(Table::kMaskRows % kWarpRows == 0 && Table::kRowAlignment % kWarpRows == 0);
  static_assert(kWords % 2 == 0, "an instruction takes two words from each lane");

  // Pieces, steps and taps.
  const int warp = uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  const int row_bytes = sizeof(T) * problem.in_channels;
  const int row_pieces = row_bytes / kPieceBytes;
  const int pieces = problem.taps * row_pieces;
  const int steps = ceil_div(pieces, 4);
  const unsigned reciprocal = ceil_div(1U << 20, row_pieces);  // exact for the few pieces that fit shared memory
  const auto tap_of = [&](int piece) { return static_cast<int>(piece * reciprocal >> 20); };

  const uint32_t lane_taps =  // of step `lane`
      kMasked && lane < steps ? (2U << tap_of(min(4 * lane + 3, pieces - 1))) - (1U << tap_of(4 * lane)) : 0;

  const int tiles = uniform(problem.tiles_in_use(kWarpRows));
  const int stride = gridDim.x * warps;
  const auto entries_of = [&](int tile, int tap) {
    return row_address(reinterpret_cast<const int4*>(problem.entries) + tile * (kWarpRows / 4), 16 * tap,
                       static_cast<int>(problem.pitch / 4));
  };
  const auto mask_of = [&](int tile) {
    return kMasked && tile < tiles ? __ldg(problem.masks + tile / (Table::kMaskRows / kWarpRows)) : ~0U;
  };

  // Fetch sources, one batch ahead: its steps, where `steps` means none, and its sources for rows 4g to 4g + 3.
  int batch[kBatch];
  int sources[kBatch][4];
  uint32_t steps_left = 0;  // bits if masked, otherwise a count
  const auto begin_tile = [&](int tile, uint32_t mask) {
    steps_left = tile >= tiles ? 0 : kMasked ? __ballot_sync(kAllLanes, (mask & lane_taps) != 0) : steps;
  };
  const auto fetch_batch = [&](int tile) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = kMasked && steps_left != 0 ? __ffs(steps_left) - 1 : steps - steps_left;
      steps_left = kMasked ? steps_left & (steps_left - 1) : max(steps_left, 1U) - 1;
      const int piece = 4 * batch[i] + t;
      load_streaming_or_none(sources[i], static_cast<const int4*>(entries_of(tile, tap_of(piece))) + g, piece < pieces);
    }
  };
  const int busy = min(warps, ceil_div(tiles, gridDim.x));  // a count well below the capacity still fills every block
  int tile = warp < busy ? blockIdx.x * busy + warp : tiles;
  begin_tile(tile, mask_of(tile));
  fetch_batch(tile);

  // Bring all the weights, as fragments.
  auto* weights = reinterpret_cast<Fragment*>(shared);  // [step, tile, word pair, lane]
#pragma unroll 4
  for (int i = warp; i < steps * kTiles; i += kWarps) {
    const int piece = 4 * (i / kTiles) + t;
    uint32_t words[2][kWords];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = 2 * (g * kTiles + i % kTiles) + half;
      const bool present = piece < pieces && column < problem.out_channels;
      gather(words[half], problem.weight, present ? column * pieces + piece : -1, kPieceBytes);
    }
#pragma unroll
    for (int word = 0; word < kWords; word += 2) {
      weights[(i * kWords + word) * 16 + lane] = {words[0][word], words[1][word], words[0][word + 1],
                                                  words[1][word + 1]};
    }
  }
  affines.load(problem, 0, kThreads);
  __syncthreads();

  // For each tile: gather a batch, fetch the next one's sources, multiply; then store.
  for (; tile < tiles; tile += stride) {
    Sum<T> sums[kTiles][4][4] = {};
    const int next_tile = tile + stride;
    const uint32_t next_mask = mask_of(next_tile);
#pragma unroll 1
    for (bool last = false; !last;) {
      uint32_t inputs[kBatch][4][kWords];
      int step_of[kBatch];
      unsigned used = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        step_of[i] = batch[i];
        const int piece = 4 * batch[i] + t;
        const void* x = row_address(problem.x, piece - tap_of(piece) * row_pieces, kPieceBytes);
#pragma unroll
        for (int r = 0; r < 4; ++r) gather(inputs[i][r], x, sources[i][r], row_bytes);
        used |= ((sources[i][0] & sources[i][1] & sources[i][2] & sources[i][3]) >= 0 ? 1U : 0U) << i;
      }
      used = warp_or(used);
      last = steps_left == 0;
      if (last) begin_tile(next_tile, next_mask);
      fetch_batch(last ? next_tile : tile);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if ((used >> i & 1) == 0) continue;
#pragma unroll
        for (int word = 0; word < kWords; word += 2) {
#pragma unroll
          for (int m = 0; m < kTiles; ++m) {
            const Fragment weight = weights[((step_of[i] * kTiles + m) * kWords + word) * 16 + lane];
#pragma unroll
            for (int r = 0; r < 4; ++r) mma<T>(sums[m][r], weight.values, inputs[i][r][word], inputs[i][r][word + 1]);
          }
        }
      }
    }
    store<T>(problem, sums, tile * kWarpRows, affines);
  }
}
}  // namespace

int narrow_shared_bytes(int taps, int row_bytes, int columns) {
  return detail::round_up(taps * row_bytes, 16 * piece_words(row_bytes)) * columns;
}

void run_narrow(const Context& context, const GatherGemm& problem, Math math, int columns) {
  // Masking takes a bit for each tap and each step.
  const int row_bytes = problem.in_channels * (math == Math::kInt8 ? 1 : 2);
  const int steps = ceil_div(problem.taps * row_bytes, 16 * piece_words(row_bytes));
  const bool masked = problem.masks != nullptr && problem.taps <= 32 && steps <= 32;
  void (*kernel)(GatherGemm, int) = nullptr;
  with_constant<Math::kFloat16, Math::kBFloat16, Math::kInt8>(math, [&](auto kMath) {
    with_constant<2, 4>(piece_words(row_bytes), [&](auto kWords) {
      with_constant<16, 32, 64>(columns, [&](auto kColumns) {
        using T = Element<decltype(kMath)::value>;
        constexpr int kPieceWords = sizeof(T) == 1 ? 4 : decltype(kWords)::value;  // int8 rows are whole pieces
        kernel = masked ? narrow_kernel<T, kPieceWords, decltype(kColumns)::value, true>
                        : narrow_kernel<T, kPieceWords, decltype(kColumns)::value, false>;
      });
    });
  });
  const int shared_bytes = narrow_shared_bytes(problem.taps, row_bytes, columns);
  const int64_t tiles = ceil_div(problem.positions(), kWarpRows);
  const int64_t blocks = std::min<int64_t>(ceil_div(tiles, 4), device_of(context).multiprocessors);
  const int64_t rounds = ceil_div(tiles, blocks * kWarps);
  launch(context, kernel, {blocks, kThreads, shared_bytes}, problem,
         static_cast<int>(ceil_div(tiles, blocks * rounds)));
}

}  // namespace spconv::cuda
