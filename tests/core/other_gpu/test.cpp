#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <string>

#include "spconv/sites.h"

TEST(ABuildForAnotherGpu, NamesThisGpuAndItsTargets) {
  cudaDeviceProp gpu{};
  if (cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) GTEST_SKIP() << "no GPU";
  if (gpu.major == 7) GTEST_SKIP() << "this is the GPU that it was built for";
  try {
    const spconv::Sites sites(spconv::Context(0), nullptr, spconv::IndexType::kInt32, 0, {1, {8}});
    FAIL() << "no error";
  } catch (const std::runtime_error& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find(gpu.name), std::string::npos) << message;
    EXPECT_NE(message.find("it was built for"), std::string::npos) << message;
  }
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}
