// Between this library's conventions and those of MinkowskiEngine and TorchSparse, whose coordinates have any sign and
// count cells of the finest level, and whose weights are [taps, in_channels, out_channels].
#pragma once

#include <vector>

#include "spconv/context.h"

namespace spconv {

// Coordinates are int32 [rows, columns], with 1 to 1 + kMaxDims columns.

// One entry for each column. Without rows, the bounds are 0.
struct Bounds {
  std::vector<int64_t> lowest, highest;
  std::vector<bool> aligned;  // every value is a multiple of the column's unit
};

// Waits for the device.
Bounds bounds_of(const Context& context, const int32_t* coordinates, int64_t rows, const std::vector<int64_t>& units);

// coordinate = origin + unit * index, with one entry for each column. The caller sees to it that results are whole, and
// fit.
struct Placement {
  std::vector<int64_t> origin, unit;
  bool sample_last = false;  // the first column of the indices is the last of the coordinates
};

void to_indices(const Context& context, const Placement& placement, const int32_t* coordinates, int64_t rows,
                int32_t* indices);
void to_coordinates(const Context& context, const Placement& placement, const int32_t* indices, int64_t rows,
                    int32_t* coordinates);

// A kernel is [taps, in_channels, out_channels], and its taps fill a box of the given sizes with the first axis
// fastest. A weight is [out_channels, taps, in_channels], with the last axis fastest; so with one axis the taps keep
// their order.
struct KernelShape {
  std::vector<int64_t> sizes;
  int in_channels = 0, out_channels = 0;
};

// Arrays are aligned to 16 bytes. The kernel has the weight's dtype, or is fp32.
void weight_from_kernel(const Context& context, const KernelShape& shape, const void* kernel, DType kernel_dtype,
                        void* weight, DType weight_dtype);
void kernel_from_weight(const Context& context, const KernelShape& shape, const void* weight, void* kernel,
                        DType dtype);

}  // namespace spconv
