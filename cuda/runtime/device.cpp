#include "device.h"

#include <algorithm>
#include <map>

#include "require.h"
#include "runtime/launch.h"
#include "runtime/probe.h"

namespace spconv::cuda {

namespace {
std::optional<Device> described;

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}
}  // namespace

const Device& real_device_of(const Context& context) {
  thread_local std::map<int, Device> devices;
  const int index = context.device();
  if (const auto found = devices.find(index); found != devices.end()) return found->second;

  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, probe_kernel()));
  const int own =
      10 * attribute(cudaDevAttrComputeCapabilityMajor, index) + attribute(cudaDevAttrComputeCapabilityMinor, index);
  const int capability = std::min(own, code.ptxVersion);
  const bool has_wgmma = code.maxThreadsPerBlock == kProbeThreadsWithWgmma;
  return devices[index] = {capability, has_wgmma, attribute(cudaDevAttrMultiProcessorCount, index),
                           attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index)};
}

Device device_of(const Context& context) {
  const Device& real = real_device_of(context);
  if (!described) return real;
  return {std::min(described->capability, real.capability), described->has_wgmma && real.has_wgmma,
          described->multiprocessors, std::min(described->shared_bytes, real.shared_bytes)};
}

void describe_devices(const std::optional<Device>& description) {
  detail::require(!description || (description->capability >= 75 && description->multiprocessors >= 1 &&
                                   description->shared_bytes >= 64 * 1024),
                  "a GPU has compute capability 7.5, one multiprocessor and 64 KiB of shared memory, or more");
  described = description;
}

}  // namespace spconv::cuda
