// The registered operators: torch.compile's way in. Their fake kernels and derivatives are in _ops/operators.py.
//
// Sites and rulebooks travel as tensors (carried.h). The operators check their shapes but trust their contents, which
// must come from the rulebook operator.
#include "operators.h"

#include "carried.h"
#include "context.h"
#include "convolution.h"
#include "dense.h"
#include "keep.h"
#include "pooling.h"
#include "rulebook.h"

namespace spconv::pytorch {

namespace {
using at::IntArrayRef;
using at::Tensor;
using Optional = const std::optional<Tensor>&;

std::tuple<Tensor, Tensor, Tensor> rulebook_operator(const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                                                     int64_t kind, IntArrayRef kernel, IntArrayRef stride,
                                                     IntArrayRef padding, IntArrayRef dilation,
                                                     IntArrayRef output_padding, int64_t least_rows, bool is_snapshot,
                                                     int64_t /*serial*/) {
  TORCH_CHECK_VALUE(kind >= 0 && kind <= static_cast<int>(Kind::kTransposed), "there is no window of kind ", kind);
  const Geometry geometry{static_cast<Kind>(kind), kernel.vec(),   stride.vec(),
                          padding.vec(),           dilation.vec(), output_padding.vec()};
  const auto rulebook = build_rulebook(indices, {batch_size, shape.vec()}, is_snapshot, geometry);
  TORCH_CHECK_VALUE(rulebook->input_rows() == 0 || rulebook->output_rows() >= least_rows, "a layer's output has ",
                    rulebook->output_rows(), " rows, but a compiled graph needs at least ", least_rows,
                    " (1 in eval mode, 2 in training mode, unless the input is empty); run this input in eager mode");
  // A second tensor on the same memory would be an alias that the compiler does not know of.
  const bool has_sites_already = is_snapshot && geometry.kind == Kind::kSubmanifold;
  Tensor out_indices = has_sites_already ? TorchContext(indices.device()).empty({0, indices.size(1)}, at::kInt)
                                         : snapshot_of(rulebook->output_sites(), geometry.kind != Kind::kSubmanifold);
  return {table_of(rulebook), std::move(out_indices), first_row_of(*rulebook)};
}

int narrow(int64_t groups) { return c10::checked_convert<int>(groups, "groups"); }

Tensor conv_operator(const Tensor& features, const Tensor& weight, Optional bias, const Tensor& table,
                     const Tensor& first_row, int64_t input_rows, int64_t output_rows, IntArrayRef submanifold_kernel,
                     bool inverse, bool gather_scatter, bool allow_tf32, int64_t groups) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = rulebook_of(table, first_row, input_rows, output_rows, submanifold_kernel);
  return conv_without_autocast({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, features, weight,
                               bias.value_or(Tensor()));
}

Tensor conv_epilogue_operator(const Tensor& features, const Tensor& weight, Optional bias, Optional scale,
                              Optional shift, Optional mean, Optional variance, double epsilon, bool relu,
                              const Tensor& table, const Tensor& first_row, int64_t input_rows, int64_t output_rows,
                              IntArrayRef submanifold_kernel, bool inverse, bool gather_scatter, bool allow_tf32,
                              int64_t groups) {
  const at::NoGradGuard no_gradient;
  const c10::impl::ExcludeDispatchKeyGuard cast_already(c10::autocast_dispatch_keyset);
  const auto rulebook = rulebook_of(table, first_row, input_rows, output_rows, submanifold_kernel);
  const auto given = [](Optional tensor) { return tensor.value_or(Tensor()); };
  const Norm norm{given(scale), given(shift), given(mean), given(variance), {}, false, 0, epsilon, relu};
  const bool is_rounded = weight.scalar_type() != features.scalar_type();
  return conv_norm({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, features,
                   is_rounded ? weight.to(features.scalar_type()) : weight, given(bias), norm, {});
}

Tensor input_gradient_operator(const Tensor& y_grad, const Tensor& weight, const Tensor& table, const Tensor& first_row,
                               int64_t input_rows, int64_t output_rows, IntArrayRef submanifold_kernel, bool inverse,
                               bool gather_scatter, bool allow_tf32, int64_t groups) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = rulebook_of(table, first_row, input_rows, output_rows, submanifold_kernel);
  return conv_input_gradient({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, y_grad, weight);
}

Tensor weight_gradient_operator(const Tensor& features, const Tensor& y_grad, const Tensor& like, const Tensor& table,
                                const Tensor& first_row, int64_t input_rows, int64_t output_rows,
                                IntArrayRef submanifold_kernel, bool inverse, bool gather_scatter, bool allow_tf32,
                                int64_t groups) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = rulebook_of(table, first_row, input_rows, output_rows, submanifold_kernel);
  return conv_weight_gradient({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, features, y_grad,
                              like);
}

Tensor max_pool_operator(const Tensor& features, const Tensor& table, int64_t input_rows, int64_t output_rows,
                         bool floor_at_zero) {
  const at::NoGradGuard no_gradient;
  return max_pool(features, rulebook_of(table, {}, input_rows, output_rows, {}), floor_at_zero);
}

Tensor max_pool_derivative_operator(const Tensor& values, const Tensor& x, const Tensor& y, const Tensor& table,
                                    int64_t input_rows, int64_t output_rows, bool backwards) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = rulebook_of(table, {}, input_rows, output_rows, {});
  check_features(x, input_rows, rulebook->device());
  check_features(y, output_rows, rulebook->device());
  for (const Tensor& other : {x, y}) {
    TORCH_CHECK_VALUE(other.size(1) == values.size(-1) && other.scalar_type() == values.scalar_type(),
                      "a pool's input, output and gradient must agree in channels and dtype");
  }
  return max_pool_pass(values, x, y, *rulebook, backwards);
}

Tensor avg_pool_operator(const Tensor& values, const Tensor& table, int64_t input_rows, int64_t output_rows,
                         bool backwards) {
  const at::NoGradGuard no_gradient;
  return average_pass(values, *rulebook_of(table, {}, input_rows, output_rows, {}), backwards);
}

Tensor sum_pool_operator(const Tensor& values, const Tensor& table, int64_t input_rows, int64_t output_rows,
                         bool backwards) {
  const at::NoGradGuard no_gradient;
  return sum_pass(values, *rulebook_of(table, {}, input_rows, output_rows, {}), backwards);
}

Tensor dense_operator(const Tensor& features, const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                      bool channels_first, bool is_snapshot) {
  const at::NoGradGuard no_gradient;
  return dense(features, sites_of(indices, {batch_size, shape.vec()}, is_snapshot), channels_first);
}

Tensor dense_gradient_operator(const Tensor& array, const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                               bool channels_first, bool is_snapshot) {
  const at::NoGradGuard no_gradient;
  TORCH_CHECK_VALUE(array.dim() == static_cast<int64_t>(shape.size()) + 2 && array.size(0) == batch_size &&
                        array.sizes().slice(channels_first ? 2 : 1, shape.size()) == shape &&
                        array.device() == indices.device(),
                    "an array of ", array.sizes(), " on ", array.device(), " does not cover ", batch_size, " grids of ",
                    shape, " on ", indices.device());
  return dense_gradient(array, *sites_of(indices, {batch_size, shape.vec()}, is_snapshot), channels_first);
}
}  // namespace

void record_if_needed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!value.isTensor() || !needs_gradient(value.toTensor())) continue;
    // Without a derivative, a key that has no kernel leads to PyTorch's fallback.
    const bool has_derivative = op.hasKernelForDispatchKey(c10::DispatchKey::Autograd);
    return op.callBoxedForDispatchKey(has_derivative ? c10::DispatchKey::Autograd : c10::DispatchKey::AutogradMeta,
                                      *stack);
  }
  const at::AutoDispatchBelowAutograd no_autograd;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

TORCH_LIBRARY(spconv, library) {
  library.set_python_module("spconv.pytorch._ops.operators");
  define(library,
         "rulebook(Tensor indices, SymInt[] shape, SymInt batch_size, int kind, int[] kernel, int[] stride, "
         "int[] padding, int[] dilation, int[] output_padding, int least_rows, bool is_snapshot=False, int serial=0) "
         "-> (Tensor table, Tensor out_indices, Tensor first_row)",
         rulebook_operator);

  const std::string layer =
      "Tensor table, Tensor first_row, SymInt input_rows, SymInt output_rows, int[] submanifold_kernel, "
      "bool inverse, bool gather_scatter, bool allow_tf32, int groups) -> Tensor";
  define(library, "conv(Tensor features, Tensor weight, Tensor? bias, " + layer, conv_operator);
  define(library,
         "conv_epilogue(Tensor features, Tensor weight, Tensor? bias, Tensor? scale, Tensor? shift, Tensor? mean, "
         "Tensor? variance, float epsilon, bool relu, " +
             layer,
         conv_epilogue_operator);
  define(library, "conv_input_gradient(Tensor y_grad, Tensor weight, " + layer, input_gradient_operator);
  define(library, "conv_weight_gradient(Tensor features, Tensor y_grad, Tensor like, " + layer,
         weight_gradient_operator);

  const std::string pool = "Tensor table, SymInt input_rows, SymInt output_rows, ";
  define(library, "max_pool(Tensor features, " + pool + "bool floor_at_zero) -> Tensor", max_pool_operator);
  define(library, "max_pool_derivative(Tensor values, Tensor x, Tensor y, " + pool + "bool backwards) -> Tensor",
         max_pool_derivative_operator);
  define(library, "avg_pool(Tensor values, " + pool + "bool backwards) -> Tensor", avg_pool_operator);
  define(library, "sum_pool(Tensor values, " + pool + "bool backwards) -> Tensor", sum_pool_operator);

  const std::string sites =
      "Tensor indices, SymInt[] shape, SymInt batch_size, bool channels_first, bool is_snapshot=False) -> Tensor";
  define(library, "dense(Tensor features, " + sites, dense_operator);
  define(library, "dense_gradient(Tensor array, " + sites, dense_gradient_operator);
}

}  // namespace spconv::pytorch
