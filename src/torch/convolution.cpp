#include "convolution.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <torch/version.h>

#include <atomic>
#include <map>

#ifdef SPCONV_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

#include "context.h"
#include "keep.h"
#include "norm_kernels.h"
#include "overrides.h"
#include "record.h"
#include "watchers.h"

namespace spconv::pytorch {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace {
std::atomic<Kernel> kernel_override = Kernel::kAuto;
std::atomic<RowOrder> row_order_override = RowOrder::kAuto;
Tiling tiling_override;

bool torch_allows_tf32() {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
  return at::globalContext().allowTF32CuBLAS();
#elif TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 9
  return at::globalContext().float32Precision("cuda", "matmul") == "tf32";
#else
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
#endif
}

Convolution describe(const Layer& layer, const at::Tensor& features, const at::Tensor& weight) {
  TORCH_CHECK_VALUE(layer.rulebook, "the layer has no rulebook");
  TORCH_CHECK_VALUE(weight.device() == features.device(), "features are on ", features.device(),
                    ", but the weight is on ", weight.device());
  TORCH_CHECK_VALUE(weight.dim() >= 3 && weight.numel() > 0 &&
                        weight.numel() == weight.size(0) * layer.rulebook->taps() * weight.size(-1),
                    "the weight must be [out_channels, *kernel, in_channels / groups] with ", layer.rulebook->taps(),
                    " taps, not ", weight.sizes());
  TORCH_CHECK_VALUE(layer.groups >= 1, "groups must be positive, not ", layer.groups);
  Convolution conv;
  conv.rulebook = layer.rulebook.get();
  conv.inverse = layer.inverse;
  conv.in_channels = c10::checked_convert<int>(weight.size(-1) * layer.groups, "in_channels");
  conv.out_channels = c10::checked_convert<int>(weight.size(0), "out_channels");
  conv.groups = layer.groups;
  conv.dtype = dtype_of(features, "features");
  conv.weight_dtype = dtype_of(weight, "the weight");
  conv.weight_is_transposed = layer.weight_is_transposed;
  conv.dataflow = layer.gather_scatter ? Dataflow::kGatherScatter : Dataflow::kFused;
  conv.allow_tf32 = conv.dtype == DType::kFloat32 && features.is_cuda() && (layer.allow_tf32 || torch_allows_tf32());
  apply_overrides(conv);
  return conv;
}

void check_rows(const at::Tensor& features, const Convolution& conv, int64_t rows, int channels) {
  check_features(features, rows, conv.rulebook->device());
  TORCH_CHECK_VALUE(features.size(1) == channels, "features have ", features.size(1),
                    " channels, but the layer expects ", channels);
}

// Holds the contiguous vectors that an Epilogue points to.
class Vectors {
 public:
  explicit Vectors(const at::Tensor& weight) : weight_(weight) {}

  ChannelVector add(const at::Tensor& vector, const char* name) {
    if (!vector.defined()) return {};
    TORCH_CHECK_VALUE(vector.device() == weight_.device(), "features are on ", weight_.device(), ", but ", name,
                      " is on ", vector.device());
    TORCH_CHECK_VALUE(vector.numel() == weight_.size(0), name, " has ", vector.numel(), " values, but there are ",
                      weight_.size(0), " channels");
    return {held_.emplace_back(packed(vector)).const_data_ptr(), dtype_of(vector, name)};
  }

 private:
  const at::Tensor& weight_;
  c10::SmallVector<at::Tensor, 5> held_;
};

at::Tensor run_forward(const Layer& layer, const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       const Norm* norm = nullptr, const at::Tensor& residual = {}) {
  SPCONV_RECORD("conv");
  const Convolution conv = describe(layer, x, weight);
  check_rows(x, conv, conv.x_rows(), conv.in_channels);
  Vectors vectors(weight);
  Epilogue epilogue;
  epilogue.bias = vectors.add(bias, "the bias");
  if (norm != nullptr) {
    epilogue.mean = vectors.add(norm->running_mean, "the norm's running_mean");
    epilogue.variance = vectors.add(norm->running_var, "the norm's running_var");
    epilogue.scale = vectors.add(norm->scale, "the norm's weight");
    epilogue.shift = vectors.add(norm->shift, "the norm's bias");
    epilogue.epsilon = norm->epsilon;
    epilogue.relu = norm->relu;
  }
  const at::Tensor addend = residual.defined() ? packed(residual) : residual;
  if (addend.defined()) epilogue.residual = addend.const_data_ptr();
  const TorchContext context(x.device());
  at::Tensor y = context.empty({conv.y_rows(), conv.out_channels}, x.scalar_type());
  const CountedProduct counted("spconv.conv", context, conv);
  convolve(context, conv, packed(x).const_data_ptr(), packed(weight).const_data_ptr(), y.data_ptr(), epilogue);
  return y;
}

// The addend is undefined, or like the result.
at::Tensor run_input_gradient(const Layer& layer, const at::Tensor& y_grad, const at::Tensor& weight,
                              const at::Tensor& addend = {}) {
  SPCONV_RECORD("conv_input_gradient");
  const Convolution conv = describe(layer, y_grad, weight);
  check_rows(y_grad, conv, conv.y_rows(), conv.out_channels);
  const TorchContext context(y_grad.device());
  at::Tensor x_grad = context.empty({conv.x_rows(), conv.in_channels}, y_grad.scalar_type());
  const CountedProduct counted("spconv.conv_input_gradient", context, conv);
  const at::Tensor residual = addend.defined() ? packed(addend) : addend;
  Epilogue epilogue;
  if (residual.defined()) epilogue.residual = residual.const_data_ptr();
  // The input gradient is the adjoint convolution, and as one it can have an epilogue.
  Convolution adjoint = conv;
  std::swap(adjoint.in_channels, adjoint.out_channels);
  adjoint.inverse = !conv.inverse;
  adjoint.weight_is_transposed = !conv.weight_is_transposed;
  convolve(context, adjoint, packed(y_grad).const_data_ptr(), packed(weight).const_data_ptr(), x_grad.data_ptr(),
           epilogue);
  return x_grad;
}

// Writes to `grad`, if that is defined.
at::Tensor run_weight_gradient(const Layer& layer, const at::Tensor& x, const at::Tensor& y_grad,
                               const at::Tensor& like, at::Tensor grad = {}) {
  SPCONV_RECORD("conv_weight_gradient");
  const Convolution conv = describe(layer, x, like);
  check_rows(x, conv, conv.x_rows(), conv.in_channels);
  check_rows(y_grad, conv, conv.y_rows(), conv.out_channels);
  TORCH_CHECK_TYPE(x.scalar_type() == y_grad.scalar_type(), "features are ", dtype_name(x), ", but the gradient is ",
                   dtype_name(y_grad));
  const TorchContext context(x.device());
  if (!grad.defined()) grad = context.empty(like.sizes(), like.scalar_type());
  const CountedProduct counted("spconv.conv_weight_gradient", context, conv);
  weight_gradient(context, conv, packed(x).const_data_ptr(), packed(y_grad).const_data_ptr(), grad.data_ptr());
  return grad;
}

at::Tensor bias_gradient(const at::Tensor& y_grad) {
  return y_grad.sum(0, false, y_grad.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

at::Tensor differentiable_conv(const Layer& layer, const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias = {});

// The three are the partial derivatives of one trilinear form, so each differentiates through the other two.
struct SparseConv : torch::autograd::Function<SparseConv> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const Layer& layer) {
    ctx->save_for_backward({weight.requires_grad() ? x : at::Tensor(), weight});
    ctx->saved_data["bias"] = bias.has_value() && bias->requires_grad();
    keep(ctx, std::make_shared<const Layer>(layer));
    return run_forward(layer, x, weight, bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto layer = take<Layer>(ctx);
    const at::Tensor y_grad = packed(grads[0]);
    variable_list result(4);
    if (ctx->needs_input_grad(0)) result[0] = conv_input_gradient(*layer, y_grad, saved[1]);
    if (ctx->needs_input_grad(1)) result[1] = conv_weight_gradient(*layer, saved[0], y_grad, saved[1]);
    if (ctx->saved_data["bias"].toBool()) result[2] = bias_gradient(y_grad);
    return result;
  }
};

struct SparseConvInputGradient : torch::autograd::Function<SparseConvInputGradient> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& y_grad, const at::Tensor& weight,
                            const Layer& layer) {
    ctx->save_for_backward({y_grad, weight});
    keep(ctx, std::make_shared<const Layer>(layer));
    return run_input_gradient(layer, y_grad, weight);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto layer = take<Layer>(ctx);
    variable_list result(3);
    if (ctx->needs_input_grad(0)) result[0] = differentiable_conv(*layer, grads[0], saved[1]);
    if (ctx->needs_input_grad(1)) result[1] = conv_weight_gradient(*layer, grads[0], saved[0], saved[1]);
    return result;
  }
};

struct SparseConvWeightGradient : torch::autograd::Function<SparseConvWeightGradient> {
  // `like` comes by address, so that autograd does not take it for an input.
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& y_grad, const at::Tensor* like,
                            const Layer& layer) {
    ctx->save_for_backward({x, y_grad});
    keep(ctx, std::make_shared<const Layer>(layer));
    return run_weight_gradient(layer, x, y_grad, *like);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto layer = take<Layer>(ctx);
    variable_list result(4);
    if (ctx->needs_input_grad(0)) result[0] = conv_input_gradient(*layer, saved[1], grads[0]);
    if (ctx->needs_input_grad(1)) result[1] = differentiable_conv(*layer, saved[0], grads[0]);
    return result;
  }
};

at::Tensor differentiable_conv(const Layer& layer, const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias) {
  if (!needs_gradient(x, weight, bias)) return run_forward(layer, x, weight, bias);
  return SparseConv::apply(x, weight, if_defined(bias), layer);
}

#ifdef SPCONV_CUDA
// The input gradient and the weight gradient. Each leaves multiprocessors idle in its small launches and its last wave,
// so the second runs on a stream of its own. The caller's stream waits for it, and owns both results.
std::pair<at::Tensor, at::Tensor> run_gradients_side_by_side(const Layer& layer, const at::Tensor& x,
                                                             const at::Tensor& y_grad, const at::Tensor& weight,
                                                             const at::Tensor& addend) {
  thread_local std::map<c10::DeviceIndex, c10::cuda::CUDAStream> streams;  // one each, as each has a pool of memory
  const c10::DeviceIndex device = x.device().index();
  if (streams.count(device) == 0) streams.emplace(device, c10::cuda::getStreamFromPool(false, device));
  const c10::cuda::CUDAStream side = streams.at(device);

  const TorchContext context(x.device());
  const at::Tensor weight_grad = context.empty(weight.sizes(), weight.scalar_type());
  detail::wait_for_stream(Context(device, side.stream()), context.stream());
  at::Tensor x_grad;
  try {
    {
      const c10::cuda::CUDAStreamGuard guard(side);
      run_weight_gradient(layer, x, y_grad, weight, weight_grad);
    }
    x_grad = run_input_gradient(layer, y_grad, weight, addend);
  } catch (...) {  // such as a lack of memory; weight_grad must not be freed while it is being written
    detail::wait_for_stream(context, side.stream());
    throw;
  }
  detail::wait_for_stream(context, side.stream());
  return {x_grad, weight_grad};
}

// relu(batch_norm(conv) + residual) as one node of the graph, which costs the host less than two do.
//
// The node can gain a second input, for more of x's gradient: see `with_gradient_through_branch`.
struct SparseConvNorm : torch::autograd::Function<SparseConvNorm> {
  using Optional = const std::optional<at::Tensor>&;

  struct State {
    Layer layer;
    BatchNorm norm;
    bool has_residual;
  };

  // Scale and shift come a second time, beside the norm, for autograd to see them.
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& weight, Optional bias,
                            Optional /*scale*/, Optional /*shift*/, Optional residual, const Layer& layer,
                            const Norm& norm, const BatchNorm& description) {
    const at::Tensor given_bias = bias.value_or(at::Tensor());
    SavedNorm saved;
    at::Tensor y = norm_forward(description, norm, run_forward(layer, x, weight, given_bias),
                                residual.value_or(at::Tensor()), &saved);
    ctx->save_for_backward({x, weight, given_bias, saved.x, saved.scale, saved.shift, saved.statistics, saved.mask});
    ctx->set_materialize_grads(false);
    keep(ctx, std::make_shared<const State>(State{layer, description, residual.has_value()}));
    return y;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list tensors = ctx->get_saved_variables();
    const at::Tensor &x = tensors[0], &weight = tensors[1], &bias = tensors[2];
    SavedNorm saved{tensors[3], tensors[4], tensors[5], tensors[6], tensors[7]};
    const auto state = take<State>(ctx);
    const Layer& layer = state->layer;
    const auto wanted = gradients_wanted<6>(
        ctx, {true, true, bias.defined(), saved.scale.defined(), saved.shift.defined(), state->has_residual});
    const at::Tensor addend = grads.size() > 1 ? grads[1] : at::Tensor();
    variable_list result(9);
    if (!grads[0].defined()) grads[0] = saved.x.new_zeros(saved.x.sizes());

    // The convolution's result was saved without the history that a second derivative needs.
    const bool is_recorded = at::GradMode::is_enabled();
    if (is_recorded) saved.x = differentiable_conv(layer, x, weight, bias);
    const NormGradients found =
        norm_backward(state->norm, saved, grads[0], {wanted[0] || wanted[1] || wanted[2], wanted[3], wanted[4]});
    grads[0].reset();

    if (is_recorded) {
      if (wanted[0]) result[0] = conv_input_gradient(layer, found.x, weight);
      if (wanted[0] && addend.defined()) result[0] = result[0].add(addend);
      if (wanted[1]) result[1] = conv_weight_gradient(layer, x, found.x, weight);
    } else if (wanted[0] && wanted[1] && state->norm.has_device_to_itself) {
      std::tie(result[0], result[1]) = run_gradients_side_by_side(layer, x, found.x, weight, addend);
    } else {
      if (wanted[0]) result[0] = run_input_gradient(layer, found.x, weight, addend);
      if (wanted[1]) result[1] = run_weight_gradient(layer, x, found.x, weight);
    }
    if (wanted[2]) result[2] = bias_gradient(found.x);
    if (wanted[3]) result[3] = found.scale;
    if (wanted[4]) result[4] = found.shift;
    if (wanted[5]) result[5] = found.residual;
    return result;
  }
};

// A block's input gets one gradient from its branch and one as the residual, and autograd would add them in a pass of
// its own. If the branch that led to `x` began on the residual, this gives an alias of the residual whose gradient goes
// to that first convolution instead, whose kernel adds it.
at::Tensor with_gradient_through_branch(const at::Tensor& residual, const at::Tensor& x) {
  constexpr int kLongestBranch = 3;  // convolutions before the last
  if (!residual.defined() || !residual.requires_grad() || !at::GradMode::is_enabled() ||
      residual._fw_grad(0).defined()) {
    return residual;
  }
  const torch::autograd::Edge target = torch::autograd::impl::gradient_edge(residual);
  auto node = x.grad_fn();
  for (int i = 0; i < kLongestBranch && dynamic_cast<torch::autograd::CppNode<SparseConvNorm>*>(node.get()); ++i) {
    if (node->next_edge(0) == target) {
      if (node->num_inputs() == 1) node->add_input_metadata(residual);
      at::Tensor alias = residual.variable_data();
      torch::autograd::impl::set_gradient_edge(alias, {node, 1});
      return alias;
    }
    node = node->next_edge(0).function;
  }
  return residual;
}
#endif

struct Operands {
  at::Tensor x, weight;
};

// An fp32 weight is left as it is: the core rounds it where it multiplies in 16 bits, and gives its gradient in fp32.
Operands autocast(const at::Tensor& features, const at::Tensor& weight) {
  dtype_of(features, "features");
  const at::DeviceType device = features.device().type();
  if ((features.is_cuda() || features.is_cpu()) && at::autocast::is_autocast_enabled(device) &&
      features.scalar_type() != at::kDouble && weight.scalar_type() != at::kDouble) {
    const at::ScalarType type = at::autocast::get_autocast_dtype(device);
    const auto cast = [&](const at::Tensor& tensor) { return tensor.scalar_type() == type ? tensor : tensor.to(type); };
    return {cast(features), weight.scalar_type() == at::kFloat ? weight : cast(weight)};
  }
  TORCH_CHECK_TYPE(features.scalar_type() == weight.scalar_type(), "features are ", dtype_name(features),
                   ", but the weight is ", dtype_name(weight));
  return {features, weight};
}
}  // namespace

at::Tensor conv(const Layer& layer, const at::Tensor& features, const at::Tensor& weight, const at::Tensor& bias) {
  const Operands operands = autocast(features, weight);
  return differentiable_conv(layer, operands.x, operands.weight, bias);
}

at::Tensor conv_without_autocast(const Layer& layer, const at::Tensor& features, const at::Tensor& weight,
                                 const at::Tensor& bias) {
  return differentiable_conv(layer, features, weight, bias);
}

at::Tensor conv_norm(const Layer& layer, const at::Tensor& features, const at::Tensor& weight, const at::Tensor& bias,
                     const Norm& norm, const at::Tensor& residual) {
  const auto [x, cast_weight] = autocast(features, weight);
  const Convolution conv = describe(layer, x, cast_weight);
  const bool fits =
      !residual.defined() || (residual.scalar_type() == x.scalar_type() && residual.device() == x.device() &&
                              residual.sizes() == at::IntArrayRef{conv.y_rows(), conv.out_channels});
  if (!norm.use_batch_statistics && !norm.batches_tracked.defined() && fits &&
      !needs_gradient(features, weight, bias, norm.scale, norm.shift, residual)) {
    return run_forward(layer, x, cast_weight, bias, &norm, residual);
  }
#ifdef SPCONV_CUDA
  // With a frozen weight, two nodes need not keep x.
  if (fits && needs_gradient(weight)) {
    if (const auto description = describe_norm(x, conv.y_rows(), conv.out_channels, norm)) {
      return SparseConvNorm::apply(x, cast_weight, if_defined(bias), if_defined(norm.scale), if_defined(norm.shift),
                                   if_defined(with_gradient_through_branch(residual, x)), layer, norm, *description);
    }
  }
#endif

  at::Tensor y = differentiable_conv(layer, x, cast_weight, bias);
  if (norm.use_batch_statistics || norm.running_mean.defined()) {
    if (fits) return batch_norm(y, norm, residual);
    Norm linear = norm;
    linear.relu = false;
    y = batch_norm(y, linear);
  }
  if (residual.defined()) y = y.add(residual);
  return norm.relu ? y.relu() : y;
}

at::Tensor conv_input_gradient(const Layer& layer, const at::Tensor& y_grad, const at::Tensor& weight) {
  if (!needs_gradient(y_grad, weight)) return run_input_gradient(layer, y_grad, weight);
  return SparseConvInputGradient::apply(y_grad, weight, layer);
}

at::Tensor conv_weight_gradient(const Layer& layer, const at::Tensor& features, const at::Tensor& y_grad,
                                const at::Tensor& like) {
  if (!needs_gradient(features, y_grad)) return run_weight_gradient(layer, features, y_grad, like);
  return SparseConvWeightGradient::apply(features, y_grad, &like, layer);
}

Kernel chosen_kernel(const Layer& layer, const at::Tensor& features, const at::Tensor& weight) {
  const Operands operands = autocast(features, weight);
  return chosen_kernel(TorchContext(features.device()), describe(layer, operands.x, operands.weight));
}

void override_choice(Kernel kernel, RowOrder row_order) {
  kernel_override = kernel;
  row_order_override = row_order;
}

void override_tiling(Tiling tiling) { tiling_override = tiling; }

void apply_overrides(Convolution& conv) {
  conv.kernel = kernel_override;
  conv.row_order = row_order_override;
  conv.tiling = tiling_override;
}

}  // namespace spconv::pytorch
