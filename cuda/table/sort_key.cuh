// The key by which a table's rows are sorted: the Gray-code rank of a row's mask, with its rarest taps as the top bits.
//
// Which taps are rare depends on those that a row has: next to a wall they are others than on the ground. So a small
// decision tree picks the top bits, and each of its leaves has its own order for the rest. A tile then uses about 5%
// fewer taps than under one order for all rows. Every block learns the same tree from the same sample of rows.
#pragma once

#include "ptx/warp.cuh"

namespace spconv::cuda {

// Lives in shared memory. In all its work, a lane stands for a bit of the mask, or for a word of the sample.
template <int kWarps>
class SortKey {
 public:
  // The whole block calls this.
  __device__ void learn(const uint32_t* row_masks, int64_t rows, int bits) {
    const int warp = threadIdx.x / 32;
    take_sample(row_masks, rows);
    __syncthreads();
    if (warp == 0) {
      members_[0][lane()] = ~0U;
      counts_[0][lane()] = count_bits(~0U);
    }
    for (int level = 0; level < kLevels; ++level) {
      if (warp < 1 << level) split(warp, level);
      __syncthreads();
    }
    for (int leaf = warp; leaf < kLeaves; leaf += kWarps) {
      const int own = counts_[leaf][lane()];
      int place = 0;
      for (int other = 0; other < bits; ++other) place += counts_[leaf][other] + (other < lane() ? 1 : 0) > own;
      places_[leaf][lane()] = place;
    }
    __syncthreads();
  }

  __device__ uint32_t of(uint32_t mask) const {
    int node = 0;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) node |= ((mask >> questions_[level][node]) & 1) << level;
    uint32_t key = 0;
    for (; mask != 0; mask &= mask - 1) key |= 1U << places_[node][__ffs(mask) - 1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) key ^= key >> distance;
    return key;
  }

 private:
  static constexpr int kLevels = 5;
  static constexpr int kLeaves = 1 << kLevels;
  static constexpr int kSampleRows = 32 * 32;
  static_assert(kLeaves / 2 <= kWarps && 32 % kWarps == 0, "a warp for each node of a level");

  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ void take_sample(const uint32_t* row_masks, int64_t rows) {
    uint32_t masks[32 / kWarps];
#pragma unroll
    for (int i = 0; i < 32 / kWarps; ++i) {
      masks[i] = rows > 0 ? row_masks[(i * kWarps * 32 + threadIdx.x) * rows / kSampleRows] : 0;
    }
#pragma unroll
    for (int i = 0; i < 32 / kWarps; ++i) {
      uint32_t own = 0;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        const uint32_t having = __ballot_sync(kAllLanes, (masks[i] >> bit) & 1);
        if (lane() == bit) own = having;
      }
      sample_[i * kWarps + threadIdx.x / 32][lane()] = own;
    }
  }

  // How many of these rows of the sample have the lane's bit.
  __device__ int count_bits(uint32_t members) const {
    int count = 0;
#pragma unroll
    for (int word = 0; word < 32; ++word)
      count += __popc(__shfl_sync(kAllLanes, members, word) & sample_[word][lane()]);
    return count;
  }

  // Asks for the node's rarest bit. The rows that have it move to a new node, and the others stay.
  __device__ void split(int node, int level) {
    const int count = counts_[node][lane()];
    const int bit = warp_min((count > 0 ? count : kSampleRows + 1) * 32 + lane()) % 32;
    if (lane() == 0) questions_[level][node] = bit;
    const int other = node + (1 << level);
    const uint32_t moving = members_[node][lane()] & sample_[lane()][bit];
    members_[other][lane()] = moving;
    members_[node][lane()] ^= moving;
    const int moved = count_bits(moving);
    const bool is_asked = count < 0 || lane() == bit;
    const int mark = count < 0 ? count : level - kLevels;
    counts_[other][lane()] = is_asked ? mark : moved;
    counts_[node][lane()] = is_asked ? mark : count - moved;
  }

  uint32_t sample_[32][32 + 1];    // [word, bit]: which of 32 rows have the bit; padded, as it is read both ways
  uint32_t members_[kLeaves][32];  // [node, word]
  int counts_[kLeaves][32];        // [node, bit]; negative for a bit that was asked for, the earliest the lowest
  uint8_t questions_[kLevels][kLeaves / 2];
  uint8_t places_[kLeaves][32];
};

}  // namespace spconv::cuda
