// The operations of segments.h in which each row of the result fetches what it needs.
#include <climits>

#include "portable/for_each.h"
#include "portable/matrix.h"
#include "portable/packs.h"

namespace spconv {

using namespace detail;

namespace {
constexpr int kInFlight = 4;  // rows that a thread asks for before it needs the first

SPCONV_HD bool is_below(int32_t row, int64_t rows) { return row >= 0 && row < rows; }

template <class Word>
struct Take {
  const Word* source;
  int64_t source_rows;
  int words;
  const int32_t* rows;
  int64_t count;
  Word* y;

  SPCONV_HD void operator()(int64_t run, int word) const {
    const int64_t first = run * kInFlight;
    Word loaded[kInFlight];
    SPCONV_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t row = first + i < count ? rows[first + i] : -1;
      loaded[i] = is_below(row, source_rows) ? source[int64_t{row} * words + word] : Word{};
    }
    SPCONV_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < count) y[(first + i) * words + word] = loaded[i];
    }
  }
};

template <class T, int N>
struct Blend {
  const Pack<T, N>* x;
  int64_t x_rows;
  int packs;
  const int32_t* table;
  const Wide<T>* weights;
  int taps;
  int64_t count;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t row, int pack) const {
    Wide<T> sums[N] = {};
    SPCONV_ROLLED
    for (int first = 0; first < taps; first += kInFlight) {
      Pack<T, N> loaded[kInFlight];
      Wide<T> factors[kInFlight];
      SPCONV_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t at = (first + i) * count + row;
        const int32_t source = first + i < taps ? table[at] : -1;
        loaded[i] = is_below(source, x_rows) ? x[int64_t{source} * packs + pack] : Pack<T, N>{};
        factors[i] = is_below(source, x_rows) ? weights[at] : 0;
      }
      SPCONV_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        SPCONV_UNROLL
        for (int c = 0; c < N; ++c) sums[c] += factors[i] * widen(loaded[i].values[c]);
      }
    }
    y[row * packs + pack] = narrowed<T>(sums);
  }
};

template <class T, int N>
struct Scale {
  using Vector = WidePack<T, N>;

  const Pack<T, N>* x;
  int packs;
  const int32_t* ids;
  int64_t count;
  const Vector *centres, *scales, *shifts;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t row, int pack) const {
    const Pack<T, N> given = x[row * packs + pack];
    Wide<T> values[N] = {};
    if (is_below(ids[row], count)) {
      const int64_t at = int64_t{ids[row]} * packs + pack;
      const Vector centre = centres != nullptr ? centres[at] : Vector{};
      const Vector scale = scales[at];
      const Vector shift = shifts != nullptr ? shifts[at] : Vector{};
      SPCONV_UNROLL
      for (int c = 0; c < N; ++c) {
        values[c] = (widen(given.values[c]) - centre.values[c]) * scale.values[c] + shift.values[c];
      }
    }
    y[row * packs + pack] = narrowed<T>(values);
  }
};
}  // namespace

void take_rows(const Context& context, const void* source, int64_t source_rows, int64_t row_bytes, const int32_t* rows,
               int64_t count, void* y) {
  require(source_rows >= 0 && count >= 0 && row_bytes >= 0 && row_bytes <= INT_MAX, "cannot take ", count, " of ",
          source_rows, " rows of ", row_bytes, " bytes");
  require_aligned_array("source", source, source_rows * row_bytes);
  require_array("rows", rows, count);
  require_aligned_array("y", y, count * row_bytes);
  const auto take = [&](auto word) {
    using Word = decltype(word);
    const auto words = static_cast<int>(row_bytes / sizeof(Word));
    for_each_cell(context, ceil_div(count, kInFlight), words,
                  Take<Word>{static_cast<const Word*>(source), source_rows, words, rows, count, static_cast<Word*>(y)});
  };
  if (row_bytes % 16 == 0) return take(Pack<uint32_t, 4>{});
  if (row_bytes % 4 == 0) return take(uint32_t{});
  row_bytes % 2 == 0 ? take(uint16_t{}) : take(uint8_t{});
}

void blend_rows(const Context& context, const Matrix& x, const int32_t* table, const void* weights, int taps,
                int64_t count, void* y) {
  require(taps >= 0 && count >= 0, "a table cannot have ", taps, " taps and ", count, " rows");
  require_array("table", table, taps * count);
  require_array("weights", weights, taps * count);
  require_aligned_array("y", y, count * x.channels);
  with_packs_of(x, [&](auto element, auto length, int packs) {
    using T = decltype(element);
    constexpr int N = decltype(length)::value;
    for_each_cell(context, count, packs,
                  Blend<T, N>{static_cast<const Pack<T, N>*>(x.data), x.rows, packs, table,
                              static_cast<const Wide<T>*>(weights), taps, count, static_cast<Pack<T, N>*>(y)});
  });
}

void scale_rows(const Context& context, const Matrix& x, const int32_t* ids, int64_t count, const void* centres,
                const void* scales, const void* shifts, void* y) {
  require_array("ids", ids, x.rows);
  require_aligned_array("centres", centres, 0);
  require_aligned_array("scales", scales, count * x.channels);
  require_aligned_array("shifts", shifts, 0);
  require_aligned_array("y", y, x.rows * x.channels);
  with_packs_of(x, [&](auto element, auto length, int packs) {
    using T = decltype(element);
    constexpr int N = decltype(length)::value;
    const auto vectors = [](const void* data) { return static_cast<const WidePack<T, N>*>(data); };
    for_each_cell(context, x.rows, packs,
                  Scale<T, N>{static_cast<const Pack<T, N>*>(x.data), packs, ids, count, vectors(centres),
                              vectors(scales), vectors(shifts), static_cast<Pack<T, N>*>(y)});
  });
}

}  // namespace spconv
