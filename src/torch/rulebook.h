// Sites and rulebooks from tensors, and back.
#pragma once

#include <ATen/core/Tensor.h>

#include "spconv/rulebook.h"

namespace spconv::pytorch {

std::shared_ptr<Sites> make_sites(const at::Tensor& indices, std::vector<int64_t> shape, int64_t batch_size);

// With a capacity, which is the rows of `indices`: `count` is int32 [1], on their device.
std::shared_ptr<Sites> make_sites(const at::Tensor& indices, std::vector<int64_t> shape, int64_t batch_size,
                                  const at::Tensor& count, std::string name, Status& status);

// Copies the features and indices to the start of buffers of the same dtypes and widths, and their rows to `count`.
void load_voxels(const at::Tensor& features, const at::Tensor& indices, const at::Tensor& all_features,
                 const at::Tensor& all_indices, const at::Tensor& count);

// A fresh int32 copy of the coordinates.
at::Tensor indices_of(const Sites& sites);

// A fresh copy of the count of sites with a capacity, int32 [1].
at::Tensor count_of(const Sites& sites);

// A fresh int32 copy of the entries, [taps, rows].
at::Tensor entries_of(const Rulebook& rulebook, bool reverse);

// The inverse of entries_of, for a table from anywhere: it is checked, which waits for the device.
std::shared_ptr<Rulebook> rulebook_from_entries(const at::Tensor& entries, int64_t input_rows);

}  // namespace spconv::pytorch
