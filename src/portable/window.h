// Coordinates, keys, and the sites that a kernel reaches. Every grid has four axes here, the leading ones of size 1,
// so that loops unroll and arrays stay in registers.
#pragma once

#include <numeric>

#include "portable/portable.h"
#include "spconv/geometry.h"

namespace spconv::detail {

struct Site {
  int batch;
  int at[kMaxDims];
};

struct Space {
  int ndim;
  int batch_size;
  int size[kMaxDims] = {1, 1, 1, 1};

  explicit Space(const Grid& grid) : ndim(grid.ndim()), batch_size(static_cast<int>(grid.batch_size)) {
    for (int axis = 0; axis < ndim; ++axis) size[kMaxDims - ndim + axis] = static_cast<int>(grid.shape[axis]);
  }

  struct alignas(16) Quad {
    int32_t batch, z, y, x;
  };

  // `coordinates` is [rows, 1 + ndim], aligned to 16 bytes.
  SPCONV_HD Site load(const int32_t* coordinates, int64_t row) const {
    if (ndim == 3) {
      const Quad quad = reinterpret_cast<const Quad*>(coordinates)[row];
      return {quad.batch, {0, quad.z, quad.y, quad.x}};
    }
    const int32_t* values = coordinates + row * (1 + ndim);
    Site site{values[0], {}};
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) site.at[axis] = column(axis) > 0 ? values[column(axis)] : 0;
    return site;
  }

  SPCONV_HD void store(int32_t* coordinates, int64_t row, const Site& site) const {
    if (ndim == 3) {
      reinterpret_cast<Quad*>(coordinates)[row] = {site.batch, site.at[1], site.at[2], site.at[3]};
      return;
    }
    int32_t* values = coordinates + row * (1 + ndim);
    values[0] = site.batch;
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      if (column(axis) > 0) values[column(axis)] = site.at[axis];
    }
  }

  // The axis's column in the coordinates; 0 or less for an axis that the grid does not have.
  SPCONV_HD int column(int axis) const { return axis + 1 + ndim - kMaxDims; }

  SPCONV_HD bool holds(int axis, int at) const { return static_cast<unsigned>(at) < static_cast<unsigned>(size[axis]); }

  SPCONV_HD bool holds(const Site& site) const {
    bool inside = static_cast<unsigned>(site.batch) < static_cast<unsigned>(batch_size);
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) inside &= holds(axis, site.at[axis]);
    return inside;
  }

  SPCONV_HD uint64_t key(const Site& site) const {
    uint64_t key = static_cast<unsigned>(site.batch);
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      key = key * static_cast<unsigned>(size[axis]) + static_cast<unsigned>(site.at[axis]);
    }
    return key;
  }
};

struct Window {
  struct Axis {
    int kernel = 1, stride = 1, padding = 0, dilation = 1;
    int tap_step = 1, output_step = 1;  // between successive taps through which one input reaches an output
  };

  Space output;
  bool transposed;
  Axis axes[kMaxDims];

  Window(const Geometry& geometry, const Grid& output_grid)
      : output(output_grid), transposed(geometry.kind == Kind::kTransposed) {
    for (int i = 0; i < output.ndim; ++i) {
      Axis& axis = axes[kMaxDims - output.ndim + i];
      const bool submanifold = geometry.kind == Kind::kSubmanifold;
      axis.kernel = static_cast<int>(geometry.kernel[i]);
      axis.dilation = static_cast<int>(geometry.dilation[i]);
      axis.stride = submanifold ? 1 : static_cast<int>(geometry.stride[i]);
      axis.padding = submanifold ? axis.kernel / 2 * axis.dilation : static_cast<int>(geometry.padding[i]);
      const int common = std::gcd(axis.stride, axis.dilation);
      axis.tap_step = transposed ? 1 : axis.stride / common;
      axis.output_step = transposed ? axis.dilation : -axis.dilation / common;
    }
  }

  // Calls visit(tap, site) for each output site that the input site reaches.
  template <class Visit>
  SPCONV_HD void reach(const Site& input, const Visit& visit) const {
    Start starts[kMaxDims];
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) starts[axis] = start(axes[axis], input.at[axis]);
    walk<0>(starts, 0, Site{input.batch, {}}, visit);
  }

 private:
  struct Start {
    int tap, at;
  };

  SPCONV_HD Start start(const Axis& axis, int at) const {
    if (transposed) return {0, at * axis.stride - axis.padding};
    const int padded = at + axis.padding;
    if (axis.stride == 1) return {0, padded};
    if (axis.dilation == 1) {
      const int quotient = axis.stride == 2 ? padded >> 1 : padded / axis.stride;
      return {padded - quotient * axis.stride, quotient};
    }
    for (int tap = 0; tap < axis.kernel; ++tap) {
      const int origin = padded - tap * axis.dilation;
      if (origin % axis.stride == 0) return {tap, origin / axis.stride};
    }
    return {axis.kernel, 0};
  }

  template <int kAxis, class Visit>
  SPCONV_HD void walk(const Start (&starts)[kMaxDims], int outer_tap, Site site, const Visit& visit) const {
    if constexpr (kAxis == kMaxDims) {
      visit(outer_tap, site);
    } else {
      const Axis& axis = axes[kAxis];
      site.at[kAxis] = starts[kAxis].at;
      SPCONV_ROLLED
      for (int tap = starts[kAxis].tap; tap < axis.kernel; tap += axis.tap_step, site.at[kAxis] += axis.output_step) {
        if (output.holds(kAxis, site.at[kAxis])) walk<kAxis + 1>(starts, outer_tap * axis.kernel + tap, site, visit);
      }
    }
  }
};

}  // namespace spconv::detail
