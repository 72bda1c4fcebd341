#pragma once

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

}  // namespace spconv::detail
