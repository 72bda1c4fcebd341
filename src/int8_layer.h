// What an int8 layer must satisfy, and its product on each device.
#pragma once

#include "dataflow.h"
#include "portable/int8.h"

namespace spconv::detail {

// These throw std::invalid_argument.
void require_scale(const char* name, float scale);
void require_int8_shape(int in_channels, int taps, int out_channels);

}  // namespace spconv::detail

namespace spconv::cpu {
void multiply_int8(const Context& context, const detail::Product& product, const detail::Int8Scales& scales);
}

namespace spconv::cuda {
void multiply_int8(const Context& context, const Convolution& conv, const detail::Product& product,
                   const detail::Int8Scales& scales);
}
