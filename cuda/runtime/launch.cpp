#include "runtime/launch.h"

#include <algorithm>
#include <limits>
#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cuda_entry.h"
#include "require.h"
#include "runtime/driver.h"
#include "runtime/probe.h"

namespace spconv::cuda {

namespace {
constexpr int kDefaultSharedBytes = 48 * 1024;

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

std::string missing_target_message() {
  int device = 0;
  cudaDeviceProp properties{};
  cudaGetDevice(&device);
  cudaGetDeviceProperties(&properties, device);
  const std::string capability = std::to_string(properties.major) + "." + std::to_string(properties.minor);
  return std::string("spconv has no code for ") + properties.name + " (compute capability " + capability +
         "); it was built for " SPCONV_TARGETS ". Reinstall it with TORCH_CUDA_ARCH_LIST=" + capability;
}

// The limit belongs to the kernel, not to the launch, so it is raised all the way: threads cannot then undo each other.
void allow_shared_bytes(const Context& context, const void* kernel, int bytes) {
  if (bytes <= kDefaultSharedBytes / 2) return;
  thread_local std::map<std::pair<const void*, int>, bool> allowed;
  bool& done = allowed[{kernel, context.device()}];
  if (done) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device_of(context).shared_bytes - static_cast<int>(attributes.sharedSizeBytes)));
  done = true;
}

// All the blocks of a cooperative launch run at once, so it gets no more than its stream has room for.
int64_t blocks_to_launch(const Context& context, const void* kernel, const Shape& shape) {
  if (!shape.cooperative) return shape.blocks;
  const int each =
      resident_blocks(context, kernel, shape.threads, shape.shared_bytes) / device_of(context).multiprocessors;
  return std::min<int64_t>(shape.blocks, int64_t{each} * stream_multiprocessors(context));
}
}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next caller, PyTorch perhaps, is not blamed for it
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    throw std::runtime_error(missing_target_message());
  }
  throw std::runtime_error(std::string("CUDA error in spconv: ") + cudaGetErrorString(status));
}

const Device& device_of(const Context& context) {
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

void require_not_capturing(const Context& context) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(context.stream(), &status));
  if (status != cudaStreamCaptureStatusNone) {
    throw std::runtime_error("a CUDA graph cannot wait for a row count: give every set of sites a Capacity");
  }
}

void launch_untyped(const Context& context, const void* kernel, const Shape& shape, void** arguments) {
  if (shape.blocks == 0) return;
  detail::require(shape.blocks <= std::numeric_limits<int32_t>::max(), "the input is too large for one launch");
  allow_shared_bytes(context, kernel, shape.shared_bytes);
  const dim3 grid(static_cast<unsigned>(blocks_to_launch(context, kernel, shape)));
  const dim3 block(shape.threads);
  check(shape.cooperative
            ? cudaLaunchCooperativeKernel(kernel, grid, block, arguments, shape.shared_bytes, context.stream())
            : cudaLaunchKernel(kernel, grid, block, arguments, shape.shared_bytes, context.stream()));
}

int resident_blocks(const Context& context, const void* kernel, int threads, int shared_bytes) {
  thread_local std::map<std::tuple<const void*, int, int, int>, int> known;
  int& blocks = known[{kernel, context.device(), threads, shared_bytes}];
  if (blocks == 0) {
    allow_shared_bytes(context, kernel, shared_bytes);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
    blocks = std::max(blocks, 1) * device_of(context).multiprocessors;
  }
  return blocks;
}

}  // namespace spconv::cuda
