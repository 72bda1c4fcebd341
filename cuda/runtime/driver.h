// What only the driver's API offers. It is reached through the runtime, so that importing needs no driver.
#pragma once

#include "spconv/context.h"

namespace spconv::cuda {

// The function as CUDA `version` declares it, or null if the driver or the runtime is older.
void* driver_function(const char* name, int version);

// How many multiprocessors serve the context's stream: in a green context, fewer than the device has.
int stream_multiprocessors(const Context& context);

}  // namespace spconv::cuda
