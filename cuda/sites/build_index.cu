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
constexpr uint32_t kNoFault = GivenKeys::kNoFault;
constexpr int kFaultWords = 2;

using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <class Body>
__device__ __forceinline__ void share_out(int64_t begin, int64_t end, const Body& body) {
  for (int64_t i = begin + int64_t{blockIdx.x} * kThreads + threadIdx.x; i < end; i += int64_t{gridDim.x} * kThreads)
    body(i);
}

// One level's nodes, and this block's part of them.
struct Level {
  int64_t begin, end;

  __device__ int64_t slice() const { return ceil_div(end - begin, gridDim.x); }
  __device__ int64_t own_begin() const { return begin + blockIdx.x * slice(); }
  __device__ int64_t own_end() const { return min(end, own_begin() + slice()); }
};

// Numbers the bits of the block's nodes. For each tile of them, reserve(bits) gives every thread the first number.
template <class Reserve>
__device__ __forceinline__ void number_bits(Node* nodes, const Level& level, const Reserve& reserve) {
  __shared__ Scan::TempStorage storage;
  const int64_t end = level.own_end();
  for (int64_t tile = level.own_begin(); tile < end; tile += kThreads * kNodesPerThread) {
    const int64_t mine = tile + threadIdx.x * kNodesPerThread;
    uint32_t firsts[kNodesPerThread];
#pragma unroll
    for (int i = 0; i < kNodesPerThread; ++i) firsts[i] = mine + i < end ? __popc(nodes[mine + i].bits) : 0;
    uint32_t bits;
    Scan(storage).ExclusiveSum(firsts, firsts, bits);
    const uint32_t first = reserve(bits);
#pragma unroll
    for (int i = 0; i < kNodesPerThread; ++i) {
      if (mine + i < end) nodes[mine + i].first = first + firsts[i];
    }
    __syncthreads();
  }
}

__device__ __forceinline__ void report(Findings* findings, int64_t distinct_sites) {
  *static_cast<volatile int64_t*>(&findings->distinct_sites) = distinct_sites;
}

// The caller's sites keep the caller's order, so their ranks need not ascend. Blocks reserve numbers as they come,
// which saves a pass over each level. `scratch` has the first fault and their count, then each level's count of bits.
__global__ void __launch_bounds__(kThreads, 2)
    build_index_kernel(const IndexLayout layout, const GivenKeys keys, uint32_t* scratch, Findings* findings) {
  wait_for_earlier_kernels();
  __shared__ uint32_t reserved;
  const auto grid = cooperative_groups::this_grid();
  uint32_t* const first_fault = scratch;
  uint32_t* const faults = scratch + 1;
  uint32_t* const counts = scratch + kFaultWords;
  const int64_t rows = keys.rows.in_use();

  Level level{0, layout.top_nodes};
  share_out(0, kFaultWords + layout.depth, [&](int64_t i) { scratch[i] = i == 0 ? kNoFault : 0; });
  share_out(0, level.end, [&](int64_t i) { layout.nodes[i] = {0, 0}; });
  uint32_t own_first_fault = kNoFault, own_faults = 0;
  share_out(0, rows, [&](int64_t row) {
    const uint32_t fault = keys.admit(row);
    own_first_fault = min(own_first_fault, fault);
    own_faults += fault != kNoFault;
  });
  grid.sync();
  if (own_faults > 0) {
    atomicMin(first_fault, own_first_fault);
    atomicAdd(faults, own_faults);
  }

  for (int depth = 0; depth < layout.depth; ++depth) {
    share_out(0, rows, [&](int64_t row) { keys.mark(layout, depth, row); });
    grid.sync();
    const bool leaves = depth == layout.depth - 1;
    number_bits(layout.nodes, level, [&](uint32_t bits) {
      if (threadIdx.x == 0) reserved = bits == 0 ? 0 : atomicAdd(counts + depth, bits);
      __syncthreads();
      if (leaves) return reserved;
      const auto first = static_cast<uint32_t>(level.end + reserved);
      for (uint32_t i = threadIdx.x; i < bits; i += kThreads) layout.nodes[first + i] = {0, 0};
      return first;
    });
    grid.sync();
    if (!leaves) level = {level.end, level.end + counts[depth]};
  }

  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == kThreads - 1) {
    if (*faults > 0) {
      keys.describe(*first_fault, *faults, *findings);
      __threadfence_system();
    }
    layout.note_rows(keys.rows.given(), *findings);
    report(findings, counts[layout.depth - 1]);
  }
  share_out(0, rows, [&](int64_t row) { keys.claim(layout, row); });
}

struct Totals {
  uint64_t before, all;
};

struct Add {
  __device__ Totals operator()(const Totals& a, const Totals& b) const { return {a.before + b.before, a.all + b.all}; }
};

// New sites ascend: each block counts the bits of its nodes, then numbers them from the sum of the blocks before it.
__global__ void __launch_bounds__(kThreads, 2)
    build_index_kernel(const IndexLayout layout, const ReachedKeys keys, uint32_t* block_bits, Findings* findings) {
  wait_for_earlier_kernels();
  using Reduce = cub::BlockReduce<Totals, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ Totals totals;
  const auto grid = cooperative_groups::this_grid();
  const int64_t rows = keys.rows.in_use();

  Level level{0, layout.top_nodes};
  for (int depth = 0; depth < layout.depth; ++depth) {
    share_out(level.begin, level.end, [&](int64_t i) { layout.nodes[i] = {0, 0}; });
    grid.sync();
    share_out(0, rows, [&](int64_t row) { keys.mark(layout, depth, row); });
    grid.sync();

    Totals sums{};
    const int64_t end = level.own_end();
#pragma unroll 4
    for (int64_t i = level.own_begin() + threadIdx.x; i < end; i += kThreads) sums.all += __popc(layout.nodes[i].bits);
    sums = Reduce(storage).Reduce(sums, Add{});
    // More bits than this are more sites than there may be, which is all that the host needs to know.
    if (threadIdx.x == 0) block_bits[blockIdx.x] = static_cast<uint32_t>(min(sums.all, uint64_t{~0U}));
    grid.sync();

    const uint32_t bits = threadIdx.x < gridDim.x ? block_bits[threadIdx.x] : 0;
    sums = Reduce(storage).Reduce(Totals{threadIdx.x < blockIdx.x ? bits : 0, bits}, Add{});
    if (threadIdx.x == 0) totals = sums;
    __syncthreads();

    const bool leaves = depth == layout.depth - 1;
    if (leaves && blockIdx.x == 0 && threadIdx.x == 0) {
      layout.note_rows(static_cast<int64_t>(sums.all), *findings);
      report(findings, static_cast<int64_t>(sums.all));
    }
    auto next = static_cast<uint32_t>((leaves ? 0 : level.end) + totals.before);
    number_bits(layout.nodes, level, [&](uint32_t in_tile) { return (next += in_tile) - in_tile; });
    level = {level.end, level.end + static_cast<int64_t>(totals.all)};
  }
}
}  // namespace

template <class Keys>
void build_index(const Context& context, const IndexLayout& layout, const Keys& keys, Findings* findings) {
  void (*const kernel)(IndexLayout, Keys, uint32_t*, Findings*) = build_index_kernel;
  const int64_t wanted =
      ceil_div(std::max<int64_t>(keys.rows.capacity, layout.top_nodes / kNodesPerThread + 1), kThreads);
  const int resident = resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, 0);
  const int64_t blocks = std::min<int64_t>({wanted, resident, kThreads});
  const Buffer<uint32_t> scratch(context, std::max<int64_t>(blocks, kFaultWords + layout.depth));
  launch(context, kernel, {blocks, kThreads, 0, true}, layout, keys, scratch.on(context), findings);
}

template void build_index(const Context&, const IndexLayout&, const GivenKeys&, Findings*);
template void build_index(const Context&, const IndexLayout&, const ReachedKeys&, Findings*);

}  // namespace spconv::cuda
