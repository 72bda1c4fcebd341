// The container of a network: a safetensors file with a version and a checksum. docs/format.md defines it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spconv/context.h"

namespace spconv::detail {

class Field;

struct StoredTensor {
  std::optional<DType> dtype;  // none for int8
  std::vector<int64_t> shape;
  std::string bytes;
};

struct NetworkFile {
  int version;
  std::string structure;  // JSON
  std::map<std::string, StoredTensor> tensors;
};

// Throws std::invalid_argument unless the file is whole, and of a version that is known.
NetworkFile read_network_file(const std::string& path);

DType dtype_of(const Field& name);

// Throws if the array is larger than any memory, so that sums of such sizes cannot overflow either. No dtype is int8.
int64_t bytes_of(const std::vector<int64_t>& shape, std::optional<DType> dtype, const std::string& what);

// As zlib's: `crc` is the result for the bytes that came before.
uint32_t crc32_of(std::string_view bytes, uint32_t crc = 0);

}  // namespace spconv::detail
