// Registering an operator for both devices.
#pragma once

#include <torch/library.h>
#include <torch/version.h>

namespace spconv::pytorch {

// Calls the derivative that Python registered only if one is needed. A compiled graph never needs it, and the trip
// through Python would cost more than the operator.
void record_if_needed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

template <class Result, class... Arguments>
void define(torch::Library& library, const std::string& schema, Result (*function)(Arguments...)) {
  // Later releases of PyTorch turn only their own exception into a ValueError.
  const auto kernel = [function](Arguments... arguments) -> Result {
    try {
      return function(std::forward<Arguments>(arguments)...);
    } catch (const std::invalid_argument& error) {
      C10_THROW_ERROR(ValueError, error.what());
    }
  };
  // Any operator may wait for the device, which a CUDA graph cannot record.
  const std::vector<at::Tag> tags = {
    at::Tag::pt2_compliant_tag,
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
    at::Tag::cudagraph_unsafe,
#endif
  };
  library.def(schema.c_str(), tags);
  const std::string name = schema.substr(0, schema.find('('));
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name.c_str(), torch::dispatch(key, kernel));
  }
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<record_if_needed>()));
  }
}

}  // namespace spconv::pytorch
