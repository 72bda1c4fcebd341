// The bindings of spconv/onto.h and spconv/interop.h. _C.pyi documents them.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace spconv::pytorch {

void define_onto_and_interop(pybind11::module_& module);

}  // namespace spconv::pytorch
