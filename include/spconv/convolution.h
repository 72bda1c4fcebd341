// Sparse convolution and its two gradients. Arrays are contiguous, aligned to 16 bytes and on the context's device.
#pragma once

#include "spconv/rulebook.h"

namespace spconv {

enum class Dataflow {
  kFused,          // implicit GEMM where the device and dtype have it, otherwise kGatherScatter
  kGatherScatter,  // gather, library GEMM, scatter-add; reads the pair counts back once for each table
};

enum class Kernel { kAuto, kGatherScatter, kNarrow, kMma, kWgmma, kDepthwise };

enum class RowOrder { kAuto, kNatural, kSorted };

// How the wgmma kernels divide their work. Zero leaves a choice to the cost model.
struct Tiling {
  int rows = 0, columns = 0;  // of a tile of y; a size that the dtype's kernel lacks is an error
  int splits = 0;             // parts into which a tile's sum over the taps is cut
  int multiprocessors = 0;    // fewer than the device has make each block take many tiles
};

// y[rows, out_channels] from x[source rows, in_channels] and weight[out_channels, taps, in_channels / groups].
struct Convolution {
  const Rulebook* rulebook = nullptr;
  bool inverse = false;  // x lies on the rulebook's output sites and y on its input sites
  int in_channels = 0, out_channels = 0;
  int groups = 1;                        // divides both; each group of y's channels reads only that group of x's
  DType dtype = DType::kFloat32;         // of x, y, the residual and their gradients
  DType weight_dtype = DType::kFloat32;  // of the weight and its gradient: dtype, or fp32 beside a 16-bit dtype
  bool weight_is_transposed = false;     // it and its gradient are [in_channels, taps, out_channels / groups]
  Dataflow dataflow = Dataflow::kFused;
  bool allow_tf32 = false;

  // Overrides of the cost model, for tests and benchmarks. A kernel that cannot do the job is not taken.
  Kernel kernel = Kernel::kAuto;
  RowOrder row_order = RowOrder::kAuto;
  Tiling tiling = {};

  int64_t x_rows() const { return inverse ? rulebook->output_rows() : rulebook->input_rows(); }
  int64_t y_rows() const { return inverse ? rulebook->input_rows() : rulebook->output_rows(); }
};

// One value for each output channel, or absent.
struct ChannelVector {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// y = relu((sum + bias - mean) / sqrt(variance + epsilon) * scale + shift + residual), every part optional.
struct Epilogue {
  ChannelVector bias, mean, variance, scale, shift;
  double epsilon = 0;
  const void* residual = nullptr;  // like y
  bool relu = false;
};

void convolve(const Context& context, const Convolution& conv, const void* x, const void* weight, void* y,
              const Epilogue& epilogue = {});
void input_gradient(const Context& context, const Convolution& conv, const void* y_grad, const void* weight,
                    void* x_grad);
void weight_gradient(const Context& context, const Convolution& conv, const void* x, const void* y_grad,
                     void* weight_grad);

// The kernel that convolve() takes.
Kernel chosen_kernel(const Context& context, const Convolution& conv);
const char* name_of(Kernel kernel);

}  // namespace spconv
