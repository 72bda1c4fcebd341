#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "spconv/voxelizer.h"

namespace spconv::pytorch {

// A new tensor with the rows of all the parts, and no gradient. On the CPU it takes one thread, as the voxelizers do.
at::Tensor join_rows(const std::vector<at::Tensor>& parts);

// Voxels, coordinates, counts and, if asked for, each point's voxel; all new, and on the points' device.
std::tuple<at::Tensor, at::Tensor, at::Tensor, std::optional<at::Tensor>> voxelize(const at::Tensor& points,
                                                                                   const VoxelGrid& grid,
                                                                                   int64_t max_voxels, int max_points,
                                                                                   bool pad_with_mean, bool with_ids);

// Features and indices of `capacity` rows, and int32 [1]: how many voxels there are. `ends` is int32 [batch].
std::tuple<at::Tensor, at::Tensor, at::Tensor> voxel_means(const at::Tensor& points, const at::Tensor& ends,
                                                           const VoxelGrid& grid, int64_t capacity, int max_points,
                                                           const at::Tensor& like, int max_voxels);

}  // namespace spconv::pytorch
