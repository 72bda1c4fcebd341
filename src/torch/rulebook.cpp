#include "rulebook.h"

#include <ATen/ops/from_blob.h>

#include "../portable/input.h"
#include "context.h"
#include "record.h"

namespace spconv::pytorch {

namespace {
at::Tensor view_of(const Context& context, const int32_t* data, int64_t rows, int64_t columns, int64_t pitch) {
  const at::Device device = torch_device(context.device());
  return at::for_blob(const_cast<int32_t*>(data), {rows, columns})
      .strides({pitch, 1})
      .options(at::TensorOptions(at::kInt).device(device))
      .target_device(device)
      .make_tensor();
}

at::Tensor copy_of(const TorchContext& context, const int32_t* data, int64_t rows, int64_t columns, int64_t pitch) {
  at::Tensor copy = context.empty({rows, columns}, at::kInt);
  if (copy.numel() > 0) copy.copy_(view_of(context, data, rows, columns, pitch));
  return copy;
}

IndexType checked_type(const at::Tensor& indices, size_t ndim) {
  TORCH_CHECK_TYPE(indices.scalar_type() == at::kInt || indices.scalar_type() == at::kLong,
                   "indices must be torch.int32 or torch.int64, not ", dtype_name(indices));
  TORCH_CHECK_VALUE(indices.dim() == 2 && indices.size(1) == static_cast<int64_t>(1 + ndim), "indices must be [rows, ",
                    1 + ndim, "], a batch index and ", ndim, " coordinates, not ", indices.sizes());
  check_has_memory(indices);
  return indices.scalar_type() == at::kInt ? IndexType::kInt32 : IndexType::kInt64;
}
}  // namespace

std::shared_ptr<Sites> make_sites(const at::Tensor& indices, std::vector<int64_t> shape, int64_t batch_size) {
  SPCONV_RECORD("sites");
  const IndexType type = checked_type(indices, shape.size());
  const TorchContext context(indices.device());
  return std::make_shared<Sites>(context, packed(indices).const_data_ptr(), type, indices.size(0),
                                 Grid{batch_size, std::move(shape)});
}

std::shared_ptr<Sites> make_sites(const at::Tensor& indices, std::vector<int64_t> shape, int64_t batch_size,
                                  const at::Tensor& count, std::string name, Status& status) {
  const IndexType type = checked_type(indices, shape.size());
  TORCH_CHECK_VALUE(count.device() == indices.device(), "the count is on another device than the indices");
  const TorchContext context(indices.device());
  return std::make_shared<Sites>(context, packed(indices).const_data_ptr(), type, count.const_data_ptr<int32_t>(),
                                 Grid{batch_size, std::move(shape)},
                                 Capacity{indices.size(0), std::move(name), &status});
}

void load_voxels(const at::Tensor& features, const at::Tensor& indices, const at::Tensor& all_features,
                 const at::Tensor& all_indices, const at::Tensor& count) {
  const TorchContext context(count.device());
  const at::Tensor sources[] = {packed(features), packed(indices)};
  const auto copy = [&](const at::Tensor& source, const at::Tensor& target) {
    TORCH_CHECK_VALUE(source.device() == count.device() && target.device() == count.device() &&
                          target.is_contiguous() && source.nbytes() <= target.nbytes(),
                      "the voxels do not fit their buffers");
    return detail::Copy{target.mutable_data_ptr(), source.const_data_ptr(), static_cast<int64_t>(source.nbytes())};
  };
  detail::load_voxels(context, copy(sources[0], all_features), copy(sources[1], all_indices),
                      count.mutable_data_ptr<int32_t>(), static_cast<int32_t>(indices.size(0)));
}

at::Tensor indices_of(const Sites& sites) {
  sites.validate();
  const TorchContext context(torch_device(sites.device()));
  const int columns = 1 + sites.grid().ndim();
  return copy_of(context, sites.coordinates(context), sites.rows(), columns, columns);
}

at::Tensor count_of(const Sites& sites) {
  TORCH_CHECK_VALUE(sites.count(), "these sites have no capacity");
  const TorchContext context(torch_device(sites.device()));
  return copy_of(context, sites.count().on(context), 1, 1, 1).squeeze_(1);
}

at::Tensor entries_of(const Rulebook& rulebook, bool reverse) {
  const TorchContext context(torch_device(rulebook.device()));
  const Table& table = reverse ? rulebook.reverse_table(context) : rulebook.table();
  at::Tensor entries =
      copy_of(context, table.entries_for_now(context).on(context), table.taps(), table.rows(), table.pitch());
  // A source that stands for a site's sum becomes that site's first row.
  return reverse && rulebook.submanifold().first_row ? entries.fmod_(rulebook.output_rows()) : entries;
}

std::shared_ptr<Rulebook> rulebook_from_entries(const at::Tensor& entries, int64_t input_rows) {
  TORCH_CHECK_TYPE(entries.scalar_type() == at::kInt, "a table must be torch.int32, not ", dtype_name(entries));
  TORCH_CHECK_VALUE(entries.dim() == 2 && entries.size(0) >= 1 && entries.size(0) <= kMaxTaps &&
                        entries.size(1) <= kMaxRows && input_rows >= 0 && input_rows <= kMaxRows,
                    "a table must be [1 to ", kMaxTaps, " taps, rows], not ", entries.sizes(), " over ", input_rows,
                    " input rows");
  const TorchContext context(entries.device());
  const auto taps = static_cast<int>(entries.size(0));
  const int64_t rows = entries.size(1);
  const int64_t pitch = Table::pitch_for(rows);
  Buffer<int32_t> copy(context, taps * pitch);
  if (rows > 0) {
    TORCH_CHECK_VALUE(entries.min().item<int>() >= -1 && entries.max().item<int>() < input_rows,
                      "a table's entries must be -1 or one of the ", input_rows, " input rows");
    view_of(context, copy.on(context), taps, pitch, pitch).fill_(-1).narrow(1, 0, rows).copy_(entries);
  }
  auto rulebook =
      std::make_shared<Rulebook>(context.device(), std::move(copy), taps, rows, input_rows, Rulebook::Submanifold{});
  TORCH_CHECK_VALUE(entries.ge(0).sum().equal(entries_of(*rulebook, true).ge(0).sum()),
                    "within one tap of a table, two output rows read the same input row");
  return rulebook;
}

}  // namespace spconv::pytorch
