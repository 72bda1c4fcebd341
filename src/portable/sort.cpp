#include "portable/sort.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "portable/portable.h"

#ifdef __CUDACC__
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "runtime/launch.h"
#endif

namespace spconv::detail {
namespace {

#ifdef __CUDACC__
// CUB is called twice: for the size of its workspace, then to do the work.
template <class Call>
void with_workspace(const Context& context, Call&& call) {
  size_t bytes = 0;
  cuda::check(call(nullptr, bytes));
  cuda::check(call(context.allocate(std::max<size_t>(bytes, 1)).get(), bytes));
}
#endif

// One pass of a radix sort on the CPU.
void distribute(const uint64_t* keys, const int32_t* values, int64_t count, int shift, int bits, uint64_t* out_keys,
                int32_t* out_values) {
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  std::vector<int32_t> next(mask + 1);
  for (int64_t i = 0; i < count; ++i) ++next[(keys[i] >> shift) & mask];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (int64_t i = 0; i < count; ++i) {
    const int32_t target = next[(keys[i] >> shift) & mask]++;
    out_keys[target] = keys[i];
    out_values[target] = values[i];
  }
}

}  // namespace

void sort_pairs(const Context& context, Buffer<uint64_t>& keys, Buffer<int32_t>& values, int64_t count, int bits) {
  if (count == 0 || bits == 0) return;
  Buffer<uint64_t> other_keys(context, count);
  Buffer<int32_t> other_values(context, count);
#ifdef __CUDACC__
  if (context.is_cuda()) {
    cub::DoubleBuffer<uint64_t> key_pair(keys.on(context), other_keys.on(context));
    cub::DoubleBuffer<int32_t> value_pair(values.on(context), other_values.on(context));
    with_workspace(context, [&](void* workspace, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(workspace, bytes, key_pair, value_pair, static_cast<int>(count), 0, bits,
                                             context.stream());
    });
    if (key_pair.selector != 0) keys = other_keys;
    if (value_pair.selector != 0) values = other_values;
    return;
  }
#endif
  constexpr int kMaxDigitBits = 11;
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMaxDigitBits));
  for (int shift = 0; shift < bits; shift += digit_bits) {
    distribute(keys.on(context), values.on(context), count, shift, digit_bits, other_keys.on(context),
               other_values.on(context));
    std::swap(keys, other_keys);
    std::swap(values, other_values);
  }
}

void inclusive_sum([[maybe_unused]] const Context& context, int32_t* values, int64_t count) {
  if (count == 0) return;
#ifdef __CUDACC__
  if (context.is_cuda()) {
    return with_workspace(context, [&](void* workspace, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(workspace, bytes, values, values, static_cast<int>(count), context.stream());
    });
  }
#endif
  std::partial_sum(values, values + count, values);
}

}  // namespace spconv::detail
