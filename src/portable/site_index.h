// Finds a site's row from its key.
//
// A key is a site's row-major position in [batch, *shape]. The index is a perfect hash of the keys present: a trie of
// 32-bit occupancy words, in which a key's rank is its leaf's first plus the bits before it. There are no collisions,
// so building cannot fail, and numbering the leaves in order gives new sites ascending rows without a sort. The top
// level is a plain array, of a size that follows the row count; each level below holds only the words that are in use.
#pragma once

#include "portable/portable.h"

namespace spconv::detail {

constexpr int kNodeBits = 5;

struct alignas(8) Node {
  uint32_t bits;
  uint32_t first;  // where its first child is among the nodes; in a leaf, the rank of its first key

  SPCONV_HD bool has(uint64_t key) const { return ((bits >> (key & 31)) & 1U) != 0; }
  SPCONV_HD uint32_t child(uint64_t key) const { return first + count_bits(bits & ((1U << (key & 31)) - 1)); }
};

struct SiteIndex {
  const Node* nodes;
  const int32_t* row_of_rank;  // null when a site's rank is its row
  int depth;
  uint32_t rows;  // a site of higher rank found no room, and counts as absent

  // The leaf of the 32 keys from key & ~31 on; it has no bits if none of them is present.
  SPCONV_HD Node leaf(uint64_t key) const {
    Node node = nodes[key >> (kNodeBits * depth)];
    for (int shift = kNodeBits * (depth - 1); shift > 0; shift -= kNodeBits) {
      if (!node.has(key >> shift)) return {0, 0};
      node = nodes[node.child(key >> shift)];
    }
    return node;
  }

  // The leaves of two keys that often share one, with the loads of both descents in flight together.
  SPCONV_HD void leaves(uint64_t low_key, uint64_t high_key, Node& low, Node& high) const {
    const bool apart = (low_key ^ high_key) >> kNodeBits != 0;
    low = nodes[low_key >> (kNodeBits * depth)];
    high = apart ? nodes[high_key >> (kNodeBits * depth)] : Node{0, 0};
    SPCONV_ROLLED
    for (int shift = kNodeBits * (depth - 1); shift > 0; shift -= kNodeBits) {
      low = low.has(low_key >> shift) ? nodes[low.child(low_key >> shift)] : Node{0, 0};
      high = high.has(high_key >> shift) ? nodes[high.child(high_key >> shift)] : Node{0, 0};
    }
    if (!apart) high = low;
  }

  // The first row on the site, or -1.
  SPCONV_HD int32_t row(Node leaf, uint64_t key) const {
    if (!leaf.has(key)) return -1;
    const uint32_t rank = leaf.child(key);
    return row_of_rank != nullptr ? row_of_rank[rank] : rank < rows ? static_cast<int32_t>(rank) : -1;
  }
  SPCONV_HD int32_t row(uint64_t key) const { return row(leaf(key), key); }
};

}  // namespace spconv::detail
