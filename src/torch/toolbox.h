// The toolbox's kernels on tensors. _C.pyi documents them, and _ops/rows.py has their derivatives.
#pragma once

#include <pybind11/pybind11.h>

namespace spconv::pytorch {

void define_toolbox(pybind11::module_& module);

}  // namespace spconv::pytorch
