#include "spconv/pooling.h"

#include "reference.h"

namespace spconv::test {

class Pools : public WithLayers {
 protected:
  // Calls body(layer, pooling, x, y_grad) over dimensions, dtypes and channel counts.
  template <class Body>
  void for_each_case(Body&& body) {
    for (int ndim = 1; ndim <= kMaxDims; ++ndim) {
      const Layer layer = random_layer(Kind::kRegular, ndim, ndim == 4 ? 0 : 200, true);
      for (const DType dtype : kDTypes) {
        for (const int channels : {3, 16}) {
          body(layer, Pooling{layer.rulebook.get(), channels, dtype}, integers(layer.rulebook->input_rows() * channels),
               integers(layer.rulebook->output_rows() * channels));
        }
      }
    }
  }

  // Calls body(element of x, element of y) for each pair and channel.
  template <class Body>
  static void for_each_link(const Layer& layer, int channels, Body&& body) {
    for (const Pair& pair : layer.pairs) {
      for (int c = 0; c < channels; ++c) body(pair.input * channels + c, pair.output * channels + c);
    }
  }
};

TEST_P(Pools, Maximum) {
  for (const bool floor : {true, false}) {
    for_each_case([&](const Layer& layer, const Pooling& pooling, Values x, const Values& y_grad) {
      for (size_t i = 0; i < x.size(); i += 41) x[i] = NAN;
      const Values x_tangent = integers(static_cast<int64_t>(x.size()));
      Values y(y_grad.size(), floor ? 0 : -INFINITY), y_tangent(y.size()), x_grad(x.size());
      for_each_link(layer, pooling.channels,
                    [&](int i, int o) { y[o] = std::isnan(x[i]) ? NAN : std::max(y[o], x[i]); });
      for_each_link(layer, pooling.channels, [&](int i, int o) {
        if (x[i] != y[o] && !std::isnan(x[i])) return;
        x_grad[i] += y_grad[o];
        y_tangent[o] += x_tangent[i];
      });

      const DType dtype = pooling.dtype;
      const Array in = array_of(x, dtype), out = blank(static_cast<int64_t>(y.size()), dtype);
      const Array in_grad = blank(in.size, dtype), out_tangent = blank(out.size, dtype);
      max_pool(context, pooling, in.data, out.data, floor);
      max_pool_gradient(context, pooling, in.data, out.data, array_of(y_grad, dtype).data, in_grad.data);
      max_pool_tangent(context, pooling, in.data, out.data, array_of(x_tangent, dtype).data, out_tangent.data);
      EXPECT_TRUE(holds(out, y));
      EXPECT_TRUE(holds(in_grad, x_grad));
      EXPECT_TRUE(holds(out_tangent, y_tangent));
    });
  }
}

TEST_P(Pools, Average) {
  for_each_case([&](const Layer& layer, const Pooling& pooling, const Values& x, const Values& y_grad) {
    Values counts(y_grad.size()), y(y_grad.size()), x_grad(x.size());
    for_each_link(layer, pooling.channels, [&](int /*i*/, int o) { ++counts[o]; });
    for_each_link(layer, pooling.channels, [&](int i, int o) {
      y[o] += x[i] / counts[o];
      x_grad[i] += y_grad[o] / counts[o];
    });

    const DType dtype = pooling.dtype;
    const Array in = array_of(x, dtype), out_grad = array_of(y_grad, dtype);
    const Array out = blank(out_grad.size, dtype), in_grad = blank(in.size, dtype);
    average_pool(context, pooling, in.data, out.data);
    average_pool_gradient(context, pooling, out_grad.data, in_grad.data);
    EXPECT_TRUE(holds(out, y, 8 * epsilon_of(dtype)));
    EXPECT_TRUE(holds(in_grad, x_grad, 32 * epsilon_of(dtype)));
  });
}

TEST_P(Pools, GradientsRefuseSubmanifoldDuplicates) {
  const Layer layer = make_layer({1, {4}}, {{0, 1}, {0, 1}}, {Kind::kSubmanifold, {3}, {1}, {0}, {1}, {0}});
  const Array rows = blank(2, DType::kFloat32);
  const Pooling pooling{layer.rulebook.get(), 1, rows.dtype};
  EXPECT_REFUSED("duplicate", average_pool_gradient(context, pooling, rows.data, rows.data));
  EXPECT_REFUSED("duplicate", sum_pool_gradient(context, pooling, rows.data, rows.data));
}

SPCONV_ON_EACH_DEVICE(Pools);

}  // namespace spconv::test
