#include "dense.h"

#include <torch/csrc/autograd/custom_function.h>

#include "context.h"
#include "keep.h"
#include "record.h"
#include "spconv/dense.h"

namespace spconv::pytorch {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using SitesPtr = std::shared_ptr<const Sites>;

Dense describe(const Sites& sites, const at::Tensor& tensor, int64_t channels, bool channels_first) {
  return {&sites, c10::checked_convert<int>(channels, "channels"), static_cast<int>(tensor.element_size()),
          channels_first ? DenseLayout::kChannelsFirst : DenseLayout::kChannelsLast};
}

at::Tensor scatter(const at::Tensor& features, const Sites& sites, bool channels_first) {
  SPCONV_RECORD("dense");
  check_features(features, sites.rows(), sites.device());
  TORCH_CHECK_TYPE(!features.is_complex(), "features must be real, but are ", dtype_name(features));
  const TorchContext context(features.device());
  at::DimVector sizes = {sites.grid().batch_size};
  sizes.append(sites.grid().shape.begin(), sites.grid().shape.end());
  sizes.insert(channels_first ? sizes.begin() + 1 : sizes.end(), features.size(1));
  at::Tensor array = context.empty(sizes, features.scalar_type());
  to_dense(context, describe(sites, features, features.size(1), channels_first), packed(features).const_data_ptr(),
           array.data_ptr());
  return array;
}

// Scattering and gathering are each other's gradient.
struct ToDense : torch::autograd::Function<ToDense> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& values, const SitesPtr& sites, bool channels_first,
                            bool backwards) {
    ctx->saved_data["channels_first"] = channels_first;
    ctx->saved_data["backwards"] = backwards;
    keep(ctx, sites);
    return backwards ? dense_gradient(values, *sites, channels_first) : scatter(values, *sites, channels_first);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const bool channels_first = ctx->saved_data["channels_first"].toBool();
    const bool backwards = ctx->saved_data["backwards"].toBool();
    return {apply(grads[0], take<Sites>(ctx), channels_first, !backwards), {}, {}, {}};
  }
};

}  // namespace

at::Tensor dense_gradient(const at::Tensor& array, const Sites& sites, bool channels_first) {
  SPCONV_RECORD("dense_gradient");
  check_has_memory(array);
  if (array.is_neg() || array._is_zerotensor()) return dense_gradient(packed(array), sites, channels_first);
  const TorchContext context(array.device());
  const int64_t channels = array.size(channels_first ? 1 : -1);
  at::Tensor features = context.empty({sites.rows(), channels}, array.scalar_type());
  from_dense(context, describe(sites, array, channels, channels_first), array.const_data_ptr(), array.strides().vec(),
             features.data_ptr());
  return features;
}

at::Tensor dense(const at::Tensor& features, const SitesPtr& sites, bool channels_first) {
  if (needs_gradient(features)) return ToDense::apply(features, sites, channels_first, false);
  return scatter(features, *sites, channels_first);
}

}  // namespace spconv::pytorch
