// The CPU's fused dataflow. How the work is cut depends on the rulebook alone, and each piece has sums of its own, so
// the number of threads changes no bit.
#include "cpu/convolution.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/line_product.h"
#include "portable/affine.h"
#include "portable/pair_lists.h"

namespace spconv::cpu {

using namespace detail;

namespace {
// Uninitialised, and aligned so that no vector straddles two cache lines.
template <class W>
class Scratch {
 public:
  Scratch(const Context& context, int64_t size) : memory_(context, size + kCacheLine / sizeof(W)) {
    const auto address = reinterpret_cast<uintptr_t>(memory_.on(context));
    data_ = memory_.on(context) + (round_up(address, kCacheLine) - address) / sizeof(W);
  }

  // On the heap, for a worker: a context's allocator need not serve several threads.
  explicit Scratch(int64_t size) : Scratch(Context(), size) {}

  W* data() const { return data_; }

 private:
  Buffer<W> memory_;
  W* data_;
};

// Pieces differ in cost, so each thread takes the next one when it is free. make_worker() gives a thread its function.
template <class MakeWorker>
void share_out(const Context& context, int64_t pieces, const MakeWorker& make_worker) {
  std::atomic<int64_t> next = 0;
  context.parallel_for(pieces, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    if (next >= pieces) return;
    auto work = make_worker();
    for (int64_t piece = next++; piece < pieces; piece = next++) work(piece);
  });
}

template <class T>
void widen_line(const T* __restrict source, int count, Wide<T>* __restrict target) {
  for (int i = 0; i < count; ++i) target[i] = widen(source[i]);
}

// The share of the values that are not zero, in a sample of the rows. With a count, some rows hold no values.
template <class T>
double density_of(const Table& table, const void* x, int64_t rows, int channels) {
  const int64_t sampled = table.count() ? 0 : std::min<int64_t>(rows, 32);
  int64_t nonzeros = 0;
  for (int64_t i = 0; i < sampled; ++i) {
    const T* row = static_cast<const T*>(x) + i * rows / sampled * channels;
    nonzeros += std::count_if(row, row + channels, [](T value) { return widen(value) != 0; });
  }
  return sampled == 0 ? 1 : static_cast<double>(nonzeros) / static_cast<double>(sampled * channels);
}

// Zero times anything else is not zero, and may not be skipped.
template <class W>
bool are_finite(const W* values, int64_t count) {
  int faults = 0;
  for (int64_t i = 0; i < count; ++i) faults |= static_cast<int>(values[i] - values[i] != 0);  // which vectorizes
  return faults == 0;
}

// For each tap a matrix [in_channels, width], of values that T holds.
template <class T, class Stored>
Scratch<Wide<T>> pack_matrices(const Context& context, const Simd<Wide<T>>& simd, const Weight& weight, int width) {
  constexpr int kRun = 16;
  const int in = weight.in_channels, out = weight.out_channels;
  const int64_t pitch = int64_t{weight.taps} * (weight.transposed ? out : in);
  const int64_t size = int64_t{in} * width;
  Scratch<Wide<T>> matrices(context, weight.taps * size);
  context.parallel_for(weight.taps, ceil_div(int64_t{1} << 15, size), [&](int64_t begin, int64_t end) {
    for (int64_t tap = begin; tap < end; ++tap) {
      const int64_t stored_tap = weight.mirrored ? weight.taps - 1 - tap : tap;
      const Stored* source = static_cast<const Stored*>(weight.data) + stored_tap * (weight.transposed ? out : in);
      for (int first = 0; first < width; first += simd.panel) {
        const int columns = std::min(simd.panel, width - first), given = std::min(columns, out - first);
        Wide<T>* const panel = matrices.data() + tap * size + simd.place(in, width, 0, first);
        if (given < columns) std::fill_n(panel, in * columns, 0);
        const auto value = [&](int64_t at) { return widen(T(widen(source[at]))); };
        if (weight.transposed) {
          for (int k = 0; k < in; ++k) {
            for (int i = 0; i < given; ++i) panel[k * columns + i] = value(k * pitch + first + i);
          }
          continue;
        }
        // A few columns are read side by side, so that their cache misses overlap and whole vectors are stored.
        int left = 0;
        for (; left + kRun <= given; left += kRun) {
          for (int k = 0; k < in; ++k) {
            Wide<T> run[kRun];
#pragma GCC unroll 16
            for (int i = 0; i < kRun; ++i) run[i] = value(k + (first + left + i) * pitch);
            std::memcpy(panel + k * columns + left, run, sizeof(run));
          }
        }
        for (; left < given; ++left) {
          for (int k = 0; k < in; ++k) panel[k * columns + left] = value(k + (first + left) * pitch);
        }
      }
    }
  });
  return matrices;
}

// Enough rows that a tap's matrix is used often once it is fetched, and few enough that their sums stay in the cache
// and that every thread has some.
int rows_per_block(int64_t rows) { return static_cast<int>(std::clamp<int64_t>(rows / 16, 64, 1024)); }

// Where each block begins, and the last one ends. The last few are smaller, so that the threads finish together.
std::vector<int64_t> block_edges(int64_t rows, int block) {
  std::vector<int64_t> edges{0};
  for (int64_t left = rows; left > 0; left = rows - edges.back()) {
    edges.push_back(edges.back() + std::min(left, std::clamp<int64_t>(left / 3, block / 4, block)));
  }
  return edges;
}

// The rows of x that a block reads at one tap, and the sums that they go to.
template <class W>
struct TapLines {
  std::vector<int> used;
  std::vector<const W*> lines;
  std::vector<W*> sums;
  int count = 0;

  explicit TapLines(int block) : used(block), lines(block), sums(block) {}

  void find(const int32_t* sources, int rows, const W* x, int64_t in, W* block_sums, int64_t width) {
    int found = 0;
    for (int i = 0; i < rows; ++i) {  // without a branch, which would be mispredicted
      used[found] = i;
      found += sources[i] >= 0;
    }
    for (int i = 0; i < found; ++i) {
      lines[i] = x + sources[used[i]] * in;
      sums[i] = block_sums + used[i] * width;
    }
    count = found;
  }
};

// A block of output rows takes the taps in turn, each with just the rows that it has a source for.
template <class T>
void convolve(const Context& context, const Product& product) {
  using W = Wide<T>;
  Simd<W> simd = Simd<W>::best();
  const Table& table = product.table;
  const Epilogue& epilogue = product.epilogue;
  const int in = product.weight.in_channels, out = product.weight.out_channels, width = simd.padded(out);
  const int64_t rows = Rows{table.rows(), table.count().on(context)}.in_use();
  const int32_t* entries = table.entries(context);
  const int64_t matrix_size = int64_t{in} * width;
  const auto pack = size_of(product.weight.dtype) == sizeof(T) ? pack_matrices<T, T> : pack_matrices<T, W>;
  const auto skipping =
      simd.skipping_zeros(in, width, [&] { return density_of<T>(table, product.x, table.source_rows(), in); });
  Scratch<W> matrices = pack(context, skipping.value_or(simd), product.weight, width);
  if (skipping && are_finite(matrices.data(), table.taps() * matrix_size)) {
    simd = *skipping;
  } else if (skipping) {
    matrices = pack(context, simd, product.weight, width);
  }

  const W* x = static_cast<const W*>(product.x);
  const Scratch<W> widened(context, std::is_same_v<T, W> ? 0 : table.source_rows() * in);
  if constexpr (!std::is_same_v<T, W>) {
    context.parallel_for(table.source_rows(), ceil_div(1 << 15, in), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        widen_line(static_cast<const T*>(product.x) + row * in, in, widened.data() + row * in);
      }
    });
    x = widened.data();
  }

  std::vector<W> scales(out), shifts(out);
  for (int channel = 0; channel < out; ++channel) {
    const Affine<W> affine = affine_of<W>(epilogue, channel);
    scales[channel] = affine.scale;
    shifts[channel] = affine.shift;
  }
  // Where y has the form of the sums, they are made in it.
  const bool in_place = std::is_same_v<T, W> && width == out && epilogue.residual != product.y;
  const bool is_plain = epilogue.residual == nullptr && !epilogue.relu && scales == std::vector<W>(out, 1) &&
                        shifts == std::vector<W>(out, 0);
  const auto finish = [&](int64_t row, W* sums) {
    for (int i = 0; i < out; ++i) sums[i] = sums[i] * scales[i] + shifts[i];
    if (epilogue.residual != nullptr) {
      const T* residual = static_cast<const T*>(epilogue.residual) + row * out;
      for (int i = 0; i < out; ++i) sums[i] += widen(residual[i]);
    }
    const W floor = epilogue.relu ? 0 : -INFINITY;
    T* y = static_cast<T*>(product.y) + row * out;
    for (int i = 0; i < out; ++i) y[i] = T(sums[i] < floor ? floor : sums[i]);
  };

  const int block = rows_per_block(rows);
  const std::vector<int64_t> edges = block_edges(rows, block);
  share_out(context, static_cast<int64_t>(edges.size()) - 1, [&] {
    return [&, scratch = Scratch<W>(in_place ? 0 : int64_t{block} * width), now = TapLines<W>(block),
            next = TapLines<W>(block), upcoming = Upcoming()](int64_t piece) mutable {
      const int64_t first = edges[piece];
      const auto size = static_cast<int>(edges[piece + 1] - first);
      W* const sums = in_place ? static_cast<W*>(product.y) + first * width : scratch.data();
      std::fill_n(sums, int64_t{size} * width, W{});
      next.find(entries + first, size, x, in, sums, width);
      for (int tap = 0; tap < table.taps(); ++tap) {
        std::swap(now, next);
        const W* matrix = matrices.data() + tap * matrix_size;
        upcoming.clear();
        if (tap + 1 < table.taps()) {
          next.find(entries + (tap + 1) * table.pitch() + first, size, x, in, sums, width);
          if (next.count > 0) upcoming.add(matrix + matrix_size, matrix_size * sizeof(W));
          for (int i = 0; i < next.count; ++i) upcoming.add(next.lines[i], in * sizeof(W));
        }
        simd.multiply({now.lines.data(), now.sums.data(), now.count, in, matrix, width, upcoming});
      }
      if (in_place && is_plain) return;
      for (int i = 0; i < size; ++i) finish(first + i, sums + int64_t{i} * width);
    };
  });
}

// A run of one tap's pairs, whose products are summed apart from the others.
struct Share {
  int tap;
  int64_t first, end;
};

constexpr int kMostBatchPairs = 256;

// The rows of a batch, and those of the next, stay in the second-level cache.
int pairs_per_batch(int64_t bytes_of_a_pair) {
  return static_cast<int>(std::clamp<int64_t>((384 << 10) / bytes_of_a_pair, 48, kMostBatchPairs));
}

// In order of tap. A tap is cut so that threads can share it, but seldom, since each share costs a matrix of sums.
std::vector<Share> shares_of(const PairLists& pairs, const std::vector<int32_t>& counts) {
  int64_t total = 0;
  for (int tap = 0; tap < pairs.taps(); ++tap) total += counts[pairs.list_of(tap)];
  const int64_t most = std::max<int64_t>(total / 32, 4096);
  std::vector<Share> shares;
  for (int tap = 0; tap < pairs.taps(); ++tap) {
    const int64_t count = counts[pairs.list_of(tap)];
    for (int64_t first = 0; first < count; first += most) shares.push_back({tap, first, std::min(first + most, count)});
  }
  return shares;
}

// A batch of gathered rows as the kernel reads them: where they lie, unless they must be widened, padded or spread.
template <class T>
class Gathered {
  using W = Wide<T>;
  static constexpr int kLineElements = kCacheLine / sizeof(W);

 public:
  Gathered(const void* rows, int channels, int width, int batch, bool spreads)
      : rows_(static_cast<const T*>(rows)),
        channels_(channels),
        pitch_((ceil_div(width, kLineElements) | 1) * kLineElements),  // odd, so that a column spreads over the cache
        is_copied_(spreads || !std::is_same_v<T, W> || width != channels),
        copies_(is_copied_ ? int64_t{batch} * pitch_ : 0) {
    if (is_copied_) std::fill_n(copies_.data(), int64_t{batch} * pitch_, W{});
  }

  const W* const* lines(const int32_t* numbers, int count) {
    for (int64_t i = 0; i < count; ++i) {
      const T* row = rows_ + int64_t{numbers[i]} * channels_;
      if (is_copied_) widen_line(row, channels_, copies_.data() + i * pitch_);
      lines_[i] = is_copied_ ? copies_.data() + i * pitch_ : reinterpret_cast<const W*>(row);
    }
    return lines_;
  }

  // Of those that were copied.
  bool are_finite(int count) const { return cpu::are_finite(copies_.data(), int64_t{count} * pitch_); }

  void announce(int32_t number, Upcoming& upcoming) const {
    upcoming.add(rows_ + int64_t{number} * channels_, channels_ * sizeof(T));
  }

 private:
  const T* rows_;
  int channels_, pitch_;
  bool is_copied_;
  Scratch<W> copies_;
  const W* lines_[kMostBatchPairs] = {};
};

template <class T>
void weight_gradient(const Context& context, const Convolution& conv, const WeightProduct& product) {
  using W = Wide<T>;
  const Simd<W> simd = Simd<W>::best();
  const Table& table = conv.rulebook->table();
  const PairLists pairs(context, table, conv.inverse);
  const std::vector<Share> shares = shares_of(pairs, table.host_pair_counts(context));
  const int in = conv.in_channels, out = conv.out_channels;
  const auto skipping = simd.skipping_zeros(Simd<W>::kMostSkippingDepth, simd.padded(out),
                                            [&] { return density_of<T>(table, product.x, conv.x_rows(), in); });
  // The sums are [lines, width]. The wider side fills the vectors, unless the zeros of x are skipped.
  const bool x_is_left = skipping || out > in;
  const int lines = x_is_left ? in : out, width = simd.padded(x_is_left ? out : in);
  // A narrow panel does too little with a line to fetch it from the second-level cache each time.
  const bool spreads = skipping || simd.panel * sizeof(W) <= 2 * kCacheLine;
  const int most_pairs = skipping ? Simd<W>::kMostSkippingDepth : spreads ? 96 : kMostBatchPairs;
  const int batch = std::min(pairs_per_batch((lines + width) * sizeof(W)), most_pairs);
  const int64_t size = int64_t{lines} * width;
  const Scratch<W> sums(context, static_cast<int64_t>(shares.size()) * size);

  std::vector<int64_t> longest_first(shares.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::sort(longest_first.begin(), longest_first.end(),
            [&](int64_t a, int64_t b) { return shares[a].end - shares[a].first > shares[b].end - shares[b].first; });
  share_out(context, static_cast<int64_t>(shares.size()), [&] {
    return [&, x = Gathered<T>(product.x, in, x_is_left ? in : width, batch, spreads),
            y_grad = Gathered<T>(product.y_grad, out, x_is_left ? width : out, batch, spreads),
            upcoming = Upcoming()](int64_t turn) mutable {
      const int64_t piece = longest_first[turn];
      const Share& share = shares[piece];
      W* const own = sums.data() + piece * size;
      std::fill_n(own, size, W{});
      const int32_t *x_rows = pairs.x_rows(share.tap), *y_rows = pairs.y_rows(share.tap);
      for (int64_t pair = share.first; pair < share.end; pair += batch) {
        const auto depth = static_cast<int>(std::min<int64_t>(batch, share.end - pair));
        upcoming.clear();
        for (int64_t later = pair + depth; later < std::min(pair + depth + batch, share.end); ++later) {
          y_grad.announce(y_rows[later], upcoming);
          x.announce(x_rows[later], upcoming);
        }
        const W *const *left = x.lines(x_rows + pair, depth), *const *right = y_grad.lines(y_rows + pair, depth);
        if (!x_is_left) std::swap(left, right);
        const OuterProduct<W> outer{left, right, own, lines, depth, width, upcoming};
        (skipping && y_grad.are_finite(depth) ? *skipping : simd).multiply_outer(outer);
      }
    };
  });

  // A few output channels are taken together, for sums that are the other way round than the gradient.
  const int64_t in_pitch = x_is_left ? width : 1, out_pitch = x_is_left ? 1 : width;
  constexpr int kRun = kCacheLine / sizeof(W);
  context.parallel_for(ceil_div(out, kRun), ceil_div(1 << 11, table.taps() * in), [&](int64_t begin, int64_t end) {
    std::vector<W> totals(size_t{kRun} * in);
    for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
      const auto run = static_cast<int>(std::min<int64_t>(kRun, out - first));
      size_t share = 0;
      for (int tap = 0; tap < table.taps(); ++tap) {
        std::fill(totals.begin(), totals.end(), W{});
        for (; share < shares.size() && shares[share].tap == tap; ++share) {
          const W* part = sums.data() + share * size + first * out_pitch;
          for (int64_t i = 0; i < in; ++i) {
            for (int j = 0; j < run; ++j) totals[i * kRun + j] += part[i * in_pitch + j * out_pitch];
          }
        }
        for (int j = 0; j < run; ++j) {
          const int64_t line = ((first + j) * table.taps() + tap) * in;
          for (int64_t i = 0; i < in; ++i)
            store_as(product.weight_grad, conv.weight_dtype, line + i, totals[i * kRun + j]);
        }
      }
    }
  });
}
}  // namespace

void fused(const Context& context, const Convolution& conv, const Product& product) {
  with_type(conv.dtype, [&](auto element) { convolve<decltype(element)>(context, product); });
}

void fused(const Context& context, const Convolution& conv, const WeightProduct& product) {
  with_type(conv.dtype, [&](auto element) { weight_gradient<decltype(element)>(context, conv, product); });
}

}  // namespace spconv::cpu
