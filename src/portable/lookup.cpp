#include "spconv/lookup.h"

#include <algorithm>

#include "bytes.h"
#include "portable/for_each.h"
#include "portable/rows.h"
#include "portable/scalar.h"
#include "portable/site_index.h"
#include "portable/sort.h"
#include "portable/window.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
constexpr int kOutside = -2;  // and so is the coordinate after it

// A whole number as a coordinate. Those that int cannot hold lie outside every grid.
template <class Number>
SPCONV_HD int coordinate_of(Number value) {
  return value >= -1 && value < INT32_MAX ? static_cast<int>(value) : kOutside;
}

struct Finder {
  Space space;
  SiteIndex index;

  Finder(const Context& context, const Sites& sites) : space(sites.grid()), index(sites.index(context)) {
    require(context.device() == sites.device(), "the sites are on device ", sites.device(), ", the context on ",
            context.device());
  }

  SPCONV_HD int32_t row(const Site& site) const { return space.holds(site) ? index.row(space.key(site)) : -1; }
};

template <class Integer>
struct FindRow {
  Finder finder;
  const Integer* indices;
  int32_t* rows;

  SPCONV_HD void operator()(int64_t i) const {
    const Integer* values = indices + i * (1 + finder.space.ndim);
    Site site{coordinate_of(values[0]), {}};
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      const int column = finder.space.column(axis);
      site.at[axis] = column > 0 ? coordinate_of(values[column]) : 0;
    }
    rows[i] = finder.row(site);
  }
};

struct FindSample {
  Finder finder;
  const int32_t* coordinates;
  Rows rows;
  int32_t *samples, *members;

  SPCONV_HD void operator()(int64_t row) const {
    const Site site = row < rows.given() ? finder.space.load(coordinates, row) : Site{-1, {}};
    samples[row] = site.batch >= 0 && site.batch < finder.space.batch_size ? site.batch : -1;
    members[row] = finder.row(site) == row ? site.batch : -1;
  }
};

struct PositionReader {
  Finder finder;
  const double* data;
  int64_t count;
  int32_t* first_bad;
  double stride[kMaxDims] = {1, 1, 1, 1};

  PositionReader(const Context& context, const Sites& sites, const Positions& positions)
      : finder(context, sites), data(positions.data), count(positions.count), first_bad(positions.first_bad) {
    const int ndim = finder.space.ndim;
    require(count >= 0 && count <= kMaxRows, "there are ", count, " positions; the limit is ", kMaxRows);
    require(static_cast<int>(positions.stride.size()) == ndim &&
                *std::min_element(positions.stride.begin(), positions.stride.end()) >= 1,
            "positions need a stride of at least 1 for each of the ", ndim, " axes");
    require_array("positions", data, count);
    require_array("first_bad", first_bad, 1);
    std::copy(positions.stride.begin(), positions.stride.end(), stride + kMaxDims - ndim);
    fill_bytes(context, first_bad, 0xff, sizeof(int32_t));
  }

  // The site that holds the position less `shift` cells, and how far into it that lies.
  SPCONV_HD Site read(int64_t i, double shift, double (&beyond)[kMaxDims]) const {
    const double* values = data + i * (1 + finder.space.ndim);
    bool good = values[0] >= 0 && values[0] < finder.space.batch_size && values[0] == std::floor(values[0]);
    Site site{};
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      const int column = finder.space.column(axis);
      const double place = column > 0 ? values[column] / stride[axis] - shift : 0;
      good = good && std::isfinite(place);
      site.at[axis] = coordinate_of(std::floor(place));
      beyond[axis] = place - std::floor(place);
    }
    if (!good) atomic_first_row(first_bad, static_cast<int32_t>(i));
    site.batch = good ? static_cast<int>(values[0]) : -1;
    return site;
  }
};

struct FindHolder {
  PositionReader reader;
  int32_t* rows;

  SPCONV_HD void operator()(int64_t i) const {
    double beyond[kMaxDims];
    rows[i] = reader.finder.row(reader.read(i, 0, beyond));
  }
};

struct FindCorners {
  PositionReader reader;
  bool normalize;
  int32_t* rows;
  DType dtype;
  void* weights;

  SPCONV_HD static int is_upper(int corner, int axis) { return corner >> (kMaxDims - 1 - axis) & 1; }

  SPCONV_HD static double weight(int corner, const double (&beyond)[kMaxDims]) {
    double product = 1;
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) product *= is_upper(corner, axis) ? beyond[axis] : 1 - beyond[axis];
    return product;
  }

  SPCONV_HD void operator()(int64_t i) const {
    double beyond[kMaxDims];
    const Site lowest = reader.read(i, 0.5, beyond);
    const int corners = 1 << reader.finder.space.ndim;
    double total = 0;
    for (int corner = 0; corner < corners; ++corner) {
      Site site = lowest;
      SPCONV_UNROLL
      for (int axis = 0; axis < kMaxDims; ++axis) site.at[axis] += is_upper(corner, axis);
      const int32_t row = rows[corner * reader.count + i] = reader.finder.row(site);
      if (normalize && row >= 0) total += weight(corner, beyond);
    }
    for (int corner = 0; corner < corners; ++corner) {
      const double own = weight(corner, beyond);
      store_as(weights, dtype, corner * reader.count + i, total > 0 ? own / total : own);
    }
  }
};

struct PlacePoint {
  const void* points;
  DType dtype;
  int ndim;
  const int32_t* ends;
  int clouds;
  double* positions;
  int32_t* indices;
  double origin[kMaxDims] = {};

  SPCONV_HD void operator()(int64_t point) const {
    double* position = positions + point * (1 + ndim);
    int32_t* site = indices + point * (1 + ndim);
    double given[kMaxDims];
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      given[axis] = axis < ndim ? load_as<double>(points, dtype, point * ndim + axis) : 0;
    }
    position[0] = site[0] = static_cast<int32_t>(count_below(ends, clouds, point + 1));
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) {
      if (axis >= ndim) break;
      const double cell = std::floor(given[axis]) - origin[axis];
      const double place = given[axis] - origin[axis];
      position[1 + axis] = std::floor(place) <= cell ? place : place - 0x1p-20;
      site[1 + axis] = cell >= INT32_MIN && cell <= INT32_MAX ? static_cast<int32_t>(cell) : -1;
    }
  }
};
}  // namespace

void find_rows(const Context& context, const Sites& sites, const void* indices, IndexType type, int64_t count,
               int32_t* rows) {
  require(count >= 0, "cannot find ", count, " rows");
  require_array("indices", indices, count);
  require_array("rows", rows, count);
  const Finder finder(context, sites);
  type == IndexType::kInt64
      ? for_each(context, count, FindRow<int64_t>{finder, static_cast<const int64_t*>(indices), rows})
      : for_each(context, count, FindRow<int32_t>{finder, static_cast<const int32_t*>(indices), rows});
}

void find_samples(const Context& context, const Sites& sites, int32_t* samples, int32_t* members) {
  require_array("samples", samples, sites.rows());
  require_array("members", members, sites.rows());
  const Rows rows{sites.rows(), sites.count().on(context)};
  for_each(context, sites.rows(), FindSample{{context, sites}, sites.coordinates(context), rows, samples, members});
}

void find_holders(const Context& context, const Sites& sites, const Positions& positions, int32_t* rows) {
  require_array("rows", rows, positions.count);
  for_each(context, positions.count, FindHolder{{context, sites, positions}, rows});
}

void find_corners(const Context& context, const Sites& sites, const Positions& positions, bool normalize, int32_t* rows,
                  DType dtype, void* weights) {
  require_array("rows", rows, positions.count);
  require_array("weights", weights, positions.count);
  for_each(context, positions.count, FindCorners{{context, sites, positions}, normalize, rows, dtype, weights});
}

void place_points(const Context& context, const Clouds& clouds, double* positions, int32_t* indices) {
  const auto ndim = static_cast<int>(clouds.origin.size());
  const auto count = static_cast<int>(clouds.ends.size());
  require(ndim >= 1 && ndim <= kMaxDims, "points have 1 to ", kMaxDims, " axes, not ", ndim);
  require(count >= 1 && clouds.ends.front() >= 0 && std::is_sorted(clouds.ends.begin(), clouds.ends.end()),
          "there must be a cloud, and the ends of the clouds must ascend from 0");
  const int64_t points = clouds.ends.back();
  require_array("points", clouds.points, points);
  require_array("positions", positions, points);
  require_array("indices", indices, points);
  const Buffer<int32_t> ends(context, count);
  write_integers(context, clouds.ends, ends.on(context));
  PlacePoint body{clouds.points, clouds.dtype, ndim, ends.on(context), count, positions, indices};
  std::copy(clouds.origin.begin(), clouds.origin.end(), body.origin);
  for_each(context, points, body);
}

}  // namespace spconv
