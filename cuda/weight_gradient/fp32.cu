// The Hopper weight-gradient kernel for fp32: six products of bf16 parts, as ptx/parts.cuh describes.
//
// A stage is 32 pairs. Both operands are gathered as they are. The consumers split y_grad in registers; x must be in
// shared memory, so each gathering thread splits what it has itself copied. Each consumer sums 64 output channels, or,
// if the tile has no more than that, every other stage.
#include "conv/dispatch.cuh"
#include "ptx/parts.cuh"
#include "ptx/pipeline.cuh"
#include "runtime/launch.h"
#include "weight_gradient/share.cuh"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
static_assert(kPairWgmmaRows == kConsumers * kWgmmaRows);
constexpr int kSteps = 2;
constexpr int kChunk = 16 * kSteps;
constexpr int kListBytes = kChunk * sizeof(int32_t);

// Sixteen adjacent threads copy 64 channels of one pair, and each takes adjacent pairs.
constexpr int kRowThreads = kPanelWidth * sizeof(float) / 16;
constexpr int kOwnPairs = kChunk * kRowThreads / kWarpgroup;
static_assert(kOwnPairs == 4, "a thread reads its rows' numbers with one load");

// The padding puts pairs 0, 2, 4 and 6, which half a warp reads together, in different banks.
constexpr int kGradientRowBytes = kWgmmaRows * sizeof(float) + 16;
constexpr int kGradientBytes = kChunk * kGradientRowBytes;  // of one consumer
constexpr int kPanelBytes = kChunk * kPanelRowBytes;

// A stage is the swizzled panels [part, panel] of x, then y_grad. The scratch space holds x as it was gathered.
template <int kColumns>
struct Layout {
  static constexpr int kPanels = ceil_div(kColumns, kPanelWidth);
  static constexpr int kPartBytes = kPanels * kPanelBytes;
  static constexpr int kGradientOffset = kParts * kPartBytes;
  static constexpr int kAhead = 4 / kPanels;  // chunks whose copies are under way
  static constexpr int kGatheredBytes = kPanels * kOwnPairs * kWarpgroup * 16;
  using Pipe = Pipeline<kGradientOffset + kConsumers * kGradientBytes, 2 * kListBytes, Readers::kThreads,
                        kAhead * kGatheredBytes>;
  static_assert(Pipe::kStages >= kAhead + 2, "one stage is multiplied while the next is split");
};

// Channels past the end are left as they are: they only reach sums that are not stored.
template <class L>
__device__ __forceinline__ void gather_and_split(const PairGemm& problem, const Place& place, int chunks,
                                                 typename L::Pipe& pipe) {
  const int thread = threadIdx.x % kWarpgroup;
  const int own_channel = 4 * (thread % kRowThreads);
  const int own_pair = thread / kRowThreads * kOwnPairs;
  const auto gathered = [&](unsigned chunk, int panel, int i) {
    return pipe.scratch + chunk % L::kAhead * L::kGatheredBytes + ((panel * kOwnPairs + i) * kWarpgroup + thread) * 16;
  };

  auto filling = pipe.stages;  // runs kAhead stages ahead
  const auto copy = [&](int chunk) {
    if (chunk < chunks) {
      const uint32_t lists = pipe.sources.receive() + own_pair * sizeof(int32_t);
      int y_rows[kOwnPairs];
      int x_rows[kOwnPairs];
      load_shared(y_rows, lists);
      load_shared(x_rows, lists + kListBytes);
      const uint32_t gradient = filling.acquire() + L::kGradientOffset + own_pair * kGradientRowBytes + 4 * own_channel;
      filling.advance();
#pragma unroll
      for (int i = 0; i < kOwnPairs; ++i) {
        const auto* y_grad = static_cast<const float*>(row_address(
            static_cast<const float*>(problem.y_grad) + place.row + own_channel, y_rows[i], 4 * problem.out_channels));
        const auto* x = static_cast<const float*>(row_address(
            static_cast<const float*>(problem.x) + place.column + own_channel, x_rows[i], 4 * problem.in_channels));
#pragma unroll
        for (int half = 0; half < kConsumers; ++half) {
          if (place.row + half * kWgmmaRows + own_channel >= problem.out_channels) continue;
          copy_async(gradient + half * kGradientBytes + i * kGradientRowBytes, y_grad + half * kWgmmaRows,
                     y_rows[i] >= 0);
        }
#pragma unroll
        for (int panel = 0; panel < L::kPanels; ++panel) {
          if (place.column + panel * kPanelWidth + own_channel >= problem.in_channels) continue;
          copy_async(gathered(chunk, panel, i), x + panel * kPanelWidth, x_rows[i] >= 0);
        }
      }
      pipe.sources.leave();
    }
    commit_copies();
  };

#pragma unroll 1
  for (int chunk = -L::kAhead; chunk < chunks; ++chunk) {
    if (chunk >= 0) {
      wait_for_copies<L::kAhead - 1>();
      uint32_t words[L::kPanels * kOwnPairs][4];
#pragma unroll
      for (int i = 0; i < L::kPanels * kOwnPairs; ++i) {
        load_shared(reinterpret_cast<int*>(words[i]), gathered(chunk, i / kOwnPairs, i % kOwnPairs));
      }
#pragma unroll
      for (int i = 0; i < L::kPanels * kOwnPairs; ++i) {
        uint32_t parts[kParts][2];
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          split_pair(__uint_as_float(words[i][2 * pair]), __uint_as_float(words[i][2 * pair + 1]), parts[kHigh][pair],
                     parts[kMiddle][pair], parts[kLow][pair]);
        }
        const uint32_t target = pipe.stages.address() + i / kOwnPairs * kPanelBytes +
                                swizzled(own_pair + i % kOwnPairs, own_channel / 8) + 2 * (own_channel % 8);
#pragma unroll
        for (int part = 0; part < kParts; ++part) store_shared_pair(target + part * L::kPartBytes, parts[part]);
      }
      pipe.stages.publish();
    }
    copy(chunk + L::kAhead);
  }
}

template <class L, int kColumns>
__device__ __forceinline__ void consume(const PairGemm& problem, const Place& place, int chunks, int half,
                                        typename L::Pipe& pipe) {
  const bool takes_turns = problem.out_channels - place.row <= kWgmmaRows;
  const int own_half = takes_turns ? 0 : half;
  // A lane's two rows are adjacent output channels, so that they load together.
  const int own_channel = threadIdx.x % kWarpgroup / 4 * 2;
  const int own_gradient =
      L::kGradientOffset + own_half * kGradientBytes + 2 * (threadIdx.x % 4) * kGradientRowBytes + 4 * own_channel;

  // Split and multiply.
  float totals[kColumns / 8][4] = {};
  float sums[kColumns / 8][4] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint32_t stage = pipe.stages.receive();
    if (!takes_turns || chunk % kConsumers == half) {
      uint32_t y_grad[kSteps][kParts][4];
#pragma unroll
      for (int eight = 0; eight < 2 * kSteps; ++eight) {
        int first[2];
        int second[2];
        load_shared_pair(first, stage + own_gradient + 8 * eight * kGradientRowBytes);
        load_shared_pair(second, stage + own_gradient + (8 * eight + 1) * kGradientRowBytes);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          auto& parts = y_grad[eight / 2];
          const int word = 2 * (eight % 2) + row;
          split_pair(__int_as_float(first[row]), __int_as_float(second[row]), parts[kHigh][word], parts[kMiddle][word],
                     parts[kLow][word]);
        }
      }
      fence_async_proxy();  // here, since in a gatherer it would wait for the copies that are under way
      const uint64_t x = describe_panel(stage, kPanelBytes);
      multiply_parts<true>(totals, sums, y_grad, [&](int step, Part part) {
        return advanced(x, part * L::kPartBytes + 16 * step * kPanelRowBytes);
      });
    }
    pipe.stages.leave();
  }

  // Join the turns, through stages that are no longer in use.
  if (takes_turns) {
    static_assert(kWgmmaRows * kColumns * sizeof(float) <= L::Pipe::Stages::kSlotsBytes);
    const uint32_t own = pipe.stages.first_address() + 8 * (threadIdx.x % kWarpgroup);
    synchronize_consumers();
#pragma unroll
    for (int i = 0; i < kColumns / 4 && half == 1; ++i) {
      const float* pair = &totals[i / 2][2 * (i % 2)];
      store_shared_pair(own + 8 * kWarpgroup * i, {__float_as_uint(pair[0]), __float_as_uint(pair[1])});
    }
    synchronize_consumers();
    if (half == 1) return;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      int other[2];
      load_shared_pair(other, own + 8 * kWarpgroup * i);
      totals[i / 2][2 * (i % 2)] += __int_as_float(other[0]);
      totals[i / 2][2 * (i % 2) + 1] += __int_as_float(other[1]);
    }
  }

  const int row = place.row + own_half * kWgmmaRows + own_channel;
  store_rows<float>(target_of(problem, place), totals, {row, row + 1}, place.column);
}

template <int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1) pair_fp32_kernel(const PairGemm problem) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using L = Layout<kColumns>;
  extern __shared__ uint4 shared[];
  typename L::Pipe pipe(shared, /*tma_writers=*/0);
  const Place place(problem, kPairWgmmaRows, kColumns);
  const Share share = find_share<kChunk>(problem, place.split);
  __syncthreads();
  const int chunks = uniform(share.chunks);
  if (chunks == 0 && problem.partials != nullptr) return;

  pipe.run([&](int half) { consume<L, kColumns>(problem, place, chunks, half, pipe); },
           [&] { gather_and_split<L>(problem, place, chunks, pipe); },
           [&](int warp) {
             if (warp == 0) feed_lists<kChunk>(problem, share, pipe.sources);
           });
#else
  __trap();
#endif
}
}  // namespace

void run_pair_fp32(const Context& context, const PairGemm& problem, int columns) {
  const int64_t tiles =
      int64_t{ceil_div(problem.out_channels, kPairWgmmaRows)} * ceil_div(problem.in_channels, columns);
  with_constant<64, 96, 128>(columns, [&](auto width) {
    constexpr int kColumns = decltype(width)::value;
    launch(context, pair_fp32_kernel<kColumns>,
           {problem.splits * tiles, kPipelineThreads, Layout<kColumns>::Pipe::kSharedBytes}, problem);
  });
}

}  // namespace spconv::cuda
