#include "watchers.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "context.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

// Waits for the device.
int64_t count_pairs(const Context& context, const Rulebook& rulebook) {
  const Table& table = rulebook.table().implied_by() != nullptr ? *rulebook.table().implied_by() : rulebook.table();
  if (table.rows() == 0) return 0;
  const std::vector<int32_t>& counts = table.host_pair_counts(context);
  int64_t pairs = 0;
  for (int tap = 0; tap < table.taps(); ++tap) pairs += counts[tap < table.lists() ? tap : table.taps() - 1 - tap];
  return pairs;
}

// PyTorch 2.4 keeps bare pointers.
template <class Hook>
py::handle handle_of(const Hook& hook) {
  if constexpr (std::is_pointer_v<Hook>) {
    return hook;
  } else {
    return hook.ptr(getPyInterpreter());
  }
}

py::list pack_hooks() {
  py::list hooks;
  for (auto stack = at::SavedTensorDefaultHooks::get_tls_state().stack; !stack.empty(); stack.pop()) {
    hooks.append(handle_of(stack.top().first));
  }
  return hooks;
}

// A reentrant checkpoint sets no hooks. It runs its block in the forward of an autograd Function, and in backward.
bool may_be_reentrant() {
  const bool in_function = !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  return in_function || torch::autograd::get_current_graph_task_id() != -1;
}

// Every layer calls the next three, so they do without pybind11's dispatch, which takes several times as long.

PyObject* note_read(PyObject* /*module*/, PyObject* sparse) {
  if (!guard_read(sparse, true)) return nullptr;
  Py_RETURN_NONE;
}

PyObject* read_features(PyObject* module, PyObject* sparse) {
  static PyObject* const name = PyUnicode_InternFromString("_features");
  return py::reinterpret_steal<py::object>(note_read(module, sparse)) ? PyObject_GetAttr(sparse, name) : nullptr;
}

PyObject* is_jit_tracing(PyObject* /*module*/, PyObject* /*none*/) {
  return PyBool_FromLong(torch::jit::tracer::isTracing());
}

PyMethodDef lean_functions[] = {{"is_jit_tracing", is_jit_tracing, METH_NOARGS, nullptr},
                                {"note_read", note_read, METH_O, nullptr},
                                {"read_features", read_features, METH_O, nullptr},
                                {}};
}  // namespace

bool guard_read(PyObject* sparse, bool with_features) {
  if (at::SavedTensorDefaultHooks::get_tls_state().stack.empty() && !may_be_reentrant()) return true;
  try {
    py::module_::import("spconv.pytorch._sparse.recomputation").attr("guard")(py::handle(sparse), with_features);
  } catch (py::error_already_set& error) {
    error.restore();
    return false;
  }
  return true;
}

CountedProduct::CountedProduct(const char* name, const Context& context, const Convolution& conv) {
  if (c10::impl::TorchDispatchModeTLS::stack_len() == 0) return;
  const auto call = [](const char* function, auto... arguments) {
    const py::gil_scoped_acquire gil;
    return py::module_::import("spconv.pytorch._torch_compat").attr(function)(arguments...).is(py::bool_(true));
  };
  if (!call("counts_flops")) return;
  const int64_t weights = int64_t{conv.in_channels} / conv.groups * conv.out_channels;
  call("add_flops", name, 2 * count_pairs(context, *conv.rulebook) * weights);
  hidden_.emplace(c10::python_ks);
}

void define_watchers(PyObject* raw_module) {
  if (PyModule_AddFunctions(raw_module, lean_functions) != 0) throw py::error_already_set();
  py::reinterpret_borrow<py::module_>(raw_module)
      .def("pack_hooks", &pack_hooks)
      .def("may_be_reentrant", &may_be_reentrant)
      .def(
          "count_pairs",
          [](const Rulebook& rulebook) { return count_pairs(TorchContext(torch_device(rulebook.device())), rulebook); },
          py::call_guard<py::gil_scoped_release>())
      .def("has_duplicates", [](const Rulebook& rulebook) { return bool{rulebook.submanifold().first_row}; });
}

}  // namespace spconv::pytorch
