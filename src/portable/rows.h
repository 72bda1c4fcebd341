// The small operations that a network needs between its layers. Arrays are aligned to 16 bytes.
#pragma once

#include "portable/portable.h"
#include "spconv/convolution.h"

namespace spconv::detail {

// y = the epilogue of x, with x in the place of a convolution's sum. Not for fp64.
void apply_epilogue(const Context& context, DType dtype, Rows rows, int channels, const void* x,
                    const Epilogue& epilogue, void* y);

// Copies [rows, width] bytes into [rows, target_width], from column `first` on.
void place_bytes(const Context& context, Rows rows, const void* source, int width, void* target, int target_width,
                 int first);

// The values travel as a kernel's arguments: nothing waits, and the caller may change them at once.
void write_integers(const Context& context, const std::vector<int32_t>& values, int32_t* target);

}  // namespace spconv::detail
