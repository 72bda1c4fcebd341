// Depthwise convolution, and other groups too small for a matrix product. A sum reads only its own group, so a NaN
// stays there, as it would not with a block-diagonal weight.
#include "portable/depthwise.h"

#include <algorithm>
#include <limits>

#include "cuda_entry.h"
#include "dataflow.h"
#include "portable/for_each.h"
#include "portable/pair_lists.h"
#include "tuning.h"

namespace spconv::detail {

namespace {
constexpr int kBatch = 4;  // gathers that a thread has in flight

// Writes the weight as [taps, group_in, out_channels]. The line after its last stands for the affines.
template <class T>
struct Prepare {
  Weight weight;
  Epilogue epilogue;
  T* packed;
  Affine<Wide<T>>* affines;

  SPCONV_HD void operator()(int64_t line, int out) const {
    const int group_in = weight.in_channels / weight.groups;
    const int group_out = weight.out_channels / weight.groups;
    const int tap = static_cast<int>(line) / group_in;
    const int in = static_cast<int>(line) % group_in;
    if (tap == weight.taps) {
      affines[out] = affine_of<Wide<T>>(epilogue, out);
      return;
    }
    const int source_tap = weight.mirrored ? weight.taps - 1 - tap : tap;
    const int64_t major = weight.transposed ? out / group_out * group_in + in : out;
    const int64_t first = (major * weight.taps + source_tap) * (weight.transposed ? group_out : group_in);
    packed[line * weight.out_channels + out] =
        T(load_as<Wide<T>>(weight.data, weight.dtype, first + (weight.transposed ? out % group_out : in)));
  }
};

// Each call sums N channels of one row in tap order: whole groups of kGroup, or with N = 1 one channel of any group.
template <class T, int N, int kGroup>
struct SumTaps {
  Depthwise problem;

  SPCONV_HD void operator()(int64_t position, int column) const {
    const int64_t row = problem.row_at(position);
    if (row >= problem.rows.in_use()) return;
    const int64_t x_width = problem.in_channels / N;
    const int64_t y_width = problem.out_channels / N;
    const int inputs = N == 1 ? problem.group_in : 1;
    const auto* x = static_cast<const Pack<T, N>*>(problem.x) + (N == 1 ? column / problem.group_out * inputs : column);
    const auto* weights = static_cast<const Pack<T, N>*>(problem.weight) + column;
    const int64_t tap_pitch = problem.group_in * y_width;

    Wide<T> sums[N] = {};
    SPCONV_ROLLED
    for (int first = 0; first < problem.taps; first += kBatch) {
      int32_t sources[kBatch];
      int32_t all = -1;
      SPCONV_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        sources[i] = first + i < problem.taps ? problem.entries[(first + i) * problem.pitch + position] : -1;
        all &= sources[i];
      }
      if (all < 0) continue;
      for (int input = 0; input < inputs; ++input) {
        Pack<T, N> packs[kBatch] = {};
        SPCONV_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (sources[i] >= 0) packs[i] = x[sources[i] * x_width + input];
        }
        SPCONV_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (sources[i] < 0) continue;
          add_tap<kGroup>(sums, packs[i], weights + (first + i) * tap_pitch + input * y_width, y_width);
        }
      }
    }
    const auto* affines = static_cast<const Affine<Wide<T>>*>(problem.affines);
    const int64_t index = row * y_width + column;
    static_cast<Pack<T, N>*>(problem.y)[index] =
        finish_pack<T>(problem, sums, affines != nullptr ? affines + column * N : nullptr, index);
  }
};

template <class T>
void run(const Context& context, const Convolution& conv, const Product& product) {
  const Table& table = product.table;
  const Weight& weight = product.weight;
  const Epilogue& epilogue = product.epilogue;
  const int group_in = weight.in_channels / weight.groups;
  const int64_t lines = int64_t{table.taps()} * group_in;
  const Buffer<T> packed(context, lines * weight.out_channels);
  Buffer<Affine<Wide<T>>> affines;
  if (has_affine(epilogue)) affines = {context, weight.out_channels};
  for_each_cell(context, lines + (affines ? 1 : 0), weight.out_channels,
                Prepare<T>{weight, epilogue, packed.on(context), affines.on(context)});

  // Holes cost little here, so sorting saves nothing; but a table that is sorted already is read as it is.
  if (conv.row_order == RowOrder::kSorted) table.sorted_if_worthwhile(context, std::numeric_limits<double>::infinity());
  const Table::Sorted* sorted = conv.row_order == RowOrder::kNatural ? nullptr : table.sorted();
  const Buffer<int32_t> entries = sorted != nullptr ? sorted->entries : table.entries_for_now(context);
  const Depthwise problem{conv.dtype,
                          product.x,
                          packed.on(context),
                          affines.on(context),
                          epilogue.residual,
                          epilogue.relu,
                          product.y,
                          entries.on(context),
                          sorted != nullptr ? sorted->order.on(context) : nullptr,
                          sorted != nullptr ? sorted->masks.on(context) : nullptr,
                          {table.rows(), table.count().on(context)},
                          table.source_rows(),
                          table.pitch(),
                          table.taps(),
                          weight.in_channels,
                          weight.out_channels,
                          group_in,
                          weight.out_channels / weight.groups};
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda() && cuda::run_depthwise(context, problem)) return;
  }
  const bool done = with_packed_groups<T>(problem, [&](auto group) {
    for_each_cell(context, table.pitch(), weight.out_channels / kPackWidth<T>,
                  SumTaps<T, kPackWidth<T>, decltype(group)::value>{problem});
  });
  if (!done) for_each_cell(context, table.pitch(), weight.out_channels, SumTaps<T, 1, 1>{problem});
}

// The weight gradient. The pairs are dealt out to splits, each of which serves one tap. Their partial sums are then
// added in a fixed order, first into kFolds for each tap and then into one.
constexpr int kFolds = 32;

// Tap t has the splits from starts[t] to starts[t + 1]: one, and a share of the spare ones by its number of pairs.
struct DealSplits {
  PairLists pairs;
  int spare;
  int32_t* starts;

  SPCONV_HD void operator()(int64_t tap) const {
    int64_t before = 0;
    int64_t total = 0;
    for (int other = 0; other < pairs.taps(); ++other) {
      const int count = pairs.count(other);
      total += count;
      before += other < tap ? count : 0;
    }
    starts[tap] = static_cast<int32_t>(tap + (total == 0 ? 0 : before * spare / total));
  }
};

// Each call sums N adjacent weights of [out_channels, group_in] over one split's pairs. N > 1 is for groups of one
// channel. A tap's splits interleave, so that all sweep the rows together and share them in the cache.
template <class T, int N>
struct SumPairs {
  PairLists pairs;
  const int32_t* starts;
  const Pack<T, N>*x, *y_grad;
  int x_width, y_width;
  int group_in, group_out;
  Wide<T>* partials;

  SPCONV_HD void operator()(int64_t split, int column) const {
    int tap = 0;
    for (int end = pairs.taps(); end - tap > 1;) {
      const int middle = (tap + end) / 2;
      (starts[middle] <= split ? tap : end) = middle;
    }
    const int out = N == 1 ? column / group_in : column;
    const int in = N == 1 ? out / group_out * group_in + column % group_in : column;
    const auto* x_rows = reinterpret_cast<const Pack<int32_t, kBatch>*>(pairs.x_rows(tap));
    const auto* y_rows = reinterpret_cast<const Pack<int32_t, kBatch>*>(pairs.y_rows(tap));
    const int count = pairs.count(tap);
    const int stride = starts[tap + 1] - starts[tap];

    Wide<T> sums[N] = {};
    SPCONV_ROLLED
    for (int batch = static_cast<int>(split) - starts[tap]; int64_t{batch} * kBatch < count; batch += stride) {
      const Pack<int32_t, kBatch> from = x_rows[batch], to = y_rows[batch];
      const int left = count - batch * kBatch;
      Pack<T, N> values[kBatch] = {}, gradients[kBatch] = {};
      SPCONV_UNROLL
      for (int pair = 0; pair < kBatch; ++pair) {
        if (pair < left) values[pair] = x[int64_t{from.values[pair]} * x_width + in];
        if (pair < left) gradients[pair] = y_grad[int64_t{to.values[pair]} * y_width + out];
      }
      SPCONV_UNROLL
      for (int pair = 0; pair < kBatch; ++pair) {
        SPCONV_UNROLL
        for (int i = 0; i < N; ++i) sums[i] += widen(values[pair].values[i]) * widen(gradients[pair].values[i]);
      }
    }
    SPCONV_UNROLL
    for (int i = 0; i < N; ++i) partials[(split * y_width * group_in + column) * N + i] = sums[i];
  }
};

template <class W>
struct FoldSplits {
  const int32_t* starts;
  const W* partials;
  int64_t width;
  W* folds;

  SPCONV_HD void operator()(int64_t fold, int column) const {
    const int64_t tap = fold / kFolds;
    const int end = starts[tap + 1];
    W sum = 0;
    for (int64_t split = starts[tap] + fold % kFolds; split < end; split += kFolds) {
      sum += partials[split * width + column];
    }
    folds[fold * width + column] = sum;
  }
};

template <class W>
struct AddFolds {
  const W* folds;
  int64_t width;
  int taps, group_in;
  DType dtype;
  void* weight_grad;

  SPCONV_HD void operator()(int64_t tap, int column) const {
    W sum = 0;
    SPCONV_UNROLL
    for (int fold = 0; fold < kFolds; ++fold) sum += folds[(tap * kFolds + fold) * width + column];
    store_as(weight_grad, dtype, (int64_t{column / group_in} * taps + tap) * group_in + column % group_in, sum);
  }
};

template <class T, int N>
void run(const Context& context, const Convolution& conv, const WeightProduct& product) {
  using W = Wide<T>;
  const Table& table = conv.rulebook->table();
  const PairLists pairs(context, table, conv.inverse);
  const int taps = table.taps();
  const int group_in = conv.in_channels / conv.groups;
  const int width = conv.out_channels * group_in;
  const auto spare = static_cast<int>(std::min<int64_t>(tuning::kDepthwiseThreads / (width / N),
                                                        table.rows() * taps / tuning::kEntriesPerDepthwiseSplit));
  const int64_t splits = taps + spare;

  const Buffer<int32_t> starts(context, taps + 1);
  const Buffer<W> partials(context, splits * width);
  const Buffer<W> folds(context, int64_t{taps} * kFolds * width);
  for_each(context, taps + 1, DealSplits{pairs, spare, starts.on(context)});
  for_each_cell(context, splits, width / N,
                SumPairs<T, N>{pairs, starts.on(context), static_cast<const Pack<T, N>*>(product.x),
                               static_cast<const Pack<T, N>*>(product.y_grad), conv.in_channels / N,
                               conv.out_channels / N, group_in, conv.out_channels / conv.groups, partials.on(context)});
  for_each_cell(context, int64_t{taps} * kFolds, width,
                FoldSplits<W>{starts.on(context), partials.on(context), width, folds.on(context)});
  for_each_cell(context, taps, width,
                AddFolds<W>{folds.on(context), width, taps, group_in, conv.weight_dtype, product.weight_grad});
}
}  // namespace

void depthwise(const Context& context, const Convolution& conv, const Product& product) {
  with_type(conv.dtype, [&](auto element) { run<decltype(element)>(context, conv, product); });
}

void depthwise(const Context& context, const Convolution& conv, const WeightProduct& product) {
  with_type(conv.dtype, [&](auto element) {
    using T = decltype(element);
    const bool packs =
        conv.in_channels == conv.groups && conv.out_channels == conv.groups && conv.groups % kPackWidth<T> == 0;
    packs ? run<T, kPackWidth<T>>(context, conv, product) : run<T, 1>(context, conv, product);
  });
}

}  // namespace spconv::detail
