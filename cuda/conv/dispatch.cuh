// From run-time choices to template arguments.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "conv/problem.h"
#include "portable/scalar.h"

namespace spconv::cuda {

template <Math kMath>
using Element = std::conditional_t<kMath == Math::kFloat16, detail::Half,
                                   std::conditional_t<kMath == Math::kBFloat16, detail::BFloat16, float>>;

// Calls body(constant) with the one of kOptions that equals `value`.
template <auto... kOptions, class Value, class Body>
void with_constant(Value value, const Body& body) {
  if (!((value == kOptions && (body(std::integral_constant<Value, kOptions>{}), true)) || ...)) {
    throw std::logic_error("spconv has no kernel for the chosen tile");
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

}  // namespace spconv::cuda
