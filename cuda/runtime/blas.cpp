#include <cublas_v2.h>

#include <map>
#include <stdexcept>
#include <string>

#include "cuda_entry.h"
#include "runtime/launch.h"

namespace spconv::cuda {

namespace {
void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("cuBLAS error in spconv: ") + cublasGetStatusString(status));
  }
}

cudaDataType blas_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return CUDA_R_16F;
    case DType::kBFloat16:
      return CUDA_R_16BF;
    case DType::kFloat32:
      return CUDA_R_32F;
    case DType::kFloat64:
      break;
  }
  return CUDA_R_64F;
}

template <class Wide>
void run_gemm(const Context& context, const Gemm& gemm, cudaDataType result, cublasComputeType_t compute) {
  const Wide one = 1;
  const Wide zero = 0;
  const auto operation = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const cudaDataType operand = blas_type(gemm.dtype);
  // cuBLAS is column-major, so it is asked for the transposed product.
  check_blas(cublasGemmEx_64(context.blas(), operation(gemm.b_transposed), operation(gemm.a_transposed), gemm.n, gemm.m,
                             gemm.k, &one, gemm.b, operand, gemm.b_pitch, gemm.a, operand, gemm.a_pitch, &zero, gemm.c,
                             result, gemm.c_pitch, compute, CUBLAS_GEMM_DEFAULT));
}
}  // namespace

cublasContext* thread_blas(const Context& context) {
  // Never destroyed: at thread exit the CUDA context may be gone already.
  thread_local std::map<int, cublasHandle_t> handles;
  cublasHandle_t& handle = handles[context.device()];
  if (handle == nullptr) check_blas(cublasCreate(&handle));
  check_blas(cublasSetStream(handle, context.stream()));
  return handle;
}

bool has_gemm(const Context& context, DType dtype) {
  return dtype != DType::kBFloat16 || device_of(context).capability >= 80;
}

void gemm(const Context& context, const Gemm& gemm, bool allow_tf32) {
  if (gemm.dtype == DType::kFloat64) return run_gemm<double>(context, gemm, CUDA_R_64F, CUBLAS_COMPUTE_64F);
  const bool tf32 = allow_tf32 && gemm.dtype == DType::kFloat32;
  run_gemm<float>(context, gemm, CUDA_R_32F, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F);
}

}  // namespace spconv::cuda
