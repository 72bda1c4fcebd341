// Reading scans, and writing NumPy arrays.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

// How much the columns differ when the values are read `width` to a point. A wrong width mixes them.
inline double contrast(const std::vector<float>& values, size_t width) {
  const size_t rows = values.size() / width;
  std::vector<double> means(width);
  for (size_t i = 0; i < rows * width; ++i) {
    if (std::isfinite(values[i])) means[i % width] += std::log1p(std::fabs(values[i])) / rows;
  }
  const double mean = std::accumulate(means.begin(), means.end(), 0.0) / width;
  double variance = 0;
  for (const double each : means) variance += (each - mean) * (each - mean) / width;
  return variance;
}

// The first `columns` values of each point of a .bin that has `stored`; by default KITTI's 4, or 5 in a .pcd.bin.
inline std::vector<float> read_scan(const std::filesystem::path& path, int columns, int64_t stored) {
  if (path.extension() != ".bin") throw std::invalid_argument(path.string() + " is not a .bin or .pcd.bin scan");
  const bool is_stated = stored > 0;
  if (!is_stated) stored = path.stem().extension() == ".pcd" ? 5 : 4;
  if (columns > stored) {
    throw std::invalid_argument(path.string() + " has " + std::to_string(stored) + " columns, but the network takes " +
                                std::to_string(columns));
  }
  const size_t bytes = std::filesystem::file_size(path);
  if (bytes % (stored * sizeof(float)) != 0)
    throw std::invalid_argument(path.string() + " ends within a point; see --columns");
  std::vector<float> values(bytes / sizeof(float));
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(values.data()), bytes)) {
    throw std::runtime_error("cannot read " + path.string());
  }
  for (size_t width = 3; !is_stated && width <= 8 && values.size() >= 1000; ++width) {
    if (contrast(values, width) > 2 * contrast(values, stored) + 0.02) {
      throw std::invalid_argument(path.string() + " is implausible as " + std::to_string(stored) +
                                  " columns; give their number with --columns");
    }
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
