// What the two depthwise kernels share: the portable one, and the GPU's own in cuda/conv/depthwise.cu.
#pragma once

#include "portable/affine.h"

namespace spconv::detail {

// y[row] = epilogue(sum over taps of weight[tap] x[entries[tap, row]]), within each group.
struct Depthwise {
  DType dtype;
  const void* x;
  const void* weight;    // [taps, group_in, out_channels], in dtype
  const void* affines;   // [out_channels] of Affine<Wide<dtype>>, or null
  const void* residual;  // or null
  bool relu;
  void* y;
  const int32_t* entries;
  const int32_t* order;   // as in Table::Sorted; null for natural order
  const uint32_t* masks;  // likewise
  Rows rows;
  int64_t source_rows, pitch;
  int taps;
  int in_channels, out_channels;
  int group_in, group_out;  // the channels of one group

  SPCONV_HD int64_t row_at(int64_t position) const { return order != nullptr ? order[position] : position; }
};

// The channels that move in one instruction.
template <class T>
constexpr int kPackWidth = 16 / sizeof(T);

// If 16-byte packs of x and of y hold the same whole groups, calls body(constant) with a group's width.
template <class T, int kGroup = 1, class Body>
bool with_packed_groups(const Depthwise& problem, const Body& body) {
  if (problem.group_in == kGroup && problem.group_out == kGroup && problem.out_channels % kPackWidth<T> == 0) {
    body(std::integral_constant<int, kGroup>{});
    return true;
  }
  if constexpr (kGroup < kPackWidth<T>) {
    return with_packed_groups<T, 2 * kGroup>(problem, body);
  } else {
    return false;
  }
}

// Adds one tap's share to a pack of sums. Its weights are [kGroup, N / M] pieces of M, `pitch` apart.
template <int kGroup, class T, int N, class Stored, int M>
SPCONV_HD void add_tap(Wide<T> (&sums)[N], const Pack<T, N>& x, const Pack<Stored, M>* weights, int64_t pitch) {
  SPCONV_UNROLL
  for (int piece = 0; piece < kGroup * N / M; ++piece) {
    const Pack<Stored, M> weight = weights[piece * pitch];
    SPCONV_UNROLL
    for (int i = 0; i < M; ++i) {
      const int out = piece * M % N + i;
      sums[out] += widen(weight.values[i]) * widen(x.values[out / kGroup * kGroup + piece * M / N]);
    }
  }
}

// The pack of y at `index`, after the epilogue. `affines` are the pack's own.
template <class T, int N>
SPCONV_HD Pack<T, N> finish_pack(const Depthwise& problem, Wide<T> (&sums)[N], const Affine<Wide<T>>* affines,
                                 int64_t index) {
  if (problem.affines != nullptr) {
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = sums[i] * affines[i].scale + affines[i].shift;
  }
  if (problem.residual != nullptr) {
    const Pack<T, N> residual = static_cast<const Pack<T, N>*>(problem.residual)[index];
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) sums[i] += widen(residual.values[i]);
  }
  if (problem.relu) {
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = sums[i] < 0 ? 0 : sums[i];
  }
  Pack<T, N> pack;
  SPCONV_UNROLL
  for (int i = 0; i < N; ++i) pack.values[i] = T(sums[i]);
  return pack;
}

}  // namespace spconv::detail

namespace spconv::cuda {
// False, with nothing done, for a problem that the kernel does not take.
bool run_depthwise(const Context& context, const detail::Depthwise& problem);
}  // namespace spconv::cuda
