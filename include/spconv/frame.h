// Work that is the same for every scan, in memory that the caller provides.
#pragma once

#include <functional>
#include <memory>

#include "spconv/context.h"

struct CUgraphExec_st;

namespace spconv {

// On CUDA the work is recorded once, as a graph in which rulebooks are built beside the convolutions. Running it then
// takes one launch, and neither allocates nor waits. On the CPU the work is called again for each run.
//
// The work must do the same whatever its arrays hold: it gives every set of sites a Capacity, and reads its inputs from
// addresses that do not change. A Buffer that it makes and keeps holds that run's result until the next run.
class Frame {
 public:
  using Work = std::function<void(const Context&)>;

  static constexpr size_t kAlignment = 256;

  // Runs the work once, in memory from the context, and waits for it. Its inputs must be valid; a count of 0 will do.
  static size_t workspace_bytes(const Context& context, const Work& work);

  // The workspace is on the device, aligned to kAlignment, and this frame's alone. A CUDA device must be current.
  Frame(int device, void* workspace, size_t bytes, Work work);

  // Runs of one frame must not overlap. Separate frames may run on any streams and threads.
  void run(Stream stream = nullptr) const;

 private:
  void* workspace_;
  size_t bytes_;
  Work work_;
  std::shared_ptr<CUgraphExec_st> graph_;
};

}  // namespace spconv
