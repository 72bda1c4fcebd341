// Runs a functor on every index, on the context's device. Functors are structs with a const SPCONV_HD operator().
#pragma once

#include <algorithm>

#include "portable/portable.h"
#include "spconv/context.h"

#ifdef __CUDACC__
#include "runtime/launch.h"
#endif

namespace spconv::detail {

#ifdef __CUDACC__
constexpr int kForEachThreads = 256;

template <class Body>
__global__ void __launch_bounds__(kForEachThreads) for_each_kernel(int64_t count, const Body body) {
  cuda::wait_for_earlier_kernels();
  const int64_t i = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x;
  if (i < count) body(i);
}

template <class Body>
__global__ void __launch_bounds__(kForEachThreads) for_each_cell_kernel(int64_t rows, unsigned width, const Body body) {
  cuda::wait_for_earlier_kernels();
  const int64_t i = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x;
  const int64_t row = i >> 32 == 0 ? static_cast<unsigned>(i) / width : i / width;  // 64-bit division is slow
  if (row < rows) body(row, static_cast<int>(i - row * width));
}

template <class Body>
__global__ void __launch_bounds__(kForEachThreads)
    for_each_layer_kernel(int64_t rows, unsigned layers, const Body body) {
  cuda::wait_for_earlier_kernels();
  const int64_t row = int64_t{blockIdx.x / layers} * kForEachThreads + threadIdx.x;
  if (row < rows) body(row, static_cast<int>(blockIdx.x % layers));
}
#endif

constexpr int64_t kCpuGrain = 8192;

// body(i) for i in [0, count).
template <class Body>
void for_each(const Context& context, int64_t count, const Body& body) {
  if (count == 0) return;
#ifdef __CUDACC__
  if (context.is_cuda()) {
    return cuda::launch(context, for_each_kernel<Body>, {ceil_div(count, kForEachThreads), kForEachThreads}, count,
                        body);
  }
#endif
  context.parallel_for(count, kCpuGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// body(row, column), with adjacent threads on adjacent columns: for arrays laid out [rows, width].
template <class Body>
void for_each_cell(const Context& context, int64_t rows, int width, const Body& body) {
  if (rows == 0 || width == 0) return;
#ifdef __CUDACC__
  if (context.is_cuda()) {
    return cuda::launch(context, for_each_cell_kernel<Body>, {ceil_div(rows * width, kForEachThreads), kForEachThreads},
                        rows, width, body);
  }
#endif
  context.parallel_for(rows, ceil_div(kCpuGrain, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int column = 0; column < width; ++column) body(row, column);
    }
  });
}

// body(row, layer), with adjacent threads on adjacent rows: for arrays laid out [layers, rows].
template <class Body>
void for_each_layer(const Context& context, int64_t rows, int layers, const Body& body) {
  if (rows == 0 || layers == 0) return;
#ifdef __CUDACC__
  if (context.is_cuda()) {
    return cuda::launch(context, for_each_layer_kernel<Body>,
                        {ceil_div(rows, kForEachThreads) * layers, kForEachThreads}, rows, layers, body);
  }
#endif
  context.parallel_for(rows, ceil_div(kCpuGrain, layers), [&](int64_t begin, int64_t end) {
    for (int layer = 0; layer < layers; ++layer) {
      for (int64_t row = begin; row < end; ++row) body(row, layer);
    }
  });
}

}  // namespace spconv::detail
