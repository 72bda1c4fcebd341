// The CPU's one arithmetic kernel: a matrix product whose lines lie anywhere, so that it gathers and scatters as it
// goes.
#pragma once

#include <algorithm>
#include <cstdint>

namespace spconv::cpu {

// sums[i][column] += the sum over k of lines[i][k * step] * matrix(k, column), for each i below `count`.
//
// Each sum starts from 0 and takes k in ascending order, so a result depends on no other line, nor on its place among
// them. No two of `sums` may overlap. They and the matrix have `width` columns, a multiple of Simd::lanes.
template <class W>
struct LineProduct {
  const W* const* lines;
  W* const* sums;
  int count;
  int64_t step;
  int depth;
  const W* matrix;  // as Simd::place lays it out
  int width;
};

// The kernel for one instruction set, and the layout that it reads. W is float or double.
template <class W>
struct Simd {
  int lanes;  // the elements of a vector
  int panel;  // the columns that are summed at once
  void (*multiply)(const LineProduct<W>&);

  // For the widest vectors that this processor has.
  static Simd best();

  int padded(int columns) const { return (columns + lanes - 1) / lanes * lanes; }

  // A matrix [depth, width] is stored panel by panel, each row-major; the last may be narrower. This is where row k of
  // the panel that begins at column `first` lies.
  int64_t place(int depth, int width, int k, int first) const {
    return int64_t{first} * depth + int64_t{k} * std::min(panel, width - first);
  }
};

}  // namespace spconv::cpu
