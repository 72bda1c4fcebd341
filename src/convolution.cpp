#include "spconv/convolution.h"

#include "bytes.h"
#include "cuda_entry.h"
#include "dataflow.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
constexpr int kMaxChannels = 1 << 15;

void validate(const Context& context, const Convolution& conv) {
  require(conv.rulebook != nullptr, "the convolution has no rulebook");
  require(conv.rulebook->device() == context.device(), "the rulebook is on device ", conv.rulebook->device(),
          ", the context on ", context.device());
  for (const int channels : {conv.in_channels, conv.out_channels}) {
    require(channels >= 1 && channels <= kMaxChannels, "a convolution has 1 to ", kMaxChannels, " channels, not ",
            channels);
  }
  require(conv.groups == 1, "the core has no grouped convolution");
  require(conv.weight_dtype == conv.dtype || (conv.weight_dtype == DType::kFloat32 && size_of(conv.dtype) == 2),
          "the weight must have the features' dtype, or be fp32 beside 16-bit features");
}

void require_aligned(std::initializer_list<const void*> arrays) {
  for (const void* array : arrays) {
    require(reinterpret_cast<uintptr_t>(array) % 16 == 0, "a convolution's arrays must be aligned to 16 bytes");
  }
}

Kernel kernel_for([[maybe_unused]] const Context& context, [[maybe_unused]] const Convolution& conv,
                  [[maybe_unused]] int in_channels, [[maybe_unused]] int out_channels) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::fused_kernel(context, conv, in_channels, out_channels);
  }
  return Kernel::kGatherScatter;
}

// Runs from the rulebook's inputs to its outputs, or back.
void multiply(const Context& context, const Convolution& conv, bool reversed, const void* x, Weight weight, void* y,
              const Epilogue& epilogue) {
  require_aligned({x, weight.data, y, epilogue.residual});
  const Rulebook& rulebook = *conv.rulebook;
  if ((reversed ? rulebook.input_rows() : rulebook.output_rows()) == 0) return;
  weight.mirrored = reversed && rulebook.is_symmetric();
  const Table& table = reversed && !weight.mirrored ? rulebook.reverse_table(context) : rulebook.table();

  Bytes with_sums;
  if (const auto& first_row = rulebook.submanifold().first_row; reversed && first_row) {
    with_sums =
        append_site_sums(context, conv.dtype, rulebook.output_rows(), weight.in_channels, x, first_row.on(context));
    x = with_sums.on(context);
  }

  const Product product{table, x, weight, y, epilogue};
  if constexpr (cuda::kBuilt) {
    const Kernel kernel = kernel_for(context, conv, weight.in_channels, weight.out_channels);
    if (kernel != Kernel::kGatherScatter) return cuda::fused(context, conv, product, kernel);
  }
  gather_scatter(context, conv, product);
}
}  // namespace

void convolve(const Context& context, const Convolution& conv, const void* x, const void* weight, void* y,
              const Epilogue& epilogue) {
  validate(context, conv);
  multiply(context, conv, conv.inverse, x,
           {weight, conv.weight_dtype, conv.out_channels, conv.rulebook->taps(), conv.in_channels,
            conv.weight_is_transposed, false},
           y, epilogue);
}

void input_gradient(const Context& context, const Convolution& conv, const void* y_grad, const void* weight,
                    void* x_grad) {
  validate(context, conv);
  multiply(context, conv, !conv.inverse, y_grad,
           {weight, conv.weight_dtype, conv.in_channels, conv.rulebook->taps(), conv.out_channels,
            !conv.weight_is_transposed, false},
           x_grad, {});
}

void weight_gradient(const Context& context, const Convolution& conv, const void* x, const void* y_grad,
                     void* weight_grad) {
  validate(context, conv);
  require_aligned({x, y_grad, weight_grad});
  if (conv.weight_is_transposed) {
    Convolution adjoint = conv;
    std::swap(adjoint.in_channels, adjoint.out_channels);
    adjoint.inverse = !conv.inverse;
    adjoint.weight_is_transposed = false;
    return weight_gradient(context, adjoint, /*x=*/y_grad, /*y_grad=*/x, weight_grad);
  }
  if (conv.x_rows() == 0 || conv.y_rows() == 0) {
    const int64_t size = int64_t{conv.out_channels} * conv.rulebook->taps() * conv.in_channels;
    return fill_bytes(context, weight_grad, 0, size * size_of(conv.weight_dtype));
  }
  const WeightProduct product{x, y_grad, weight_grad};
  if constexpr (cuda::kBuilt) {
    if (chosen_kernel(context, conv) != Kernel::kGatherScatter) return cuda::fused(context, conv, product);
  }
  gather_scatter(context, conv, product);
}

Kernel chosen_kernel(const Context& context, const Convolution& conv) {
  validate(context, conv);
  return kernel_for(context, conv, conv.in_channels, conv.out_channels);
}

const char* name_of(Kernel kernel) {
  constexpr const char* kNames[] = {"auto", "gather-scatter", "narrow", "mma", "wgmma", "depthwise"};
  return kNames[static_cast<int>(kernel)];
}

}  // namespace spconv
