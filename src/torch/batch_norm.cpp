#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/batch_norm.h>

#include <utility>

#include "context.h"
#include "keep.h"
#include "norm_kernels.h"
#include "record.h"
#include "spconv/geometry.h"

namespace spconv::pytorch {

namespace {
thread_local bool has_device_to_itself = false;
}  // namespace

bool set_device_to_itself(bool value) { return std::exchange(has_device_to_itself, value); }

#ifdef SPCONV_CUDA
namespace {
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

void* data_or_null(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }

NormGradients run_backward(BatchNorm norm, const SavedNorm& saved, const at::Tensor& y_grad,
                           std::array<bool, 3> wanted) {
  SPCONV_RECORD("batch_norm_gradient");
  const TorchContext context(y_grad.device());
  const auto like = [&](const at::Tensor& input, bool needed) {
    return needed ? context.empty(input.sizes(), input.scalar_type()) : at::Tensor();
  };
  NormGradients grads = {like(saved.x, wanted[0]), like(saved.scale, wanted[1]), like(saved.shift, wanted[2]),
                         like(saved.x, saved.mask.defined())};
  // Saved-tensor hooks may have moved the arrays since the forward pass.
  const auto contiguous = [](const at::Tensor& array) { return array.defined() ? array.contiguous() : array; };
  const at::Tensor scale = contiguous(saved.scale), shift = contiguous(saved.shift), mask = contiguous(saved.mask);
  norm.scale = data_or_null(scale);
  norm.shift = data_or_null(shift);
  batch_norm_gradient(context, norm, saved.statistics.contiguous().const_data_ptr<float>(),
                      packed(saved.x).const_data_ptr(), packed(y_grad).const_data_ptr(), data_or_null(grads.x),
                      data_or_null(grads.scale), data_or_null(grads.shift),
                      static_cast<const uint8_t*>(data_or_null(mask)), data_or_null(grads.residual));
  if (!mask.defined()) grads.residual = y_grad;
  return grads;
}

// The same in ATen's operators, which autograd can differentiate again. It casts the vectors to their dtypes.
NormGradients composed_backward(const BatchNorm& norm, const SavedNorm& saved, const at::Tensor& y_grad) {
  const at::Tensor x = saved.x.to(at::kFloat);
  const at::Tensor centred = x - (norm.use_batch_statistics ? x.mean(0) : saved.statistics[0]);
  const at::Tensor inverse_deviation =
      norm.use_batch_statistics ? ((centred * centred).mean(0) + norm.epsilon).rsqrt() : saved.statistics[1];
  const at::Tensor normalized = centred * inverse_deviation;
  const at::Tensor factor = saved.scale.defined() ? inverse_deviation * saved.scale : inverse_deviation;

  at::Tensor before_relu = y_grad;
  if (saved.mask.defined()) {
    const at::Tensor bits = at::arange(norm.channels_per_mask_byte(), saved.mask.options());
    before_relu =
        y_grad.masked_fill(saved.mask.unsqueeze(2).bitwise_right_shift(bits).bitwise_and(1).flatten(1) == 0, 0);
  } else if (norm.relu) {
    const at::Tensor y = saved.shift.defined() ? centred * factor + saved.shift : centred * factor;
    before_relu = y_grad.masked_fill(y.to(y_grad.scalar_type()) <= 0, 0);
  }
  at::Tensor grad = before_relu.to(at::kFloat);
  const at::Tensor scale_grad = (grad * normalized).sum(0), shift_grad = grad.sum(0);
  if (norm.use_batch_statistics) grad = grad - (shift_grad + normalized * scale_grad) / norm.rows;
  return {(grad * factor).to(y_grad.scalar_type()), scale_grad, shift_grad, before_relu};
}

struct FusedBatchNorm : torch::autograd::Function<FusedBatchNorm> {
  struct State {
    BatchNorm norm;
    bool has_residual;
  };

  // Scale and shift come a second time, beside the norm, for autograd to see them.
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const std::optional<at::Tensor>& /*scale*/,
                            const std::optional<at::Tensor>& /*shift*/, const std::optional<at::Tensor>& residual,
                            const Norm& norm, const BatchNorm& description) {
    SavedNorm saved;
    at::Tensor y = norm_forward(description, norm, x, residual.value_or(at::Tensor()), &saved);
    ctx->save_for_backward({saved.x, saved.scale, saved.shift, saved.statistics, saved.mask});
    keep(ctx, std::make_shared<const State>(State{description, residual.has_value()}));
    return y;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list tensors = ctx->get_saved_variables();
    const SavedNorm saved{tensors[0], tensors[1], tensors[2], tensors[3], tensors[4]};
    const auto state = take<State>(ctx);
    const auto wanted =
        gradients_wanted<4>(ctx, {true, saved.scale.defined(), saved.shift.defined(), state->has_residual});
    const NormGradients found = norm_backward(state->norm, saved, grads[0], {wanted[0], wanted[1], wanted[2]});
    variable_list result = {found.x, found.scale, found.shift, found.residual, {}, {}};
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) result[i].reset();
    }
    return result;
  }
};
}  // namespace

std::optional<BatchNorm> describe_norm(const at::Tensor& like, int64_t rows, int64_t channels, const Norm& norm) {
  const at::ScalarType type = like.scalar_type();
  if (!like.is_cuda() || rows < (norm.use_batch_statistics ? 2 : 1) || rows > kMaxRows || channels < 1 ||
      channels > kMaxRows || (type != at::kHalf && type != at::kBFloat16 && type != at::kFloat)) {
    return {};
  }
  const bool has_running = norm.running_mean.defined();
  if (has_running != norm.running_var.defined() || (!has_running && !norm.use_batch_statistics) ||
      needs_gradient(norm.running_mean, norm.running_var)) {
    return {};
  }
  const at::Tensor& count = norm.batches_tracked;
  if (count.defined() && (count.device() != like.device() || count.scalar_type() != at::kLong || count.numel() != 1)) {
    return {};
  }
  const at::Tensor* first = nullptr;
  for (const at::Tensor* vector : {&norm.scale, &norm.shift, &norm.running_mean, &norm.running_var}) {
    if (!vector->defined()) continue;
    if (first == nullptr) first = vector;
    if (vector->device() != like.device() || vector->dim() != 1 || vector->size(0) != channels ||
        !vector->is_contiguous() || vector->scalar_type() != first->scalar_type()) {
      return {};
    }
  }
  const bool in_fp32 = first == nullptr || first->scalar_type() == at::kFloat;
  if (!in_fp32 && first->scalar_type() != type) return {};
  const DType dtype = dtype_of(like, "features");
  return BatchNorm{rows,
                   static_cast<int>(channels),
                   dtype,
                   in_fp32 ? DType::kFloat32 : dtype,
                   data_or_null(norm.scale),
                   data_or_null(norm.shift),
                   norm.use_batch_statistics,
                   norm.epsilon,
                   norm.relu,
                   has_device_to_itself};
}

at::Tensor norm_forward(const BatchNorm& description, const Norm& norm, const at::Tensor& x, const at::Tensor& residual,
                        SavedNorm* saved) {
  SPCONV_RECORD("batch_norm");
  const TorchContext context(x.device());
  at::Tensor y = context.empty(x.sizes(), x.scalar_type());
  at::Tensor statistics, mask;
  if (saved != nullptr) {
    statistics = context.empty({2, x.size(1)}, at::kFloat);
    if (residual.defined() && norm.relu) {
      mask = context.empty({x.size(0), x.size(1) / description.channels_per_mask_byte()}, at::kByte);
    }
    *saved = {x, norm.scale, norm.shift, statistics, mask};
  }
  const RunningStatistics running{data_or_null(norm.running_mean), data_or_null(norm.running_var), norm.momentum,
                                  static_cast<int64_t*>(data_or_null(norm.batches_tracked))};
  spconv::batch_norm(context, description, running, packed(x).const_data_ptr(), y.data_ptr(),
                     static_cast<float*>(data_or_null(statistics)),
                     residual.defined() ? packed(residual).const_data_ptr() : nullptr,
                     static_cast<uint8_t*>(data_or_null(mask)));
  return y;
}

NormGradients norm_backward(const BatchNorm& description, const SavedNorm& saved, const at::Tensor& y_grad,
                            std::array<bool, 3> wanted) {
  return at::GradMode::is_enabled() ? composed_backward(description, saved, y_grad)
                                    : run_backward(description, saved, y_grad, wanted);
}
#endif

at::Tensor batch_norm(const at::Tensor& features, const Norm& norm, const at::Tensor& residual) {
#ifdef SPCONV_CUDA
  if (const auto description =
          features.dim() == 2 ? describe_norm(features, features.size(0), features.size(1), norm) : std::nullopt) {
    if (!needs_gradient(features, norm.scale, norm.shift, residual)) {
      return norm_forward(*description, norm, features, residual, nullptr);
    }
    return FusedBatchNorm::apply(features, if_defined(norm.scale), if_defined(norm.shift), if_defined(residual), norm,
                                 *description);
  }
#endif
  SPCONV_RECORD("batch_norm");
  // torch.nn.functional makes this check, and ATen does not.
  TORCH_CHECK_VALUE(!norm.use_batch_statistics || features.dim() != 2 || features.size(0) != 1,
                    "Expected more than 1 value per channel when training, got input size torch.Size(",
                    features.sizes(), ")");
  if (norm.batches_tracked.defined()) norm.batches_tracked.add_(1);
  at::Tensor y = at::batch_norm(features, norm.scale, norm.shift, norm.running_mean, norm.running_var,
                                norm.use_batch_statistics, norm.momentum, norm.epsilon, true);
  if (residual.defined()) y = y.add(residual);
  return norm.relu ? y.relu_() : y;
}

at::Tensor batch_norm(const at::Tensor& features, const Norm& norm) { return batch_norm(features, norm, {}); }

}  // namespace spconv::pytorch
