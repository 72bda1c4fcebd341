#pragma once
#include <cstdlib>
inline int tune(const char* name, int fallback) {
  static const bool enabled = std::getenv("SPCONV_TUNE") != nullptr;
  const char* value = enabled ? std::getenv(name) : nullptr;
  return value && *value ? std::atoi(value) : fallback;
}
