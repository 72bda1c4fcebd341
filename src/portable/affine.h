#pragma once

#include "portable/scalar.h"
#include "spconv/convolution.h"

namespace spconv::detail {

// An epilogue's bias and norm for one channel, as y = sum * scale + shift.
template <class W>
struct Affine {
  W scale, shift;
};

template <class W>
SPCONV_HD Affine<W> affine_of(const Epilogue& epilogue, int channel) {
  const auto value = [&](const ChannelVector& vector, W absent) {
    return vector.data != nullptr ? load_as<W>(vector.data, vector.dtype, channel) : absent;
  };
  const W variance = value(epilogue.variance, 1);
  const W offset = value(epilogue.bias, 0) - value(epilogue.mean, 0);
  const W shift = value(epilogue.shift, 0);
  W scale = value(epilogue.scale, 1);
  if (epilogue.variance.data != nullptr) scale /= std::sqrt(variance + static_cast<W>(epilogue.epsilon));
  return {scale, offset * scale + shift};
}

}  // namespace spconv::detail
