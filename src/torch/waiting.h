// Convolutions that wait for the steps which can join their kernel. pytorch/_interop/features.py says why.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace spconv::pytorch {

void define_waiting(pybind11::module_& module);

}  // namespace spconv::pytorch
