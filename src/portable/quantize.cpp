// Between int8 and the other dtypes.
#include "int8_layer.h"
#include "portable/for_each.h"
#include "require.h"
#include "spconv/int8.h"

namespace spconv {

using namespace detail;

namespace {
// A thread takes this many adjacent values, whatever rows they are in.
constexpr int kRun = 8;

template <class From, class To>
struct Convert {
  Rows rows;
  int channels;
  float factor;
  const From* x;
  To* y;

  SPCONV_HD void operator()(int64_t run) const {
    const int64_t first = run * kRun;
    const int64_t left = rows.in_use() * channels - first;
    if (left >= kRun) {
      *reinterpret_cast<Run<To>*>(y + first) = converted(*reinterpret_cast<const Run<From>*>(x + first));
    } else {
      for (int i = 0; i < left; ++i) y[first + i] = converted({{x[first + i]}}).values[0];
    }
  }

  template <class T>
  struct alignas(sizeof(T) == 1 ? kRun : 16) Run {
    T values[kRun];
  };

  SPCONV_HD Run<To> converted(const Run<From> from) const {
    if constexpr (std::is_same_v<To, int8_t>) {
      Pack<uint32_t, kRun / 4> words;
      SPCONV_UNROLL
      for (int i = 0; i < kRun / 4; ++i) {
        const From* four = from.values + 4 * i;
        words.values[i] = quantized({widen(four[0]), widen(four[1]), widen(four[2]), widen(four[3])}, factor);
      }
      return bit_cast<Run<To>>(words);
    } else {
      Run<To> to;
      SPCONV_UNROLL
      for (int i = 0; i < kRun; ++i) to.values[i] = To(static_cast<float>(from.values[i]) * factor);
      return to;
    }
  }
};

template <class From, class To>
void convert(const Context& context, const Quantization& matrix, float factor, const From* x, To* y) {
  require(matrix.rows >= 0 && matrix.channels >= 0, "a matrix cannot have ", matrix.rows, " rows and ", matrix.channels,
          " channels");
  require_scale("the scale", matrix.scale);
  const int64_t size = matrix.rows * matrix.channels;
  require_aligned_array("x", x, size);
  require_aligned_array("y", y, size);
  for_each(context, ceil_div(size, kRun),
           Convert<From, To>{{matrix.rows, matrix.count}, matrix.channels, factor, x, y});
}

template <class Body>
void with_float(DType dtype, const Body& body) {
  with_type(dtype, [&](auto zero) {
    if constexpr (std::is_same_v<decltype(zero), double>) {
      refuse("int8 converts from and to fp16, bf16 and fp32, not fp64");
    } else {
      body(zero);
    }
  });
}
}  // namespace

void quantize(const Context& context, const Quantization& matrix, const void* x, int8_t* y) {
  with_float(matrix.dtype,
             [&](auto zero) { convert(context, matrix, 1 / matrix.scale, static_cast<const decltype(zero)*>(x), y); });
}

void dequantize(const Context& context, const Quantization& matrix, const int8_t* x, void* y) {
  with_float(matrix.dtype,
             [&](auto zero) { convert(context, matrix, matrix.scale, x, static_cast<decltype(zero)*>(y)); });
}

}  // namespace spconv
