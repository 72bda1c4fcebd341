#include "waiting.h"

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/accumulate.h>

#include "arguments.h"
#include "context.h"
#include "convolution.h"
#include "keep.h"
#include "objects.h"
#include "spconv/interop.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

using Sizes = const std::vector<int64_t>&;

// A weight from a kernel, or the reverse. A matrix is a kernel of one tap.
at::Tensor transposed(const at::Tensor& given, Sizes sizes, bool gives_weight, at::ScalarType type) {
  const int64_t taps = c10::multiply_integers(sizes);
  const bool is_matrix = given.dim() == 2 && taps == 1;
  TORCH_CHECK_VALUE(is_matrix || (given.dim() == 3 && given.size(gives_weight ? 0 : 1) == taps), "the kernel must be [",
                    taps, " taps, in_channels, out_channels], not ", given.sizes());
  check_has_memory(given);
  const DType dtype = dtype_of(given, "the kernel");
  const int in = c10::checked_convert<int>(given.size(gives_weight ? -2 : -1), "in_channels");
  const int out = c10::checked_convert<int>(given.size(gives_weight ? -1 : 0), "out_channels");
  const TorchContext context(given.device());
  const at::Tensor source = packed(given);
  at::Tensor result = gives_weight ? context.empty({out, taps, in}, type) : context.empty({taps, in, out}, type);
  if (gives_weight) {
    weight_from_kernel(context, {sizes, in, out}, source.const_data_ptr(), dtype, result.data_ptr(),
                       dtype_of(result, "features"));
  } else {
    kernel_from_weight(context, {sizes, in, out}, source.const_data_ptr(), result.data_ptr(), dtype);
  }
  return result;
}

at::Tensor differentiably_transposed(const at::Tensor& given, Sizes sizes, bool gives_weight);

struct TransposeKernel : torch::autograd::Function<TransposeKernel> {
  static at::Tensor forward(torch::autograd::AutogradContext* ctx, const at::Tensor& given, Sizes sizes,
                            bool gives_weight) {
    ctx->saved_data["sizes"] = sizes;
    ctx->saved_data["gives_weight"] = gives_weight;
    return transposed(given, sizes, gives_weight, given.scalar_type());
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* ctx,
                                                 const torch::autograd::variable_list& grads) {
    auto& saved = ctx->saved_data;
    return {differentiably_transposed(grads[0], saved["sizes"].toIntVector(), !saved["gives_weight"].toBool()), {}, {}};
  }
};

at::Tensor differentiably_transposed(const at::Tensor& given, Sizes sizes, bool gives_weight) {
  return needs_gradient(given)
             ? TransposeKernel::apply(given.dim() == 2 ? given.unsqueeze(0) : given, sizes, gives_weight)
             : transposed(given, sizes, gives_weight, given.scalar_type());
}

c10::Stream current_stream(const at::Tensor& tensor) {
  return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
}

// Immutable. A step that would fail does not join, so that its error comes from the layer at fault.
class Waiting {
 public:
  static std::optional<Waiting> of(const at::Tensor& x, const at::Tensor& kernel, Sizes sizes,
                                   std::shared_ptr<Rulebook> rulebook, bool inverse, bool allow_tf32) {
    if (at::GradMode::is_enabled() || x.requires_grad() || x.dim() != 2 || kernel.dim() < 2) return {};
    const int64_t rows = inverse ? rulebook->output_rows() : rulebook->input_rows();
    if (x.sizes() != at::IntArrayRef{rows, kernel.size(-2)} || x.device() != kernel.device() ||
        x.device() != torch_device(rulebook->device())) {
      return {};
    }
    const at::DeviceType device = x.device().type();
    const bool casts = at::autocast::is_autocast_enabled(device) && x.scalar_type() != at::kDouble;
    if (casts && x.scalar_type() != at::autocast::get_autocast_dtype(device)) return {};
    if (x.scalar_type() != kernel.scalar_type() && !(casts && kernel.scalar_type() == at::kFloat)) return {};
    return Waiting({std::move(rulebook), inverse, false, allow_tf32}, x,
                   transposed(kernel, sizes, true, x.scalar_type()));
  }

  std::optional<Waiting> with_norm(Norm norm, bool copies) const {
    if (at::GradMode::is_enabled() || norm_.running_mean.defined() || residual_.defined() ||
        !norm.running_mean.defined() || !norm.running_var.defined()) {
      return {};
    }
    Waiting next = *this;
    next.norm_ = std::move(norm);
    for (at::Tensor* vector :
         {&next.norm_.scale, &next.norm_.shift, &next.norm_.running_mean, &next.norm_.running_var}) {
      if (!vector->defined()) continue;
      if (vector->numel() != weight_.size(0) || vector->device() != x_.device()) return {};
      if (copies || vector->is_inference()) *vector = vector->clone();
    }
    next.versions_ = next.versions();
    return next;
  }

  std::optional<Waiting> with_residual(const at::Tensor& residual) const {
    const int64_t rows = layer_.inverse ? layer_.rulebook->input_rows() : layer_.rulebook->output_rows();
    if (residual_.defined() || residual.requires_grad() || residual.scalar_type() != x_.scalar_type() ||
        residual.device() != x_.device() || residual.sizes() != at::IntArrayRef{rows, weight_.size(0)}) {
      return {};
    }
    Waiting next = *this;
    next.residual_ = residual;
    return next;
  }

  at::Tensor run(bool relu) const {
    TORCH_CHECK(versions() == versions_,
                "a batch norm was changed before its result was read; read the result's features first");
    if (const c10::Stream now = current_stream(x_); now != stream_) {
      for (const at::Tensor& operand :
           {x_, weight_, residual_, norm_.scale, norm_.shift, norm_.running_mean, norm_.running_var}) {
        if (operand.defined()) operand.record_stream(now);
      }
    }
    const c10::InferenceMode mode(in_inference_mode_);
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Norm norm = norm_;
    norm.relu = relu;
    return conv_norm(layer_, x_, weight_, {}, norm, residual_);
  }

 private:
  Waiting(Layer layer, const at::Tensor& x, at::Tensor weight)
      : layer_(std::move(layer)), x_(x), weight_(std::move(weight)), stream_(current_stream(x)) {}

  // Grows when one of the norm's vectors is edited.
  int64_t versions() const {
    int64_t sum = 0;
    for (const at::Tensor* vector : {&norm_.scale, &norm_.shift, &norm_.running_mean, &norm_.running_var}) {
      if (vector->defined() && !vector->is_inference()) sum += vector->_version();
    }
    return sum;
  }

  Layer layer_;
  at::Tensor x_, weight_, residual_;
  Norm norm_{};
  int64_t versions_ = 0;
  c10::Stream stream_;
  bool in_inference_mode_ = c10::InferenceMode::is_enabled();
};

// Each layer calls one of these, and pybind11's dispatch and instances would cost several times what they do.
namespace lean {
struct WaitingObject {
  PyObject base;
  Waiting waiting;
};

PyTypeObject* waiting_type = nullptr;

const Waiting& held_by(PyObject* self) { return reinterpret_cast<WaitingObject*>(self)->waiting; }

PyObject* wrap(std::optional<Waiting> waiting) {
  if (!waiting) Py_RETURN_NONE;
  WaitingObject* object = PyObject_New(WaitingObject, waiting_type);
  if (object != nullptr) new (&object->waiting) Waiting(std::move(*waiting));
  return reinterpret_cast<PyObject*>(object);
}

void destroy(PyObject* self) {
  held_by(self).~Waiting();
  PyObject_Free(self);
  Py_DECREF(waiting_type);
}

// False if the dict lacks the name. None is an undefined tensor.
bool read_vector(PyObject* dict, PyObject* name, at::Tensor& vector) {
  PyObject* value = PyDict_Check(dict) ? PyDict_GetItemWithError(dict, name) : nullptr;
  if (value != nullptr && value != Py_None) vector = as_tensor(value, "a norm's vector");
  return value != nullptr;
}

using Arguments = PyObject* const*;

PyObject* of(PyObject* /*none*/, Arguments given) {
  return wrap(Waiting::of(as_tensor(given[0], "features"), as_tensor(given[1], "the kernel"),
                          py::cast<std::vector<int64_t>>(given[2]), py::cast<std::shared_ptr<Rulebook>>(given[3]),
                          as_flag(given[4]), as_flag(given[5])));
}

PyObject* with_norm(PyObject* self, Arguments given) {
  static PyObject* const names[] = {PyUnicode_InternFromString("weight"), PyUnicode_InternFromString("bias"),
                                    PyUnicode_InternFromString("running_mean"),
                                    PyUnicode_InternFromString("running_var")};
  Norm norm{};
  norm.epsilon = py::cast<double>(given[2]);
  const bool has_all = read_vector(given[0], names[0], norm.scale) && read_vector(given[0], names[1], norm.shift) &&
                       read_vector(given[1], names[2], norm.running_mean) &&
                       read_vector(given[1], names[3], norm.running_var);
  return wrap(has_all ? held_by(self).with_norm(std::move(norm), as_flag(given[3])) : std::nullopt);
}

PyObject* with_residual(PyObject* self, Arguments given) {
  return wrap(held_by(self).with_residual(as_tensor(given[0], "features")));
}

PyObject* run(PyObject* self, Arguments given) {
  const bool relu = as_flag(given[0]);
  const py::object alive = py::reinterpret_borrow<py::object>(self);
  return THPVariable_Wrap(without_gil([&] { return held_by(self).run(relu); }));
}

template <PyObject* (*kMethod)(PyObject*, Arguments), int kCount>
PyMethodDef method(const char* name, int flags = 0) {
  const auto enter = +[](PyObject* self, Arguments given, Py_ssize_t count) -> PyObject* {
    try {
      TORCH_CHECK_TYPE(count == kCount, "expected ", kCount, " arguments, got ", count);
      return kMethod(self, given);
    } catch (...) {
      return raise_in_python();
    }
  };
  return {name, entry(enter), METH_FASTCALL | flags, nullptr};
}

py::handle make_waiting_type() {
  static PyMethodDef methods[] = {method<of, 6>("of", METH_STATIC),
                                  method<with_norm, 4>("with_norm"),
                                  method<with_residual, 1>("with_residual"),
                                  method<run, 1>("run"),
                                  {}};
  PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {Py_tp_methods, methods}, {}};
  PyType_Spec spec{"spconv._C.Waiting", sizeof(WaitingObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  waiting_type = reinterpret_cast<PyTypeObject*>(type);
  return type;
}
}  // namespace lean
}  // namespace

void define_waiting(py::module_& module) {
  module.def(
      "weight_from_kernel",
      [](const at::Tensor& kernel, Sizes sizes) { return differentiably_transposed(kernel, sizes, true); },
      py::call_guard<py::gil_scoped_release>());
  module.attr("Waiting") = lean::make_waiting_type();
}

}  // namespace spconv::pytorch
