// How the fused kernels multiply.
#pragma once

#include <stdexcept>

#include "device.h"
#include "spconv/convolution.h"

namespace spconv::cuda {

// kFloat32 has fp32's accuracy: by multiply-adds, or on Hopper by six products of bf16 parts.
enum class Math { kFloat16, kBFloat16, kTf32, kFloat32, kInt8 };

constexpr bool has_math(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kFloat32:
      return true;
    case DType::kFloat64:
      break;
  }
  return false;
}

inline Math math_of(const Device& device, const Convolution& conv) {
  switch (conv.dtype) {
    case DType::kFloat16:
      return Math::kFloat16;
    case DType::kBFloat16:
      return Math::kBFloat16;
    case DType::kFloat32:
      return conv.allow_tf32 && device.capability >= 80 ? Math::kTf32 : Math::kFloat32;
    case DType::kFloat64:
      break;
  }
  throw std::logic_error("the fused kernels have no fp64");
}

constexpr const char* name_of(Math math) {
  switch (math) {
    case Math::kFloat16:
      return "fp16";
    case Math::kBFloat16:
      return "bf16";
    case Math::kTf32:
      return "TF32";
    case Math::kInt8:
      return "int8";
    case Math::kFloat32:
      break;
  }
  return "fp32";
}

// The least of 16, 32, 64 and 128 that holds `channels`, or 128.
constexpr int width_for(int channels) { return channels <= 16 ? 16 : channels <= 32 ? 32 : channels <= 64 ? 64 : 128; }

}  // namespace spconv::cuda
