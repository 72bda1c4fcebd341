#include "spconv/int8.h"

#include "cuda_entry.h"
#include "int8_layer.h"
#include "require.h"

namespace spconv {

using namespace detail;

void detail::require_scale(const char* name, float scale) {
  require(scale > 0 && std::isnormal(scale) && std::isnormal(1 / scale), name, " is ", scale,
          ", but a scale must be from 2^-126 to 2^126");
}

void detail::require_int8_shape(int in_channels, int taps, int out_channels) {
  constexpr int kMostChannels = 1 << 15;
  constexpr int kMostProducts = INT32_MAX / (128 * 128);
  for (const int channels : {in_channels, out_channels}) {
    require(channels > 0 && channels <= kMostChannels && channels % kInt8Channels == 0,
            "the channels of an int8 convolution must be a multiple of ", kInt8Channels, ", up to ", kMostChannels,
            ", not ", channels);
  }
  require(int64_t{taps} * in_channels <= kMostProducts, "an int8 convolution of ", taps, " taps and ", in_channels,
          " channels could overflow its int32 sums: their product may be up to ", kMostProducts);
}

void convolve_int8(const Context& context, const Convolution& conv, const int8_t* x, const int8_t* weight, void* y,
                   const Int8Epilogue& epilogue) {
  require(conv.rulebook != nullptr, "the convolution has no rulebook");
  const Rulebook& rulebook = *conv.rulebook;
  require(rulebook.device() == context.device(), "the rulebook is on device ", rulebook.device(), ", the context on ",
          context.device());
  require_int8_shape(conv.in_channels, rulebook.taps(), conv.out_channels);
  require(conv.groups == 1, "an int8 convolution cannot have groups");
  require(!conv.weight_is_transposed, "an int8 convolution cannot take a transposed weight");
  require(!conv.inverse || rulebook.submanifold().centre < 0,
          "an int8 convolution cannot be the inverse of a submanifold one");
  require(conv.dtype != DType::kFloat64, "an int8 convolution cannot add or give fp64");
  require_aligned_array("x", x, conv.x_rows());
  require_aligned_array("weight", weight, 1);
  require_aligned_array("y", y, conv.y_rows());
  require_aligned_array("residual", epilogue.residual, 0);
  require_array("weight_scale", epilogue.weight_scale, 1);
  require_scale("input_scale", epilogue.input_scale);
  if (epilogue.residual_scale) require_scale("residual_scale", *epilogue.residual_scale);
  if (epilogue.output_scale) require_scale("output_scale", *epilogue.output_scale);
  if (conv.y_rows() == 0) return;

  Epilogue parts;
  parts.scale.data = epilogue.weight_scale;
  parts.shift.data = epilogue.bias;
  parts.residual = epilogue.residual;
  parts.relu = epilogue.relu;
  const Int8Scales scales{epilogue.input_scale, epilogue.residual_scale.value_or(0),
                          epilogue.output_scale ? 1 / *epilogue.output_scale : 0, conv.dtype};
  const Product product{conv.inverse ? rulebook.reverse_table(context) : rulebook.table(), x,
                        Weight{weight, conv.dtype, conv.out_channels, rulebook.taps(), conv.in_channels, false, false},
                        y, parts};
  const int y_size = epilogue.output_scale ? 1 : size_of(conv.dtype);
  const int residual_size = epilogue.residual_scale ? 1 : size_of(conv.dtype);
  for_each_slab(context, conv, product, y_size, residual_size,
                [&]([[maybe_unused]] const Convolution& part, const Product& slab) {
                  if constexpr (cuda::kBuilt) {
                    if (context.is_cuda()) return cuda::multiply_int8(context, part, slab, scales);
                  }
                  cpu::multiply_int8(context, slab, scales);
                });
}

}  // namespace spconv
