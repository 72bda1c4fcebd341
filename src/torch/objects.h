// Work on Python objects that every layer does several times, and that takes a third as long here.
#pragma once

#include <Python.h>

namespace spconv::pytorch {

// A METH_FASTCALL function, as a PyMethodDef holds it.
template <class Function>
PyCFunction entry(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// As `_C.with_features`, without telling checkpointing of the read. Null if Python has raised an error.
PyObject* copy_with_features(PyObject* sparse, PyObject* new_features);

// Whether each of a tuple of names is missing from the dict, or is an empty dict there.
bool has_none_of(PyObject* names, PyObject* dict);

// False if Python has raised an error.
bool define_objects(PyObject* module);

}  // namespace spconv::pytorch
