// Files in this folder hold work that is written once and runs on either device: nvcc compiles them when CUDA is
// built, the host compiler otherwise. CPU tests thus cover the index arithmetic that the GPU runs.
#pragma once

#include <atomic>
#include <bitset>
#include <cstdint>

#ifdef __CUDACC__
#define SPCONV_HD __host__ __device__ __forceinline__
#else
#define SPCONV_HD inline
#endif

#ifdef __CUDA_ARCH__
#define SPCONV_UNROLL _Pragma("unroll")
#define SPCONV_ROLLED _Pragma("unroll 1")
#else
#define SPCONV_UNROLL
#define SPCONV_ROLLED
#endif

namespace spconv::detail {

template <class A, class B>
SPCONV_HD constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

template <class A, class B>
SPCONV_HD constexpr A round_up(A a, B b) {
  return static_cast<A>(ceil_div(a, b) * b);
}

// The rows of an array. With a count, which is on the device, only that many are in use.
struct Rows {
  int64_t capacity;
  const int32_t* count;

  SPCONV_HD int64_t given() const { return count != nullptr ? *count : capacity; }
  SPCONV_HD int64_t in_use() const {
    const int64_t rows = given();
    return rows < 0 ? 0 : rows < capacity ? rows : capacity;
  }
};

SPCONV_HD int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return static_cast<int>(std::bitset<32>(bits).count());
#endif
}

// C++17 has no std::atomic_ref.
inline std::atomic<uint32_t>& as_atomic(uint32_t* word) {
  static_assert(sizeof(std::atomic<uint32_t>) == sizeof(uint32_t) && std::atomic<uint32_t>::is_always_lock_free);
  return *reinterpret_cast<std::atomic<uint32_t>*>(word);
}

SPCONV_HD void atomic_or(uint32_t* target, uint32_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(target, bits);
#else
  as_atomic(target).fetch_or(bits, std::memory_order_relaxed);
#endif
}

// Keeps the lower row, where -1 stands for none.
SPCONV_HD void atomic_first_row(int32_t* target, int32_t row) {
  auto* word = reinterpret_cast<uint32_t*>(target);
  const auto value = static_cast<uint32_t>(row);
#ifdef __CUDA_ARCH__
  atomicMin(word, value);
#else
  uint32_t seen = as_atomic(word).load(std::memory_order_relaxed);
  while (value < seen && !as_atomic(word).compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
#endif
}

}  // namespace spconv::detail
