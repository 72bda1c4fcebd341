// The Hopper kernel for 16-bit layers of few channels and many taps, whose weights are too large for narrow.cu.
//
// Even sorted, two thirds of such a tile are holes, and wgmma.cu spends its time writing their zeros to shared memory
// and reading them back. Here each lane loads its 16 bytes of x from global memory straight into wgmma's register
// operand, and a hole costs no load. Four warpgroups take 64 rows each. One thread brings them stages of several taps'
// entries and weights, by TMA.
#include "conv/dispatch.cuh"
#include "conv/persistent.cuh"
#include "conv/weights.h"
#include "runtime/launch.h"

namespace spconv::cuda {

namespace {
constexpr int kWarpgroups = 4;
constexpr int kRows = kWarpgroups * kWgmmaRows;
constexpr int kThreads = (kWarpgroups + 1) * kWarpgroup;
constexpr int kLoadChannels = 2 * kBlockChannels;  // those that the four lanes of a quad load at once
constexpr int kStageLoads = 4;                     // of each row: as many as the registers hold twice

// A block starts with an even share of the registers, in multiples of 8, and the roles trade within that.
constexpr int kConsumerRegisters = 112;
constexpr int kFeederRegisters = 32;
static_assert((kWarpgroups * kConsumerRegisters + kFeederRegisters) * kWarpgroup <=
              kRegisterFile / kThreads / 8 * 8 * kThreads);

// A stage is the weight's blocks [tap, step], then the entries [tap, row].
template <int kTapLoads, int kColumns>
struct Layout {
  static_assert(kStageLoads % kTapLoads == 0);
  static constexpr int kTaps = kStageLoads / kTapLoads;
  static constexpr int kWeightBytes = 2 * kTapLoads * block_bytes(kColumns);  // of one tap
  static constexpr int kEntryBytes = kRows * sizeof(int32_t);                 // likewise
  static constexpr int kStageBytes = kTaps * (kWeightBytes + kEntryBytes);
  static constexpr int kAlignment = 128;
  using Stages = Ring<5, kStageBytes, Readers::kThreads>;  // few, which leaves the gathers a large L1 cache
  static constexpr int kSharedBytes = kAlignment + Stages::kBytes;
};

// Makes the compiler keep a value in a register, where it would read the slow threadIdx again in every turn of a loop.
[[maybe_unused]] __device__ __forceinline__ int kept(int value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

// Receives a stage, and reads the sources of the lane's two rows. Taps from `taps_left` on are padding.
template <class L>
__device__ __forceinline__ uint32_t receive_sources(int (&sources)[L::kTaps][2], const typename L::Stages& stages,
                                                    int own_entries, int taps_left) {
  const uint32_t stage = stages.receive();
#pragma unroll
  for (int tap = 0; tap < L::kTaps; ++tap) {
    sources[tap][0] = sources[tap][1] = -1;
    if (tap == 0 || tap < taps_left) load_shared_pair(sources[tap], stage + own_entries + tap * L::kEntryBytes);
  }
  return stage;
}

template <int kTaps>
__device__ __forceinline__ void begin_loads(uint32_t (&loaded)[kStageLoads][2][4], const GatherGemm& problem,
                                            const int (&sources)[kTaps][2], int own_channel) {
  constexpr int kTapLoads = kStageLoads / kTaps;
  const void* x = row_address(problem.x, own_channel, 2);
#pragma unroll
  for (int i = 0; i < 2 * kStageLoads; ++i) {
    const int source = sources[i / 2 / kTapLoads][i % 2];
    const int load = i / 2 % kTapLoads;
    const bool inside = load < kTapLoads - 1 || own_channel + load * kLoadChannels < problem.in_channels;
    const auto* row = static_cast<const uint16_t*>(row_address(x, source, 2 * problem.in_channels));
    load_or_zeros(loaded[i / 2][i % 2], row + load * kLoadChannels, source, inside ? 0 : INT_MAX);
  }
}

template <class T, int kTapLoads, int kColumns>
__global__ void __launch_bounds__(kThreads, 1) many_taps_kernel(const __grid_constant__ GatherGemm problem) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using L = Layout<kTapLoads, kColumns>;
  extern __shared__ uint4 shared[];
  __shared__ Affines<kColumns> affines;
  typename L::Stages stages(detail::round_up(shared_address(shared), L::kAlignment));
  if (threadIdx.x == 0) stages.initialize(1, kWarpgroups * kWarpgroup);
  const Schedule<kRows, kColumns> schedule(problem);
  affines.load(problem, schedule.first_column(), kThreads);
  __syncthreads();

  if (uniform(threadIdx.x / kWarpgroup) == kWarpgroups) {
    // One thread: bring the entries and the weights. The last stage of a tile is filled up with the tap of zeros.
    give_registers<kFeederRegisters>();
    if (threadIdx.x % kWarpgroup != 0) return;
    const char* weight = static_cast<const char*>(problem.weight) +
                         int64_t{schedule.column_tile()} * (problem.taps + 1) * L::kWeightBytes;
    schedule.for_each_tile(problem, [&](const RowTile& tile) {
      TapWalk taps(tile.mask());
      for (int left = count_taps(problem, tile.mask()); left > 0; left -= L::kTaps) {
        const uint32_t stage = stages.acquire();
        stages.publish_tma(L::kTaps * L::kWeightBytes + min(left, L::kTaps) * L::kEntryBytes, [&](uint32_t barrier) {
#pragma unroll 1
          for (int i = 0; i < L::kTaps; ++i) {
            const int tap = taps.next(problem) ? taps.tap() : problem.taps;
            tma_copy(stage + i * L::kWeightBytes, weight + tap * L::kWeightBytes, L::kWeightBytes, barrier);
            if (tap == problem.taps) continue;
            tma_copy(stage + L::kTaps * L::kWeightBytes + i * L::kEntryBytes,
                     problem.entries + tap * problem.pitch + tile.first_position, L::kEntryBytes, barrier);
          }
        });
      }
    });
  } else {
    // Four warpgroups. A lane's two rows are adjacent positions, so that their entries load together.
    take_registers<kConsumerRegisters>();
    const int own_position = 2 * (threadIdx.x / 4);
    const int own_entries = kept(L::kTaps * L::kWeightBytes + own_position * sizeof(int32_t));
    const int own_channel = kept(8 * (threadIdx.x % 4));
    schedule.for_each_tile(problem, [&](const RowTile& tile) {
      float sums[1][kColumns / 8][4] = {};
      uint32_t loaded[kStageLoads][2][4];
      int sources[L::kTaps][2];
      uint32_t stage = 0;
      int left = uniform(count_taps(problem, tile.mask()));
      if (left > 0) {
        stage = receive_sources<L>(sources, stages, own_entries, left);
        begin_loads(loaded, problem, sources, own_channel);
        stages.hold();
      }
#pragma unroll 1
      while (left > 0) {
        // Once this stage's rows are here, move them into the operands and begin the next stage's loads.
        const uint64_t weight = describe_block(stage);
        left -= L::kTaps;
        if (left > 0) stage = receive_sources<L>(sources, stages, own_entries, left);
        uint32_t x[2 * kStageLoads][4];
#pragma unroll
        for (int i = 0; i < 8 * kStageLoads; ++i) x[i / 4][i % 4] = loaded[i / 8][i % 2][i % 8 / 2];
        pin(x);
        if (left > 0) begin_loads(loaded, problem, sources, own_channel);

        // Multiply while they are under way.
        pin(sums[0]);
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < 2 * kStageLoads; ++step) {
          wgmma<T, false>(sums[0], x[step], advanced(weight, step * block_bytes(kColumns)), true);
        }
        commit_wgmmas();
        wait_for_wgmmas<0>();
        pin(sums[0]);
        left > 0 ? stages.hold() : stages.release();
      }
      const int position = tile.first_position + own_position;
      const int rows[1][2] = {{row_at(problem, position), row_at(problem, position + 1)}};
      finish<T>(problem, sums, rows, schedule.first_column(), affines.of);
    });
  }
#else
  __trap();
#endif
}
}  // namespace

void run_many_taps(const Context& context, const GatherGemm& problem, Math math, Tile tile, int multiprocessors) {
  static_assert(kManyTapsChannels == 2 * kLoadChannels);
  with_tile<kManyTapsTiles>(tile, [&](auto rows, auto columns) {
    static_assert(decltype(rows)::value == kRows);
    with_constant<1, 2>(detail::ceil_div(problem.in_channels, kLoadChannels), [&](auto loads) {
      with_16_bit_math(math, [&](auto kMath) {
        constexpr int kColumns = decltype(columns)::value;
        constexpr int kTapLoads = decltype(loads)::value;
        const int blocks = Schedule<kRows, kColumns>::blocks(problem, multiprocessors);
        launch(context, many_taps_kernel<Element<decltype(kMath)::value>, kTapLoads, kColumns>,
               {blocks, kThreads, Layout<kTapLoads, kColumns>::kSharedBytes}, problem);
      });
    });
  });
}

}  // namespace spconv::cuda
