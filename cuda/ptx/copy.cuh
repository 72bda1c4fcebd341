// Gathers, and copies to shared memory. Shared addresses are 32-bit.
#pragma once

#include <cstdint>

namespace spconv::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps a value in a register. The compiler would work it out again from the thread's index in every round of a loop.
__device__ __forceinline__ uint32_t kept(uint32_t value) { return __shfl_xor_sync(~0U, value, 0); }

// One instruction. The compiler would widen both factors first, and the assembler takes mad.wide apart.
__device__ __forceinline__ const void* row_address(const void* base, int row, int row_bytes) {
  const void* address;
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high; "
      "mov.b64 %0, {low, high}; }"
      : "=l"(address)
      : "r"(row), "r"(row_bytes), "l"(base));
  return address;
}

// cp.async (compute capability 8.0): copies 16 bytes; writes zeros, and reads nothing, unless `present`.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, bool present = true) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(target),
               "l"(source), "r"(static_cast<int>(present))
               : "memory");
}

// Loads 16 bytes of a row, or zeros if the row's number is below `lowest`.
__device__ __forceinline__ void load_or_zeros(uint32_t (&words)[4], const void* source, int row, int lowest) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile("{ .reg .pred p; setp.ge.s32 p, %5, %6; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(source), "r"(row), "r"(lowest));
}

// Loads a piece of a row, or zeros if the row is -1.
__device__ __forceinline__ void gather(uint32_t (&words)[4], const void* base, int row, int row_bytes) {
  load_or_zeros(words, row_address(base, row, row_bytes), row, 0);
}

__device__ __forceinline__ void gather(uint32_t (&words)[2], const void* base, int row, int row_bytes) {
  words[0] = words[1] = 0;
  asm volatile("{ .reg .pred p; setp.ge.s32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(words[0]), "+r"(words[1])
               : "l"(row_address(base, row, row_bytes)), "r"(row));
}

// Four table entries that will not be read again soon, or four holes.
__device__ __forceinline__ void load_streaming_or_none(int (&four)[4], const void* source, bool present) {
  four[0] = four[1] = four[2] = four[3] = -1;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.s32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(four[0]), "+r"(four[1]), "+r"(four[2]), "+r"(four[3])
               : "l"(source), "r"(static_cast<int>(present)));
}

template <class T>
__device__ __forceinline__ T read_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ void load_shared(int* four, uint32_t address) {
  asm volatile("ld.shared.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void load_shared_pair(int (&two)[2], uint32_t address) {
  asm volatile("ld.shared.v2.s32 {%0, %1}, [%2];" : "=r"(two[0]), "=r"(two[1]) : "r"(address) : "memory");
}

__device__ __forceinline__ void store_shared_pair(uint32_t address, const uint32_t (&two)[2]) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(two[0]), "r"(two[1]) : "memory");
}

// Copies<kCount> is a thread's copies of 16 bytes, which are under way while it multiplies. A copy has arrived after
// both land() and wait_for_copies(): without cp.async it waits in registers for the first, and the second does nothing.
#if __CUDA_ARCH__ >= 800
constexpr bool kHasAsyncCopies = true;

template <int kCount>
struct Copies {
  __device__ void start(int /*index*/, uint32_t target, const void* source, bool present) {
    copy_async(target, source, present);
  }

  __device__ void land() const {}
};
#else
constexpr bool kHasAsyncCopies = false;

template <int kCount>
class Copies {
 public:
  __device__ void start(int index, uint32_t target, const void* source, bool present) {
    targets_[index] = target;
    load_or_zeros(words_[index], source, present, 1);
  }

  __device__ void land() const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(targets_[i]), "r"(words_[i][0]), "r"(words_[i][1]),
                   "r"(words_[i][2]), "r"(words_[i][3])
                   : "memory");
    }
  }

 private:
  uint32_t targets_[kCount];
  uint32_t words_[kCount][4];
};
#endif

__device__ __forceinline__ void commit_copies() {
  if constexpr (kHasAsyncCopies) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  if constexpr (kHasAsyncCopies) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace spconv::cuda
