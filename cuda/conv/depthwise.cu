// The depthwise kernel. Gathers and instructions bind it about equally, so it spends neither on holes.
//
// A block takes a slab of up to 128 bytes of channels, whose weights sit in shared memory. Its warps work alone, on a
// tile of rows at a time. A warp first closes the holes in the tile's entries, which leaves a list for each row, and
// ranks the rows by their lists' lengths, so that lanes which run together end together. Each lane then sums 16 bytes
// of one row, in tap order. Rows need no sorting, so the gathers keep what locality the caller's order has.
#include <algorithm>

#include "portable/depthwise.h"
#include "ptx/copy.cuh"
#include "ptx/warp.cuh"
#include "runtime/launch.h"
#include "trial.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kSlabPacks = 8;

// The lists of a tile must fit shared memory, so with many taps it has few rows.
constexpr int kFewTaps = 32;
constexpr int tile_rows(bool few_taps) { return few_taps ? 32 : 4; }

// An item of a list is a source above the bits of its tap. A list is padded with -1 to a multiple of 4 items.
constexpr int tap_bits(bool few_taps) { return few_taps ? 5 : 9; }

struct alignas(8) Ranked {
  int32_t row;
  uint16_t list, length;
};

// Lane l scans row l % kRows of the tile, and shares its taps with the other lanes that do. Returns the list's length.
template <bool kFew>
__device__ __forceinline__ int make_list(const Depthwise& problem, int position, int32_t* list) {
  constexpr int kRows = tile_rows(kFew);
  constexpr int kSharers = 32 / kRows;
  constexpr int kScan = kFew ? kFewTaps : 16;  // entries that a lane has in flight
  const int lane = threadIdx.x % 32;
  const uint32_t sharers = (kFew ? 1U : 0x11111111U) << lane % kRows;
  uint32_t mask = 0;
  if constexpr (kFew) {
    mask = ~0U >> (32 - problem.taps);
    if (problem.masks != nullptr) mask &= __ldg(problem.masks + position / Table::kMaskRows);
  }

  int length = 0;
#pragma unroll 1
  for (int first = 0; first < (kFew ? 1 : problem.taps); first += kScan * kSharers) {
    const int own_first = first + lane / kRows;
    int32_t sources[kScan];
#pragma unroll
    for (int i = 0; i < kScan; ++i) {
      const int tap = kFew ? i : own_first + i * kSharers;
      const void* entry = row_address(problem.entries + position, 4 * tap, static_cast<int>(problem.pitch));
      sources[i] = (kFew ? (mask >> i & 1) != 0 : tap < problem.taps) ? __ldcs(static_cast<const int32_t*>(entry)) : -1;
    }
#pragma unroll
    for (int i = 0; i < kScan; ++i) {
      const int item = sources[i] * (1 << tap_bits(kFew)) + (kFew ? i : own_first + i * kSharers);
      if constexpr (kFew) {
        if (sources[i] >= 0) list[length++] = item;
      } else {
        const uint32_t present = __ballot_sync(kAllLanes, sources[i] >= 0) & sharers;
        if (sources[i] >= 0) list[length + __popc(present & ((1U << lane) - 1))] = item;
        length += __popc(present);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (lane < kRows && i < (-length & 3)) list[length + i] = -1;
  }
  return length;
}

// The lane's place when the warp is ordered by descending length, up to kFewTaps.
__device__ __forceinline__ int rank_of(int length) {
  uint32_t longer = 0;
  uint32_t alike = kAllLanes;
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
template <class T, class Stored, int kGroup, bool kFew, int kBatch, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    depthwise_kernel(const __grid_constant__ Depthwise problem, int slab_blocks) {
  constexpr int N = kPackWidth<T>;
  constexpr int kRows = tile_rows(kFew);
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
    const int length = make_list<kFew>(problem, position, lists + list);
    const int rank = kFew ? rank_of(length) : lane;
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
          gather(words[i], x, items[i / 4].values[i % 4] >> tap_bits(kFew), 16 * row_packs);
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
          const int tap = item & ((1 << tap_bits(kFew)) - 1);
          const auto values = bit_cast<Values>(uint4{words[i][0], words[i][1], words[i][2], words[i][3]});
          add_tap<kGroup>(sums, values, reinterpret_cast<const Piece*>(own_weights + tap * (16 * kTapPieces)),
                          kSlabPacks);
        }
      }
      if (ranked.row < rows) {
        finish_pack<T>(problem, sums, affines[pack], int64_t{ranked.row} * row_packs + (first_pack + pack));
      }
    }
    __syncwarp();
  }
}

struct Variant {
  void (*kernel)(Depthwise, int) = nullptr;
  int tap_bytes = 0;  // of a slab's weights
};

template <class T, class Stored, int kGroup, bool kFew, int kBatch, int kBlocks>
Variant variant() {
  return {depthwise_kernel<T, Stored, kGroup, kFew, kBatch, kBlocks>,
          kGroup * kSlabPacks * kPackWidth<T> * static_cast<int>(sizeof(Stored))};
}

template <class T, int kGroup>
Variant variant_for(bool few_taps) {
  if constexpr (kGroup == 1) {
    if constexpr (std::is_same_v<T, Half>) {
      const int tried = few_taps ? trial("SPCONV_DW_KERNEL", 0) : 0;
      if (tried == 1) return variant<T, T, 1, true, 8, 4>();
      if (tried == 2) return variant<T, float, 1, true, 4, 4>();
      if (tried == 3) return variant<T, float, 1, true, 8, 3>();
    }
    return few_taps ? variant<T, float, 1, true, 8, 4>() : variant<T, T, 1, false, 8, 3>();
  } else {
    return few_taps ? variant<T, T, kGroup, true, 4, 3>() : Variant{};
  }
}
}  // namespace

bool run_depthwise(const Context& context, const Depthwise& problem) {
  const bool few_taps = problem.taps <= kFewTaps;
  const int64_t most_rows = int64_t{1} << (31 - tap_bits(few_taps));
  if (problem.taps > 1 << tap_bits(few_taps) || std::max(problem.source_rows, problem.pitch) > most_rows) return false;
  Variant chosen;
  with_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) <= 4) {
      with_packed_groups<T>(problem, [&](auto group) { chosen = variant_for<T, decltype(group)::value>(few_taps); });
    }
  });

  constexpr int kStaticBytes = 3072;
  const int block_rows = kWarps * tile_rows(few_taps);
  const int shared_bytes = problem.taps * chosen.tap_bytes + block_rows * round_up(problem.taps, 4) * 4;
  if (chosen.kernel == nullptr || shared_bytes > device_of(context).shared_bytes - kStaticBytes) return false;
  const int resident = resident_blocks(context, reinterpret_cast<const void*>(chosen.kernel), kThreads, shared_bytes);
  const auto slab_blocks =
      static_cast<int>(std::min<int64_t>(problem.pitch / block_rows, resident * trial("SPCONV_DW_WAVES", 1)));
  const int slabs = ceil_div(problem.out_channels * size_of(problem.dtype), 16 * kSlabPacks);
  launch(context, chosen.kernel, {int64_t{slabs} * slab_blocks, kThreads, shared_bytes}, problem, slab_blocks);
  return true;
}

}  // namespace spconv::cuda
