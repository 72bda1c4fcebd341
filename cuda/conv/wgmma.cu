// The Hopper kernel for wide layers in int8, 16 bits or TF32: persistent and warp-specialised.
//
// A stage is 128 bytes of one tap, in two swizzled panels: rows of x by cp.async, and the weights by TMA. Each consumer
// takes half of the tile's rows, and skips the taps that its half lacks. Gathering runs on into the next tile while
// they store.
#include <cuda.h>

#include <string>

#include "conv/dispatch.cuh"
#include "conv/int8_epilogue.cuh"
#include "conv/persistent.cuh"
#include "runtime/driver.h"
#include "runtime/launch.h"

namespace spconv::cuda {

namespace {
template <int kRows, int kColumns>
using PipelineFor = Pipeline<(kRows + kColumns) * kPanelRowBytes, kRows * sizeof(int32_t)>;

// Those that one instruction reads.
template <class T>
constexpr int kStepChannels = kWgmmaBytes / sizeof(T);

template <class T, int kRows, int kColumns, class Stages>
__device__ __forceinline__ void consume_tile(const GatherGemm& problem, const Schedule<kRows, kColumns>& schedule,
                                             const RowTile& tile, int half, const Affines<kColumns>& affines,
                                             Stages& stages) {
  constexpr int kRowTiles = kRows / kConsumers / kWgmmaRows;
  static_assert(kRows == kConsumers * kRowTiles * kWgmmaRows);
  static_assert(kRowTiles * kColumns / 2 <= 128, "the sums must leave room in a consumer's registers");
  static_assert(kPanelRowBytes == 4 * kWgmmaBytes, "a stage has one to four steps");

  // The rows' numbers are loaded now, to be there at the end.
  const int first_row = half * (kRows / kConsumers);
  int rows[kRowTiles][2];
  find_rows(problem, tile.first_position + first_row, rows);
  Sum<T> sums[kRowTiles][kColumns / 8][4] = {};
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) pin(sums[m]);

  // Multiply. One stage's instructions run on while the next one's are issued, so a stage is released one late.
  const uint32_t own_mask = uniform(tile.mask_of(half));
  for (TapCount taps(problem, tile.mask()); taps.next(problem);) {
    int left = problem.in_channels;
#pragma unroll 1
    do {
      const uint32_t stage = stages.receive();
      fence_async_proxy();
      const uint64_t x = describe_panel(stage + first_row * kPanelRowBytes);
      const uint64_t weight = describe_panel(stage + kRows * kPanelRowBytes);
      const auto multiply = [&](auto steps) {
        begin_wgmmas();
#pragma unroll
        for (int k = 0; k < steps; ++k) {
#pragma unroll
          for (int m = 0; m < kRowTiles; ++m) {
            wgmma<T, false>(sums[m], advanced(x, m * kWgmmaRows * kPanelRowBytes + k * kWgmmaBytes),
                            advanced(weight, k * kWgmmaBytes));
          }
        }
        commit_wgmmas();
        wait_for_wgmmas<1>();
      };
      if (!taps.is_in(own_mask)) {
        wait_for_wgmmas<0>();
      } else if (left > 3 * kStepChannels<T>) {
        multiply(std::integral_constant<int, 4>{});
      } else if (left > 2 * kStepChannels<T>) {
        multiply(std::integral_constant<int, 3>{});
      } else if (left > kStepChannels<T>) {
        multiply(std::integral_constant<int, 2>{});
      } else {
        multiply(std::integral_constant<int, 1>{});
      }
      stages.hold();
    } while ((left -= kStageChannels<T>) > 0);
  }
  wait_for_wgmmas<0>();
  stages.release();

  // Store.
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) pin(sums[m]);
  if constexpr (std::is_same_v<Sum<T>, float>) {
    if (schedule.is_split()) return store_split(problem, sums, rows, tile.split, schedule.first_column());
  }
  finish<T>(problem, sums, rows, schedule.first_column(), affines.of);
}

template <class T, int kRows, int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    wgmma_kernel(const __grid_constant__ GatherGemm problem, const __grid_constant__ CUtensorMap weights) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;
  static_assert(sizeof(affines) <= PipelineFor<kRows, kColumns>::kStaticBytes);
  static_assert(kColumns % kSwizzleRows == 0 && kColumns <= 256, "the weights are one TMA box");
  PipelineFor<kRows, kColumns> pipe(shared, /*tma_writers=*/1);
  const Schedule<kRows, kColumns> schedule(problem);
  __syncthreads();

  // Two warpgroups: multiply and store.
  const auto consume = [&](int half) {
    affines.load(problem, schedule.first_column(), kConsumers * kWarpgroup);
    synchronize_consumers();
    schedule.for_each_tile(
        problem, [&](const RowTile& tile) { consume_tile<T>(problem, schedule, tile, half, affines, pipe.stages); });
  };

  // One warpgroup: gather x.
  const auto gather = [&] {
    schedule.for_each_tile(problem,
                           [&](const RowTile& tile) { gather_tile<T, kRows, kStepChannels<T>>(problem, tile, pipe); });
  };

  // Two threads: bring the entries and the weights, by TMA. What lies outside the weight arrives as zeros.
  const auto feed = [&](int warp) {
    if (warp > 1) return;
    const int first_column = schedule.first_column();
    schedule.for_each_tile(problem, [&](const RowTile& tile) {
      if (warp == 0) return feed_sources<kRows>(problem, tile, pipe.sources);
      for (TapWalk taps(tile.mask()); taps.next(problem);) {
#pragma unroll 1
        for (int channel = 0; channel < problem.in_channels; channel += kStageChannels<T>) {
          const uint32_t target = pipe.stages.acquire() + kRows * kPanelRowBytes;
          pipe.stages.publish_tma(kColumns * kPanelRowBytes, [&](uint32_t barrier) {
            tma_copy_box(target, &weights, channel, taps.tap(), first_column, barrier);
          });
        }
      }
    });
  };
  pipe.run(consume, gather, feed);
#else
  __trap();
#endif
}

// The TMA tensor map of the weight, whose boxes land as swizzled panels.
template <class T>
CUtensorMap map_weights(const Context& context, const GatherGemm& problem, int columns) {
  static_assert(sizeof(T) <= 4);
  constexpr auto kType = sizeof(T) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                         : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                          : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto size = [](int value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {size(problem.in_channels), size(problem.taps), size(problem.out_channels)};
  const cuuint64_t strides[] = {sizeof(T) * sizes[0], sizeof(T) * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kStageChannels<T>, 1, static_cast<cuuint32_t>(columns)};
  const cuuint32_t steps[] = {1, 1, 1};
  static const auto encoder = SPCONV_DRIVER_FUNCTION(cuTensorMapEncodeTiled, 12000);
  if (encoder == nullptr) throw std::runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");
  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, kType, 3, const_cast<void*>(problem.weight), sizes, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a thread that has not yet launched anything
    check(cudaSetDevice(context.device()));
    status = encode();
  }
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed: " + std::to_string(status));
  return map;
}
}  // namespace

void run_wgmma(const Context& context, const GatherGemm& problem, Math math, Tile tile, int multiprocessors) {
  with_tile<kWgmmaTiles>(tile, [&](auto rows, auto columns) {
    with_constant<Math::kFloat16, Math::kBFloat16, Math::kTf32, Math::kInt8>(math, [&](auto kMath) {
      using T = Element<decltype(kMath)::value>;
      constexpr int kRows = decltype(rows)::value;
      constexpr int kColumns = decltype(columns)::value;
      const int blocks = Schedule<kRows, kColumns>::blocks(problem, multiprocessors);
      launch(context, wgmma_kernel<T, kRows, kColumns>,
             {blocks, kPipelineThreads, PipelineFor<kRows, kColumns>::kSharedBytes}, problem,
             map_weights<T>(context, problem, kColumns));
    });
  });
}

}  // namespace spconv::cuda
