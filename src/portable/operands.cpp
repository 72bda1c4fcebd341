#include "dataflow.h"
#include "portable/for_each.h"
#include "portable/scalar.h"

namespace spconv::detail {

namespace {
// Each call writes kRun adjacent input channels. Adjacent calls take whichever axis is adjacent in the source.
template <class T, int kRun>
struct PackWeight {
  Weight weight;
  int pitch;
  T* packed;

  SPCONV_HD void operator()(int64_t outer, int inner) const {
    const auto slow = static_cast<int>(static_cast<unsigned>(outer) / weight.taps);
    const auto tap = static_cast<int>(outer - slow * weight.taps);
    const int out = weight.transposed ? inner : slow;
    const int first = (weight.transposed ? slow : inner) * kRun;
    const int source_tap = weight.mirrored ? weight.taps - 1 - tap : tap;
    Pack<T, kRun> run;
    SPCONV_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int in = first + i;
      const int64_t source = weight.transposed ? (int64_t{in} * weight.taps + source_tap) * weight.out_channels + out
                                               : (int64_t{out} * weight.taps + source_tap) * weight.in_channels + in;
      run.values[i] = T(in < weight.in_channels ? load_as<Wide<T>>(weight.data, weight.dtype, source) : 0);
    }
    *reinterpret_cast<Pack<T, kRun>*>(packed + (int64_t{out} * weight.taps + tap) * pitch + first) = run;
  }

  void run(const Context& context) const {
    const int runs = pitch / kRun;
    for_each_cell(context, int64_t{weight.transposed ? runs : weight.out_channels} * weight.taps,
                  weight.transposed ? weight.out_channels : runs, *this);
  }
};

template <class Word>
struct CopyColumns {
  const Word* source;
  int source_width;
  Word* target;
  int target_width;

  SPCONV_HD void operator()(int64_t row, int column) const {
    target[row * target_width + column] = column < source_width ? source[row * source_width + column] : Word{};
  }
};
}  // namespace

Bytes pack_weight(const Context& context, const Weight& weight, DType dtype, int pitch) {
  if (weight.dtype == dtype && weight.in_channels == pitch && !weight.transposed && !weight.mirrored) {
    return borrowed(weight.data);
  }
  Bytes packed(context, int64_t{weight.out_channels} * weight.taps * pitch * size_of(dtype));
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kRun = 16 / sizeof(T);
    auto* target = reinterpret_cast<T*>(packed.on(context));
    pitch % kRun == 0 ? PackWeight<T, kRun>{weight, pitch, target}.run(context)
                      : PackWeight<T, 1>{weight, pitch, target}.run(context);
  });
  return packed;
}

void copy_columns(const Context& context, DType dtype, int64_t rows, const void* source, int source_width, void* target,
                  int target_width) {
  const auto copy = [&](auto word) {
    using Word = decltype(word);
    const auto words = [&](int width) { return width * size_of(dtype) / static_cast<int>(sizeof(Word)); };
    for_each_cell(context, rows, words(target_width),
                  CopyColumns<Word>{static_cast<const Word*>(source), words(source_width), static_cast<Word*>(target),
                                    words(target_width)});
  };
  (source_width | target_width) * size_of(dtype) % 8 == 0 ? copy(uint64_t{}) : copy(uint16_t{});
}

Bytes pad_columns(const Context& context, DType dtype, int64_t rows, const void* source, int width, int pitch) {
  if (width == pitch) return borrowed(source);
  Bytes padded(context, rows * pitch * size_of(dtype));
  copy_columns(context, dtype, rows, source, width, padded.on(context), pitch);
  return padded;
}

}  // namespace spconv::detail
