// The Hopper kernel for wide layers in 16 bits or TF32: persistent and warp-specialised.
//
// A stage is 128 bytes of one tap: rows of x by zero-filling asynchronous copies, since the tensor copy engine cannot
// gather, and the weights through that engine. Each consumer takes half of the tile's rows, and skips the taps that
// its half lacks. Gathering runs on into the next tile while they store.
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
using PipelineFor = Pipeline<(kRows + kColumns) * kPanelRowBytes, kRows * sizeof(int32_t)>;

template <class T>
constexpr int kStageChannels = kPanelRowBytes / sizeof(T);

// Those that one instruction reads.
template <class T>
constexpr int kStepChannels = kStageChannels<T> / 4;

struct RowTile {
  int first_position;
  uint32_t first_half, second_half;  // masks

  __device__ uint32_t mask() const { return first_half | second_half; }
  __device__ uint32_t mask_of(int half) const { return half == 0 ? first_half : second_half; }
};

// Calls visit(tile) for this block's tiles. Sorted tables put heavy tiles first, so dealing them back and forth evens
// the load. Masks are loaded one tile ahead.
template <int kRows, class Visit>
__device__ __forceinline__ void for_each_tile(const GatherGemm& problem, int row_tiles, int column_tiles,
                                              const Visit& visit) {
  constexpr int kMasks = kRows / Table::kMaskRows;
  using Masks = detail::Pack<uint32_t, kMasks>;
  const auto masks_of = [&](int tile) {
    Masks masks;
#pragma unroll
    for (int i = 0; i < kMasks; ++i) masks.values[i] = problem.full_mask;
    if (problem.masks != nullptr && tile < row_tiles) masks = reinterpret_cast<const Masks*>(problem.masks)[tile];
    return masks;
  };
  const int blocks = gridDim.x / column_tiles;
  int tile = blockIdx.x / column_tiles;
  Masks masks = masks_of(tile);
#pragma unroll 1
  for (int turn = blocks; tile < row_tiles; turn += blocks) {
    const RowTile current{tile * kRows, masks.values[0] | masks.values[kMasks / 2 - 1],
                          masks.values[kMasks / 2] | masks.values[kMasks - 1]};
    tile = 2 * turn - 1 - tile;
    masks = masks_of(tile);
    visit(current);
  }
}

template <class T, int kRows, class Pipe>
__device__ __forceinline__ void gather_tile(const GatherGemm& problem, const RowTile& tile, Pipe& pipe) {
  constexpr int kBytes = sizeof(T);
  constexpr int kOwnRows = kRows * 8 / kWarpgroup;
  const int thread = threadIdx.x % kWarpgroup;
  const int piece = thread % 8;
  const int own_channel = 16 / kBytes * piece;
  const int own_row = thread / 8 * kOwnRows;
  const uint32_t needed = tile.mask_of(thread / (kWarpgroup / kConsumers));
  for (TapWalk taps(tile.mask()); taps.next(problem);) {
    const uint32_t slot = pipe.sources.receive();
    int sources[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 4) load_shared(sources + i, slot + 4 * (own_row + i));
#pragma unroll 1
    for (int channel = own_channel; channel - own_channel < problem.in_channels; channel += kStageChannels<T>) {
      const uint32_t first = pipe.stages.acquire() + panel_offset(own_row, piece);
      // The last instruction reads two pieces, so one that only completes those is zero-filled.
      if (taps.is_in(needed) && (channel & -kStepChannels<T>) < problem.in_channels) {
        const void* x = static_cast<const T*>(problem.x) + channel;
        const int lowest = channel < problem.in_channels ? 0 : INT_MAX;
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          copy_async((first ^ (i % 8 * 16)) + i * kPanelRowBytes,
                     row_address(x, sources[i], kBytes * problem.in_channels), sources[i] >= lowest);
        }
      }
      pipe.stages.publish_copies();
    }
    pipe.sources.leave();
  }
}

template <class T, int kRows, int kColumns, class Stages>
__device__ __forceinline__ void consume_tile(const GatherGemm& problem, const RowTile& tile, int half, int first_column,
                                             const Affines<kColumns>& affines, Stages& stages) {
  constexpr int kRowTiles = kRows / kConsumers / 64;
  const int first_row = half * (kRows / kConsumers);
  int rows[kRowTiles][2];
  float sums[kRowTiles][kColumns / 8][4] = {};
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) {
    const int position =
        tile.first_position + first_row + 64 * m + threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
    rows[m][0] = row_at(problem, position);
    rows[m][1] = row_at(problem, position + 8);
    pin(sums[m]);
  }

  const uint32_t own_mask = uniform(tile.mask_of(half));
  for (TapWalk taps(uniform(tile.mask())); taps.next(problem);) {
#pragma unroll 1
    for (int left = problem.in_channels; left > 0; left -= kStageChannels<T>) {
      const uint32_t stage = stages.receive();
      fence_async_proxy();
      const uint64_t x = describe_panel(stage + first_row * kPanelRowBytes);
      const uint64_t weight = describe_panel(stage + kRows * kPanelRowBytes);
      const auto multiply = [&](auto steps) {
        begin_wgmmas();
#pragma unroll
        for (int k = 0; k < steps; ++k) {
#pragma unroll
          for (int m = 0; m < kRowTiles; ++m)
            wgmma<T, false>(sums[m], x + 4 * m * kPanelRowBytes + 2 * k, weight + 2 * k);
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
    }
  }
  wait_for_wgmmas<0>();
  stages.release();
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) pin(sums[m]);
  finish<T>(problem, sums, rows, first_column, affines.of);
}

template <class T, int kRows, int kColumns>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    wgmma_kernel(const __grid_constant__ GatherGemm problem, const __grid_constant__ CUtensorMap weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;
  const int column_tiles = ceil_div(problem.out_channels, kColumns);
  const int first_column = blockIdx.x % column_tiles * kColumns;
  const int row_tiles = uniform(problem.tiles_in_use(kRows));
  PipelineFor<kRows, kColumns> pipe(shared, 1);
  __syncthreads();

  const auto each_tile = [&](const auto& visit) { for_each_tile<kRows>(problem, row_tiles, column_tiles, visit); };
  const auto consume = [&](int half) {
    affines.load(problem, first_column, kConsumers * kWarpgroup);
    synchronize_consumers();
    each_tile(
        [&](const RowTile& tile) { consume_tile<T, kRows>(problem, tile, half, first_column, affines, pipe.stages); });
  };
  const auto gather = [&] { each_tile([&](const RowTile& tile) { gather_tile<T, kRows>(problem, tile, pipe); }); };
  const auto feed = [&](int warp) {
    if (warp > 1) return;
    each_tile([&](const RowTile& tile) {
      for (TapWalk taps(tile.mask()); taps.next(problem);) {
        if (warp == 0) {
          const int32_t* entries = problem.entries + taps.tap() * problem.pitch + tile.first_position;
          constexpr int kBytes = kRows * sizeof(int32_t);
          const uint32_t target = pipe.sources.acquire();
          pipe.sources.publish_bulk(kBytes, [&](uint32_t barrier) { copy_bulk(target, entries, kBytes, barrier); });
          continue;
        }
#pragma unroll 1
        for (int channel = 0; channel < problem.in_channels; channel += kStageChannels<T>) {
          const uint32_t target = pipe.stages.acquire() + kRows * kPanelRowBytes;
          pipe.stages.publish_bulk(kColumns * kPanelRowBytes, [&](uint32_t barrier) {
            copy_box(target, &weights, channel, taps.tap(), first_column, barrier);
          });
        }
      }
    });
  };
  pipe.run(consume, gather, feed);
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

template <class T>
CUtensorMap map_weights(const Context& context, const GatherGemm& problem, int columns) {
  constexpr auto kType = sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto size = [](int value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {size(problem.in_channels), size(problem.taps), size(problem.out_channels)};
  const cuuint64_t strides[] = {sizeof(T) * sizes[0], sizeof(T) * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kStageChannels<T>, 1, static_cast<cuuint32_t>(columns)};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return tensor_map_encoder()(&map, kType, 3, const_cast<void*>(problem.weight), sizes, strides, box, steps,
                                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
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
  const auto row_tiles = static_cast<int>(ceil_div(problem.positions(), kRows));
  const int column_tiles = ceil_div(problem.out_channels, kColumns);
  const int blocks = column_tiles * std::clamp(device_of(context).multiprocessors / column_tiles, 1, row_tiles);
  const Shape shape{blocks, kPipelineThreads, PipelineFor<kRows, kColumns>::kSharedBytes};
  with_constant<Math::kFloat16, Math::kBFloat16, Math::kTf32>(math, [&](auto kMath) {
    using T = Element<decltype(kMath)::value>;
    launch(context, wgmma_kernel<T, kRows, kColumns>, shape, problem, map_weights<T>(context, problem, kColumns));
  });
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
