// Each thread owns a few channels of one row and gathers into them in tap order, so nothing needs an atomic.
#include "spconv/pooling.h"

#include "portable/matrix.h"
#include "portable/unpooling.h"
#include "portable/windows.h"
#include "require.h"

namespace spconv {
namespace detail {
namespace {

template <class T, int N>
struct Maximum {
  Windows windows;
  int width;
  bool floor_at_zero;
  const Pack<T, N>* x;
  Pack<T, N>* y;

  SPCONV_HD void operator()(int64_t row, int column) const {
    Wide<T> best[N] = {};
    bool started = floor_at_zero;
    windows.visit(row, [&](int64_t source) {
      const Pack<T, N> pack = x[source * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        const Wide<T> value = widen(pack.values[i]);
        if (!started || value > best[i] || std::isnan(value)) best[i] = value;
      }
      started = true;
    });
    y[row * width + column] = narrowed<T>(best);
  }
};

// Sums `in` over the sources whose value equals the row's own. Either table serves, so it is its own transpose.
template <class T, int N>
struct SumOfMatches {
  Windows windows;
  int width;
  const Pack<T, N>*row_values, *source_values, *in;
  Pack<T, N>* out;

  SPCONV_HD void operator()(int64_t row, int column) const {
    const Pack<T, N> own = row_values[row * width + column];
    Wide<T> sum[N] = {};
    windows.visit(row, [&](int64_t source) {
      const Pack<T, N> other = source_values[source * width + column], share = in[source * width + column];
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        const Wide<T> a = widen(own.values[i]), b = widen(other.values[i]);
        if (a == b || (std::isnan(a) && std::isnan(b))) sum[i] += widen(share.values[i]);
      }
    });
    out[row * width + column] = narrowed<T>(sum);
  }
};

// Sums `in` over the sources, each divided by its own count if those are given.
template <class T, int N>
struct Sum {
  Windows windows;
  int width;
  bool takes_mean;
  const int32_t* source_counts;
  const Pack<T, N>* in;
  Pack<T, N>* out;

  SPCONV_HD void operator()(int64_t row, int column) const {
    Wide<T> sum[N] = {};
    int count = 0;
    windows.visit(row, [&](int64_t source) {
      const Pack<T, N> pack = in[source * width + column];
      const Wide<T> weight = source_counts != nullptr ? 1 / static_cast<Wide<T>>(source_counts[source]) : 1;
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) sum[i] += weight * widen(pack.values[i]);
      ++count;
    });
    if (takes_mean && count > 1) {
      SPCONV_UNROLL
      for (int i = 0; i < N; ++i) sum[i] /= static_cast<Wide<T>>(count);
    }
    out[row * width + column] = narrowed<T>(sum);
  }
};

struct CountSources {
  Windows windows;
  int32_t* counts;

  SPCONV_HD void operator()(int64_t slab_row) const {
    const int64_t row = windows.first_row + slab_row;
    int32_t count = 0;
    windows.visit(row, [&](int64_t /*source*/) { ++count; });
    counts[row] = count;
  }
};

// An untyped array that becomes whichever pointer a functor's field needs.
template <class Void>
struct Untyped {
  Void* data;

  template <class T>
  operator T*() const {  // NOLINT(google-explicit-constructor)
    return static_cast<T*>(data);
  }
};
using In = Untyped<const void>;
using Out = Untyped<void>;

// Runs Body<element type, widest pack that divides the channels> on the rows of the table.
template <template <class, int> class Body, class... Fields>
void gather(const Context& context, const Pooling& pooling, const Table& table, Fields... fields) {
  with_type(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    with_pack<T>(pooling.channels, [&](auto length) {
      constexpr int N = decltype(length)::value;
      for_each_window<Body<T, N>>(context, table, pooling.channels / N, fields...);
    });
  });
}

// Of the means over the rows of `table`.
void mean_gradient(const Context& context, const Pooling& pooling, const Table& table, const Table& reverse,
                   const void* y_grad, void* x_grad) {
  const Buffer<int32_t> counts(context, table.rows());
  for_each_slab(context, table, [&](const Table& slab, int64_t first) {
    for_each(context, slab.rows(), CountSources{Windows(context, slab, first), counts.on(context)});
  });
  gather<Sum>(context, pooling, reverse, false, counts.on(context), In{y_grad}, Out{x_grad});
}

using Arrays = std::initializer_list<std::pair<const char*, const void*>>;

const Rulebook& checked_rulebook(const Context& context, const Pooling& pooling, Arrays like_x, Arrays like_y) {
  require(pooling.rulebook != nullptr, "pooling needs a rulebook");
  require(pooling.rulebook->device() == context.device(), "the rulebook is on another device than the context");
  require(pooling.channels >= 0, "the channel count must not be negative, but is ", pooling.channels);
  const Rulebook& rulebook = *pooling.rulebook;
  for (const auto& [name, array] : like_x) require_aligned_array(name, array, rulebook.input_rows() * pooling.channels);
  for (const auto& [name, array] : like_y)
    require_aligned_array(name, array, rulebook.output_rows() * pooling.channels);
  return rulebook;
}

const Table& reverse_of(const Context& context, const Rulebook& rulebook) {
  require(!rulebook.submanifold().first_row, "submanifold pooling has no gradient on duplicate coordinates");
  return rulebook.reverse_table(context);
}

}  // namespace

void average_unpool(const Context& context, const Pooling& pooling, const void* x, void* y) {
  gather<Sum>(context, pooling, pooling.rulebook->reverse_table(context), true, nullptr, In{x}, Out{y});
}

void average_unpool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, void* x_grad) {
  const Rulebook& rulebook = *pooling.rulebook;
  mean_gradient(context, pooling, rulebook.reverse_table(context), rulebook.table(), y_grad, x_grad);
}

}  // namespace detail

using namespace detail;  // NOLINT(google-build-using-namespace)

void max_pool(const Context& context, const Pooling& pooling, const void* x, void* y, bool floor_at_zero) {
  const Table& table = checked_rulebook(context, pooling, {{"x", x}}, {{"y", y}}).table();
  gather<Maximum>(context, pooling, table, floor_at_zero, In{x}, Out{y});
}

void max_pool_gradient(const Context& context, const Pooling& pooling, const void* x, const void* y, const void* y_grad,
                       void* x_grad) {
  const Rulebook& rulebook =
      checked_rulebook(context, pooling, {{"x", x}, {"x_grad", x_grad}}, {{"y", y}, {"y_grad", y_grad}});
  gather<SumOfMatches>(context, pooling, reverse_of(context, rulebook), In{x}, In{y}, In{y_grad}, Out{x_grad});
}

void max_pool_tangent(const Context& context, const Pooling& pooling, const void* x, const void* y,
                      const void* x_tangent, void* y_tangent) {
  const Rulebook& rulebook =
      checked_rulebook(context, pooling, {{"x", x}, {"x_tangent", x_tangent}}, {{"y", y}, {"y_tangent", y_tangent}});
  gather<SumOfMatches>(context, pooling, rulebook.table(), In{y}, In{x}, In{x_tangent}, Out{y_tangent});
}

void average_pool(const Context& context, const Pooling& pooling, const void* x, void* y) {
  const Table& table = checked_rulebook(context, pooling, {{"x", x}}, {{"y", y}}).table();
  gather<Sum>(context, pooling, table, true, nullptr, In{x}, Out{y});
}

void average_pool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, void* x_grad) {
  const Rulebook& rulebook = checked_rulebook(context, pooling, {{"x_grad", x_grad}}, {{"y_grad", y_grad}});
  mean_gradient(context, pooling, rulebook.table(), reverse_of(context, rulebook), y_grad, x_grad);
}

void sum_pool(const Context& context, const Pooling& pooling, const void* x, void* y) {
  const Table& table = checked_rulebook(context, pooling, {{"x", x}}, {{"y", y}}).table();
  gather<Sum>(context, pooling, table, false, nullptr, In{x}, Out{y});
}

void sum_pool_gradient(const Context& context, const Pooling& pooling, const void* y_grad, void* x_grad) {
  const Rulebook& rulebook = checked_rulebook(context, pooling, {{"x_grad", x_grad}}, {{"y_grad", y_grad}});
  gather<Sum>(context, pooling, reverse_of(context, rulebook), false, nullptr, In{y_grad}, Out{x_grad});
}

}  // namespace spconv
