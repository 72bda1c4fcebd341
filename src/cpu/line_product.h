// The CPU's arithmetic: matrix products whose lines lie anywhere, so that they gather and scatter as they go.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace spconv::cpu {

constexpr int kCacheLine = 64;
constexpr int kWidestVectorBytes = 64;

// The kernels are then those of a processor with no wider vectors. Not while any runs.
void limit_vectors(int bytes);

// The cache lines that the next product will read. Gathered rows lie where the processor cannot foresee them, so the
// kernel asks for these a few at a time, while it computes.
class Upcoming {
 public:
  void clear() { size_ = 0; }

  void add(const void* data, size_t bytes) {
    const size_t count = std::min((bytes + kCacheLine - 1) / kCacheLine, lines_.size() - size_);
    const char** const target = lines_.data() + size_;
    for (size_t i = 0; i < count; ++i) target[i] = static_cast<const char*>(data) + i * kCacheLine;
    size_ += count;
  }

  const char* const* begin() const { return lines_.data(); }
  const char* const* end() const { return lines_.data() + size_; }

 private:
  static constexpr int kMostBytes = 512 << 10;  // more would push the current product out of the cache

  std::vector<const char*> lines_ = std::vector<const char*>(kMostBytes / kCacheLine);
  size_t size_ = 0;
};

// sums[i][column] += the sum over k of lines[i][k] * matrix(k, column), for each i below `count`.
//
// Each sum starts from 0 and takes k in ascending order, so a result depends on no other line, nor on its place among
// them. No two of `sums` may overlap. They and the matrix have `width` columns, a multiple of Simd::lanes.
template <class W>
struct LineProduct {
  const W* const* lines;
  W* const* sums;
  int count;
  int depth;
  const W* matrix;  // as Simd::place lays it out
  int width;
  const Upcoming& upcoming;
};

// sums[i * width + column] += the sum over k of left[k][i] * right[k][column], for each i below `count`. The rules are
// the same.
template <class W>
struct OuterProduct {
  const W* const* left;
  const W* const* right;
  W* sums;
  int count;
  int depth;
  int width;
  const Upcoming& upcoming;
};

// The kernels for one instruction set, and the layout that they read. W is float or double.
template <class W>
struct Simd {
  int lanes;  // the elements of a vector
  int panel;  // the columns that are summed at once
  void (*multiply)(const LineProduct<W>&);
  void (*multiply_outer)(const OuterProduct<W>&);

  // For the widest vectors that this processor has.
  static Simd best();

  // Kernels that pass over the zeros in `lines` and `left`, if they are quicker where this share is not zero. With a
  // finite matrix or `right` they give the same bits. Their outer product is at most kMostSkippingDepth deep, its
  // operands' lines are evenly spaced, and those of `left` are padded to whole vectors.
  std::optional<Simd> skipping_zeros(int depth, int width, const std::function<double()>& density) const;
  static constexpr int kMostSkippingDepth = 64;

  int padded(int columns) const { return (columns + lanes - 1) / lanes * lanes; }

  // A matrix [depth, width] is stored panel by panel, each row-major; the last may be narrower. This is where row k of
  // the panel that begins at column `first` lies.
  int64_t place(int depth, int width, int k, int first) const {
    return int64_t{first} * depth + int64_t{k} * std::min(panel, width - first);
  }
};

}  // namespace spconv::cpu
