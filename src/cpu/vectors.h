// What the CPU's kernels share: the compiler's vector types, and asking for cache lines ahead of their use.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __GNUC__
// Whatever handles vectors must be inlined into the function that names the instruction set.
#define SPCONV_INLINE [[gnu::always_inline]] inline
#define SPCONV_VECTOR(bytes) __attribute__((vector_size(bytes)))
#define SPCONV_PREFETCH(...) __builtin_prefetch(__VA_ARGS__)
#else
#define SPCONV_INLINE inline
#define SPCONV_VECTOR(bytes)
#define SPCONV_PREFETCH(...)
#endif

namespace spconv::cpu {

struct LookAhead {
  const char* const* next;
  const char* const* end;
  int64_t lines;  // in one look

  SPCONV_INLINE void look() {
    for (const char* const* stop = next + std::min<int64_t>(lines, end - next); next != stop; ++next) {
      SPCONV_PREFETCH(*next, 0, 2);
    }
  }
};

}  // namespace spconv::cpu
