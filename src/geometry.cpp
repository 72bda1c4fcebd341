#include "spconv/geometry.h"

#include <limits>

#include "require.h"

namespace spconv {

using detail::require;

namespace {
constexpr int64_t kMaxInt = std::numeric_limits<int32_t>::max();

void require_axes(const char* name, const std::vector<int64_t>& values, int ndim, int64_t lowest) {
  require(static_cast<int>(values.size()) == ndim, name, " has ", values.size(), " axes, but the spatial shape has ",
          ndim);
  for (int axis = 0; axis < ndim; ++axis) {
    require(values[axis] >= lowest && values[axis] <= kMaxInt, name, " is ", values[axis], " on axis ", axis,
            "; it must be from ", lowest, " to ", kMaxInt);
  }
}
}  // namespace

void Grid::validate() const {
  require(ndim() >= 1 && ndim() <= kMaxDims, "the spatial shape has ", ndim(), " axes; 1 to ", kMaxDims,
          " are supported");
  require(batch_size >= 1 && batch_size <= kMaxInt, "batch_size is ", batch_size, "; it must be from 1 to ", kMaxInt);
  require_axes("the spatial shape", shape, ndim(), 1);
  int64_t sites = batch_size;
  for (const int64_t size : shape) {
    require(sites <= std::numeric_limits<int64_t>::max() / size,
            "the grid is too large: batch_size times the spatial shape must be below 2^63");
    sites *= size;
  }
}

int64_t Grid::volume() const {
  int64_t volume = 1;
  for (const int64_t size : shape) volume *= size;
  return volume;
}

int Geometry::taps() const {
  int64_t taps = 1;
  for (const int64_t size : kernel) {
    require(size == 0 || taps <= kMaxTaps / size, "the kernel's volume is over the limit of ", kMaxTaps);
    taps *= size;
  }
  return static_cast<int>(taps);
}

Grid Geometry::output_grid(const Grid& input) const {
  input.validate();
  const int ndim = input.ndim();
  require_axes("kernel_size", kernel, ndim, 1);
  require_axes("dilation", dilation, ndim, 1);
  if (kind != Kind::kSubmanifold) {
    require_axes("stride", stride, ndim, 1);
    require_axes("padding", padding, ndim, 0);
  }
  if (kind == Kind::kTransposed) require_axes("output_padding", output_padding, ndim, 0);
  taps();

  Grid output = input;
  for (int axis = 0; axis < ndim; ++axis) {
    const int64_t size = input.shape[axis];
    const int64_t k = kernel[axis];
    const int64_t d = dilation[axis];
    const int64_t s = kind == Kind::kSubmanifold ? 1 : stride[axis];
    const int64_t p = kind == Kind::kSubmanifold ? 0 : padding[axis];
    if (kind == Kind::kRegular) {
      const int64_t room = size + 2 * p - d * (k - 1) - 1;
      output.shape[axis] = room < 0 ? 0 : room / s + 1;
    } else if (kind == Kind::kTransposed) {
      output.shape[axis] = (size - 1) * s - 2 * p + k + output_padding[axis];
    }
    require(output.shape[axis] >= 1, "axis ", axis, " of size ", size, " has no output with kernel ", k, ", stride ", s,
            ", padding ", p, " and dilation ", d);
    // Kernels compute positions along one axis in 32 bits.
    const int64_t reach = (kind == Kind::kTransposed ? size * s : size + s) + 2 * p + d * k;
    require(reach <= kMaxInt, "axis ", axis, " of size ", size, " is too large: with kernel ", k, ", stride ", s,
            ", padding ", p, " and dilation ", d, " its positions pass 2^31");
  }
  output.validate();
  return output;
}

}  // namespace spconv
