#include "spconv/context.h"

#include <cstring>
#include <new>

#include "bytes.h"
#include "cuda_entry.h"
#include "require.h"

namespace spconv {

namespace {
template <class T>
void plain_gemm(const Gemm& gemm) {
  const auto* a = static_cast<const T*>(gemm.a);
  const auto* b = static_cast<const T*>(gemm.b);
  for (int64_t i = 0; i < gemm.m; ++i) {
    for (int64_t j = 0; j < gemm.n; ++j) {
      T sum = 0;
      for (int64_t k = 0; k < gemm.k; ++k) {
        sum += (gemm.a_transposed ? a[k * gemm.a_pitch + i] : a[i * gemm.a_pitch + k]) *
               (gemm.b_transposed ? b[j * gemm.b_pitch + k] : b[k * gemm.b_pitch + j]);
      }
      static_cast<T*>(gemm.c)[i * gemm.c_pitch + j] = sum;
    }
  }
}
}  // namespace

std::shared_ptr<void> Context::allocate(size_t bytes) const {
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) return cuda::allocate(*this, bytes);
  }
  detail::require(!is_cuda(), "spconv was built without CUDA");
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}

void Context::record_use([[maybe_unused]] const std::shared_ptr<void>& memory) const {
  if constexpr (cuda::kBuilt) cuda::record_use(*this, memory);
}

void Context::parallel_for(int64_t count, int64_t /*grain*/, const std::function<void(int64_t, int64_t)>& body) const {
  body(0, count);
}

void Context::cpu_gemm(const Gemm& gemm) const {
  gemm.dtype == DType::kFloat64 ? plain_gemm<double>(gemm) : plain_gemm<float>(gemm);
}

cublasContext* Context::blas() const {
  if constexpr (cuda::kBuilt) return cuda::thread_blas(*this);
  return nullptr;
}

namespace detail {

void wait_for_stream([[maybe_unused]] const Context& context, [[maybe_unused]] Stream other) {
  if constexpr (cuda::kBuilt) cuda::wait_for_stream(context, other);
}

void fill_bytes([[maybe_unused]] const Context& context, void* target, int value, size_t bytes) {
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::fill_bytes(context, target, value, bytes);
  }
  std::memset(target, value, bytes);
}

void copy_bytes([[maybe_unused]] const Context& context, void* target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::copy_bytes(context, target, source, bytes);
  }
  std::memcpy(target, source, bytes);
}

void synchronize([[maybe_unused]] const Context& context) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) cuda::synchronize(context);
  }
}

void copy_to_host(const Context& context, void* target, const void* source, size_t bytes) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::copy_to_host(context, target, source, bytes);
  }
  copy_bytes(context, target, source, bytes);
}

}  // namespace detail
}  // namespace spconv
