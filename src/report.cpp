#include "report.h"

#include "cuda_entry.h"
#include "require.h"

namespace spconv::detail {

void require_inside(const Findings& findings, const Grid& grid) {
  if (findings.bad_row < 0) return;
  if (findings.bad_column == 0) {
    refuse("row ", findings.bad_row, " of indices has batch index ", findings.bad_value, ", outside [0, ",
           grid.batch_size, "): batch_size is ", grid.batch_size);
  }
  const int64_t axis = findings.bad_column - 1;
  refuse("row ", findings.bad_row, " of indices has coordinate ", findings.bad_value, " on axis ", axis,
         ", outside [0, ", grid.shape[axis], "): the spatial shape there is ", grid.shape[axis]);
}

Report::Report(const Context& context) : stream_(context.stream()), device_(context.device()) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) target_ = cuda::take_findings();
  }
  *target_ = {-1, -1, 0, 0, 0, 0};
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

}  // namespace spconv::detail
