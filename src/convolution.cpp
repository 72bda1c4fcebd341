#include "spconv/convolution.h"

#include <algorithm>

#include "bytes.h"
#include "choices.h"
#include "cuda_entry.h"
#include "dataflow.h"
#include "portable/portable.h"
#include "require.h"
#include "tuning.h"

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
  require(conv.groups >= 1 && conv.in_channels % conv.groups == 0 && conv.out_channels % conv.groups == 0, "groups ",
          conv.groups, " must divide in_channels ", conv.in_channels, " and out_channels ", conv.out_channels);
  require(conv.weight_dtype == conv.dtype || (conv.weight_dtype == DType::kFloat32 && size_of(conv.dtype) == 2),
          "the weight must have the features' dtype, or be fp32 beside 16-bit features");
}

Kernel ungrouped_kernel([[maybe_unused]] const Context& context, [[maybe_unused]] const Convolution& conv,
                        [[maybe_unused]] int in_channels, [[maybe_unused]] int out_channels) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::fused_kernel(context, conv, in_channels, out_channels);
  }
  return Kernel::kGatherScatter;
}

Kernel kernel_for(const Context& context, const Convolution& conv, int in_channels, int out_channels, int groups) {
  const int in = in_channels / groups;
  const int out = out_channels / groups;
  const Kernel each = ungrouped_kernel(context, conv, in, out);
  if (groups == 1) return each;
  // A product for each group costs the CPU next to nothing. On a GPU it costs a few launches, or a few for each tap.
  const int least = !context.is_cuda()               ? tuning::kLeastGroupWeightsOnCpu
                    : each == Kernel::kGatherScatter ? tuning::kLeastGroupWeightsWithBlas
                                                     : tuning::kLeastGroupWeights;
  // The GPU's depthwise kernel takes a group that fills 16 bytes, if the taps are few.
  const bool fills_a_pack = context.is_cuda() && in == out && in * size_of(conv.dtype) == 16 &&
                            conv.rulebook->taps() <= tuning::kMostTapsForPackedGroups;
  return in * out < least || fills_a_pack || conv.kernel == Kernel::kDepthwise ? Kernel::kDepthwise : each;
}

// The groups that the weight gradient takes as one layer, or 0 for the depthwise kernel. Gathers bind the product of a
// narrow layer, so the weights between its groups come free; and each weight has its own sum, so they spoil none.
int bundle_for(const Context& context, const Convolution& conv) {
  const int widest = std::max(conv.in_channels, conv.out_channels) / conv.groups;
  const bool fused = ungrouped_kernel(context, conv, widest, widest) != Kernel::kGatherScatter;
  const bool tensor_cores = fused && size_of(conv.dtype) == 2;
  const int bundle = std::max((tensor_cores ? tuning::kBundleChannelsIn16Bits : tuning::kBundleChannels) / widest, 1);
  if (chosen_kernel(context, conv) != Kernel::kDepthwise) return bundle;
  if (conv.kernel == Kernel::kDepthwise) return 0;
  // Several bundles must be copied out, which the depthwise kernel beats on groups of one channel.
  if (widest == 1) return tensor_cores && conv.groups <= bundle ? bundle : 0;
  return fused || !context.is_cuda() ? bundle : 0;
}

// Runs from the rulebook's inputs to its outputs, or back.
void run(const Context& context, const Convolution& conv, bool reversed, const void* x, Weight weight, void* y,
         const Epilogue& epilogue) {
  const Rulebook& rulebook = *conv.rulebook;
  if ((reversed ? rulebook.input_rows() : rulebook.output_rows()) == 0) return;
  weight.mirrored = reversed && rulebook.is_symmetric();
  const Table& table = reversed && !weight.mirrored ? rulebook.reverse_table(context) : rulebook.table();

  const Product product{table, x, weight, y, epilogue};
  if (reversed && rulebook.submanifold().first_row) return multiply_with_site_sums(context, conv, product);
  const int size = size_of(conv.dtype);
  for_each_slab(context, conv, product, size, size,
                [&](const Convolution& part, const Product& slab) { multiply(context, part, slab); });
}
}  // namespace

void detail::multiply(const Context& context, const Convolution& conv, const Product& product) {
  const Weight& weight = product.weight;
  const Kernel kernel = kernel_for(context, conv, weight.in_channels, weight.out_channels, weight.groups);
  if (kernel != Kernel::kNarrow && kernel != Kernel::kMma && kernel != Kernel::kWgmma) {  // these say more themselves
    print_choice("product", product.table.rows(), weight.taps, weight.in_channels, weight.out_channels,
                 name_of(kernel));
  }
  if (kernel == Kernel::kDepthwise) return depthwise(context, conv, product);
  if (weight.groups > 1) return group_by_group(context, conv, product);
  if constexpr (cuda::kBuilt) {
    if (kernel != Kernel::kGatherScatter) return cuda::fused(context, conv, product, kernel);
  }
  gather_scatter(context, conv, product);
}

void convolve(const Context& context, const Convolution& conv, const void* x, const void* weight, void* y,
              const Epilogue& epilogue) {
  validate(context, conv);
  require_aligned_array("x", x, conv.x_rows());
  require_aligned_array("weight", weight, 1);
  require_aligned_array("y", y, conv.y_rows());
  require_aligned_array("residual", epilogue.residual, 0);
  run(context, conv, conv.inverse, x,
      {weight, conv.weight_dtype, conv.out_channels, conv.rulebook->taps(), conv.in_channels, conv.weight_is_transposed,
       false, conv.groups},
      y, epilogue);
}

void input_gradient(const Context& context, const Convolution& conv, const void* y_grad, const void* weight,
                    void* x_grad) {
  validate(context, conv);
  require_aligned_array("y_grad", y_grad, conv.y_rows());
  require_aligned_array("weight", weight, 1);
  require_aligned_array("x_grad", x_grad, conv.x_rows());
  run(context, conv, !conv.inverse, y_grad,
      {weight, conv.weight_dtype, conv.in_channels, conv.rulebook->taps(), conv.out_channels,
       !conv.weight_is_transposed, false, conv.groups},
      x_grad, {});
}

void weight_gradient(const Context& context, const Convolution& conv, const void* x, const void* y_grad,
                     void* weight_grad) {
  validate(context, conv);
  require_aligned_array("x", x, conv.x_rows());
  require_aligned_array("y_grad", y_grad, conv.y_rows());
  require_aligned_array("weight_grad", weight_grad, 1);
  if (conv.weight_is_transposed) {
    Convolution adjoint = conv;
    std::swap(adjoint.in_channels, adjoint.out_channels);
    adjoint.inverse = !conv.inverse;
    adjoint.weight_is_transposed = false;
    return weight_gradient(context, adjoint, /*x=*/y_grad, /*y_grad=*/x, weight_grad);
  }
  if (const Rulebook* opposite = conv.rulebook->opposite()) {  // which has the same pairs, in less room
    Convolution same = conv;
    same.rulebook = opposite;
    same.inverse = !conv.inverse;
    return weight_gradient(context, same, x, y_grad, weight_grad);
  }
  if (conv.x_rows() == 0 || conv.y_rows() == 0) {
    const int64_t size = int64_t{conv.out_channels} * conv.rulebook->taps() * (conv.in_channels / conv.groups);
    return fill_bytes(context, weight_grad, 0, size * size_of(conv.weight_dtype));
  }
  const WeightProduct product{x, y_grad, weight_grad};
  const auto print = [&](Kernel kernel) {
    print_choice("weight gradient", conv.rulebook->output_rows(), conv.rulebook->taps(), conv.in_channels,
                 conv.out_channels, name_of(kernel));
  };
  if (conv.groups > 1) {
    const int bundle = bundle_for(context, conv);
    if (bundle > 0) return bundle_by_bundle(context, conv, product, bundle);
    print(Kernel::kDepthwise);
    return depthwise(context, conv, product);
  }
  if constexpr (cuda::kBuilt) {
    if (chosen_kernel(context, conv) != Kernel::kGatherScatter) return cuda::fused(context, conv, product);
  }
  print(Kernel::kGatherScatter);
  gather_scatter(context, conv, product);
}

Kernel chosen_kernel(const Context& context, const Convolution& conv) {
  validate(context, conv);
  return kernel_for(context, conv, conv.in_channels, conv.out_channels, conv.groups);
}

const char* name_of(Kernel kernel) {
  constexpr const char* kNames[] = {"auto", "gather-scatter", "narrow", "mma", "wgmma", "depthwise"};
  return kNames[static_cast<int>(kernel)];
}

}  // namespace spconv
