// Each way has two phases: one reduces, the next finishes the reduction and writes the rows. The first walks the rows
// backwards and the second forwards, so each starts on rows that its predecessor has just left in the L2 cache.
//
// The phases are two launches of one kernel, or with the device to itself one launch. Then the rows that the first
// phase reads first, which the cache would lose, wait in shared memory. The bits are the same either way.
#include <cooperative_groups.h>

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

// Calls body(i, load(i)) on the thread's rows from `begin` to `end`, with the loads of kBatch rows in flight.
template <Walk kWalk, int kBatch, class Load, class Body>
__device__ __forceinline__ void walk(int begin, int end, Load&& load, Body&& body) {
  constexpr int kStep = kWalk == Walk::kForwards ? 1 : -1;
  int row = kWalk == Walk::kForwards ? begin : end - 1;
#pragma unroll 1
  for (int left = end - begin; left > 0; left -= kBatch, row += kBatch * kStep) {
    decltype(load(0)) loaded[kBatch];
    // Past the end this loads a row again, since a branch here would make each load wait for the one before.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) loaded[i] = load(i < left ? row + i * kStep : row);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < left) body(row + i * kStep, loaded[i]);
    }
  }
}

// Packs that a thread may keep in shared memory. More would leave the L1 cache too small for the loads in flight.
constexpr int kMostKept = 16;

struct Phases {
  bool reduces, writes;
  int kept;  // packs for each thread
};

// What follows the first phase, when the second is in the same launch.
__device__ void wait_for_partials(const Tiling& tiling) {
  tiling.parts > 1 ? cooperative_groups::this_grid().sync() : __syncthreads();
}

// Sum::kWords floats for each thread, and then the kept packs.
extern __shared__ uint4 dynamic_shared[];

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

template <class P>
struct ForwardArrays {
  const P *x, *residual;
  P* y;
  uint8_t* mask;
  float *saved, *partials;
};

// One pack of x, with the same place in the residual or in the gradient.
template <class P>
struct Row {
  P x, other;
  uint8_t mask;
};

// One channel's constants, from the batch's `totals` or else the running statistics. The first part records them.
template <int N>
__device__ Affine settle_channel(const Tiling& tiling, const Place& place, const BatchNorm& norm,
                                 const RunningStatistics& running, const float* totals, int channel, float* saved) {
  float mean = 0, variance = 0;
  if (norm.use_batch_statistics) {
    const float squares = own_total<N>(totals, Moments<N>::kSquares);
    mean = own_total<N>(totals, Moments<N>::kMean);
    variance = squares / static_cast<float>(tiling.rows);
    if (place.part == 0 && running.mean != nullptr) {
      const auto momentum = static_cast<float>(running.momentum);
      update(running.mean, norm.parameter_dtype, channel, momentum, mean);
      update(running.variance, norm.parameter_dtype, channel, momentum, squares / static_cast<float>(tiling.rows - 1));
    }
  } else {
    mean = load_as<float>(running.mean, norm.parameter_dtype, channel);
    variance = load_as<float>(running.variance, norm.parameter_dtype, channel);
  }
  const float inverse_deviation = 1 / sqrtf(variance + static_cast<float>(norm.epsilon));
  if (place.part == 0 && saved != nullptr) {
    saved[channel] = mean;
    saved[norm.channels + channel] = inverse_deviation;
  }
  if (place.part == 0 && channel == 0 && running.batches != nullptr) ++*running.batches;
  return affine_of(norm, channel, mean, inverse_deviation);
}

template <class T, int N, bool kAdds>
__global__ void __launch_bounds__(kThreads, 1)
    normalize_kernel(Phases phases, Tiling tiling, BatchNorm norm, ForwardArrays<Pack<T, N>> arrays,
                     RunningStatistics running) {
  wait_for_earlier_kernels();
  using P = Pack<T, N>;
  static_assert(N <= 8, "a pack's mask is one byte");
  const Place place(tiling);
  float* const scratch = reinterpret_cast<float*>(dynamic_shared);
  P* const kept = reinterpret_cast<P*>(scratch + Moments<N>::kWords * kThreads) + threadIdx.x;
  const int first_kept = max(place.count - phases.kept, 0);
  const auto x_at = [&](int row) { return arrays.x[place.at(row)]; };

  // Reduce
  if (phases.reduces) {
    Moments<N> moments = {};
    walk<Walk::kBackwards, kLoadsInFlight>(0, place.count, x_at, [&](int row, const P& x) {
      moments.add(x);
      if (row >= first_kept) kept[(row - first_kept) * kThreads] = x;
    });
    write_partial(tiling, place, moments, arrays.partials, scratch);
    if (!phases.writes) return;
    wait_for_partials(tiling);
  }

  // Finish the reduction
  if (norm.use_batch_statistics) merge_partials<Moments<N>>(tiling, place, arrays.partials, scratch);
  const int channel = own_channel<N>(tiling, place);
  Affine own = {}, affines[N];
  if (channel >= 0) own = settle_channel<N>(tiling, place, norm, running, scratch, channel, arrays.saved);
  share_out(place, own, affines);

  // Write
  const auto write = [&](int row, const Row<P>& in) {
    P result;
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float value = affines[i](widen(in.x.values[i]));
      if constexpr (kAdds) value += widen(in.other.values[i]);
      result.values[i] = T(norm.relu && value < 0 ? 0.F : value);  // keeps NaN
      if constexpr (kAdds) mask |= (widen(result.values[i]) <= 0 ? 0U : 1U) << i;
    }
    arrays.y[place.at(row)] = result;
    if (kAdds && arrays.mask != nullptr) arrays.mask[place.at(row)] = static_cast<uint8_t>(mask);
  };
  const auto with_residual = [&](int row, const P& x) {
    return Row<P>{x, kAdds ? arrays.residual[place.at(row)] : P{}, 0};
  };
  const auto from_memory = [&](int row) { return with_residual(row, x_at(row)); };
  const auto from_kept = [&](int row) { return with_residual(row, kept[(row - first_kept) * kThreads]); };
  constexpr int kBatch = kLoadsInFlight / (kAdds ? 2 : 1);
  walk<Walk::kForwards, kBatch>(0, first_kept, from_memory, write);
  walk<Walk::kForwards, kBatch>(first_kept, place.count, from_kept, write);
}

// Batch statistics take the line `intercept + slope * (x - mean)` off the gradient.
struct Backward {
  Affine affine;
  float intercept, slope;
};

template <class P>
struct GradientArrays {
  const float* saved;
  const P *x, *y_grad;
  const uint8_t* mask;
  P *residual_grad, *x_grad;
  void *scale_grad, *shift_grad;
  float* partials;  // null when nothing needs the first phase
};

// With kMasked, the first phase writes the gradient before the ReLU, which is the residual's, and the second reads it.
template <class T, int N, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1)
    gradient_kernel(Phases phases, Tiling tiling, BatchNorm norm, GradientArrays<Pack<T, N>> arrays) {
  wait_for_earlier_kernels();
  using Sums = GradientSums<N>;
  using P = Pack<T, N>;
  constexpr int kBatch = kLoadsInFlight / 2;
  const Place place(tiling);
  float* const scratch = reinterpret_cast<float*>(dynamic_shared);
  P* const kept = reinterpret_cast<P*>(scratch + Sums::kWords * kThreads) + threadIdx.x;
  const int first_kept = max(place.count - phases.kept / 2, 0);
  const auto kept_at = [&](int row, int which) -> P& { return kept[(2 * (row - first_kept) + which) * kThreads]; };
  const auto before_relu = [&](const Affine& affine, float x, T grad) {
    return kMasked ? widen(grad) : masked(norm, affine, x, grad);
  };

  const int channel = own_channel<N>(tiling, place);
  const float inverse_deviation = channel >= 0 ? arrays.saved[norm.channels + channel] : 0;
  Backward own = {};
  if (channel >= 0) own.affine = affine_of(norm, channel, arrays.saved[channel], inverse_deviation);

  // Reduce
  if (phases.reduces) {
    Affine affines[N];
    share_out(place, own.affine, affines);
    Sums sums = {};
    const auto load = [&](int row) {
      const int64_t at = place.at(row);
      return Row<P>{arrays.x[at], arrays.y_grad[at], kMasked ? arrays.mask[at] : uint8_t{}};
    };
    walk<Walk::kBackwards, kBatch>(0, place.count, load, [&](int row, Row<P> in) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (kMasked && (in.mask >> i & 1) == 0) in.other.values[i] = T(0.F);
        const float value = widen(in.x.values[i]), grad = before_relu(affines[i], value, in.other.values[i]);
        sums.words[Sums::kPlain + i] += grad;
        sums.words[Sums::kProduct + i] += grad * (value - affines[i].mean);
      }
      if constexpr (kMasked) arrays.residual_grad[place.at(row)] = in.other;
      if (row >= first_kept) kept_at(row, 0) = in.x, kept_at(row, 1) = in.other;
    });
    write_partial(tiling, place, sums, arrays.partials, scratch);
    if (!phases.writes) return;
    wait_for_partials(tiling);
  }

  // Finish the reduction
  if (arrays.partials != nullptr) {
    merge_partials<Sums>(tiling, place, arrays.partials, scratch);
    if (channel >= 0) {
      const float plain = own_total<N>(scratch, Sums::kPlain);
      const float product = own_total<N>(scratch, Sums::kProduct) * inverse_deviation;
      own.intercept = plain / static_cast<float>(tiling.rows);
      own.slope = product / static_cast<float>(tiling.rows) * inverse_deviation;
      if (place.part == 0 && arrays.scale_grad != nullptr)
        store_as(arrays.scale_grad, norm.parameter_dtype, channel, product);
      if (place.part == 0 && arrays.shift_grad != nullptr)
        store_as(arrays.shift_grad, norm.parameter_dtype, channel, plain);
    }
  }
  if (arrays.x_grad == nullptr) return;
  Backward constants[N];
  share_out(place, own, constants);

  // Write
  const auto write = [&](int row, const Row<P>& in) {
    P result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Backward& c = constants[i];
      const float value = widen(in.x.values[i]);
      float grad = before_relu(c.affine, value, in.other.values[i]);
      if (norm.use_batch_statistics) grad -= fmaf(value - c.affine.mean, c.slope, c.intercept);
      result.values[i] = T(grad * c.affine.factor);
    }
    arrays.x_grad[place.at(row)] = result;
  };
  const P* const grad = kMasked ? arrays.residual_grad : arrays.y_grad;
  const auto from_memory = [&](int row) { return Row<P>{arrays.x[place.at(row)], grad[place.at(row)], 0}; };
  const auto from_kept = [&](int row) { return Row<P>{kept_at(row, 0), kept_at(row, 1), 0}; };
  walk<Walk::kForwards, kBatch>(0, first_kept, from_memory, write);
  walk<Walk::kForwards, kBatch>(first_kept, place.count, from_kept, write);
}

template <class Sum, class P, class Kernel, class... Arguments>
void launch_phases(const Context& context, Kernel kernel, bool reduces, const Tiling& tiling, const BatchNorm& norm,
                   const Arguments&... arguments) {
  constexpr int kScratchBytes = Sum::kWords * kThreads * sizeof(float), kPackBytes = kThreads * sizeof(P);
  constexpr int kStaticBytes = kMaxSlabChannels * (sizeof(Affine) + sizeof(Backward));
  if (reduces && norm.has_device_to_itself) {
    const int kept = std::min(kMostKept, (device_of(context).shared_bytes - kStaticBytes - kScratchBytes) / kPackBytes);
    const Shape shape{tiling.blocks(), kThreads, kScratchBytes + kept * kPackBytes, tiling.parts > 1};
    if (shape.blocks <= resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, shape.shared_bytes)) {
      return launch(context, kernel, shape, {true, true, kept}, tiling, norm, arguments...);
    }
  }
  const Shape shape{tiling.blocks(), kThreads, kScratchBytes};
  if (reduces) launch(context, kernel, shape, {true, false, 0}, tiling, norm, arguments...);
  launch(context, kernel, shape, {false, true, 0}, tiling, norm, arguments...);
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
      const int length = norm.channels_per_mask_byte();
      const Tiling tiling(norm.rows, norm.channels, length, kLoadsInFlight / 2, multiprocessors);
      length == 1 ? body(Pack<T, 1>{}, tiling) : body(Pack<T, kWidest>{}, tiling);
    }
  });
}

template <class T, int N>
void forward(Pack<T, N> /*pack*/, const Context& context, const Tiling& tiling, const BatchNorm& norm,
             const RunningStatistics& running, const void* x, void* y, float* saved, const void* residual,
             uint8_t* mask) {
  using P = Pack<T, N>;
  Buffer<float> partials;
  if (norm.use_batch_statistics) partials = Buffer<float>(context, partial_words<Moments<N>>(tiling));
  const ForwardArrays<P> arrays{
      static_cast<const P*>(x), static_cast<const P*>(residual), static_cast<P*>(y), mask, saved, partials.on(context)};
  const auto kernel = residual != nullptr ? normalize_kernel<T, N, true> : normalize_kernel<T, N, false>;
  launch_phases<Moments<N>, P>(context, kernel, norm.use_batch_statistics, tiling, norm, arrays, running);
}

template <class T, int N>
void backward(Pack<T, N> /*pack*/, const Context& context, const Tiling& tiling, const BatchNorm& norm,
              const float* saved, const void* x, const void* y_grad, void* x_grad, void* scale_grad, void* shift_grad,
              const uint8_t* mask, void* residual_grad) {
  using P = Pack<T, N>;
  const bool reduces = norm.use_batch_statistics || scale_grad != nullptr || shift_grad != nullptr || mask != nullptr;
  Buffer<float> partials;
  if (reduces) partials = Buffer<float>(context, partial_words<GradientSums<N>>(tiling));
  const GradientArrays<P> arrays{saved,
                                 static_cast<const P*>(x),
                                 static_cast<const P*>(y_grad),
                                 mask,
                                 static_cast<P*>(residual_grad),
                                 static_cast<P*>(x_grad),
                                 scale_grad,
                                 shift_grad,
                                 partials.on(context)};
  const auto kernel = mask != nullptr ? gradient_kernel<T, N, true> : gradient_kernel<T, N, false>;
  launch_phases<GradientSums<N>, P>(context, kernel, reduces, tiling, norm, arrays);
}

}  // namespace
}  // namespace cuda::norm

void batch_norm(const Context& context, const BatchNorm& norm, const RunningStatistics& running, const void* x, void* y,
                float* saved, const void* residual, uint8_t* mask) {
  detail::require(mask == nullptr || (residual != nullptr && norm.relu),
                  "batch_norm writes a mask only for a ReLU after a residual");
  detail::require((running.mean == nullptr) == (running.variance == nullptr) &&
                      (norm.use_batch_statistics || running.mean != nullptr),
                  "batch_norm needs both running statistics, or with batch statistics neither");
  detail::require_aligned_array("x", x, norm.rows);
  detail::require_aligned_array("y", y, norm.rows);
  detail::require_aligned_array("residual", residual, 0);
  cuda::norm::with_pack(context, norm, [&](auto pack, const cuda::norm::Tiling& tiling) {
    cuda::norm::forward(pack, context, tiling, norm, running, x, y, saved, residual, mask);
  });
}

void batch_norm_gradient(const Context& context, const BatchNorm& norm, const float* saved, const void* x,
                         const void* y_grad, void* x_grad, void* scale_grad, void* shift_grad, const uint8_t* mask,
                         void* residual_grad) {
  detail::require((mask == nullptr) == (residual_grad == nullptr),
                  "batch_norm_gradient needs a mask and residual_grad, or neither");
  detail::require_aligned_array("residual_grad", residual_grad, 0);
  detail::require_array("saved", saved, norm.channels);
  detail::require_aligned_array("x", x, norm.rows);
  detail::require_aligned_array("y_grad", y_grad, norm.rows);
  detail::require_aligned_array("x_grad", x_grad, 0);
  cuda::norm::with_pack(context, norm, [&](auto pack, const cuda::norm::Tiling& tiling) {
    cuda::norm::backward(pack, context, tiling, norm, saved, x, y_grad, x_grad, scale_grad, shift_grad, mask,
                         residual_grad);
  });
}

}  // namespace spconv
