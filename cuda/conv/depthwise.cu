// The depthwise kernel. Gathers and instructions bind it about equally, so it spends neither on holes.
//
// A block takes a slab of up to 128 bytes of channels, whose weights sit in shared memory. Its warps work alone, on a
// tile of rows at a time. A warp first closes the holes in the tile's entries, which leaves a list for each row, and
// ranks the rows by their lists' lengths, so that lanes which run together end together. Each lane then sums 16 bytes
// of one row, in tap order. Rows need no sorting, so the gathers keep what locality the caller's order has. Tiles are
// small and dealt in turn, so that the whole device works on one sample, whose features L2 can hold.
#include <algorithm>

#include "portable/depthwise.h"
#include "ptx/copy.cuh"
#include "ptx/warp.cuh"
#include "runtime/launch.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kSlabPacks = 8;

// The lists of a tile must fit shared memory, so with more than kFewTaps it has only kFewRows.
constexpr int kFewTaps = 32;
constexpr int kFewRows = 4;

// An item of a list is a source above the bits of its tap. A list is padded with -1 to a multiple of 4 items.
constexpr int tap_bits(int tile_rows) { return tile_rows == kFewRows ? 9 : 5; }

struct alignas(8) Ranked {
  int32_t row;
  uint16_t list, length;
};

// Lane l scans row l % kRows of the tile. The lanes that share a row take runs of its taps. Returns the list's length.
template <int kRows>
__device__ __forceinline__ int make_list(const Depthwise& problem, int position, int32_t* list) {
  constexpr bool kManyTaps = kRows == kFewRows;
  constexpr int kSharers = 32 / kRows;
  constexpr int kRun = kManyTaps ? 16 : kFewTaps / kSharers;
  const int lane = threadIdx.x % 32;
  const uint32_t mask =
      !kManyTaps && problem.masks != nullptr ? __ldg(problem.masks + position / Table::kMaskRows) : ~0U;

  int length = 0;
#pragma unroll 1
  for (int done = 0; done < (kManyTaps ? problem.taps : 1); done += kRun * kSharers) {
    const int first = done + lane / kRows * kRun;
    const int taps = min(problem.taps - first, kRun);
    const uint32_t wanted = taps > 0 ? (~0U >> (32 - taps)) & (kManyTaps ? mask : mask >> first) : 0;
    const int32_t* entry = problem.entries + first * problem.pitch + position;
    int32_t sources[kRun];
    int found = kRun;
#pragma unroll
    for (int i = 0; i < kRun; ++i, entry += problem.pitch) sources[i] = (wanted >> i & 1) != 0 ? __ldcs(entry) : -1;
#pragma unroll
    for (int i = 0; i < kRun; ++i) found += sources[i] >> 31;  // less the holes

    int end = found;  // of this lane's items, after those of the sharers before it
#pragma unroll
    for (int distance = kRows; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += before;
    }
    int32_t* item = list + length + end - found;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (sources[i] >= 0) *item++ = sources[i] * (1 << tap_bits(kRows)) + first + i;
    }
    length += __shfl_sync(kAllLanes, end, 32 - kRows + lane % kRows);
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (lane < kRows && i < (-length & 3)) list[length + i] = -1;
  }
  return length;
}

// The lane's place when the first kRows are ordered by descending length, up to kFewTaps.
template <int kRows>
__device__ __forceinline__ int rank_of(int length) {
  uint32_t longer = 0;
  uint32_t alike = kAllLanes >> (32 - kRows);
#pragma unroll
  for (int bit = kFewTaps; bit > 0; bit /= 2) {
    const uint32_t set = __ballot_sync(kAllLanes, (length & bit) != 0);
    if ((length & bit) == 0) longer |= alike & set;
    alike &= (length & bit) != 0 ? set : ~set;
  }
  return __popc(longer | (alike & ((1U << threadIdx.x % 32) - 1)));
}

// Shared memory holds the weights as Stored: T, or float to save converting them at each use. A lane has kBatch gathers
// in flight. Each slab has `slab_blocks` blocks.
template <class T, class Stored, int kGroup, int kRows, int kBatch, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    depthwise_kernel(const __grid_constant__ Depthwise problem, int slab_blocks) {
  wait_for_earlier_kernels();
  constexpr int N = kPackWidth<T>;
  constexpr int kPieces = N / kPackWidth<Stored>;  // of one pack's weights
  constexpr int kTapPieces = kGroup * kPieces * kSlabPacks;
  using Values = Pack<T, N>;
  using Piece = Pack<Stored, kPackWidth<Stored>>;
  extern __shared__ uint4 shared[];
  __shared__ __align__(16) Affine<float> affines[kSlabPacks][N + 2];  // padded against bank conflicts
  __shared__ Ranked ranking[kWarps][kRows];

  const int warp = uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const int row_packs = problem.out_channels / N;
  const int first_pack = blockIdx.x / slab_blocks * kSlabPacks;
  const int packs = min(row_packs - first_pack, kSlabPacks);
  const unsigned reciprocal = ceil_div(1U << 16, packs);  // exact for a tile's few cells
  const int list_pitch = round_up(problem.taps, 4);
  auto* weights = reinterpret_cast<Piece*>(shared);  // [tap, kGroup, kPieces, kSlabPacks]
  int32_t* lists = reinterpret_cast<int32_t*>(shared + problem.taps * kTapPieces) + warp * kRows * list_pitch;

  if (const int pack = threadIdx.x % kSlabPacks; pack < packs) {
#pragma unroll 2
    for (int line = threadIdx.x / kSlabPacks; line < problem.taps * kGroup; line += kThreads / kSlabPacks) {
      const Values values = static_cast<const Values*>(problem.weight)[line * row_packs + first_pack + pack];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        Piece stored;
#pragma unroll
        for (int i = 0; i < N / kPieces; ++i) stored.values[i] = Stored(values.values[piece * (N / kPieces) + i]);
        weights[(line * kPieces + piece) * kSlabPacks + pack] = stored;
      }
    }
  }
  if (problem.affines != nullptr && threadIdx.x < packs * N) {
    affines[threadIdx.x / N][threadIdx.x % N] =
        static_cast<const Affine<float>*>(problem.affines)[first_pack * N + threadIdx.x];
  }
  __syncthreads();

  const int rows = uniform(static_cast<int>(problem.rows.in_use()));
  const int tiles = round_up(rows, Table::kRowAlignment) / kRows;
#pragma unroll 1
  for (int tile = blockIdx.x % slab_blocks * kWarps + warp; tile < tiles; tile += slab_blocks * kWarps) {
    const int position = tile * kRows + lane % kRows;
    const auto row = static_cast<int32_t>(problem.row_at(position));
    const int list = lane % kRows * list_pitch;
    const int length = make_list<kRows>(problem, position, lists + list);
    const int rank = kRows == kFewRows ? lane : rank_of<kRows>(length);
    if (lane < kRows) ranking[warp][rank] = {row, static_cast<uint16_t>(list), static_cast<uint16_t>(length)};
    __syncwarp();

#pragma unroll 1
    for (int cell = lane; cell < kRows * packs; cell += 32) {
      const int place = static_cast<int>(cell * reciprocal >> 16);
      const int pack = cell - place * packs;
      const Ranked& ranked = ranking[warp][place];
      const void* x = row_address(problem.x, first_pack + pack, 16);
      const auto* quads = reinterpret_cast<const Pack<int32_t, 4>*>(lists + ranked.list);
      const auto* own_weights = reinterpret_cast<const char*>(weights + pack);
      float sums[N] = {};
#pragma unroll 1
      for (int left = ranked.length; left > 0; left -= kBatch, quads += kBatch / 4) {
        Pack<int32_t, 4> items[kBatch / 4];
        uint32_t words[kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i % 4 == 0) items[i / 4] = i < left ? quads[i / 4] : Pack<int32_t, 4>{-1, -1, -1, -1};
          gather(words[i], x, items[i / 4].values[i % 4] >> tap_bits(kRows), 16 * row_packs);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i > 0 && i % 4 == 0) {  // read again, for want of registers
            if (i >= left) break;
            load_shared(items[i / 4].values, shared_address(quads + i / 4));
          }
          // Were the first item known to be there, its arithmetic would move up, and stall the gathers after it.
          const int item = items[i / 4].values[i % 4];
          if (item < 0) break;
          const int tap = item & ((1 << tap_bits(kRows)) - 1);
          const auto values = bit_cast<Values>(uint4{words[i][0], words[i][1], words[i][2], words[i][3]});
          add_tap<kGroup>(sums, values, reinterpret_cast<const Piece*>(own_weights + tap * (16 * kTapPieces)),
                          kSlabPacks);
        }
      }
      if (ranked.row < rows) {
        const int64_t index = int64_t{ranked.row} * row_packs + (first_pack + pack);
        const auto result = bit_cast<uint4>(finish_pack<T>(problem, sums, affines[pack], index));
        __stcs(static_cast<uint4*>(problem.y) + index, result);  // the first to leave L2, which x needs
      }
    }
    __syncwarp();
  }
}

struct Variant {
  void (*kernel)(Depthwise, int) = nullptr;
  int tile_rows = 0;
  int tap_bytes = 0;  // of a slab's weights
};

template <class T, class Stored, int kGroup, int kRows, int kBatch, int kBlocks>
Variant variant() {
  return {depthwise_kernel<T, Stored, kGroup, kRows, kBatch, kBlocks>, kRows,
          kGroup * kSlabPacks * kPackWidth<T> * static_cast<int>(sizeof(Stored))};
}

template <class T, int kGroup>
Variant variant_for(bool few_taps) {
  if constexpr (kGroup == 1) {
    if (!few_taps) return variant<T, T, 1, kFewRows, 8, 3>();
    if constexpr (std::is_same_v<T, Half>) {
      return variant<T, float, 1, 32, 8, 4>();
    } else {
      return variant<T, T, 1, 16, 8, 4>();
    }
  } else {
    return few_taps ? variant<T, T, kGroup, 16, 4, 3>() : Variant{};
  }
}
}  // namespace

bool run_depthwise(const Context& context, const Depthwise& problem) {
  Variant chosen;
  with_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) <= 4) {
      with_packed_groups<T>(
          problem, [&](auto group) { chosen = variant_for<T, decltype(group)::value>(problem.taps <= kFewTaps); });
    }
  });
  const int bits = tap_bits(chosen.tile_rows);
  if (chosen.kernel == nullptr || problem.taps > 1 << bits) return false;
  if (problem.source_rows > 1 << (31 - bits) || problem.pitch > 1 << 30) return false;

  constexpr int kStaticBytes = 3072;
  const int block_rows = kWarps * chosen.tile_rows;
  const int shared_bytes = problem.taps * chosen.tap_bytes + block_rows * round_up(problem.taps, 4) * 4;
  if (shared_bytes > device_of(context).shared_bytes - kStaticBytes) return false;
  const int resident = resident_blocks(context, reinterpret_cast<const void*>(chosen.kernel), kThreads, shared_bytes);
  const auto slab_blocks = static_cast<int>(std::min<int64_t>(problem.pitch / block_rows, resident));
  const int slabs = ceil_div(problem.out_channels * size_of(problem.dtype), 16 * kSlabPacks);
  launch(context, chosen.kernel, {int64_t{slabs} * slab_blocks, kThreads, shared_bytes}, problem, slab_blocks);
  return true;
}

}  // namespace spconv::cuda
