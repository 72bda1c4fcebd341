#include "carried.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <map>

#include "../implied.h"
#include "context.h"
#include "rulebook.h"

namespace spconv::pytorch {

namespace {
struct CarriedSites {
  std::shared_ptr<const Sites> sites;
  Geometry next;  // of `started`
  std::optional<RulebookBuilder> started;
};

struct CarriedRulebook {
  std::shared_ptr<const Rulebook> rulebook;
};

template <class Carried>
void release(void* carried) {
  delete static_cast<Carried*>(carried);
}

template <class Carried>
at::Tensor carrying(const TorchContext& context, const int32_t* data, at::IntArrayRef sizes, Carried carried) {
  if (c10::multiply_integers(sizes) == 0) return context.empty(sizes, at::kInt);
  const at::Device device = torch_device(context.device());
  return at::for_blob(const_cast<int32_t*>(data), sizes)
      .context(new Carried(std::move(carried)), &release<Carried>)
      .options(at::TensorOptions(at::kInt).device(device))
      .target_device(device)
      .make_tensor();
}

template <class Carried>
const Carried* carried_by(const at::Tensor& tensor) {
  check_has_memory(tensor);
  if (tensor.scalar_type() != at::kInt || tensor.dim() != 2 || tensor.storage_offset() != 0 ||
      !tensor.is_contiguous() || tensor.nbytes() != tensor.storage().nbytes()) {
    return nullptr;
  }
  return tensor.storage().data_ptr().cast_context<Carried>(&release<Carried>);
}

const CarriedSites* snapshot_in(const at::Tensor& indices, const Grid& grid, bool is_snapshot) {
  const CarriedSites* carried = is_snapshot ? carried_by<CarriedSites>(indices) : nullptr;
  if (carried == nullptr) return nullptr;
  const Grid& own = carried->sites->grid();
  return own.batch_size == grid.batch_size && own.shape == grid.shape ? carried : nullptr;
}

// The window that last created sites from a snapshot, by the shape of its grid. A wrong forecast costs one unused
// search, and no result depends on it.
thread_local std::map<std::vector<int64_t>, Geometry> forecasts;
constexpr size_t kMostForecasts = 256;

auto fields_of(const Geometry& g) {
  return std::tie(g.kind, g.kernel, g.stride, g.padding, g.dilation, g.output_padding);
}
}  // namespace

at::Tensor snapshot_of(std::shared_ptr<const Sites> sites, bool looks_ahead) {
  sites->validate();
  const TorchContext context(torch_device(sites->device()));
  CarriedSites carried{sites, {}, {}};
  if (const auto forecast = forecasts.find(sites->grid().shape); looks_ahead && forecast != forecasts.end()) {
    carried.next = std::move(forecasts.extract(forecast).mapped());  // whichever layer does come next renews it
    try {
      carried.started.emplace(context, sites, carried.next);
    } catch (const std::exception&) {  // if that layer is reached, it raises this itself
    }
  }
  return carrying(context, sites->coordinates(context), {sites->rows(), 1 + sites->grid().ndim()}, std::move(carried));
}

std::shared_ptr<const Sites> sites_of(const at::Tensor& indices, Grid grid, bool is_snapshot) {
  if (const CarriedSites* carried = snapshot_in(indices, grid, is_snapshot)) return carried->sites;
  return make_sites(indices, std::move(grid.shape), grid.batch_size);
}

std::shared_ptr<const Rulebook> build_rulebook(const at::Tensor& indices, Grid grid, bool is_snapshot,
                                               const Geometry& geometry) {
  const TorchContext context(indices.device());
  const CarriedSites* carried = snapshot_in(indices, grid, is_snapshot);
  if (carried != nullptr && geometry.kind != Kind::kSubmanifold) {
    if (forecasts.size() >= kMostForecasts) forecasts.clear();
    forecasts.emplace(grid.shape, geometry);
    if (carried->started && fields_of(carried->next) == fields_of(geometry)) return carried->started->finish(context);
  }
  return Rulebook::build(context, sites_of(indices, std::move(grid), is_snapshot), geometry);
}

at::Tensor table_of(std::shared_ptr<const Rulebook> rulebook) {
  const TorchContext context(torch_device(rulebook->device()));
  const Table& table = (rulebook->opposite() != nullptr ? *rulebook->opposite() : *rulebook).table();
  const int32_t* entries = table.entries(context);
  return carrying(context, entries, {table.taps(), table.pitch()}, CarriedRulebook{std::move(rulebook)});
}

at::Tensor first_row_of(const Rulebook& rulebook) {
  const TorchContext context(torch_device(rulebook.device()));
  const Buffer<int32_t>& first_row = rulebook.submanifold().first_row;
  // A copy, since a compiler may reuse its memory as soon as it is read for the last time.
  if (!first_row) return context.empty({0}, at::kInt);
  return carrying(context, first_row.on(context), {rulebook.output_rows()}, first_row).clone();
}

std::shared_ptr<const Rulebook> rulebook_of(const at::Tensor& table, const at::Tensor& first_row, int64_t input_rows,
                                            int64_t output_rows, at::IntArrayRef submanifold_kernel) {
  const auto borrow = [&](const at::Tensor& tensor, const char* name) {
    TORCH_CHECK_VALUE(
        tensor.scalar_type() == at::kInt && tensor.device() == table.device() && packed(tensor).is_same(tensor), name,
        " must be as the rulebook operator gave it: int32, contiguous and on ", table.device());
    return tensor.numel() == 0 ? Buffer<int32_t>() : Buffer<int32_t>::borrow(tensor.data_ptr<int32_t>());
  };
  const bool is_in_range = std::min(input_rows, output_rows) >= 0 && std::max(input_rows, output_rows) <= kMaxRows &&
                           table.dim() == 2 && table.size(0) >= 1 && table.size(0) <= kMaxTaps;
  const int taps = is_in_range ? static_cast<int>(table.size(0)) : 0;
  const bool is_reverse = is_in_range && detail::is_worth_implying(taps, output_rows, input_rows) &&
                          table.size(1) == Table::pitch_for(input_rows);
  TORCH_CHECK_VALUE(is_reverse || (is_in_range && table.size(1) == Table::pitch_for(output_rows)), "a table of ",
                    table.sizes(), " cannot lead from ", input_rows, " rows to ", output_rows);
  const bool is_submanifold = !submanifold_kernel.empty() && submanifold_kernel[0] != 0;
  TORCH_CHECK_VALUE(
      !is_submanifold || (c10::multiply_integers(submanifold_kernel) == table.size(0) && input_rows == output_rows &&
                          (first_row.numel() == 0 || first_row.numel() == output_rows)),
      "this is not a submanifold rulebook for kernel ", submanifold_kernel);
  if (const CarriedRulebook* carried = carried_by<CarriedRulebook>(table)) {
    const Rulebook& own = *carried->rulebook;
    if (own.input_rows() == input_rows && own.output_rows() == output_rows) return carried->rulebook;
  }

  const int device = TorchContext(table.device()).device();
  if (is_reverse) return Rulebook::from_reverse(device, borrow(table, "the table"), taps, output_rows, input_rows);
  Rulebook::Submanifold submanifold;
  if (is_submanifold) {
    submanifold = Rulebook::Submanifold(submanifold_kernel.vec());
    submanifold.first_row = borrow(first_row, "first_row");
  }
  return std::make_shared<Rulebook>(device, borrow(table, "the table"), taps, output_rows, input_rows,
                                    std::move(submanifold));
}

}  // namespace spconv::pytorch
