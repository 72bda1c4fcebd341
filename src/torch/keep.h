// Keeps a core object, such as a rulebook, from an autograd function's forward to its backward.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace spconv::pytorch {

// False when a call may skip its autograd function. A forward-mode tangent must reach it, to be refused and not lost.
template <class... Tensors>
bool needs_gradient(const Tensors&... tensors) {
  const bool recording = at::GradMode::is_enabled();
  return ((tensors.defined() && ((recording && tensors.requires_grad()) || tensors._fw_grad(0).defined())) || ...);
}

struct Kept : torch::CustomClassHolder {
  explicit Kept(std::shared_ptr<const void> value) : value(std::move(value)) {}
  std::shared_ptr<const void> value;
};

template <class T>
void keep(torch::autograd::AutogradContext* ctx, std::shared_ptr<const T> value) {
  ctx->saved_data["kept"] = c10::IValue::make_capsule(c10::make_intrusive<Kept>(std::move(value)));
}

// Like a saved tensor, the object is let go by the last backward that may use it, not by the graph's end.
template <class T>
std::shared_ptr<const T> take(torch::autograd::AutogradContext* ctx) {
  c10::IValue& slot = ctx->saved_data["kept"];
  TORCH_CHECK(slot.isCapsule(), torch::autograd::ERR_BACKWARD_TWICE);
  auto value = std::static_pointer_cast<const T>(static_cast<Kept*>(slot.toCapsule().get())->value);
  if (!torch::autograd::get_current_graph_task_keep_graph()) slot = c10::IValue();
  return value;
}

}  // namespace spconv::pytorch
