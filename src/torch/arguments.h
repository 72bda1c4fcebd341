// Arguments and errors of the entries that do without pybind11's dispatch.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace spconv::pytorch {

inline const at::Tensor& as_tensor(pybind11::handle value, const char* name) {
  TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), name, " must be a tensor, not ", Py_TYPE(value.ptr())->tp_name);
  return THPVariable_Unpack(value.ptr());
}

inline bool as_flag(pybind11::handle value) {
  return pybind11::bool_(pybind11::reinterpret_borrow<pybind11::object>(value));
}

template <class Body>
at::Tensor without_gil(const Body& body) {
  const pybind11::gil_scoped_release release;
  return body();
}

// In a handler: throws again inside pybind11, so that the exception becomes the same Python error as anywhere else.
inline PyObject* raise_in_python() {
  const pybind11::cpp_function raise([error = std::current_exception()] { std::rethrow_exception(error); });
  return PyObject_CallNoArgs(raise.ptr());
}

}  // namespace spconv::pytorch
