// Two launches each way: one reduces, the next finishes the reduction and writes the rows. The first walks the rows
// backwards and the second forwards, so each starts on rows that its predecessor has just left in the L2 cache.
#include "norm/column_sums.cuh"
#include "portable/scalar.h"
#include "require.h"
#include "runtime/launch.h"
#include "spconv/batch_norm.h"
#include "spconv/geometry.h"

namespace spconv {
namespace cuda::norm {
namespace {

using detail::load_as;
using detail::Pack;
using detail::store_as;
using detail::widen;

// Packs that a thread loads before it uses the first. One block then keeps a multiprocessor's share of the bus busy.
constexpr int kLoadsInFlight = 8;

enum class Walk { kForwards, kBackwards };

// Calls body(offset, packs) on each of the thread's rows, with one pack from each array.
template <Walk kWalk, class P, int kArrays, class Body>
__device__ __forceinline__ void walk(const Place& place, const P* const (&arrays)[kArrays], Body&& body) {
  constexpr int kBatch = kLoadsInFlight / kArrays;
  const int64_t step = kWalk == Walk::kForwards ? place.step : -place.step;
  int64_t offset = place.first + (kWalk == Walk::kForwards ? 0 : (place.count - 1) * place.step);
#pragma unroll 1
  for (int left = place.count; left > 0; left -= kBatch, offset += kBatch * step) {
    P packs[kBatch][kArrays];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // Past the end this loads a row again, since a branch here would make each load wait for the one before.
      const int64_t at = i < left ? offset + i * step : offset;
#pragma unroll
      for (int array = 0; array < kArrays; ++array) packs[i][array] = arrays[array][at];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < left) body(offset + i * step, packs[i]);
    }
  }
}

// Means and squared deviations by Welford's and Chan's updates, which stay accurate when the mean dwarfs the spread.
template <int N>
struct Moments {
  static constexpr int kMean = 0, kSquares = N, kCount = 2 * N, kWords = 2 * N + 1;
  float words[kWords];

  template <class T>
  __device__ void add(const Pack<T, N>& pack) {
    const float share = __fdividef(1, ++words[kCount]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = widen(pack.values[i]), distance = value - words[kMean + i];
      words[kMean + i] += distance * share;
      words[kSquares + i] += distance * (value - words[kMean + i]);
    }
  }

  __device__ void merge(const Moments& other) {
    if (other.words[kCount] == 0) return;
    const float count = words[kCount] + other.words[kCount];
    const float share = other.words[kCount] / count, weight = words[kCount] * share;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float distance = other.words[kMean + i] - words[kMean + i];
      words[kMean + i] += distance * share;
      words[kSquares + i] += other.words[kSquares + i] + distance * weight * distance;
    }
    words[kCount] = count;
  }
};

// The sums of the masked gradient, and of its product with x - mean.
template <int N>
struct GradientSums {
  static constexpr int kPlain = 0, kProduct = N, kWords = 2 * N;
  float words[kWords];

  __device__ void merge(const GradientSums& other) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) words[word] += other.words[word];
  }
};

// The channel whose constants this thread works out for the block, or -1.
template <int N>
__device__ int own_channel(const Tiling& tiling, const Place& place) {
  const int thread = static_cast<int>(threadIdx.x), channel = place.slab * tiling.lanes * N + thread;
  return thread < tiling.lanes * N && channel < tiling.width * N ? channel : -1;
}

// That channel's total, among the N words from `word` on.
template <int N>
__device__ float own_total(const float* totals, int word) {
  return totals[(word + threadIdx.x % N) * kThreads + threadIdx.x / N];
}

// Hands each thread the constants of its N channels.
template <class Constants, int N>
__device__ void share_out(const Place& place, const Constants& own, Constants (&result)[N]) {
  __shared__ Constants shared[kMaxSlabChannels];
  if (threadIdx.x < kMaxSlabChannels) shared[threadIdx.x] = own;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = shared[place.lane * N + i];
}

struct Affine {
  float mean, factor, shift;

  __device__ float operator()(float x) const { return fmaf(x - mean, factor, shift); }
};

__device__ Affine affine_of(const BatchNorm& norm, int channel, float mean, float inverse_deviation) {
  const float scale = norm.scale != nullptr ? load_as<float>(norm.scale, norm.parameter_dtype, channel) : 1;
  const float shift = norm.shift != nullptr ? load_as<float>(norm.shift, norm.parameter_dtype, channel) : 0;
  return {mean, inverse_deviation * scale, shift};
}

// The gradient before the ReLU, which saw the normalized value after its rounding to T.
template <class T>
__device__ float masked(const BatchNorm& norm, const Affine& affine, float x, T y_grad) {
  return norm.relu && widen(T(affine(x))) <= 0 ? 0 : widen(y_grad);
}

__device__ void update(void* running, DType dtype, int channel, float momentum, float value) {
  store_as(running, dtype, channel, (1 - momentum) * load_as<float>(running, dtype, channel) + momentum * value);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 1) moments_kernel(Tiling tiling, const Pack<T, N>* x, float* partials) {
  const Place place(tiling);
  Moments<N> moments = {};
  const Pack<T, N>* const arrays[] = {x};
  walk<Walk::kBackwards>(place, arrays, [&](int64_t /*offset*/, const Pack<T, N>* packs) { moments.add(packs[0]); });
  write_partial(tiling, place, moments, partials);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 1)
    normalize_kernel(Tiling tiling, BatchNorm norm, RunningStatistics running, const float* partials,
                     const Pack<T, N>* x, Pack<T, N>* y, float* saved) {
  const Place place(tiling);
  const float* totals = norm.use_batch_statistics ? merge_partials<Moments<N>>(tiling, place, partials) : nullptr;

  Affine own = {};
  if (const int channel = own_channel<N>(tiling, place); channel >= 0) {
    float mean = 0, variance = 0;
    if (norm.use_batch_statistics) {
      const float squares = own_total<N>(totals, Moments<N>::kSquares);
      mean = own_total<N>(totals, Moments<N>::kMean);
      variance = squares / static_cast<float>(tiling.rows);
      if (place.part == 0 && running.mean != nullptr) {
        const auto momentum = static_cast<float>(running.momentum);
        update(running.mean, norm.parameter_dtype, channel, momentum, mean);
        update(running.variance, norm.parameter_dtype, channel, momentum,
               squares / static_cast<float>(tiling.rows - 1));
      }
    } else {
      mean = load_as<float>(running.mean, norm.parameter_dtype, channel);
      variance = load_as<float>(running.variance, norm.parameter_dtype, channel);
    }
    const float inverse_deviation = 1 / sqrtf(variance + static_cast<float>(norm.epsilon));
    own = affine_of(norm, channel, mean, inverse_deviation);
    if (place.part == 0 && saved != nullptr) {
      saved[channel] = mean;
      saved[norm.channels + channel] = inverse_deviation;
    }
    if (place.part == 0 && channel == 0 && running.batches != nullptr) ++*running.batches;
  }
  Affine affines[N];
  share_out(place, own, affines);

  const Pack<T, N>* const arrays[] = {x};
  walk<Walk::kForwards>(place, arrays, [&](int64_t offset, const Pack<T, N>* packs) {
    Pack<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = affines[i](widen(packs[0].values[i]));
      result.values[i] = T(norm.relu && value < 0 ? 0.F : value);  // keeps NaN
    }
    y[offset] = result;
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 1)
    gradient_sums_kernel(Tiling tiling, BatchNorm norm, const float* saved, const Pack<T, N>* x,
                         const Pack<T, N>* y_grad, float* partials) {
  const Place place(tiling);
  Affine own = {};
  if (const int channel = own_channel<N>(tiling, place); channel >= 0) {
    own = affine_of(norm, channel, saved[channel], saved[norm.channels + channel]);
  }
  Affine affines[N];
  share_out(place, own, affines);

  using Sums = GradientSums<N>;
  Sums sums = {};
  const Pack<T, N>* const arrays[] = {x, y_grad};
  walk<Walk::kBackwards>(place, arrays, [&](int64_t /*offset*/, const Pack<T, N>* packs) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = widen(packs[0].values[i]), grad = masked(norm, affines[i], value, packs[1].values[i]);
      sums.words[Sums::kPlain + i] += grad;
      sums.words[Sums::kProduct + i] += grad * (value - affines[i].mean);
    }
  });
  write_partial(tiling, place, sums, partials);
}

// Batch statistics take the line `intercept + slope * (x - mean)` off the gradient.
struct Backward {
  Affine affine;
  float intercept, slope;
};

// `partials` is null when nothing needs the sums.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 1)
    gradient_kernel(Tiling tiling, BatchNorm norm, const float* saved, const float* partials, const Pack<T, N>* x,
                    const Pack<T, N>* y_grad, Pack<T, N>* x_grad, void* scale_grad, void* shift_grad) {
  using Sums = GradientSums<N>;
  const Place place(tiling);
  const float* totals = partials != nullptr ? merge_partials<Sums>(tiling, place, partials) : nullptr;

  Backward own = {};
  if (const int channel = own_channel<N>(tiling, place); channel >= 0) {
    const float inverse_deviation = saved[norm.channels + channel];
    own.affine = affine_of(norm, channel, saved[channel], inverse_deviation);
    if (partials != nullptr) {
      const float plain = own_total<N>(totals, Sums::kPlain);
      const float product = own_total<N>(totals, Sums::kProduct) * inverse_deviation;
      own.intercept = plain / static_cast<float>(tiling.rows);
      own.slope = product / static_cast<float>(tiling.rows) * inverse_deviation;
      if (place.part == 0 && scale_grad != nullptr) store_as(scale_grad, norm.parameter_dtype, channel, product);
      if (place.part == 0 && shift_grad != nullptr) store_as(shift_grad, norm.parameter_dtype, channel, plain);
    }
  }
  if (x_grad == nullptr) return;
  Backward constants[N];
  share_out(place, own, constants);

  const Pack<T, N>* const arrays[] = {x, y_grad};
  walk<Walk::kForwards>(place, arrays, [&](int64_t offset, const Pack<T, N>* packs) {
    Pack<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Backward& c = constants[i];
      const float value = widen(packs[0].values[i]);
      float grad = masked(norm, c.affine, value, packs[1].values[i]);
      if (norm.use_batch_statistics) grad -= fmaf(value - c.affine.mean, c.slope, c.intercept);
      result.values[i] = T(grad * c.affine.factor);
    }
    x_grad[offset] = result;
  });
}

// Checks the description, then calls body(pack, tiling) with the widest pack that divides the channels.
template <class Body>
void with_pack(const Context& context, const BatchNorm& norm, Body&& body) {
  detail::require(context.is_cuda() && norm.dtype != DType::kFloat64, "batch_norm needs CUDA and fp16, bf16 or fp32");
  detail::require(norm.channels >= 1 && norm.rows >= (norm.use_batch_statistics ? 2 : 1) && norm.rows <= kMaxRows,
                  "batch_norm cannot take ", norm.rows, " rows of ", norm.channels, " channels");
  const int multiprocessors = device_of(context).multiprocessors;
  detail::with_type(norm.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      constexpr int kWidest = 16 / sizeof(T);
      const int length = norm.channels % kWidest == 0 ? kWidest : 1;
      const Tiling tiling(norm.rows, norm.channels, length, kLoadsInFlight / 2, multiprocessors);
      length == 1 ? body(Pack<T, 1>{}, tiling) : body(Pack<T, kWidest>{}, tiling);
    }
  });
}

template <class T, int N>
void forward(Pack<T, N> /*pack*/, const Context& context, const Tiling& tiling, const BatchNorm& norm,
             const RunningStatistics& running, const void* x_data, void* y, float* saved) {
  const auto* x = static_cast<const Pack<T, N>*>(x_data);
  const Shape shape{tiling.blocks(), kThreads};
  Buffer<float> partials;
  if (norm.use_batch_statistics) {
    partials = Buffer<float>(context, partial_words<Moments<N>>(tiling));
    launch(context, moments_kernel<T, N>, shape, tiling, x, partials.on(context));
  }
  launch(context, normalize_kernel<T, N>, shape, tiling, norm, running, partials.on(context), x,
         static_cast<Pack<T, N>*>(y), saved);
}

template <class T, int N>
void backward(Pack<T, N> /*pack*/, const Context& context, const Tiling& tiling, const BatchNorm& norm,
              const float* saved, const void* x_data, const void* y_grad_data, void* x_grad, void* scale_grad,
              void* shift_grad) {
  const auto* x = static_cast<const Pack<T, N>*>(x_data);
  const auto* y_grad = static_cast<const Pack<T, N>*>(y_grad_data);
  const Shape shape{tiling.blocks(), kThreads};
  Buffer<float> partials;
  if (norm.use_batch_statistics || scale_grad != nullptr || shift_grad != nullptr) {
    partials = Buffer<float>(context, partial_words<GradientSums<N>>(tiling));
    launch(context, gradient_sums_kernel<T, N>, shape, tiling, norm, saved, x, y_grad, partials.on(context));
  }
  launch(context, gradient_kernel<T, N>, shape, tiling, norm, saved, partials.on(context), x, y_grad,
         static_cast<Pack<T, N>*>(x_grad), scale_grad, shift_grad);
}

}  // namespace
}  // namespace cuda::norm

void batch_norm(const Context& context, const BatchNorm& norm, const RunningStatistics& running, const void* x, void* y,
                float* saved) {
  detail::require((running.mean == nullptr) == (running.variance == nullptr) &&
                      (norm.use_batch_statistics || running.mean != nullptr),
                  "batch_norm needs both running statistics, or with batch statistics neither");
  detail::require_aligned_array("x", x, norm.rows);
  detail::require_aligned_array("y", y, norm.rows);
  cuda::norm::with_pack(context, norm, [&](auto pack, const cuda::norm::Tiling& tiling) {
    cuda::norm::forward(pack, context, tiling, norm, running, x, y, saved);
  });
}

void batch_norm_gradient(const Context& context, const BatchNorm& norm, const float* saved, const void* x,
                         const void* y_grad, void* x_grad, void* scale_grad, void* shift_grad) {
  detail::require_array("saved", saved, norm.channels);
  detail::require_aligned_array("x", x, norm.rows);
  detail::require_aligned_array("y_grad", y_grad, norm.rows);
  detail::require_aligned_array("x_grad", x_grad, 0);
  cuda::norm::with_pack(context, norm, [&](auto pack, const cuda::norm::Tiling& tiling) {
    cuda::norm::backward(pack, context, tiling, norm, saved, x, y_grad, x_grad, scale_grad, shift_grad);
  });
}

}  // namespace spconv
