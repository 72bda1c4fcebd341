// Warpgroup matrix instructions (sm_90a). Each of the four warps holds 16 rows of the result, laid out as in mma.cuh.
//
// An operand in shared memory has one of two layouts.
//   A panel has the 128-byte swizzle: rows of 128 bytes, aligned to 1024, in which 16-byte piece p of row r sits at
//   p ^ (r % 8). A row runs along the reduction axis or, for a transposed operand, across it.
//   A block has no swizzle, and is one instruction deep: [rows / 8, 2] core matrices, each 8 rows of 16 bytes.
#pragma once

#include "ptx/mma.cuh"

namespace spconv::cuda {

constexpr int kWgmmaRows = 64;
constexpr int kWgmmaBytes = 32;  // of the reduction axis
constexpr int kPanelRowBytes = 128;
constexpr int kPanelPieces = kPanelRowBytes / 16;
constexpr int kPanelWidth = kPanelRowBytes / 2;  // 16-bit values in a row
constexpr int kSwizzleRows = 8;

// The first of the lane's two rows among its warpgroup's; the other is 8 further on.
__device__ __forceinline__ int lane_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

// The offset of a piece in a panel.
__device__ __forceinline__ uint32_t swizzled(int row, int piece) {
  return row * kPanelRowBytes + ((piece ^ (row % kSwizzleRows)) << 4);
}

// A matrix descriptor, with the leading and stride byte offsets of the PTX manual.
__device__ __forceinline__ uint64_t describe(uint32_t address, uint32_t leading_bytes, uint32_t stride_bytes) {
  return uint64_t{stride_bytes / 16} << 32 | (leading_bytes / 16 << 16) | ((address & 0x3ffff) / 16);
}

// `panel_bytes` is the distance to the next panel, for a transposed operand wider than one.
__device__ __forceinline__ uint64_t describe_panel(uint32_t address, uint32_t panel_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | describe(address, panel_bytes, kSwizzleRows * kPanelRowBytes);
}

__device__ __forceinline__ uint64_t describe_block(uint32_t address) {
  constexpr int kCoreMatrixBytes = 8 * 16;
  return describe(address, kCoreMatrixBytes, 2 * kCoreMatrixBytes);
}

__device__ __forceinline__ uint64_t advanced(uint64_t descriptor, int bytes) { return descriptor + bytes / 16; }

__device__ __forceinline__ void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across the asynchronous instructions that write them.
template <int kTiles>
__device__ __forceinline__ void pin(float (&sum)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sum[i / 4][i % 4])::"memory");
}

template <int kTiles>
__device__ __forceinline__ void pin(int32_t (&sum)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+r"(sum[i / 4][i % 4])::"memory");
}

// Likewise, keeps it from finishing an operand in registers after the instructions have begun.
template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// The instruction names each of its registers. The sums begin at operand 2.
#define SPCONV_NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define SPCONV_NAMES_32 SPCONV_NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define SPCONV_NAMES_64 \
  SPCONV_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define SPCONV_NAMES_96 \
  SPCONV_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define SPCONV_NAMES_128 \
  SPCONV_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define SPCONV_NAMES_192                                                             \
  SPCONV_NAMES_128                                                                   \
  ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81" \
  ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define SPCONV_TILE(c, i) c(sum[i][0]), c(sum[i][1]), c(sum[i][2]), c(sum[i][3])
#define SPCONV_TILES(c, i) SPCONV_TILE(c, i), SPCONV_TILE(c, i + 1), SPCONV_TILE(c, i + 2), SPCONV_TILE(c, i + 3)
#define SPCONV_SUMS_16(c) SPCONV_TILE(c, 0), SPCONV_TILE(c, 1)
#define SPCONV_SUMS_32(c) SPCONV_TILES(c, 0)
#define SPCONV_SUMS_64(c) SPCONV_SUMS_32(c), SPCONV_TILES(c, 4)
#define SPCONV_SUMS_96(c) SPCONV_SUMS_64(c), SPCONV_TILES(c, 8)
#define SPCONV_SUMS_128(c) SPCONV_SUMS_96(c), SPCONV_TILES(c, 12)
#define SPCONV_SUMS_192(c) SPCONV_SUMS_128(c), SPCONV_TILES(c, 16), SPCONV_TILES(c, 20)
#define SPCONV_WGMMA(n, k, type, transposes)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." type "." type " {" SPCONV_NAMES_##n \
               "}, %0, %1, 1, 1, 1" transposes ";"                                                       \
               : "+l"(a), "+l"(b), SPCONV_SUMS_##n("+f"))
#define SPCONV_DEFINE_WGMMA(n)                                                                             \
  template <class T, bool kTransposed>                                                                     \
  __device__ __forceinline__ void wgmma(float(&sum)[n / 8][4], uint64_t a, uint64_t b) {                   \
    constexpr bool kHalf = std::is_same_v<T, Half>, kBrain = std::is_same_v<T, BFloat16>;                  \
    static_assert(kHalf || kBrain || std::is_same_v<T, float>);                                            \
    static_assert(kHalf || kBrain || !kTransposed, "only 16-bit operands can be transposed");              \
    if constexpr (kHalf && kTransposed) SPCONV_WGMMA(n, 16, "f16", ", 1, 1");                              \
    if constexpr (kHalf && !kTransposed) SPCONV_WGMMA(n, 16, "f16", ", 0, 0");                             \
    if constexpr (kBrain && kTransposed) SPCONV_WGMMA(n, 16, "bf16", ", 1, 1");                            \
    if constexpr (kBrain && !kTransposed) SPCONV_WGMMA(n, 16, "bf16", ", 0, 0");                           \
    if constexpr (!kHalf && !kBrain) SPCONV_WGMMA(n, 8, "tf32", "");                                       \
  }                                                                                                        \
  template <class T, bool kTransposed>                                                                     \
  __device__ __forceinline__ void wgmma(int32_t(&sum)[n / 8][4], uint64_t a, uint64_t b) {                 \
    static_assert(std::is_same_v<T, int8_t> && !kTransposed);                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" SPCONV_NAMES_##n "}, %0, %1, 1;" \
                 : "+l"(a), "+l"(b), SPCONV_SUMS_##n("+r"));                                               \
  }

// sum[64, n] += a[64, k] b[k, n], where k values fill 32 bytes. T = float multiplies in TF32, and truncates.
SPCONV_DEFINE_WGMMA(32)
SPCONV_DEFINE_WGMMA(64)
SPCONV_DEFINE_WGMMA(96)
SPCONV_DEFINE_WGMMA(128)
SPCONV_DEFINE_WGMMA(192)

// In two instructions: a single one would need more registers than a block of four warpgroups is launched with.
// Either way round, the second half of b begins 128 panel rows on: one operand of 128 rows, or two panels of 64.
template <class T, bool kTransposed>
__device__ __forceinline__ void wgmma(Sum<T> (&sum)[32][4], uint64_t a, uint64_t b) {
  wgmma<T, kTransposed>(*reinterpret_cast<Sum<T>(*)[16][4]>(sum), a, b);
  wgmma<T, kTransposed>(*reinterpret_cast<Sum<T>(*)[16][4]>(sum + 16), a, advanced(b, 128 * kPanelRowBytes));
}

#define SPCONV_WGMMA_FROM_REGISTERS(n, a_names, type, transposed)                                               \
  asm volatile("{ .reg .pred add; setp.ne.s32 add, %1, 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type \
               "." type " {" SPCONV_NAMES_##n "}, {" a_names "}, %0, add, 1, 1, " transposed "; }"              \
               : "+l"(b), "+r"(add), SPCONV_SUMS_##n("+f")                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define SPCONV_DEFINE_WGMMA_FROM_REGISTERS(n, a_names)                                                       \
  template <class T, bool kTransposed>                                                                       \
  __device__ __forceinline__ void wgmma(float(&sum)[n / 8][4], const uint32_t(&a)[4], uint64_t b, int add) { \
    constexpr bool kHalf = std::is_same_v<T, Half>;                                                          \
    static_assert(std::is_same_v<T, BFloat16> || (kHalf && !kTransposed));                                   \
    if constexpr (kHalf) SPCONV_WGMMA_FROM_REGISTERS(n, a_names, "f16", "0");                                \
    if constexpr (!kHalf && kTransposed) SPCONV_WGMMA_FROM_REGISTERS(n, a_names, "bf16", "1");               \
    if constexpr (!kHalf && !kTransposed) SPCONV_WGMMA_FROM_REGISTERS(n, a_names, "bf16", "0");              \
  }

// sum[64, n] = a[64, 16] b[16, n], plus sum if `add`. Each warp holds its 16 rows of `a` as for mma.sync.
SPCONV_DEFINE_WGMMA_FROM_REGISTERS(16, "%10, %11, %12, %13")
SPCONV_DEFINE_WGMMA_FROM_REGISTERS(32, "%18, %19, %20, %21")
SPCONV_DEFINE_WGMMA_FROM_REGISTERS(64, "%34, %35, %36, %37")
SPCONV_DEFINE_WGMMA_FROM_REGISTERS(96, "%50, %51, %52, %53")
SPCONV_DEFINE_WGMMA_FROM_REGISTERS(128, "%66, %67, %68, %69")

}  // namespace spconv::cuda
