// The grid that sites lie on, and the window that a layer slides over it.
#pragma once

#include <cstdint>
#include <vector>

namespace spconv {

constexpr int kMaxDims = 4;
constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1024;
constexpr int kMaxTaps = 1 << 15;

struct Grid {
  int64_t batch_size = 1;
  std::vector<int64_t> shape;  // 1 to kMaxDims axes, each below 2^31; batch_size times their product is below 2^63

  int ndim() const { return static_cast<int>(shape.size()); }
  void validate() const;
  int64_t volume() const;  // of one sample
};

enum class Kind {
  kSubmanifold,  // out[o] += W[r] in[o + (r - k/2) d], on the input's sites; stride and padding are ignored
  kRegular,      // out[o] += W[r] in[o s - p + r d]
  kTransposed,   // out[i s - p + r d] += W[r] in[i]
};

// One entry for each axis. A tap is a kernel position r, numbered row-major.
struct Geometry {
  Kind kind = Kind::kSubmanifold;
  std::vector<int64_t> kernel, stride, padding, dilation, output_padding;

  // Checks the geometry against the input grid; an axis with no room for the kernel is an error.
  Grid output_grid(const Grid& input) const;
  int taps() const;
};

}  // namespace spconv
