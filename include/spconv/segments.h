// Moving rows of features between sets that no window relates: points and sites, or sites and their samples.
// Arrays are contiguous, aligned to 16 bytes and on the context's device. Nothing here waits for the device.
//
// Sums are kept in the wide dtype: fp64 for fp64, and otherwise fp32. A row number or an id that is out of range, as
// -1 is, stands for none.
#pragma once

#include "spconv/context.h"

namespace spconv {

struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int channels = 0;
};

// y[i] = source[rows[i]], or zeros; for `count` values of i, and rows of any type.
void take_rows(const Context& context, const void* source, int64_t source_rows, int64_t row_bytes, const int32_t* rows,
               int64_t count, void* y);

// y[i] = the sum over taps of weights[tap, i] * x[table[tap, i]]. The weights have the wide dtype.
void blend_rows(const Context& context, const Matrix& x, const int32_t* table, const void* weights, int taps,
                int64_t count, void* y);

// y[row] = (x[row] - centres[id]) * scales[id] + shifts[id] with id = ids[row], or zeros. The three are
// [count, channels] in the wide dtype; centres and shifts may be null.
void scale_rows(const Context& context, const Matrix& x, const int32_t* ids, int64_t count, const void* centres,
                const void* scales, const void* shifts, void* y);

// Terms, sorted by their id and then by their number. Segment s has order[starts[s]] up to order[starts[s + 1]].
struct Segments {
  int32_t* order = nullptr;   // [terms]
  int32_t* starts = nullptr;  // [count + 1]
  int64_t terms = 0, count = 0;
};

// Fills the segments' arrays from an id for each term.
void sort_into_segments(const Context& context, const int32_t* ids, const Segments& segments);

// These give [segments.count, channels], with zeros for an empty segment. Term t is row t % x.rows, which undoes a
// table's taps. A segment's result depends on its own terms alone, bit for bit.

// `weights` is null, or [terms] in the wide dtype. With `mean`, sums are divided by their number of terms.
void sum_segments(const Context& context, const Segments& segments, const Matrix& x, const void* weights, bool mean,
                  void* y);

// NaN is largest. `chosen` may be null; it gets the first term that holds the maximum, or else segments.terms.
void max_segments(const Context& context, const Segments& segments, const Matrix& x, void* y, int64_t* chosen);

// Both in the wide dtype. The variance is the biased one.
void segment_moments(const Context& context, const Segments& segments, const Matrix& x, void* means, void* variances);

}  // namespace spconv
