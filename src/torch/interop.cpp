#include "interop.h"

#include <c10/core/InferenceMode.h>

#include "context.h"
#include "plain_call.h"
#include "record.h"
#include "spconv/interop.h"
#include "spconv/onto.h"
#include "waiting.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

using Axes = std::vector<int64_t>;
using Stencils = const std::vector<Stencil>&;

at::Tensor checked_coordinates(const at::Tensor& coordinates, size_t columns) {
  TORCH_CHECK_TYPE(coordinates.scalar_type() == at::kInt, "coordinates must be torch.int32, not ",
                   dtype_name(coordinates));
  TORCH_CHECK_VALUE(coordinates.dim() == 2 && coordinates.size(1) == static_cast<int64_t>(columns),
                    "coordinates must be [rows, ", columns, "], not ", coordinates.sizes());
  check_has_memory(coordinates);
  return packed(coordinates);
}

at::Tensor entries_at(const Sites& sites, const at::Tensor& coordinates, Stencils stencils) {
  const int ndim = sites.grid().ndim();
  const at::Tensor asked = checked_coordinates(coordinates, 1 + ndim);
  const TorchContext context(asked.device());
  at::Tensor entries = context.empty({taps_of(stencils, ndim), asked.size(0)}, at::kInt);
  look_up(context, sites, asked.const_data_ptr<int32_t>(), asked.size(0), stencils, entries.data_ptr<int32_t>());
  return entries;
}

std::shared_ptr<Rulebook> onto(const Sites& input, const std::shared_ptr<Sites>& output, Stencils stencils) {
  SPCONV_RECORD("rulebook");
  return rulebook_onto(TorchContext(torch_device(input.device())), input, output, stencils);
}

std::tuple<Axes, Axes, std::vector<bool>> bounds(const at::Tensor& coordinates, const Axes& units) {
  const at::Tensor given = checked_coordinates(coordinates, units.size());
  const Bounds found = bounds_of(TorchContext(given.device()), given.const_data_ptr<int32_t>(), given.size(0), units);
  return {found.lowest, found.highest, found.aligned};
}

at::Tensor placed_indices(const at::Tensor& coordinates, const Axes& origin, const Axes& unit) {
  const at::Tensor given = checked_coordinates(coordinates, unit.size());
  const TorchContext context(given.device());
  at::Tensor indices = context.empty(given.sizes(), at::kInt);
  to_indices(context, {origin, unit}, given.const_data_ptr<int32_t>(), given.size(0), indices.data_ptr<int32_t>());
  return indices;
}

at::Tensor placed_coordinates(const Sites& sites, const Axes& origin, const Axes& unit, bool sample_last) {
  const int columns = 1 + sites.grid().ndim();
  TORCH_CHECK_VALUE(static_cast<int>(unit.size()) == columns, "the sites have ", columns, " columns");
  const c10::InferenceMode with_version_counter(false);
  const TorchContext context(torch_device(sites.device()));
  at::Tensor coordinates = context.empty({sites.rows(), columns}, at::kInt);
  to_coordinates(context, {origin, unit, sample_last}, sites.coordinates(context), sites.rows(),
                 coordinates.data_ptr<int32_t>());
  return coordinates;
}
}  // namespace

void define_onto_and_interop(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Stencil>(module, "Stencil").def(py::init<Axes, Axes, Axes, Axes, Axes>()).def(py::init(&Stencil::of));
  module.def("look_up", &entries_at, without_gil);
  module.def("rulebook_onto", &onto, without_gil);
  module.def(
      "sites_have_duplicates", [](const Sites& sites) { return sites.has_duplicates(); }, without_gil);
  module.def("bounds_of", &bounds, without_gil);
  module.def("to_indices", &placed_indices, without_gil);
  module.def("to_coordinates", &placed_coordinates, without_gil);
  define_waiting(module);
  if (!define_plain_call(module.ptr())) throw py::error_already_set();
}

}  // namespace spconv::pytorch
