// Reductions over segments of any length, in a fixed order and with no atomics.
//
// A segment is a tree of pieces, measured from its own start: kFan terms, kFan of those pieces, and so on. One launch
// for each level reduces every piece that is not the first of its segment, and a last launch gives each segment its
// first terms and then those pieces. Such pieces begin at least their span apart, so position / kFan names their place
// in memory, and a launch needs one thread for each span of positions, however the segments lie.
#include "portable/for_each.h"
#include "portable/matrix.h"
#include "portable/sort.h"
#include "spconv/geometry.h"

namespace spconv {

using namespace detail;

namespace {
constexpr int kFan = 32;

struct KeyById {
  const int32_t* ids;
  int64_t count;
  uint64_t* keys;
  int32_t* terms;

  SPCONV_HD void operator()(int64_t term) const {
    keys[term] = ids[term] >= 0 && ids[term] < count ? ids[term] : count;
    terms[term] = static_cast<int32_t>(term);
  }
};

struct FillSegments {
  const uint64_t* keys;
  const int32_t* order;
  Segments segments;

  SPCONV_HD void operator()(int64_t i) const {
    if (i < segments.terms) segments.order[i] = order[i];
    if (i <= segments.count) segments.starts[i] = static_cast<int32_t>(count_below(keys, segments.terms, i));
  }
};

// A reducer has a State, into which it adds a term or merges the state of later terms.
template <class T, int N>
struct Sum {
  using State = WidePack<T, N>;

  const Wide<T>* weights;
  bool mean;
  void* y;

  SPCONV_HD static State start(int32_t /*first_term*/) { return {}; }

  SPCONV_HD void add(State& state, const Pack<T, N>& pack, int32_t term) const {
    const Wide<T> weight = weights != nullptr ? weights[term] : 1;
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) state.values[c] += weight * widen(pack.values[c]);
  }

  SPCONV_HD void merge(State& state, const State& later) const {
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) state.values[c] += later.values[c];
  }

  SPCONV_HD void store(State& state, int64_t terms, int64_t at) const {
    if (mean && terms > 1) {
      SPCONV_UNROLL
      for (int c = 0; c < N; ++c) state.values[c] /= static_cast<Wide<T>>(terms);
    }
    static_cast<Pack<T, N>*>(y)[at] = narrowed<T>(state.values);
  }
};

// NaN is largest, and of equals the earlier stays.
template <class W>
SPCONV_HD bool beats(W value, W best) {
  return !(value <= best) & !std::isnan(best);
}

template <class T, int N>
struct Max {
  using State = WidePack<T, N>;

  void* y;

  SPCONV_HD static State start(int32_t /*first_term*/) {
    State state;
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) state.values[c] = -INFINITY;
    return state;
  }

  template <class Values>
  SPCONV_HD void add(State& state, const Values& pack, int32_t /*term*/ = 0) const {
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) {
      const Wide<T> value = widen(pack.values[c]);
      state.values[c] = beats(value, state.values[c]) ? value : state.values[c];
    }
  }

  SPCONV_HD void merge(State& state, const State& later) const { add(state, later); }

  SPCONV_HD void store(State& state, int64_t terms, int64_t at) const {
    static_cast<Pack<T, N>*>(y)[at] = terms > 0 ? narrowed<T>(state.values) : Pack<T, N>{};
  }
};

template <class T, int N>
struct ArgMax {
  struct State {
    WidePack<T, N> best;
    int32_t terms[N];
  };

  Max<T, N> max;
  int64_t none;
  int64_t* chosen;

  SPCONV_HD static State start(int32_t first_term) {
    State state{Max<T, N>::start(first_term), {}};
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) state.terms[c] = first_term;
    return state;
  }

  SPCONV_HD static void offer(State& state, int c, Wide<T> value, int32_t term) {
    const bool wins = beats(value, state.best.values[c]);
    state.best.values[c] = wins ? value : state.best.values[c];
    state.terms[c] = wins ? term : state.terms[c];
  }

  SPCONV_HD void add(State& state, const Pack<T, N>& pack, int32_t term) const {
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) offer(state, c, widen(pack.values[c]), term);
  }

  SPCONV_HD void merge(State& state, const State& later) const {
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) offer(state, c, later.best.values[c], later.terms[c]);
  }

  SPCONV_HD void store(State& state, int64_t terms, int64_t at) const {
    max.store(state.best, terms, at);
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) chosen[at * N + c] = terms > 0 ? state.terms[c] : none;
  }
};

// Squares are taken about the running mean, so a large mean costs no digits.
template <class T, int N>
struct Moments {
  using W = Wide<T>;
  struct State {
    WidePack<T, N> mean, squares;
    W terms;
  };

  void *means, *variances;

  SPCONV_HD static State start(int32_t /*first_term*/) { return {}; }

  SPCONV_HD void add(State& state, const Pack<T, N>& pack, int32_t /*term*/) const {
    const W share = 1 / (state.terms += 1);
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) {
      const W value = widen(pack.values[c]);
      const W step = value - state.mean.values[c];
      state.mean.values[c] += step * share;
      state.squares.values[c] += step * (value - state.mean.values[c]);
    }
  }

  SPCONV_HD void merge(State& state, const State& later) const {
    const W share = later.terms / (state.terms + later.terms);
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) {
      const W step = later.mean.values[c] - state.mean.values[c];
      state.mean.values[c] += step * share;
      state.squares.values[c] += later.squares.values[c] + step * step * (state.terms * share);
    }
    state.terms += later.terms;
  }

  SPCONV_HD void store(State& state, int64_t terms, int64_t at) const {
    SPCONV_UNROLL
    for (int c = 0; c < N; ++c) state.squares.values[c] /= terms > 0 ? state.terms : 1;
    static_cast<WidePack<T, N>*>(means)[at] = state.mean;
    static_cast<WidePack<T, N>*>(variances)[at] = state.squares;
  }
};

// What one launch does. Each is a kernel of its own: a few long segments need many loads in flight for each thread, and
// many short ones need few registers.
enum class Level { kTerms, kPieces, kLongSegments, kShortSegments };

template <class T, int N, class Reducer>
struct Tree {
  using State = typename Reducer::State;

  Reducer reducer;
  Segments segments;
  const Pack<T, N>* x;
  uint32_t x_rows;
  int packs;
  State* pieces;

  SPCONV_HD State& piece(int64_t position, int pack) const { return pieces[position / kFan * packs + pack]; }

  // Of up to kFan terms.
  template <int kTermsInFlight>
  SPCONV_HD State of_terms(int64_t position, int64_t end, int pack) const {
    const int32_t* order = segments.order + position;
    const int count = static_cast<int>(end - position < kFan ? end - position : kFan);
    State state = Reducer::start(count > 0 ? order[0] : 0);
    SPCONV_ROLLED
    for (int first = 0; first < count; first += kTermsInFlight) {
      int32_t terms[kTermsInFlight];
      Pack<T, N> loaded[kTermsInFlight];
      SPCONV_UNROLL
      for (int i = 0; i < kTermsInFlight; ++i) terms[i] = first + i < count ? order[first + i] : -1;
      SPCONV_UNROLL
      for (int i = 0; i < kTermsInFlight; ++i) {
        const auto term = static_cast<uint32_t>(terms[i]);
        const int64_t row = segments.terms > x_rows ? term % x_rows : term;
        loaded[i] = terms[i] >= 0 ? x[row * packs + pack] : Pack<T, N>{};
      }
      SPCONV_UNROLL
      for (int i = 0; i < kTermsInFlight; ++i) {
        if (terms[i] >= 0) reducer.add(state, loaded[i], terms[i]);
      }
    }
    return state;
  }

  // Merges the kFan - 1 pieces of this span that follow the one at `position`.
  template <int kPiecesInFlight>
  SPCONV_HD void merge_following(State& state, int64_t position, int64_t end, int64_t span, int pack) const {
    if (position + kFan * span < end) end = position + kFan * span;
    SPCONV_ROLLED
    for (position += span; position < end; position += kPiecesInFlight * span) {
      State loaded[kPiecesInFlight];
      SPCONV_UNROLL
      for (int i = 0; i < kPiecesInFlight; ++i) {
        loaded[i] = piece(position + i * span < end ? position + i * span : position, pack);
      }
      SPCONV_UNROLL
      for (int i = 0; i < kPiecesInFlight; ++i) {
        if (position + i * span < end) reducer.merge(state, loaded[i]);
      }
    }
  }

  // Where the piece begins that falls to this window of `span` positions, and where its segment ends; if one does.
  SPCONV_HD bool find_piece(int64_t window, int64_t span, int64_t& position, int64_t& end) const {
    const int64_t segment = count_below(segments.starts, segments.count + 1, window * span + 1) - 1;
    if (segment == segments.count) return false;
    const int64_t start = segments.starts[segment];
    position = start + ((window * span - start + span - 1) & -span);
    end = segments.starts[segment + 1];
    return position > start && position < end;
  }
};

template <class Tree, Level kLevel>
struct Reduce {
  static constexpr bool kShort = kLevel == Level::kShortSegments;

  Tree tree;
  int64_t span;

  SPCONV_HD void operator()(int64_t i, int pack) const {
    int64_t position = 0, end = 0;
    if constexpr (kShort || kLevel == Level::kLongSegments) {
      position = tree.segments.starts[i];
      end = tree.segments.starts[i + 1];
      auto state = tree.template of_terms < kShort ? 2 : 8 > (position, end, pack);
      SPCONV_ROLLED
      for (int64_t step = kFan; position + step < end; step *= kFan) {
        tree.template merge_following<kShort ? 1 : 8>(state, position, end, step, pack);
      }
      tree.reducer.store(state, end - position, i * tree.packs + pack);
    } else if (tree.find_piece(i, span, position, end)) {
      if constexpr (kLevel == Level::kTerms) {
        tree.piece(position, pack) = tree.template of_terms<4>(position, end, pack);
      } else {
        auto state = tree.piece(position, pack);
        tree.template merge_following<8>(state, position, end, span / kFan, pack);
        tree.piece(position, pack) = state;
      }
    }
  }
};

void validate(const Segments& segments) {
  require(std::min(segments.terms, segments.count) >= 0 && std::max(segments.terms, segments.count) <= kMaxRows,
          "there are ", segments.terms, " terms in ", segments.count, " segments; the limit for each is ", kMaxRows);
  require_array("order", segments.order, segments.terms);
  require_array("starts", segments.starts, 1);
}

// make_reducer(T{}, pack length) gives the reducer.
template <class MakeReducer>
void reduce(const Context& context, const Segments& segments, const Matrix& x, const MakeReducer& make_reducer) {
  validate(segments);
  require(x.rows == 0 ? segments.terms == 0 : x.rows <= kMaxRows && segments.terms % x.rows == 0, "there are ",
          segments.terms, " terms, which is no multiple of the ", x.rows, " rows");
  with_packs_of(x, [&](auto element, auto length, int packs) {
    using T = decltype(element);
    constexpr int N = decltype(length)::value;
    using Own = Tree<T, N, decltype(make_reducer(element, length))>;
    const Buffer<typename Own::State> pieces(context, ceil_div(segments.terms, kFan) * packs);
    const Own tree{make_reducer(element, length), segments, static_cast<const Pack<T, N>*>(x.data),
                   static_cast<uint32_t>(x.rows), packs,    pieces.on(context)};
    for (int64_t span = kFan; span < segments.terms; span *= kFan) {
      const int64_t windows = ceil_div(segments.terms, span);
      span == kFan ? for_each_cell(context, windows, packs, Reduce<Own, Level::kTerms>{tree, span})
                   : for_each_cell(context, windows, packs, Reduce<Own, Level::kPieces>{tree, span});
    }
    segments.terms < kFan* segments.count
        ? for_each_cell(context, segments.count, packs, Reduce<Own, Level::kShortSegments>{tree, 0})
        : for_each_cell(context, segments.count, packs, Reduce<Own, Level::kLongSegments>{tree, 0});
  });
}
}  // namespace

void sort_into_segments(const Context& context, const int32_t* ids, const Segments& segments) {
  validate(segments);
  require_array("ids", ids, segments.terms);
  Buffer<uint64_t> keys(context, segments.terms);
  Buffer<int32_t> order(context, segments.terms);
  for_each(context, segments.terms, KeyById{ids, segments.count, keys.on(context), order.on(context)});
  sort_pairs(context, keys, order, segments.terms, bit_width(segments.count));
  for_each(context, std::max(segments.terms, segments.count + 1),
           FillSegments{keys.on(context), order.on(context), segments});
}

void sum_segments(const Context& context, const Segments& segments, const Matrix& x, const void* weights, bool mean,
                  void* y) {
  require_aligned_array("y", y, segments.count * x.channels);
  reduce(context, segments, x, [&](auto element, auto length) {
    using T = decltype(element);
    return Sum<T, decltype(length)::value>{static_cast<const Wide<T>*>(weights), mean, y};
  });
}

void max_segments(const Context& context, const Segments& segments, const Matrix& x, void* y, int64_t* chosen) {
  require_aligned_array("y", y, segments.count * x.channels);
  const auto max = [&](auto element, auto length) { return Max<decltype(element), decltype(length)::value>{y}; };
  if (chosen == nullptr) return reduce(context, segments, x, max);
  reduce(context, segments, x, [&](auto element, auto length) {
    return ArgMax<decltype(element), decltype(length)::value>{max(element, length), segments.terms, chosen};
  });
}

void segment_moments(const Context& context, const Segments& segments, const Matrix& x, void* means, void* variances) {
  require_aligned_array("means", means, segments.count * x.channels);
  require_aligned_array("variances", variances, segments.count * x.channels);
  reduce(context, segments, x, [&](auto element, auto length) {
    return Moments<decltype(element), decltype(length)::value>{means, variances};
  });
}

}  // namespace spconv
