#include "spconv/network.h"

#include <array>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "network/file.h"
#include "reference.h"

namespace spconv::test {
namespace network_test {

// Down, a residual layer, up again, the skips joined, an affine map, and a pool.
constexpr char kStructure[] = R"({"dtype":"DTYPE",
"input":{"name":"input","capacity":300,"batch_size":2,"shape":[9,12],"channels":3},
"rulebooks":[
{"sites":"input","kind":"submanifold","kernel":[3,3],"stride":[1,1],"padding":[0,0],"dilation":[1,1],
 "output_padding":[0,0]},
{"sites":"input","kind":"regular","kernel":[3,3],"stride":[2,2],"padding":[1,1],"dilation":[1,1],
 "output_padding":[0,0],"name":"down","capacity":70},
{"sites":"down","kind":"submanifold","kernel":[3,3],"stride":[1,1],"padding":[0,0],"dilation":[1,1],
 "output_padding":[0,0]}],
"steps":[
{"op":"convolution","inputs":[0],"rulebook":0,"channels":8,"groups":1,"weight":"a","bias":"bias","relu":true},
{"op":"convolution","inputs":[1],"rulebook":1,"channels":8,"groups":1,"weight":"b"},
{"op":"convolution","inputs":[2],"rulebook":2,"channels":8,"groups":1,"weight":"b","residual":2},
{"op":"convolution","inputs":[3],"rulebook":1,"channels":8,"groups":1,"weight":"b","inverse":true},
{"op":"concatenate","inputs":[4,0,1]},
{"op":"epilogue","inputs":[5],"shift":"shift","residual":5,"relu":true},
{"op":"max_pool","inputs":[3],"rulebook":2,"floor_at_zero":true},
{"op":"dense","inputs":[7],"channels_last":true,"shape":[2,5,6,8]}],
"outputs":[{"name":"rows","value":6},{"name":"map","value":8}]})";

// One voxel for each unit square, and nothing after the voxelizer.
constexpr char kVoxelizer[] = R"({"dtype":"DTYPE",
"input":{"name":"input","capacity":40,"batch_size":20,"shape":[4,5],"channels":2},
"voxelizer":{"name":"input.points","capacity":64,"voxel_size":[1,1],"low":[0,0],"high":[5,4],"points_per_voxel":0},
"rulebooks":[],"steps":[],"outputs":[{"name":"means","value":0}]})";

// Every kind of int8 step, residual and result. Its scales are powers of two, so that only quantizing rounds.
constexpr char kInt8[] = R"({"dtype":"DTYPE",
"input":{"name":"input","capacity":300,"batch_size":2,"shape":[9,12],"channels":16},
"rulebooks":[
{"sites":"input","kind":"submanifold","kernel":[3,3],"stride":[1,1],"padding":[0,0],"dilation":[1,1],
 "output_padding":[0,0]},
{"sites":"input","kind":"regular","kernel":[3,3],"stride":[2,2],"padding":[1,1],"dilation":[1,1],
 "output_padding":[0,0],"name":"down","capacity":70}],
"steps":[
{"op":"quantize","inputs":[0],"scale":0.5},
{"op":"int8_convolution","inputs":[1],"rulebook":0,"channels":16,"weight":"w","weight_scale":"wscale","bias":"wscale",
 "residual":1,"relu":true,"output_scale":0.5},
{"op":"concatenate","inputs":[2,1]},
{"op":"int8_convolution","inputs":[3],"rulebook":1,"channels":16,"weight":"wide","weight_scale":"wscale",
 "output_scale":0.25},
{"op":"int8_convolution","inputs":[4],"rulebook":1,"channels":16,"weight":"w","weight_scale":"wscale","residual":0,
 "inverse":true},
{"op":"dequantize","inputs":[3]}],
"outputs":[{"name":"last","value":5},{"name":"joined","value":6}]})";

const Grid kGrid{2, {9, 12}};
const Geometry kLevel{Kind::kSubmanifold, {3, 3}, {1, 1}, {0, 0}, {1, 1}, {0, 0}};
const Geometry kDown{Kind::kRegular, {3, 3}, {2, 2}, {1, 1}, {1, 1}, {0, 0}};

std::string replaced(std::string text, const std::string& old, const std::string& with) {
  return text.replace(text.find(old), old.size(), with);
}

// Memory as a caller would provide it.
struct Loaded {
  Loaded(const Context& context, const std::string& path, const Network::Capacities& capacities = {})
      : network(context, path, capacities), memory(context.allocate(network.workspace_bytes() + Frame::kAlignment)) {
    workspace = reinterpret_cast<char*>(detail::round_up(reinterpret_cast<uintptr_t>(memory.get()), Frame::kAlignment));
    detail::fill_bytes(context, workspace, 0xff, network.workspace_bytes());
    network.attach(workspace, network.workspace_bytes());
  }

  Network network;
  std::shared_ptr<void> memory;
  char* workspace;
};

class NetworkTest : public WithLayers {
 protected:
  struct Case {
    std::vector<int32_t> sites;
    Array features;
    Buffer<int32_t> indices;
    int64_t rows;
    Values sparse, dense;
  };

  ~NetworkTest() override { std::filesystem::remove(path); }

  // Mostly zeros, so that every sum stays an integer that fp16 holds.
  Values sparse_signs(int64_t count) {
    Values values(count);
    for (double& value : values) value = integer(0, 3) == 0 ? static_cast<double>(integer(-1, 1)) : 0;
    return values;
  }

  // A file with a true checksum, whatever its structure says.
  std::string contents(std::string structure = kStructure) const {
    const std::string own = dtype == DType::kFloat16 ? "F16" : "F32";
    if (structure.find("DTYPE") != std::string::npos) structure = replaced(structure, "DTYPE", own);
    std::string header, data;
    const auto describe = [&](const std::string& name, const std::string& type, const std::string& shape, size_t size) {
      header += ",\"" + name + "\":{\"dtype\":\"" + type + "\",\"shape\":" + shape + ",\"data_offsets\":[" +
                std::to_string(data.size()) + "," + std::to_string(data.size() + size) + "]}";
    };
    const auto add = [&](const std::string& name, const std::string& shape, const Values& values, bool is_weight) {
      const DType type = is_weight ? dtype : DType::kFloat32;
      std::string bytes(values.size() * size_of(type), '\0');
      for (size_t i = 0; i < values.size(); ++i) detail::store_as(bytes.data(), type, i, values[i]);
      describe(name, is_weight ? own : "F32", shape, bytes.size());
      data += bytes;
    };
    add("a", "[8,9,3]", a, true);
    add("b", "[8,9,8]", b, true);
    add("bias", "[8]", bias, false);
    add("shift", "[19]", shift, false);
    const bool has_int8 = structure.find("int8") != std::string::npos;
    const auto add_int8 = [&](const std::string& name, const std::string& shape, const Values& values) {
      describe(name, "I8", shape, values.size());
      for (const double value : values) data += static_cast<char>(static_cast<int8_t>(value));
    };
    if (has_int8) {
      add_int8("w", "[16,9,16]", w);
      add_int8("wide", "[16,9,32]", wide);
      add("wscale", "[16]", wscale, false);
    }
    std::string quoted;
    for (const char c : structure) quoted += c == '"' ? "\\\"" : c == '\n' ? "\\n" : std::string(1, c);
    header = R"({"__metadata__":{"spconv_version":")" + std::string(has_int8 ? "2" : "1") + R"(","crc32":")" +
             std::to_string(detail::crc32_of(data, detail::crc32_of(structure))) + R"(","network":")" + quoted + "\"}" +
             header + "}";
    return with_length(header) + data;
  }

  static std::string with_length(const std::string& header) {
    const uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header;
  }

  static std::string with_header_edited(const std::string& file, const std::string& old, const std::string& with) {
    uint64_t size = 0;
    std::memcpy(&size, file.data(), sizeof(size));
    return with_length(replaced(file.substr(sizeof(size), size), old, with)) + file.substr(sizeof(size) + size);
  }

  const std::string& written(const std::string& bytes) const {
    std::filesystem::remove(path);  // some file systems flush a file that is overwritten
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
  }

  static Values convolved(const Layer& layer, const Values& x, const Values& weight, bool inverse = false,
                          size_t out = 8) {
    const size_t in = weight.size() / (out * 9);
    Values y((inverse ? layer.inputs : layer.outputs).size() * out);
    for (const Pair& pair : layer.pairs) {
      const size_t from = inverse ? pair.output : pair.input, to = inverse ? pair.input : pair.output;
      for (size_t o = 0; o < out; ++o) {
        for (size_t i = 0; i < in; ++i) y[to * out + o] += weight[(o * 9 + pair.tap) * in + i] * x[from * in + i];
      }
    }
    return y;
  }

  Case random_case(int64_t draws) {
    Layer fine{kGrid, random_sites(kGrid, draws, false), {}, kLevel, {}, nullptr};
    Layer down{kGrid, fine.inputs, {}, kDown, {}, nullptr};
    connect(fine);
    connect(down);
    Layer coarse{kDown.output_grid(kGrid), down.outputs, {}, kLevel, {}, nullptr};
    connect(coarse);

    const size_t rows = fine.inputs.size();
    const Values x = integers(rows * 3);
    Values first = convolved(fine, x, a);
    for (size_t i = 0; i < first.size(); ++i) first[i] = std::max(first[i] + bias[i % 8], 0.0);
    const Values second = convolved(down, first, b);
    Values third = convolved(coarse, second, b);
    for (size_t i = 0; i < third.size(); ++i) third[i] += second[i];
    const Values fourth = convolved(down, third, b, true);

    Values sparse, dense(2 * 5 * 6 * 8);
    for (size_t row = 0; row < rows; ++row) {
      for (size_t c = 0; c < 19; ++c) {
        const double joined = c < 8 ? fourth[row * 8 + c] : c < 11 ? x[row * 3 + c - 8] : first[row * 8 + c - 11];
        sparse.push_back(std::max(2 * joined + shift[c], 0.0));
        EXPECT_LE(std::abs(joined), 1000) << "fp16 would round";
      }
    }
    for (const Pair& pair : coarse.pairs) {
      const Site& site = coarse.outputs[pair.output];
      double* cell = &dense[((site[0] * 5 + site[1]) * 6 + site[2]) * 8];
      for (int c = 0; c < 8; ++c) cell[c] = std::max(cell[c], third[pair.input * 8 + c]);
    }
    std::vector<int32_t> flat;
    for (const Site& site : fine.inputs) flat.insert(flat.end(), site.begin(), site.end());
    return {flat, array_of(x, dtype), upload(flat), static_cast<int64_t>(rows), sparse, dense};
  }

  void run(Network& network, const Case& given) const {
    network.run(given.features.data, given.indices.on(context), given.rows);
  }

  static Values values_at(const Context& own, const Network::Output& output, size_t count) {
    std::vector<char> bytes(count * size_of(output.dtype));
    if (count > 0) detail::copy_to_host(own, bytes.data(), output.data, bytes.size());
    Values values(count);
    for (size_t i = 0; i < count; ++i) values[i] = detail::load_as<double>(bytes.data(), output.dtype, i);
    return values;
  }

  static void expect_results(const Context& own, Network& network, const Case& given) {
    network.check();
    ASSERT_EQ(network.outputs()[0].rows, given.rows);
    EXPECT_EQ(values_at(own, network.outputs()[0], given.sparse.size()), given.sparse);
    EXPECT_EQ(values_at(own, network.outputs()[1], given.dense.size()), given.dense);
  }

  DType dtype = DType::kFloat16;
  const Values a = sparse_signs(8 * 9 * 3), b = sparse_signs(8 * 9 * 8), bias = integers(8), shift = integers(19);
  const Values w = integers(16 * 9 * 16), wide = integers(16 * 9 * 32);
  const Values wscale = {0.25, -0.125, 0.5, 0, 0.125, 0.25, -0.25, 1, 0.0625, 0.5, 0.25, -0.5, 0.125, 0.25, 0.5, 2};
  const std::string path =
      testing::TempDir() + "spconv_network_" + std::to_string(std::random_device()()) + ".safetensors";
};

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

// Reading is the host's work, so these run once.
class NetworkFileTest : public NetworkTest {
 protected:
  std::string refusal_of(const std::string& bytes) const {
    return refusal([&] { Network(context, written(bytes)); });
  }
};

TEST_P(NetworkFileTest, ChecksumIsZlibs) { EXPECT_EQ(detail::crc32_of("56789", detail::crc32_of("1234")), 0xcbf43926); }

TEST_P(NetworkFileTest, NamesWhatIsWrongWithTheContainer) {
  const std::string file = contents();
  const std::vector<std::array<std::string, 3>> edits = {
      {R"(version":"1")", R"(version":"3")", "format version 3, but this spconv reads up to version 2"},
      {"spconv_version", "version", "not a network from spconv.pytorch.export"},
      {"[8,9,3]", "[8,9,4]", "the offsets of tensor a"},
      {"[8,9,3]", "[8,3,9]", "must have the shape [8, 9, 3]"},
      {"[8,9,3]", "[4294967296,4294967296,3]", "too large"},
      {"[0,432]", "[9000000000000000000,9000000000000000432]", "truncated or damaged"},
      {"[0,432]", "[2,434]", "checksum"},
      {"[0,432]", "[-432,0]", "must be an integer"},
      {R"("dtype":"F32")", R"("dtype":"I32")", "unknown"},
      {"[8,9,3]", std::string(100000, '[') + std::string(100000, ']'), "must be an integer"}};
  for (const auto& [old, with, words] : edits) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of(with_header_edited(file, old, with)));
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "belong to no tensor", refusal_of(file + "more"));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "not a safetensors file", refusal_of("some other kind of file"));
}

TEST_P(NetworkFileTest, NamesWhatIsWrongWithTheStructure) {
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("inputs":[3])", R"("inputs":[4])", "steps[3].inputs[0] refers to nothing"},
      {R"("rulebook":2)", R"("rulebook":3)", "steps[2].rulebook refers to nothing"},
      {R"("weight":"a")", R"("weight":"c")", "no tensor is named c"},
      {R"("sites":"down")", R"("sites":"up")", "no earlier sites are named up"},
      {R"("rulebook":2)", R"("rulebook":0)", "must lie on the sites of input, not those of down"},
      {"[4,0,1]", "[4,0,2]", "must lie on the sites of input"},
      {R"("residual":5)", R"("residual":4)", "a residual of 8 channels to 19"},
      {R"("channels":3)", R"("channels":4)", "must have the shape [8, 9, 4]"},
      {R"("groups":1)", R"("groups":2)", "groups, which must divide"},
      {R"("bias":"bias")", R"("bias":"a")", "cannot take the dtype"},
      {"[2,5,6,8]", "[2,5,6,7]", "does not hold"},
      {"max_pool", "min_pool", "\"min_pool\", which is unknown"},
      {R"("name":"down")", R"("name":"input")", "two capacities are named input"},
      {R"("stride":[2,2])", R"("stride":[2])", "rulebooks[1]: stride has 1 axes"},
      {"300", "3000000000", "input.capacity is 3000000000"}};
  for (const auto& [old, with, words] : edits) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of(contents(replaced(kStructure, old, with))));
  }
}

TEST_P(NetworkFileTest, NamesWhatIsWrongWithInt8) {
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("scale":0.5)", R"("scale":0)", "steps[0].scale is 0"},
      {R"("output_scale":0.25)", R"("output_scale":1e-40)", "steps[3].output_scale is"},
      {R"("inputs":[1])", R"("inputs":[0])", "must be int8, but value 0 is not"},
      {"[2,1]", "[0,1]", "cannot be int8, but value 1 is"},
      {R"("scale":0.5)", R"("scale":2)", "scales differ"},
      {R"("value":6)", R"("value":3)", "outputs[1].value cannot be int8"},
      {"dequantize", "epilogue", "steps[5].inputs cannot be int8"},
      {R"("dequantize","inputs":[3])", R"("epilogue","inputs":[0],"residual":1)", "residual cannot be int8"},
      {R"("channels":16})", R"("channels":8})", "a multiple of 16"},
      {R"("weight":"w")", R"("weight":"a")", "cannot take the dtype"},
      {R"("bias":)", R"("shift":)", "has no \"shift\""}};
  for (const auto& [old, with, words] : edits) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of(contents(replaced(kInt8, old, with))));
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "\"I8\", which is unknown",
                      refusal_of(with_header_edited(contents(kInt8), R"(version":"2")", R"(version":"1")")));
}

TEST_P(NetworkFileTest, RefusesTruncationsAndFlippedBits) {
  const std::string file = contents();
  for (size_t at = 0; at < file.size(); at += at < 64 ? 1 : 7) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, path, refusal_of(file.substr(0, at))) << "cut at " << at;
    std::string flipped = file;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << integer(0, 7)));
    EXPECT_PRED_FORMAT2(testing::IsSubstring, path, refusal_of(flipped)) << "flipped at " << at;
  }
}

// Each number in turn is replaced. The file must be refused, or else run.
TEST_P(NetworkFileTest, SurvivesAStructureThatLies) {
  const std::vector<std::string> lies = {"0",  "1",    "2",     "7",    "2147483647", "4611686018427387904",
                                         "-1", "1e30", "1e300", "null", "[]",         "\"input\""};
  const Values zeros(4096);
  int ran = 0, refused = 0;
  for (const std::string structure : {kStructure, kVoxelizer, kInt8}) {
    for (size_t at = 0, end = 0; (at = structure.find_first_of("0123456789", end)) != std::string::npos;) {
      end = structure.find_first_not_of("0123456789", at);
      for (const std::string& lie : lies) {
        try {
          Loaded loaded(context, written(contents(std::string(structure).replace(at, end - at, lie))));
          const Network::Input& input = loaded.network.input();
          const std::vector<Points> clouds(input.grid.batch_size, {zeros.data(), DType::kFloat32, 1, input.channels});
          input.takes_points ? loaded.network.run(clouds.data(), static_cast<int>(clouds.size()))
                             : loaded.network.run(zeros.data(), reinterpret_cast<const int32_t*>(zeros.data()), 1);
          loaded.network.check();
          ++ran;
        } catch (const std::invalid_argument&) {
          ++refused;
        } catch (const CapacityError&) {
          ++ran;
        }
      }
    }
  }
  EXPECT_GT(ran, 100);
  EXPECT_GT(refused, 500);
}

INSTANTIATE_TEST_SUITE_P(On, NetworkFileTest, testing::Values(Context::kCpu), device_name);

}  // namespace network_test
}  // namespace spconv::test
