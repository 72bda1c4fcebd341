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

  // Of several faults, the least is reported: a row that cannot be stored comes before one that could be kept.
  static constexpr uint32_t kStorable = 1U << 31, kNoFault = ~0U;

  SPCONV_HD static bool fits(int64_t value) { return value == static_cast<int32_t>(value); }

  // Copies the row, and returns its fault if it is outside the grid. Such a row stays out of the index.
  SPCONV_HD uint32_t admit(int64_t row) const {
    bool storable = true;
    const auto narrow = [&](int column) {
      const int64_t given = value(row, column);
      storable &= fits(given);
      return fits(given) ? static_cast<int>(given) : -1;
    };
    Site site{narrow(0), {}};
    SPCONV_UNROLL
    for (int axis = 0; axis < kMaxDims; ++axis) site.at[axis] = space.column(axis) > 0 ? narrow(space.column(axis)) : 0;
    space.store(coordinates, row, site);
    row_of_rank[row] = -1;
    return space.holds(site) ? kNoFault : static_cast<uint32_t>(row) | (storable ? kStorable : 0);
  }

  SPCONV_HD void describe(uint32_t fault, int64_t outside_rows, Findings& findings) const {
    const int64_t row = fault & ~kStorable;
    const auto is_to_blame = [&](int column, int bound) {
      const int64_t given = value(row, column);
      return (fault & kStorable) != 0 ? given < 0 || given >= bound : !fits(given);
    };
    int column = 0;
    SPCONV_UNROLL
    for (int axis = kMaxDims - 1; axis >= 0; --axis) {
      if (space.column(axis) > 0 && is_to_blame(space.column(axis), space.size[axis])) column = space.column(axis);
    }
    if (is_to_blame(0, space.batch_size)) column = 0;
    findings.bad_row = row;
    findings.bad_column = column;
    findings.bad_value = value(row, column);
    findings.outside_rows = outside_rows;
  }

  SPCONV_HD void mark(const IndexLayout& layout, int level, int64_t row) const {
    const Site site = space.load(coordinates, row);
    if (space.holds(site)) layout.mark(level, space.key(site));
  }

  SPCONV_HD void claim(const IndexLayout& layout, int64_t row) const {
    const Site site = space.load(coordinates, row);
    if (space.holds(site)) atomic_first_row(row_of_rank + layout.rank(space.key(site)), static_cast<int32_t>(row));
  }
};

// The keys of the output sites that a layer's input reaches.
struct ReachedKeys {
  static constexpr bool kGiven = false;

  const int32_t* coordinates;
  Rows rows;
  Space input;
  Window window;

  // Calls visit(tap, site) for each output site that the row reaches. One outside the grid reaches none.
  template <class Visit>
  SPCONV_HD void reach(int64_t row, const Visit& visit) const {
    const Site site = input.load(coordinates, row);
    if (input.holds(site)) window.reach(site, visit);
  }

  SPCONV_HD void mark(const IndexLayout& layout, int level, int64_t row) const {
    reach(row, [&](int /*tap*/, const Site& site) { layout.mark(level, window.output.key(site)); });
  }
};

}  // namespace spconv::detail

namespace spconv::cuda {
template <class Keys>
void build_index(const Context& context, const detail::IndexLayout& layout, const Keys& keys,
                 detail::Findings* findings);
}  // namespace spconv::cuda
