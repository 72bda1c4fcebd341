// Small networks, their files, and what they must compute.
#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <random>

#include "network/file.h"
#include "reference.h"
#include "spconv/network.h"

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

}  // namespace network_test
}  // namespace spconv::test
