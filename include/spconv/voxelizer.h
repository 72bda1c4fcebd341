// Groups points into voxels. The CPU and CUDA give the same bits, and memory follows the points, not the grid.
#pragma once

#include <vector>

#include "spconv/context.h"
#include "spconv/geometry.h"

namespace spconv {

// Axes are in the order of a point's columns: x first.
struct VoxelGrid {
  std::vector<float> voxel_size, low, high;  // 1 to kMaxDims axes

  // (high - low) / voxel_size in fp32, rounded to the nearest integer, ties to even. Throws if the grid is not valid.
  std::vector<int64_t> shape() const;
};

// [rows, columns], contiguous and on the context's device. The first columns are the position.
struct Points {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int columns = 0;
};

// A point's cell is floor((position - low) / voxel_size), in fp64 for fp64 points and otherwise in fp32. Points whose
// cell is not in the grid are dropped. Voxels are numbered by first appearance, and those past the limit are dropped.
class Voxelization {
 public:
  struct Output {
    void* voxels = nullptr;          // [voxels(), max_points, columns]: each voxel's first points, in order
    int32_t* coordinates = nullptr;  // [voxels(), ndim], with the axes reversed: x last
    int32_t* counts = nullptr;       // [voxels()], at most max_points
    int64_t* voxel_ids = nullptr;    // optional, [rows]: each point's voxel, even if that was full, or -1
    int max_points = 1;
    bool pad_with_mean = false;  // empty slots hold the mean of the voxel's kept points instead of zeros
  };

  // Waits for the device once, for the count. The points must stay as they are until write() has run.
  Voxelization(const Context& context, const VoxelGrid& grid, const Points& points, int64_t max_voxels);

  int64_t voxels() const { return voxels_; }
  void write(const Context& context, const Output& output) const;

 private:
  Points points_;
  std::vector<int64_t> shape_;
  int64_t voxels_ = 0;
  Buffer<uint64_t> keys_;   // the points' cells, ascending, with dropped points last
  Buffer<int32_t> order_;   // the point that each key belongs to; ascending within a cell
  Buffer<int32_t> opened_;  // for each point, how many voxels it and the points before it have opened
};

// A batch of clouds, one after another, as the input of a network: the mean of each voxel's first points. The host
// cannot see `ends`: one that descends leaves its cloud empty, and one past points.rows counts as points.rows.
struct VoxelMeans {
  Points points;                  // `rows` is a capacity
  const int32_t* ends = nullptr;  // [batch_size], on the device: where each cloud ends; ascending, up to points.rows
  int batch_size = 1;
  int max_points = 0;             // in a mean; 0 takes them all
  DType dtype = DType::kFloat32;  // of the features
  int64_t capacity = 0;           // of the features and indices
  int max_voxels = 0;             // that each cloud keeps, by first appearance; 0 keeps them all
};

// Writes features [capacity, columns] and indices [capacity, 1 + ndim], batch first and x last, in order of first
// appearance. Does not wait for the device. `count` receives the number of voxels even if that is past the capacity,
// which the Sites made from these indices report.
void voxel_means(const Context& context, const VoxelGrid& grid, const VoxelMeans& means, void* features,
                 int32_t* indices, int32_t* count);

}  // namespace spconv
