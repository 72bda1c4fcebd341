#include "context.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <c10/core/CPUAllocator.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef SPCONV_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace spconv::pytorch {

namespace {
Context context_for(at::Device device) {
  if (device.is_cpu()) return Context();
  TORCH_CHECK_VALUE(device.is_cuda(), "spconv runs on the CPU and on CUDA, not on ", device);
#ifdef SPCONV_CUDA
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
  return Context(stream.device_index(), stream.stream());
#else
  TORCH_CHECK_VALUE(false, "the tensor is on ", device, ", but spconv was built without CUDA; reinstall it with nvcc");
#endif
}

c10::Allocator* allocator_for([[maybe_unused]] const Context& context) {
#ifdef SPCONV_CUDA
  if (context.is_cuda()) return c10::cuda::CUDACachingAllocator::get();
#endif
  return c10::GetCPUAllocator();
}

// PyTorch's CPU allocator keeps nothing, so a large array is often new to the process. Huge pages cost a tenth as much
// to fault in and to free, and gathers miss the TLB less. It is only advice, which the system may refuse.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

struct Owner {
  c10::DataPtr memory;
  void operator()(void* /*address*/) { memory.clear(); }
};

std::shared_ptr<void> allocate_on_current_stream(const Context& context, size_t bytes) {
  c10::DataPtr memory = allocator_for(context)->allocate(bytes);
  void* address = memory.get();
  if (!context.is_cuda()) prefer_huge_pages(address, bytes);
  return {address, Owner{std::move(memory)}};
}

thread_local Stream sites_stream = nullptr;
// What both streams of a graph use. The cudaMallocAsync allocator would free it on a third, which never rejoins them.
thread_local std::vector<std::shared_ptr<void>> shared_by_streams;

#ifdef SPCONV_CUDA
// It reads only memory of its own, so it has no use to record.
class SitesContext final : public Context {
 public:
  using Context::Context;

  std::shared_ptr<void> allocate(size_t bytes) const override {
    const c10::cuda::CUDAStreamGuard guard(
        c10::cuda::getStreamFromExternal(stream(), static_cast<c10::DeviceIndex>(device())));
    return allocate_on_current_stream(*this, bytes);
  }
};
#endif
}  // namespace

void set_sites_stream(Stream stream) {
  sites_stream = stream;
  shared_by_streams.clear();
}

TorchContext::TorchContext(at::Device device) : Context(context_for(device)), guard_(device) {
#ifdef SPCONV_CUDA
  if (sites_stream != nullptr && is_cuda()) {
    for_sites_ = std::make_unique<SitesContext>(this->device(), sites_stream);
    return;
  }
  // A layer whose rulebook exists waits for nothing, so a graph would take it, and freeze that rulebook in. The
  // default stream cannot be captured.
  TORCH_CHECK(
      stream() == nullptr || c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None,
      "spconv layers cannot be captured in a CUDA graph this way: a replay would not see new coordinates. Use "
      "spconv.pytorch.capture");
#endif
}

std::shared_ptr<void> TorchContext::allocate(size_t bytes) const { return allocate_on_current_stream(*this, bytes); }

void TorchContext::record_use([[maybe_unused]] const std::shared_ptr<void>& memory) const {
#ifdef SPCONV_CUDA
  if (for_sites_) {
    shared_by_streams.push_back(memory);
  } else if (const Owner* owner = std::get_deleter<Owner>(memory)) {
    c10::cuda::CUDACachingAllocator::recordStream(owner->memory, c10::cuda::getCurrentCUDAStream());
  }
#endif
}

void TorchContext::parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) const {
  at::parallel_for(0, count, grain, body);
}

void TorchContext::cpu_gemm(const Gemm& gemm) const {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const auto matrix = [&](const void* data, int64_t rows, int64_t columns, int64_t pitch, bool transposed) {
    return at::from_blob(const_cast<void*>(data), {rows, columns}, {transposed ? 1 : pitch, transposed ? pitch : 1},
                         gemm.dtype == DType::kFloat64 ? at::kDouble : at::kFloat);
  };
  at::Tensor c = matrix(gemm.c, gemm.m, gemm.n, gemm.c_pitch, false);
  at::mm_out(c, matrix(gemm.a, gemm.m, gemm.k, gemm.a_pitch, gemm.a_transposed),
             matrix(gemm.b, gemm.k, gemm.n, gemm.b_pitch, gemm.b_transposed));
}

cublasContext* TorchContext::blas() const {
#ifdef SPCONV_CUDA
  return at::cuda::getCurrentCUDABlasHandle();
#else
  return nullptr;
#endif
}

at::Tensor TorchContext::empty(at::IntArrayRef sizes, at::ScalarType type) const {
  const c10::DispatchKeySet keys(is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::empty_generic(sizes, allocator_for(*this), keys, type, std::nullopt);
  if (!is_cuda()) prefer_huge_pages(tensor.data_ptr(), tensor.nbytes());
  return tensor;
}

at::Device torch_device(int device) {
  return device == Context::kCpu ? at::Device(at::kCPU) : at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device));
}

DType dtype_of(const at::Tensor& tensor, const char* name) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    default:
      TORCH_CHECK_TYPE(false, name, " must be float16, bfloat16, float32 or float64, not ", dtype_name(tensor));
  }
}

// As Python spells it. PyTorch 2.4 does not export c10::getDtypeNames.
std::string dtype_name(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  const size_t bits = 8 * c10::elementSize(type);
  if (type == at::kBool) return "torch.bool";
  if (type == at::kBFloat16) return "torch.bfloat16";
  if (c10::isFloatingType(type)) return c10::str("torch.float", bits);
  if (c10::isComplexType(type)) return c10::str("torch.complex", bits);
  if (c10::isIntegralType(type, false)) return c10::str(c10::isSignedType(type) ? "torch.int" : "torch.uint", bits);
  return c10::toString(type);
}

void check_has_memory(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(!tensor.unsafeGetTensorImpl()->is_python_dispatch(),
                   "spconv was given a fake tensor, or a subclass that may have no memory of its own. Only "
                   "convolutions, max and average pools and dense() can be traced, by torch.compile or torch.export");
}

at::Tensor packed(const at::Tensor& tensor) {
  check_has_memory(tensor);
  const bool ready = tensor.is_contiguous() && !tensor.is_neg() && !tensor._is_zerotensor() &&
                     reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  at::Tensor result = ready ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
  TORCH_CHECK_VALUE(result.numel() == 0 || result.storage().data() != nullptr,
                    "spconv was given a tensor without data, such as a FakeTensor");
  return result;
}

void check_features(const at::Tensor& features, int64_t rows, int device) {
  TORCH_CHECK_VALUE(features.dim() == 2, "features must be [rows, channels], not ", features.sizes());
  TORCH_CHECK_VALUE(features.size(0) == rows, "features have ", features.size(0), " rows, but indices have ", rows);
  TORCH_CHECK_VALUE(features.device() == torch_device(device), "features are on ", features.device(),
                    ", but indices are on ", torch_device(device));
}

}  // namespace spconv::pytorch
