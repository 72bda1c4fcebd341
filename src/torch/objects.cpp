#include "objects.h"

#include <memory>

#include "watchers.h"

namespace spconv::pytorch {

namespace {
struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

bool takes_two(Py_ssize_t count) {
  if (count != 2) PyErr_SetString(PyExc_TypeError, "expected two arguments");
  return count == 2;
}

PyObject* has_none(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  if (!takes_two(count)) return nullptr;
  const Py_ssize_t names = PyTuple_Size(arguments[0]);
  const Owned state(names < 0 ? nullptr : PyObject_GenericGetDict(arguments[1], nullptr));
  if (!state) return nullptr;
  return PyBool_FromLong(has_none_of(arguments[0], state.get()));
}

PyObject* with_features(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  if (!takes_two(count) || !guard_read(arguments[0], false)) return nullptr;
  return copy_with_features(arguments[0], arguments[1]);
}

PyMethodDef functions[] = {{"has_none", entry(has_none), METH_FASTCALL, nullptr},
                           {"with_features", entry(with_features), METH_FASTCALL, nullptr},
                           {}};
}  // namespace

PyObject* copy_with_features(PyObject* sparse, PyObject* new_features) {
  static PyObject* const features = PyUnicode_InternFromString("_features");
  static PyObject* const shape = PyUnicode_InternFromString("_shape");
  const Owned own(PyObject_GenericGetDict(sparse, nullptr));
  const Owned state(own ? PyDict_Copy(own.get()) : nullptr);
  const Owned sizes(state ? PyObject_GetItem(state.get(), shape) : nullptr);
  const Owned copy(sizes ? PySequence_List(sizes.get()) : nullptr);
  PyTypeObject* type = Py_TYPE(sparse);
  Owned out(copy ? type->tp_alloc(type, 0) : nullptr);
  const bool is_made = out && PyDict_SetItem(state.get(), features, new_features) == 0 &&
                       PyDict_SetItem(state.get(), shape, copy.get()) == 0 &&
                       PyObject_GenericSetDict(out.get(), state.get(), nullptr) == 0;
  return is_made ? out.release() : nullptr;
}

bool has_none_of(PyObject* names, PyObject* dict) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    PyObject* value = PyDict_GetItemWithError(dict, PyTuple_GET_ITEM(names, i));  // a string has a hash
    if (value != nullptr && !(PyDict_Check(value) && PyDict_GET_SIZE(value) == 0)) return false;
  }
  return true;
}

bool define_objects(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace spconv::pytorch
