#include "conv/dispatch.cuh"
#include "conv/weights.h"
#include "ptx/parts.cuh"
#include "runtime/launch.h"
#include "tuning.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kThreads = 256;

// A thread writes one row of a core matrix: eight input channels of one output channel. T = float writes three parts.
template <class T>
__global__ void __launch_bounds__(kThreads)
    blocks_kernel(const Weight weight, int columns, int taps, int steps, int64_t threads, uint4* blocks) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kInParts = std::is_same_v<T, float>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= threads) return;

  // The place: [column tile, tap, step] of blocks, each [columns / 8, half of the step, column % 8].
  const int block_size = 2 * columns;
  const auto block = static_cast<unsigned>(thread / block_size);
  const auto within = static_cast<int>(thread - int64_t{block} * block_size);
  const int step = block % steps;
  const int tap = block / steps % taps;
  const int out = block / steps / taps * columns + within / 16 * 8 + within % 8;
  const int half = within / 8 % 2;

  // Values 2t and 2t + 1 meet what lane t of each quad has loaded.
  const int source_tap = weight.mirrored ? weight.taps - 1 - tap : tap;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int in = kInParts ? 16 * step + 4 * (2 * half + i % 2) + i / 2
                            : 32 * (step / 2) + 8 * (i / 2) + 4 * (step % 2) + 2 * half + i % 2;
    const int64_t source = weight.transposed ? (int64_t{in} * weight.taps + source_tap) * weight.out_channels + out
                                             : (int64_t{out} * weight.taps + source_tap) * weight.in_channels + in;
    const bool inside = in < weight.in_channels && out < weight.out_channels && tap < weight.taps;
    values[i] = inside ? load_as<float>(weight.data, kInParts ? DType::kFloat32 : weight.dtype, source) : 0;
  }

  uint32_t words[kInParts ? kParts : 1][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kInParts) {
      split_pair(values[2 * i], values[2 * i + 1], words[kHigh][i], words[kMiddle][i], words[kLow][i]);
    } else {
      words[0][i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  constexpr int kWritten = kInParts ? kParts : 1;
#pragma unroll
  for (int part = 0; part < kWritten; ++part) {
    blocks[(int64_t{block} * kWritten + part) * block_size + within] = {words[part][0], words[part][1], words[part][2],
                                                                        words[part][3]};
  }
#else
  __trap();
#endif
}

template <class T>
Bytes in_blocks(const Context& context, const Weight& weight, int columns, int taps, int steps, int parts) {
  const int64_t blocks = int64_t{ceil_div(weight.out_channels, columns)} * taps * steps;
  const int64_t threads = blocks * block_bytes(columns) / sizeof(uint4);
  Bytes arranged(context, blocks * parts * block_bytes(columns));
  launch(context, blocks_kernel<T>, {ceil_div(threads, kThreads), kThreads}, weight, columns, taps, steps, threads,
         reinterpret_cast<uint4*>(arranged.on(context)));
  return arranged;
}

constexpr int kSide = 64;

// A block turns kSide by kSide channels of one tap, reading and writing 16 bytes at a time.
template <class Source, class T>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const Weight weight, T* packed) {
  wait_for_earlier_kernels();
  constexpr int kRead = 16 / sizeof(Source);
  constexpr int kWritten = 16 / sizeof(T);
  __shared__ T square[kSide][kSide + 2];  // [in, out]; an odd number of words to a row spreads a column over the banks
  const int out_tiles = ceil_div(weight.out_channels, kSide);
  const int first_out = blockIdx.x % out_tiles * kSide;
  const int tap = blockIdx.x / out_tiles % weight.taps;
  const int first_in = blockIdx.x / out_tiles / weight.taps * kSide;
  const int source_tap = weight.mirrored ? weight.taps - 1 - tap : tap;

#pragma unroll
  for (int first = 0; first < kSide * kSide; first += kThreads * kRead) {
    const int in = (first + threadIdx.x * kRead) / kSide;
    const int out = threadIdx.x * kRead % kSide;
    if (first_in + in >= weight.in_channels || first_out + out >= weight.out_channels) continue;
    const auto run = *reinterpret_cast<const Pack<Source, kRead>*>(
        static_cast<const Source*>(weight.data) +
        (int64_t{first_in + in} * weight.taps + source_tap) * weight.out_channels + first_out + out);
#pragma unroll
    for (int i = 0; i < kRead; ++i) square[in][out + i] = T(run.values[i]);
  }
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kSide * kSide; first += kThreads * kWritten) {
    const int out = (first + threadIdx.x * kWritten) / kSide;
    const int in = threadIdx.x * kWritten % kSide;
    if (first_in + in >= weight.in_channels || first_out + out >= weight.out_channels) continue;
    Pack<T, kWritten> run;
#pragma unroll
    for (int i = 0; i < kWritten; ++i) run.values[i] = square[in + i][out];
    *reinterpret_cast<decltype(run)*>(packed + (int64_t{first_out + out} * weight.taps + tap) * weight.in_channels +
                                      first_in + in) = run;
  }
}
}  // namespace

Bytes plain_weight(const Context& context, const Weight& weight, DType dtype, int pitch) {
  const int64_t size = int64_t{weight.out_channels} * weight.taps * pitch;
  if (!weight.transposed || size_of(dtype) != 2 || size < tuning::kLeastTiledWeight || pitch != weight.in_channels ||
      (weight.in_channels | weight.out_channels) % 8 != 0) {
    return pack_weight(context, weight, dtype, pitch);
  }
  Bytes packed(context, size * size_of(dtype));
  const int64_t blocks = int64_t{ceil_div(weight.out_channels, kSide)} * weight.taps * ceil_div(pitch, kSide);
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      launch(context, weight.dtype == dtype ? transpose_kernel<T, T> : transpose_kernel<float, T>, {blocks, kThreads},
             weight, reinterpret_cast<T*>(packed.on(context)));
    }
  });
  return packed;
}

Bytes weight_in_parts(const Context& context, const Weight& weight, int columns) {
  return in_blocks<float>(context, weight, columns, weight.taps, ceil_div(weight.in_channels, kBlockChannels), kParts);
}

Bytes weight_in_blocks(const Context& context, const Weight& weight, Math math, int columns) {
  const int steps = round_up(ceil_div(weight.in_channels, kBlockChannels), 2);
  Bytes arranged;
  with_16_bit_math(math, [&](auto kMath) {
    arranged = in_blocks<Element<decltype(kMath)::value>>(context, weight, columns, weight.taps + 1, steps, 1);
  });
  return arranged;
}

}  // namespace spconv::cuda
