#include <thread>

#include "networks.h"

namespace spconv::test {
namespace network_test {

TEST_P(NetworkTest, EqualsBruteForceOnEveryCount) {
  as_each_gpu([&] {
    for (const DType each : {DType::kFloat16, DType::kFloat32}) {
      dtype = each;
      Loaded loaded(context, written(contents()));
      const Network::Output rows = loaded.network.outputs()[0];
      EXPECT_EQ(rows.shape, (std::vector<int64_t>{300, 19}));
      EXPECT_EQ(loaded.network.outputs()[1].indices, nullptr);
      for (const int64_t draws : {60, 0, 2000, 1, 25}) {
        const Case given = random_case(draws);
        run(loaded.network, given);
        expect_results(context, loaded.network, given);
        EXPECT_EQ(loaded.network.outputs()[0].data, rows.data);
        EXPECT_EQ(download(rows.count, 1)[0], given.rows);
        EXPECT_EQ(download(rows.indices, 3 * given.rows), given.sites);
      }
    }
  });
}

TEST_P(NetworkTest, Int8EqualsBruteForce) {
#ifdef SPCONV_CUDA
  if (context.is_cuda() && cuda::device_of(context).capability < 80) GTEST_SKIP() << "this GPU has no int8 kernels";
#endif
  const auto round_to = [](double scale, double value) {
    return std::clamp(std::nearbyint(value / scale), -127.0, 127.0) * scale;
  };
  for (const DType each : {DType::kFloat16, DType::kFloat32}) {
    dtype = each;
    Loaded loaded(context, written(contents(kInt8)));
    for (const int64_t draws : {60, 0, 2000}) {
      Layer fine{kGrid, random_sites(kGrid, draws, false), {}, kLevel, {}, nullptr};
      Layer down{kGrid, fine.inputs, {}, kDown, {}, nullptr};
      connect(fine);
      connect(down);
      const size_t rows = fine.inputs.size();
      const Values x = integers(rows * 16), first = convolved(fine, x, w, false, 16);
      Values joined(rows * 32);
      for (size_t i = 0; i < x.size(); ++i) {
        joined[i / 16 * 32 + i % 16] = round_to(0.5, std::max((first[i] + 1) * wscale[i % 16] + x[i], 0.0));
        joined[i / 16 * 32 + i % 16 + 16] = x[i];
      }
      Values second = convolved(down, joined, wide, false, 16);
      for (size_t i = 0; i < second.size(); ++i) second[i] = round_to(0.25, second[i] * wscale[i % 16]);
      Values last = convolved(down, second, w, true, 16);
      for (size_t i = 0; i < last.size(); ++i) last[i] = last[i] * wscale[i % 16] + x[i];

      std::vector<int32_t> flat;
      for (const Site& site : fine.inputs) flat.insert(flat.end(), site.begin(), site.end());
      const Case given{
          flat, array_of(x, dtype), upload(flat), static_cast<int64_t>(rows), values_of(array_of(last, dtype)), joined};
      run(loaded.network, given);
      expect_results(context, loaded.network, given);
    }
  }
}

TEST_P(NetworkTest, FramesInFlightKeepTheirOwnCounts) {
  Loaded loaded(context, written(contents()));
  const std::vector<Case> cases = {random_case(100), random_case(3), random_case(0), random_case(40)};
  const Buffer<int32_t> counts(context, 4);
  for (size_t i = 0; i < cases.size(); ++i) {
    run(loaded.network, cases[i]);
    detail::copy_bytes(context, counts.on(context) + i, loaded.network.outputs()[0].count, sizeof(int32_t));
  }
  expect_results(context, loaded.network, cases.back());
  for (size_t i = 0; i < cases.size(); ++i) EXPECT_EQ(download(counts.on(context), 4)[i], cases[i].rows);
}

TEST_P(NetworkTest, ThreadsAndStreamsDoNotInterfere) {
  written(contents());
  const std::vector<Case> cases = {random_case(150), random_case(7), random_case(50)};
  detail::synchronize(context);
  const auto serve = [&](size_t first) {
    Stream stream = nullptr;
#ifdef SPCONV_CUDA
    if (context.is_cuda()) {
      ASSERT_EQ(cudaSetDevice(context.device()), cudaSuccess);
      ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    }
#endif
    EXPECT_NO_THROW({
      const Context own(context.device(), stream);
      Loaded loaded(own, path);
      for (size_t frame = first; frame < first + 30; ++frame) {
        run(loaded.network, cases[frame % 3]);
        expect_results(own, loaded.network, cases[frame % 3]);
      }
    });
#ifdef SPCONV_CUDA
    if (stream != nullptr) cudaStreamDestroy(stream);
#endif
  };
  std::thread one(serve, 0), other(serve, 1);
  one.join();
  other.join();
}

TEST_P(NetworkTest, CheckRaisesWhatTheDeviceFindsAndTheNetworkGoesOn) {
  Loaded loaded(context, written(contents()), {{"down", 10}});
  EXPECT_EQ(loaded.network.capacities(), (Network::Capacities{{"down", 10}, {"input", 300}}));
  const Case full = random_case(2000), small = random_case(2);
  run(loaded.network, full);
  run(loaded.network, small);  // a later frame does not hide the fault
  try {
    loaded.network.check();
    ADD_FAILURE() << "nothing was raised";
  } catch (const CapacityError& error) {
    EXPECT_EQ(error.name, "down");
    EXPECT_EQ(error.needed, 60);
  }

  const Buffer<int32_t> outside = upload(std::vector<int32_t>{0, 1, 12});
  loaded.network.run(full.features.data, outside.on(context), 1);
  EXPECT_REFUSED("coordinate 12 on axis 1", loaded.network.check());

  run(loaded.network, small);
  expect_results(context, loaded.network, small);
}

TEST_P(NetworkTest, VoxelizesABatchOfClouds) {
  Loaded loaded(context, written(contents(kVoxelizer)));
  const std::vector<float> on_host = {4.25F, 0.5F, 9, 9, 4.75F, 0, 1.5F, 3.5F};
  const Buffer<float> on_device = upload(on_host);
  std::vector<Points> clouds(20, {nullptr, DType::kFloat32, 0, 2});
  clouds[1] = {on_device.on(context), DType::kFloat32, 4, 2};
  clouds[18] = {on_host.data(), DType::kFloat32, 1, 2};
  loaded.network.run(clouds.data(), 20);
  loaded.network.check();
  const Network::Output& means = loaded.network.outputs()[0];
  ASSERT_EQ(means.rows, 3);
  EXPECT_EQ(download(means.indices, 9), (std::vector<int32_t>{1, 0, 4, 1, 3, 1, 18, 0, 4}));
  EXPECT_EQ(values_at(context, means, 6), (Values{4.5, 0.25, 1.5, 3.5, 4.25, 0.5}));

  EXPECT_REFUSED("takes 20 clouds, not 2", loaded.network.run(clouds.data(), 2));
  EXPECT_REFUSED("takes points", loaded.network.run(nullptr, nullptr, 0));
  clouds[0].rows = 60;
  EXPECT_REFUSED("cloud 0 are null", loaded.network.run(clouds.data(), 20));
  clouds[0].data = on_host.data();
  EXPECT_THROW(loaded.network.run(clouds.data(), 20), CapacityError);
  clouds[0].columns = 4;
  EXPECT_REFUSED("have 4 columns", loaded.network.run(clouds.data(), 20));
}

TEST_P(NetworkTest, BadArgumentsThrowAtOnce) {
  const Case given = random_case(20);
  Loaded loaded(context, written(contents()));
  Network network(context, path);
  const size_t bytes = network.workspace_bytes();
  EXPECT_REFUSED("call attach()", run(network, given));
  EXPECT_REFUSED("the network needs " + std::to_string(bytes), network.attach(loaded.workspace, bytes - 1));
  EXPECT_REFUSED("aligned to 256", network.attach(loaded.workspace + 16, bytes));
  EXPECT_REFUSED("-1 rows", loaded.network.run(given.features.data, given.indices.on(context), -1));
  EXPECT_REFUSED("are null", loaded.network.run(given.features.data, nullptr, 1));
  EXPECT_REFUSED("not points", loaded.network.run(nullptr, 2));
  EXPECT_THROW(loaded.network.run(given.features.data, given.indices.on(context), 301), CapacityError);
  EXPECT_REFUSED("no capacity is named up; there are down, input", Network(context, path, {{"up", 5}}));
  EXPECT_REFUSED("the capacity of down is 0", Network(context, path, {{"down", 0}}));
  EXPECT_REFUSED("absent: cannot read the file", Network(context, path + "absent"));
}

TEST_P(NetworkTest, ALongerChainNeedsNoMoreWorkspace) {
  const auto bytes_for = [&](int steps) {
    std::string chain;
    for (int i = 0; i < steps; ++i) {
      chain += R"(,{"op":"convolution","rulebook":0,"channels":8,"groups":1,"weight":"b","inputs":[)" +
               std::to_string(i == 0 ? 1 : 8 + i) + "]}";
    }
    const std::string structure = replaced(replaced(kStructure, "[2,5,6,8]}", "[2,5,6,8]}" + chain), "\"value\":6",
                                           "\"value\":" + std::to_string(8 + steps));
    return Network(context, written(contents(structure))).workspace_bytes();
  };
  constexpr size_t kOneResult = 300 * 8 * 2;
  EXPECT_LT(bytes_for(40), bytes_for(20) + 10 * kOneResult);
}

SPCONV_ON_EACH_DEVICE(NetworkTest);

}  // namespace network_test
}  // namespace spconv::test
