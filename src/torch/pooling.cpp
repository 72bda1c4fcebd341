// The derivative of each pool is a linear map whose own derivative is its transpose, so one Function with a
// direction serves every order.
#include "pooling.h"

#include <torch/csrc/autograd/custom_function.h>

#include "context.h"
#include "keep.h"
#include "record.h"
#include "spconv/pooling.h"

namespace spconv::pytorch {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using RulebookPtr = std::shared_ptr<const Rulebook>;

// What a pass from `in` to `out` needs: from the input sites to the output sites, or `backwards`.
struct Pass {
  TorchContext context;
  at::Tensor in, out;
  Pooling pooling;

  Pass(const at::Tensor& source, const Rulebook& rulebook, bool backwards) : context(torch_device(rulebook.device())) {
    check_features(source, backwards ? rulebook.output_rows() : rulebook.input_rows(), rulebook.device());
    pooling = {&rulebook, c10::checked_convert<int>(source.size(1), "channels"), dtype_of(source, "features")};
    in = packed(source);
    out = context.empty({backwards ? rulebook.input_rows() : rulebook.output_rows(), in.size(1)}, in.scalar_type());
  }
};

at::Tensor maximum(const at::Tensor& x, const Rulebook& rulebook, bool floor_at_zero) {
  const Pass pass(x, rulebook, false);
  spconv::max_pool(pass.context, pass.pooling, pass.in.const_data_ptr(), pass.out.data_ptr(), floor_at_zero);
  return pass.out;
}

// Carries values between the inputs and the outputs that they equal.
// The outputs are computed again from x. A saved copy may have been overwritten, rounded or compressed, and would then
// equal no input.
struct MaxPoolDerivative : torch::autograd::Function<MaxPoolDerivative> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& values, const at::Tensor& x,
                            const RulebookPtr& rulebook, bool floor_at_zero, bool backwards) {
    ctx->save_for_backward({x});
    ctx->saved_data["floor_at_zero"] = floor_at_zero;
    ctx->saved_data["backwards"] = backwards;
    keep(ctx, rulebook);
    return max_pool_pass(values, x, maximum(x, *rulebook, floor_at_zero), *rulebook, backwards);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const at::Tensor x = ctx->get_saved_variables()[0];
    variable_list result(5);
    result[0] = apply(grads[0], x, take<Rulebook>(ctx), ctx->saved_data["floor_at_zero"].toBool(),
                      !ctx->saved_data["backwards"].toBool());
    return result;
  }
};

struct MaxPool : torch::autograd::Function<MaxPool> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const RulebookPtr& rulebook,
                            bool floor_at_zero) {
    ctx->save_for_backward({x});
    ctx->saved_data["floor_at_zero"] = floor_at_zero;
    keep(ctx, rulebook);
    return maximum(x, *rulebook, floor_at_zero);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const at::Tensor x = ctx->get_saved_variables()[0];
    const bool floor_at_zero = ctx->saved_data["floor_at_zero"].toBool();
    return {MaxPoolDerivative::apply(grads[0], x, take<Rulebook>(ctx), floor_at_zero, true), {}, {}};
  }
};

template <at::Tensor (*kPass)(const at::Tensor&, const Rulebook&, bool)>
struct LinearPool : torch::autograd::Function<LinearPool<kPass>> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& values, const RulebookPtr& rulebook,
                            bool backwards) {
    ctx->saved_data["backwards"] = backwards;
    keep(ctx, rulebook);
    return kPass(values, *rulebook, backwards);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return {LinearPool::apply(grads[0], take<Rulebook>(ctx), !ctx->saved_data["backwards"].toBool()), {}, {}};
  }
};

}  // namespace

at::Tensor max_pool_pass(const at::Tensor& values, const at::Tensor& x, const at::Tensor& y, const Rulebook& rulebook,
                         bool backwards) {
  SPCONV_RECORD("max_pool_derivative");
  const Pass pass(values, rulebook, backwards);
  const auto run = backwards ? max_pool_gradient : max_pool_tangent;
  run(pass.context, pass.pooling, packed(x).const_data_ptr(), packed(y).const_data_ptr(), pass.in.const_data_ptr(),
      pass.out.data_ptr());
  return pass.out;
}

at::Tensor average_pass(const at::Tensor& values, const Rulebook& rulebook, bool backwards) {
  SPCONV_RECORD("avg_pool");
  const Pass pass(values, rulebook, backwards);
  const auto run = backwards ? average_pool_gradient : average_pool;
  run(pass.context, pass.pooling, pass.in.const_data_ptr(), pass.out.data_ptr());
  return pass.out;
}

at::Tensor sum_pass(const at::Tensor& values, const Rulebook& rulebook, bool backwards) {
  SPCONV_RECORD("sum_pool");
  const Pass pass(values, rulebook, backwards);
  const auto run = backwards ? sum_pool_gradient : spconv::sum_pool;
  run(pass.context, pass.pooling, pass.in.const_data_ptr(), pass.out.data_ptr());
  return pass.out;
}

at::Tensor max_pool(const at::Tensor& features, const RulebookPtr& rulebook, bool floor_at_zero) {
  SPCONV_RECORD("max_pool");
  if (needs_gradient(features)) return MaxPool::apply(features, rulebook, floor_at_zero);
  return maximum(features, *rulebook, floor_at_zero);
}

at::Tensor avg_pool(const at::Tensor& features, const RulebookPtr& rulebook) {
  if (needs_gradient(features)) return LinearPool<average_pass>::apply(features, rulebook, false);
  return average_pass(features, *rulebook, false);
}

at::Tensor sum_pool(const at::Tensor& features, const RulebookPtr& rulebook) {
  if (needs_gradient(features)) return LinearPool<sum_pass>::apply(features, rulebook, false);
  return sum_pass(features, *rulebook, false);
}

}  // namespace spconv::pytorch
