#include "int8.h"

#include <torch/csrc/utils/pybind.h>

#include "context.h"
#include "overrides.h"
#include "record.h"
#include "spconv/int8.h"
#include "watchers.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

using at::Tensor;
using Optional = const std::optional<Tensor>&;

constexpr int kPiece = 16;

void check_int8(const Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kChar, name, " must be torch.int8, not ", dtype_name(tensor));
}

void check_packed(const Tensor& weight) {
  check_int8(weight, "the weight");
  TORCH_CHECK_VALUE(weight.dim() == 4 && weight.size(3) == kPiece, "the weight must come from int8_pack");
}

Tensor pack(const Tensor& weight) {
  check_int8(weight, "the weight");
  TORCH_CHECK_VALUE(weight.dim() == 3 && weight.size(0) % kPiece == 0 && weight.size(2) % kPiece == 0,
                    "an int8 weight must be [out_channels, taps, in_channels] with channels in multiples of ", kPiece,
                    ", not ", weight.sizes());
  return weight.clone(at::MemoryFormat::Contiguous).unflatten(2, {weight.size(2) / kPiece, kPiece});
}

Tensor unpack(const Tensor& weight) {
  check_packed(weight);
  return weight.flatten(2).clone();
}

// The tensor as the core takes it.
Tensor checked(const Tensor& tensor, const char* name, at::ScalarType type, at::IntArrayRef sizes, const Tensor& x) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == type, name, " must be ", dtype_name(x.new_empty({0}, type)), ", not ",
                   dtype_name(tensor));
  TORCH_CHECK_VALUE(tensor.sizes() == sizes, name, " must be ", sizes, ", not ", tensor.sizes());
  TORCH_CHECK_VALUE(tensor.device() == x.device(), "features are on ", x.device(), ", but ", name, " is on ",
                    tensor.device());
  return packed(tensor);
}

Tensor int8_conv(const Tensor& features, float input_scale, const Tensor& weight, const Tensor& weight_scale,
                 Optional bias, const Rulebook& rulebook, bool inverse, Optional residual,
                 std::optional<float> residual_scale, bool relu, std::optional<float> output_scale,
                 const Tensor& like) {
  SPCONV_RECORD("int8_conv");
  check_int8(features, "features");
  check_packed(weight);
  Convolution conv;
  conv.rulebook = &rulebook;
  conv.inverse = inverse;
  conv.in_channels = c10::checked_convert<int>(weight.size(2) * kPiece, "in_channels");
  conv.out_channels = c10::checked_convert<int>(weight.size(0), "out_channels");
  conv.dtype = dtype_of(like, "the layer's dtype");
  apply_overrides(conv);
  check_features(features, conv.x_rows(), rulebook.device());
  TORCH_CHECK_VALUE(features.size(1) == conv.in_channels, "features have ", features.size(1),
                    " channels, but the layer expects ", conv.in_channels);
  TORCH_CHECK_VALUE(residual || !residual_scale, "there is a residual_scale, but no residual");

  const auto type_with = [&](std::optional<float> scale) { return scale ? at::kChar : like.scalar_type(); };
  const int64_t shape[] = {conv.y_rows(), conv.out_channels};
  const Tensor weights =
      checked(weight, "the weight", at::kChar, {weight.size(0), rulebook.taps(), weight.size(2), kPiece}, features);
  const Tensor scales = checked(weight_scale, "weight_scale", at::kFloat, shape[1], features);
  const Tensor shifts = bias ? checked(*bias, "the bias", at::kFloat, shape[1], features) : Tensor();
  const Tensor addend =
      residual ? checked(*residual, "the residual", type_with(residual_scale), shape, features) : Tensor();

  const TorchContext context(features.device());
  Tensor y = context.empty(shape, type_with(output_scale));
  const CountedProduct counted("spconv.conv", context, conv);
  convolve_int8(context, conv, packed(features).const_data_ptr<int8_t>(), weights.const_data_ptr<int8_t>(),
                y.data_ptr(),
                {input_scale, scales.const_data_ptr<float>(), bias ? shifts.const_data_ptr<float>() : nullptr,
                 residual ? addend.const_data_ptr() : nullptr, residual_scale, relu, output_scale});
  return y;
}

Quantization describe(const Context& context, const Tensor& features, DType dtype, float scale, const Sites* sites) {
  TORCH_CHECK_VALUE(features.dim() == 2, "features must be [rows, channels], not ", features.sizes());
  if (sites != nullptr) check_features(features, sites->rows(), sites->device());
  return {features.size(0), c10::checked_convert<int>(features.size(1), "channels"), dtype, scale,
          sites != nullptr ? sites->count().on(context) : nullptr};
}

Tensor int8_quantize(const Tensor& features, float scale, const Sites* sites) {
  SPCONV_RECORD("int8_quantize");
  const TorchContext context(features.device());
  const Quantization matrix = describe(context, features, dtype_of(features, "features"), scale, sites);
  Tensor y = context.empty(features.sizes(), at::kChar);
  quantize(context, matrix, packed(features).const_data_ptr(), y.data_ptr<int8_t>());
  return y;
}

Tensor int8_dequantize(const Tensor& features, float scale, const Tensor& like, const Sites* sites) {
  SPCONV_RECORD("int8_dequantize");
  check_int8(features, "features");
  const TorchContext context(features.device());
  const Quantization matrix = describe(context, features, dtype_of(like, "the result"), scale, sites);
  Tensor y = context.empty(features.sizes(), like.scalar_type());
  dequantize(context, matrix, packed(features).const_data_ptr<int8_t>(), y.data_ptr());
  return y;
}
}  // namespace

void define_int8(py::module_& module) {
  using py::literals::operator""_a;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("int8_pack", &pack);
  module.def("int8_unpack", &unpack);
  module.def("int8_conv", &int8_conv, "features"_a, "input_scale"_a, "packed"_a, "weight_scale"_a, "bias"_a,
             "rulebook"_a.none(false), "inverse"_a, "residual"_a, "residual_scale"_a, "relu"_a, "output_scale"_a,
             "like"_a, without_gil);
  module.def("int8_quantize", &int8_quantize, "features"_a, "scale"_a, "sites"_a = nullptr, without_gil);
  module.def("int8_dequantize", &int8_dequantize, "features"_a, "scale"_a, "like"_a, "sites"_a = nullptr, without_gil);
}

}  // namespace spconv::pytorch
