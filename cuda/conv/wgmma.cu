// The Hopper kernel for wide 16-bit layers: persistent and warp-specialised.
//
// One warpgroup produces stages of 64 channels of one tap: rows of x by zero-filling asynchronous copies, since the
// tensor copy engine cannot gather, and the weights through that engine. Two warpgroups consume them, each for half
// of the tile's rows, and skip the taps that their half lacks. The producer runs on into the next tile while they
// store.
#include <cuda.h>

#include <algorithm>
#include <string>

#include "conv/dispatch.cuh"
#include "conv/epilogue.cuh"
#include "conv/taps.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using detail::ceil_div;

namespace {
template <int kRows, int kColumns>
using Stages = Pipeline<(kRows + kColumns) * kPanelRowBytes>;

// The tiles of one block. Sorted tables put heavy tiles first, so dealing them back and forth evens the load.
template <int kRows>
class TileWalk {
 public:
  __device__ TileWalk(const GatherGemm& problem, int row_tiles, int column_tiles)
      : tiles_(row_tiles), own_(blockIdx.x / column_tiles), blocks_(gridDim.x / column_tiles) {
    look_ahead(problem);
  }

  // Moves to the next tile; false from the end on.
  __device__ bool next(const GatherGemm& problem) {
    if (ahead_ >= tiles_) return false;
    first_position = ahead_ * kRows;
#pragma unroll
    for (int half = 0; half < kConsumers; ++half) {
      masks[half] = masks_ahead_[half * kMasks / 2] | masks_ahead_[(half + 1) * kMasks / 2 - 1];
    }
    ++round_;
    look_ahead(problem);
    return true;
  }

  __device__ uint32_t mask_of(int half) const { return half == 0 ? masks[0] : masks[1]; }

  int first_position = 0;
  uint32_t masks[kConsumers] = {};

 private:
  static constexpr int kMasks = kRows / Table::kMaskRows;

  __device__ void look_ahead(const GatherGemm& problem) {
    ahead_ = round_ * blocks_ + (round_ % 2 == 0 ? own_ : blocks_ - 1 - own_);
#pragma unroll
    for (int i = 0; i < kMasks; ++i) {
      masks_ahead_[i] = mask_at<1>(problem, min(ahead_, tiles_ - 1) * kRows + i * Table::kMaskRows);
    }
  }

  int tiles_, own_, blocks_;
  int round_ = 0;
  int ahead_;
  uint32_t masks_ahead_[kMasks];
};

template <int kRows, int kColumns>
__device__ __forceinline__ void produce(const GatherGemm& problem, const CUtensorMap& weights, int first_column,
                                        TileWalk<kRows> tiles, Stages<kRows, kColumns> stages) {
  constexpr int kOwnRows = kRows / 16;
  constexpr int kAhead = 3;  // taps whose sources are being fetched
  const int thread = threadIdx.x % kWarpgroup;
  const int piece = thread % 8;
  const int own_row = thread / 8 * kOwnRows;
  const int row_bytes = 2 * problem.in_channels;

  struct Job {
    int tap;      // -1 at the end
    bool needed;  // by the half of the tile that this thread fills
    int4 sources[kOwnRows / 4];
  };
  TapWalk taps(0);
  const auto fetch = [&](Job& job) {
    job.tap = -1;
    while (!taps.next(problem)) {
      if (!tiles.next(problem)) return;
      taps = TapWalk(tiles.masks[0] | tiles.masks[1]);
    }
    job.tap = taps.tap();
    job.needed = taps.is_in(tiles.mask_of(thread / (kWarpgroup / kConsumers)));
    const int32_t* entries = problem.entries + job.tap * problem.pitch + tiles.first_position + own_row;
#pragma unroll
    for (int i = 0; i < kOwnRows / 4; ++i) job.sources[i] = __ldg(reinterpret_cast<const int4*>(entries) + i);
  };

  Job jobs[kAhead];
#pragma unroll
  for (Job& job : jobs) fetch(job);
  while (true) {
#pragma unroll
    for (Job& job : jobs) {
      if (job.tap < 0) return stages.drain();
#pragma unroll 1
      for (int channel = 0; channel < problem.in_channels; channel += kPanelWidth) {
        const uint32_t stage = stages.acquire();
        if (thread == 0) {
          stages.copy_box(stage + kRows * kPanelRowBytes, kColumns * kPanelRowBytes, &weights, channel, job.tap,
                          first_column);
        }
        // The last instruction reads 16 channels, so a piece that only completes those is zero-filled.
        const int own_channel = channel + 8 * piece;
        if (job.needed && own_channel / 16 * 16 < problem.in_channels) {
          const char* x = static_cast<const char*>(problem.x) + 2 * own_channel;
          const int lowest = own_channel < problem.in_channels ? 0 : INT_MAX;
#pragma unroll
          for (int i = 0; i < kOwnRows; ++i) {
            const int4& four = job.sources[i / 4];
            const int source = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
            copy_async(stage + own_row * kPanelRowBytes + panel_offset(i, piece), x + int64_t{source} * row_bytes,
                       source >= lowest);
          }
        }
        stages.publish();
      }
      fetch(job);
    }
  }
}

template <class T, int kRows, int kColumns>
__device__ __forceinline__ void consume(const GatherGemm& problem, int half, int first_column,
                                        const Affines<kColumns>& affines, TileWalk<kRows> tiles,
                                        Stages<kRows, kColumns> stages) {
  constexpr int kRowTiles = kRows / kConsumers / 64;
  const int first_row = half * (kRows / kConsumers);
  while (tiles.next(problem)) {
    int rows[kRowTiles][2];
    float sums[kRowTiles][kColumns / 8][4] = {};
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const int position =
          tiles.first_position + first_row + 64 * m + threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
      rows[m][0] = row_at(problem, position);
      rows[m][1] = row_at(problem, position + 8);
      pin(sums[m]);
    }

    const uint32_t own_mask = __shfl_sync(kAllLanes, tiles.mask_of(half), 0);  // shows the compiler that it is uniform
    for (TapWalk taps(__shfl_sync(kAllLanes, tiles.masks[0] | tiles.masks[1], 0)); taps.next(problem);) {
#pragma unroll 1
      for (int left = problem.in_channels; left > 0; left -= kPanelWidth) {
        const uint32_t stage = stages.receive();
        const uint64_t x = describe_panel(stage + first_row * kPanelRowBytes);
        const uint64_t weight = describe_panel(stage + kRows * kPanelRowBytes);
        const auto multiply = [&](int k) {
#pragma unroll
          for (int m = 0; m < kRowTiles; ++m) {
            wgmma<T, false>(sums[m], x + (64 * m * kPanelRowBytes + 32 * k) / 16, weight + 32 * k / 16);
          }
        };
        if (!taps.is_in(own_mask)) {
          wait_for_wgmmas<0>();
        } else if (left > kPanelWidth - 16) {
          begin_wgmmas();
#pragma unroll
          for (int k = 0; k < kPanelWidth / 16; ++k) multiply(k);
          commit_wgmmas();
          wait_for_wgmmas<1>();
        } else {
#pragma unroll 1
          for (int k = 0; 16 * k < left; ++k) {
            begin_wgmmas();
            multiply(k);
            commit_wgmmas();
            wait_for_wgmmas<1>();
          }
        }
        stages.hold();
      }
    }
    wait_for_wgmmas<0>();
    stages.release();
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) pin(sums[m]);
    finish<T>(problem, sums, rows, first_column, affines.of);
  }
}

template <class T, int kRows, int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    wgmma_kernel(const __grid_constant__ GatherGemm problem, const __grid_constant__ CUtensorMap weights,
                 int row_tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;
  const int column_tiles = ceil_div(problem.out_channels, kColumns);
  const int first_column = blockIdx.x % column_tiles * kColumns;
  const TileWalk<kRows> tiles(problem, row_tiles, column_tiles);
  const Stages<kRows, kColumns> stages(shared, 1);
  affines.load(problem, first_column);
  __syncthreads();

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == kConsumers) {
    produce<kRows, kColumns>(problem, weights, first_column, tiles, stages);
  } else {
    consume<T, kRows, kColumns>(problem, warpgroup, first_column, affines, tiles, stages);
  }
#endif
}

// The driver's own function, found through the runtime, so that importing needs no driver.
decltype(&cuTensorMapEncodeTiled) tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault));
#endif
    if (found == nullptr) throw std::runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMap map_weights(const Context& context, const GatherGemm& problem, int columns) {
  const auto size = [](int value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {size(problem.in_channels), size(problem.taps), size(problem.out_channels)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kPanelWidth, 1, static_cast<cuuint32_t>(columns)};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(problem.weight), sizes,
                                strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a thread that has not yet launched anything
    check(cudaSetDevice(context.device()));
    status = encode();
  }
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed: " + std::to_string(status));
  return map;
}

template <int kRows, int kColumns>
void run(const Context& context, const GatherGemm& problem, Math math) {
  const auto kernel =
      math == Math::kFloat16 ? wgmma_kernel<Half, kRows, kColumns> : wgmma_kernel<BFloat16, kRows, kColumns>;
  const auto row_tiles = static_cast<int>(ceil_div(problem.positions(), kRows));
  const int column_tiles = ceil_div(problem.out_channels, kColumns);
  const int blocks = column_tiles * std::clamp(device_of(context).multiprocessors / column_tiles, 1, row_tiles);
  launch(context, kernel, {blocks, kPipelineThreads, Stages<kRows, kColumns>::kSharedBytes}, problem,
         map_weights(context, problem, kColumns), row_tiles);
}
}  // namespace

void run_wgmma(const Context& context, const GatherGemm& problem, Math math, Tile tile) {
  if (tile.rows == 256) {
    with_constant<64, 96, 128>(tile.columns,
                               [&](auto kColumns) { run<256, decltype(kColumns)::value>(context, problem, math); });
  } else {
    with_constant<32, 64, 96, 128, 192, 256>(
        tile.columns, [&](auto kColumns) { run<128, decltype(kColumns)::value>(context, problem, math); });
  }
}

}  // namespace spconv::cuda
