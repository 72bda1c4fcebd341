// Working through a Matrix a pack of channels at a time.
#pragma once

#include "portable/packs.h"
#include "require.h"
#include "spconv/segments.h"

namespace spconv::detail {

// The wide counterpart of a Pack<T, N>, which may be larger than what arrays are aligned to.
template <class T, int N>
struct alignas(N == 1 ? sizeof(Wide<T>) : 16) WidePack {
  Wide<T> values[N];
};

template <class T, int N>
SPCONV_HD Pack<T, N> narrowed(const Wide<T> (&values)[N]) {
  Pack<T, N> pack;
  SPCONV_UNROLL
  for (int c = 0; c < N; ++c) pack.values[c] = T(values[c]);
  return pack;
}

// Checks the matrix, and calls body(T{}, the length of a pack as a constant, the packs in a row).
template <class Body>
void with_packs_of(const Matrix& x, Body&& body) {
  require(x.rows >= 0 && x.channels >= 0, "a matrix cannot have ", x.rows, " rows and ", x.channels, " channels");
  require_aligned_array("x", x.data, x.rows * x.channels);
  with_type(x.dtype, [&](auto element) {
    with_pack<decltype(element)>(x.channels, [&](auto length) { body(element, length, x.channels / length()); });
  });
}

}  // namespace spconv::detail
