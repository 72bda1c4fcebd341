// How an index build tells the host what it found.
#pragma once

#include <atomic>

#include "spconv/context.h"
#include "spconv/geometry.h"

namespace spconv::detail {

struct Findings {
  int64_t distinct_sites;  // written last; negative until then
  int64_t bad_row;         // the first row outside the grid, or -1
  int64_t bad_column;
  int64_t bad_value;
  int64_t outside_rows;

  // Of sites with a capacity.
  int64_t rows;
  int64_t misfit;  // a count that was negative or past the capacity, or 0; later frames leave it standing
};

// If the findings name a row outside the grid, throws unless the OutsideGridHandler keeps it.
void judge_outside_rows(const Findings& findings, const Grid& grid);

// On CUDA the kernel writes straight to pinned host memory and the host polls it. That needs no copy and no event,
// and the answer comes while the kernel is still finishing, whatever has been queued behind it.
class Report {
 public:
  explicit Report(const Context& context);
  ~Report();
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;

  int device() const { return device_; }
  Findings* target() { return target_; }
  void mark_queued() { queued_ = true; }
  const Findings& wait() const;

  // Waits, and judges the rows outside the grid. Once kept they stay so, for the backward pass too.
  void judge(const Grid& grid);

 private:
  Findings own_{};
  Findings* target_ = &own_;
  Stream stream_;
  int device_;
  bool queued_ = false;
  std::atomic<bool> accepted_ = false;
};

}  // namespace spconv::detail

namespace spconv::cuda {
detail::Findings* take_findings();
void release_findings(detail::Findings* findings, bool pending);
void wait_for_findings(const detail::Findings& findings, int device, Stream stream);
}  // namespace spconv::cuda
