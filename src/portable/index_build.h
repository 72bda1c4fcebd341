// The steps that build a SiteIndex, level by level from the top: set the bits of every key, then count them.
#pragma once

#include "portable/site_index.h"
#include "portable/window.h"
#include "report.h"

namespace spconv::detail {

struct IndexLayout {
  Node* nodes;
  int depth;
  uint32_t top_nodes;
  int32_t* count = nullptr;  // with a capacity: receives the rows in use
  int64_t capacity = 0;

  SPCONV_HD void note_rows(int64_t rows, Findings& findings) const {
    if (count == nullptr) return;
    const int64_t kept = rows < 0 ? 0 : rows < capacity ? rows : capacity;
    *count = static_cast<int32_t>(kept);
    findings.rows = kept;
    if (kept != rows) findings.misfit = rows;
  }

  // The levels above must be complete.
  SPCONV_HD void mark(int level, uint64_t key) const {
    Node* node = nodes + (key >> (kNodeBits * depth));
    int shift = kNodeBits * (depth - 1);
    SPCONV_ROLLED
    for (int above = 0; above < level; ++above, shift -= kNodeBits) {
      const Node parent = *node;
      node = nodes + parent.child(key >> shift);
    }
    atomic_or(&node->bits, 1U << ((key >> shift) & 31));
  }

  SPCONV_HD uint32_t rank(uint64_t key) const { return SiteIndex{nodes, nullptr, depth, 0}.leaf(key).child(key); }
};

// The keys of a caller's indices, which are checked and copied on the way.
struct GivenKeys {
  static constexpr bool kGiven = true;

  const void* indices;
  bool wide;
  Rows rows;
  Space space;
  int32_t* coordinates;
  int32_t* row_of_rank;

  SPCONV_HD int64_t value(int64_t row, int column) const {
    const int64_t i = row * (1 + space.ndim) + column;
    return wide ? static_cast<const int64_t*>(indices)[i] : static_cast<const int32_t*>(indices)[i];
  }

  // Returns the first column that is out of range, or -1. Such a row is copied as the origin, so that kernels queued
  // before the host hears of it stay in bounds.
  SPCONV_HD int read(int64_t row, Site& site) const {
    int bad_column = -1;
    SPCONV_UNROLL
    for (int axis = kMaxDims - 1; axis >= 0; --axis) {
      const int64_t at = space.column(axis) > 0 ? value(row, space.column(axis)) : 0;
      if (at < 0 || at >= space.size[axis]) bad_column = space.column(axis);
      site.at[axis] = static_cast<int>(at);
    }
    const int64_t batch = value(row, 0);
    if (batch < 0 || batch >= space.batch_size) bad_column = 0;
    site.batch = static_cast<int>(batch);
    if (bad_column >= 0) site = {};
    return bad_column;
  }

  // False if the row is outside the grid.
  SPCONV_HD bool admit(int64_t row) const {
    Site site;
    const bool good = read(row, site) < 0;
    space.store(coordinates, row, site);
    row_of_rank[row] = -1;
    return good;
  }

  SPCONV_HD void describe(int64_t bad_row, Findings& findings) const {
    Site site;
    const int column = read(bad_row, site);
    findings.bad_row = bad_row;
    findings.bad_column = column;
    findings.bad_value = value(bad_row, column);
  }

  SPCONV_HD uint64_t key(int64_t row) const { return space.key(space.load(coordinates, row)); }
  SPCONV_HD void mark(const IndexLayout& layout, int level, int64_t row) const { layout.mark(level, key(row)); }

  SPCONV_HD void claim(const IndexLayout& layout, int64_t row) const {
    atomic_first_row(row_of_rank + layout.rank(key(row)), static_cast<int32_t>(row));
  }
};

// The keys of the output sites that a layer's input reaches.
struct ReachedKeys {
  static constexpr bool kGiven = false;

  const int32_t* coordinates;
  Rows rows;
  Space input;
  Window window;

  SPCONV_HD void mark(const IndexLayout& layout, int level, int64_t row) const {
    window.reach(input.load(coordinates, row),
                 [&](int /*tap*/, const Site& site) { layout.mark(level, window.output.key(site)); });
  }
};

}  // namespace spconv::detail

namespace spconv::cuda {
template <class Keys>
void build_index(const Context& context, const detail::IndexLayout& layout, const Keys& keys,
                 detail::Findings* findings);
}  // namespace spconv::cuda
