// Back from a rulebook's output rows, x, to its input rows, y. Not for submanifold rulebooks.
#pragma once

#include "spconv/pooling.h"

namespace spconv::detail {

// Each row gets the mean of the windows that hold it, or 0. It is average pooling through the reverse table, and shares
// that one's kernels.
void average_unpool(const Context& context, const Pooling& pooling, const void* x, void* y);
void average_unpool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, void* x_grad);

// The same over the windows that the row won in that channel of `pooled`, which has y's rows. NaN is largest, and of
// equal rows the one at the first tap wins.
void max_unpool(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y);

// Its two halves. `winners` is like x, and holds a row or -1.
void find_winners(const Context& context, const Pooling& pooling, const void* pooled, int32_t* winners);
void unpool_to_winners(const Context& context, const Pooling& pooling, const void* x, const int32_t* winners, void* y);

// The adjoint of `unpool_to_winners`. Not for a rulebook with a capacity.
void max_unpool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, const int32_t* winners,
                         void* x_grad);

}  // namespace spconv::detail
