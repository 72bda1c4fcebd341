// Choosing how many adjacent elements a thread moves at once.
#pragma once

#include <type_traits>

#include "portable/scalar.h"

namespace spconv::detail {

// Calls body(n) with the length of the widest pack of T, as a constant, if it divides `count`, and otherwise with 1.
template <class T, class Body>
void with_pack(int64_t count, Body&& body) {
  constexpr int kWidest = sizeof(T) == 1 ? 8 : 16 / sizeof(T);
  if (count % kWidest == 0) return body(std::integral_constant<int, kWidest>{});
  body(std::integral_constant<int, 1>{});
}

}  // namespace spconv::detail
