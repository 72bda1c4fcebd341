#include "portable/unpooling.h"

#include "portable/for_each.h"
#include "portable/matrix.h"

namespace spconv::detail {

namespace {
struct Entries {
  Rows rows;
  const int32_t* entries;
  int64_t pitch;
  int taps;

  Entries(const Context& context, const Table& table)
      : rows{table.rows(), table.count().on(context)},
        entries(table.entries(context)),
        pitch(table.pitch()),
        taps(table.taps()) {}

  SPCONV_HD int64_t source(int tap, int64_t row) const { return entries[tap * pitch + row]; }
};

template <class T, int N>
struct FindWinners {
  Entries windows;
  int width;
  const Pack<T, N>* pooled;
  int32_t* winners;

  SPCONV_HD void operator()(int64_t window, int column) const {
    if (window >= windows.rows.given()) return;
    Wide<T> best[N] = {};
    int32_t rows[N];
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = -1;
    for (int tap = 0; tap < windows.taps; ++tap) {
      const int64_t row = windows.source(tap, window);
      if (row < 0) continue;
      const Pack<T, N> pack = pooled[row * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        const Wide<T> value = widen(pack.values[i]);
        if (rows[i] < 0 || value > best[i] || (std::isnan(value) && !std::isnan(best[i]))) {
          best[i] = value;
          rows[i] = static_cast<int32_t>(row);
        }
      }
    }
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) winners[(window * width + column) * N + i] = rows[i];
  }
};

template <class T, int N>
struct MeanOfWindows {
  Entries reverse;
  int width;
  const int32_t* winners;  // null if every window counts
  const Pack<T, N>* x;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t row, int column) const {
    if (row >= reverse.rows.given()) return;
    Wide<T> sums[N] = {};
    int counts[N] = {};
    for (int tap = 0; tap < reverse.taps; ++tap) {
      const int64_t window = reverse.source(tap, row);
      if (window < 0) continue;
      const Pack<T, N> pack = x[window * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        if (winners == nullptr || winners[(window * width + column) * N + i] == row) {
          sums[i] += widen(pack.values[i]);
          ++counts[i];
        }
      }
    }
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) sums[i] /= static_cast<Wide<T>>(counts[i] == 0 ? 1 : counts[i]);
    y[row * width + column] = narrowed<T>(sums);
  }
};

template <class T>
struct ShareOfWinner {
  Entries reverse;
  int channels;
  const int32_t* winners;
  const T* y_grad;
  T* x_grad;

  SPCONV_HD void operator()(int64_t window, int channel) const {
    const int64_t row = winners[window * channels + channel];
    int wins = 0;
    for (int tap = 0; row >= 0 && tap < reverse.taps; ++tap) {
      const int64_t other = reverse.source(tap, row);
      wins += other >= 0 && winners[other * channels + channel] == row ? 1 : 0;
    }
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
    for_each_cell(
        context, rulebook.output_rows(), width,
        FindWinners<T, N>{{context, rulebook.table()}, width, static_cast<const Pack<T, N>*>(pooled), winners});
  });
}

void unpool(const Context& context, const Pooling& pooling, const void* x, const int32_t* winners, void* y) {
  const Rulebook& rulebook = *pooling.rulebook;
  const Entries reverse(context, rulebook.reverse_table(context));
  const Matrix matrix{x, pooling.dtype, rulebook.output_rows(), pooling.channels};
  with_packs_of(matrix, [&](auto element, auto length, int width) {
    using T = decltype(element);
    constexpr int N = decltype(length)::value;
    for_each_cell(
        context, rulebook.input_rows(), width,
        MeanOfWindows<T, N>{reverse, width, winners, static_cast<const Pack<T, N>*>(x), static_cast<Pack<T, N>*>(y)});
  });
}

void max_unpool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, const int32_t* winners,
                         void* x_grad) {
  const Rulebook& rulebook = *pooling.rulebook;
  const Entries reverse(context, rulebook.reverse_table(context));
  with_type(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_cell(
        context, rulebook.output_rows(), pooling.channels,
        ShareOfWinner<T>{reverse, pooling.channels, winners, static_cast<const T*>(y_grad), static_cast<T*>(x_grad)});
  });
}

void average_unpool(const Context& context, const Pooling& pooling, const void* x, void* y) {
  unpool(context, pooling, x, nullptr, y);
}

void max_unpool(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y) {
  const Buffer<int32_t> winners(context, pooling.rulebook->output_rows() * pooling.channels);
  find_winners(context, pooling, pooled, winners.on(context));
  unpool(context, pooling, x, winners.on(context), y);
}

}  // namespace spconv::detail
