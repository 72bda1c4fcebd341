// Builds a SiteIndex in one cooperative launch: on a single scan its steps take less time than launching them would.
#include <cooperative_groups.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "portable/index_build.h"
#include "runtime/launch.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kThreads = 512;
constexpr int kNodesPerThread = 4;
constexpr uint32_t kNoRow = ~0U;

struct Tally {
  uint64_t bits;
  uint32_t bad_row;
};

struct Totals {
  uint64_t before, all;
  uint32_t bad_row;
};

struct Combine {
  __device__ Totals operator()(const Totals& a, const Totals& b) const {
    return {a.before + b.before, a.all + b.all, min(a.bad_row, b.bad_row)};
  }
};

template <class Keys>
__global__ void __launch_bounds__(kThreads, 2)
    build_index_kernel(const IndexLayout layout, const Keys keys, Tally* tallies, Findings* findings) {
  using Reduce = cub::BlockReduce<Totals, kThreads>;
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Reduce::TempStorage reduce_storage;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ Totals totals;

  const auto grid = cooperative_groups::this_grid();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  Node* const nodes = layout.nodes;

  uint32_t bad_row = kNoRow;
  if constexpr (Keys::kGiven) {
    for (int64_t row = thread; row < keys.rows; row += threads) {
      if (!keys.admit(row)) bad_row = min(bad_row, static_cast<uint32_t>(row));
    }
  }

  int64_t begin = 0;
  int64_t end = layout.top_nodes;
  for (int level = 0; level < layout.depth; ++level) {
    for (int64_t i = begin + thread; i < end; i += threads) nodes[i] = {0, 0};
    grid.sync();
    for (int64_t row = thread; row < keys.rows; row += threads) keys.mark(layout, level, row);
    grid.sync();

    // Each block counts the bits of one slice of the level, then numbers them from the sum of the slices before it.
    const int64_t slice = ceil_div(end - begin, gridDim.x);
    const int64_t slice_begin = begin + blockIdx.x * slice;
    const int64_t slice_end = min(end, slice_begin + slice);
    Totals own = {0, 0, bad_row};
#pragma unroll 4
    for (int64_t i = slice_begin + threadIdx.x; i < slice_end; i += kThreads) own.all += __popc(nodes[i].bits);
    own = Reduce(reduce_storage).Reduce(own, Combine{});
    if (threadIdx.x == 0) tallies[blockIdx.x] = {own.all, own.bad_row};
    grid.sync();

    Totals seen = {0, 0, kNoRow};
    if (threadIdx.x < gridDim.x) {
      const Tally tally = tallies[threadIdx.x];
      seen = {threadIdx.x < blockIdx.x ? tally.bits : 0, tally.bits, tally.bad_row};
    }
    seen = Reduce(reduce_storage).Reduce(seen, Combine{});
    if (threadIdx.x == 0) totals = seen;
    __syncthreads();

    const bool leaves = level == layout.depth - 1;
    if (leaves && thread == 0) {
      if constexpr (Keys::kGiven) {
        if (seen.bad_row != kNoRow) {
          keys.describe(seen.bad_row, *findings);
          __threadfence_system();
        }
      }
      *static_cast<volatile int64_t*>(&findings->distinct_sites) = static_cast<int64_t>(seen.all);
    }

    auto next = static_cast<uint32_t>((leaves ? 0 : end) + totals.before);
    for (int64_t tile = slice_begin; tile < slice_end; tile += kThreads * kNodesPerThread) {
      const int64_t mine = tile + threadIdx.x * kNodesPerThread;
      uint32_t firsts[kNodesPerThread];
#pragma unroll
      for (int i = 0; i < kNodesPerThread; ++i) firsts[i] = mine + i < slice_end ? __popc(nodes[mine + i].bits) : 0;
      uint32_t in_tile;
      Scan(scan_storage).ExclusiveSum(firsts, firsts, in_tile);
#pragma unroll
      for (int i = 0; i < kNodesPerThread; ++i) {
        if (mine + i < slice_end) nodes[mine + i].first = next + firsts[i];
      }
      next += in_tile;
      __syncthreads();
    }
    begin = end;
    end += static_cast<int64_t>(totals.all);
  }

  if constexpr (Keys::kGiven) {
    grid.sync();
    for (int64_t row = thread; row < keys.rows; row += threads) keys.claim(layout, row);
  }
}
}  // namespace

template <class Keys>
void build_index(const Context& context, const IndexLayout& layout, const Keys& keys, Findings* findings) {
  const auto kernel = build_index_kernel<Keys>;
  const int64_t wanted = ceil_div(std::max<int64_t>(keys.rows, layout.top_nodes / kNodesPerThread + 1), kThreads);
  const int resident = resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, 0);
  const int64_t blocks = std::min<int64_t>({wanted, resident, kThreads});
  const Buffer<Tally> tallies(context, blocks);
  launch(context, kernel, {blocks, kThreads, 0, true}, layout, keys, tallies.on(context), findings);
}

template void build_index(const Context&, const IndexLayout&, const GivenKeys&, Findings*);
template void build_index(const Context&, const IndexLayout&, const ReachedKeys&, Findings*);

}  // namespace spconv::cuda
