// The derivative of each pool is a linear map whose own derivative is its transpose, so one Function with a
// direction serves every order.
#include "pooling.h"

#include <ATen/ops/empty.h>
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
  SPCONV_RECORD("max_pool");
  const Pass pass(x, rulebook, false);
  spconv::max_pool(pass.context, pass.pooling, pass.in.const_data_ptr(), pass.out.data_ptr(), floor_at_zero);
  return pass.out;
}

// Carries values between the inputs and the outputs that they equal.
struct MaxPoolDerivative : torch::autograd::Function<MaxPoolDerivative> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& values, const at::Tensor& x, const at::Tensor& y,
                            const RulebookPtr& rulebook, bool backwards) {
    ctx->save_for_backward({x, y});
    ctx->saved_data["backwards"] = backwards;
    keep(ctx, rulebook);
    return max_pool_pass(values, x, y, *rulebook, backwards);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    return {apply(grads[0], saved[0], saved[1], take<Rulebook>(ctx), !ctx->saved_data["backwards"].toBool()),
            {},
            {},
            {},
            {}};
  }
};

struct MaxPool : torch::autograd::Function<MaxPool> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const RulebookPtr& rulebook,
                            bool floor_at_zero) {
    at::Tensor y = maximum(x, *rulebook, floor_at_zero);
    // The next layer may overwrite y, as it may after PyTorch's own pools. So y is saved apart from its version
    // counter, and backward recomputes it if the counter has moved.
    const at::Tensor watch = at::empty({0});
    torch::autograd::impl::set_version_counter(watch, torch::autograd::impl::version_counter(y));
    ctx->save_for_backward({x, y.variable_data()});
    ctx->saved_data["watch"] = watch;
    ctx->saved_data["floor_at_zero"] = floor_at_zero;
    keep(ctx, rulebook);
    return y;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const RulebookPtr rulebook = take<Rulebook>(ctx);
    // A second derivative keeps y for later, when it may yet be overwritten.
    const bool recompute = ctx->saved_data["watch"].toTensor()._version() != 0 || at::GradMode::is_enabled();
    const at::Tensor y =
        recompute ? maximum(saved[0].detach(), *rulebook, ctx->saved_data["floor_at_zero"].toBool()) : saved[1];
    return {MaxPoolDerivative::apply(grads[0], saved[0], y, rulebook, true), {}, {}};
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
