// A module's `__call__` that goes straight to `forward` when PyTorch's would do no more, in a quarter of the time.
#pragma once

#include <Python.h>

namespace spconv::pytorch {

// False if Python has raised an error.
bool define_plain_call(PyObject* module);

}  // namespace spconv::pytorch
