#include "voxelizer.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>

#include <cstring>

#include "context.h"
#include "record.h"

namespace spconv::pytorch {

namespace {
// One thread on the CPU: loaders fork, and OpenMP hangs in the child of a process that has used it.
const Context& without_threads(const TorchContext& context) {
  static const Context serial;
  return context.is_cuda() ? context : serial;
}

void check_shape(const at::Tensor& points) {
  TORCH_CHECK_VALUE(points.dim() == 2, "points must be [points, features], but have shape ", points.sizes());
}

at::Tensor packed_without_threads(const at::Tensor& points) {
  check_shape(points);
  check_has_memory(points);
  const bool ready = points.is_contiguous() && reinterpret_cast<uintptr_t>(points.const_data_ptr()) % 16 == 0;
  return packed(ready || !points.is_cpu() ? points : join_rows({points}));
}

Points describe(const at::Tensor& points) {
  return {points.const_data_ptr(), dtype_of(points, "points"), points.size(0), static_cast<int>(points.size(1))};
}
}  // namespace

at::Tensor join_rows(const std::vector<at::Tensor>& parts) {
  const at::NoGradGuard no_gradient;
  if (!parts.at(0).is_cpu()) return at::cat(parts);
  int64_t rows = 0;
  for (const at::Tensor& part : parts) {
    check_shape(part);
    check_has_memory(part);
    TORCH_CHECK_VALUE(part.is_cpu() && part.dtype() == parts[0].dtype() && part.size(1) == parts[0].size(1),
                      "the clouds must agree in columns, dtype and device");
    rows += part.size(0);
  }
  const int64_t columns = parts[0].size(1), bytes = parts[0].element_size();
  at::Tensor joined = TorchContext(at::kCPU).empty({rows, columns}, parts[0].scalar_type());
  auto* target = static_cast<std::byte*>(joined.data_ptr());
  for (const at::Tensor& given : parts) {
    if (given.numel() == 0) continue;
    const at::Tensor part = given.is_neg() || given.storage().data() == nullptr ? packed(given) : given;
    const auto* source = static_cast<const std::byte*>(part.const_data_ptr());
    const int64_t row_step = part.stride(0) * bytes, column_step = part.stride(1) * bytes;
    const int64_t run = column_step == bytes ? columns : 1;
    for (int64_t row = 0, end = part.size(0); row < end; ++row) {
      for (int64_t column = 0; column < columns; column += run, target += run * bytes) {
        std::memcpy(target, source + row * row_step + column * column_step, run * bytes);
      }
    }
  }
  return joined;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, std::optional<at::Tensor>> voxelize(const at::Tensor& points,
                                                                                   const VoxelGrid& grid,
                                                                                   int64_t max_voxels, int max_points,
                                                                                   bool pad_with_mean, bool with_ids) {
  SPCONV_RECORD("voxelize");
  const TorchContext torch_context(points.device());
  const Context& context = without_threads(torch_context);
  const at::Tensor source = packed_without_threads(points);
  const Voxelization voxelization(context, grid, describe(source), max_voxels);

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

std::tuple<at::Tensor, at::Tensor, at::Tensor> voxel_means(const at::Tensor& points, const at::Tensor& ends,
                                                           const VoxelGrid& grid, int64_t capacity, int max_points,
                                                           const at::Tensor& like, int max_voxels) {
  SPCONV_RECORD("voxel_means");
  TORCH_CHECK_VALUE(ends.device() == points.device() && ends.is_contiguous(), "ends must be beside the points");
  const TorchContext context(points.device());
  const at::Tensor source = packed_without_threads(points);
  const VoxelMeans means{describe(source), ends.const_data_ptr<int32_t>(), static_cast<int>(ends.numel()),
                         max_points,       dtype_of(like, "features"),     capacity,
                         max_voxels};
  at::Tensor features = context.empty({capacity, source.size(1)}, like.scalar_type());
  at::Tensor indices = context.empty({capacity, static_cast<int64_t>(1 + grid.voxel_size.size())}, at::kInt);
  at::Tensor count = context.empty({1}, at::kInt);
  spconv::voxel_means(without_threads(context), grid, means, features.data_ptr(), indices.data_ptr<int32_t>(),
                      count.data_ptr<int32_t>());
  return {features, indices, count};
}

}  // namespace spconv::pytorch
