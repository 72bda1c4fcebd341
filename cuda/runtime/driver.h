// What only the driver's API offers. It is reached through the runtime, so that importing needs no driver.
#pragma once

#include "runtime/launch.h"

namespace spconv::cuda {

// The function as CUDA `version` declares it, or null if the driver or the runtime is older.
void* driver_function(const char* name, int version);
#define SPCONV_DRIVER_FUNCTION(name, version) reinterpret_cast<decltype(&name)>(driver_function(#name, version))

// Queues the kernel without the runtime's lookups, which are a twentieth of a small network's time. Returns false if it
// did not, as on a thread that has no context yet: the runtime then does, or names the error.
bool launch_by_driver(const Context& context, const void* kernel, const Shape& shape, void** arguments);

// How many multiprocessors serve the context's stream: in a green context, fewer than the device has.
int stream_multiprocessors(const Context& context);

}  // namespace spconv::cuda
