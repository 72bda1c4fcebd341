// Products that pass over the zeros of their lines, which after a ReLU are half the values or more. AVX2 only.
//
// Lines differ in where their zeros are, so a tile is a single line by a wide panel. Every multiply-add then loads its
// part of the matrix, and so the depth is taken in steps whose part of the panel stays in the first-level cache.
#include <cstring>
#include <type_traits>

#include "cpu/line_product.h"
#include "cpu/vectors.h"
#include "portable/portable.h"
#include "tuning.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define SPCONV_CAN_SKIP
#include <immintrin.h>
#endif

namespace spconv::cpu {

using detail::ceil_div;

#ifdef SPCONV_CAN_SKIP
#define SPCONV_AVX2 [[gnu::target("avx2,fma")]]

namespace {
constexpr int kLanes = 8;
constexpr int kMostVectors = 12;
constexpr int kStep = Simd<float>::kMostSkippingDepth;
constexpr int kLineFloats = kCacheLine / sizeof(float);

// As wide as they may be, and about equal.
int panel_for(int width) { return kLanes * ceil_div(width / kLanes, ceil_div(width / kLanes, kMostVectors)); }

// Calls body(first column, vectors), the latter as a constant, for each panel.
template <int kVectors = kMostVectors, class Body>
void for_each_panel(int width, const Body& body, int first = 0) {
  const int panel = panel_for(width);
  for (; first < width && std::min(panel, width - first) == kVectors * kLanes; first += panel) {
    body(first, std::integral_constant<int, kVectors>{});
  }
  if constexpr (kVectors > 1) for_each_panel<kVectors - 1>(width, body, first);
}

LookAhead look_ahead(const Upcoming& upcoming, int64_t looks) {
  constexpr int64_t kMostLines = 24;
  return {upcoming.begin(), upcoming.end(),
          std::min((upcoming.end() - upcoming.begin()) / (looks + 1) + 1, kMostLines)};
}

// NaN is no zero.
SPCONV_AVX2 SPCONV_INLINE __m256 nonzero_lanes(const float* values) {
  return _mm256_cmp_ps(_mm256_loadu_ps(values), _mm256_setzero_ps(), _CMP_NEQ_UQ);
}

// Bit k says that values[k] is not zero.
SPCONV_AVX2 SPCONV_INLINE uint64_t nonzeros_along(const float* values, int count) {
  uint64_t bits = 0;
  int k = 0;
  for (; k + kLanes <= count; k += kLanes)
    bits |= static_cast<uint64_t>(_mm256_movemask_ps(nonzero_lanes(values + k))) << k;
  for (; k < count; ++k) bits |= uint64_t{values[k] != 0} << k;
  return bits;
}

// The same down each of kLanes adjacent columns.
SPCONV_AVX2 SPCONV_INLINE void nonzeros_down(const float* values, int64_t pitch, int count, uint64_t* bits) {
  uint32_t halves[2][kLanes];
  for (int half = 0; half < 2; ++half) {
    __m256i found = _mm256_setzero_si256();
    for (int k = std::min(count, 32 * half + 32) - 1; k >= 32 * half; --k) {
      found = _mm256_sub_epi32(_mm256_add_epi32(found, found), _mm256_castps_si256(nonzero_lanes(values + k * pitch)));
    }
    std::memcpy(halves[half], &found, sizeof(found));
  }
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = uint64_t{halves[1][lane]} << 32 | halves[0][lane];
}

template <int kVectors>
struct Sums {
  __m256 of[kVectors];

  // Null for zeros.
  SPCONV_AVX2 SPCONV_INLINE explicit Sums(const float* start) {
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) of[v] = start != nullptr ? _mm256_loadu_ps(start + v * kLanes) : __m256{};
  }

  // Adds factors[k * factor_pitch] times row k, for each bit k in ascending order.
  SPCONV_AVX2 SPCONV_INLINE void add(uint64_t bits, const float* factors, int64_t factor_pitch, const float* rows,
                                     int64_t row_pitch) {
    for (; bits != 0; bits &= bits - 1) {
      const int64_t k = __builtin_ctzll(bits);
      const __m256 factor = _mm256_set1_ps(factors[k * factor_pitch]);
      const float* row = rows + k * row_pitch;
      asm("" : "+r"(row));  // an address with an index would cost Intel's cores a second slot for each load
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v) of[v] = _mm256_fmadd_ps(factor, _mm256_loadu_ps(row + v * kLanes), of[v]);
    }
  }

  SPCONV_AVX2 SPCONV_INLINE void store(float* target) const {
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) _mm256_storeu_ps(target + v * kLanes, of[v]);
  }

  SPCONV_AVX2 SPCONV_INLINE void add_to(float* target) const {
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) {
      _mm256_storeu_ps(target + v * kLanes, _mm256_add_ps(_mm256_loadu_ps(target + v * kLanes), of[v]));
    }
  }
};

SPCONV_INLINE void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += kLineFloats) SPCONV_PREFETCH(values + i);
}

constexpr int kBandLines = 128;

// A sum waits in `carried` from one step to the next, so that it has the bits of the kernel that skips nothing.
// `nonzeros` is [steps, kBandLines], and the first panel fills it.
template <int kVectors>
SPCONV_AVX2 void multiply_band(const LineProduct<float>& product, int first_line, int first_column, uint64_t* nonzeros,
                               LookAhead& ahead) {
  constexpr int kColumns = kVectors * kLanes;
  alignas(kCacheLine) float carried[kBandLines][kColumns];
  const int count = std::min(kBandLines, product.count - first_line);
  const float* const* lines = product.lines + first_line;
  for (int k = 0; k < product.depth; k += kStep, nonzeros += kBandLines) {
    const int depth = std::min(kStep, product.depth - k);
    const bool is_last = k + depth == product.depth;
    const float* panel = product.matrix + int64_t{first_column} * product.depth + k * kColumns;
    for (int i = 0; first_column == 0 && i < count; ++i) nonzeros[i] = nonzeros_along(lines[i] + k, depth);
    for (int i = 0; i < count; ++i) {
      float* const target = product.sums[first_line + i] + first_column;
      ahead.look();
      if (i + 1 < count) prefetch(lines[i + 1] + k, depth);
      if (is_last) prefetch(target, kColumns);
      Sums<kVectors> sums(k == 0 ? nullptr : carried[i]);
      sums.add(nonzeros[i], lines[i] + k, 1, panel, kColumns);
      is_last ? sums.add_to(target) : sums.store(carried[i]);
    }
  }
}

void multiply(const LineProduct<float>& product) {
  const int steps = ceil_div(product.depth, kStep);
  std::vector<uint64_t> nonzeros(size_t{kBandLines} * steps);
  LookAhead ahead =
      look_ahead(product.upcoming, int64_t{product.count} * steps * ceil_div(product.width, panel_for(product.width)));
  for (int line = 0; line < product.count; line += kBandLines) {
    for_each_panel(product.width, [&](int column, auto vectors) {
      multiply_band<decltype(vectors)::value>(product, line, column, nonzeros.data(), ahead);
    });
  }
}

int64_t pitch_of(const float* const* lines, int count) { return count > 1 ? lines[1] - lines[0] : 0; }

template <int kVectors>
SPCONV_AVX2 void multiply_outer_panel(const OuterProduct<float>& product, int first_column, uint64_t* nonzeros,
                                      LookAhead& ahead) {
  const float *left = product.left[0], *right = product.right[0] + first_column;
  const int64_t left_pitch = pitch_of(product.left, product.depth),
                right_pitch = pitch_of(product.right, product.depth);
  for (int i = 0; i < product.count; ++i) {
    if (first_column == 0 && i % kLanes == 0) nonzeros_down(left + i, left_pitch, product.depth, nonzeros + i);
    float* const target = product.sums + int64_t{i} * product.width + first_column;
    ahead.look();
    prefetch(target, kVectors * kLanes);
    Sums<kVectors> sums(nullptr);
    sums.add(nonzeros[i], left + i, left_pitch, right, right_pitch);
    sums.add_to(target);
  }
}

void multiply_outer(const OuterProduct<float>& product) {
  std::vector<uint64_t> nonzeros(detail::round_up(product.count, kLanes));
  LookAhead ahead =
      look_ahead(product.upcoming, int64_t{product.count} * ceil_div(product.width, panel_for(product.width)));
  for_each_panel(product.width, [&](int column, auto vectors) {
    multiply_outer_panel<decltype(vectors)::value>(product, column, nonzeros.data(), ahead);
  });
}
}  // namespace
#endif

template <class W>
std::optional<Simd<W>> Simd<W>::skipping_zeros([[maybe_unused]] int depth, [[maybe_unused]] int width,
                                               [[maybe_unused]] const std::function<double()>& density) const {
#ifdef SPCONV_CAN_SKIP
  if constexpr (std::is_same_v<W, float>) {
    if (lanes != kLanes) return std::nullopt;
    // Loads bind a wide panel, one for the factor included; the latency of a multiply-add binds a narrow one.
    const int vectors = panel_for(width) / kLanes;
    const double time = density() * std::max(vectors + 1, 8) / vectors +
                        tuning::kTimeOfSkippingStep * kStep * ceil_div(depth, kStep) / depth;
    if (time < tuning::kMostTimeWithSkipping) return Simd{kLanes, vectors * kLanes, cpu::multiply, cpu::multiply_outer};
  }
#endif
  return std::nullopt;
}

template std::optional<Simd<float>> Simd<float>::skipping_zeros(int, int, const std::function<double()>&) const;
template std::optional<Simd<double>> Simd<double>::skipping_zeros(int, int, const std::function<double()>&) const;

}  // namespace spconv::cpu
