// Back from a rulebook's output rows, x, to its input rows, y. Not for submanifold rulebooks, and not for fp64.
#pragma once

#include "spconv/pooling.h"

namespace spconv::detail {

// Each row gets the mean of the windows that hold it, or 0.
void average_unpool(const Context& context, const Pooling& pooling, const void* x, void* y);

// The same over the windows that the row won in that channel of `pooled`, which has y's rows. NaN is largest, and of
// equal rows the one at the first tap wins.
void max_unpool(const Context& context, const Pooling& pooling, const void* x, const void* pooled, void* y);

}  // namespace spconv::detail
