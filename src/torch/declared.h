// The native end of `Convolve` (_ops/operations.py), which is read by the names of its fields, and of the shortcut in
// `SparseConvolution._forward`.
#pragma once

#include <Python.h>

namespace spconv::pytorch {

void define_declared(PyObject* module);

}  // namespace spconv::pytorch
