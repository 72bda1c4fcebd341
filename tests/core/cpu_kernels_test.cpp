// The CPU's kernels for each instruction set that this processor has, on features that a ReLU has left many zeros in.
#include <cmath>

#include "cpu/line_product.h"
#include "reference.h"
#include "spconv/convolution.h"

namespace spconv::test {

class CpuKernels : public WithLayers {
 protected:
  struct Results {
    Values y, weight_grad;
  };

  void TearDown() override { cpu::limit_vectors(cpu::kWidestVectorBytes); }

  Values with_zeros(Values values) {
    for (double& value : values) value = integer(0, 3) == 0 ? value : 0;
    return values;
  }

  Values fractions(int64_t count) {
    Values values(count);
    for (double& value : values) value = std::normal_distribution<double>()(random);
    return values;
  }

  Results computed(DType dtype, int in, int out, const Values& x, const Values& weight, const Values& y_grad) const {
    Convolution conv{layer.rulebook.get(), false, in, out};
    conv.dtype = dtype;
    conv.weight_dtype = detail::wide_dtype(dtype);
    const Array features = array_of(x, dtype), y = blank(rows * out, dtype);
    const Array weight_grad = blank(int64_t{out} * kTaps * in, conv.weight_dtype);
    convolve(context, conv, features.data, array_of(weight, conv.weight_dtype).data, y.data);
    weight_gradient(context, conv, features.data, array_of(y_grad, dtype).data, weight_grad.data);
    return {values_of(y), values_of(weight_grad)};
  }

  void expect_brute_force(DType dtype, int in, int out, const Values& x, const Values& weight, const Values& y_grad) {
    Results expected{Values(y_grad.size()), Values(weight.size())};
    for (const Pair& pair : layer.pairs) {
      for (int o = 0; o < out; ++o) {
        const double* line = &x[pair.input * in];
        const double* weights = &weight[(o * kTaps + pair.tap) * in];
        double* gradients = &expected.weight_grad[(o * kTaps + pair.tap) * in];
        const double upstream = y_grad[pair.output * out + o];
        double sum = 0;
        for (int i = 0; i < in; ++i) {
          sum += weights[i] * line[i];
          gradients[i] += upstream * line[i];
        }
        expected.y[pair.output * out + o] += sum;
      }
    }
    for (const int bytes : {16, 32, 64}) {
      SCOPED_TRACE(testing::Message() << in << " to " << out << " channels, vectors of " << bytes << " bytes");
      cpu::limit_vectors(bytes);
      const Results actual = computed(dtype, in, out, x, weight, y_grad);
      EXPECT_TRUE(holds(array_of(actual.y, dtype), expected.y));
      EXPECT_TRUE(holds(array_of(actual.weight_grad, detail::wide_dtype(dtype)), expected.weight_grad));
    }
  }

  static constexpr int kTaps = 3;
  Layer layer_of(int64_t draws) {
    const Grid grid{1, {draws}};
    return make_layer(grid, random_sites(grid, draws, false), {Kind::kSubmanifold, {kTaps}, {1}, {0}, {1}, {0}});
  }

  Layer layer = layer_of(300);
  int64_t rows = static_cast<int64_t>(layer.inputs.size());
};

TEST_P(CpuKernels, SumExactly) {
  int trial = 0;
  for (const auto& [in, out] : {std::pair{64, 64}, {61, 50}, {131, 96}, {65, 104}, {200, 197}, {3, 80}, {80, 3}}) {
    expect_brute_force(kDTypes[trial++ % 3], in, out, with_zeros(integers(rows * in)), integers(out * kTaps * in),
                       integers(rows * out));
  }
  layer = layer_of(4000);  // so that a block has several bands of lines
  rows = static_cast<int64_t>(layer.inputs.size());
  expect_brute_force(DType::kFloat32, 70, 56, with_zeros(integers(rows * 70)), integers(56 * kTaps * 70),
                     integers(rows * 56));
}

TEST_P(CpuKernels, ZeroTimesInfinityIsNan) {
  constexpr int kIn = 64, kOut = 72;
  Values x = with_zeros(integers(rows * kIn)), weight = integers(kOut * kTaps * kIn), y_grad = integers(rows * kOut);
  x[5 * kIn + 9] = NAN;
  x[70 * kIn + 63] = -INFINITY;
  y_grad[11 * kOut + 71] = INFINITY;
  expect_brute_force(DType::kFloat32, kIn, kOut, x, weight, y_grad);
  weight.back() = INFINITY;
  expect_brute_force(DType::kFloat32, kIn, kOut, x, weight, y_grad);
}

TEST_P(CpuKernels, TheZerosOfOtherRowsChangeNoBitOfARow) {
  constexpr int kIn = 150, kOut = 136;  // an odd number of vectors, for the smallest tiles
  cpu::limit_vectors(32);
  const Values x = with_zeros(fractions(rows * kIn)), weight = fractions(kOut * kTaps * kIn), y_grad(rows * kOut);
  Values crowded = fractions(rows * kIn);
  constexpr int kKept = 20;  // rows of the result
  for (const Pair& pair : layer.pairs) {
    if (pair.output < kKept) std::copy_n(&x[pair.input * kIn], kIn, &crowded[pair.input * kIn]);
  }
  const auto kept_of = [&](const Values& features) {
    const Values y = computed(DType::kFloat32, kIn, kOut, features, weight, y_grad).y;
    return Values(y.begin(), y.begin() + kKept * kOut);
  };
  EXPECT_EQ(kept_of(x), kept_of(crowded));
}

INSTANTIATE_TEST_SUITE_P(On, CpuKernels, testing::Values(Context::kCpu), device_name);

}  // namespace spconv::test
