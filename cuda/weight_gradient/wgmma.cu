// The Hopper weight-gradient kernel for wide 16-bit layers. A stage is 64 pairs, in swizzled panels of 64 channels.
// Each consumer sums 64 output channels, reading both operands transposed.
#include "conv/dispatch.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/launch.h"
#include "weight_gradient/share.cuh"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kRows = kPairWgmmaRows;
constexpr int kChunk = 64;
static_assert(kRows == kConsumers * kWgmmaRows && kWgmmaRows == kPanelWidth, "each consumer reads one panel of y_grad");
static_assert(2 * kChunk == 128, "the 256-column wgmma finds its second half 128 panel rows on");
constexpr int kPanelBytes = kChunk * kPanelRowBytes;
constexpr int kListBytes = kChunk * sizeof(int32_t);

// A stage is the panels of y_grad, then those of x.
template <int kColumns>
using PipelineFor = Pipeline<(kRows + kColumns) / kPanelWidth * kPanelBytes, 2 * kListBytes>;

template <int kColumns, class Pipe>
__device__ __forceinline__ void gather_pairs(const PairGemm& problem, const Place& place, int chunks, Pipe& pipe) {
  constexpr int kOwnPairs = kChunk * kPanelPieces / kWarpgroup;
  static_assert(kOwnPairs % 4 == 0, "rows' numbers are read four at a time");
  static_assert(kColumns % kPanelWidth == 0);
  const int piece = threadIdx.x % kPanelPieces;
  const int own_pair = threadIdx.x % kWarpgroup / kPanelPieces * kOwnPairs;
  // Channels past the end are left as they are: they only reach sums that are not stored.
  const auto gather = [&](uint32_t target, int panels, const void* matrix, const int(&rows)[kOwnPairs],
                          int first_channel, int channels) {
    const int own_channel = first_channel + 8 * piece;
#pragma unroll
    for (int i = 0; i < kOwnPairs; ++i) {
      const void* source = row_address(static_cast<const uint16_t*>(matrix) + own_channel, rows[i], 2 * channels);
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        if (own_channel + panel * kPanelWidth >= channels) continue;
        copy_async(target + panel * kPanelBytes + swizzled(own_pair + i, piece),
                   static_cast<const char*>(source) + panel * kPanelRowBytes, rows[i] >= 0);
      }
    }
  };
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    // The chunk's rows.
    const uint32_t lists = pipe.sources.receive() + own_pair * sizeof(int32_t);
    int y_rows[kOwnPairs];
    int x_rows[kOwnPairs];
#pragma unroll
    for (int i = 0; i < kOwnPairs; i += 4) {
      load_shared(y_rows + i, lists + 4 * i);
      load_shared(x_rows + i, lists + 4 * i + kListBytes);
    }

    // Both operands, by cp.async.
    const uint32_t stage = pipe.stages.acquire();
    gather(stage, kConsumers, problem.y_grad, y_rows, place.row, problem.out_channels);
    gather(stage + kConsumers * kPanelBytes, kColumns / kPanelWidth, problem.x, x_rows, place.column,
           problem.in_channels);
    pipe.stages.publish_copies();
    pipe.sources.leave();
  }
}

template <class T, int kColumns, class Stages>
__device__ __forceinline__ void consume(const PairGemm& problem, const Place& place, int chunks, int half,
                                        Stages& stages) {
  // Multiply.
  float sums[kColumns / 8][4] = {};
  pin(sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint32_t stage = stages.receive();
    fence_async_proxy();
    const uint64_t y_grad = describe_panel(stage + half * kPanelBytes, kPanelBytes);
    const uint64_t x = describe_panel(stage + kConsumers * kPanelBytes, kPanelBytes);
    if (place.row + half * kPanelWidth < problem.out_channels) {
      begin_wgmmas();
#pragma unroll
      for (int pair = 0; pair < kChunk; pair += 16) {
        wgmma<T, true>(sums, advanced(y_grad, pair * kPanelRowBytes), advanced(x, pair * kPanelRowBytes));
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
    }
    stages.hold();
  }
  wait_for_wgmmas<0>();
  pin(sums);

  // Store.
  const int row = place.row + half * kWgmmaRows + lane_row();
  if (target_dtype(problem) == DType::kFloat32) {
    store_rows<float>(target_of(problem, place), sums, {row, row + 8}, place.column);
  } else {
    store_rows<T>(target_of(problem, place), sums, {row, row + 8}, place.column);
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1) pair_wgmma_kernel(const PairGemm problem) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  PipelineFor<kColumns> pipe(shared, /*tma_writers=*/0);
  const Place place(problem, kRows, kColumns);
  const Share share = find_share<kChunk>(problem, place.split);
  __syncthreads();
  const int chunks = uniform(share.chunks);
  if (chunks == 0 && problem.partials != nullptr) return;

  pipe.run([&](int half) { consume<T, kColumns>(problem, place, chunks, half, pipe.stages); },
           [&] { gather_pairs<kColumns>(problem, place, chunks, pipe); },
           [&](int warp) {
             if (warp == 0) feed_lists<kChunk>(problem, share, pipe.sources);
           });
#else
  __trap();
#endif
}
}  // namespace

void run_pair_wgmma(const Context& context, const PairGemm& problem, Math math, int columns) {
  const int64_t tiles = int64_t{ceil_div(problem.out_channels, kRows)} * ceil_div(problem.in_channels, columns);
  with_constant<64, 128, 192, 256>(columns, [&](auto width) {
    with_16_bit_math(math, [&](auto kMath) {
      constexpr int kColumns = decltype(width)::value;
      launch(context, pair_wgmma_kernel<Element<decltype(kMath)::value>, kColumns>,
             {problem.splits * tiles, kPipelineThreads, PipelineFor<kColumns>::kSharedBytes}, problem);
    });
  });
}

}  // namespace spconv::cuda
