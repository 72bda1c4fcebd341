#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace spconv::detail {

// Throws std::invalid_argument, with the parts streamed into its message.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

// An array of no elements may be null.
inline void require_array(const char* name, const void* array, int64_t elements) {
  require(array != nullptr || elements == 0, "the array `", name, "` is null");
}

inline void require_aligned_array(const char* name, const void* array, int64_t elements) {
  require_array(name, array, elements);
  require(reinterpret_cast<uintptr_t>(array) % 16 == 0, "the array `", name, "` must be aligned to 16 bytes");
}

}  // namespace spconv::detail
