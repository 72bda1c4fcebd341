#include "spconv/onto.h"

#include <limits>

#include "implied.h"
#include "portable/for_each.h"
#include "portable/site_index.h"
#include "portable/window.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
// With these limits a position fits 64 bits.
constexpr int64_t kMaxFactor = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxShift = int64_t{1} << 60;

// The rows that ask. If they are sites, only one in their grid that stands for its site reads anything.
struct Readers {
  const int32_t* coordinates;
  Rows rows;
  Space space;
  bool are_sites = false;
  SiteIndex index{};  // without nodes if no two share a site

  SPCONV_HD bool load(int64_t row, Site& site) const {
    if (row >= rows.in_use()) return false;
    site = space.load(coordinates, row);
    if (are_sites && !space.holds(site)) return false;
    return index.nodes == nullptr || index.row(space.key(site)) == row;
  }
};

struct ReadTap {
  struct Axis {
    int kernel = 1, scale = 1, step = 0, divisor = 1;
    int64_t shift = 0;
  };

  Readers readers;
  Space space;
  SiteIndex index;
  int64_t pitch;
  int32_t* entries;
  Axis axes[kMaxDims] = {};

  SPCONV_HD void operator()(int64_t row, int tap) const { entries[tap * pitch + row] = source(row, tap); }

  SPCONV_HD int32_t source(int64_t row, int tap) const {
    Site site;
    if (!readers.load(row, site) || site.batch < 0 || site.batch >= space.batch_size) return -1;
    SPCONV_UNROLL
    for (int i = kMaxDims - 1; i >= 0; --i) {
      const Axis& axis = axes[i];
      int64_t at = int64_t{site.at[i]} * axis.scale + axis.shift + int64_t{tap % axis.kernel} * axis.step;
      tap /= axis.kernel;
      if (axis.divisor != 1) {
        if (at % axis.divisor != 0) return -1;
        at /= axis.divisor;
      }
      if (at < 0 || at >= space.size[i]) return -1;
      site.at[i] = static_cast<int>(at);
    }
    return index.row(space.key(site));
  }
};

void read_taps(const Context& context, const Sites& sites, const Readers& readers, const std::vector<Stencil>& stencils,
               int64_t pitch, int32_t* entries) {
  const int ndim = sites.grid().ndim();
  for (const Stencil& stencil : stencils) {
    ReadTap read{readers, Space(sites.grid()), sites.index(context), pitch, entries};
    int taps = 1;
    for (int i = 0; i < ndim; ++i) {
      read.axes[kMaxDims - ndim + i] = {static_cast<int>(stencil.kernel[i]), static_cast<int>(stencil.scale[i]),
                                        static_cast<int>(stencil.step[i]), static_cast<int>(stencil.divisor[i]),
                                        stencil.shift[i]};
      taps *= static_cast<int>(stencil.kernel[i]);
    }
    for_each_layer(context, pitch, taps, read);
    entries += taps * pitch;
  }
}

// The table in which the rows of `readers` read those of `sources`.
Buffer<int32_t> entries_onto(const Context& context, const Sites& sources, const Sites& readers,
                             const std::vector<Stencil>& stencils, int taps) {
  const int64_t pitch = Table::pitch_for(readers.rows());
  Readers rows{
      readers.coordinates(context), {readers.rows(), readers.count().on(context)}, Space(readers.grid()), true};
  if (readers.count() || readers.has_duplicates()) rows.index = readers.index(context);
  Buffer<int32_t> entries(context, taps * pitch);
  read_taps(context, sources, rows, stencils, pitch, entries.on(context));
  return entries;
}

// At each tap, a source finds the row that reads it.
std::vector<Stencil> opposites_of(std::vector<Stencil> stencils) {
  for (Stencil& stencil : stencils) {
    std::swap(stencil.scale, stencil.divisor);
    for (int64_t& shift : stencil.shift) shift = -shift;
    for (int64_t& step : stencil.step) step = -step;
  }
  return stencils;
}

void require_range(const char* name, const std::vector<int64_t>& values, int ndim, int64_t lowest, int64_t highest) {
  require(static_cast<int>(values.size()) == ndim, name, " has ", values.size(), " axes, but the sites have ", ndim);
  for (const int64_t value : values) {
    require(value >= lowest && value <= highest, name, " must be from ", lowest, " to ", highest, ", not ", value);
  }
}

void require_usable(const Context& context, const Sites& sites) {
  require(sites.device() == context.device(), "sites on device ", sites.device(), " cannot be used on device ",
          context.device());
  sites.validate();
}
}  // namespace

Stencil Stencil::of(const Geometry& geometry) {
  const auto ndim = static_cast<int>(geometry.kernel.size());
  const bool submanifold = geometry.kind == Kind::kSubmanifold;
  require_range("kernel_size", geometry.kernel, ndim, 1, kMaxTaps);
  require_range("dilation", geometry.dilation, ndim, 1, kMaxFactor);
  if (!submanifold) {
    require_range("stride", geometry.stride, ndim, 1, kMaxFactor);
    require_range("padding", geometry.padding, ndim, 0, kMaxFactor);
  }
  const std::vector<int64_t> ones(ndim, 1);
  Stencil stencil{geometry.kernel, ones, ones, geometry.dilation, ones};
  for (int i = 0; i < ndim; ++i) {
    if (submanifold) {
      stencil.shift[i] = -(geometry.kernel[i] / 2) * geometry.dilation[i];
    } else if (geometry.kind == Kind::kRegular) {
      stencil.scale[i] = geometry.stride[i];
      stencil.shift[i] = -geometry.padding[i];
    } else {
      stencil.shift[i] = geometry.padding[i];
      stencil.step[i] = -geometry.dilation[i];
      stencil.divisor[i] = geometry.stride[i];
    }
  }
  return stencil;
}

int taps_of(const std::vector<Stencil>& stencils, int ndim) {
  require(!stencils.empty(), "there must be at least one stencil");
  int taps = 0;
  for (const Stencil& stencil : stencils) {
    require_range("kernel_size", stencil.kernel, ndim, 1, kMaxTaps);
    require_range("the scale", stencil.scale, ndim, 1, kMaxFactor);
    require_range("the shift", stencil.shift, ndim, -kMaxShift, kMaxShift);
    require_range("the step", stencil.step, ndim, -kMaxFactor, kMaxFactor);
    require_range("the divisor", stencil.divisor, ndim, 1, kMaxFactor);
    Geometry box;
    box.kernel = stencil.kernel;
    taps += box.taps();
    require(taps <= kMaxTaps, "the stencils have more than ", kMaxTaps, " taps");
  }
  return taps;
}

void look_up(const Context& context, const Sites& sites, const int32_t* coordinates, int64_t rows,
             const std::vector<Stencil>& stencils, int32_t* entries) {
  taps_of(stencils, sites.grid().ndim());
  require(rows >= 0 && rows <= kMaxRows, "there are ", rows, " rows to look up; the limit is ", kMaxRows);
  require_aligned_array("coordinates", coordinates, rows);
  require_array("entries", entries, rows);
  require_usable(context, sites);
  read_taps(context, sites, {coordinates, {rows, nullptr}, Space(sites.grid())}, stencils, rows, entries);
}

std::shared_ptr<Rulebook> rulebook_onto(const Context& caller, const Sites& input, std::shared_ptr<const Sites> output,
                                        const std::vector<Stencil>& stencils) {
  require(output != nullptr, "a rulebook onto given sites needs those sites");
  const int ndim = input.grid().ndim();
  require(output->grid().ndim() == ndim, "the input has ", ndim, " axes, but the output ", output->grid().ndim());
  const int taps = taps_of(stencils, ndim);
  const Context& context = caller.for_sites();
  require_usable(context, input);
  require_usable(context, *output);

  const int64_t rows = output->rows();
  if (is_worth_implying(taps, rows, input.rows())) {
    Buffer<int32_t> reverse = entries_onto(context, *output, input, opposites_of(stencils), taps);
    return Rulebook::from_reverse(context.device(), std::move(reverse), taps, rows, input.rows(), std::move(output),
                                  std::make_shared<const Sites>(input));
  }
  Buffer<int32_t> entries = entries_onto(context, input, *output, stencils, taps);
  return std::make_shared<Rulebook>(context.device(), std::move(entries), taps, rows, input.rows(),
                                    Rulebook::Submanifold{}, std::move(output), input.count());
}

}  // namespace spconv
