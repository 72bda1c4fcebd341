#include "spconv/interop.h"

#include <limits>

#include "bytes.h"
#include "portable/for_each.h"
#include "portable/scalar.h"
#include "require.h"
#include "spconv/geometry.h"

namespace spconv {

using namespace detail;

namespace {
constexpr int kMaxColumns = 1 + kMaxDims;

// Each is a minimum of unsigned words, so that one fill starts them all and one atomic serves them all.
struct ColumnBounds {
  static constexpr uint32_t kSign = 1U << 31;

  uint32_t lowest;   // with the sign bit flipped
  uint32_t highest;  // the same, inverted
  uint32_t aligned;
};

SPCONV_HD void lower_to(uint32_t& target, uint32_t value) {
  atomic_first_row(reinterpret_cast<int32_t*>(&target), static_cast<int32_t>(value));
}

struct FindBounds {
  static constexpr int kRowsEach = 32;  // few enough callers that their atomics do not queue

  const int32_t* coordinates;
  int64_t rows, callers;
  int columns;
  ColumnBounds* bounds;
  int unit[kMaxColumns] = {};

  SPCONV_HD void operator()(int64_t caller, int column) const {
    ColumnBounds own{~0U, ~0U, 1};
    const int step = unit[column];
    int32_t values[kRowsEach];
    SPCONV_UNROLL
    for (int i = 0; i < kRowsEach; ++i) {
      const int64_t row = caller + i * callers;
      values[i] = coordinates[(row < rows ? row : caller) * columns + column];
    }
    SPCONV_UNROLL
    for (const int32_t value : values) {
      const uint32_t ordered = static_cast<uint32_t>(value) ^ ColumnBounds::kSign;
      own.lowest = ordered < own.lowest ? ordered : own.lowest;
      own.highest = ~ordered < own.highest ? ~ordered : own.highest;
      if (step != 1 && value % step != 0) own.aligned = 0;
    }
    lower_to(bounds[column].lowest, own.lowest);
    lower_to(bounds[column].highest, own.highest);
    if (own.aligned == 0) lower_to(bounds[column].aligned, 0);
  }
};

struct Place {
  const int32_t* from;
  int32_t* to;
  int columns;
  bool gives_indices, sample_last;
  int64_t origin[kMaxColumns] = {}, unit[kMaxColumns] = {};

  SPCONV_HD void operator()(int64_t row) const {
    SPCONV_UNROLL
    for (int column = 0; column < kMaxColumns; ++column) {
      if (column >= columns) break;
      const int theirs = !sample_last ? column : column == 0 ? columns - 1 : column - 1;
      int64_t value = from[row * columns + (gives_indices ? theirs : column)];
      if (!gives_indices) {
        value = origin[column] + unit[column] * value;
      } else if (value -= origin[column]; unit[column] != 1) {
        value /= unit[column];
      }
      to[row * columns + (gives_indices ? column : theirs)] = static_cast<int32_t>(value);
    }
  }
};

// Each call turns a tile of kTile input channels by kTile output channels.
template <class From, class To, int kTile>
struct TransposeTile {
  const From* from;
  To* to;
  bool gives_weight;
  int taps, in_channels, out_channels;
  int sizes[kMaxDims] = {1, 1, 1, 1};

  SPCONV_HD void operator()(int64_t run, int out_tile) const {
    const unsigned runs = in_channels / kTile;
    const unsigned kernel_tap = static_cast<unsigned>(run) / runs;
    const unsigned in = static_cast<unsigned>(run) % runs * kTile;
    unsigned tap = 0;
    unsigned rest = kernel_tap;
    SPCONV_UNROLL
    for (const unsigned size : sizes) {
      tap = tap * size + rest % size;
      rest /= size;
    }
    const int64_t out = int64_t{out_tile} * kTile;
    const int64_t in_kernel = (int64_t{kernel_tap} * in_channels + in) * out_channels + out;
    const int64_t in_weight = (out * taps + tap) * in_channels + in;
    const int64_t weight_pitch = int64_t{taps} * in_channels;
    const From* source = from + (gives_weight ? in_kernel : in_weight);
    To* target = to + (gives_weight ? in_weight : in_kernel);

    Pack<From, kTile> lines[kTile];
    SPCONV_UNROLL
    for (int i = 0; i < kTile; ++i) {
      lines[i] = *reinterpret_cast<const Pack<From, kTile>*>(source + i * (gives_weight ? out_channels : weight_pitch));
    }
    SPCONV_UNROLL
    for (int i = 0; i < kTile; ++i) {
      Pack<To, kTile> line;
      SPCONV_UNROLL
      for (int j = 0; j < kTile; ++j) line.values[j] = To(widen(lines[j].values[i]));
      *reinterpret_cast<Pack<To, kTile>*>(target + i * (gives_weight ? weight_pitch : out_channels)) = line;
    }
  }
};

template <class From, class To, int kTile = 16 / std::max(sizeof(From), sizeof(To))>
void transpose(const Context& context, const KernelShape& shape, bool gives_weight, const void* from, void* to) {
  if constexpr (kTile > 1) {
    if ((shape.in_channels | shape.out_channels) % kTile != 0) {
      return transpose<From, To, 1>(context, shape, gives_weight, from, to);
    }
  }
  TransposeTile<From, To, kTile> body{
      static_cast<const From*>(from), static_cast<To*>(to), gives_weight, 1, shape.in_channels, shape.out_channels};
  for (size_t axis = 0; axis < shape.sizes.size(); ++axis)
    body.taps *= body.sizes[axis] = static_cast<int>(shape.sizes[axis]);
  for_each_cell(context, int64_t{body.taps} * (shape.in_channels / kTile), shape.out_channels / kTile, body);
}

void validate(const KernelShape& shape, const void* kernel, const void* weight) {
  require(!shape.sizes.empty() && shape.sizes.size() <= kMaxDims, "a kernel has 1 to ", kMaxDims, " axes");
  int64_t taps = 1;
  for (const int64_t size : shape.sizes) {
    require(size >= 1 && size <= kMaxTaps && (taps *= size) <= kMaxTaps, "a kernel has 1 to ", kMaxTaps, " taps");
  }
  require(shape.in_channels >= 1 && shape.out_channels >= 1 && taps * shape.in_channels <= kMaxRows, "a kernel of ",
          taps, " taps cannot have ", shape.in_channels, " input and ", shape.out_channels, " output channels");
  require_aligned_array("kernel", kernel, 1);
  require_aligned_array("weight", weight, 1);
}

int checked_columns(const std::vector<int64_t>& units, const int32_t* values, int64_t rows) {
  require(!units.empty() && units.size() <= kMaxColumns, "coordinates have 1 to ", kMaxColumns, " columns, not ",
          units.size());
  for (const int64_t unit : units) {
    require(unit >= 1 && unit <= std::numeric_limits<int32_t>::max(), "a unit must be from 1 to 2^31 - 1, not ", unit);
  }
  require(rows >= 0 && rows <= kMaxRows, "coordinates have ", rows, " rows; the limit is ", kMaxRows);
  require_array("coordinates", values, rows);
  return static_cast<int>(units.size());
}

void place(const Context& context, const Placement& placement, bool gives_indices, const int32_t* from, int64_t rows,
           int32_t* to) {
  Place body{from, to, checked_columns(placement.unit, from, rows), gives_indices, placement.sample_last};
  require(placement.origin.size() == placement.unit.size(), "a placement needs an origin for each unit");
  require_array("the result", to, rows);
  std::copy(placement.origin.begin(), placement.origin.end(), body.origin);
  std::copy(placement.unit.begin(), placement.unit.end(), body.unit);
  for_each(context, rows, body);
}
}  // namespace

Bounds bounds_of(const Context& context, const int32_t* coordinates, int64_t rows, const std::vector<int64_t>& units) {
  const int columns = checked_columns(units, coordinates, rows);
  Bounds bounds{std::vector<int64_t>(columns), std::vector<int64_t>(columns), std::vector<bool>(columns, true)};
  if (rows == 0) return bounds;

  const Buffer<ColumnBounds> found(context, columns);
  const size_t bytes = columns * sizeof(ColumnBounds);
  fill_bytes(context, found.on(context), 0xFF, bytes);
  FindBounds body{coordinates, rows, ceil_div(rows, FindBounds::kRowsEach), columns, found.on(context)};
  std::copy(units.begin(), units.end(), body.unit);
  for_each_cell(context, body.callers, columns, body);

  ColumnBounds words[kMaxColumns];
  copy_to_host(context, words, found.on(context), bytes);
  for (int column = 0; column < columns; ++column) {
    bounds.lowest[column] = static_cast<int32_t>(words[column].lowest ^ ColumnBounds::kSign);
    bounds.highest[column] = static_cast<int32_t>(~words[column].highest ^ ColumnBounds::kSign);
    bounds.aligned[column] = words[column].aligned != 0;
  }
  return bounds;
}

void to_indices(const Context& context, const Placement& placement, const int32_t* coordinates, int64_t rows,
                int32_t* indices) {
  place(context, placement, true, coordinates, rows, indices);
}

void to_coordinates(const Context& context, const Placement& placement, const int32_t* indices, int64_t rows,
                    int32_t* coordinates) {
  place(context, placement, false, indices, rows, coordinates);
}

void weight_from_kernel(const Context& context, const KernelShape& shape, const void* kernel, DType kernel_dtype,
                        void* weight, DType weight_dtype) {
  validate(shape, kernel, weight);
  require(kernel_dtype == weight_dtype || kernel_dtype == DType::kFloat32,
          "the kernel must have the weight's dtype, or be fp32");
  with_type(weight_dtype, [&](auto element) {
    using T = decltype(element);
    kernel_dtype == weight_dtype ? transpose<T, T>(context, shape, true, kernel, weight)
                                 : transpose<float, T>(context, shape, true, kernel, weight);
  });
}

void kernel_from_weight(const Context& context, const KernelShape& shape, const void* weight, void* kernel,
                        DType dtype) {
  validate(shape, kernel, weight);
  with_type(dtype, [&](auto element) {
    transpose<decltype(element), decltype(element)>(context, shape, false, weight, kernel);
  });
}

}  // namespace spconv
