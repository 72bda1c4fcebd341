// The core's Context, backed by PyTorch: its allocator, current stream, threads and GEMM.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "spconv/context.h"

namespace spconv::pytorch {

// Lets this thread's layers be captured in a CUDA graph, with the work that depends on sites alone on the given stream.
// Null ends that.
void set_sites_stream(Stream stream);

// Makes the device current for its lifetime.
class TorchContext final : public Context {
 public:
  explicit TorchContext(at::Device device);

  std::shared_ptr<void> allocate(size_t bytes) const override;
  void record_use(const std::shared_ptr<void>& memory) const override;
  void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) const override;
  void cpu_gemm(const Gemm& gemm) const override;
  cublasContext* blas() const override;
  const Context& for_sites() const override { return for_sites_ ? *for_sites_ : *this; }

  // An uninitialised, contiguous tensor on the device, made without a trip through the dispatcher.
  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) const;

 private:
  c10::DeviceGuard guard_;
  std::unique_ptr<const Context> for_sites_;
};

at::Device torch_device(int device);

// Raises TypeError, calling the tensor `name`, unless it is fp16, bf16, fp32 or fp64.
DType dtype_of(const at::Tensor& tensor, const char* name);

// The dtype as Python prints it.
std::string dtype_name(const at::Tensor& tensor);

// Raises TypeError for a tensor that only stands for values, as a fake one does.
void check_has_memory(const at::Tensor& tensor);

// The tensor, or a copy if it is not contiguous and aligned to 16 bytes.
at::Tensor packed(const at::Tensor& tensor);

// Raises ValueError unless `features` is [rows, channels] on the core's `device`.
void check_features(const at::Tensor& features, int64_t rows, int device);

}  // namespace spconv::pytorch
