// A stable sort by cell puts each voxel's points into one run, in input order. The head of a run is the point that
// opens the voxel, so a scan over those points numbers the voxels by first appearance. No step depends on timing.
#include "spconv/voxelizer.h"

#include <limits>

#include "bytes.h"
#include "portable/for_each.h"
#include "portable/scalar.h"
#include "portable/sort.h"
#include "require.h"

namespace spconv {
namespace detail {
namespace {

// A key is a cell's row-major position, with the sample first and x fastest; `volume` is the key of dropped points.
struct Cells {
  int ndim, batch_size;
  int32_t shape[kMaxDims] = {};
  uint64_t volume;

  explicit Cells(const std::vector<int64_t>& sizes, int batch_size = 1)
      : ndim(static_cast<int>(sizes.size())), batch_size(batch_size), volume(batch_size) {
    for (int axis = 0; axis < ndim; ++axis) {
      shape[axis] = static_cast<int32_t>(sizes[axis]);
      volume *= sizes[axis];
    }
  }

  // Writes the cell with x last, and returns its sample.
  SPCONV_HD int32_t decode(uint64_t key, int32_t* cell) const {
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      if (axis >= ndim) break;
      cell[ndim - 1 - axis] = static_cast<int32_t>(key % shape[axis]);
      key /= shape[axis];
    }
    return static_cast<int32_t>(key);
  }
};

// Makes the ends ascend, so that a point can find its cloud by bisection.
struct RaiseEnds {
  const int32_t* ends;
  int count;
  int32_t* raised;

  SPCONV_HD void operator()(int64_t /*only*/) const {
    int32_t highest = 0;
    for (int i = 0; i < count; ++i) raised[i] = highest = ends[i] > highest ? ends[i] : highest;
  }
};

template <class T>
struct FindCells {
  Cells cells;
  float low[kMaxDims], size[kMaxDims];
  const T* points;
  int columns;
  const int32_t* ends;  // ascending; null for one cloud
  uint64_t* keys;
  int32_t* order;

  SPCONV_HD void operator()(int64_t point) const {
    int sample = 0;
    for (int above = ends != nullptr ? cells.batch_size : 0; sample < above;) {
      const int middle = sample + (above - sample) / 2;
      if (point >= ends[middle]) {
        sample = middle + 1;
      } else {
        above = middle;
      }
    }
    uint64_t key = sample;
    bool inside = sample < cells.batch_size;
    SPCONV_UNROLL
    for (int axis = kMaxDims - 1; axis >= 0; --axis) {
      if (axis >= cells.ndim) continue;
      // Truncation is floor for what passes this test, and NaN fails it.
      const Wide<T> cell = (widen(points[point * columns + axis]) - low[axis]) / size[axis];
      inside = inside && cell >= 0 && static_cast<double>(cell) < cells.shape[axis];
      if (inside) key = key * cells.shape[axis] + static_cast<int32_t>(cell);
    }
    keys[point] = inside ? key : cells.volume;
    order[point] = static_cast<int32_t>(point);
  }
};

struct Runs {
  Cells cells;
  const uint64_t* keys;
  const int32_t* order;
  int64_t count;

  SPCONV_HD bool is_head(int64_t i) const { return keys[i] != cells.volume && (i == 0 || keys[i - 1] != keys[i]); }

  // The first position in [begin, end) whose key is not below `key`, or `end`.
  SPCONV_HD int64_t lower_bound(int64_t begin, int64_t end, uint64_t key) const {
    while (begin < end) {
      const int64_t middle = (begin + end) / 2;
      if (keys[middle] < key) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }

  // Runs are mostly short, so the search widens from i.
  SPCONV_HD int64_t head_of(int64_t i) const {
    int64_t reach = 1;
    while (reach <= i && keys[i - reach] == keys[i]) reach *= 2;
    return lower_bound(reach <= i ? i - reach + 1 : 0, i, keys[i]);
  }
};

struct MarkOpeners {
  Runs runs;
  int32_t* opens;

  SPCONV_HD void operator()(int64_t i) const { opens[runs.order[i]] = runs.is_head(i) ? 1 : 0; }
};

struct DescribeVoxels {
  Runs runs;
  const int32_t* opened;
  int64_t voxels;
  Voxelization::Output output;
  int32_t* heads;

  // The voxel of the run with this head, or -1.
  SPCONV_HD int64_t voxel_at(int64_t head) const {
    const int64_t voxel = opened[runs.order[head]] - 1;
    return voxel < voxels ? voxel : -1;
  }

  SPCONV_HD void operator()(int64_t i) const {
    const uint64_t key = runs.keys[i];
    if (output.voxel_ids != nullptr) {
      output.voxel_ids[runs.order[i]] = key == runs.cells.volume ? -1 : voxel_at(runs.head_of(i));
    }
    const int64_t voxel = runs.is_head(i) ? voxel_at(i) : -1;
    if (voxel < 0) return;

    const int64_t end = runs.count - i < output.max_points ? runs.count : i + output.max_points;
    heads[voxel] = static_cast<int32_t>(i);
    output.counts[voxel] = static_cast<int32_t>(runs.lower_bound(i + 1, end, key + 1) - i);
    runs.cells.decode(key, output.coordinates + voxel * runs.cells.ndim);
  }
};

template <class T>
struct FillSlots {
  const T* points;
  int columns, max_points;
  const int32_t *order, *heads, *counts;
  T* voxels;

  SPCONV_HD void operator()(int64_t voxel, int slot) const {
    T* const target = voxels + (voxel * max_points + slot) * columns;
    if (slot < counts[voxel]) {
      const T* const source = points + int64_t{order[heads[voxel] + slot]} * columns;
      for (int column = 0; column < columns; ++column) target[column] = source[column];
    } else {
      for (int column = 0; column < columns; ++column) target[column] = T{};
    }
  }
};

template <class T>
struct PadWithMean {
  int columns, max_points;
  const int32_t* counts;
  T* voxels;

  SPCONV_HD void operator()(int64_t voxel, int column) const {
    T* const values = voxels + voxel * max_points * columns + column;
    const int count = counts[voxel];
    Wide<T> sum = 0;
    for (int64_t slot = 0; slot < count; ++slot) sum += widen(values[slot * columns]);
    const T mean(sum / static_cast<Wide<T>>(count));
    for (int64_t slot = count; slot < max_points; ++slot) values[slot * columns] = mean;
  }
};

// Where a cloud's voxels begin, among all that were opened and among those that are kept.
struct CloudStart {
  int32_t opened, kept;
};

struct LimitClouds {
  const int32_t* opened;
  VoxelMeans means;
  CloudStart* starts;
  int32_t* count;

  SPCONV_HD void operator()(int64_t /*only*/) const {
    CloudStart start{0, 0};
    int64_t end = 0;
    for (int cloud = 0; cloud < means.batch_size; ++cloud) {
      starts[cloud] = start;
      if (means.ends[cloud] <= end) continue;
      end = means.ends[cloud] < means.points.rows ? means.ends[cloud] : means.points.rows;
      const int32_t own = opened[end - 1] - start.opened;
      start = {start.opened + own, start.kept + (own < means.max_voxels ? own : means.max_voxels)};
    }
    *count = start.kept;
  }
};

template <class T>
struct WriteMeans {
  Runs runs;
  const int32_t* opened;
  const CloudStart* starts;  // null without a limit
  VoxelMeans means;
  void* features;
  int32_t *indices, *count;

  SPCONV_HD void operator()(int64_t head, int column) const {
    if (head == 0 && column == 0 && starts == nullptr) *count = opened[runs.count - 1];
    if (!runs.is_head(head)) return;
    const uint64_t key = runs.keys[head];
    int64_t voxel = opened[runs.order[head]] - 1;
    if (starts != nullptr) {
      const CloudStart start = starts[key / (runs.cells.volume / runs.cells.batch_size)];
      if (voxel - start.opened >= means.max_voxels) return;
      voxel += start.kept - start.opened;
    }
    if (voxel >= means.capacity) return;

    const int columns = means.points.columns;
    const int64_t end =
        means.max_points == 0 || runs.count - head < means.max_points ? runs.count : head + means.max_points;
    Wide<T> sum = 0;
    int64_t i = head;
    for (; i < end && runs.keys[i] == key; ++i) {
      sum += widen(static_cast<const T*>(means.points.data)[int64_t{runs.order[i]} * columns + column]);
    }
    store_as(features, means.dtype, voxel * columns + column, sum / static_cast<Wide<T>>(i - head));
    int32_t* const row = indices + voxel * (1 + runs.cells.ndim);
    if (column == 0) *row = runs.cells.decode(key, row + 1);
  }
};

// Fills the three arrays that Voxelization describes.
void group_points(const Context& context, const VoxelGrid& grid, const Cells& cells, const Points& points,
                  const int32_t* ends, Buffer<uint64_t>& keys, Buffer<int32_t>& order, Buffer<int32_t>& opened) {
  require(points.columns >= cells.ndim, "points need at least ", cells.ndim, " columns, but have ", points.columns);
  require(points.rows >= 0 && points.rows <= kMaxRows, "at most ", kMaxRows, " points are supported, not ",
          points.rows);
  require_array("points", points.data, points.rows);
  if (points.rows == 0) return;

  Buffer<int32_t> raised;
  if (cells.batch_size > 1) {
    raised = Buffer<int32_t>(context, cells.batch_size);
    for_each(context, 1, RaiseEnds{ends, cells.batch_size, raised.on(context)});
    ends = raised.on(context);
  }
  keys = Buffer<uint64_t>(context, points.rows);
  order = Buffer<int32_t>(context, points.rows);
  with_type(points.dtype, [&](auto element) {
    using T = decltype(element);
    FindCells<T> body{
        cells, {}, {}, static_cast<const T*>(points.data), points.columns, ends, keys.on(context), order.on(context)};
    std::copy(grid.low.begin(), grid.low.end(), body.low);
    std::copy(grid.voxel_size.begin(), grid.voxel_size.end(), body.size);
    for_each(context, points.rows, body);
  });
  sort_pairs(context, keys, order, points.rows, bit_width(cells.volume));

  opened = Buffer<int32_t>(context, points.rows);
  for_each(context, points.rows,
           MarkOpeners{{cells, keys.on(context), order.on(context), points.rows}, opened.on(context)});
  inclusive_sum(context, opened.on(context), points.rows);
}

}  // namespace
}  // namespace detail

using detail::require;

std::vector<int64_t> VoxelGrid::shape() const {
  const size_t ndim = voxel_size.size();
  require(ndim >= 1 && ndim <= kMaxDims, "the voxel size must have 1 to ", kMaxDims, " axes, but has ", ndim);
  require(low.size() == ndim && high.size() == ndim, "a voxel size with ", ndim, " axes needs a range of ", 2 * ndim,
          " values, but it has ", low.size() + high.size());
  std::vector<int64_t> result;
  int64_t volume = 1;
  for (size_t axis = 0; axis < ndim; ++axis) {
    require(voxel_size[axis] > 0, "the voxel size must be positive, but is ", voxel_size[axis], " on axis ", axis);
    const float cells = std::nearbyint((high[axis] - low[axis]) / voxel_size[axis]);
    require(cells >= 1 && cells < 0x1p31F, "the range [", low[axis], ", ", high[axis], "] on axis ", axis, " holds ",
            cells, " voxels of size ", voxel_size[axis], "; it must hold 1 to 2^31 - 1");
    result.push_back(static_cast<int64_t>(cells));
    require(volume <= std::numeric_limits<int64_t>::max() / result.back(), "the grid must have fewer than 2^63 voxels");
    volume *= result.back();
  }
  return result;
}

Voxelization::Voxelization(const Context& context, const VoxelGrid& grid, const Points& points, int64_t max_voxels)
    : points_(points), shape_(grid.shape()) {
  require(max_voxels >= 0, "the voxel limit must not be negative, but is ", max_voxels);
  detail::group_points(context, grid, detail::Cells(shape_), points, nullptr, keys_, order_, opened_);
  if (points.rows == 0) return;
  int32_t total = 0;
  detail::copy_to_host(context, &total, opened_.on(context) + points.rows - 1, sizeof(total));
  voxels_ = std::min<int64_t>(total, max_voxels);
}

void Voxelization::write(const Context& context, const Output& output) const {
  require(output.max_points >= 1, "a voxel must have room for at least one point, not ", output.max_points);
  detail::require_array("voxels", output.voxels, voxels_);
  detail::require_array("coordinates", output.coordinates, voxels_);
  detail::require_array("counts", output.counts, voxels_);
  if (points_.rows == 0) return;
  const Buffer<int32_t> heads(context, voxels_);
  const detail::Runs runs{detail::Cells(shape_), keys_.on(context), order_.on(context), points_.rows};
  detail::for_each(context, runs.count,
                   detail::DescribeVoxels{runs, opened_.on(context), voxels_, output, heads.on(context)});
  detail::with_type(points_.dtype, [&](auto element) {
    using T = decltype(element);
    auto* const voxels = static_cast<T*>(output.voxels);
    detail::for_each_cell(context, voxels_, output.max_points,
                          detail::FillSlots<T>{static_cast<const T*>(points_.data), points_.columns, output.max_points,
                                               runs.order, heads.on(context), output.counts, voxels});
    if (!output.pad_with_mean) return;
    detail::for_each_cell(context, voxels_, points_.columns,
                          detail::PadWithMean<T>{points_.columns, output.max_points, output.counts, voxels});
  });
}

void voxel_means(const Context& context, const VoxelGrid& grid, const VoxelMeans& means, void* features,
                 int32_t* indices, int32_t* count) {
  const std::vector<int64_t> shape = grid.shape();
  Grid{means.batch_size, shape}.validate();
  require(means.ends != nullptr && count != nullptr, "voxel means need the ends of the clouds, and room for a count");
  require(means.max_points >= 0, "max_points must not be negative, but is ", means.max_points);
  require(means.max_voxels >= 0, "max_voxels must not be negative, but is ", means.max_voxels);
  require(means.capacity >= 0, "the capacity must not be negative, but is ", means.capacity);
  detail::require_array("features", features, means.capacity);
  detail::require_array("indices", indices, means.capacity);
  const Points& points = means.points;
  const detail::Cells cells(shape, means.batch_size);
  Buffer<uint64_t> keys;
  Buffer<int32_t> order;
  Buffer<int32_t> opened;
  detail::group_points(context, grid, cells, points, means.ends, keys, order, opened);
  if (points.rows == 0) return detail::fill_bytes(context, count, 0, sizeof(*count));
  const detail::Runs runs{cells, keys.on(context), order.on(context), points.rows};
  Buffer<detail::CloudStart> starts;
  if (means.max_voxels > 0) {
    starts = {context, means.batch_size};
    detail::for_each(context, 1, detail::LimitClouds{opened.on(context), means, starts.on(context), count});
  }
  detail::with_type(points.dtype, [&](auto element) {
    detail::for_each_cell(context, points.rows, points.columns,
                          detail::WriteMeans<decltype(element)>{runs, opened.on(context), starts.on(context), means,
                                                                features, indices, count});
  });
}

}  // namespace spconv
