#include "portable/rowwise.h"

#include "portable/for_each.h"
#include "portable/packs.h"

namespace spconv::detail {

namespace {
// Rows of `width` packs.
template <class T, int N>
struct PackedRows {
  Rows rows;
  int width;
  const Pack<T, N>* x;
  Pack<T, N>* y;

  // y = function(x, channel) on one pack.
  template <class Function>
  SPCONV_HD void map(int64_t row, int column, const Function& function) const {
    if (row >= rows.given()) return;
    Pack<T, N> pack = x[row * width + column];
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) pack.values[i] = T(function(widen(pack.values[i]), column * N + i));
    y[row * width + column] = pack;
  }

  // The mean of function(x) over a row.
  template <class Function>
  SPCONV_HD float mean(int64_t row, const Function& function) const {
    float sums[N] = {};
    for (int column = 0; column < width; ++column) {
      const Pack<T, N> pack = x[row * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) sums[i] += function(widen(pack.values[i]));
    }
    SPCONV_UNROLL
    for (int i = 1; i < N; ++i) sums[0] += sums[i];
    return sums[0] / static_cast<float>(width * N);
  }
};

template <class Body>
void with_packed_rows(const Features& x, void* y, const Body& body) {
  with_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      with_pack<T>(x.channels, [&](auto length) {
        constexpr int kN = decltype(length)::value;
        body(PackedRows<T, kN>{x.rows, x.channels / kN, static_cast<const Pack<T, kN>*>(x.data),
                               static_cast<Pack<T, kN>*>(y)});
      });
    }
  });
}

SPCONV_HD float activated(Activation function, float slope, float x) {
  constexpr float kRootOfHalf = 0.70710678F, kRootOfTwoOverPi = 0.79788456F;
  switch (function) {
    case Activation::kGelu:
      return 0.5F * x * (1 + erff(x * kRootOfHalf));
    case Activation::kGeluTanh:
      return 0.5F * x * (1 + tanhf(kRootOfTwoOverPi * (x + 0.044715F * x * x * x)));
    case Activation::kSilu:
      return x / (1 + expf(-x));
    case Activation::kSigmoid:
      return 1 / (1 + expf(-x));
    case Activation::kLeakyRelu:
      break;
  }
  return x > 0 ? x : x * slope;
}

template <class Packed>
struct Activate {
  Packed packed;
  Activation function;
  float slope;

  SPCONV_HD void operator()(int64_t row, int column) const {
    packed.map(row, column, [&](float x, int /*channel*/) { return activated(function, slope, x); });
  }
};

struct Moments {
  float mean, inverse_deviation;
};

template <class Packed>
struct FindMoments {
  Packed packed;
  float epsilon;
  Moments* moments;

  SPCONV_HD void operator()(int64_t row) const {
    if (row >= packed.rows.given()) return;
    const float mean = packed.mean(row, [](float x) { return x; });
    const float variance = packed.mean(row, [&](float x) { return (x - mean) * (x - mean); });
    moments[row] = {mean, 1 / sqrtf(variance + epsilon)};
  }
};

template <class Packed>
struct NormalizeRows {
  Packed packed;
  const Moments* moments;
  const float *scale, *shift;

  SPCONV_HD void operator()(int64_t row, int column) const {
    packed.map(row, column, [&](float x, int channel) {
      const float normal = (x - moments[row].mean) * moments[row].inverse_deviation;
      return normal * (scale != nullptr ? scale[channel] : 1) + (shift != nullptr ? shift[channel] : 0);
    });
  }
};

struct SumChannels {
  Features x;
  int channels, terms;
  void* y;

  SPCONV_HD void operator()(int64_t row, int channel) const {
    if (row >= x.rows.given()) return;
    const int64_t i = row * channels + channel;
    float sum = 0;
    for (int term = 0; term < terms; ++term) sum += load_as<float>(x.data, x.dtype, i * terms + term);
    store_as(y, x.dtype, i, sum);
  }
};
}  // namespace

void activate(const Context& context, const Features& x, Activation function, float slope, void* y) {
  with_packed_rows(x, y, [&](auto packed) {
    for_each_cell(context, x.rows.capacity, packed.width, Activate<decltype(packed)>{packed, function, slope});
  });
}

void layer_norm(const Context& context, const Features& x, const float* scale, const float* shift, float epsilon,
                void* y) {
  const Buffer<Moments> moments(context, x.rows.capacity);
  with_packed_rows(x, y, [&](auto packed) {
    using Packed = decltype(packed);
    for_each(context, x.rows.capacity, FindMoments<Packed>{packed, epsilon, moments.on(context)});
    for_each_cell(context, x.rows.capacity, packed.width,
                  NormalizeRows<Packed>{packed, moments.on(context), scale, shift});
  });
}

void sum_channels(const Context& context, const Features& x, int channels, void* y) {
  for_each_cell(context, x.rows.capacity, channels, SumChannels{x, channels, x.channels / channels, y});
}

}  // namespace spconv::detail
