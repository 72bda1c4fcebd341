// The kernel for narrow 16-bit layers, which are bound by indices and gathers, not by arithmetic.
//
// All the weights sit in shared memory, and warps work alone, 32 rows at a time, with no barrier. The reduction runs
// over [tap, channel] in pieces of 8 or 16 bytes, four to a step, so that with few channels one step covers several
// taps. Each lane loads its piece from global memory straight into matrix fragments. That permutes the reduction
// axis, which is harmless as the weights are permuted alike; holes cost no load, and empty steps no arithmetic.
#include <algorithm>

#include "conv/dispatch.cuh"
#include "conv/epilogue.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kWarpRows = 32;

constexpr int piece_words(int in_channels) { return in_channels % 8 == 0 ? 4 : 2; }

template <class T, int kWords, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns == 16 ? 3 : 2)
    narrow_kernel(const __grid_constant__ GatherGemm problem) {
#if __CUDA_ARCH__ >= 800
  using Piece = detail::Pack<uint32_t, kWords>;
  using Vector = std::conditional_t<kWords == 4, uint4, uint2>;
  constexpr int kTiles = kColumns / 8;
  constexpr int kBatch = kColumns == 32 ? 3 : 2;  // steps whose loads are in flight together
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;

  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  const int row_pieces = problem.in_channels / (2 * kWords);
  const int pieces = problem.taps * row_pieces;
  const int steps = ceil_div(pieces, 4);
  const unsigned reciprocal = ceil_div(1U << 20, row_pieces);  // exact for the few pieces that fit shared memory
  const auto tap_of = [&](int piece) { return static_cast<int>(piece * reciprocal >> 20); };

  auto* weights = reinterpret_cast<Piece*>(shared);  // [step, tile, lane]
  for (int i = threadIdx.x / 32; i < steps * kTiles; i += kWarps) {
    const int piece = 4 * (i / kTiles) + t;
    const int column = 8 * (i % kTiles) + g;
    const bool present = piece < pieces && column < problem.out_channels;
    copy_async<sizeof(Piece)>(shared_address(weights + 32 * i + lane),
                              static_cast<const Piece*>(problem.weight) + (present ? column * pieces + piece : 0),
                              present);
  }
  commit_copies();

  const int64_t positions = problem.order != nullptr ? problem.pitch : problem.rows;
  const int64_t stride = int64_t{gridDim.x} * kWarps * kWarpRows;
  int4 sources[kBatch];  // of the lane's four rows
  const auto load_sources = [&](int64_t first_row, int first_step) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int piece = 4 * (first_step + i) + t;
      const int32_t* entries = problem.entries + tap_of(piece) * problem.pitch + first_row;
      sources[i] = piece < pieces && first_row < positions ? __ldcs(reinterpret_cast<const int4*>(entries) + g)
                                                           : int4{-1, -1, -1, -1};
    }
  };
  int64_t first_row = (int64_t{blockIdx.x} * kWarps + threadIdx.x / 32) * kWarpRows;
  load_sources(first_row, 0);
  affines.load(problem, 0);
  wait_for_copies<0>();
  __syncthreads();

  for (; first_row < positions; first_row += stride) {
    const int position = static_cast<int>(first_row) + 4 * g;
    const int rows[2][2] = {{row_at(problem, position), row_at(problem, position + 1)},
                            {row_at(problem, position + 2), row_at(problem, position + 3)}};
    float sums[2][kTiles][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step += kBatch) {
      Piece inputs[kBatch][4];
      bool used[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int piece = 4 * (step + i) + t;
        const Vector* x = static_cast<const Vector*>(problem.x) + (piece - tap_of(piece) * row_pieces);
        const int of_row[4] = {sources[i].x, sources[i].y, sources[i].z, sources[i].w};
        used[i] = __any_sync(kAllLanes, (of_row[0] & of_row[1] & of_row[2] & of_row[3]) >= 0);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          inputs[i][r] =
              detail::bit_cast<Piece>(of_row[r] >= 0 ? __ldg(x + int64_t{of_row[r]} * row_pieces) : Vector{});
        }
      }
      const bool last = step + kBatch >= steps;
      load_sources(last ? first_row + stride : first_row, last ? 0 : step + kBatch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!used[i]) continue;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const Piece weight = weights[((step + i) * kTiles + tile) * 32 + lane];
#pragma unroll
          for (int word = 0; word < kWords; word += 2) {
#pragma unroll
            for (int m = 0; m < 2; ++m) {
              const uint32_t* low = inputs[i][2 * m].values + word;
              const uint32_t* high = inputs[i][2 * m + 1].values + word;
              mma<T>(sums[m][tile], {low[0], high[0], low[1], high[1]}, weight.values[word], weight.values[word + 1]);
            }
          }
        }
      }
    }
    finish<T>(problem, sums, rows, 0, affines.of);
  }
#endif
}
}  // namespace

int narrow_shared_bytes(int taps, int in_channels, int columns) {
  return detail::round_up(taps * in_channels, 8 * piece_words(in_channels)) * columns * 2;
}

void run_narrow(const Context& context, const GatherGemm& problem, Math math, int columns) {
  void (*kernel)(GatherGemm) = nullptr;
  with_16_bit_math(math, [&](auto kMath) {
    with_constant<2, 4>(piece_words(problem.in_channels), [&](auto kWords) {
      with_constant<16, 32, 64>(columns, [&](auto kColumns) {
        kernel = narrow_kernel<Element<decltype(kMath)::value>, decltype(kWords)::value, decltype(kColumns)::value>;
      });
    });
  });
  const int shared_bytes = narrow_shared_bytes(problem.taps, problem.in_channels, columns);
  const int resident = resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, shared_bytes);
  const int64_t blocks = std::min<int64_t>(ceil_div(problem.positions(), kWarps * kWarpRows), resident);
  launch(context, kernel, {blocks, kThreads, shared_bytes}, problem);
}

}  // namespace spconv::cuda
