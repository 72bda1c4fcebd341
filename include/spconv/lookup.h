// Asking the index of some sites which rows lie where. Arrays are contiguous and on the context's device, and nothing
// here waits for the device. Where rows share a site the first stands for it, and -1 stands for no row.
#pragma once

#include "spconv/sites.h"

namespace spconv {

// rows[i] is the row on the site indices[i]. `indices` is [count, 1 + ndim], and may lie outside the grid.
void find_rows(const Context& context, const Sites& sites, const void* indices, IndexType type, int64_t count,
               int32_t* rows);

// For each row, samples[row] is its sample, and members[row] is that too if the row stands for its site. Otherwise, and
// past the count of sites with a capacity, they are -1.
void find_samples(const Context& context, const Sites& sites, int32_t* samples, int32_t* members);

// A position is a sample's number, then a place on each axis. Site c covers the places [c stride, (c + 1) stride).
struct Positions {
  const double* data = nullptr;  // [count, 1 + ndim]
  int64_t count = 0;
  std::vector<int64_t> stride;
  int32_t* first_bad = nullptr;  // gets the first that is not finite or names no sample, or -1; those find no rows
};

// rows[i] is the row on the site that holds position i.
void find_holders(const Context& context, const Sites& sites, const Positions& positions, int32_t* rows);

// The rows on the sites whose centres surround each position, and their weights in linear interpolation. Both are
// [2^ndim, count], with the corners numbered row-major; `dtype` is that of the weights. With `normalize`, those of a
// position's active sites sum to 1.
void find_corners(const Context& context, const Sites& sites, const Positions& positions, bool normalize, int32_t* rows,
                  DType dtype, void* weights);

// Clouds whose unit of length is one cell, laid end to end.
struct Clouds {
  const void* points = nullptr;  // [ends.back(), ndim]
  DType dtype = DType::kFloat32;
  std::vector<int32_t> ends;    // of each cloud
  std::vector<int64_t> origin;  // the cell that becomes site 0
};

// Each point's position and the site that holds it, [points, 1 + ndim]. Rounding moves no point into the next cell.
// A site that int32 cannot hold has -1 on that axis.
void place_points(const Context& context, const Clouds& clouds, double* positions, int32_t* indices);

}  // namespace spconv
