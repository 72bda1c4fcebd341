#include "report.h"

#include "cuda_entry.h"
#include "require.h"
#include "spconv/outside_grid.h"

namespace spconv {

namespace {
std::atomic<OutsideGridHandler> outside_grid_handler = nullptr;
}  // namespace

void set_outside_grid_handler(OutsideGridHandler handler) { outside_grid_handler = handler; }

}  // namespace spconv

namespace spconv::detail {

void judge_outside_rows(const Findings& findings, const Grid& grid) {
  if (findings.bad_row < 0) return;
  std::ostringstream finding;
  finding << "row " << findings.bad_row << " of indices has ";
  if (findings.bad_column == 0) {
    finding << "batch index " << findings.bad_value << ", outside [0, " << grid.batch_size << "): batch_size is "
            << grid.batch_size;
  } else {
    const int64_t axis = findings.bad_column - 1;
    finding << "coordinate " << findings.bad_value << " on axis " << axis << ", outside [0, " << grid.shape[axis]
            << "): the spatial shape there is " << grid.shape[axis];
  }
  require(findings.bad_value == static_cast<int32_t>(findings.bad_value), finding.str(),
          ". The value does not fit in int32");
  const OutsideGridHandler handler = outside_grid_handler;
  require(handler != nullptr, finding.str());
  handler(finding.str());
}

Report::Report(const Context& context) : stream_(context.stream()), device_(context.device()) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) target_ = cuda::take_findings();
  }
  *target_ = {-1, -1, 0, 0, 0, 0, 0};
}

Report::~Report() {
  if constexpr (cuda::kBuilt) {
    if (target_ != &own_) cuda::release_findings(target_, queued_);
  }
}

const Findings& Report::wait() const {
  if constexpr (cuda::kBuilt) {
    if (target_ != &own_) cuda::wait_for_findings(*target_, device_, stream_);
  }
  return *target_;
}

void Report::judge(const Grid& grid) {
  if (accepted_) return;
  judge_outside_rows(wait(), grid);
  accepted_ = true;
}

}  // namespace spconv::detail
