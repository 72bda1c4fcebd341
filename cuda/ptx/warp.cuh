// Exchanges across a whole warp.
#pragma once

#include <cstdint>

namespace spconv::cuda {

constexpr unsigned kAllLanes = 0xffffffffU;

// Shows the compiler that a value is the same in every lane, so that it may branch around warp-wide instructions.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ __forceinline__ int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
#endif
}

__device__ __forceinline__ int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  for (int distance = 16; distance > 0; distance /= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
#endif
}

__device__ __forceinline__ uint32_t warp_or(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kAllLanes, value);
#else
  for (int distance = 16; distance > 0; distance /= 2) value |= __shfl_xor_sync(kAllLanes, value, distance);
  return value;
#endif
}

}  // namespace spconv::cuda
