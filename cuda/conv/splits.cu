// Adds the splits of a layer with few rows, in order, and applies the epilogue.
#include <algorithm>

#include "conv/dispatch.cuh"
#include "conv/epilogue.cuh"
#include "runtime/launch.h"
#include "tuning.h"

namespace spconv::cuda {

using namespace detail;

namespace {
constexpr int kThreads = 256;
constexpr int kRun = 4;  // adjacent channels of a thread

template <class T>
__global__ void __launch_bounds__(kThreads) add_splits_kernel(const __grid_constant__ GatherGemm problem) {
  wait_for_earlier_kernels();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int rows = problem.rows_in_use();
  const int splits = problem.splitting.splits(rows);
  const int64_t size = int64_t{rows} * problem.y_pitch;
  if (splits == 1) return;
#pragma unroll 1
  for (unsigned first = (blockIdx.x * kThreads + threadIdx.x) * kRun; first < size;
       first += gridDim.x * kThreads * kRun) {
    // Several splits' loads are in flight together.
    Pack<float, kRun> sums{};
#pragma unroll 1
    for (int split = 0; split < splits; split += tuning::kMostSplits) {
      Pack<float, kRun> partials[tuning::kMostSplits] = {};
#pragma unroll
      for (int i = 0; i < tuning::kMostSplits; ++i) {
        const float* partial = problem.splitting.partials + (split + i) * size + first;
        if (split + i < splits) partials[i] = *reinterpret_cast<const Pack<float, kRun>*>(partial);
      }
#pragma unroll
      for (int i = 0; i < tuning::kMostSplits * kRun; ++i) sums.values[i % kRun] += partials[i / kRun].values[i % kRun];
    }

    Pack<T, kRun> run;
    if (problem.epilogue.residual != nullptr) {
      run = *reinterpret_cast<const decltype(run)*>(static_cast<const T*>(problem.epilogue.residual) + first);
    }
    const int column = first % problem.y_pitch;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float value = sums.values[i];
      if (problem.has_affine) {
        const auto affine = affine_of<float>(problem.epilogue, min(column + i, problem.out_channels - 1));
        value = fmaf(value, affine.scale, affine.shift);
      }
      if (problem.epilogue.residual != nullptr) value += widen(run.values[i]);
      run.values[i] = T(problem.epilogue.relu ? relu(value) : value);
    }
    *reinterpret_cast<decltype(run)*>(static_cast<T*>(problem.y) + first) = run;
  }
#else
  __trap();
#endif
}
}  // namespace

void add_splits(const Context& context, const GatherGemm& problem, Math math) {
  if (problem.splitting.most == 1) return;
  const int64_t rows = std::min<int64_t>(problem.rows, int64_t{problem.splitting.room} / 2 * Splitting::kRows);
  const int64_t blocks = std::min<int64_t>(ceil_div(rows * problem.y_pitch, kThreads * kRun),
                                           2048 / kThreads * device_of(context).multiprocessors);
  with_math(math, [&](auto kMath) {
    launch(context, add_splits_kernel<Element<decltype(kMath)::value>>, {blocks, kThreads, 0}, problem);
  });
}

}  // namespace spconv::cuda
