#include "network/file.h"

#include <array>
#include <filesystem>
#include <fstream>

#include "network/json.h"

namespace spconv::detail {

namespace {
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors files are little-endian");

constexpr uint64_t kVersion = 2;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the limit of safetensors
constexpr int64_t kMaxArrayBytes = int64_t{1} << 40;

class Source {
 public:
  explicit Source(const std::string& path) {
    std::error_code error;
    size_ = std::filesystem::file_size(path, error);
    require(!error, "cannot read the file: ", error.message());
    stream_.open(path, std::ios::binary);
    require(stream_.is_open(), "cannot open the file");
  }

  uint64_t size() const { return size_; }

  std::string read(uint64_t offset, uint64_t count, const std::string& what) {
    require(offset <= size_ && count <= size_ - offset, "the file is truncated or damaged: ", what,
            " does not fit in its ", size_, " bytes");
    std::string bytes(count, '\0');
    stream_.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), static_cast<std::streamsize>(count));
    require(stream_.good(), "cannot read ", what);
    return bytes;
  }

 private:
  std::ifstream stream_;
  uint64_t size_;
};

// Metadata holds only strings.
uint64_t decimal(const Field& field) {
  const std::string& text = field.text();
  require(!text.empty() && text.size() <= 18 && text.find_first_not_of("0123456789") == std::string::npos, field.path(),
          " must be a decimal number");
  return std::stoull(text);
}

// Comes before anything else is read, since a later version may change all of that.
int known_version(const Field& header) {
  require(header.has("__metadata__") && header["__metadata__"].has("spconv_version"),
          "this is not a network from spconv.pytorch.export: its metadata has no spconv_version");
  const uint64_t version = decimal(header["__metadata__"]["spconv_version"]);
  require(version <= kVersion, "the file has format version ", version, ", but this spconv reads up to version ",
          kVersion, "; it needs a later spconv");
  require(version >= 1, "the file is damaged: there is no format version 0");
  return static_cast<int>(version);
}
}  // namespace

NetworkFile read_network_file(const std::string& path) {
  Source source(path);
  uint64_t header_bytes = 0;
  source.read(0, sizeof(header_bytes), "the header's length")
      .copy(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  require(header_bytes <= kMaxHeaderBytes, "this is not a safetensors file, or is damaged: its header claims ",
          header_bytes, " bytes");
  const nlohmann::json parsed = parse_json(source.read(sizeof(header_bytes), header_bytes, "the header"), "the header");
  const Field header(parsed, "header");
  const int version = known_version(header);

  const Field metadata = header["__metadata__"];
  NetworkFile file{version, metadata["network"].text(), {}};
  const uint64_t data_begin = sizeof(header_bytes) + header_bytes;
  uint64_t unread = source.size() - data_begin;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const Field entry = header[name];
    StoredTensor tensor{std::nullopt, entry["shape"].integers(), {}};
    if (version == 1 || entry["dtype"].text() != "I8") tensor.dtype = dtype_of(entry["dtype"]);
    const std::vector<int64_t> offsets = entry["data_offsets"].integers();
    const int64_t bytes = bytes_of(tensor.shape, tensor.dtype, "tensor " + name);
    require(offsets.size() == 2 && offsets[1] - offsets[0] == bytes, "the file is damaged: the offsets of tensor ",
            name, " do not span the ", bytes, " bytes of its shape");
    tensor.bytes = source.read(data_begin + offsets[0], bytes, "tensor " + name);
    require(tensor.bytes.size() <= unread, "the file is damaged: its tensors overlap");
    unread -= bytes;
    file.tensors.emplace(name, std::move(tensor));
  }
  require(unread == 0, "the file is damaged: ", unread, " bytes belong to no tensor");

  uint32_t crc = crc32_of(file.structure);
  for (const auto& [name, tensor] : file.tensors) crc = crc32_of(tensor.bytes, crc);
  require(crc == decimal(metadata["crc32"]), "the file is damaged: its checksum does not match");
  return file;
}

DType dtype_of(const Field& name) {
  constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
  return kDTypes[name.choice({"F16", "BF16", "F32"})];
}

int64_t bytes_of(const std::vector<int64_t>& shape, std::optional<DType> dtype, const std::string& what) {
  int64_t bytes = dtype ? size_of(*dtype) : 1;
  for (const int64_t size : shape) {
    require(size == 0 || bytes <= kMaxArrayBytes / size, what, " is too large: the limit is 2^40 bytes");
    bytes *= size;
  }
  return bytes;
}

uint32_t crc32_of(std::string_view bytes, uint32_t crc) {
  static constexpr auto kRemainders = [] {
    std::array<uint32_t, 256> remainders{};
    for (uint32_t byte = 0; byte < remainders.size(); ++byte) {
      uint32_t rest = byte;
      for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1) ^ ((rest & 1) != 0 ? 0xedb88320U : 0);
      remainders[byte] = rest;
    }
    return remainders;
  }();
  crc = ~crc;
  for (const char byte : bytes) crc = (crc >> 8) ^ kRemainders[(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  return ~crc;
}

}  // namespace spconv::detail
