#include "runtime/launch.h"
#include "runtime/probe.h"

namespace spconv::cuda {

namespace {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kProbeThreads = kProbeThreadsWithWgmma;
#else
constexpr int kProbeThreads = kProbeThreadsWithout;
#endif

__global__ void __launch_bounds__(kProbeThreads) probe() {}
}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(probe); }

}  // namespace spconv::cuda
