// The element types, and the way from a DType to one.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "portable/portable.h"
#include "spconv/context.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace spconv::detail {

template <class To, class From>
SPCONV_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Storage types of our own, since a CPU build has neither CUDA's nor PyTorch's. Both round to nearest, ties to even.
struct Half {
  uint16_t bits;

  Half() = default;
  SPCONV_HD explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const auto word = bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffffU;
    uint32_t result = 0x7e00;
    if (magnitude < 0x38800000U) {  // subnormal: adding 0.5 leaves the rounded multiple of 2^-24 in the low bits
      result = bit_cast<uint32_t>(std::fabs(value) + 0.5F) - 0x3f000000U;
    } else if (magnitude < 0x47800000U) {
      result = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    } else if (magnitude <= 0x7f800000U) {
      result = 0x7c00;
    }
    bits = static_cast<uint16_t>(((word >> 16) & 0x8000U) | result);
#endif
  }
  SPCONV_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    float magnitude = static_cast<float>(bits & 0x3ffU) * 0x1p-24F;  // subnormal
    if (shifted >= 0x00800000U)
      magnitude = bit_cast<float>(shifted + (shifted >= 0x0f800000U ? 0x70000000U : 0x38000000U));
    return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  SPCONV_HD explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const auto word = bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : static_cast<uint16_t>((word + 0x7fffU + ((word >> 16) & 1U)) >> 16);
#endif
  }
  SPCONV_HD explicit operator float() const { return bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
};

template <class T>
struct WideOf {
  static_assert(std::is_floating_point_v<T> || std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>);
  using Type = std::conditional_t<std::is_same_v<T, double>, double, float>;
};

// The type that sums of T are kept in.
template <class T>
using Wide = typename WideOf<T>::Type;

constexpr DType wide_dtype(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kFloat32:
      return DType::kFloat32;
    case DType::kFloat64:
      break;
  }
  return DType::kFloat64;
}

template <class T>
SPCONV_HD Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

// Element i of an array whose type is known only at run time. For small arrays, where a template would not pay.
template <class W>
SPCONV_HD W load_as(const void* data, DType dtype, int64_t i) {
  switch (dtype) {
    case DType::kFloat16:
      return widen(static_cast<const Half*>(data)[i]);
    case DType::kBFloat16:
      return widen(static_cast<const BFloat16*>(data)[i]);
    case DType::kFloat32:
      return static_cast<const float*>(data)[i];
    case DType::kFloat64:
      break;
  }
  return static_cast<W>(static_cast<const double*>(data)[i]);
}

template <class W>
SPCONV_HD void store_as(void* data, DType dtype, int64_t i, W value) {
  switch (dtype) {
    case DType::kFloat16:
      static_cast<Half*>(data)[i] = Half(static_cast<float>(value));
      break;
    case DType::kBFloat16:
      static_cast<BFloat16*>(data)[i] = BFloat16(static_cast<float>(value));
      break;
    case DType::kFloat32:
      static_cast<float*>(data)[i] = static_cast<float>(value);
      break;
    case DType::kFloat64:
      static_cast<double*>(data)[i] = value;
  }
}

// N elements that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
};

// Calls body(T{}) with the element type of `dtype`.
template <class Body>
void with_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
  }
}

}  // namespace spconv::detail
