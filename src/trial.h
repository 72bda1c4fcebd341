// TEMPORARY: variants of the depthwise kernels, to be timed once. Replace each call by its winning value.
#pragma once

#include <cstdlib>

namespace spconv::detail {

inline int trial(const char* name, int fallback) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : fallback;
}

}  // namespace spconv::detail
