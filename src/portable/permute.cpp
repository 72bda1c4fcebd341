#include "portable/permute.h"

#include <functional>
#include <numeric>

#include "portable/for_each.h"
#include "portable/packs.h"

namespace spconv::detail {

namespace {
// The result's axes from the last to the first, each with its stride in the source. Neighbours that stay together
// become one, since each axis costs a division.
struct Walk {
  int count = 0;
  int64_t sizes[kMaxPermutedAxes] = {1}, strides[kMaxPermutedAxes] = {1};

  Walk(const std::vector<int64_t>& shape, const std::vector<int64_t>& axes) {
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      if (shape[*axis] == 1) continue;
      const int64_t stride = std::accumulate(shape.begin() + *axis + 1, shape.end(), int64_t{1}, std::multiplies<>());
      if (count > 0 && stride == sizes[count - 1] * strides[count - 1]) {
        sizes[count - 1] *= shape[*axis];
      } else {
        sizes[count] = shape[*axis];
        strides[count++] = stride;
      }
    }
  }

  SPCONV_HD int64_t source_of(int64_t i) const {
    int64_t source = 0;
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxPermutedAxes; ++axis) {
      if (axis >= count) break;
      const bool is_small = (i | sizes[axis]) >> 32 == 0;  // 64-bit division is slow
      const int64_t rest = is_small ? static_cast<unsigned>(i) / static_cast<unsigned>(sizes[axis]) : i / sizes[axis];
      source += (i - rest * sizes[axis]) * strides[axis];
      i = rest;
    }
    return source;
  }
};

// N divides the result's last axis.
template <class T, int N>
struct Permute {
  Walk walk;
  const T* x;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t i) const {
    const T* const first = x + walk.source_of(i * N);
    Pack<T, N> pack;
    SPCONV_UNROLL
    for (int j = 0; j < N; ++j) pack.values[j] = first[j * walk.strides[0]];
    y[i] = pack;
  }
};

template <class T>
void permute_as(const Context& context, const Walk& walk, int64_t elements, const void* x, void* y) {
  with_pack<T>(walk.sizes[0], [&](auto length) {
    constexpr int kN = decltype(length)::value;
    for_each(context, elements / kN, Permute<T, kN>{walk, static_cast<const T*>(x), static_cast<Pack<T, kN>*>(y)});
  });
}
}  // namespace

void permute(const Context& context, const void* x, int element_bytes, const std::vector<int64_t>& shape,
             const std::vector<int64_t>& axes, void* y) {
  const int64_t elements = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  (element_bytes == 2 ? permute_as<uint16_t> : permute_as<uint32_t>)(context, Walk(shape, axes), elements, x, y);
}

}  // namespace spconv::detail
