// The dataflow that takes every dtype and device: gather, a library GEMM for each tap, and a sum of the products by
// row. Sums are kept in fp32 or fp64. Each row fetches its own products, so there are no atomics and the order is
// fixed.
#include <algorithm>

#include "bytes.h"
#include "cpu/convolution.h"
#include "cuda_entry.h"
#include "dataflow.h"
#include "portable/affine.h"
#include "portable/for_each.h"
#include "portable/packs.h"
#include "portable/pair_lists.h"
#include "require.h"

namespace spconv::detail {

namespace {
constexpr int kPairsPerThread = 4;
constexpr int kPairsPerUnit = 64;
constexpr int kPairAlignment = 8;  // lets every tap's matrices begin on 16 bytes

// cuBLAS gets the weight gradient wrong in 16 bits when the number of pairs is just past a multiple of 128.
constexpr int kPaddedPairs = 256;

// Memory for speed: every further round of products costs a pass over the sums.
constexpr int kProductsPerRow = 8;
constexpr int64_t kProductBytes = int64_t{2} << 30;
constexpr int64_t kGatherBytes = 256 << 20;

// Some taps, with their pairs laid end to end.
struct Batch {
  static constexpr int kMost = 32;

  int size = 0;
  int taps[kMost] = {};
  int32_t counts[kMost] = {};
  int64_t starts[kMost + 1] = {};  // pairs up to the next start are padding
  int32_t skipped[kMost] = {};     // pairs at the head of the tap's list that are not here

  int64_t pairs() const { return starts[size]; }
  SPCONV_HD int64_t padded(int i) const { return starts[i + 1] - starts[i]; }
};

struct TapPairs {
  int tap;
  int32_t count, skipped;
};

// Each batch has at most `room` pairs, padding included, or else one tap.
std::vector<Batch> batches_of(const std::vector<TapPairs>& taps, int multiple, int64_t room) {
  std::vector<Batch> batches;
  for (const TapPairs& each : taps) {
    const int64_t padded = round_up(int64_t{each.count}, multiple);
    if (batches.empty() || batches.back().size == Batch::kMost || batches.back().pairs() + padded > room) {
      batches.emplace_back();
    }
    Batch& batch = batches.back();
    batch.taps[batch.size] = each.tap;
    batch.counts[batch.size] = each.count;
    batch.skipped[batch.size] = each.skipped;
    batch.starts[batch.size + 1] = batch.pairs() + padded;
    ++batch.size;
  }
  return batches;
}

int64_t most_pairs(const std::vector<Batch>& batches) {
  int64_t most = 0;
  for (const Batch& batch : batches) most = std::max(most, batch.pairs());
  return most;
}

// Where each row's products lie among those of a round. Of positions[tap of the round, row], only those are written
// whose bit is set in masks[row].
struct Slots {
  int32_t* positions = nullptr;
  uint32_t* masks = nullptr;
  int64_t rows = 0;
  int first_tap = 0;           // of the batch at hand
  int64_t first_position = 0;  // likewise
};

// The lists ascend on one side, so all taps advance together, each in proportion to its length, and find each other's
// rows in the cache. In one step a tap does a unit of its pairs, or none.
struct Pace {
  int64_t steps = 0;
  uint64_t units_per_step[Batch::kMost] = {};  // times 2^32

  explicit Pace(const Batch& batch) {
    for (int i = 0; i < batch.size; ++i) steps = std::max(steps, ceil_div(batch.padded(i), kPairsPerUnit));
    for (int i = 0; i < batch.size; ++i) {
      units_per_step[i] = ceil_div(static_cast<uint64_t>(ceil_div(batch.padded(i), kPairsPerUnit)) << 32, steps);
    }
  }

  SPCONV_HD int64_t units_before(uint32_t step, int i) const {
    return static_cast<int64_t>(step * units_per_step[i] >> 32);
  }
};

template <class T, class Operand, int N>
struct Gather {
  static constexpr int kRunsPerUnit = kPairsPerUnit / kPairsPerThread;

  PairLists pairs;
  Batch batch;
  Pace pace;
  bool of_y;
  const Pack<T, N>* values;
  int packs;
  Pack<Operand, N>* gathered;
  Slots slots;

  int64_t runs() const { return pace.steps * batch.size * kRunsPerUnit; }

  SPCONV_HD void operator()(int64_t run, int pack) const {
    const auto turn = static_cast<uint32_t>(run / kRunsPerUnit);
    const uint32_t step = turn / batch.size;
    const auto i = static_cast<int>(turn - step * batch.size);
    const int64_t unit = pace.units_before(step, i);
    const int64_t first = unit * kPairsPerUnit + run % kRunsPerUnit * kPairsPerThread;
    if (pace.units_before(step + 1, i) == unit || first >= batch.padded(i)) return;

    const int64_t position = batch.starts[i] + first;
    const int64_t left = batch.counts[i] - first;
    const int32_t* rows = (of_y ? pairs.y_rows(batch.taps[i]) : pairs.x_rows(batch.taps[i])) + batch.skipped[i] + first;
    Pack<T, N> loaded[kPairsPerThread];
    SPCONV_UNROLL
    for (int p = 0; p < kPairsPerThread; ++p) {
      loaded[p] = p < left ? values[int64_t{rows[p]} * packs + pack] : Pack<T, N>{};
    }
    if (slots.masks != nullptr) {
      const int32_t* y_rows = pairs.y_rows(batch.taps[i]) + first;
      const int tap = slots.first_tap + i;
      SPCONV_ROLLED
      for (int p = pack; p < kPairsPerThread && p < left; p += packs) {
        const int32_t row = y_rows[p];
        slots.positions[tap * slots.rows + row] = static_cast<int32_t>(slots.first_position + position + p);
        atomic_or(slots.masks + row, 1U << tap);
      }
    }
    SPCONV_UNROLL
    for (int p = 0; p < kPairsPerThread; ++p) {
      if constexpr (std::is_same_v<T, Operand>) {
        gathered[(position + p) * packs + pack] = loaded[p];
      } else {
        gathered[(position + p) * packs + pack] = {{widen(loaded[p].values[0])}};
      }
    }
  }
};

template <class W>
struct FindAffine {
  Epilogue epilogue;
  Affine<W>* affines;

  SPCONV_HD void operator()(int64_t channel) const {
    affines[channel] = affine_of<W>(epilogue, static_cast<int>(channel));
  }
};

// Adds a round's products to `earlier`, which may be null. The last round writes y, and the others `sums`.
template <class T, int N>
struct AddProducts {
  using W = Wide<T>;
  static constexpr int kInFlight = 4;

  const Pack<W, N>* earlier;
  const Pack<W, N>* products;
  Slots slots;
  int packs;
  Pack<W, N>* sums;
  const Affine<W>* affines;  // null if they would change nothing
  const Pack<T, N>* residual;
  bool relu;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t row, int pack) const {
    const int64_t at = row * packs + pack;
    Pack<W, N> sum = earlier != nullptr ? earlier[at] : Pack<W, N>{};
    SPCONV_ROLLED
    for (uint32_t mask = slots.masks[row]; mask != 0;) {
      int32_t positions[kInFlight];
      SPCONV_UNROLL
      for (int i = 0; i < kInFlight; ++i, mask &= mask - 1) {
        const int tap = count_bits(~mask & (mask - 1));  // the lowest
        positions[i] = mask != 0 ? slots.positions[tap * slots.rows + row] : -1;
      }
      Pack<W, N> terms[kInFlight];
      SPCONV_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        terms[i] = positions[i] >= 0 ? products[int64_t{positions[i]} * packs + pack] : Pack<W, N>{};
      }
      SPCONV_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        SPCONV_UNROLL
        for (int c = 0; c < N; ++c) sum.values[c] += terms[i].values[c];
      }
    }
    if (y == nullptr) {
      sums[at] = sum;
      return;
    }
    Pack<T, N> result = residual != nullptr ? residual[at] : Pack<T, N>{};
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) {
      W value = sum.values[c];
      if (affines != nullptr) value = value * affines[pack * N + c].scale + affines[pack * N + c].shift;
      value += widen(result.values[c]);
      result.values[c] = T(relu && value < 0 ? 0 : value);
    }
    y[at] = result;
  }
};

// `sums` is [out, taps + 1, in]. The last of those matrices is a second part of the centre's.
template <class W>
struct StoreWeightGradient {
  const W* sums;
  int taps, centre, in;
  DType dtype;
  void* target;

  SPCONV_HD void operator()(int64_t line, int column) const {
    const int64_t out = line / taps, tap = line - out * taps;
    const W* own = sums + out * (taps + 1) * in + column;
    store_as(target, dtype, line * in + column, own[tap * in] + (tap == centre ? own[int64_t{taps} * in] : 0));
  }
};

// The dtype in which the device's GEMM takes its operands.
DType operand_dtype([[maybe_unused]] const Context& context, DType dtype) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda() && cuda::has_gemm(context, dtype)) return dtype;
  }
  return wide_dtype(dtype);
}

void multiply(const Context& context, [[maybe_unused]] const Convolution& conv, const Gemm& gemm) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::gemm(context, gemm, conv.allow_tf32 && conv.dtype == DType::kFloat32);
  }
  context.cpu_gemm(gemm);
}

// The rows of x or of y's gradient that the batch's pairs name, with zeros for its padding.
template <class T>
void gather(const Context& context, DType operand, const PairLists& pairs, const Batch& batch, bool of_y,
            const void* values, int width, void* gathered, const Slots& slots = {}) {
  const auto run = [&](auto element, auto length) {
    using Operand = decltype(element);
    constexpr int N = decltype(length)::value;
    const Gather<T, Operand, N> body{pairs,
                                     batch,
                                     Pace(batch),
                                     of_y,
                                     static_cast<const Pack<T, N>*>(values),
                                     width / N,
                                     static_cast<Pack<Operand, N>*>(gathered),
                                     slots};
    for_each_cell(context, body.runs(), width / N, body);
  };
  if (size_of(operand) != sizeof(T)) return run(Wide<T>{}, std::integral_constant<int, 1>{});
  with_pack<T>(width, [&](auto length) { run(T{}, length); });
}

// The tap at which every row reads itself, so that x is its own gathered copy; or -1.
int identity_tap(const Context& context, const Convolution& conv, const Table& table, DType operand) {
  const int centre = conv.rulebook->submanifold().centre;
  const bool is_identity = centre >= 0 && operand == conv.dtype && &table == &conv.rulebook->table() &&
                           table.host_pair_counts(context)[centre] == table.rows();
  return is_identity ? centre : -1;
}

// The taps that have pairs, but for one.
std::vector<TapPairs> taps_in_use(const PairLists& pairs, const std::vector<int32_t>& counts, int left_out) {
  std::vector<TapPairs> taps;
  for (int tap = 0; tap < pairs.taps(); ++tap) {
    if (tap != left_out && counts[pairs.list_of(tap)] > 0) taps.push_back({tap, counts[pairs.list_of(tap)], 0});
  }
  return taps;
}

// A round of taps has its products in memory together, and is gathered in batches.
template <class T>
void run(const Context& context, const Convolution& conv, const Product& product) {
  using W = Wide<T>;
  const Table& table = product.table;
  const int64_t rows = table.rows();
  const int in = product.weight.in_channels;
  const int out = product.weight.out_channels;
  const DType operand = operand_dtype(context, conv.dtype);
  const int64_t line_bytes = int64_t{in} * size_of(operand);
  const PairLists pairs(context, table, false);
  const int identity = table.count() ? -1 : identity_tap(context, conv, table, operand);
  const std::vector<TapPairs> taps = taps_in_use(pairs, table.host_pair_counts(context), identity);

  // With a capacity, memory may not depend on the sites: a round is then about as large as one full tap.
  const int64_t full_tap = round_up(rows, kPairAlignment);
  const int64_t room =
      table.count() ? full_tap : std::min<int64_t>(kProductsPerRow * table.pitch(), kProductBytes / (out * sizeof(W)));
  std::vector<Batch> rounds = batches_of(taps, kPairAlignment, room);
  if (rounds.empty()) rounds.emplace_back();
  const int64_t most = table.count() ? full_tap : most_pairs(rounds);
  const int64_t gather_room = std::min(most, std::max(kGatherBytes / line_bytes, full_tap));

  const Bytes weight = pack_weight(context, product.weight, operand, in);
  const auto multiply_tap = [&](int tap, int64_t count, const void* x, W* products) {
    multiply(context, conv,
             {operand, count, out, in, x, in, false, weight.on(context) + tap * line_bytes, int64_t{table.taps()} * in,
              true, products, out});
  };
  const Buffer<W> sums(context, identity >= 0 || rounds.size() > 1 || table.count() ? rows * out : 0);
  const Buffer<W> products(context, most * out);
  const Bytes gathered(context, gather_room * line_bytes);
  const Buffer<int32_t> positions(context, std::min(table.taps(), Batch::kMost) * rows);
  const Buffer<uint32_t> masks(context, rows);
  const Buffer<Affine<W>> affines(context, out);
  const bool is_affine = has_affine(product.epilogue);
  if (is_affine) for_each(context, out, FindAffine<W>{product.epilogue, affines.on(context)});
  if (identity >= 0) multiply_tap(identity, rows, product.x, sums.on(context));

  auto next = taps.begin();
  for (const Batch& round : rounds) {
    Slots slots{positions.on(context), masks.on(context), rows};
    fill_bytes(context, slots.masks, 0, rows * sizeof(uint32_t));
    for (const Batch& batch : batches_of({next, next + round.size}, kPairAlignment, gather_room)) {
      gather<T>(context, operand, pairs, batch, false, product.x, in, gathered.on(context), slots);
      for (int i = 0; i < batch.size; ++i) {
        multiply_tap(batch.taps[i], batch.counts[i], gathered.on(context) + batch.starts[i] * line_bytes,
                     products.on(context) + (slots.first_position + batch.starts[i]) * out);
      }
      slots.first_tap += batch.size;
      slots.first_position += batch.pairs();
    }
    next += round.size;

    with_pack<W>(out, [&](auto length) {
      constexpr int N = decltype(length)::value;
      auto* const own_sums = reinterpret_cast<Pack<W, N>*>(sums.on(context));
      for_each_cell(context, rows, out / N,
                    AddProducts<T, N>{identity >= 0 || &round != &rounds.front() ? own_sums : nullptr,
                                      reinterpret_cast<const Pack<W, N>*>(products.on(context)), slots, out / N,
                                      own_sums, is_affine ? affines.on(context) : nullptr,
                                      static_cast<const Pack<T, N>*>(product.epilogue.residual), product.epilogue.relu,
                                      &round == &rounds.back() ? static_cast<Pack<T, N>*>(product.y) : nullptr});
    });
  }
}

template <class T>
void run(const Context& context, const Convolution& conv, const WeightProduct& product) {
  using W = Wide<T>;
  const Table& table = conv.rulebook->table();
  const int in = conv.in_channels;
  const int out = conv.out_channels;
  const DType operand = operand_dtype(context, conv.dtype);
  const int bytes = size_of(operand);
  const PairLists pairs(context, table, conv.inverse);
  const int identity = identity_tap(context, conv, table, operand);
  std::vector<TapPairs> taps = taps_in_use(pairs, table.host_pair_counts(context), identity);

  const int64_t pitch = int64_t{table.taps() + 1} * in;
  const Buffer<W> sums(context, out * pitch);
  fill_bytes(context, sums.on(context), 0, out * pitch * sizeof(W));
  const auto multiply_tap = [&](int tap, int64_t count, const void* x, const void* y_grad) {
    multiply(context, conv,
             {operand, out, in, count, y_grad, out, true, x, in, false, sums.on(context) + int64_t{tap} * in, pitch});
  };
  if (identity >= 0) {  // only the last few of its pairs are gathered, for the sake of their padding
    const auto rest = static_cast<int32_t>(table.rows() % kPaddedPairs);
    const auto whole = static_cast<int32_t>(table.rows() - rest);
    if (whole > 0) multiply_tap(table.taps(), whole, product.x, product.y_grad);
    if (rest > 0) taps.push_back({identity, rest, whole});
  }

  const std::vector<Batch> batches =
      batches_of(taps, context.is_cuda() ? kPaddedPairs : kPairAlignment, kGatherBytes / (int64_t{in + out} * bytes));
  const Bytes x(context, most_pairs(batches) * in * bytes);
  const Bytes y_grad(context, most_pairs(batches) * out * bytes);
  for (const Batch& batch : batches) {
    gather<T>(context, operand, pairs, batch, false, product.x, in, x.on(context));
    gather<T>(context, operand, pairs, batch, true, product.y_grad, out, y_grad.on(context));
    for (int i = 0; i < batch.size; ++i) {
      multiply_tap(batch.taps[i], batch.padded(i), x.on(context) + batch.starts[i] * in * bytes,
                   y_grad.on(context) + batch.starts[i] * out * bytes);
    }
  }
  for_each_cell(
      context, int64_t{out} * table.taps(), in,
      StoreWeightGradient<W>{sums.on(context), table.taps(), identity, in, conv.weight_dtype, product.weight_grad});
}

bool is_fused_on_cpu(const Context& context, const Convolution& conv) {
  return !context.is_cuda() && conv.dataflow == Dataflow::kFused;
}
}  // namespace

void gather_scatter(const Context& context, const Convolution& conv, const Product& product) {
  if (is_fused_on_cpu(context, conv)) return cpu::fused(context, conv, product);
  require(
      !context.is_cuda() || !product.table.count(),
      "gather, GEMM, scatter-add waits for the device, so it takes no sites with a capacity and cannot be captured. "
      "ConvAlgo.GatherScatter and fp64 use it");
  with_type(conv.dtype, [&](auto element) { run<decltype(element)>(context, conv, product); });
}

void gather_scatter(const Context& context, const Convolution& conv, const WeightProduct& product) {
  if (is_fused_on_cpu(context, conv)) return cpu::fused(context, conv, product);
  with_type(conv.dtype, [&](auto element) { run<decltype(element)>(context, conv, product); });
}

}  // namespace spconv::detail
