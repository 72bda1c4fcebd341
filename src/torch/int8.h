// int8 on tensors. _C.pyi documents it.
#pragma once

#include <pybind11/pybind11.h>

namespace spconv::pytorch {

void define_int8(pybind11::module_& module);

}  // namespace spconv::pytorch
