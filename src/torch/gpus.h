#pragma once

#include <pybind11/pybind11.h>

namespace spconv::pytorch {

// Lets tests read and replace the description of a GPU.
void define_gpus(pybind11::module_& module);

}  // namespace spconv::pytorch
