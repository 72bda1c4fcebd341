// Max, average and sum pooling over a rulebook's windows, and their derivatives. Arrays are contiguous, aligned to 16
// bytes and on the context's device: x is [input rows, channels] and y is [output rows, channels].
#pragma once

#include "spconv/rulebook.h"

namespace spconv {

// A window without inputs gives 0. The gradients refuse a submanifold rulebook with duplicates.
struct Pooling {
  const Rulebook* rulebook = nullptr;
  int channels = 0;
  DType dtype = DType::kFloat32;
};

// NaN is greater than every number. With `floor_at_zero`, every window also holds a 0.
void max_pool(const Context& context, const Pooling& pooling, const void* x, void* y, bool floor_at_zero);

// Every input that equals an output receives the whole of that output's gradient.
void max_pool_gradient(const Context& context, const Pooling& pooling, const void* x, const void* y, const void* y_grad,
                       void* x_grad);

// The transpose of max_pool_gradient, which second derivatives need.
void max_pool_tangent(const Context& context, const Pooling& pooling, const void* x, const void* y,
                      const void* x_tangent, void* y_tangent);

// Divides by the number of inputs in the window.
void average_pool(const Context& context, const Pooling& pooling, const void* x, void* y);
void average_pool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, void* x_grad);

void sum_pool(const Context& context, const Pooling& pooling, const void* x, void* y);
void sum_pool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, void* x_grad);

}  // namespace spconv
