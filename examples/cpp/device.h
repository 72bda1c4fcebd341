// The little that the example needs of a device: memory, a stream and copies.
#pragma once

#include <spconv/context.h>
#include <spconv/frame.h>

#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#ifdef SPCONV_CUDA
#include <cuda_runtime_api.h>
#endif

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const { return "CPU"; }
  virtual spconv::Context context() const { return spconv::Context(); }
  virtual size_t used_bytes() const { return 0; }

  virtual std::shared_ptr<void> allocate(size_t bytes) const {
    constexpr std::align_val_t kAlignment{spconv::Frame::kAlignment};
    return {::operator new(bytes, kAlignment), [=](void* memory) { ::operator delete(memory, kAlignment); }};
  }

  // To the device or from it. Waits.
  virtual void copy(void* target, const void* source, size_t bytes) const {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }
};

#ifdef SPCONV_CUDA
class Gpu final : public Device {
 public:
  Gpu() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  ~Gpu() override { cudaStreamDestroy(stream_); }

  std::string name() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0));
    return properties.name;
  }

  spconv::Context context() const override { return spconv::Context(0, stream_); }

  size_t used_bytes() const override {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total));
    return total - free;
  }

  std::shared_ptr<void> allocate(size_t bytes) const override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
  }

  void copy(void* target, const void* source, size_t bytes) const override {
    if (bytes > 0) check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_));
    check(cudaStreamSynchronize(stream_));
  }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }

  cudaStream_t stream_ = nullptr;
};
#endif

// The first GPU if there is one, and otherwise the CPU.
inline std::unique_ptr<Device> best_device() {
#ifdef SPCONV_CUDA
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess && count > 0) return std::make_unique<Gpu>();
#endif
  return std::make_unique<Device>();
}
