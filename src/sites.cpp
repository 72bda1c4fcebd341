#include "spconv/sites.h"

#include <algorithm>
#include <limits>
#include <string>

#include "cuda_entry.h"
#include "portable/for_each.h"
#include "portable/index_build.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
template <class Keys>
void build_index_on_cpu(const Context& context, const IndexLayout& layout, const Keys& keys, Findings& findings) {
  if constexpr (Keys::kGiven) {
    for (int64_t row = 0; row < keys.rows; ++row) {
      if (!keys.admit(row) && findings.bad_row < 0) keys.describe(row, findings);
    }
  }
  int64_t begin = 0;
  int64_t count = layout.top_nodes;
  for (int level = 0; level < layout.depth; ++level) {
    const int64_t end = begin + count;
    std::fill(layout.nodes + begin, layout.nodes + end, Node{0, 0});
    for_each(context, keys.rows, [&](int64_t row) { keys.mark(layout, level, row); });
    const int64_t first = level == layout.depth - 1 ? 0 : end;
    for (count = 0; begin < end; ++begin) {
      layout.nodes[begin].first = static_cast<uint32_t>(first + count);
      count += count_bits(layout.nodes[begin].bits);
    }
  }
  if constexpr (Keys::kGiven) for_each(context, keys.rows, [&](int64_t row) { keys.claim(layout, row); });
  findings.distinct_sites = count;
}

template <class Keys>
std::shared_ptr<Report> build_index(const Context& context, const IndexLayout& layout, const Keys& keys) {
  auto report = std::make_shared<Report>(context);
  if (!context.is_cuda()) {
    build_index_on_cpu(context, layout, keys, *report->target());
  } else if constexpr (cuda::kBuilt) {
    cuda::build_index(context, layout, keys, report->target());
    report->mark_queued();
  }
  return report;
}

// A run of outputs along the last axis shares leaves; the other axes multiply.
int64_t leaves_reached(const Window& window) {
  int64_t leaves = 1;
  for (int i = 0; i < kMaxDims; ++i) {
    const Window::Axis& axis = window.axes[i];
    const int64_t outputs = ceil_div(int64_t{axis.kernel}, axis.tap_step);
    const int64_t span = (outputs - 1) * std::abs(axis.output_step);
    leaves *= i == kMaxDims - 1 ? std::min(outputs, (span >> kNodeBits) + 2) : outputs;
  }
  return leaves;
}
}  // namespace

Sites::Sites(const Context& context, const void* indices, IndexType type, int64_t rows, Grid grid)
    : grid_(std::move(grid)), rows_(rows), device_(context.device()) {
  grid_.validate();
  require(rows >= 0 && rows <= kMaxRows, "there are ", rows, " rows; the limit is ", kMaxRows);
  coordinates_ = {context, rows * (1 + grid_.ndim())};
  row_of_rank_ = {context, rows};
  const GivenKeys keys{indices,      type == IndexType::kInt64, rows,
                       Space(grid_), coordinates_.on(context),  row_of_rank_.on(context)};
  report_ = build_index(context, allocate_index(context, rows, 1), keys);
}

Sites::Sites(const Context& context, const Sites& input, const Geometry& geometry)
    : grid_(geometry.output_grid(input.grid())), device_(context.device()) {
  const ReachedKeys keys{input.coordinates(context), input.rows(), Space(input.grid()), Window(geometry, grid_)};
  report_ = build_index(context, allocate_index(context, input.rows(), leaves_reached(keys.window)), keys);
}

IndexLayout Sites::allocate_index(const Context& context, int64_t rows, int64_t leaves_per_row) {
  // A larger top level saves levels, each of which is a pass to build and a dependent load to search.
  constexpr int64_t kTopNodesPerRow = 8;
  constexpr int64_t kFreeTopNodes = 4096;
  const int64_t top_limit = std::clamp(rows * kTopNodesPerRow, kFreeTopNodes, int64_t{1} << 28);

  int64_t level_nodes = ((grid_.batch_size * grid_.volume() - 1) >> kNodeBits) + 1;
  int64_t capacity = 0;
  for (depth_ = 1; level_nodes > top_limit; ++depth_) {
    capacity += std::min(level_nodes, rows * leaves_per_row);
    level_nodes = ceil_div(level_nodes, 1 << kNodeBits);
  }
  capacity += level_nodes;
  require(capacity <= std::numeric_limits<uint32_t>::max(), rows, " rows are too many to index with this kernel");
  nodes_ = {context, capacity};
  return {nodes_.on(context), depth_, static_cast<uint32_t>(level_nodes)};
}

void Sites::validate() const {
  const Findings& findings = report_->wait();
  if (findings.bad_row < 0) return;
  if (findings.bad_column == 0) {
    refuse("row ", findings.bad_row, " of indices has batch index ", findings.bad_value, ", outside [0, ",
           grid_.batch_size, "): batch_size is ", grid_.batch_size);
  }
  const int64_t axis = findings.bad_column - 1;
  refuse("row ", findings.bad_row, " of indices has coordinate ", findings.bad_value, " on axis ", axis,
         ", outside [0, ", grid_.shape[axis], "): the spatial shape there is ", grid_.shape[axis]);
}

bool Sites::has_duplicates() const {
  validate();
  return report_->wait().distinct_sites != rows_;
}

SiteIndex Sites::index(const Context& context) const { return {nodes_.on(context), row_of_rank_.on(context), depth_}; }

}  // namespace spconv
