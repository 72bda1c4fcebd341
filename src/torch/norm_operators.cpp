// Batch statistics as operators, for a count of rows that a graph computes. The compiler does not split a reduction
// whose length it cannot guess, so its own kernels would leave most of a GPU idle.
//
// x is [rows, channels]. Everything else is fp32, or fp64 beside an fp64 x.
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "context.h"
#include "operators.h"
#include "spconv/batch_norm.h"
#include "spconv/geometry.h"

namespace spconv::pytorch {

namespace {
using at::Tensor;

void check(const Tensor& x, std::initializer_list<Tensor> vectors) {
  TORCH_CHECK_VALUE(x.dim() == 2 && x.size(0) != 1 && x.size(0) <= kMaxRows && x.size(1) > 0,
                    "batch statistics need [rows, channels] with more than one row, not ", x.sizes());
  for (const Tensor& vector : vectors) {
    TORCH_CHECK_VALUE(vector.dim() == 1 && vector.size(0) == x.size(1) && vector.device() == x.device() &&
                          vector.scalar_type() == (x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat),
                      "a norm's vector of ", vector.sizes(), " and ", dtype_name(vector), " on ", vector.device(),
                      " does not suit features of ", x.sizes(), " and ", dtype_name(x), " on ", x.device());
  }
}

[[maybe_unused]] BatchNorm describe(const Tensor& x, const Tensor& scale, const Tensor& shift, double epsilon) {
  BatchNorm norm;
  norm.rows = x.size(0);
  norm.channels = c10::checked_convert<int>(x.size(1), "channels");
  norm.dtype = dtype_of(x, "features");
  norm.scale = scale.const_data_ptr();
  norm.shift = shift.const_data_ptr();
  norm.epsilon = epsilon;
  return norm;
}

// y; the mean and the inverse deviation, for the gradient; and the mean and the unbiased variance, for running ones.
std::tuple<Tensor, Tensor, Tensor> normalize(const Tensor& features, const Tensor& weight, const Tensor& bias,
                                             double epsilon) {
  const at::NoGradGuard no_gradient;
  check(features, {weight, bias});
  const Tensor x = packed(features), scale = packed(weight), shift = packed(bias);
  const TorchContext context(x.device());
  const Tensor moments = at::zeros({2, x.size(1)}, scale.options());
  if (x.size(0) == 0) return {x.clone(), moments.clone(), moments};
#ifdef SPCONV_CUDA
  if (x.is_cuda() && x.scalar_type() != at::kDouble) {
    const Tensor y = context.empty(x.sizes(), x.scalar_type()), saved = context.empty(moments.sizes(), at::kFloat);
    auto* mean = moments.data_ptr<float>();
    spconv::batch_norm(context, describe(x, scale, shift, epsilon), {mean, mean + x.size(1), 1, nullptr},
                       x.const_data_ptr(), y.data_ptr(), saved.data_ptr<float>());
    return {y, saved, moments};
  }
#endif
  const auto [y, mean, inverse_deviation] =
      at::native_batch_norm(x, scale, shift, moments[0], moments[1], true, 1, epsilon);
  return {y, at::stack({mean, inverse_deviation}), moments};
}

// The gradients of x, scale and shift.
std::tuple<Tensor, Tensor, Tensor> normalize_gradient(const Tensor& gradient, const Tensor& features,
                                                      const Tensor& weight, const Tensor& bias,
                                                      const Tensor& statistics, double epsilon) {
  const at::NoGradGuard no_gradient;
  check(features, {weight, bias, statistics[0], statistics[1]});
  TORCH_CHECK_VALUE(gradient.sizes() == features.sizes() && gradient.scalar_type() == features.scalar_type() &&
                        gradient.device() == features.device(),
                    "a norm's gradient must be like its features");
  const Tensor y_grad = packed(gradient), x = packed(features), scale = packed(weight), shift = packed(bias),
               saved = packed(statistics);
  if (x.size(0) == 0)
    return {x.clone(), at::zeros(scale.sizes(), scale.options()), at::zeros(shift.sizes(), shift.options())};
#ifdef SPCONV_CUDA
  if (x.is_cuda() && x.scalar_type() != at::kDouble) {
    const TorchContext context(x.device());
    const Tensor x_grad = context.empty(x.sizes(), x.scalar_type());
    const Tensor scale_grad = context.empty(scale.sizes(), at::kFloat),
                 shift_grad = context.empty(shift.sizes(), at::kFloat);
    batch_norm_gradient(context, describe(x, scale, shift, epsilon), saved.const_data_ptr<float>(), x.const_data_ptr(),
                        y_grad.const_data_ptr(), x_grad.data_ptr(), scale_grad.data_ptr(), shift_grad.data_ptr());
    return {x_grad, scale_grad, shift_grad};
  }
#endif
  return at::native_batch_norm_backward(y_grad, x, scale, {}, {}, saved[0], saved[1], true, epsilon,
                                        {true, true, true});
}
}  // namespace

TORCH_LIBRARY_FRAGMENT(spconv, library) {
  library.set_python_module("spconv.pytorch._ops.operators");
  define(library,
         "normalize(Tensor x, Tensor scale, Tensor shift, float epsilon) -> (Tensor y, Tensor saved, Tensor moments)",
         normalize);
  define(library,
         "normalize_gradient(Tensor y_grad, Tensor x, Tensor scale, Tensor shift, Tensor saved, float epsilon) -> "
         "(Tensor, Tensor, Tensor)",
         normalize_gradient);
}

}  // namespace spconv::pytorch
