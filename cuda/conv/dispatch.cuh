// From run-time choices to template arguments.
#pragma once

#include <iterator>
#include <type_traits>
#include <utility>

#include "conv/problem.h"
#include "portable/scalar.h"
#include "ptx/mma.cuh"
#include "require.h"

namespace spconv::cuda {

template <Math kMath>
constexpr auto element_of() {
  if constexpr (kMath == Math::kFloat16) {
    return detail::Half{};
  } else if constexpr (kMath == Math::kBFloat16) {
    return detail::BFloat16{};
  } else if constexpr (kMath == Math::kInt8) {
    return int8_t{};
  } else {
    static_assert(kMath == Math::kTf32 || kMath == Math::kFloat32);
    return float{};
  }
}

template <Math kMath>
using Element = decltype(element_of<kMath>());

// Otherwise the mma kernels use multiply-adds. For device code.
template <Math kMath>
constexpr bool kOnTensorCores = kMath != Math::kFloat32&& kHasMma<Element<kMath>>;

// Calls body(constant) with the one of kOptions that equals `value`.
template <auto... kOptions, class Value, class Body>
void with_constant(Value value, const Body& body) {
  if (!((value == kOptions && (body(std::integral_constant<Value, kOptions>{}), true)) || ...)) {
    throw std::logic_error("spconv has no kernel for the choice that it made");
  }
}

template <class Body>
void with_16_bit_math(Math math, const Body& body) {
  with_constant<Math::kFloat16, Math::kBFloat16>(math, body);
}

template <class Body>
void with_math(Math math, const Body& body) {
  with_constant<Math::kFloat16, Math::kBFloat16, Math::kTf32, Math::kFloat32>(math, body);
}

// Calls body(rows, columns) with the constants of the one of kTiles that equals `tile`.
template <const auto& kTiles, size_t kIndex = 0, class Body>
void with_tile(Tile tile, const Body& body) {
  if constexpr (kIndex == std::size(kTiles)) {
    detail::refuse("this kernel has no tile of ", tile.rows, " rows and ", tile.columns, " columns");
  } else if (tile.rows == kTiles[kIndex].rows && tile.columns == kTiles[kIndex].columns) {
    body(std::integral_constant<int, kTiles[kIndex].rows>{}, std::integral_constant<int, kTiles[kIndex].columns>{});
  } else {
    with_tile<kTiles, kIndex + 1>(tile, body);
  }
}

}  // namespace spconv::cuda
