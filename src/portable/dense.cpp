// A site's key is its position in the dense array, so each thread asks the index what belongs in its part of the array.
#include "spconv/dense.h"

#include "bytes.h"
#include "portable/for_each.h"
#include "portable/packs.h"
#include "portable/site_index.h"
#include "require.h"

namespace spconv {
namespace detail {
namespace {

// Part of a row of features, or zeros for row -1.
template <int N, class T>
SPCONV_HD Pack<T, N> load_or_zero(const T* features, int64_t row, int channels, int channel) {
  if (row < 0) return {};
  return *reinterpret_cast<const Pack<T, N>*>(features + row * channels + channel);
}

// Channels that one thread writes for each lookup in the index.
constexpr int kChannelGroup = 16;

// Reads packs of kChannels from the rows of kPositions adjacent sites, and writes them transposed. Absent sites take
// the same path, so that a warp's stores stay whole.
template <class T, int kPositions, int kChannels>
struct WriteChannelsFirst {
  SiteIndex index;
  int64_t volume;  // a multiple of kPositions
  int channels;    // a multiple of kChannels
  const T* features;
  T* array;

  SPCONV_HD void operator()(int64_t run, int group) const {
    const int64_t key = run * kPositions;
    const Node leaf = index.leaf(key);
    int32_t rows[kPositions];
    SPCONV_UNROLL
    for (int p = 0; p < kPositions; ++p) rows[p] = index.row(leaf, key + p);

    T* const target = array + key / volume * channels * volume + key % volume;
    const int begin = group * kChannelGroup, end = channels - begin < kChannelGroup ? channels : begin + kChannelGroup;
    for (int channel = begin; channel < end; channel += kChannels) {
      Pack<T, kChannels> in[kPositions];
      SPCONV_UNROLL
      for (int p = 0; p < kPositions; ++p) in[p] = load_or_zero<kChannels>(features, rows[p], channels, channel);
      SPCONV_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        Pack<T, kPositions> out;
        SPCONV_UNROLL
        for (int p = 0; p < kPositions; ++p) out.values[p] = in[p].values[c];
        *reinterpret_cast<Pack<T, kPositions>*>(target + (channel + c) * volume) = out;
      }
    }
  }
};

// Positions that one thread writes for each lookup in the index.
constexpr int kPositionGroup = 4;

template <class T, int kChannels>
struct WriteChannelsLast {
  SiteIndex index;
  int64_t positions;
  int channels;
  const T* features;
  T* array;

  SPCONV_HD void operator()(int64_t run, int column) const {
    const Node leaf = index.leaf(run * kPositionGroup);
    const int channel = column * kChannels;
    SPCONV_UNROLL
    for (int p = 0; p < kPositionGroup; ++p) {
      const int64_t key = run * kPositionGroup + p;
      if (key >= positions) return;
      *reinterpret_cast<Pack<T, kChannels>*>(array + key * channels + channel) =
          load_or_zero<kChannels>(features, index.row(leaf, key), channels, channel);
    }
  }
};

// Where a row's site lies in a strided array. Axis 0 is the batch.
struct Placement {
  const int32_t* coordinates;
  int axes;
  int64_t sizes[1 + kMaxDims], strides[1 + kMaxDims], channel_stride;
  bool has_duplicates;
  SiteIndex index;

  // The offset of the row's first channel, or -1 if it is outside the grid or an earlier row stands for its site.
  SPCONV_HD int64_t offset(int64_t row) const {
    int64_t key = 0, offset = 0;
    SPCONV_UNROLL
    for (int axis = 0; axis <= kMaxDims; ++axis) {
      if (axis >= axes) break;
      const int32_t coordinate = coordinates[row * axes + axis];
      if (coordinate < 0 || coordinate >= sizes[axis]) return -1;
      key = key * sizes[axis] + coordinate;
      offset += coordinate * strides[axis];
    }
    return has_duplicates && index.row(key) != row ? -1 : offset;
  }
};

template <class T, int kChannels>
struct ReadRows {
  Placement placement;
  int channels;
  const T* array;
  T* features;

  SPCONV_HD void operator()(int64_t row, int column) const {
    const int64_t offset = placement.offset(row);
    const int channel = column * kChannels;
    Pack<T, kChannels> pack = {};
    if (offset >= 0) {
      SPCONV_UNROLL
      for (int c = 0; c < kChannels; ++c) pack.values[c] = array[offset + (channel + c) * placement.channel_stride];
    }
    *reinterpret_cast<Pack<T, kChannels>*>(features + row * channels + channel) = pack;
  }
};

// Calls body(element, pack length) with an unsigned type of the element's size.
template <class Body>
void with_channel_pack(const Dense& dense, Body&& body) {
  const auto with_element = [&](auto element) {
    with_pack<decltype(element)>(dense.channels, [&](auto length) { body(element, length); });
  };
  switch (dense.element_bytes) {
    case 1:
      return with_element(uint8_t{});
    case 2:
      return with_element(uint16_t{});
    case 4:
      return with_element(uint32_t{});
    default:
      return with_element(uint64_t{});
  }
}

const Sites& checked_sites(const Context& context, const Dense& dense, const void* features) {
  require(dense.sites != nullptr, "a dense array needs sites");
  require(dense.sites->device() == context.device(), "the sites are on another device than the context");
  require(dense.channels >= 0, "the channel count must not be negative, but is ", dense.channels);
  const int bytes = dense.element_bytes;
  require(bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8, "elements must have 1, 2, 4 or 8 bytes, not ", bytes);
  require_aligned_array("features", features, dense.sites->rows() * dense.channels);
  dense.sites->validate();
  return *dense.sites;
}

template <class T, int kChannels>
void write(const Context& context, const Dense& dense, const T* features, T* array) {
  const SiteIndex index = dense.sites->index(context);
  const int64_t volume = dense.sites->grid().volume(), positions = dense.sites->grid().batch_size * volume;
  if (dense.layout == DenseLayout::kChannelsLast) {
    return for_each_cell(context, ceil_div(positions, kPositionGroup), dense.channels / kChannels,
                         WriteChannelsLast<T, kChannels>{index, positions, dense.channels, features, array});
  }
  with_pack<T>(volume, [&](auto length) {
    constexpr int kPositions = decltype(length)::value;
    for_each_layer(context, positions / kPositions, ceil_div(dense.channels, kChannelGroup),
                   WriteChannelsFirst<T, kPositions, kChannels>{index, volume, dense.channels, features, array});
  });
}

}  // namespace
}  // namespace detail

void to_dense(const Context& context, const Dense& dense, const void* features, void* array) {
  const Sites& sites = detail::checked_sites(context, dense, features);
  detail::require_aligned_array("array", array, dense.channels);
  if (sites.rows() == 0) {
    const int64_t elements = sites.grid().batch_size * sites.grid().volume() * dense.channels;
    return detail::fill_bytes(context, array, 0, elements * dense.element_bytes);
  }
  detail::with_channel_pack(dense, [&](auto element, auto length) {
    using T = decltype(element);
    detail::write<T, decltype(length)::value>(context, dense, static_cast<const T*>(features), static_cast<T*>(array));
  });
}

void from_dense(const Context& context, const Dense& dense, const void* array, const std::vector<int64_t>& strides,
                void* features) {
  const Sites& sites = detail::checked_sites(context, dense, features);
  detail::require_array("array", array, sites.rows() * dense.channels);
  const int ndim = sites.grid().ndim();
  detail::require(static_cast<int>(strides.size()) == ndim + 2, "expected ", ndim + 2, " strides, got ",
                  strides.size());
  detail::require(*std::min_element(strides.begin(), strides.end()) >= 0, "strides must not be negative");

  const bool channels_first = dense.layout == DenseLayout::kChannelsFirst;
  detail::Placement placement = {};
  placement.coordinates = sites.coordinates(context);
  placement.axes = 1 + ndim;
  placement.sizes[0] = sites.grid().batch_size;
  placement.strides[0] = strides[0];
  for (int axis = 0; axis < ndim; ++axis) {
    placement.sizes[1 + axis] = sites.grid().shape[axis];
    placement.strides[1 + axis] = strides[axis + (channels_first ? 2 : 1)];
  }
  placement.channel_stride = channels_first ? strides[1] : strides.back();
  placement.has_duplicates = sites.has_duplicates();
  placement.index = sites.index(context);

  detail::with_channel_pack(dense, [&](auto element, auto length) {
    using T = decltype(element);
    constexpr int kChannels = decltype(length)::value;
    const detail::ReadRows<T, kChannels> body{placement, dense.channels, static_cast<const T*>(array),
                                              static_cast<T*>(features)};
    // Adjacent threads follow whichever of channels and sites is adjacent in the array.
    if (placement.channel_stride <= 1) {
      detail::for_each_cell(context, sites.rows(), dense.channels / kChannels, body);
    } else {
      detail::for_each_layer(context, sites.rows(), dense.channels / kChannels, body);
    }
  });
}

}  // namespace spconv
