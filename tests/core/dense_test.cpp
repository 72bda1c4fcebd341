#include "spconv/dense.h"

#include <numeric>

#include "reference.h"

namespace spconv::test {

class DenseArrays : public WithLayers {
 protected:
  void expect_round_trip(const Grid& grid, const std::vector<Site>& rows, int channels, DType dtype,
                         DenseLayout layout) {
    const bool channels_first = layout == DenseLayout::kChannelsFirst;
    Site sizes = grid.shape;
    sizes.insert(channels_first ? sizes.begin() : sizes.end(), channels);
    sizes.insert(sizes.begin(), grid.batch_size);
    // The gradient's axes lie in memory in the opposite order.
    Site strides(sizes.size(), 1), reversed(sizes.size(), 1);
    for (size_t axis = sizes.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * sizes[axis];
    for (size_t axis = 1; axis < sizes.size(); ++axis) reversed[axis] = reversed[axis - 1] * sizes[axis - 1];

    const int64_t size = strides[0] * sizes[0];
    const Values features = integers(static_cast<int64_t>(rows.size()) * channels), gradient = integers(size);
    Values expected(size), first_features(features.size()), expected_gradient(features.size());
    for (const auto& [site, row] : first_rows(rows)) {
      for (int c = 0; c < channels; ++c) {
        Site at = site;
        at.insert(channels_first ? at.begin() + 1 : at.end(), c);
        const auto offset = [&](const Site& by) { return std::inner_product(at.begin(), at.end(), by.begin(), 0L); };
        expected[offset(strides)] = first_features[row * channels + c] = features[row * channels + c];
        expected_gradient[row * channels + c] = gradient[offset(reversed)];
      }
    }

    const std::shared_ptr<const Sites> sites = make_sites(rows, grid);
    const Dense dense{sites.get(), channels, size_of(dtype), layout};
    const Array array = blank(size, dtype), back = blank(static_cast<int64_t>(features.size()), dtype);
    to_dense(context, dense, array_of(features, dtype).data, array.data);
    EXPECT_TRUE(holds(array, expected));
    from_dense(context, dense, array.data, strides, back.data);
    EXPECT_TRUE(holds(back, first_features));
    from_dense(context, dense, array_of(gradient, dtype).data, reversed, back.data);
    EXPECT_TRUE(holds(back, expected_gradient));
  }
};

TEST_P(DenseArrays, MatchBruteForce) {
  for (const Grid& grid : {Grid{1, {1}}, Grid{3, {7, 5}}, Grid{2, {3, 12, 10}}, Grid{2, {2, 3, 1, 5}}}) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
      for (const int channels : {1, 8, 19, 24}) {
        for (const DenseLayout layout : {DenseLayout::kChannelsFirst, DenseLayout::kChannelsLast}) {
          expect_round_trip(grid, random_sites(grid, 60, channels > 8), channels, dtype, layout);
        }
      }
    }
  }
}

TEST_P(DenseArrays, NoRowsGiveZeros) {
  expect_round_trip({2, {3, 8}}, {}, 4, DType::kFloat32, DenseLayout::kChannelsFirst);
}

TEST_P(DenseArrays, SingleBytes) {
  const Buffer<uint8_t> array = upload(std::vector<uint8_t>(64, 9)), row = upload<uint8_t>({1, 2, 3, 4, 5, 6, 7, 8});
  to_dense(context, {make_sites({{0, 5}}, {1, {8}}).get(), 8, 1}, row.on(context), array.on(context));
  std::vector<uint8_t> expected(64);
  for (uint8_t channel = 0; channel < 8; ++channel) expected[channel * 8 + 5] = channel + 1;
  EXPECT_EQ(download(array.on(context), 64), expected);
}

TEST_P(DenseArrays, BadCoordinatesAreRefused) {
  const Array array = blank(4, DType::kFloat32);
  EXPECT_REFUSED("9", to_dense(context, {make_sites({{0, 9}}, {1, {4}}).get(), 1}, array.data, array.data));
}

SPCONV_ON_EACH_DEVICE(DenseArrays);

}  // namespace spconv::test
