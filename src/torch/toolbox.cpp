#include "toolbox.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/utils/pybind.h>

#include "../portable/unpooling.h"
#include "carried.h"
#include "context.h"
#include "operators.h"
#include "record.h"
#include "spconv/lookup.h"
#include "spconv/onto.h"
#include "spconv/segments.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

using at::IntArrayRef;
using at::Tensor;
using Optional = const std::optional<Tensor>&;

at::ScalarType wide_type(const Tensor& values) {
  return values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Checks the arguments of one call against its values, and keeps their contiguous copies alive.
class Call {
  c10::SmallVector<Tensor, 5> held_;  // first, since `values` goes into it

 public:
  const TorchContext context;
  const Tensor values;

  explicit Call(const Tensor& values) : context(values.device()), values(hold(values)) {}

  Matrix matrix() const {
    TORCH_CHECK_VALUE(values.dim() == 2, "features must be [rows, channels], not ", values.sizes());
    return {values.const_data_ptr(), dtype_of(values, "features"), values.size(0),
            c10::checked_convert<int>(values.size(1), "channels")};
  }

  // A size of -1 admits any.
  const void* array(const char* name, const Tensor& tensor, at::ScalarType type, IntArrayRef sizes) {
    const auto fits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
    TORCH_CHECK_VALUE(tensor.device() == values.device() && tensor.scalar_type() == type &&
                          std::equal(sizes.begin(), sizes.end(), tensor.sizes().begin(), tensor.sizes().end(), fits),
                      name, " must be ", type, " ", sizes, " on ", values.device(), ", not ", tensor.scalar_type(), " ",
                      tensor.sizes(), " on ", tensor.device());
    return hold(tensor).const_data_ptr();
  }

  const int32_t* numbers(const char* name, const Tensor& tensor, IntArrayRef sizes) {
    return static_cast<const int32_t*>(array(name, tensor, at::kInt, sizes));
  }

  // Their contents are trusted: they must come from sort_into_segments.
  Segments segments(const Tensor& order, const Tensor& starts) {
    return {const_cast<int32_t*>(numbers("order", order, {-1})), const_cast<int32_t*>(numbers("starts", starts, {-1})),
            order.numel(), starts.numel() - 1};
  }

  Tensor rows(int64_t count, at::ScalarType type) const { return context.empty({count, values.size(1)}, type); }

 private:
  Tensor hold(const Tensor& tensor) {
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(), "spconv has no forward-mode derivatives");
    TORCH_CHECK_TYPE(!tensor.is_quantized() && !tensor.is_conj(),
                     "spconv takes no quantized or lazily conjugated tensors");
    return held_.emplace_back(packed(tensor));
  }
};

Tensor take(const Tensor& values, const Tensor& rows) {
  SPCONV_RECORD("take_rows");
  TORCH_CHECK_VALUE(values.dim() == 2, "features must be [rows, channels], not ", values.sizes());
  Call call(values);
  const int32_t* numbers = call.numbers("rows", rows, {-1});
  Tensor y = call.rows(rows.numel(), values.scalar_type());
  take_rows(call.context, call.values.const_data_ptr(), values.size(0), values.size(1) * values.element_size(), numbers,
            rows.numel(), y.data_ptr());
  return y;
}

Tensor blend(const Tensor& values, const Tensor& table, const Tensor& weights) {
  SPCONV_RECORD("blend_rows");
  Call call(values);
  const Matrix x = call.matrix();
  const int32_t* entries = call.numbers("table", table, {-1, -1});
  Tensor y = call.rows(table.size(1), values.scalar_type());
  blend_rows(call.context, x, entries, call.array("weights", weights, wide_type(values), table.sizes()),
             c10::checked_convert<int>(table.size(0), "taps"), table.size(1), y.data_ptr());
  return y;
}

Tensor scale(const Tensor& values, const Tensor& ids, Optional centres, const Tensor& scales, Optional shifts) {
  SPCONV_RECORD("scale_rows");
  Call call(values);
  const Matrix x = call.matrix();
  const void* factors = call.array("scales", scales, wide_type(values), {-1, x.channels});
  const auto alike = [&](const char* name, Optional tensor) {
    return tensor ? call.array(name, *tensor, wide_type(values), scales.sizes()) : nullptr;
  };
  Tensor y = call.rows(x.rows, values.scalar_type());
  scale_rows(call.context, x, call.numbers("ids", ids, {x.rows}), scales.size(0), alike("centres", centres), factors,
             alike("shifts", shifts), y.data_ptr());
  return y;
}

std::tuple<Tensor, Tensor> sort_ids(const Tensor& ids, int64_t count) {
  SPCONV_RECORD("sort_into_segments");
  TORCH_CHECK_VALUE(count >= 0 && std::max(count, ids.numel()) <= kMaxRows, "there are ", ids.numel(), " terms in ",
                    count, " segments; the limit for each is ", kMaxRows);
  Call call(ids);
  Tensor order = call.context.empty({ids.numel()}, at::kInt), starts = call.context.empty({count + 1}, at::kInt);
  sort_into_segments(call.context, call.numbers("ids", call.values, {-1}), call.segments(order, starts));
  return {order, starts};
}

Tensor spread(const Tensor& values, const Tensor& table, const Tensor& weights, int64_t count) {
  SPCONV_RECORD("spread_rows");
  Call call(values);
  const Matrix x = call.matrix();
  call.numbers("table", table, {-1, x.rows});
  const auto [order, starts] = sort_ids(table.flatten(), count);
  Tensor y = call.rows(count, values.scalar_type());
  sum_segments(call.context, call.segments(order, starts), x,
               call.array("weights", weights, wide_type(values), table.sizes()), false, y.data_ptr());
  return y;
}

// These two take the ids for the sake of their derivatives.
Tensor sum(const Tensor& values, const Tensor& /*ids*/, const Tensor& order, const Tensor& starts, bool mean) {
  SPCONV_RECORD("sum_segments");
  Call call(values);
  const Matrix x = call.matrix();
  const Segments segments = call.segments(order, starts);
  Tensor y = call.rows(segments.count, values.scalar_type());
  sum_segments(call.context, segments, x, nullptr, mean, y.data_ptr());
  return y;
}

std::tuple<Tensor, Tensor> moments(const Tensor& values, const Tensor& /*ids*/, const Tensor& order,
                                   const Tensor& starts) {
  SPCONV_RECORD("segment_moments");
  Call call(values);
  const Matrix x = call.matrix();
  const Segments segments = call.segments(order, starts);
  Tensor means = call.rows(segments.count, wide_type(values)), variances = call.rows(segments.count, wide_type(values));
  segment_moments(call.context, segments, x, means.data_ptr(), variances.data_ptr());
  return {means, variances};
}

std::tuple<Tensor, Tensor> max(const Tensor& values, const Tensor& order, const Tensor& starts, bool with_chosen) {
  SPCONV_RECORD("max_segments");
  Call call(values);
  const Matrix x = call.matrix();
  const Segments segments = call.segments(order, starts);
  Tensor y = call.rows(segments.count, values.scalar_type());
  Tensor chosen = call.rows(with_chosen ? segments.count : 0, at::kLong);
  max_segments(call.context, segments, x, y.data_ptr(), with_chosen ? chosen.data_ptr<int64_t>() : nullptr);
  return {y, chosen};
}

Tensor winners_of(const Tensor& pooled, const Tensor& table, int64_t input_rows, int64_t output_rows) {
  SPCONV_RECORD("find_winners");
  const auto rulebook = rulebook_of(table, {}, input_rows, output_rows, {});
  check_features(pooled, input_rows, rulebook->device());
  Call call(pooled);
  const Matrix x = call.matrix();
  Tensor winners = call.rows(output_rows, at::kInt);
  detail::find_winners(call.context, {rulebook.get(), x.channels, x.dtype}, x.data, winners.data_ptr<int32_t>());
  return winners;
}

// The contents of `winners` are trusted: they must come from find_winners. Without them it averages. `backwards` leads
// to the pool's output rows.
Tensor unpool(const Tensor& values, Optional winners, const Tensor& table, int64_t input_rows, int64_t output_rows,
              bool backwards) {
  SPCONV_RECORD("unpool");
  const auto rulebook = rulebook_of(table, {}, input_rows, output_rows, {});
  check_features(values, backwards ? input_rows : output_rows, rulebook->device());
  Call call(values);
  const Matrix x = call.matrix();
  const Pooling pooling{rulebook.get(), x.channels, x.dtype};
  Tensor y = call.rows(backwards ? output_rows : input_rows, values.scalar_type());
  if (winners) {
    const int32_t* rows = call.numbers("winners", *winners, {output_rows, x.channels});
    (backwards ? detail::max_unpool_gradient : detail::unpool_to_winners)(call.context, pooling, x.data, rows,
                                                                          y.data_ptr());
  } else {
    (backwards ? detail::average_unpool_gradient : detail::average_unpool)(call.context, pooling, x.data, y.data_ptr());
  }
  return y;
}

Tensor rows_on(const Sites& sites, const Tensor& indices) {
  SPCONV_RECORD("find_rows");
  sites.validate();
  Call call(indices);
  const bool wide = indices.scalar_type() == at::kLong;
  const void* data = call.array("indices", call.values, wide ? at::kLong : at::kInt, {-1, 1 + sites.grid().ndim()});
  Tensor rows = call.context.empty({indices.size(0)}, at::kInt);
  find_rows(call.context, sites, data, wide ? IndexType::kInt64 : IndexType::kInt32, indices.size(0),
            rows.data_ptr<int32_t>());
  return rows;
}

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

FourTensors samples_of(const Sites& sites) {
  SPCONV_RECORD("find_samples");
  sites.validate();
  const TorchContext context(torch_device(sites.device()));
  Tensor samples = context.empty({sites.rows()}, at::kInt), members = context.empty({sites.rows()}, at::kInt);
  find_samples(context, sites, samples.data_ptr<int32_t>(), members.data_ptr<int32_t>());
  return std::tuple_cat(std::tuple(samples, members), sort_ids(members, sites.grid().batch_size));
}

// The table, the weights, and the first bad position. With a weight_type the table has corners; otherwise one tap.
std::tuple<Tensor, Tensor, Tensor> locate(const Sites& sites, const Tensor& positions, std::vector<int64_t> stride,
                                          std::optional<at::ScalarType> weight_type, bool normalize, bool may_wait) {
  SPCONV_RECORD("locate");
  sites.validate();
  Call call(positions);
  const int ndim = sites.grid().ndim();
  const auto* data = static_cast<const double*>(call.array("positions", call.values, at::kDouble, {-1, 1 + ndim}));
  const int64_t count = positions.size(0), corners = weight_type ? 1 << ndim : 0;
  Tensor table = call.context.empty({std::max<int64_t>(corners, 1), count}, at::kInt);
  Tensor weights = call.context.empty({corners, count}, weight_type.value_or(at::kFloat));
  Tensor first_bad = call.context.empty({1}, at::kInt);
  const Positions given{data, count, std::move(stride), first_bad.data_ptr<int32_t>()};
  if (weight_type) {
    find_corners(call.context, sites, given, normalize, table.data_ptr<int32_t>(), dtype_of(weights, "weights"),
                 weights.data_ptr());
  } else {
    find_holders(call.context, sites, given, table.data_ptr<int32_t>());
  }
  if (const int bad = may_wait ? first_bad.item<int>() : -1; bad >= 0) {
    const Tensor position = call.values[bad].cpu();
    TORCH_CHECK_VALUE(false, "position ", bad, " is ", c10::ArrayRef(position.const_data_ptr<double>(), 1 + ndim),
                      "; it must be finite, and begin with a sample from 0 to ", sites.grid().batch_size - 1);
  }
  return {table, weights, first_bad};
}

std::tuple<Tensor, Tensor> place(const Tensor& points, std::vector<int32_t> ends, std::vector<int64_t> origin) {
  SPCONV_RECORD("place_points");
  Call call(points);
  const Matrix x = call.matrix();
  TORCH_CHECK_VALUE(!ends.empty() && ends.back() == x.rows && static_cast<int>(origin.size()) == x.channels,
                    "the clouds' ends and the origin do not fit points of ", points.sizes());
  Tensor positions = call.context.empty({x.rows, 1 + x.channels}, at::kDouble);
  Tensor indices = call.context.empty(positions.sizes(), at::kInt);
  place_points(call.context, {x.data, x.dtype, std::move(ends), std::move(origin)}, positions.data_ptr<double>(),
               indices.data_ptr<int32_t>());
  return {positions, indices};
}

FourTensors samples_operator(const Tensor& indices, IntArrayRef shape, int64_t batch_size, bool is_snapshot) {
  return samples_of(*sites_of(indices, {batch_size, shape.vec()}, is_snapshot));
}

std::tuple<Tensor, Tensor> locate_operator(const Tensor& indices, IntArrayRef shape, int64_t batch_size,
                                           bool is_snapshot, const Tensor& positions, IntArrayRef stride,
                                           std::optional<at::ScalarType> weight_type, bool normalize) {
  const auto sites = sites_of(indices, {batch_size, shape.vec()}, is_snapshot);
  const auto found = locate(*sites, positions, stride.vec(), weight_type, normalize, true);
  return {std::get<0>(found), std::get<1>(found)};
}

// The table, and the first row on each target's site. With `is_output_shape` the targets' grid must be the window's.
std::tuple<Tensor, Tensor> onto_operator(const Tensor& indices, IntArrayRef shape, int64_t batch_size, bool is_snapshot,
                                         const Tensor& target_indices, IntArrayRef target_shape,
                                         int64_t target_batch_size, bool target_is_snapshot, bool is_output_shape,
                                         int64_t kind, IntArrayRef kernel, IntArrayRef stride, IntArrayRef padding,
                                         IntArrayRef dilation, IntArrayRef output_padding, int64_t /*serial*/) {
  SPCONV_RECORD("rulebook");
  TORCH_CHECK_VALUE(kind >= 0 && kind <= static_cast<int>(Kind::kTransposed), "there is no window of kind ", kind);
  const Geometry geometry{static_cast<Kind>(kind), kernel.vec(),   stride.vec(),
                          padding.vec(),           dilation.vec(), output_padding.vec()};
  const auto sites = sites_of(indices, {batch_size, shape.vec()}, is_snapshot);
  const Grid grid = is_output_shape ? geometry.output_grid(sites->grid()) : Grid{target_batch_size, target_shape.vec()};
  const auto targets = sites_of(target_indices, grid, target_is_snapshot);
  const TorchContext context(indices.device());
  return {table_of(rulebook_onto(context, *sites, targets, {Stencil::of(geometry)})),
          rows_on(*targets, target_indices)};
}
}  // namespace

TORCH_LIBRARY_FRAGMENT(spconv, library) {
  library.set_python_module("spconv.pytorch._ops.rows");
  define(library, "take_rows(Tensor values, Tensor rows) -> Tensor", take);
  define(library, "blend_rows(Tensor values, Tensor table, Tensor weights) -> Tensor", blend);
  define(library, "spread_rows(Tensor values, Tensor table, Tensor weights, SymInt count) -> Tensor", spread);
  define(library, "scale_rows(Tensor values, Tensor ids, Tensor? centres, Tensor scales, Tensor? shifts) -> Tensor",
         scale);
  define(library, "sort_into_segments(Tensor ids, SymInt count) -> (Tensor order, Tensor starts)", sort_ids);
  define(library, "sum_segments(Tensor values, Tensor ids, Tensor order, Tensor starts, bool mean) -> Tensor", sum);
  define(library, "segment_moments(Tensor values, Tensor ids, Tensor order, Tensor starts) -> (Tensor, Tensor)",
         moments);
  define(library, "max_segments(Tensor values, Tensor order, Tensor starts, bool with_chosen) -> (Tensor, Tensor)",
         max);
  const std::string pool = "Tensor table, SymInt input_rows, SymInt output_rows";
  define(library, "find_winners(Tensor pooled, " + pool + ") -> Tensor", winners_of);
  define(library, "unpool(Tensor values, Tensor? winners, " + pool + ", bool backwards) -> Tensor", unpool);
  const std::string sites = "Tensor indices, SymInt[] shape, SymInt batch_size, bool is_snapshot";
  define(library, "find_samples(" + sites + ") -> (Tensor samples, Tensor members, Tensor order, Tensor starts)",
         samples_operator);
  define(library,
         "locate(" + sites +
             ", Tensor positions, int[] stride, ScalarType? weight_type, bool normalize) -> (Tensor, Tensor)",
         locate_operator);
  define(library,
         "rulebook_onto(" + sites +
             ", Tensor target_indices, SymInt[] target_shape, SymInt target_batch_size, bool target_is_snapshot, "
             "bool is_output_shape, int kind, int[] kernel, int[] stride, int[] padding, int[] dilation, "
             "int[] output_padding, int serial) -> (Tensor table, Tensor first_rows)",
         onto_operator);
}

void define_toolbox(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("take_rows", &take, without_gil);
  module.def("blend_rows", &blend, without_gil);
  module.def("spread_rows", &spread, without_gil);
  module.def("scale_rows", &scale, without_gil);
  module.def("sort_into_segments", &sort_ids, without_gil);
  module.def("sum_segments", &sum, without_gil);
  module.def("segment_moments", &moments, without_gil);
  module.def("max_segments", &max, without_gil);
  module.def("find_winners", &winners_of, without_gil);
  module.def("unpool", &unpool, without_gil);
  module.def(
      "table_of", [](const std::shared_ptr<Rulebook>& rulebook) { return table_of(rulebook); },
      py::arg("rulebook").none(false), without_gil);
  module.def("find_rows", &rows_on, without_gil);
  module.def("place_points", &place, without_gil);
  module.def(
      "find_samples",
      [](const Sites& sites) {
        const c10::InferenceMode usable_in_any_mode(false);  // they are kept with the sites
        return samples_of(sites);
      },
      without_gil);
  module.def(
      "locate",
      [](const Sites& sites, const Tensor& positions, std::vector<int64_t> stride, Optional features, bool normalize,
         bool may_wait) {
        const auto weight_type = features ? std::optional(wide_type(*features)) : std::nullopt;
        return locate(sites, positions, std::move(stride), weight_type, normalize, may_wait);
      },
      without_gil);
  module.def("current_stream",
             [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(TorchContext(tensor.device()).stream()); });
}

}  // namespace spconv::pytorch
