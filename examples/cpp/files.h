// Reading scans, and writing NumPy arrays.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

// The first `columns` values of each point of a KITTI .bin, which has 4, or of a nuScenes .pcd.bin, which has 5.
inline std::vector<float> read_scan(const std::filesystem::path& path, int columns) {
  if (path.extension() != ".bin") throw std::invalid_argument(path.string() + " is not a .bin or .pcd.bin scan");
  const int stored = path.stem().extension() == ".pcd" ? 5 : 4;
  if (columns > stored) {
    throw std::invalid_argument(path.string() + " has " + std::to_string(stored) + " columns, but the network takes " +
                                std::to_string(columns));
  }
  const size_t bytes = std::filesystem::file_size(path);
  if (bytes % (stored * sizeof(float)) != 0) throw std::invalid_argument(path.string() + " ends within a point");
  std::vector<float> values(bytes / sizeof(float));
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(values.data()), bytes)) {
    throw std::runtime_error("cannot read " + path.string());
  }
  std::vector<float> points;
  for (auto point = values.begin(); point != values.end(); point += stored) {
    points.insert(points.end(), point, point + columns);
  }
  return points;
}

// `type` is NumPy's, as in "<f4".
inline void write_npy(const std::filesystem::path& path, const std::string& type, const std::vector<int64_t>& shape,
                      const std::vector<char>& data) {
  std::string header = "{'descr': '" + type + "', 'fortran_order': False, 'shape': (";
  for (const int64_t size : shape) header += std::to_string(size) + ",";
  header += ")}";
  header.append(63 - (10 + header.size()) % 64, ' ').push_back('\n');
  std::ofstream file(path, std::ios::binary);
  file << "\x93NUMPY\x01" << '\0' << static_cast<char>(header.size() % 256) << static_cast<char>(header.size() / 256);
  (file << header).write(data.data(), data.size());
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}
