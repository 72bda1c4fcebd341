#include "reference.h"
#include "spconv/convolution.h"
#include "spconv/dense.h"
#include "spconv/pooling.h"
#include "spconv/voxelizer.h"

namespace spconv::test {

class Arrays : public WithLayers {
 protected:
  using Pointers = std::vector<void*>;

  // Spoils each of the call's arrays in turn. The others are large enough for any of these calls.
  template <class Call>
  void expect_each_checked(const std::vector<std::string>& names, bool must_be_aligned, Call&& call) {
    const Array room = blank(1 << 16, DType::kFloat32);
    for (size_t i = 0; i < names.size(); ++i) {
      Pointers arrays(names.size(), room.data);
      arrays[i] = nullptr;
      EXPECT_REFUSED("`" + names[i] + "` is null", call(arrays));
      if (!must_be_aligned) continue;
      arrays[i] = static_cast<char*>(room.data) + 4;
      EXPECT_REFUSED("`" + names[i] + "` must be aligned", call(arrays));
    }
  }
};

TEST_P(Arrays, OfLayersAreNamedWhenNullOrMisaligned) {
  const Layer layer = random_layer(Kind::kRegular, 2, 50, false);
  ASSERT_GT(layer.rulebook->output_rows(), 0);
  const Convolution conv{layer.rulebook.get(), false, 4, 4};
  const Pooling pooling{layer.rulebook.get(), 4};
  const Dense dense{layer.rulebook->output_sites().get(), 4};
  const auto check = [&](const std::vector<std::string>& names, const auto& call) {
    expect_each_checked(names, true, call);
  };

  EXPECT_REFUSED("were asked for", layer.rulebook->table().entries_for_now(context, layer.rulebook->taps() + 1));
  check({"x", "weight", "y"}, [&](const Pointers& a) { convolve(context, conv, a[0], a[1], a[2]); });
  check({"y_grad", "weight", "x_grad"}, [&](const Pointers& a) { input_gradient(context, conv, a[0], a[1], a[2]); });
  check({"x", "y_grad", "weight_grad"}, [&](const Pointers& a) { weight_gradient(context, conv, a[0], a[1], a[2]); });
  check({"x", "y"}, [&](const Pointers& a) { max_pool(context, pooling, a[0], a[1], true); });
  check({"x", "y", "y_grad", "x_grad"},
        [&](const Pointers& a) { max_pool_gradient(context, pooling, a[0], a[1], a[2], a[3]); });
  check({"x", "y", "x_tangent", "y_tangent"},
        [&](const Pointers& a) { max_pool_tangent(context, pooling, a[0], a[1], a[2], a[3]); });
  check({"x", "y"}, [&](const Pointers& a) { average_pool(context, pooling, a[0], a[1]); });
  check({"y_grad", "x_grad"}, [&](const Pointers& a) { average_pool_gradient(context, pooling, a[0], a[1]); });
  check({"features", "array"}, [&](const Pointers& a) { to_dense(context, dense, a[0], a[1]); });
  expect_each_checked({"array", "features"}, false, [&](const Pointers& a) {
    from_dense(context, dense, a[0], {0, 0, 0, 0}, a[1]);
  });
}

TEST_P(Arrays, OfSitesAndVoxelsAreNamedWhenNull) {
  EXPECT_REFUSED("`indices` is null", Sites(context, nullptr, IndexType::kInt32, 3, {1, {4, 4}}));

  const VoxelGrid grid{{1}, {0}, {4}};
  const Array positions = array_of({0.5, 2.5}, DType::kFloat32);
  const Buffer<int32_t> ends = upload<int32_t>({2}), count(context, 1);
  const auto integers_at = [](void* array) { return static_cast<int32_t*>(array); };
  expect_each_checked({"points", "features", "indices"}, false, [&](const Pointers& a) {
    const VoxelMeans means{{a[0], DType::kFloat32, 2, 1}, ends.on(context), 1, 0, DType::kFloat32, 2};
    voxel_means(context, grid, means, a[1], integers_at(a[2]), count.on(context));
  });
  const Voxelization voxelization(context, grid, {positions.data, DType::kFloat32, 2, 1}, 2);
  expect_each_checked({"voxels", "coordinates", "counts"}, false, [&](const Pointers& a) {
    voxelization.write(context, {a[0], integers_at(a[1]), integers_at(a[2])});
  });
}

SPCONV_ON_EACH_DEVICE(Arrays);

}  // namespace spconv::test
