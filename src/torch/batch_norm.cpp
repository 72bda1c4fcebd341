#include "batch_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/batch_norm.h>

#include "context.h"
#include "keep.h"
#include "record.h"
#include "spconv/batch_norm.h"
#include "spconv/geometry.h"

namespace spconv::pytorch {

namespace {
#ifdef SPCONV_CUDA
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The dtype that the norm's vectors share, if the kernels can take the call. ATen takes the rest, mistakes included,
// so that every error is PyTorch's own.
std::optional<DType> kernel_parameter_dtype(const at::Tensor& x, const Norm& norm) {
  const at::ScalarType type = x.scalar_type();
  if (!x.is_cuda() || x.dim() != 2 || x.numel() == 0 || x.size(0) > kMaxRows || x.size(1) > kMaxRows ||
      (type != at::kHalf && type != at::kBFloat16 && type != at::kFloat)) {
    return {};
  }
  const bool has_running = norm.running_mean.defined();
  if (has_running != norm.running_var.defined() || (!has_running && !norm.use_batch_statistics) ||
      needs_gradient(norm.running_mean, norm.running_var)) {
    return {};
  }
  const at::Tensor& count = norm.batches_tracked;
  if (count.defined() && (count.device() != x.device() || count.scalar_type() != at::kLong || count.numel() != 1)) {
    return {};
  }
  const at::Tensor* first = nullptr;
  for (const at::Tensor* vector : {&norm.scale, &norm.shift, &norm.running_mean, &norm.running_var}) {
    if (!vector->defined()) continue;
    if (first == nullptr) first = vector;
    if (vector->device() != x.device() || vector->dim() != 1 || vector->size(0) != x.size(1) ||
        !vector->is_contiguous() || vector->scalar_type() != first->scalar_type()) {
      return {};
    }
  }
  if (first == nullptr || first->scalar_type() == at::kFloat) return DType::kFloat32;
  return first->scalar_type() == type ? std::optional(dtype_of(x, "features")) : std::nullopt;
}

void* data_or_null(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }

// `saved`, unless null, receives what the gradient needs.
at::Tensor run_forward(const at::Tensor& x, const Norm& norm, const BatchNorm& description, at::Tensor* saved) {
  const TorchContext context(x.device());
  at::Tensor y = context.empty(x.sizes(), x.scalar_type());
  if (saved != nullptr) *saved = context.empty({2, x.size(1)}, at::kFloat);
  const RunningStatistics running{data_or_null(norm.running_mean), data_or_null(norm.running_var), norm.momentum,
                                  static_cast<int64_t*>(data_or_null(norm.batches_tracked))};
  spconv::batch_norm(context, description, running, packed(x).const_data_ptr(), y.data_ptr(),
                     saved != nullptr ? saved->data_ptr<float>() : nullptr);
  return y;
}

// What forward leaves for backward.
struct Saved {
  at::Tensor x, scale, shift, statistics;
};

// The gradients of x, scale and shift.
using Gradients = std::array<at::Tensor, 3>;

Gradients run_backward(BatchNorm norm, const Saved& saved, const at::Tensor& y_grad, std::array<bool, 3> wanted) {
  SPCONV_RECORD("batch_norm_gradient");
  const TorchContext context(y_grad.device());
  const auto like = [&](const at::Tensor& input, bool needed) {
    return needed ? context.empty(input.sizes(), input.scalar_type()) : at::Tensor();
  };
  Gradients grads = {like(saved.x, wanted[0]), like(saved.scale, wanted[1]), like(saved.shift, wanted[2])};
  // Saved-tensor hooks may have moved the vectors since the forward pass.
  const auto contiguous = [](const at::Tensor& vector) { return vector.defined() ? vector.contiguous() : vector; };
  const at::Tensor scale = contiguous(saved.scale), shift = contiguous(saved.shift);
  norm.scale = data_or_null(scale);
  norm.shift = data_or_null(shift);
  batch_norm_gradient(context, norm, saved.statistics.contiguous().const_data_ptr<float>(),
                      packed(saved.x).const_data_ptr(), packed(y_grad).const_data_ptr(), data_or_null(grads[0]),
                      data_or_null(grads[1]), data_or_null(grads[2]));
  return grads;
}

// The same in ATen's operators, which autograd can differentiate again. It also casts the results to their dtypes.
Gradients composed_backward(const BatchNorm& norm, const Saved& saved, const at::Tensor& y_grad) {
  const at::Tensor x = saved.x.to(at::kFloat);
  const at::Tensor centred = x - (norm.use_batch_statistics ? x.mean(0) : saved.statistics[0]);
  const at::Tensor inverse_deviation =
      norm.use_batch_statistics ? ((centred * centred).mean(0) + norm.epsilon).rsqrt() : saved.statistics[1];
  const at::Tensor normalized = centred * inverse_deviation;
  const at::Tensor factor = saved.scale.defined() ? inverse_deviation * saved.scale : inverse_deviation;

  at::Tensor grad = y_grad.to(at::kFloat);
  if (norm.relu) {
    const at::Tensor y = saved.shift.defined() ? centred * factor + saved.shift : centred * factor;
    grad = grad.masked_fill(y.to(y_grad.scalar_type()) <= 0, 0);
  }
  const at::Tensor scale_grad = (grad * normalized).sum(0), shift_grad = grad.sum(0);
  if (norm.use_batch_statistics) grad = grad - (shift_grad + normalized * scale_grad) / norm.rows;
  return {grad * factor, scale_grad, shift_grad};
}

struct FusedBatchNorm : torch::autograd::Function<FusedBatchNorm> {
  // Scale and shift come a second time, beside the norm, for autograd to see them.
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const std::optional<at::Tensor>& /*scale*/,
                            const std::optional<at::Tensor>& /*shift*/, const Norm& norm,
                            const BatchNorm& description) {
    at::Tensor statistics;
    at::Tensor y = run_forward(x, norm, description, &statistics);
    ctx->save_for_backward({x, norm.scale, norm.shift, statistics});
    keep(ctx, std::make_shared<const BatchNorm>(description));
    return y;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list tensors = ctx->get_saved_variables();
    const Saved saved{tensors[0], tensors[1], tensors[2], tensors[3]};
    const auto norm = take<BatchNorm>(ctx);
    std::array<bool, 3> wanted = {};
    for (size_t i = 0, edge = 0; i < wanted.size(); ++i) {
      wanted[i] = tensors[i].defined() && ctx->needs_input_grad(edge++);  // an absent tensor has no edge
    }
    const Gradients found = at::GradMode::is_enabled() ? composed_backward(*norm, saved, grads[0])
                                                       : run_backward(*norm, saved, grads[0], wanted);
    variable_list result(5);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) result[i] = found[i];
    }
    return result;
  }
};

at::Tensor fused_batch_norm(const at::Tensor& x, const Norm& norm, DType parameter_dtype) {
  const BatchNorm description{x.size(0),
                              static_cast<int>(x.size(1)),
                              dtype_of(x, "features"),
                              parameter_dtype,
                              data_or_null(norm.scale),
                              data_or_null(norm.shift),
                              norm.use_batch_statistics,
                              norm.epsilon,
                              norm.relu};
  if (!needs_gradient(x, norm.scale, norm.shift)) return run_forward(x, norm, description, nullptr);
  const auto optional = [](const at::Tensor& tensor) {
    return tensor.defined() ? std::optional(tensor) : std::nullopt;
  };
  return FusedBatchNorm::apply(x, optional(norm.scale), optional(norm.shift), norm, description);
}
#endif
}  // namespace

at::Tensor batch_norm(const at::Tensor& features, const Norm& norm) {
  SPCONV_RECORD("batch_norm");
  // torch.nn.functional makes this check, and ATen does not.
  TORCH_CHECK_VALUE(!norm.use_batch_statistics || features.dim() != 2 || features.size(0) != 1,
                    "Expected more than 1 value per channel when training, got input size torch.Size(",
                    features.sizes(), ")");
#ifdef SPCONV_CUDA
  if (const auto dtype = kernel_parameter_dtype(features, norm)) return fused_batch_norm(features, norm, *dtype);
#endif
  if (norm.batches_tracked.defined()) norm.batches_tracked.add_(1);
  const at::Tensor y = at::batch_norm(features, norm.scale, norm.shift, norm.running_mean, norm.running_var,
                                      norm.use_batch_statistics, norm.momentum, norm.epsilon, true);
  return norm.relu ? y.relu() : y;
}

}  // namespace spconv::pytorch
