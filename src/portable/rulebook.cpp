#include "spconv/rulebook.h"

#include "implied.h"
#include "portable/for_each.h"
#include "portable/index_build.h"
#include "portable/scalar.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
constexpr int kLast = kMaxDims - 1;

// A launch costs the host less than cudaMemsetAsync does.
struct FillHoles {
  Pack<int32_t, 4>* entries;

  SPCONV_HD void operator()(int64_t quad) const { entries[quad] = {-1, -1, -1, -1}; }
};

Buffer<int32_t> empty_entries(const Context& context, int taps, int64_t rows) {
  const int64_t size = taps * Table::pitch_for(rows);
  Buffer<int32_t> entries(context, size);
  for_each(context, size / 4, FillHoles{reinterpret_cast<Pack<int32_t, 4>*>(entries.on(context))});
  return entries;
}

// Looks up one line of taps along the last axis. Their keys are adjacent, so they mostly share one leaf.
struct FindNeighbours {
  static constexpr int kRun = 3;

  const int32_t* coordinates;
  SiteIndex index;
  Window window;
  int centre;
  Rows rows;
  int64_t pitch;
  int32_t* entries;

  SPCONV_HD void operator()(int64_t row, int line) const {
    const Space& space = window.output;
    const bool in_use = row < rows.given();
    Site site = space.load(coordinates, in_use ? row : 0);
    bool inside = in_use && space.holds(site);
    if (!inside) site = {};
    unsigned rest = line;
    SPCONV_UNROLL
    for (int i = kLast - 1; i >= 0; --i) {
      const Window::Axis& axis = window.axes[i];
      if (axis.kernel == 1) continue;
      const unsigned outer = axis.kernel == 3 ? rest / 3 : rest / axis.kernel;
      site.at[i] += static_cast<int>(rest - outer * axis.kernel) * axis.dilation - axis.padding;
      inside = inside && space.holds(i, site.at[i]);
      rest = outer;
    }

    const Window::Axis& axis = window.axes[kLast];
    const int origin = site.at[kLast] - axis.padding;
    site.at[kLast] = 0;
    const uint64_t line_key = space.key(site);
    // Loads are what binds, so a run of taps that spans at most two leaves has its loads in flight together.
    const int run = axis.dilation <= (1 << kNodeBits) / (kRun - 1) ? kRun : 1;
    SPCONV_ROLLED
    for (int first = 0; first < axis.kernel; first += run) {
      const int count = run < axis.kernel - first ? run : axis.kernel - first;
      const int first_at = origin + first * axis.dilation;
      const int first_tap = line * axis.kernel + first;
      const auto nearest_key = [&](int at) {
        return line_key + (at < 0 ? 0 : at < space.size[kLast] ? at : space.size[kLast] - 1);
      };
      const uint64_t low_key = nearest_key(first_at);
      Node low{};
      Node high{};
      if (inside) index.leaves(low_key, nearest_key(first_at + (count - 1) * axis.dilation), low, high);

      int32_t sources[kRun];
      SPCONV_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int at = i < count ? first_at + i * axis.dilation : -1;
        const uint64_t key = line_key + at;
        const bool is_low = (static_cast<uint32_t>(key) ^ static_cast<uint32_t>(low_key)) >> kNodeBits == 0;
        sources[i] = in_use && first_tap + i == centre  ? static_cast<int32_t>(row)
                     : inside && space.holds(kLast, at) ? index.row(is_low ? low : high, key)
                                                        : -1;
      }
      SPCONV_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (i < count) entries[(first_tap + i) * pitch + row] = sources[i];
      }
    }
  }
};

struct FindFirstRow {
  const int32_t* coordinates;
  SiteIndex index;
  Space space;
  int32_t* first_row;

  SPCONV_HD void operator()(int64_t row) const {
    const Site site = space.load(coordinates, row);
    first_row[row] = space.holds(site) ? index.row(space.key(site)) : static_cast<int32_t>(row);
  }
};

// Each input row enters itself at the outputs that it reaches, and tells them their coordinates.
struct EnterInput {
  ReachedKeys keys;
  SiteIndex outputs;
  int64_t pitch;
  int32_t* entries;
  int32_t* output_coordinates;

  SPCONV_HD void operator()(int64_t row) const {
    if (row >= keys.rows.given()) return;
    const Space& space = keys.window.output;
    keys.reach(row, [&](int tap, const Site& site) {
      const int32_t output = outputs.row(space.key(site));
      if (output < 0) return;  // past the capacity
      atomic_first_row(entries + tap * pitch + output, static_cast<int32_t>(row));
      space.store(output_coordinates, output, site);
    });
  }
};

// The same for the opposite rulebook, whose rows are these inputs.
struct ListOutputs {
  ReachedKeys keys;
  SiteIndex inputs, outputs;
  int64_t pitch;
  int32_t* entries;
  int32_t* output_coordinates;

  SPCONV_HD void operator()(int64_t row) const {
    if (row >= keys.rows.given()) return;
    const Site own = keys.input.load(keys.coordinates, row);
    if (!keys.input.holds(own) || inputs.row(keys.input.key(own)) != row) return;
    const Space& space = keys.window.output;
    keys.reach(row, [&](int tap, const Site& site) {
      const int32_t output = outputs.row(space.key(site));
      if (output < 0) return;  // past the capacity
      entries[tap * pitch + row] = output;
      space.store(output_coordinates, output, site);
    });
  }
};

struct ReverseSlab {
  const int32_t* reverse;
  int64_t reverse_pitch;
  int64_t first, rows;
  int32_t* entries;

  SPCONV_HD void operator()(int64_t source, int tap) const {
    const int64_t row = reverse[tap * reverse_pitch + source] - first;
    if (row >= 0 && row < rows) entries[tap * Table::pitch_for(rows) + row] = static_cast<int32_t>(source);
  }
};

struct CountSlab {
  Rows whole;
  int64_t first, rows;
  int32_t* count;

  SPCONV_HD void operator()(int64_t /*only*/) const {
    const int64_t left = whole.in_use() - first;
    *count = static_cast<int32_t>(left < 0 ? 0 : left < rows ? left : rows);
  }
};

struct Reverse {
  const int32_t* entries;
  int64_t rows, pitch;
  int centre;
  const int32_t* first_row;
  int32_t* reverse;
  int64_t reverse_pitch;

  SPCONV_HD void operator()(int64_t quad, int tap) const {
    struct alignas(16) Sources {
      int32_t of[4];
    };
    const Sources sources = reinterpret_cast<const Sources*>(entries + tap * pitch)[quad];
    SPCONV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t row = 4 * quad + i;
      if (sources.of[i] < 0) continue;
      const bool merged = first_row != nullptr && tap != centre;
      if (merged && first_row[row] != row) continue;
      reverse[tap * reverse_pitch + sources.of[i]] = static_cast<int32_t>(merged ? rows + row : row);
    }
  }
};

void require_same_device(const Context& context, const Sites& sites) {
  require(context.device() == sites.device(), "the sites are on device ", sites.device(), ", the context on ",
          context.device());
}

std::shared_ptr<Rulebook> build_submanifold(const Context& context, std::shared_ptr<const Sites> sites,
                                            const Geometry& geometry) {
  require_same_device(context, *sites);
  const Window window(geometry, geometry.output_grid(sites->grid()));
  Rulebook::Submanifold submanifold(geometry.kernel);

  const int taps = geometry.taps();
  const int64_t rows = sites->rows();
  const int64_t pitch = Table::pitch_for(rows);
  const int32_t* coordinates = sites->coordinates(context);
  const SiteIndex index = sites->index(context);
  Buffer<int32_t> entries(context, taps * pitch);
  const Rows in_use{rows, sites->count().on(context)};
  for_each_layer(context, pitch, taps / window.axes[kLast].kernel,
                 FindNeighbours{coordinates, index, window, submanifold.centre, in_use, pitch, entries.on(context)});

  if (!sites->count() && sites->has_duplicates()) {
    submanifold.first_row = {context, rows};
    for_each(context, rows, FindFirstRow{coordinates, index, window.output, submanifold.first_row.on(context)});
  }
  return std::make_shared<Rulebook>(context.device(), std::move(entries), taps, rows, rows, std::move(submanifold),
                                    std::move(sites));
}
}  // namespace

Buffer<int32_t> detail::implied_entries(const Context& context, const Table& table, int64_t first, int64_t rows) {
  const Table& reverse = *table.implied_by();
  Buffer<int32_t> entries = empty_entries(context, table.taps(), rows);
  for_each_layer(context, reverse.rows(), table.taps(),
                 ReverseSlab{reverse.entries(context), reverse.pitch(), first, rows, entries.on(context)});
  return entries;
}

Table detail::slab_of(const Context& context, const Table& table, int64_t first, int64_t rows) {
  Buffer<int32_t> count;
  if (table.count()) {
    count = {context, 1};
    for_each(context, 1, CountSlab{{table.rows(), table.count().on(context)}, first, rows, count.on(context)});
  }
  return {
      implied_entries(context, table, first, rows), table.taps(), rows, table.source_rows(), false, std::move(count)};
}

std::shared_ptr<Rulebook> Rulebook::build(const Context& context, std::shared_ptr<const Sites> input,
                                          const Geometry& geometry, const Capacity* capacity) {
  require(input != nullptr, "a rulebook needs input sites");
  if (geometry.kind == Kind::kSubmanifold) return build_submanifold(context.for_sites(), std::move(input), geometry);
  return RulebookBuilder(context, std::move(input), geometry, capacity).finish(context);
}

Rulebook::Rulebook(int device, Buffer<int32_t> entries, int taps, int64_t output_rows, int64_t input_rows,
                   Submanifold submanifold, std::shared_ptr<const Sites> output, Buffer<int32_t> input_count)
    : device_(device),
      table_(std::move(entries), taps, output_rows, input_rows,
             submanifold.odd && !submanifold.first_row && !(output && output->count()),
             output ? output->count() : Buffer<int32_t>()),
      submanifold_(std::move(submanifold)),
      output_(std::move(output)),
      input_count_(std::move(input_count)) {}

std::shared_ptr<Rulebook> Rulebook::from_reverse(int device, Buffer<int32_t> entries, int taps, int64_t output_rows,
                                                 int64_t input_rows, std::shared_ptr<const Sites> output,
                                                 std::shared_ptr<const Sites> input) {
  auto opposite = std::make_shared<const Rulebook>(device, std::move(entries), taps, /*output_rows=*/input_rows,
                                                   /*input_rows=*/output_rows, Submanifold{}, std::move(input));
  return std::shared_ptr<Rulebook>(new Rulebook(std::move(opposite), std::move(output)));
}

const Table& Rulebook::reverse_table(const Context& caller) const {
  if (opposite_) return opposite_->table();
  const Context& context = caller.for_sites();
  const std::lock_guard lock(mutex_);
  if (!reverse_ && is_worth_implying(taps(), input_rows(), output_rows())) {
    reverse_ = std::make_unique<Table>(&table_, input_count_);
  }
  if (reverse_) return *reverse_;
  require(submanifold_.centre < 0 || !table_.count(),
          "sites with a capacity are for inference: a submanifold table on them has no reverse");
  const int64_t sources = submanifold_.first_row ? 2 * output_rows() : output_rows();
  require(sources <= kMaxRows, "with duplicate coordinates the limit is ", kMaxRows / 2, " rows");
  Buffer<int32_t> entries = empty_entries(context, taps(), input_rows());
  for_each_layer(
      context, table_.pitch() / 4, taps(),
      Reverse{table_.entries_for_now(context).on(context), output_rows(), table_.pitch(), submanifold_.centre,
              submanifold_.first_row.on(context), entries.on(context), Table::pitch_for(input_rows())});
  reverse_ = std::make_unique<Table>(std::move(entries), taps(), input_rows(), sources, false, input_count_);
  return *reverse_;
}

RulebookBuilder::RulebookBuilder(const Context& context, std::shared_ptr<const Sites> input, Geometry geometry,
                                 const Capacity* capacity)
    : input_(std::move(input)), geometry_(std::move(geometry)), output_([&] {
        require_same_device(context, *input_);
        require(geometry_.kind != Kind::kSubmanifold, "a submanifold layer creates no sites");
        require(!input_->count() || capacity != nullptr, "sites made from sites with a capacity need one too");
        return Sites(context.for_sites(), *input_, geometry_, capacity);
      }()) {}

std::shared_ptr<Rulebook> RulebookBuilder::finish(const Context& caller) const {
  const Context& context = caller.for_sites();
  require_same_device(context, *input_);
  input_->validate();
  auto output = std::make_shared<Sites>(output_);
  if (output_.report_) output->rows_ = output_.report_->wait().distinct_sites;
  const int64_t rows = output->rows_;
  require(rows <= kMaxRows, "the layer would have ", rows, " output rows; the limit is ", kMaxRows);
  output->coordinates_ = {context, rows * (1 + output->grid().ndim())};

  const int taps = geometry_.taps();
  const ReachedKeys keys{input_->coordinates(context),
                         {input_->rows(), input_->count().on(context)},
                         Space(input_->grid()),
                         Window(geometry_, output->grid())};
  if (is_worth_implying(taps, rows, input_->rows())) {
    Buffer<int32_t> entries = empty_entries(context, taps, input_->rows());
    for_each(context, input_->rows(),
             ListOutputs{keys, input_->index(context), output->index(context), Table::pitch_for(input_->rows()),
                         entries.on(context), output->coordinates_.on(context)});
    return Rulebook::from_reverse(context.device(), std::move(entries), taps, rows, input_->rows(), std::move(output),
                                  input_);
  }
  Buffer<int32_t> entries = empty_entries(context, taps, rows);
  for_each(context, input_->rows(),
           EnterInput{keys, output->index(context), Table::pitch_for(rows), entries.on(context),
                      output->coordinates_.on(context)});
  return std::make_shared<Rulebook>(context.device(), std::move(entries), taps, rows, input_->rows(),
                                    Rulebook::Submanifold{}, std::move(output), input_->count());
}

}  // namespace spconv
