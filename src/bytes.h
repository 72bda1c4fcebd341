// Plain memory operations, in order with the context's stream.
#pragma once

#include "spconv/context.h"

namespace spconv::detail {

void fill_bytes(const Context& context, void* target, int value, size_t bytes);
void copy_bytes(const Context& context, void* target, const void* source, size_t bytes);

// These wait for the stream.
void synchronize(const Context& context);
void copy_to_host(const Context& context, void* target, const void* source, size_t bytes);

}  // namespace spconv::detail
