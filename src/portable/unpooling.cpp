#include "portable/unpooling.h"

#include "portable/matrix.h"
#include "portable/windows.h"

namespace spconv::detail {

namespace {
template <class T, int N>
struct FindWinners {
  Windows windows;
  int width;
  const Pack<T, N>* pooled;
  int32_t* winners;

  SPCONV_HD void operator()(int64_t window, int column) const {
    Wide<T> best[N] = {};
    int32_t rows[N];
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = -1;
    windows.visit(window, [&](int64_t row) {
      const Pack<T, N> pack = pooled[row * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        const Wide<T> value = widen(pack.values[i]);
        if (rows[i] < 0 || value > best[i] || (std::isnan(value) && !std::isnan(best[i]))) {
          best[i] = value;
          rows[i] = static_cast<int32_t>(row);
        }
      }
    });
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) winners[(window * width + column) * N + i] = rows[i];
  }
};

template <class T, int N>
struct MeanOfWins {
  Windows windows;  // of the reverse table
  int width;
  const int32_t* winners;
  const Pack<T, N>* x;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t row, int column) const {
    Wide<T> sums[N] = {};
    int counts[N] = {};
    windows.visit(row, [&](int64_t window) {
      const Pack<T, N> pack = x[window * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        if (winners[(window * width + column) * N + i] == row) {
          sums[i] += widen(pack.values[i]);
          ++counts[i];
        }
      }
    });
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) sums[i] /= static_cast<Wide<T>>(counts[i] == 0 ? 1 : counts[i]);
    y[row * width + column] = narrowed<T>(sums);
  }
};

template <class T>
struct ShareOfWinner {
  Windows reverse;
  int channels;
  const int32_t* winners;
  const T* y_grad;
  T* x_grad;

  SPCONV_HD void operator()(int64_t window, int channel) const {
    const int64_t row = winners[window * channels + channel];
    if (row >= 0 && !reverse.holds(row)) return;
    int wins = 0;
    if (row >= 0)
      reverse.visit(row, [&](int64_t other) { wins += winners[other * channels + channel] == row ? 1 : 0; });
    x_grad[window * channels + channel] =
        T(wins == 0 ? 0 : widen(y_grad[row * channels + channel]) / static_cast<Wide<T>>(wins));
  }
};
}  // namespace

void find_winners(const Context& context, const Pooling& pooling, const void* pooled, int32_t* winners) {
  const Rulebook& rulebook = *pooling.rulebook;
  const Matrix matrix{pooled, pooling.dtype, rulebook.input_rows(), pooling.channels};
  with_packs_of(matrix, [&](auto element, auto length, int width) {
    using T = decltype(element);
    constexpr int N = decltype(length)::value;
    for_each_window<FindWinners<T, N>>(context, rulebook.table(), width, static_cast<const Pack<T, N>*>(pooled),
                                       winners);
  });
}

void unpool_to_winners(const Context& context, const Pooling& pooling, const void* x, const int32_t* winners, void* y) {
  const Rulebook& rulebook = *pooling.rulebook;
  const Matrix matrix{x, pooling.dtype, rulebook.output_rows(), pooling.channels};
  with_packs_of(matrix, [&](auto element, auto length, int width) {
    using T = decltype(element);
    constexpr int N = decltype(length)::value;
    for_each_window<MeanOfWins<T, N>>(context, rulebook.reverse_table(context), width, winners,
                                      static_cast<const Pack<T, N>*>(x), static_cast<Pack<T, N>*>(y));
  });
}

void max_unpool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, const int32_t* winners,
                         void* x_grad) {
  const Rulebook& rulebook = *pooling.rulebook;
  for_each_slab(context, rulebook.reverse_table(context), [&](const Table& slab, int64_t first) {
    const Windows reverse(context, slab, first);
    with_type(pooling.dtype, [&](auto element) {
      using T = decltype(element);
      for_each_cell(
          context, rulebook.output_rows(), pooling.channels,
          ShareOfWinner<T>{reverse, pooling.channels, winners, static_cast<const T*>(y_grad), static_cast<T*>(x_grad)});
    });
  });
}

void max_unpool(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y) {
  const Buffer<int32_t> winners(context, pooling.rulebook->output_rows() * pooling.channels);
  find_winners(context, pooling, pooled, winners.on(context));
  unpool_to_winners(context, pooling, x, winners.on(context), y);
}

}  // namespace spconv::detail
