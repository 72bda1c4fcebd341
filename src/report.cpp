#include "report.h"

#include "cuda_entry.h"

namespace spconv::detail {

Report::Report(const Context& context) : stream_(context.stream()), device_(context.device()) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) target_ = cuda::take_findings(context);
  }
  *target_ = {-1, -1, 0, 0};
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
