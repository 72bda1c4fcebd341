// Closes the holes in each tap of a table: one launch counts each segment's entries, a second moves them.
// Each list is followed by -1 up to a multiple of Table::kRowAlignment, so that kernels read whole chunks.
#include "cuda_entry.h"
#include "portable/portable.h"
#include "ptx/warp.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kThreads = Table::kRowAlignment;
constexpr int kWarps = kThreads / 32;
constexpr int kPerLane = 8;
constexpr int kSegment = kThreads * kPerLane;

struct Lists {
  const int32_t* entries;
  int64_t pitch;
  int segments;
  int32_t* segment_counts;
  int32_t *sources, *rows, *counts;
};

template <bool kMove>
__global__ void __launch_bounds__(kThreads) pairs_kernel(const Lists lists) {
  wait_for_earlier_kernels();
  __shared__ int warp_counts[kWarps];
  __shared__ int earlier_counts[kWarps];
  const int tap = blockIdx.x / lists.segments;
  const int segment = blockIdx.x % lists.segments;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int64_t base = tap * lists.pitch;
  const int64_t first_row = int64_t{segment} * kSegment + warp * 32 * kPerLane + lane;

  int32_t sources[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    sources[i] = first_row < lists.pitch ? lists.entries[base + first_row + 32 * i] : -1;
  int earlier = 0;
  if constexpr (kMove) {
    for (int i = threadIdx.x; i < segment; i += kThreads) earlier += lists.segment_counts[blockIdx.x - segment + i];
    earlier = warp_sum(earlier);
  }
  int count = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) count += sources[i] >= 0;
  count = warp_sum(count);
  if (lane == 0) {
    warp_counts[warp] = count;
    earlier_counts[warp] = earlier;
  }
  __syncthreads();

  int next = 0;
  int end = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    next += earlier_counts[other] + (other < warp ? warp_counts[other] : 0);
    end += earlier_counts[other] + warp_counts[other];
  }
  if constexpr (!kMove) {
    if (threadIdx.x == 0) lists.segment_counts[blockIdx.x] = end;
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned present = __ballot_sync(kAllLanes, sources[i] >= 0);
      if (sources[i] >= 0) {
        const int64_t position = base + next + __popc(present & ((1U << lane) - 1));
        lists.sources[position] = sources[i];
        lists.rows[position] = static_cast<int32_t>(first_row + 32 * i);
      }
      next += __popc(present);
    }
    if (segment == lists.segments - 1) {
      if (threadIdx.x == 0) lists.counts[tap] = end;
      const int position = end + threadIdx.x;
      if (position < round_up(end, kThreads)) lists.sources[base + position] = lists.rows[base + position] = -1;
    }
  }
}
}  // namespace

Table::Pairs make_pairs(const Context& context, const Table& table) {
  const Buffer<int32_t> entries = table.entries_for_now(context, table.lists());
  const int64_t size = table.lists() * table.pitch();
  Table::Pairs pairs{{context, size}, {context, size}, {context, table.lists()}};
  const auto segments = static_cast<int>(ceil_div(std::max<int64_t>(table.pitch(), 1), kSegment));
  const int64_t blocks = int64_t{segments} * table.lists();
  const Buffer<int32_t> segment_counts(context, blocks);
  const Lists lists{
      entries.on(context),    table.pitch(),           segments, segment_counts.on(context), pairs.sources.on(context),
      pairs.rows.on(context), pairs.counts.on(context)};
  if (segments > 1) launch(context, pairs_kernel<false>, {blocks, kThreads}, lists);
  launch(context, pairs_kernel<true>, {blocks, kThreads}, lists);
  return pairs;
}

}  // namespace spconv::cuda
