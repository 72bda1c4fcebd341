// What the host side calls in cuda/. A build without CUDA has no definitions, so calls sit behind `if constexpr`.
#pragma once

#include "spconv/convolution.h"
#include "spconv/frame.h"

namespace spconv::cuda {

#ifdef SPCONV_CUDA
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

std::shared_ptr<void> allocate(const Context& context, size_t bytes);
void record_use(const Context& context, const std::shared_ptr<void>& memory);
void wait_for_stream(const Context& context, Stream other);
void fill_bytes(const Context& context, void* target, int value, size_t bytes);
void copy_bytes(const Context& context, void* target, const void* source, size_t bytes);
void copy_to_host(const Context& context, void* target, const void* source, size_t bytes);
void synchronize(const Context& context);

void require_current(const Context& context);
void require_on_device(const Context& context, const void* memory, const char* what);
void copy_from_anywhere(const Context& context, void* target, const void* source, size_t bytes);

// Throws if the stream is being captured into a graph, where waiting for a result would never end.
void require_not_capturing(const Context& context);

// Records what `queue` puts on two streams, which start and end together.
std::shared_ptr<CUgraphExec_st> record_graph(const std::function<void(Stream, Stream)>& queue);
void launch_graph(CUgraphExec_st* graph, Stream stream);

cublasContext* thread_blas(const Context& context);
bool has_gemm(const Context& context, DType dtype);
void gemm(const Context& context, const Gemm& gemm, bool allow_tf32);

Table::Pairs make_pairs(const Context& context, const Table& table);
int sort_passes(const Table& table);
Table::Sorted make_sorted(const Context& context, const Table& table);
Buffer<int32_t> restore_entries(const Context& context, const Table& table, const Table::Sorted& sorted, int taps);

}  // namespace spconv::cuda
