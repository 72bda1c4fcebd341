// Batch normalization with an optional residual and ReLU, and its gradient. CUDA only, and absent from a CPU build.
//
//   y = relu((x - mean) / sqrt(variance + epsilon) * scale + shift + residual)
//
// x, y, the residual and their gradients are [rows, channels], contiguous and aligned to 16 bytes. Sums are in fp32.
#pragma once

#include "spconv/context.h"

namespace spconv {

struct BatchNorm {
  int64_t rows = 0;                         // at least 1; at least 2 for batch statistics
  int channels = 0;                         // at least 1
  DType dtype = DType::kFloat32;            // of x, y and their gradients; not fp64
  DType parameter_dtype = DType::kFloat32;  // of scale, shift, their gradients and the running statistics
  const void* scale = nullptr;              // optional
  const void* shift = nullptr;              // optional
  bool use_batch_statistics = true;
  double epsilon = 1e-5;
  bool relu = false;
  // Allows a faster launch, with the same bits, that waits until every multiprocessor is free. Beside a collective
  // on another stream it would wait for that to end.
  bool has_device_to_itself = false;

  int channels_per_mask_byte() const { return channels * size_of(dtype) % 16 == 0 ? 16 / size_of(dtype) : 1; }
};

// With batch statistics these are optional, and updated. Without, they are required, and only read.
struct RunningStatistics {
  void* mean = nullptr;
  void* variance = nullptr;  // unbiased
  double momentum = 0.1;
  int64_t* batches = nullptr;  // optional; goes up by one either way
};

// `saved` is optional, [2, channels]. It receives the mean and the inverse deviation, which the gradient needs.
// With both a residual and a ReLU, it also needs `mask`, [rows, channels / channels_per_mask_byte()]: a bit for each
// value, from the lowest, which is set if the ReLU let it through.
void batch_norm(const Context& context, const BatchNorm& norm, const RunningStatistics& running, const void* x, void* y,
                float* saved, const void* residual = nullptr, uint8_t* mask = nullptr);

// Each of the three results is optional. Needs no y: without `mask`, the ReLU's is computed again from x.
// `residual_grad` goes with `mask`; where there is no ReLU, the residual's gradient is y_grad itself.
void batch_norm_gradient(const Context& context, const BatchNorm& norm, const float* saved, const void* x,
                         const void* y_grad, void* x_grad, void* scale_grad, void* shift_grad,
                         const uint8_t* mask = nullptr, void* residual_grad = nullptr);

}  // namespace spconv
