// Groups that are wide enough for a matrix product: each is copied out and run as a layer of its own.
#include <algorithm>

#include "bytes.h"
#include "dataflow.h"
#include "portable/for_each.h"
#include "portable/scalar.h"

namespace spconv::detail {

namespace {
template <class Word>
struct CopyLines {
  const std::byte* source;
  int64_t source_pitch;
  std::byte* target;
  int64_t target_pitch;

  SPCONV_HD void operator()(int64_t line, int word) const {
    reinterpret_cast<Word*>(target + line * target_pitch)[word] =
        reinterpret_cast<const Word*>(source + line * source_pitch)[word];
  }
};

// Some of the columns of an array [rows, pitch].
struct Columns {
  DType dtype;
  int64_t rows;
  int pitch, first, width;

  Bytes allocate(const Context& context) const { return {context, rows * bytes(width)}; }

  // Copies only if it must.
  Bytes read(const Context& context, const void* array) const {
    if (array == nullptr || width == pitch) return borrowed(array);
    Bytes part = allocate(context);
    copy(context, static_cast<const std::byte*>(array) + bytes(first), pitch, part.on(context), width);
    return part;
  }

  void write(const Context& context, const Bytes& part, void* array) const {
    copy(context, part.on(context), width, static_cast<std::byte*>(array) + bytes(first), pitch);
  }

  int bytes(int columns) const { return columns * size_of(dtype); }

  void copy(const Context& context, const std::byte* source, int source_pitch, std::byte* target,
            int target_pitch) const {
    const auto run = [&](auto word) {
      for_each_cell(context, rows, bytes(width) / static_cast<int>(sizeof(word)),
                    CopyLines<decltype(word)>{source, bytes(source_pitch), target, bytes(target_pitch)});
    };
    bytes(pitch | first | width) % 16 == 0 ? run(Pack<uint32_t, 4>{}) : run(uint16_t{});
  }
};

// From the gradient of a bundle's full weight [out, taps, bundle_in], keeps what lies within a group.
struct KeepGroups {
  const void* full;
  DType dtype;
  int taps, bundle_in, group_in, group_out;
  void* weight_grad;

  SPCONV_HD void operator()(int64_t line, int in) const {
    const int64_t source = line * bundle_in + line / taps / group_out * group_in + in;
    store_as(weight_grad, dtype, line * group_in + in, load_as<double>(full, dtype, source));
  }
};
}  // namespace

void group_by_group(const Context& context, const Convolution& conv, const Product& product) {
  const Weight& weight = product.weight;
  const int in = weight.in_channels / weight.groups;
  const int out = weight.out_channels / weight.groups;
  const int64_t weight_bytes = int64_t{out} * weight.taps * in * size_of(weight.dtype);
  for (int group = 0; group < weight.groups; ++group) {
    const Columns inputs{conv.dtype, product.table.source_rows(), weight.in_channels, group * in, in};
    const Columns outputs{conv.dtype, product.table.rows(), weight.out_channels, group * out, out};
    const Bytes x = inputs.read(context, product.x);
    const Bytes residual = outputs.read(context, product.epilogue.residual);
    const Bytes y = outputs.allocate(context);

    Bytes own_weight = borrowed(static_cast<const std::byte*>(weight.data) + group * weight_bytes);
    if (group * weight_bytes % 16 != 0) {
      const Bytes aligned(context, weight_bytes);
      copy_bytes(context, aligned.on(context), own_weight.on(context), weight_bytes);
      own_weight = aligned;
    }
    Epilogue epilogue = product.epilogue;
    epilogue.residual = residual.on(context);
    for (ChannelVector* vector :
         {&epilogue.bias, &epilogue.mean, &epilogue.variance, &epilogue.scale, &epilogue.shift}) {
      if (vector->data == nullptr) continue;
      vector->data = static_cast<const std::byte*>(vector->data) + int64_t{outputs.first} * size_of(vector->dtype);
    }
    const Weight own{own_weight.on(context), weight.dtype, out, weight.taps, in, weight.transposed, weight.mirrored};
    multiply(context, conv, {product.table, x.on(context), own, y.on(context), epilogue});
    outputs.write(context, y, product.y);
  }
}

void bundle_by_bundle(const Context& context, const Convolution& conv, const WeightProduct& product, int bundle) {
  const int in = conv.in_channels / conv.groups;
  const int out = conv.out_channels / conv.groups;
  const int taps = conv.rulebook->taps();
  for (int first = 0; first < conv.groups; first += bundle) {
    const int groups = std::min(bundle, conv.groups - first);
    Convolution part = conv;
    part.in_channels = groups * in;
    part.out_channels = groups * out;
    part.groups = 1;
    const Columns inputs{conv.dtype, conv.x_rows(), conv.in_channels, first * in, part.in_channels};
    const Columns outputs{conv.dtype, conv.y_rows(), conv.out_channels, first * out, part.out_channels};
    const Bytes x = inputs.read(context, product.x);
    const Bytes y_grad = outputs.read(context, product.y_grad);
    const int64_t lines = int64_t{part.out_channels} * taps;
    const Bytes full(context, lines * part.in_channels * size_of(conv.weight_dtype));
    weight_gradient(context, part, x.on(context), y_grad.on(context), full.on(context));
    const int64_t offset = int64_t{outputs.first} * taps * in * size_of(conv.weight_dtype);
    for_each_cell(context, lines, in,
                  KeepGroups{full.on(context), conv.weight_dtype, taps, part.in_channels, in, out,
                             static_cast<std::byte*>(product.weight_grad) + offset});
  }
}

}  // namespace spconv::detail
