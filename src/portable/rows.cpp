#include "portable/rows.h"

#include "portable/affine.h"
#include "portable/for_each.h"

namespace spconv::detail {

namespace {
struct ApplyEpilogue {
  DType dtype;
  Rows rows;
  int channels;
  const void* x;
  Epilogue epilogue;
  void* y;

  SPCONV_HD void operator()(int64_t row, int channel) const {
    if (row >= rows.given()) return;
    const int64_t i = row * channels + channel;
    const Affine<float> affine = affine_of<float>(epilogue, channel);
    float value = load_as<float>(x, dtype, i) * affine.scale + affine.shift;
    if (epilogue.residual != nullptr) value += load_as<float>(epilogue.residual, dtype, i);
    store_as(y, dtype, i, epilogue.relu && value < 0 ? 0.0F : value);
  }
};

template <class Word>
struct PlaceColumns {
  Rows rows;
  const Word* source;
  int width;
  Word* target;
  int target_width;

  SPCONV_HD void operator()(int64_t row, int column) const {
    if (row < rows.given()) target[row * target_width + column] = source[row * width + column];
  }
};

struct WriteIntegers {
  static constexpr int kMost = 16;

  int32_t values[kMost];
  int32_t* target;

  SPCONV_HD void operator()(int64_t i) const { target[i] = values[i]; }
};
}  // namespace

void apply_epilogue(const Context& context, DType dtype, Rows rows, int channels, const void* x,
                    const Epilogue& epilogue, void* y) {
  for_each_cell(context, rows.capacity, channels, ApplyEpilogue{dtype, rows, channels, x, epilogue, y});
}

void place_bytes(const Context& context, Rows rows, const void* source, int width, void* target, int target_width,
                 int first) {
  const auto copy = [&](auto word) {
    using Word = decltype(word);
    const auto words = [&](int columns) { return columns / static_cast<int>(sizeof(Word)); };
    for_each_cell(context, rows.capacity, words(width),
                  PlaceColumns<Word>{rows, static_cast<const Word*>(source), words(width),
                                     static_cast<Word*>(target) + words(first), words(target_width)});
  };
  const int sizes = width | target_width | first;
  sizes % 16 == 0 ? copy(Pack<uint32_t, 4>{}) : sizes % 2 == 0 ? copy(uint16_t{}) : copy(uint8_t{});
}

void write_integers(const Context& context, const std::vector<int32_t>& values, int32_t* target) {
  for (size_t first = 0; first < values.size(); first += WriteIntegers::kMost) {
    const auto count = static_cast<int64_t>(std::min<size_t>(values.size() - first, WriteIntegers::kMost));
    WriteIntegers body{{}, target + first};
    std::copy_n(values.data() + first, count, body.values);
    for_each(context, count, body);
  }
}

}  // namespace spconv::detail
