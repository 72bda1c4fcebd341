// The CPU's fused dataflow. How the work is cut depends on the rulebook alone, and each piece has sums of its own, so
// the number of threads changes no bit.
#include "cpu/convolution.h"

#include <algorithm>
#include <atomic>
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

// For each tap a matrix [in_channels, width], of values that T holds.
template <class T, class Stored>
Scratch<Wide<T>> pack_matrices(const Context& context, const Simd<Wide<T>>& simd, const Weight& weight, int width) {
  constexpr int kRun = 64;
  const int in = weight.in_channels, out = weight.out_channels;
  const int64_t in_step = weight.transposed ? int64_t{weight.taps} * out : 1;
  const int64_t out_step = weight.transposed ? 1 : int64_t{weight.taps} * in;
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
        const auto copy = [&](int k, int column) {
          panel[k * columns + column] = widen(T(widen(source[k * in_step + (first + column) * out_step])));
        };
        // Either way the source is read in runs.
        for (int top = 0; top < in; top += kRun) {
          const int bottom = std::min(top + kRun, in);
          if (weight.transposed) {
            for (int k = top; k < bottom; ++k) {
              for (int column = 0; column < given; ++column) copy(k, column);
            }
          } else {
            for (int column = 0; column < given; ++column) {
              for (int k = top; k < bottom; ++k) copy(k, column);
            }
          }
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
  const Simd<W> simd = Simd<W>::best();
  const Table& table = product.table;
  const Epilogue& epilogue = product.epilogue;
  const int in = product.weight.in_channels, out = product.weight.out_channels, width = simd.padded(out);
  const int64_t rows = Rows{table.rows(), table.count().on(context)}.in_use();
  const int32_t* entries = table.entries(context);
  const Scratch<W> matrices = size_of(product.weight.dtype) == sizeof(T)
                                  ? pack_matrices<T, T>(context, simd, product.weight, width)
                                  : pack_matrices<T, W>(context, simd, product.weight, width);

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
  const int64_t matrix_size = int64_t{in} * width;
  const std::vector<int64_t> edges = block_edges(rows, block);
  share_out(context, static_cast<int64_t>(edges.size()) - 1, [&] {
    return [&, sums = Scratch<W>(int64_t{block} * width), now = TapLines<W>(block), next = TapLines<W>(block),
            upcoming = Upcoming()](int64_t piece) mutable {
      const int64_t first = edges[piece];
      const auto size = static_cast<int>(edges[piece + 1] - first);
      std::fill_n(sums.data(), int64_t{size} * width, W{});
      next.find(entries + first, size, x, in, sums.data(), width);
      for (int tap = 0; tap < table.taps(); ++tap) {
        std::swap(now, next);
        const W* matrix = matrices.data() + tap * matrix_size;
        upcoming.clear();
        if (tap + 1 < table.taps()) {
          next.find(entries + (tap + 1) * table.pitch() + first, size, x, in, sums.data(), width);
          if (next.count > 0) upcoming.add(matrix + matrix_size, matrix_size * sizeof(W));
          for (int i = 0; i < next.count; ++i) upcoming.add(next.lines[i], in * sizeof(W));
        }
        simd.multiply({now.lines.data(), now.sums.data(), now.count, 1, in, matrix, width, upcoming});
      }
      for (int i = 0; i < size; ++i) finish(first + i, sums.data() + int64_t{i} * width);
    };
  });
}

// A run of one tap's pairs, whose products are summed apart from the others.
struct Share {
  int tap;
  int64_t first, end;
};

constexpr int kBatchPairs = 127;  // gathered at once; odd, so that the panels of a row spread over the cache

// In order of tap. A tap is cut so that threads can share it, but seldom, since each share costs a matrix of sums.
std::vector<Share> shares_of(const PairLists& pairs, const std::vector<int32_t>& counts) {
  int64_t total = 0;
  for (int tap = 0; tap < pairs.taps(); ++tap) total += counts[pairs.list_of(tap)];
  const int64_t most = round_up(std::max<int64_t>(total / 32, 4096), kBatchPairs);
  std::vector<Share> shares;
  for (int tap = 0; tap < pairs.taps(); ++tap) {
    const int64_t count = counts[pairs.list_of(tap)];
    for (int64_t first = 0; first < count; first += most) shares.push_back({tap, first, std::min(first + most, count)});
  }
  return shares;
}

// For a batch of pairs, the rows of x are the matrix, and each channel of y_grad is a line.
template <class T>
void weight_gradient(const Context& context, const Convolution& conv, const WeightProduct& product) {
  using W = Wide<T>;
  constexpr int kLineElements = kCacheLine / sizeof(W);
  const Simd<W> simd = Simd<W>::best();
  const Table& table = conv.rulebook->table();
  const PairLists pairs(context, table, conv.inverse);
  const std::vector<Share> shares = shares_of(pairs, table.host_pair_counts(context));
  const int in = conv.in_channels, out = conv.out_channels, width = simd.padded(in);
  const int pitch = (ceil_div(out, kLineElements) | 1) * kLineElements;  // odd, so that a column spreads over the cache
  const int64_t size = int64_t{out} * width;
  const Scratch<W> sums(context, static_cast<int64_t>(shares.size()) * size);
  const auto* x = static_cast<const T*>(product.x);
  const auto* y_grad = static_cast<const T*>(product.y_grad);

  std::vector<int64_t> longest_first(shares.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::sort(longest_first.begin(), longest_first.end(),
            [&](int64_t a, int64_t b) { return shares[a].end - shares[a].first > shares[b].end - shares[b].first; });
  share_out(context, static_cast<int64_t>(shares.size()), [&] {
    return [&, matrix = Scratch<W>(kBatchPairs * width), factors = Scratch<W>(kBatchPairs * pitch),
            lines = std::vector<const W*>(out), targets = std::vector<W*>(out),
            upcoming = Upcoming()](int64_t turn) mutable {
      const int64_t piece = longest_first[turn];
      const Share& share = shares[piece];
      std::fill_n(sums.data() + piece * size, size, W{});
      if (width > in) std::fill_n(matrix.data(), kBatchPairs * width, W{});  // the sums of the padding are dropped
      for (int channel = 0; channel < out; ++channel) {
        lines[channel] = factors.data() + channel;
        targets[channel] = sums.data() + piece * size + int64_t{channel} * width;
      }
      const int32_t *x_rows = pairs.x_rows(share.tap), *y_rows = pairs.y_rows(share.tap);
      for (int64_t pair = share.first; pair < share.end;) {
        const auto depth = static_cast<int>(std::min<int64_t>(kBatchPairs, share.end - pair));
        for (int k = 0; k < depth; ++k, ++pair) {
          widen_line(y_grad + int64_t{y_rows[pair]} * out, out, factors.data() + k * pitch);
          const T* source = x + int64_t{x_rows[pair]} * in;
          for (int first = 0; first < in; first += simd.panel) {
            widen_line(source + first, std::min(simd.panel, in - first),
                       matrix.data() + simd.place(depth, width, k, first));
          }
        }
        upcoming.clear();
        for (int64_t later = pair; later < std::min(pair + kBatchPairs, share.end); ++later) {
          upcoming.add(y_grad + int64_t{y_rows[later]} * out, out * sizeof(T));
          upcoming.add(x + int64_t{x_rows[later]} * in, in * sizeof(T));
        }
        simd.multiply({lines.data(), targets.data(), out, pitch, depth, matrix.data(), width, upcoming});
      }
    };
  });

  context.parallel_for(out, ceil_div(1 << 15, table.taps() * in), [&](int64_t begin, int64_t end) {
    std::vector<W> total(in);
    for (int64_t channel = begin; channel < end; ++channel) {
      size_t share = 0;
      for (int tap = 0; tap < table.taps(); ++tap) {
        std::fill(total.begin(), total.end(), W{});
        for (; share < shares.size() && shares[share].tap == tap; ++share) {
          const W* part = sums.data() + share * size + channel * width;
          for (int i = 0; i < in; ++i) total[i] += part[i];
        }
        const int64_t first = (channel * table.taps() + tap) * in;
        for (int i = 0; i < in; ++i) store_as(product.weight_grad, conv.weight_dtype, first + i, total[i]);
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
