// Sites and rulebooks as the tensors that pass between registered operators.
//
// Such a tensor holds all that there is to know, so a copy of it gives the same results. But the original's storage
// also owns the native object. Whoever gets the original thus shares the index, the row order, the reverse table and
// the pairs, which are derived once, as in eager mode, and freed with the tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/rulebook.h"

namespace spconv::pytorch {

// A snapshot: int32 [rows, 1 + ndim], never to be edited. `looks_ahead` queues the search for the sites that were made
// from such a grid the last time, so that the wait for their count does not drain the queue.
at::Tensor snapshot_of(std::shared_ptr<const Sites> sites, bool looks_ahead);

// Unless `indices` is a snapshot, or a copy of one, its storage is not trusted: a compiler may have written to it.
std::shared_ptr<const Sites> sites_of(const at::Tensor& indices, Grid grid, bool is_snapshot);
std::shared_ptr<const Rulebook> build_rulebook(const at::Tensor& indices, Grid grid, bool is_snapshot,
                                               const Geometry& geometry);

// int32 [taps, pitch], never to be edited. For a table that is implied, it is the reverse, whose pitch is smaller.
at::Tensor table_of(std::shared_ptr<const Rulebook> rulebook);
at::Tensor first_row_of(const Rulebook& rulebook);  // empty without submanifold duplicates

// From what those two gave, and valid while they live. Unless the rulebook is submanifold, the kernel is
// empty or {0}.
std::shared_ptr<const Rulebook> rulebook_of(const at::Tensor& table, const at::Tensor& first_row, int64_t input_rows,
                                            int64_t output_rows, at::IntArrayRef submanifold_kernel);

}  // namespace spconv::pytorch
