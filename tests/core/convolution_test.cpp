#include "spconv/convolution.h"

#include "reference.h"

namespace spconv::test {

class Convolutions : public WithLayers {
 protected:
  struct Problem {
    Values x, weight, y_grad, y, x_grad, weight_grad;
  };

  Problem solved_problem(const Layer& layer, const Convolution& conv) {
    const int64_t in = conv.in_channels, out = conv.out_channels, taps = layer.geometry.taps();
    const int64_t group_in = in / conv.groups, group_out = out / conv.groups;
    Problem p{integers(conv.x_rows() * in), integers(out * taps * group_in), integers(conv.y_rows() * out), {}, {}, {}};
    p.y.resize(p.y_grad.size());
    p.x_grad.resize(p.x.size());
    p.weight_grad.resize(p.weight.size());
    for (const Pair& pair : layer.pairs) {
      const int64_t from = (conv.inverse ? pair.output : pair.input) * in;
      const int64_t to = (conv.inverse ? pair.input : pair.output) * out;
      for (int64_t o = 0; o < out; ++o) {
        const int64_t first = o / group_out * group_in;
        for (int64_t i = first, w = (o * taps + pair.tap) * group_in; i < first + group_in; ++i, ++w) {
          p.y[to + o] += p.weight[w] * p.x[from + i];
          p.x_grad[from + i] += p.weight[w] * p.y_grad[to + o];
          p.weight_grad[w] += p.x[from + i] * p.y_grad[to + o];
        }
      }
    }
    return p;
  }

  // Every dtype, dataflow and kernel must give the exact sums, rounded once.
  void expect_exact(const Layer& layer, int in_channels, int out_channels, bool inverse, int groups = 1) {
    Convolution conv{layer.rulebook.get(), inverse, in_channels, out_channels, groups};
    const Problem p = solved_problem(layer, conv);
    for (const DType dtype : kDTypes) {
      for (const Kernel kernel :
           {Kernel::kGatherScatter, Kernel::kAuto, Kernel::kNarrow, Kernel::kMma, Kernel::kWgmma, Kernel::kDepthwise}) {
        conv.dtype = dtype;
        conv.weight_dtype = integer(0, 1) == 0 ? dtype : detail::wide_dtype(dtype);
        conv.dataflow = kernel == Kernel::kGatherScatter ? Dataflow::kGatherScatter : Dataflow::kFused;
        conv.kernel = kernel;
        conv.row_order = integer(0, 1) == 0 ? RowOrder::kNatural : RowOrder::kSorted;
        if (kernel != Kernel::kAuto && chosen_kernel(context, conv) != kernel) continue;
        SCOPED_TRACE(testing::Message() << name_of(chosen_kernel(context, conv)) << ", dtype "
                                        << static_cast<int>(dtype));

        const Array x = array_of(p.x, dtype), y_grad = array_of(p.y_grad, dtype);
        const Array weight = array_of(p.weight, conv.weight_dtype), weight_grad = blank(weight.size, weight.dtype);
        const Array y = blank(y_grad.size, dtype), x_grad = blank(x.size, dtype);
        convolve(context, conv, x.data, weight.data, y.data);
        input_gradient(context, conv, y_grad.data, weight.data, x_grad.data);
        weight_gradient(context, conv, x.data, y_grad.data, weight_grad.data);
        EXPECT_TRUE(holds(y, p.y));
        EXPECT_TRUE(holds(x_grad, p.x_grad));
        EXPECT_TRUE(holds(weight_grad, p.weight_grad));
      }
    }
  }

  void expect_epilogue(int in_channels, int channels, int groups);
};

TEST_P(Convolutions, MatchBruteForce) {
  const int widths[] = {1, 3, 4, 8, 16, 18, 32};
  for (int trial = 0; trial < 36; ++trial) {
    SCOPED_TRACE(trial);
    const Kind kind = kKinds[trial % 3];
    const Layer layer = random_layer(kind, 1 + trial % 4, trial < 3 ? 0 : integer(1, 150), trial % 5 == 0);
    expect_exact(layer, widths[integer(0, 6)], widths[integer(0, 6)], kind == Kind::kRegular && trial % 2 == 0);
  }
}

TEST_P(Convolutions, WideLayers) {
  as_each_gpu([&] {
    expect_exact(random_layer(Kind::kSubmanifold, 2, 300, false), 64, 96, false);
    expect_exact(random_layer(Kind::kRegular, 2, 150, false), 136, 64, false);
  });
}

TEST_P(Convolutions, Groups) {
  // Input channels, output channels and groups.
  const int shapes[][3] = {{8, 8, 8},  {72, 72, 72}, {5, 5, 5},  {16, 16, 8}, {16, 16, 4}, {16, 16, 2},
                           {4, 12, 4}, {12, 4, 4},   {9, 15, 3}, {34, 38, 2}, {48, 48, 3}, {136, 136, 34}};
  int trial = 0;
  for (const auto& [in, out, groups] : shapes) {
    SCOPED_TRACE(trial);
    const Kind kind = kKinds[trial % 3];
    const Layer layer = random_layer(kind, 1 + trial % 2, integer(50, 150), trial % 2 == 0);
    expect_exact(layer, in, out, kind == Kind::kRegular && trial % 2 == 0, groups);
    ++trial;
  }
  expect_exact(random_layer(Kind::kSubmanifold, 2, 0, false), 8, 8, false, 8);
}

TEST_P(Convolutions, GroupsMustDivideTheChannels) {
  const Layer layer = random_layer(Kind::kSubmanifold, 2, 10, false);
  for (const int groups : {0, 3, 4}) {
    EXPECT_THROW(chosen_kernel(context, {layer.rulebook.get(), false, 6, 8, groups}), std::invalid_argument);
  }
}

TEST_P(Convolutions, Epilogue) {
  expect_epilogue(8, 16, 1);
  expect_epilogue(16, 16, 16);
  expect_epilogue(6, 9, 3);
  expect_epilogue(34, 34, 2);
}

void Convolutions::expect_epilogue(int in_channels, int channels, int groups) {
  const Layer layer = random_layer(Kind::kSubmanifold, 2, 200, false);
  Convolution conv{layer.rulebook.get(), false, in_channels, channels, groups};
  const Problem p = solved_problem(layer, conv);
  const Values bias = integers(channels), mean = integers(channels), scale = integers(channels);
  const Values shift = integers(channels), residual = integers(static_cast<int64_t>(p.y.size()));
  Values expected = p.y;
  for (size_t i = 0; i < expected.size(); ++i) {
    const size_t c = i % channels;
    expected[i] = std::max((p.y[i] + bias[c] - mean[c]) / 2 * scale[c] + shift[c] + residual[i], 0.0);
  }
  const double largest = *std::max_element(expected.begin(), expected.end());

  for (const DType dtype : kDTypes) {
    for (const Dataflow dataflow : {Dataflow::kFused, Dataflow::kGatherScatter}) {
      conv.dtype = conv.weight_dtype = dtype;
      conv.dataflow = dataflow;
      std::vector<Array> alive;
      const auto vector_of = [&](const Values& values) {
        return ChannelVector{alive.emplace_back(array_of(values, dtype)).data, dtype};
      };
      const Array y = blank(static_cast<int64_t>(expected.size()), dtype);
      convolve(context, conv, vector_of(p.x).data, vector_of(p.weight).data, y.data,
               {vector_of(bias), vector_of(mean), vector_of(Values(channels, 3)), vector_of(scale), vector_of(shift), 1,
                vector_of(residual).data, true});
      EXPECT_TRUE(holds(y, expected, 2 * epsilon_of(dtype) * largest));
    }
  }
}

SPCONV_ON_EACH_DEVICE(Convolutions);

}  // namespace spconv::test
