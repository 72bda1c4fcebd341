#include "cuda_entry.h"
#include "runtime/launch.h"

namespace spconv::cuda {

namespace {
std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}
}  // namespace

std::shared_ptr<CUgraphExec_st> record_graph(const std::function<void(Stream, Stream)>& queue) {
  const auto first = new_stream();
  const auto second = new_stream();
  // Relaxed, so that other threads may allocate meanwhile, and this one may pin memory for a Status.
  check(cudaStreamBeginCapture(first.get(), cudaStreamCaptureModeRelaxed));
  std::exception_ptr error;
  try {
    check(order_after(second.get(), first.get()));
    queue(first.get(), second.get());
  } catch (...) {
    error = std::current_exception();
  }
  order_after(first.get(), second.get());  // should this fail, so does the capture
  cudaGraph_t recorded = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(first.get(), &recorded);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(recorded, cudaGraphDestroy);
  if (error) {
    cudaGetLastError();
    std::rethrow_exception(error);
  }
  check(ended);

  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiateWithFlags(&instance, graph.get(), 0));
  std::shared_ptr<CUgraphExec_st> result(instance, cudaGraphExecDestroy);
  check(cudaGraphUpload(instance, first.get()));  // or the first launch would
  check(cudaStreamSynchronize(first.get()));
  return result;
}

void launch_graph(CUgraphExec_st* graph, Stream stream) { check(cudaGraphLaunch(graph, stream)); }

}  // namespace spconv::cuda
