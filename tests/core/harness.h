// Runs a test on each device, and moves arrays to and from it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "bytes.h"
#include "device.h"
#include "portable/scalar.h"
#include "spconv/context.h"

#ifdef SPCONV_CUDA
#include <cuda_runtime_api.h>
#endif

namespace spconv::test {

using Values = std::vector<double>;

constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

class OnDevice : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!context.is_cuda()) return;
#ifdef SPCONV_CUDA
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU: " << cudaGetErrorString(status);
#else
    GTEST_SKIP() << "built without CUDA";
#endif
  }

  // Runs the body as it is, and on a GPU also as a T4, an A100, an RTX 3090, an Orin Nano and an RTX 5090.
  template <class Body>
  void as_each_gpu(const Body& body) {
    body();
#ifdef SPCONV_CUDA
    if (!context.is_cuda()) return;
    const std::shared_ptr<void> restore(nullptr, [](void*) { cuda::describe_devices({}); });
    for (const cuda::Device& gpu : {cuda::Device{75, false, 40, 64 << 10},
                                    {80, false, 108, 163 << 10},
                                    {86, false, 82, 99 << 10},
                                    {87, false, 8, 163 << 10},
                                    { 120,
                                      false,
                                      170,
                                      99 << 10 }}) {
      SCOPED_TRACE(testing::Message() << "as a GPU of compute capability " << gpu.capability);
      cuda::describe_devices(gpu);
      body();
    }
#endif
  }

  template <class T>
  Buffer<T> upload(const std::vector<T>& values) const {
    Buffer<T> buffer(context, static_cast<int64_t>(values.size()));
    if (!context.is_cuda()) std::copy(values.begin(), values.end(), buffer.on(context));
#ifdef SPCONV_CUDA
    if (context.is_cuda() && !values.empty()) {
      EXPECT_EQ(cudaMemcpy(buffer.on(context), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
                cudaSuccess);
    }
#endif
    return buffer;
  }

  template <class T>
  std::vector<T> download(const T* data, int64_t count) const {
    std::vector<T> values(count);
    if (count > 0) detail::copy_to_host(context, values.data(), data, count * sizeof(T));
    return values;
  }

  // Numbers on the device, in a dtype chosen at run time.
  struct Array {
    Buffer<char> memory;
    void* data;
    DType dtype;
    int64_t size;
  };

  Array array_of(const Values& values, DType dtype) const {
    const auto size = static_cast<int64_t>(values.size());
    std::vector<char> bytes(size * size_of(dtype));
    for (int64_t i = 0; i < size; ++i) detail::store_as(bytes.data(), dtype, i, values[i]);
    const Buffer<char> memory = upload(bytes);
    return {memory, memory.on(context), dtype, size};
  }

  // Room for a result, full of NaN so that an element left unwritten shows.
  Array blank(int64_t size, DType dtype) const { return array_of(Values(size, NAN), dtype); }

  Values values_of(const Array& array) const {
    const std::vector<char> bytes = download(array.memory.on(context), array.size * size_of(array.dtype));
    Values values(array.size);
    for (int64_t i = 0; i < array.size; ++i) values[i] = detail::load_as<double>(bytes.data(), array.dtype, i);
    return values;
  }

  // Passes if the array holds `expected` rounded to its dtype, to within `tolerance`.
  testing::AssertionResult holds(const Array& array, Values expected, double tolerance = 0) const {
    const Values actual = values_of(array);
    if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
    if (tolerance == 0) expected = values_of(array_of(expected, array.dtype));
    for (size_t i = 0; i < actual.size(); ++i) {
      const bool is_same = actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]));
      if (is_same || std::abs(actual[i] - expected[i]) <= tolerance) continue;
      return testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
    return testing::AssertionSuccess();
  }

  int64_t integer(int64_t low, int64_t high) { return std::uniform_int_distribution<int64_t>(low, high)(random); }

  // Small integers, which every dtype holds and whose sums are exact in any order: results can be compared for
  // equality.
  Values integers(int64_t count) {
    Values values(count);
    for (double& value : values) value = static_cast<double>(integer(-3, 3));
    return values;
  }

  const Context context{GetParam()};
  std::mt19937_64 random{1};
};

// The gap between 1 and the next number.
inline double epsilon_of(DType dtype) {
  return dtype == DType::kFloat16    ? 0x1p-10
         : dtype == DType::kBFloat16 ? 0x1p-7
         : size_of(dtype) == 4       ? 0x1p-23
                                     : 0x1p-52;
}

// The message of the std::invalid_argument that the call throws.
template <class Call>
std::string refusal(Call&& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "nothing was refused";
}

inline std::string device_name(const testing::TestParamInfo<int>& info) {
  return info.param == Context::kCpu ? "cpu" : "cuda";
}

#define EXPECT_REFUSED(words, ...) EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal([&] { __VA_ARGS__; }))

#define SPCONV_ON_EACH_DEVICE(Suite) INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(Context::kCpu, 0), device_name)

}  // namespace spconv::test
