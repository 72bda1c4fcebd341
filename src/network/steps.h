// The work of one frame.
#pragma once

#include "network/structure.h"
#include "spconv/sites.h"

namespace spconv::detail {

// By name. Frames record on streams of their own, so these are plain addresses, of arrays that are already filled.
using Weights = std::map<std::string, const void*>;

// Where a frame finds its input.
struct FrameInput {
  void* values;      // the points or the features
  int32_t* indices;  // unused with points
  int32_t* ends;     // of each cloud, or else of the rows
};

struct Value {
  Buffer<std::byte> memory;
  std::shared_ptr<const Sites> sites;  // null if it is dense
};

// Queues every step, and returns the outputs.
std::vector<Value> run_steps(const Context& context, const Structure& structure, const Weights& weights,
                             const FrameInput& input, Status& status);

}  // namespace spconv::detail
