// What the launchers need to know of a GPU.
#pragma once

#include <optional>

#include "spconv/context.h"

namespace spconv::cuda {

struct Device {
  int capability;  // 90 for 9.0; that of the code the device runs, where that is lower than its own
  bool has_wgmma;
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
};

// The context's GPU, or the description that stands in for it.
Device device_of(const Context& context);

// The context's GPU, however it is described.
const Device& real_device_of(const Context& context);

// For tests, while no work is being queued: every GPU of the process then takes the kernels, grids and limits that the
// described one would. It gains no instructions or shared memory that it lacks.
void describe_devices(const std::optional<Device>& description);

}  // namespace spconv::cuda
