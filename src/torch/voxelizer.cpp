#include "voxelizer.h"

#include "context.h"
#include "record.h"

namespace spconv::pytorch {

std::tuple<at::Tensor, at::Tensor, at::Tensor, std::optional<at::Tensor>> voxelize(const at::Tensor& points,
                                                                                   const VoxelGrid& grid,
                                                                                   int64_t max_voxels, int max_points,
                                                                                   bool pad_with_mean, bool with_ids) {
  SPCONV_RECORD("voxelize");
  TORCH_CHECK_VALUE(points.dim() == 2, "points must be [points, features], but have shape ", points.sizes());
  const DType dtype = dtype_of(points, "points");
  const TorchContext torch_context(points.device());
  // One thread on the CPU: loaders fork, and OpenMP hangs in the child of a process that has used it.
  const Context serial;
  const Context& context = torch_context.is_cuda() ? torch_context : serial;

  const at::Tensor source = packed(points);
  const Voxelization voxelization(
      context, grid, {source.const_data_ptr(), dtype, source.size(0), static_cast<int>(source.size(1))}, max_voxels);

  const int64_t count = voxelization.voxels();
  at::Tensor voxels = torch_context.empty({count, max_points, source.size(1)}, source.scalar_type());
  at::Tensor coordinates = torch_context.empty({count, static_cast<int64_t>(grid.voxel_size.size())}, at::kInt);
  at::Tensor counts = torch_context.empty({count}, at::kInt);
  std::optional<at::Tensor> ids;
  if (with_ids) ids = torch_context.empty({source.size(0)}, at::kLong);
  voxelization.write(context, {voxels.data_ptr(), coordinates.data_ptr<int32_t>(), counts.data_ptr<int32_t>(),
                               ids ? ids->data_ptr<int64_t>() : nullptr, max_points, pad_with_mean});
  return {voxels, coordinates, counts, ids};
}

}  // namespace spconv::pytorch
