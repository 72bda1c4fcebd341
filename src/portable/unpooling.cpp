#include "portable/unpooling.h"

#include "portable/for_each.h"
#include "portable/packs.h"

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
    float best[N] = {};
    int32_t rows[N] = {};
    bool started = false;
    for (int tap = 0; tap < windows.taps; ++tap) {
      const int64_t row = windows.source(tap, window);
      if (row < 0) continue;
      const Pack<T, N> pack = pooled[row * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        const float value = widen(pack.values[i]);
        if (!started || value > best[i] || (std::isnan(value) && !std::isnan(best[i]))) {
          best[i] = value;
          rows[i] = static_cast<int32_t>(row);
        }
      }
      started = true;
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
    float sums[N] = {};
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
    Pack<T, N> means;
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) means.values[i] = T(counts[i] == 0 ? 0.0F : sums[i] / static_cast<float>(counts[i]));
    y[row * width + column] = means;
  }
};

template <class T, int N>
void unpool_as(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y) {
  using Packed = Pack<T, N>;
  const Rulebook& rulebook = *pooling.rulebook;
  const int width = pooling.channels / N;
  Buffer<int32_t> winners;
  if (pooled != nullptr) {
    winners = {context, rulebook.output_rows() * pooling.channels};
    for_each_cell(
        context, rulebook.output_rows(), width,
        FindWinners<T, N>{{context, rulebook.table()}, width, static_cast<const Packed*>(pooled), winners.on(context)});
  }
  const Entries reverse(context, rulebook.reverse_table(context));
  for_each_cell(
      context, rulebook.input_rows(), width,
      MeanOfWindows<T, N>{reverse, width, winners.on(context), static_cast<const Packed*>(x), static_cast<Packed*>(y)});
}

void unpool(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y) {
  with_type(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      with_pack<T>(pooling.channels,
                   [&](auto length) { unpool_as<T, decltype(length)::value>(context, pooling, x, pooled, y); });
    }
  });
}
}  // namespace

void average_unpool(const Context& context, const Pooling& pooling, const void* x, void* y) {
  unpool(context, pooling, x, nullptr, y);
}

void max_unpool(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y) {
  unpool(context, pooling, x, pooled, y);
}

}  // namespace spconv::detail
