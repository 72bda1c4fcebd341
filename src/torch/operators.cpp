// The registered operators: torch.compile's way in. Their fake kernels and derivatives are in _ops/operators.py.
//
// A rulebook travels as tensors: its padded table, and first_row, which is empty without submanifold duplicates. The
// operators check their shapes but trust their entries, which must come from the rulebook operator.
#include <torch/library.h>
#include <torch/version.h>

#include "context.h"
#include "convolution.h"
#include "dense.h"
#include "pooling.h"
#include "rulebook.h"

namespace spconv::pytorch {

namespace {
using at::IntArrayRef;
using at::Tensor;

std::tuple<Tensor, Tensor, Tensor> rulebook_operator(const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                                                     int64_t kind, IntArrayRef kernel, IntArrayRef stride,
                                                     IntArrayRef padding, IntArrayRef dilation,
                                                     IntArrayRef output_padding, int64_t least_rows) {
  TORCH_CHECK_VALUE(kind >= 0 && kind <= static_cast<int>(Kind::kTransposed), "there is no window of kind ", kind);
  const Geometry geometry{static_cast<Kind>(kind), kernel.vec(),   stride.vec(),
                          padding.vec(),           dilation.vec(), output_padding.vec()};
  const auto sites = make_sites(indices, shape.vec(), batch_size);
  const auto rulebook = Rulebook::build(TorchContext(indices.device()), sites, geometry);
  TORCH_CHECK_VALUE(sites->rows() == 0 || rulebook->output_rows() >= least_rows, "a layer's output has ",
                    rulebook->output_rows(), " rows, but a compiled graph needs at least ", least_rows,
                    " (1 in eval mode, 2 in training mode, unless the input is empty); run this input in eager mode");
  auto [table, first_row] = tensors_of(*rulebook);
  return {std::move(table), indices_of(*rulebook->output_sites()), std::move(first_row)};
}

int narrow(int64_t groups) { return c10::checked_convert<int>(groups, "groups"); }

Tensor conv_operator(const Tensor& features, const Tensor& weight, const std::optional<Tensor>& bias,
                     const Tensor& table, const Tensor& first_row, int64_t input_rows, int64_t output_rows,
                     IntArrayRef submanifold_kernel, bool inverse, bool gather_scatter, bool allow_tf32,
                     int64_t groups) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = borrow_rulebook(table, first_row, input_rows, output_rows, submanifold_kernel);
  return conv_without_autocast({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, features, weight,
                               bias.value_or(Tensor()));
}

Tensor input_gradient_operator(const Tensor& y_grad, const Tensor& weight, const Tensor& table, const Tensor& first_row,
                               int64_t input_rows, int64_t output_rows, IntArrayRef submanifold_kernel, bool inverse,
                               bool gather_scatter, bool allow_tf32, int64_t groups) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = borrow_rulebook(table, first_row, input_rows, output_rows, submanifold_kernel);
  return conv_input_gradient({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, y_grad, weight);
}

Tensor weight_gradient_operator(const Tensor& features, const Tensor& y_grad, const Tensor& like, const Tensor& table,
                                const Tensor& first_row, int64_t input_rows, int64_t output_rows,
                                IntArrayRef submanifold_kernel, bool inverse, bool gather_scatter, bool allow_tf32,
                                int64_t groups) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = borrow_rulebook(table, first_row, input_rows, output_rows, submanifold_kernel);
  return conv_weight_gradient({rulebook, inverse, gather_scatter, allow_tf32, false, narrow(groups)}, features, y_grad,
                              like);
}

Tensor max_pool_operator(const Tensor& features, const Tensor& table, int64_t input_rows, int64_t output_rows,
                         bool floor_at_zero) {
  const at::NoGradGuard no_gradient;
  return max_pool(features, borrow_rulebook(table, {}, input_rows, output_rows, {}), floor_at_zero);
}

Tensor max_pool_derivative_operator(const Tensor& values, const Tensor& x, const Tensor& y, const Tensor& table,
                                    int64_t input_rows, int64_t output_rows, bool backwards) {
  const at::NoGradGuard no_gradient;
  const auto rulebook = borrow_rulebook(table, {}, input_rows, output_rows, {});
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
  return average_pass(values, *borrow_rulebook(table, {}, input_rows, output_rows, {}), backwards);
}

Tensor dense_operator(const Tensor& features, const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                      bool channels_first) {
  const at::NoGradGuard no_gradient;
  return dense(features, make_sites(indices, shape.vec(), batch_size), channels_first);
}

Tensor dense_gradient_operator(const Tensor& array, const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                               bool channels_first) {
  const at::NoGradGuard no_gradient;
  TORCH_CHECK_VALUE(array.dim() == static_cast<int64_t>(shape.size()) + 2 && array.size(0) == batch_size &&
                        array.sizes().slice(channels_first ? 2 : 1, shape.size()) == shape &&
                        array.device() == indices.device(),
                    "an array of ", array.sizes(), " on ", array.device(), " does not cover ", batch_size, " grids of ",
                    shape, " on ", indices.device());
  return dense_gradient(array, *make_sites(indices, shape.vec(), batch_size), channels_first);
}

// Any operator may wait for the device, which a CUDA graph cannot record.
const std::vector<at::Tag>& tags() {
  static const std::vector<at::Tag> tags = {
    at::Tag::pt2_compliant_tag,
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
    at::Tag::cudagraph_unsafe,
#endif
  };
  return tags;
}

template <class Function>
void define(torch::Library& library, const std::string& schema, Function* function) {
  library.def(schema.c_str(), tags());
  const std::string name = schema.substr(0, schema.find('('));
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name.c_str(), torch::dispatch(key, function));
  }
}
}  // namespace

TORCH_LIBRARY(spconv, library) {
  library.set_python_module("spconv.pytorch._ops.operators");
  define(library,
         "rulebook(Tensor indices, SymInt[] shape, SymInt batch_size, int kind, int[] kernel, int[] stride, "
         "int[] padding, int[] dilation, int[] output_padding, int least_rows) "
         "-> (Tensor table, Tensor out_indices, Tensor first_row)",
         rulebook_operator);

  const std::string layer =
      "Tensor table, Tensor first_row, SymInt input_rows, SymInt output_rows, int[] submanifold_kernel, "
      "bool inverse, bool gather_scatter, bool allow_tf32, int groups) -> Tensor";
  define(library, "conv(Tensor features, Tensor weight, Tensor? bias, " + layer, conv_operator);
  define(library, "conv_input_gradient(Tensor y_grad, Tensor weight, " + layer, input_gradient_operator);
  define(library, "conv_weight_gradient(Tensor features, Tensor y_grad, Tensor like, " + layer,
         weight_gradient_operator);

  const std::string pool = "Tensor table, SymInt input_rows, SymInt output_rows, ";
  define(library, "max_pool(Tensor features, " + pool + "bool floor_at_zero) -> Tensor", max_pool_operator);
  define(library, "max_pool_derivative(Tensor values, Tensor x, Tensor y, " + pool + "bool backwards) -> Tensor",
         max_pool_derivative_operator);
  define(library, "avg_pool(Tensor values, " + pool + "bool backwards) -> Tensor", avg_pool_operator);

  const std::string sites = "Tensor indices, SymInt[] shape, SymInt batch_size, bool channels_first) -> Tensor";
  define(library, "dense(Tensor features, " + sites, dense_operator);
  define(library, "dense_gradient(Tensor array, " + sites, dense_gradient_operator);
}

}  // namespace spconv::pytorch
