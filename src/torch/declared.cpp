// Every layer comes through here, so these do without pybind11's dispatch, which costs a tenth of a layer's host time.
#include "declared.h"

#include "arguments.h"
#include "convolution.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

// Interned once for each place that it is used in.
#define SPCONV_FIELD(owner, name)                                   \
  [&] {                                                             \
    static PyObject* const key = PyUnicode_InternFromString(#name); \
    return py::getattr(owner, key);                                 \
  }()

at::Tensor optional(const py::object& value, const char* name) {
  return value.is_none() ? at::Tensor() : as_tensor(value, name);
}

template <bool kHasEpilogue>
PyObject* run_convolution(py::handle operation) {
  const Layer layer{SPCONV_FIELD(SPCONV_FIELD(operation, route), rulebook).template cast<std::shared_ptr<Rulebook>>(),
                    as_flag(SPCONV_FIELD(operation, inverse)),
                    as_flag(SPCONV_FIELD(operation, gather_scatter)),
                    as_flag(SPCONV_FIELD(operation, allow_tf32)),
                    as_flag(SPCONV_FIELD(operation, weight_is_transposed)),
                    SPCONV_FIELD(operation, groups).template cast<int>()};
  const at::Tensor features = as_tensor(SPCONV_FIELD(operation, features), "features");
  const at::Tensor weight = as_tensor(SPCONV_FIELD(operation, weight), "the weight");
  const at::Tensor bias = optional(SPCONV_FIELD(operation, bias), "the bias");
  if constexpr (kHasEpilogue) {
    const py::object e = SPCONV_FIELD(operation, epilogue);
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
  } else {
    return THPVariable_Wrap(without_gil([&] { return conv(layer, features, weight, bias); }));
  }
}

PyObject* rows_and_shape(py::handle object) {
  const auto& sites = object.cast<const Sites&>();
  return py::make_tuple(sites.rows(), sites.grid().shape).release().ptr();
}

template <PyObject* (*kFunction)(py::handle)>
PyObject* enter(PyObject* /*module*/, PyObject* argument) {
  try {
    return kFunction(argument);
  } catch (...) {
    return raise_in_python();
  }
}

PyMethodDef functions[] = {{"conv", enter<run_convolution<false>>, METH_O, nullptr},
                           {"conv_norm", enter<run_convolution<true>>, METH_O, nullptr},
                           {"rows_and_shape", enter<rows_and_shape>, METH_O, nullptr},
                           {}};
}  // namespace

void define_declared(PyObject* module) {
  if (PyModule_AddFunctions(module, functions) != 0) throw py::error_already_set();
}

}  // namespace spconv::pytorch
