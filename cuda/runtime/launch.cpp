#include "runtime/launch.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cuda_entry.h"
#include "require.h"
#include "runtime/driver.h"

namespace spconv::cuda {

namespace {
constexpr int kDefaultSharedBytes = 48 * 1024;

std::string missing_target_message() {
  int device = 0;
  cudaDeviceProp properties{};
  cudaGetDevice(&device);
  cudaGetDeviceProperties(&properties, device);
  const std::string capability = std::to_string(properties.major) + "." + std::to_string(properties.minor);
  return std::string("spconv has no code for ") + properties.name + " (compute capability " + capability +
         "); it was built for " SPCONV_TARGETS ". Reinstall it with TORCH_CUDA_ARCH_LIST=" + capability;
}

int static_shared_bytes(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return static_cast<int>(attributes.sharedSizeBytes);
}

// The limit belongs to the kernel, not to the launch, so it is raised all the way: threads cannot then undo each other.
void allow_shared_bytes(const Context& context, const void* kernel, int bytes) {
  if (bytes <= kDefaultSharedBytes / 2) return;
  thread_local std::map<std::pair<const void*, int>, std::optional<int>> allowed;
  std::optional<int>& static_bytes = allowed[{kernel, context.device()}];
  if (!static_bytes) {
    const int taken = static_shared_bytes(kernel);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               real_device_of(context).shared_bytes - taken));
    static_bytes = taken;
  }
  // The driver would let a described GPU exceed its limit.
  if (*static_bytes + bytes > device_of(context).shared_bytes) {
    throw std::logic_error("spconv chose a kernel that needs more shared memory than the GPU has");
  }
}

struct Occupancy {
  int blocks;        // on one multiprocessor of the real GPU
  int shared_bytes;  // of each, static ones included
};

Occupancy occupancy_of(const Context& context, const void* kernel, int threads, int shared_bytes) {
  thread_local std::map<std::tuple<const void*, int, int, int>, Occupancy> known;
  Occupancy& occupancy = known[{kernel, context.device(), threads, shared_bytes}];
  if (occupancy.blocks == 0) {
    allow_shared_bytes(context, kernel, shared_bytes);
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
    occupancy = {std::max(blocks, 1), static_shared_bytes(kernel) + shared_bytes};
  }
  return occupancy;
}

// All the blocks of a cooperative launch run at once, so it gets no more than its stream has room for.
int64_t blocks_to_launch(const Context& context, const void* kernel, const Shape& shape) {
  if (!shape.cooperative) return shape.blocks;
  const int each = occupancy_of(context, kernel, shape.threads, shape.shared_bytes).blocks;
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

bool is_capturing(const Context& context) {
  if (context.stream() == nullptr) return false;  // the default stream cannot be
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(context.stream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

void require_not_capturing(const Context& context) {
  if (is_capturing(context)) {
    throw std::runtime_error("a CUDA graph cannot wait for a row count: give every set of sites a Capacity");
  }
}

void launch_untyped(const Context& context, const void* kernel, Shape shape, void** arguments) {
  if (shape.blocks == 0) return;
  detail::require(shape.blocks <= std::numeric_limits<int32_t>::max(), "the input is too large for one launch");
  allow_shared_bytes(context, kernel, shape.shared_bytes);
  shape.blocks = blocks_to_launch(context, kernel, shape);
  if (launch_by_driver(context, kernel, shape, arguments)) return;
  const dim3 grid(static_cast<unsigned>(shape.blocks));
  const dim3 block(shape.threads);
  check(shape.cooperative
            ? cudaLaunchCooperativeKernel(kernel, grid, block, arguments, shape.shared_bytes, context.stream())
            : cudaLaunchKernel(kernel, grid, block, arguments, shape.shared_bytes, context.stream()));
}

// The driver knows only the real GPU, so what a description takes away is taken here.
int resident_blocks(const Context& context, const void* kernel, int threads, int shared_bytes) {
  const Occupancy real = occupancy_of(context, kernel, threads, shared_bytes);
  const Device device = device_of(context);
  const int reserved = device.capability >= 80 ? 1024 : 0;  // for each block
  const int fitting = (device.shared_bytes + reserved) / std::max(real.shared_bytes + reserved, 1);
  return std::min(std::clamp(fitting, 1, real.blocks) * device.multiprocessors,
                  real.blocks * real_device_of(context).multiprocessors);
}

}  // namespace spconv::cuda
