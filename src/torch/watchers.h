// What PyTorch's tools need to be told, because native calls pass them by. Each costs next to nothing without its tool.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "spconv/convolution.h"

struct _object;

namespace spconv::pytorch {

// Reports a product over the convolution's pairs to any FlopCounterMode, and for its lifetime hides from that the
// matrix products by which it is computed.
class CountedProduct {
 public:
  CountedProduct(const char* name, const Context& context, const Convolution& conv);

 private:
  std::optional<c10::impl::ExcludeDispatchKeyGuard> hidden_;
};

// Tells activation checkpointing, if that may be at work, of a read of the sparse tensor, or of its sites alone. False
// if that raised.
bool guard_read(PyObject* sparse, bool with_features);

void define_watchers(_object* module);

}  // namespace spconv::pytorch
