// Work on Python objects that every layer does several times, and that takes a third as long here.
#pragma once

#include <Python.h>

namespace spconv::pytorch {

// False if Python has raised an error.
bool define_objects(PyObject* module);

}  // namespace spconv::pytorch
