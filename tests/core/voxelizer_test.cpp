#include "spconv/voxelizer.h"

#include <map>

#include "harness.h"

namespace spconv::test {

class Voxelizers : public OnDevice {
 protected:
  // Cells of size 2 from -2 to 6 on each axis. Points have one more column, which holds their number.
  void expect_loop(int ndim, DType dtype, int64_t rows, int64_t max_voxels, int max_points) {
    const int columns = ndim + 1;
    Values points, voxels;
    std::vector<int32_t> coordinates, counts;
    std::vector<int64_t> ids;
    std::map<std::vector<int32_t>, int64_t> numbers;
    for (int64_t point = 0; point < rows; ++point) {
      std::vector<int32_t> cell;
      bool inside = true;
      for (int axis = 0; axis < ndim; ++axis) {
        const double position = points.emplace_back(static_cast<double>(integer(-5, 12)) / 2);
        inside = inside && position >= -2 && position < 6;
        cell.insert(cell.begin(), static_cast<int32_t>((position + 2) / 2));
      }
      points.push_back(static_cast<double>(point));
      const auto next = static_cast<int64_t>(counts.size());
      if (inside && next < max_voxels && numbers.emplace(cell, next).second) {
        coordinates.insert(coordinates.end(), cell.begin(), cell.end());
        counts.push_back(0);
        voxels.resize(voxels.size() + int64_t{max_points} * columns);
      }
      const int64_t voxel = ids.emplace_back(inside && numbers.count(cell) != 0 ? numbers[cell] : -1);
      if (voxel < 0 || counts[voxel] == max_points) continue;
      std::copy_n(&points[point * columns], columns, &voxels[(voxel * max_points + counts[voxel]++) * columns]);
    }

    const auto each = [&](float value) { return std::vector<float>(ndim, value); };
    const Array in = array_of(points, dtype), out = blank(static_cast<int64_t>(voxels.size()), dtype);
    const Voxelization result(context, {each(2), each(-2), each(6)}, {in.data, dtype, rows, columns}, max_voxels);
    const int64_t count = result.voxels();
    ASSERT_EQ(count, counts.size());
    const Buffer<int32_t> out_coordinates(context, count * ndim), out_counts(context, count);
    const Buffer<int64_t> out_ids(context, rows);
    result.write(context,
                 {out.data, out_coordinates.on(context), out_counts.on(context), out_ids.on(context), max_points});
    EXPECT_TRUE(holds(out, voxels));
    EXPECT_EQ(download(out_coordinates.on(context), count * ndim), coordinates);
    EXPECT_EQ(download(out_counts.on(context), count), counts);
    EXPECT_EQ(download(out_ids.on(context), rows), ids);
  }
};

TEST_P(Voxelizers, MatchALoopOverThePoints) {
  for (int ndim = 1; ndim <= kMaxDims; ++ndim) {
    for (const DType dtype : kDTypes) {
      expect_loop(ndim, dtype, 0, 10, 2);
      expect_loop(ndim, dtype, 200, 3, 2);
      expect_loop(ndim, dtype, 200, 1000, 7);
    }
  }
  expect_loop(3, DType::kFloat32, 20000, 60, 200);
}

SPCONV_ON_EACH_DEVICE(Voxelizers);

TEST(VoxelGrid, RoundsTiesToEven) {
  EXPECT_EQ((VoxelGrid{{2, 2, 0.05F}, {0, 0, 0}, {5, 7, 70.4F}}.shape()), (std::vector<int64_t>{2, 4, 1408}));
  EXPECT_REFUSED("axis 1", VoxelGrid{{1, 1}, {0, 0}, {1, 0.4F}}.shape());
}

}  // namespace spconv::test
