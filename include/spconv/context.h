// Where work runs and where its memory comes from. Every function of the core takes a Context.
//
// Errors: bad arguments throw std::invalid_argument, a failed CUDA call throws std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

struct CUstream_st;
struct cublasContext;

namespace spconv {

using Stream = CUstream_st*;

// Code that depends on the dtype switches over it with no default, so that the compiler lists what a new one needs.
enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
    case DType::kFloat64:
      break;
  }
  return 8;
}

// c[m,n] = a[m,k] * b[k,n], row-major. A transposed operand is stored with its two axes swapped.
struct Gemm {
  DType dtype;  // of a and b; c is fp64 for fp64, otherwise fp32
  int64_t m, n, k;
  const void* a;
  int64_t a_pitch;
  bool a_transposed;
  const void* b;
  int64_t b_pitch;
  bool b_transposed;
  void* c;
  int64_t c_pitch;
};

class Context {
 public:
  static constexpr int kCpu = -1;

  // A CUDA device must be the calling thread's current device for as long as the context is used.
  explicit Context(int device = kCpu, Stream stream = nullptr) : device_(device), stream_(stream) {}
  virtual ~Context() = default;

  int device() const { return device_; }
  bool is_cuda() const { return device_ != kCpu; }
  Stream stream() const { return stream_; }

  // Uninitialised memory on the device, aligned to 16 bytes or more. It may be released while work that uses it is
  // still queued on stream(). The default takes it from the C++ heap or from CUDA's stream-ordered pool.
  virtual std::shared_ptr<void> allocate(size_t bytes) const;

  // Says that memory allocated on another stream is in use on this one, and may not be reused before that is done.
  virtual void record_use(const std::shared_ptr<void>& memory) const;

  // Calls body(begin, end) on ranges that cover [0, count), each about `grain` long or longer. The default is serial.
  virtual void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) const;

  // A product of fp32 or fp64 matrices on the CPU. The default is three plain loops.
  virtual void cpu_gemm(const Gemm& gemm) const;

  // A cuBLAS handle bound to stream(). The default keeps one for each thread and device.
  virtual cublasContext* blas() const;

  // Where the work runs that depends on sites alone. A graph gives it a stream of its own, beside the convolutions.
  virtual const Context& for_sites() const { return *this; }

 private:
  int device_;
  Stream stream_;
};

namespace detail {
// Makes the context's stream wait for what is queued on `other`.
void wait_for_stream(const Context& context, Stream other);
}  // namespace detail

// An array on a context's device. Copies share the memory.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Context& context, int64_t size)
      : memory_(context.allocate(size * sizeof(T))), data_(static_cast<T*>(memory_.get())), stream_(context.stream()) {}

  // A view of memory that the caller keeps alive and in order with the context's stream.
  static Buffer borrow(T* data) {
    Buffer buffer;
    buffer.data_ = data;
    return buffer;
  }

  explicit operator bool() const { return memory_ || data_; }

  // The address, for work on the context's stream. Cached arrays are filled on whichever stream first needs them,
  // which callers cannot know, so a use on another stream waits for that one here.
  T* on(const Context& context) const {
    if (memory_ && context.stream() != stream_) {
      detail::wait_for_stream(context, stream_);
      context.record_use(memory_);
    }
    return data_;
  }

 private:
  std::shared_ptr<void> memory_;
  T* data_ = nullptr;
  Stream stream_ = nullptr;
};

}  // namespace spconv
