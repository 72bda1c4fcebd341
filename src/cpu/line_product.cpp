// Written once with the compiler's vector types, and compiled for each instruction set that the processor may have.
#include "cpu/line_product.h"

#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/vectors.h"

namespace spconv::cpu {

namespace {
int most_vector_bytes = kWidestVectorBytes;

constexpr int kTileLines = 6;
constexpr int kStretch = 16;  // steps of k between two looks ahead

// Where a tile of kLines by kColumns finds its operands and its sums.
template <class W, int kLines, int kColumns>
struct LineTile {
  const W* lines[kLines];
  const W* panel;

  SPCONV_INLINE LineTile(const LineProduct<W>& product, int first_line, int first_column)
      : panel(product.matrix + int64_t{first_column} * product.depth) {
#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) lines[i] = product.lines[first_line + i];
  }

  SPCONV_INLINE W factor(int i, int64_t k) const { return lines[i][k]; }
  SPCONV_INLINE const W* row(int64_t k) const { return panel + k * kColumns; }
  SPCONV_INLINE static W* sums(const LineProduct<W>& product, int line) { return product.sums[line]; }
};

template <class W, int kLines, int kColumns>
struct OuterTile {
  const W *const *left, *const *right;
  int64_t first_line, first_column;

  SPCONV_INLINE OuterTile(const OuterProduct<W>& product, int first_line, int first_column)
      : left(product.left), right(product.right), first_line(first_line), first_column(first_column) {}

  SPCONV_INLINE W factor(int i, int64_t k) const { return (left[k] + first_line)[i]; }
  SPCONV_INLINE const W* row(int64_t k) const { return right[k] + first_column; }
  SPCONV_INLINE static W* sums(const OuterProduct<W>& product, int line) {
    return product.sums + int64_t{line} * product.width;
  }
};

// A tile of kTileLines by kPanelVectors sums, a row of the panel and one factor must fit the registers.
template <class W, int kVectorBytes, int kRegisters>
struct Tiles {
  static constexpr int kLanes = kVectorBytes / sizeof(W);
  static constexpr int kPanelVectors = (kRegisters - 1) / (kTileLines + 1);

  // GCC drops the attribute from an alias that depends on a template's parameter.
  typedef W Vector SPCONV_VECTOR(kVectorBytes);  // NOLINT(modernize-use-using)

  template <int kLines, int kVectors, class Product>
  SPCONV_INLINE static void tile(const Product& product, int first_line, int first_column, LookAhead& ahead) {
    using Tile = std::conditional_t<std::is_same_v<Product, LineProduct<W>>, LineTile<W, kLines, kVectors * kLanes>,
                                    OuterTile<W, kLines, kVectors * kLanes>>;
    const Tile operands(product, first_line, first_column);
    Vector sums[kLines][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Vector{};
        SPCONV_PREFETCH(Tile::sums(product, first_line + i) + first_column + v * kLanes, 1);
      }
    }

    for (int64_t k = 0, depth = product.depth; k < depth;) {
      ahead.look();
      const int64_t end = std::min(k + kStretch, depth);
      do {
        Vector row[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) std::memcpy(&row[v], operands.row(k) + v * kLanes, kVectorBytes);
#pragma GCC unroll 8
        for (int i = 0; i < kLines; ++i) {
          const W factor = operands.factor(i, k);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * row[v];
        }
      } while (++k != end);
    }

#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) {
      W* const target = Tile::sums(product, first_line + i) + first_column;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Vector total;
        std::memcpy(&total, target + v * kLanes, kVectorBytes);
        total += sums[i][v];
        std::memcpy(target + v * kLanes, &total, kVectorBytes);
      }
    }
  }

  // The lines stay in the first-level cache while the whole matrix streams past them.
  template <int kLines, int kVectors = kPanelVectors, class Product>
  SPCONV_INLINE static void band(const Product& product, int first_line, LookAhead& ahead, int column = 0) {
    for (; column + kVectors * kLanes <= product.width; column += kVectors * kLanes) {
      tile<kLines, kVectors>(product, first_line, column, ahead);
    }
    if constexpr (kVectors > 1) band<kLines, kVectors - 1>(product, first_line, ahead, column);
  }

  template <class Product>
  SPCONV_INLINE static void multiply(const Product& product) {
    const int64_t looks = int64_t{product.count / kTileLines} * ((product.width - 1) / (kPanelVectors * kLanes) + 1) *
                          ((product.depth - 1) / kStretch + 1);
    const int64_t lines = (product.upcoming.end() - product.upcoming.begin()) / (looks + 1) + 1;
    LookAhead ahead{product.upcoming.begin(), product.upcoming.end(), std::min<int64_t>(lines, kStretch)};
    int line = 0;
    for (; line + kTileLines <= product.count; line += kTileLines) band<kTileLines>(product, line, ahead);
    if (line + 4 <= product.count) band<4>(product, std::exchange(line, line + 4), ahead);
    if (line + 2 <= product.count) band<2>(product, std::exchange(line, line + 2), ahead);
    if (line < product.count) band<1>(product, line, ahead);
  }

  static Simd<W> simd(void (*lines)(const LineProduct<W>&), void (*outer)(const OuterProduct<W>&)) {
    return {kLanes, kPanelVectors * kLanes, lines, outer};
  }
};

#ifndef __GNUC__
template <class W>
using Plain = Tiles<W, sizeof(W), 16>;  // without vector types, one lane
#elif defined(__x86_64__)
template <class W>
using Plain = Tiles<W, 16, 16>;
template <class W>
using Avx2 = Tiles<W, 32, 16>;
template <class W>
using Avx512 = Tiles<W, 64, 32>;

template <class W, class Product>
[[gnu::target("avx2,fma")]] void multiply_avx2(const Product& product) {
  Avx2<W>::multiply(product);
}

template <class W, class Product>
[[gnu::target("avx512f,fma")]] void multiply_avx512(const Product& product) {
  Avx512<W>::multiply(product);
}
#else
template <class W>
using Plain = Tiles<W, 16, 32>;
#endif

template <class W, class Product>
void multiply_plain(const Product& product) {
  Plain<W>::multiply(product);
}
}  // namespace

template <class W>
Simd<W> Simd<W>::best() {
#if defined(__GNUC__) && defined(__x86_64__)
  if (most_vector_bytes >= 64 && __builtin_cpu_supports("avx512f"))
    return Avx512<W>::simd(multiply_avx512<W>, multiply_avx512<W>);
  if (most_vector_bytes >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return Avx2<W>::simd(multiply_avx2<W>, multiply_avx2<W>);
  }
#endif
  return Plain<W>::simd(multiply_plain<W>, multiply_plain<W>);
}

void limit_vectors(int bytes) { most_vector_bytes = bytes; }

template struct Simd<float>;
template struct Simd<double>;

}  // namespace spconv::cpu
