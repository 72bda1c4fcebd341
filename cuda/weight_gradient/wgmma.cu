// The Hopper weight-gradient kernel for wide 16-bit layers. One warpgroup gathers 64 pairs to a stage, in panels of
// 64 channels; two sum 64 output channels each, reading both operands transposed.
#include "conv/dispatch.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/launch.h"
#include "weight_gradient/share.cuh"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
constexpr int kRows = kConsumers * kPanelWidth;
constexpr int kChunk = 64;
constexpr int kPanelBytes = kChunk * kPanelRowBytes;

template <int kColumns>
using Stages = Pipeline<(kRows + kColumns) / kPanelWidth * kPanelBytes>;

template <int kColumns>
__device__ __forceinline__ void produce(const PairGemm& problem, const Place& place, const Share& share,
                                        Stages<kColumns> stages) {
  constexpr int kAhead = 4;  // chunks whose rows are being fetched
  const int piece = threadIdx.x % 8;
  const int own_pair = threadIdx.x % kWarpgroup / 8 * 4;

  struct Job {
    int4 y_rows, x_rows;
  };
  const auto fetch = [&](Job& job, int chunk) {
    const int64_t own_chunk = share.first + int64_t{min(chunk, share.chunks - 1)} * share.stride;
    const int64_t pair = share.tap * problem.pitch + own_chunk * kChunk + own_pair;
    job = {__ldg(reinterpret_cast<const int4*>(problem.y_rows + pair)),
           __ldg(reinterpret_cast<const int4*>(problem.x_rows + pair))};
  };
  // Channels past the end are left as they are: they only reach sums that are not stored.
  const auto gather = [&](uint32_t target, int panels, const void* matrix, int4 rows, int first_channel, int channels) {
    const int of_pair[4] = {rows.x, rows.y, rows.z, rows.w};
    const int own_channel = first_channel + 8 * piece;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint16_t* source = static_cast<const uint16_t*>(matrix) + int64_t{of_pair[i]} * channels + own_channel;
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        if (own_channel + panel * kPanelWidth >= channels) continue;
        copy_async(target + panel * kPanelBytes + panel_offset(own_pair + i, piece), source + panel * kPanelWidth,
                   of_pair[i] >= 0);
      }
    }
  };

  Job jobs[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) fetch(jobs[i], i);
  for (int chunk = 0;;) {
#pragma unroll
    for (Job& job : jobs) {
      if (chunk == share.chunks) return stages.drain();
      const uint32_t stage = stages.acquire();
      gather(stage, kConsumers, problem.y_grad, job.y_rows, place.row, problem.out_channels);
      gather(stage + kConsumers * kPanelBytes, kColumns / kPanelWidth, problem.x, job.x_rows, place.column,
             problem.in_channels);
      stages.publish();
      fetch(job, chunk++ + kAhead);
    }
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void consume(const PairGemm& problem, const Place& place, int chunks, int half,
                                        Stages<kColumns> stages) {
  float sums[kColumns / 8][4] = {};
  pin(sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint32_t stage = stages.receive();
    const uint64_t y_grad = describe_panel(stage + half * kPanelBytes, kPanelBytes);
    const uint64_t x = describe_panel(stage + kConsumers * kPanelBytes, kPanelBytes);
    begin_wgmmas();
#pragma unroll
    for (int pair = 0; pair < kChunk; pair += 16) {
      wgmma<T, true>(sums, y_grad + pair * kPanelRowBytes / 16, x + pair * kPanelRowBytes / 16);
    }
    commit_wgmmas();
    wait_for_wgmmas<1>();
    stages.hold();
  }
  wait_for_wgmmas<0>();
  pin(sums);

  const int row = half * kPanelWidth + threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int tile = 0; tile < kColumns / 8; ++tile) {
    const int column = 8 * tile + 2 * (threadIdx.x % 4);
    place.store(problem, row, column, {sums[tile][0], sums[tile][1]});
    place.store(problem, row + 8, column, {sums[tile][2], sums[tile][3]});
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1) pair_wgmma_kernel(const PairGemm problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  const Stages<kColumns> stages(shared, 0);
  const Place place(problem, kRows, kColumns);
  const Share share = find_share<kChunk>(problem, place.split);
  __syncthreads();
  const int chunks = __shfl_sync(kAllLanes, share.chunks, 0);  // shows the compiler that it is uniform
  if (chunks == 0) return;

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == kConsumers) {
    produce<kColumns>(problem, place, share, stages);
  } else {
    consume<T, kColumns>(problem, place, chunks, warpgroup, stages);
  }
#endif
}
}  // namespace

void run_pair_wgmma(const Context& context, const PairGemm& problem, Math math, int columns) {
  const int64_t tiles = int64_t{ceil_div(problem.out_channels, kRows)} * ceil_div(problem.in_channels, columns);
  with_constant<64, 128, 192, 256>(columns, [&](auto width) {
    constexpr int kColumns = decltype(width)::value;
    launch(context, math == Math::kFloat16 ? pair_wgmma_kernel<Half, kColumns> : pair_wgmma_kernel<BFloat16, kColumns>,
           {problem.splits * tiles, kPipelineThreads, Stages<kColumns>::kSharedBytes}, problem);
  });
}

}  // namespace spconv::cuda
