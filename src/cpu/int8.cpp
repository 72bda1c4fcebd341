// int8 on the CPU, which is there to check what a GPU gives. A block of rows takes the taps in turn.
#include <algorithm>
#include <vector>

#include "int8_layer.h"

namespace spconv::cpu {

using namespace detail;

namespace {
constexpr int kBlockRows = 64;
constexpr int kRun = 4;  // output channels that are summed together, and that fill a word

// In 16 bits, the compiler finds instructions that multiply and add pairs.
void add_products(const int16_t* x, const int16_t* weight, int in_channels, int out_channels, int32_t* sums) {
  for (int out = 0; out < out_channels; out += kRun, weight += kRun * in_channels) {
    int32_t run[kRun] = {};
    for (int in = 0; in < in_channels; ++in) {
      for (int i = 0; i < kRun; ++i) run[i] += x[in] * weight[i * in_channels + in];
    }
    for (int i = 0; i < kRun; ++i) sums[out + i] += run[i];
  }
}

void finish(const Product& product, const Int8Scales& scales, const std::vector<Affine<float>>& affines,
            const int32_t* sums, int64_t row) {
  const Epilogue& epilogue = product.epilogue;
  const int channels = product.weight.out_channels;
  for (int first = 0; first < channels; first += kRun) {
    const int64_t place = row * channels + first;
    float values[kRun];
    for (int i = 0; i < kRun; ++i) {
      float value = scaled_sum(sums[first + i], affines[first + i].scale, affines[first + i].shift);
      if (const void* residual = epilogue.residual) {
        value = scales.residual != 0
                    ? with_residual(value, static_cast<const int8_t*>(residual)[place + i], scales.residual)
                    : value + load_as<float>(residual, scales.dtype, place + i);
      }
      values[i] = epilogue.relu ? at_least(value, 0) : value;
    }
    if (scales.output_reciprocal != 0) {
      const uint32_t word = quantized(values, scales.output_reciprocal);
      std::memcpy(static_cast<int8_t*>(product.y) + place, &word, sizeof(word));
    } else {
      for (int i = 0; i < kRun; ++i) store_as(product.y, scales.dtype, place + i, values[i]);
    }
  }
}
}  // namespace

void multiply_int8(const Context& context, const Product& product, const Int8Scales& scales) {
  const Table& table = product.table;
  const int in = product.weight.in_channels;
  const int out = product.weight.out_channels;
  const int taps = table.taps();
  const Buffer<int32_t> held_entries = table.entries_for_now(context);
  const int32_t* const entries = held_entries.on(context);
  const int64_t rows = Rows{table.rows(), table.count().on(context)}.in_use();

  std::vector<int16_t> weight(int64_t{taps} * out * in);  // tap by tap
  for (int64_t line = 0; line < int64_t{out} * taps; ++line) {
    std::copy_n(static_cast<const int8_t*>(product.weight.data) + line * in, in,
                weight.data() + (line % taps * out + line / taps) * in);
  }
  std::vector<Affine<float>> affines(out);
  for (int channel = 0; channel < out; ++channel) {
    affines[channel] = affine_of<float>(product.epilogue, channel);
    affines[channel].scale *= scales.input;
  }

  context.parallel_for(ceil_div(rows, kBlockRows), 1, [&](int64_t begin, int64_t end) {
    std::vector<int32_t> sums;
    std::vector<int16_t> x(in);
    for (int64_t first = begin * kBlockRows; first < end * kBlockRows; first += kBlockRows) {
      const int64_t count = std::min<int64_t>(kBlockRows, rows - first);
      sums.assign(count * out, 0);
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t i = 0; i < count; ++i) {
          const int64_t source = entries[tap * table.pitch() + first + i];
          if (source < 0) continue;
          std::copy_n(static_cast<const int8_t*>(product.x) + source * in, in, x.data());
          add_products(x.data(), weight.data() + tap * out * in, in, out, sums.data() + i * out);
        }
      }
      for (int64_t i = 0; i < count; ++i) finish(product, scales, affines, sums.data() + i * out, first + i);
    }
  });
}

}  // namespace spconv::cpu
