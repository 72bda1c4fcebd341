// Sites and rulebooks from tensors, and back.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/rulebook.h"

namespace spconv::pytorch {

std::shared_ptr<Sites> make_sites(const at::Tensor& indices, std::vector<int64_t> shape, int64_t batch_size);

// With a capacity, which is the rows of `indices`: `count` is int32 [1], on their device.
std::shared_ptr<Sites> make_sites(const at::Tensor& indices, std::vector<int64_t> shape, int64_t batch_size,
                                  const at::Tensor& count, std::string name, Status& status);

// A fresh int32 copy of the coordinates.
at::Tensor indices_of(const Sites& sites);

// A fresh copy of the count of sites with a capacity, int32 [1].
at::Tensor count_of(const Sites& sites);

// A fresh int32 copy of the entries, [taps, rows].
at::Tensor entries_of(const Rulebook& rulebook, bool reverse);

// The inverse of entries_of, for a table from anywhere: it is checked, which waits for the device.
std::shared_ptr<Rulebook> rulebook_from_entries(const at::Tensor& entries, int64_t input_rows);

// Fresh int32 copies of the padded table, [taps, pitch], and of first_row, which is empty if the rulebook has none.
std::pair<at::Tensor, at::Tensor> tensors_of(const Rulebook& rulebook);

// A view of what tensors_of gave, valid while those tensors live. The kernel is empty unless it is submanifold.
std::shared_ptr<Rulebook> borrow_rulebook(const at::Tensor& table, const at::Tensor& first_row, int64_t input_rows,
                                          int64_t output_rows, at::IntArrayRef submanifold_kernel);

}  // namespace spconv::pytorch
