// The Hopper kernel for fp32: six products of bf16 parts, as ptx/parts.cuh describes.
//
// It is laid out as wgmma.cu is. The weights come split already. Rows of x are gathered as they are, which moves the
// fewest bytes, and each consumer splits its own in registers while the other one multiplies.
#include "conv/dispatch.cuh"
#include "conv/persistent.cuh"
#include "conv/weights.h"
#include "ptx/parts.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kRows = kConsumers * kWgmmaRows;
constexpr int kStageSteps = kStageChannels<float> / kBlockChannels;
constexpr int kXBytes = kRows * kPanelRowBytes;

template <int kColumns>
constexpr int kStepBytes = kParts* block_bytes(kColumns);

// A stage is a panel of x, then the weight's blocks [step, part].
template <int kColumns>
using PipelineFor = Pipeline<kXBytes + kStageSteps * kStepBytes<kColumns>, kRows * sizeof(int32_t), Readers::kThreads>;

// ldmatrix gives lane t of a quad word t of four pieces: channels t, 4 + t, 8 + t and 12 + t of a step.
[[maybe_unused]] __device__ __forceinline__ void split_step(uint32_t (&x)[kParts][4], uint32_t address) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    uint32_t words[4];
    load_matrices(words, address + row * kSwizzleRows * kPanelRowBytes);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const int word = 2 * pair + row;
      split_pair(__uint_as_float(words[2 * pair]), __uint_as_float(words[2 * pair + 1]), x[kHigh][word],
                 x[kMiddle][word], x[kLow][word]);
    }
  }
}

template <int kColumns, class Stages>
__device__ __forceinline__ void multiply_tile(float (&totals)[kColumns / 8][4], const GatherGemm& problem,
                                              const RowTile& tile, int half, Stages& stages) {
  static_assert(kStageSteps == 2, "the second step is four pieces on, which is one bit of a swizzled address");
  const int lane = threadIdx.x % 32;
  const uint32_t own_x = swizzled(half * kWgmmaRows + threadIdx.x % kWarpgroup / 32 * 16 + lane % 8, lane / 8);
  const uint32_t own_mask = uniform(tile.mask_of(half));
  float sums[kColumns / 8][4] = {};
  for (TapCount taps(problem, tile.mask()); taps.next(problem);) {
    int left = problem.in_channels;
#pragma unroll 1
    do {
      const uint32_t stage = stages.receive();
      const uint64_t weight = describe_block(stage + kXBytes);
      const auto multiply = [&](auto steps) {
        uint32_t x[decltype(steps)::value][kParts][4];
#pragma unroll
        for (int step = 0; step < steps; ++step) split_step(x[step], stage + (own_x ^ step * 4 * 16));
        multiply_parts<false>(totals, sums, x, [&](int step, Part part) {
          return advanced(weight, (step * kParts + part) * block_bytes(kColumns));
        });
      };
      if (taps.is_in(own_mask)) {
        left > kBlockChannels ? multiply(std::integral_constant<int, 2>{}) : multiply(std::integral_constant<int, 1>{});
      }
      stages.leave();
    } while ((left -= kStageChannels<float>) > 0);
  }
}

template <int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1) fp32_kernel(const __grid_constant__ GatherGemm problem) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;
  PipelineFor<kColumns> pipe(shared, /*tma_writers=*/1);
  const Schedule<kRows, kColumns> schedule(problem);
  __syncthreads();

  // Two warpgroups: split, multiply and store.
  const auto consume = [&](int half) {
    affines.load(problem, schedule.first_column(), kConsumers * kWarpgroup);
    synchronize_consumers();
    schedule.for_each_tile(problem, [&](const RowTile& tile) {
      int rows[1][2];
      find_rows(problem, tile.first_position + half * kWgmmaRows, rows);
      float totals[1][kColumns / 8][4] = {};
      multiply_tile<kColumns>(totals[0], problem, tile, half, pipe.stages);
      if (schedule.is_split()) return store_split(problem, totals, rows, tile.split, schedule.first_column());
      finish<float>(problem, totals, rows, schedule.first_column(), affines.of);
    });
  };

  // One warpgroup: gather x.
  const auto gather = [&] {
    schedule.for_each_tile(
        problem, [&](const RowTile& tile) { gather_tile<float, kRows, kBlockChannels>(problem, tile, pipe); });
  };

  // Two threads: bring the entries and the weights, by TMA.
  const auto feed = [&](int warp) {
    if (warp > 1) return;
    const int steps = ceil_div(problem.in_channels, kBlockChannels);
    schedule.for_each_tile(problem, [&](const RowTile& tile) {
      if (warp == 0) return feed_sources<kRows>(problem, tile, pipe.sources);
      for (TapWalk taps(tile.mask()); taps.next(problem);) {
        const char* blocks = static_cast<const char*>(problem.weight) +
                             int64_t{schedule.column_tile() * problem.taps + taps.tap()} * steps * kStepBytes<kColumns>;
#pragma unroll 1
        for (int step = 0; step < steps; step += kStageSteps) {
          const uint32_t target = pipe.stages.acquire() + kXBytes;
          const int bytes = min(steps - step, kStageSteps) * kStepBytes<kColumns>;
          pipe.stages.publish_tma(
              bytes, [&](uint32_t barrier) { tma_copy(target, blocks + step * kStepBytes<kColumns>, bytes, barrier); });
        }
      }
    });
  };
  pipe.run(consume, gather, feed);
#else
  __trap();
#endif
}
}  // namespace

void run_fp32(const Context& context, const GatherGemm& problem, Tile tile, int multiprocessors) {
  with_tile<kFp32Tiles>(tile, [&](auto rows, auto columns) {
    static_assert(decltype(rows)::value == kRows);
    constexpr int kColumns = decltype(columns)::value;
    const int blocks = Schedule<kRows, kColumns>::blocks(problem, multiprocessors);
    launch(context, fp32_kernel<kColumns>, {blocks, kPipelineThreads, PipelineFor<kColumns>::kSharedBytes}, problem);
  });
}

}  // namespace spconv::cuda
