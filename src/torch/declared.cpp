// Every layer comes through here, so these do without pybind11's dispatch, which costs a tenth of a layer's host time.
#include "declared.h"

#include "arguments.h"
#include "convolution.h"
#include "objects.h"
#include "watchers.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

// Interned once for each place that it is used in.
#define SPCONV_NAME(name)                                           \
  [] {                                                              \
    static PyObject* const key = PyUnicode_InternFromString(#name); \
    return key;                                                     \
  }()
#define SPCONV_FIELD(owner, name) py::getattr(owner, SPCONV_NAME(name))

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Also null for another kind of mapping, which may do anything when it is read.
py::object item_or_null(py::handle dict, py::handle key) {
  if (!PyDict_CheckExact(dict.ptr()) && !PyODict_CheckExact(dict.ptr())) return {};
  PyObject* const item = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (item == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(item);
}

at::Tensor optional(py::handle value, const char* name) {
  return value.is_none() ? at::Tensor() : as_tensor(value, name);
}

std::shared_ptr<Rulebook> rulebook_on(py::handle route) {
  return SPCONV_FIELD(route, rulebook).cast<std::shared_ptr<Rulebook>>();
}

// `e` is an Epilogue, or None.
PyObject* convolve_objects(const Layer& layer, py::handle x, py::handle given_weight, py::handle given_bias,
                           py::handle e) {
  const at::Tensor& features = as_tensor(x, "features");
  const at::Tensor& weight = as_tensor(given_weight, "the weight");
  const at::Tensor bias = optional(given_bias, "the bias");
  if (e.is_none()) return THPVariable_Wrap(without_gil([&] { return conv(layer, features, weight, bias); }));
  const Norm norm{optional(SPCONV_FIELD(e, scale), "the norm's weight"),
                  optional(SPCONV_FIELD(e, shift), "the norm's bias"),
                  optional(SPCONV_FIELD(e, mean), "the norm's running_mean"),
                  optional(SPCONV_FIELD(e, variance), "the norm's running_var"),
                  optional(SPCONV_FIELD(e, batches_tracked), "the norm's num_batches_tracked"),
                  as_flag(SPCONV_FIELD(e, use_batch_statistics)),
                  py::float_(SPCONV_FIELD(e, momentum)),
                  py::float_(SPCONV_FIELD(e, epsilon)),
                  as_flag(SPCONV_FIELD(e, relu))};
  const at::Tensor residual = optional(SPCONV_FIELD(e, residual), "the residual");
  return THPVariable_Wrap(without_gil([&] { return conv_norm(layer, features, weight, bias, norm, residual); }));
}

template <bool kHasEpilogue>
PyObject* run_convolution(py::handle operation) {
  const Layer layer{rulebook_on(SPCONV_FIELD(operation, route)),
                    as_flag(SPCONV_FIELD(operation, inverse)),
                    as_flag(SPCONV_FIELD(operation, gather_scatter)),
                    as_flag(SPCONV_FIELD(operation, allow_tf32)),
                    as_flag(SPCONV_FIELD(operation, weight_is_transposed)),
                    SPCONV_FIELD(operation, groups).template cast<int>()};
  return convolve_objects(layer, SPCONV_FIELD(operation, features), SPCONV_FIELD(operation, weight),
                          SPCONV_FIELD(operation, bias), kHasEpilogue ? SPCONV_FIELD(operation, epilogue) : py::none());
}

// The route in an entry, if it is the plan's and starts on the very sites of x; or else null.
py::object stored_route(py::handle plan, py::handle x, py::handle entry) {
  if (!as_flag(SPCONV_FIELD(plan, subm))) return {};
  const py::object route = SPCONV_FIELD(entry, _route);
  const py::object sites = SPCONV_FIELD(route, input);
  const bool fits = SPCONV_FIELD(route, window).equal(SPCONV_FIELD(plan, window)) &&
                    SPCONV_FIELD(SPCONV_FIELD(x, _coordinates), sites).is(sites) &&
                    SPCONV_FIELD(x, _shape).equal(SPCONV_FIELD(sites, shape));
  return fits ? route : py::object();
}

// This only accepts: all else is left to `_plan_for`, `_route` and `_run`, which know the rules and word the errors.
PyObject* conv_shortcut(py::handle module, py::handle plan, py::handle parameters, py::handle backend, py::handle x,
                        py::handle epilogue, py::handle allow_tf32) {
  const py::object entries = SPCONV_FIELD(x, indice_dict);
  const py::object weight = item_or_null(parameters, SPCONV_NAME(weight));
  const py::object bias = item_or_null(parameters, SPCONV_NAME(bias));
  if (!weight || !bias || !PyDict_CheckExact(entries.ptr()) || !SPCONV_FIELD(x, force_algo).is_none() ||
      !SPCONV_FIELD(plan, sizes).equal(SPCONV_FIELD(plan, live_sizes)) ||
      !SPCONV_FIELD(plan, ndim).equal(py::int_(py::len(SPCONV_FIELD(x, _shape))))) {
    Py_RETURN_NONE;
  }
  const py::object key = SPCONV_FIELD(plan, key);
  const py::object entry = key.is_none() ? py::object() : item_or_null(entries, key);
  py::object route;
  if (entry && !entry.is_none()) {
    route = stored_route(plan, x, entry);
    if (!route) Py_RETURN_NONE;
  }

  if (!guard_read(x.ptr(), true)) return nullptr;
  const py::object features = SPCONV_FIELD(x, _features);
  py::object out = checked(copy_with_features(x.ptr(), features.ptr()));
  py::setattr(out, SPCONV_NAME(indice_dict), checked(PyDict_Copy(entries.ptr())));
  if (!route) {
    PyObject* const arguments[] = {module.ptr(), backend.ptr(), x.ptr(), out.ptr(), plan.ptr()};
    route = checked(PyObject_VectorcallMethod(SPCONV_NAME(_build), arguments, std::size(arguments), nullptr));
  }

  const Layer layer{rulebook_on(route), false, false, as_flag(allow_tf32), false, 1};
  // The epilogue was made before the rows were known. Statistics of so few are PyTorch's to take or refuse.
  if (layer.rulebook->output_rows() < 2 && !epilogue.is_none() &&
      as_flag(SPCONV_FIELD(epilogue, use_batch_statistics))) {
    Py_RETURN_NONE;
  }
  py::setattr(out, SPCONV_NAME(_features), checked(convolve_objects(layer, features, weight, bias, epilogue)));
  return out.release().ptr();
}

PyObject* rows_and_shape(py::handle object) {
  const auto& sites = object.cast<const Sites&>();
  return py::make_tuple(sites.rows(), sites.grid().shape).release().ptr();
}

template <auto kFunction, size_t... kPositions>
PyObject* enter(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  if (count != sizeof...(kPositions)) {
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments", sizeof...(kPositions));
  }
  try {
    return kFunction(arguments[kPositions]...);
  } catch (...) {
    return raise_in_python();
  }
}

PyMethodDef functions[] = {{"conv", entry(enter<run_convolution<false>, 0>), METH_FASTCALL, nullptr},
                           {"conv_norm", entry(enter<run_convolution<true>, 0>), METH_FASTCALL, nullptr},
                           {"conv_shortcut", entry(enter<conv_shortcut, 0, 1, 2, 3, 4, 5, 6>), METH_FASTCALL, nullptr},
                           {"rows_and_shape", entry(enter<rows_and_shape, 0>), METH_FASTCALL, nullptr},
                           {}};
}  // namespace

void define_declared(PyObject* module) {
  if (PyModule_AddFunctions(module, functions) != 0) throw py::error_already_set();
}

}  // namespace spconv::pytorch
