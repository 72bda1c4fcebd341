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
  const int64_t rows = keys.rows.in_use();
  if constexpr (Keys::kGiven) {
    uint32_t first_fault = Keys::kNoFault;
    int64_t outside_rows = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const uint32_t fault = keys.admit(row);
      first_fault = std::min(first_fault, fault);
      outside_rows += fault != Keys::kNoFault ? 1 : 0;
    }
    if (outside_rows > 0 && findings.bad_row < 0) keys.describe(first_fault, outside_rows, findings);
  }
  int64_t begin = 0;
  int64_t count = layout.top_nodes;
  for (int level = 0; level < layout.depth; ++level) {
    const int64_t end = begin + count;
    std::fill(layout.nodes + begin, layout.nodes + end, Node{0, 0});
    for_each(context, rows, [&](int64_t row) { keys.mark(layout, level, row); });
    const int64_t first = level == layout.depth - 1 ? 0 : end;
    for (count = 0; begin < end; ++begin) {
      layout.nodes[begin].first = static_cast<uint32_t>(first + count);
      count += count_bits(layout.nodes[begin].bits);
    }
  }
  if constexpr (Keys::kGiven) for_each(context, rows, [&](int64_t row) { keys.claim(layout, row); });
  layout.note_rows(Keys::kGiven ? keys.rows.given() : count, findings);
  findings.distinct_sites = count;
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

int64_t rows_of(const Capacity& capacity) {
  require(capacity.status != nullptr, "the capacity of ", capacity.name, " has no status to report to");
  require(capacity.rows >= 1 && capacity.rows <= kMaxRows, "the capacity of ", capacity.name, " is ", capacity.rows,
          "; it must be from 1 to ", kMaxRows);
  return capacity.rows;
}
}  // namespace

Sites::Sites(const Context& context, const void* indices, IndexType type, int64_t rows, Grid grid)
    : grid_(std::move(grid)), rows_(rows), device_(context.device()) {
  require(rows >= 0 && rows <= kMaxRows, "there are ", rows, " rows; the limit is ", kMaxRows);
  require_array("indices", indices, rows);
  take(context, indices, type, nullptr, nullptr);
}

Sites::Sites(const Context& context, const void* indices, IndexType type, const int32_t* count, Grid grid,
             const Capacity& capacity)
    : grid_(std::move(grid)), rows_(rows_of(capacity)), device_(context.device()) {
  require(indices != nullptr && count != nullptr, capacity.name, " needs indices and their count");
  // The indices are the caller's, so reading them is kept in order with the caller's stream.
  const Context& own = context.for_sites();
  if (own.stream() != context.stream()) wait_for_stream(own, context.stream());
  take(own, indices, type, count, &capacity);
  if (own.stream() != context.stream()) wait_for_stream(context, own.stream());
}

Sites::Sites(const Context& context, const Sites& input, const Geometry& geometry, const Capacity* capacity)
    : grid_(geometry.output_grid(input.grid())),
      rows_(capacity != nullptr ? rows_of(*capacity) : 0),
      device_(context.device()) {
  const ReachedKeys keys{input.coordinates(context),
                         {input.rows(), input.count().on(context)},
                         Space(input.grid()),
                         Window(geometry, grid_)};
  build_index(context, allocate_index(context, input.rows(), leaves_reached(keys.window)), keys, capacity);
}

void Sites::take(const Context& context, const void* indices, IndexType type, const int32_t* count,
                 const Capacity* capacity) {
  grid_.validate();
  coordinates_ = {context, rows_ * (1 + grid_.ndim())};
  row_of_rank_ = {context, rows_};
  const GivenKeys keys{indices,      type == IndexType::kInt64, {rows_, count},
                       Space(grid_), coordinates_.on(context),  row_of_rank_.on(context)};
  build_index(context, allocate_index(context, rows_, 1), keys, capacity);
}

template <class Keys>
void Sites::build_index(const Context& context, IndexLayout layout, const Keys& keys, const Capacity* capacity) {
  Findings* findings = nullptr;
  if (capacity != nullptr) {
    findings = capacity->status->findings_for(context, *capacity, grid_);
    count_ = {context, 1};
    layout.count = count_.on(context);
    layout.capacity = rows_;
  } else {
    report_ = std::make_shared<Report>(context);
    findings = report_->target();
  }
  if (!context.is_cuda()) {
    build_index_on_cpu(context, layout, keys, *findings);
  } else if constexpr (cuda::kBuilt) {
    if (report_) cuda::require_not_capturing(context);
    cuda::build_index(context, layout, keys, findings);
    if (report_) report_->mark_queued();
  }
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
  if (report_) report_->judge(grid_);
}

bool Sites::has_duplicates() const {
  require(report_ != nullptr, "sites with a capacity are for inference: the host does not know of their duplicates");
  validate();
  const Findings& findings = report_->wait();
  return findings.distinct_sites + findings.outside_rows != rows_;
}

SiteIndex Sites::index(const Context& context) const {
  return {nodes_.on(context), row_of_rank_.on(context), depth_, static_cast<uint32_t>(rows_)};
}

}  // namespace spconv
