// Written once with the compiler's vector types, and compiled for each instruction set that the processor may have.
#include "cpu/line_product.h"

#include <cstring>

// Whatever handles vectors must be inlined into the function that names the instruction set.
#define SPCONV_INLINE [[gnu::always_inline]] inline

namespace spconv::cpu {

namespace {
constexpr int kTileLines = 6;
constexpr int kCacheLine = 64;

// A tile of kTileLines by kPanelVectors sums, a row of the panel and one factor must fit the registers.
template <class W, int kVectorBytes, int kRegisters>
struct Tiles {
  static constexpr int kLanes = kVectorBytes / sizeof(W);
  static constexpr int kPanelVectors = (kRegisters - 1) / (kTileLines + 1);

  // GCC drops the attribute from an alias that depends on a template's parameter.
  typedef W Vector __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using)

  template <int kLines, int kVectors>
  SPCONV_INLINE static void tile(const LineProduct<W>& product, int first_line, int first_column) {
    const W* lines[kLines];
    Vector sums[kLines][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) {
      lines[i] = product.lines[first_line + i];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Vector{};
        __builtin_prefetch(product.sums[first_line + i] + first_column + v * kLanes, 1);
      }
    }

    const W* panel = product.matrix + int64_t{first_column} * product.depth;
    const W* const end = panel + int64_t{product.depth} * kVectors * kLanes;
    const int64_t step = product.step;
    int64_t at = 0;
#pragma GCC unroll 2
    do {
      Vector row[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) std::memcpy(&row[v], panel + v * kLanes, kVectorBytes);
#pragma GCC unroll 8
      for (int i = 0; i < kLines; ++i) {
        const W factor = lines[i][at];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * row[v];
      }
      panel += kVectors * kLanes;
      at += step;
    } while (panel != end);

#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) {
      W* const target = product.sums[first_line + i] + first_column;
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
  template <int kLines, int kVectors = kPanelVectors>
  SPCONV_INLINE static void band(const LineProduct<W>& product, int first_line, int column = 0) {
    for (; column + kVectors * kLanes <= product.width; column += kVectors * kLanes) {
      tile<kLines, kVectors>(product, first_line, column);
    }
    if constexpr (kVectors > 1) band<kLines, kVectors - 1>(product, first_line, column);
  }

  // Gathered lines lie far apart, where the processor cannot foresee them. It follows on from their beginnings.
  SPCONV_INLINE static void fetch(const LineProduct<W>& product, int first_line) {
    const int bytes = std::min<int>(product.depth * sizeof(W), 8 * kCacheLine);
    for (int i = first_line; i < std::min(first_line + kTileLines, product.count); ++i) {
      const auto* line = reinterpret_cast<const char*>(product.lines[i]);
      for (int byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(line + byte);
    }
  }

  SPCONV_INLINE static void multiply(const LineProduct<W>& product) {
    int line = 0;
    for (; line + kTileLines <= product.count; line += kTileLines) {
      if (product.step == 1) fetch(product, line + 2 * kTileLines);
      band<kTileLines>(product, line);
    }
    if (line + 4 <= product.count) band<4>(product, line), line += 4;
    if (line + 2 <= product.count) band<2>(product, line), line += 2;
    if (line < product.count) band<1>(product, line);
  }

  static Simd<W> simd(void (*kernel)(const LineProduct<W>&)) { return {kLanes, kPanelVectors * kLanes, kernel}; }
};

#ifdef __x86_64__
template <class W>
using Plain = Tiles<W, 16, 16>;
template <class W>
using Avx2 = Tiles<W, 32, 16>;
template <class W>
using Avx512 = Tiles<W, 64, 32>;

template <class W>
[[gnu::target("avx2,fma")]] void multiply_avx2(const LineProduct<W>& product) {
  Avx2<W>::multiply(product);
}

template <class W>
[[gnu::target("avx512f,fma")]] void multiply_avx512(const LineProduct<W>& product) {
  Avx512<W>::multiply(product);
}
#else
template <class W>
using Plain = Tiles<W, 16, 32>;
#endif

template <class W>
void multiply_plain(const LineProduct<W>& product) {
  Plain<W>::multiply(product);
}
}  // namespace

template <class W>
Simd<W> Simd<W>::best() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return Avx512<W>::simd(multiply_avx512<W>);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Avx2<W>::simd(multiply_avx2<W>);
#endif
  return Plain<W>::simd(multiply_plain<W>);
}

template struct Simd<float>;
template struct Simd<double>;

}  // namespace spconv::cpu
