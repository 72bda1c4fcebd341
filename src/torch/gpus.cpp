#include "gpus.h"

#include <pybind11/stl.h>

#include "../device.h"

namespace spconv::pytorch {

void define_gpus([[maybe_unused]] pybind11::module_& module) {
#ifdef SPCONV_CUDA
  using cuda::Device;
  pybind11::class_<Device>(module, "Gpu")
      .def(pybind11::init<int, bool, int, int>())
      .def_readonly("capability", &Device::capability)
      .def_readonly("has_wgmma", &Device::has_wgmma)
      .def_readonly("multiprocessors", &Device::multiprocessors)
      .def_readonly("shared_bytes", &Device::shared_bytes);
  module.def("gpu", [](int device) { return cuda::device_of(Context(device)); });
  module.def("describe_gpus", &cuda::describe_devices);
#endif
}

}  // namespace spconv::pytorch
