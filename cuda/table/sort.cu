// Orders a table's rows so that a tile of them uses few taps.
//
// One cooperative launch makes the rows' keys and radix-sorts them: a library sort takes a dozen launches, which on one
// scan cost more than they save. A second launch copies the entries, group by group, with the groups that use most taps
// first, and lists the groups and their halves in that order, so that kernels balance their load by walking the list.
#include <cooperative_groups.h>

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda_entry.h"
#include "portable/for_each.h"
#include "ptx/warp.cuh"
#include "runtime/launch.h"
#include "table/sort_key.cuh"
#include "tuning.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kDigitBits = 9;
constexpr int kThreads = 1 << kDigitBits;  // one for each digit
constexpr int kWarps = kThreads / 32;
constexpr int kBatch = 4;  // loads that a lane has in flight
constexpr int kGroup = Table::kRowAlignment;
constexpr int kRivals = 2048;  // groups that are ranked together, which takes time quadratic in their number

struct alignas(8) Item {
  uint32_t key;
  int32_t row;
};

// What a block's rows read.
struct Reach {
  uint32_t lowest_source, pairs;
};

// What ranks a group among the groups, and its halves among the halves.
struct alignas(8) Costs {
  uint16_t whole, halves[2];
};

struct Sorting {
  const int32_t* entries;
  Rows rows;
  int64_t pitch;
  int taps, taps_per_bit, bits;
  int passes;
  uint32_t* row_masks;
  Item* items;  // [2, pitch]
  int32_t* block_counts;
  Costs* costs;
  Reach* reaches;

  __device__ Item* items_after(int pass) const { return items + (pass % 2) * pitch; }
};

// Calls visit(item, valid) for a warp's share of the items, 32 at a time and in order.
template <class Visit>
__device__ __forceinline__ void walk(const Item* items, int64_t begin, int64_t end, const Visit& visit) {
  for (int64_t first = begin + threadIdx.x % 32; first - threadIdx.x % 32 < end; first += 32 * kBatch) {
    Item batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = first + 32 * i < end ? items[first + 32 * i] : Item{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) visit(batch[i], first + 32 * i < end);
  }
}

// Sorting scatters the gathers over all of x, which then falls out of the L2 cache. So a table with many rows and pairs
// is sorted in zones: runs of blocks whose sources begin in the same window of rows, such as a few samples of a batch.
// Rows that read from anywhere make one zone. Fills in, for each block, how many zones follow its own.
__device__ __forceinline__ void find_zones(const Sorting& s, int64_t rows, int* later) {
  __shared__ Reach reaches[kThreads];
  later[threadIdx.x] = 0;
  if (rows <= tuning::kZoneRows) return;
  if (threadIdx.x < gridDim.x) reaches[threadIdx.x] = s.reaches[threadIdx.x];
  __syncthreads();
  if (threadIdx.x != 0) return;
  int64_t pairs = 0;
  for (int block = 0; block < gridDim.x; ++block) pairs += reaches[block].pairs;
  if (100 * pairs < rows * s.taps * tuning::kLeastPercentOfPairsForZones) return;
  uint32_t window_start = ~0U;
  for (int block = gridDim.x - 1, zones = 0; block >= 0; --block) {
    if (const uint32_t lowest = reaches[block].lowest_source; lowest < window_start) {
      zones += window_start != ~0U;
      window_start = lowest - lowest % tuning::kZoneRows;
    }
    later[block] = zones;
  }
}

__global__ void __launch_bounds__(kThreads) sort_rows_kernel(const Sorting s) {
  wait_for_earlier_kernels();
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ union {
    SortKey<kWarps> key;
    int counts[kWarps][kThreads];  // once the keys are made
  } stage;
  auto& key = stage.key;
  auto& counts = stage.counts;
  __shared__ int later_zones[kThreads];
  __shared__ Reach block_reach;

  const auto grid = cooperative_groups::this_grid();
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int64_t rows = s.rows.given();
  const int64_t share = round_up(ceil_div(rows, gridDim.x * kWarps), 32);
  const int64_t begin = (blockIdx.x * kWarps + warp) * share;
  const int64_t end = min(rows, begin + share);

  // Masks.
  if (threadIdx.x == 0) block_reach = {~0U, 0};
  __syncthreads();
  Reach reach{~0U, 0};
  for (int64_t row = begin + lane; row - lane < end; row += 32) {
    uint32_t mask = 0;
    for (int within = 0; within < s.taps_per_bit; ++within) {
      int32_t sources[32];
      uint32_t present = 0;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        const int tap = bit * s.taps_per_bit + within;
        sources[bit] = tap < s.taps ? __ldg(s.entries + tap * s.pitch + row) : -1;
      }
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        present |= (sources[bit] >= 0 ? 1U : 0U) << bit;
        reach.lowest_source = min(reach.lowest_source, static_cast<uint32_t>(sources[bit]));
      }
      mask |= present;
      reach.pairs += __popc(present);
    }
    s.row_masks[row] = mask;
  }
  if (rows > tuning::kZoneRows) {
    atomicMin(&block_reach.lowest_source, reach.lowest_source);
    atomicAdd(&block_reach.pairs, reach.pairs);
  }
  __syncthreads();
  if (threadIdx.x == 0) s.reaches[blockIdx.x] = block_reach;
  grid.sync();

  // Keys.
  find_zones(s, rows, later_zones);
  key.learn(s.row_masks, rows, s.bits);
  for (int64_t row = begin + lane; row < end; row += 32) {
    s.items[row] = {key.of(s.row_masks[row]), static_cast<int32_t>(row)};
  }

  const int own_zone = later_zones[blockIdx.x];
  const int first_block = __syncthreads_count(later_zones[threadIdx.x] > own_zone);
  const int end_block = __syncthreads_count(threadIdx.x < gridDim.x && later_zones[threadIdx.x] >= own_zone);
  for (int pass = 0; pass < s.passes; ++pass) {
    const Item* from = s.items_after(pass);
    Item* to = s.items_after(pass + 1);
    const auto digit_of = [&](const Item& item) { return (item.key >> (pass * kDigitBits)) % kThreads; };
    for (int other = 0; other < kWarps; ++other) counts[other][threadIdx.x] = 0;
    __syncthreads();
    walk(from, begin, end, [&](const Item& item, bool valid) {
      if (valid) atomicAdd(&counts[warp][digit_of(item)], 1);
    });
    __syncthreads();
    int in_block = 0;
    for (int other = 0; other < kWarps; ++other) in_block += counts[other][threadIdx.x];
    s.block_counts[blockIdx.x * kThreads + threadIdx.x] = in_block;
    grid.sync();

    int before = 0;
    int all = 0;
#pragma unroll 16
    for (int block = first_block; block < end_block; ++block) {
      const int count = s.block_counts[block * kThreads + threadIdx.x];
      before += block < blockIdx.x ? count : 0;
      all += count;
    }
    int next;
    Scan(scan_storage).ExclusiveSum(all, next);
    next += before + first_block * kWarps * share;
    for (int other = 0; other < kWarps; ++other) {
      const int count = counts[other][threadIdx.x];
      counts[other][threadIdx.x] = next;
      next += count;
    }
    __syncthreads();
    walk(from, begin, end, [&](const Item& item, bool valid) {
      const uint32_t digit = digit_of(item);
      unsigned alike = __ballot_sync(kAllLanes, valid);
#pragma unroll
      for (int bit = 0; bit < kDigitBits; ++bit) {
        const bool set = (digit >> bit) & 1;
        const unsigned others = __ballot_sync(kAllLanes, set);
        alike &= set ? others : ~others;
      }
      const int ahead = __popc(alike & ((1U << lane) - 1));
      const int first = counts[warp][digit];
      __syncwarp();
      if (valid) {
        to[first + ahead] = item;
        if (ahead == 0) counts[warp][digit] = first + __popc(alike);
      }
      __syncwarp();
    });
    grid.sync();
  }

  const Item* sorted = s.items_after(s.passes);
  for (int64_t group = blockIdx.x * kWarps + warp; group < s.pitch / kGroup; group += gridDim.x * kWarps) {
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < kGroup / 32; ++i) {
      const int64_t position = group * kGroup + 32 * i + lane;
      if (position < rows) halves[i / (kGroup / 64)] |= s.row_masks[sorted[position].row];
    }
    // Zones keep their order. Their costs fall and rise in turn, so that neighbouring groups cost about the same.
    const auto block_groups = static_cast<unsigned>(kWarps * share / kGroup);
    const int later = group * kGroup < rows ? later_zones[static_cast<unsigned>(group) / block_groups] : 0;
    const auto cost_of = [&](uint32_t mask) {
      const int taps = __popc(warp_or(mask));
      return static_cast<uint16_t>(64 * later + (later % 2 ? 32 - taps : taps));
    };
    const Costs costs{cost_of(halves[0] | halves[1]), {cost_of(halves[0]), cost_of(halves[1])}};
    if (lane == 0) s.costs[group] = costs;
  }
}

__global__ void __launch_bounds__(kGroup) copy_groups_kernel(const Sorting s, int32_t* __restrict__ entries,
                                                             int32_t* order, uint32_t* masks, Table::Tile* tiles) {
  wait_for_earlier_kernels();
  __shared__ int warp_ahead[3][kGroup / 32];  // of the group, and of each half
  __shared__ uint32_t warp_masks[kGroup / 32];
  const int group = blockIdx.x;
  const int64_t from = int64_t{group} * kGroup + threadIdx.x;
  const bool in_use = from < s.rows.given();
  const int32_t row = in_use ? s.items_after(s.passes)[from].row : static_cast<int32_t>(from);
  const uint32_t mask = in_use ? s.row_masks[row] : 0;

  const int first_rival = group / kRivals * kRivals;
  const int last_rival = min(first_rival + kRivals, static_cast<int>(gridDim.x));
  const Costs own = s.costs[group];
  int ahead[3] = {};
  for (int rival = first_rival + threadIdx.x; rival < last_rival; rival += kGroup) {
    const Costs costs = s.costs[rival];
    ahead[0] += costs.whole + (rival < group ? 1 : 0) > own.whole;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, rival_half = i % 2;
      ahead[1 + half] +=
          costs.halves[rival_half] + (2 * rival + rival_half < 2 * group + half ? 1 : 0) > own.halves[half];
    }
  }
  const uint32_t warp_mask = warp_or(mask);
  for (int& count : ahead) count = warp_sum(count);
  if (threadIdx.x % 32 == 0) {
    for (int i = 0; i < 3; ++i) warp_ahead[i][threadIdx.x / 32] = ahead[i];
    warp_masks[threadIdx.x / 32] = warp_mask;
  }
  __syncthreads();
  const auto all_ahead = [&](int which) {
    int all = 0;
    for (const int count : warp_ahead[which]) all += count;
    return all;
  };
  const int place = first_rival + all_ahead(0);

  const auto tile_of = [&](int first_warp, int warps) {
    Table::Tile tile{place * kGroup + 32 * first_warp, 0, 0};
    for (int i = 0; i < warps / 2; ++i) {
      tile.first_half |= warp_masks[first_warp + i];
      tile.second_half |= warp_masks[first_warp + warps / 2 + i];
    }
    return tile;
  };
  if (threadIdx.x == 0) tiles[place] = tile_of(0, kGroup / 32);
  if (const int half = threadIdx.x / (kGroup / 2); threadIdx.x % (kGroup / 2) == 32) {
    tiles[gridDim.x + 2 * first_rival + all_ahead(1 + half)] = tile_of(half * (kGroup / 64), kGroup / 64);
  }

  const int64_t to = int64_t{place} * kGroup + threadIdx.x;
  order[to] = row;
  static_assert(Table::kMaskRows == 64);
  if (threadIdx.x % 64 == 0) masks[to / 64] = warp_masks[threadIdx.x / 32] | warp_masks[threadIdx.x / 32 + 1];
  for (int within = 0; within < s.taps_per_bit; ++within) {
    int32_t sources[32];
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int tap = bit * s.taps_per_bit + within;
      sources[bit] = ((mask >> bit) & 1) && tap < s.taps ? __ldg(s.entries + tap * s.pitch + row) : -1;
    }
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int tap = bit * s.taps_per_bit + within;
      if (tap < s.taps) entries[tap * s.pitch + to] = sources[bit];
    }
  }
}

struct RestoreEntry {
  const int32_t* sorted;
  const int32_t* order;
  int64_t pitch;
  int32_t* entries;

  SPCONV_HD void operator()(int64_t quad, int tap) const {
    const int4 four = reinterpret_cast<const int4*>(sorted + tap * pitch)[quad];
    const int sources[] = {four.x, four.y, four.z, four.w};
    for (int i = 0; i < 4; ++i) {
      if (sources[i] >= 0) entries[tap * pitch + order[4 * quad + i]] = sources[i];
    }
  }
};
}  // namespace

Buffer<int32_t> restore_entries(const Context& context, const Table& table, const Table::Sorted& sorted, int taps) {
  Buffer<int32_t> entries(context, taps * table.pitch());
  fill_bytes(context, entries.on(context), 0xff, taps * table.pitch() * sizeof(int32_t));
  for_each_layer(
      context, table.pitch() / 4, taps,
      RestoreEntry{sorted.entries.on(context), sorted.order.on(context), table.pitch(), entries.on(context)});
  return entries;
}

int sort_passes(const Table& table) { return ceil_div(table.mask_bits(), kDigitBits); }

Table::Sorted make_sorted(const Context& context, const Table& table) {
  const int64_t pitch = table.pitch();
  const int64_t groups = pitch / kGroup;
  const int64_t blocks = std::min<int64_t>(ceil_div(table.rows(), 2 * kThreads), device_of(context).multiprocessors);
  Table::Sorted sorted{
      {context, table.taps() * pitch}, {context, pitch}, {context, pitch / Table::kMaskRows}, {context, 3 * groups}};
  const Buffer<Item> items(context, 2 * pitch);
  const Buffer<uint32_t> row_masks(context, pitch);
  const Buffer<int32_t> counts(context, blocks * (kThreads + 2) + 2 * groups);

  const Buffer<int32_t> entries = table.entries_for_now(context);
  Sorting s{};
  s.entries = entries.on(context);
  s.rows = {table.rows(), table.count().on(context)};
  s.pitch = pitch;
  s.taps = table.taps();
  s.taps_per_bit = table.taps_per_bit();
  s.bits = table.mask_bits();
  s.passes = sort_passes(table);
  s.row_masks = row_masks.on(context);
  s.items = items.on(context);
  s.block_counts = counts.on(context);
  s.reaches = reinterpret_cast<Reach*>(s.block_counts + blocks * kThreads);
  s.costs = reinterpret_cast<Costs*>(s.block_counts + blocks * (kThreads + 2));
  launch(context, sort_rows_kernel, {blocks, kThreads, 0, true}, s);
  launch(context, copy_groups_kernel, {groups, kGroup}, s, sorted.entries.on(context), sorted.order.on(context),
         sorted.masks.on(context), sorted.tiles.on(context));
  return sorted;
}

}  // namespace spconv::cuda
