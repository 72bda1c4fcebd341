#include "runtime/launch.h"

namespace spconv::cuda {

namespace {
__global__ void probe() {}
}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(probe); }

}  // namespace spconv::cuda
