#include "plain_call.h"

#include <structmember.h>

#include <cstddef>

#include "objects.h"

namespace spconv::pytorch {

namespace {
// Made once and never freed, so it keeps its references for good.
struct PlainCall {
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject* module_class;
  PyObject* original;      // its `__call__`, before anything could replace that
  PyObject* own_names;     // of what changes a call, in a module's dict
  PyObject* global_names;  // the same, in `globals`
  PyObject* globals;
};

PyObject *call_name, *forward_name;

// An error here comes again from the ordinary call.
bool has_member(PyObject* owner, PyObject* name, PyObject* expected) {
  PyObject* member = PyObject_GetAttr(owner, name);
  if (member == nullptr) PyErr_Clear();
  Py_XDECREF(member);
  return member == expected;
}

bool is_plain(const PlainCall& self, PyObject* module) {
  PyObject* state = PyObject_GenericGetDict(module, nullptr);
  if (state == nullptr) PyErr_Clear();
  const bool is_unwatched = state != nullptr && has_none_of(self.own_names, state);
  Py_XDECREF(state);
  return is_unwatched && has_none_of(self.global_names, self.globals) &&
         has_member(self.module_class, call_name, self.original);
}

const PlainCall& as_plain_call(PyObject* self) { return *reinterpret_cast<PlainCall*>(self); }

PyObject* call(PyObject* self, PyObject* const* arguments, size_t count, PyObject* keywords) {
  if (PyVectorcall_NARGS(count) > 0 && is_plain(as_plain_call(self), arguments[0])) {
    return PyObject_VectorcallMethod(forward_name, arguments, PyVectorcall_NARGS(count), keywords);
  }
  PyObject* ordinary = PyObject_GetAttr(as_plain_call(self).module_class, call_name);
  PyObject* result = ordinary == nullptr ? nullptr : PyObject_Vectorcall(ordinary, arguments, count, keywords);
  Py_XDECREF(ordinary);
  return result;
}

// Whatever reads the attribute, as a compiler does, gets PyTorch's.
PyObject* get(PyObject* self, PyObject* module, PyObject* /*type*/) {
  PyObject* ordinary = PyObject_GetAttr(as_plain_call(self).module_class, call_name);
  if (ordinary == nullptr || module == nullptr) return ordinary;
  PyObject* bound = PyMethod_New(ordinary, module);
  Py_DECREF(ordinary);
  return bound;
}

PyObject* runs_only(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected two arguments");
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(arguments[0]));
  return PyBool_FromLong(has_member(type, forward_name, arguments[1]) && is_plain(as_plain_call(self), arguments[0]));
}

PyObject* make(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  PlainCall made{};
  if (PyArg_ParseTuple(arguments, "OOO!O!O!", &made.module_class, &made.original, &PyTuple_Type, &made.own_names,
                       &PyTuple_Type, &made.global_names, &PyDict_Type, &made.globals) == 0) {
    return nullptr;
  }
  PyObject* self = type->tp_alloc(type, 0);
  if (self == nullptr) return nullptr;
  Py_INCREF(arguments);
  made.base = *self;
  made.vectorcall = call;
  *reinterpret_cast<PlainCall*>(self) = made;
  return self;
}
}  // namespace

bool define_plain_call(PyObject* module) {
  static PyMethodDef methods[] = {{"runs_only", entry(runs_only), METH_FASTCALL, nullptr}, {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(PlainCall, vectorcall), READONLY, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(make)},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(get)},
                         {Py_tp_methods, methods},
                         {Py_tp_members, members},
                         {}};
  // As a method descriptor, it is called with the module, and `get` is not asked.
  PyType_Spec spec{
      "spconv._C.PlainCall", sizeof(PlainCall), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, slots};
  call_name = PyUnicode_InternFromString("__call__");
  forward_name = PyUnicode_InternFromString("forward");
  PyObject* type = call_name == nullptr || forward_name == nullptr ? nullptr : PyType_FromSpec(&spec);
  const bool is_added = type != nullptr && PyModule_AddObjectRef(module, "PlainCall", type) == 0;
  Py_XDECREF(type);
  return is_added;
}

}  // namespace spconv::pytorch
