// Work on Python objects that every layer does several times, and that takes a third as long here.
#pragma once

#include <Python.h>

namespace spconv::pytorch {

// Whether each of a tuple of names is missing from the dict, or is an empty dict there.
bool has_none_of(PyObject* names, PyObject* dict);

// False if Python has raised an error.
bool define_objects(PyObject* module);

}  // namespace spconv::pytorch
