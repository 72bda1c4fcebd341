// SPCONV_PRINT_CHOICES=1 prints to stderr how each product is run.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>

namespace spconv::detail {

inline bool prints_choices() {
  static const char* const value = std::getenv("SPCONV_PRINT_CHOICES");
  static const bool prints = value != nullptr && std::string_view(value) == "1";
  return prints;
}

template <class... Parts>
void print_choice(const char* product, int64_t rows, int taps, int in_channels, int out_channels, const Parts&... how) {
  if (!prints_choices()) return;
  std::ostringstream line;
  line << "spconv: " << product << ", " << rows << " rows, " << taps << " taps, " << in_channels << " to "
       << out_channels << " channels: ";
  (line << ... << how) << '\n';
  std::fputs(line.str().c_str(), stderr);
}

}  // namespace spconv::detail
