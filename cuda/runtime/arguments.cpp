// For memory and threads that come from a C++ caller, of which the core knows nothing.
#include "cuda_entry.h"
#include "require.h"
#include "runtime/launch.h"

namespace spconv::cuda {

void require_current(const Context& context) {
  int current = 0;
  check(cudaGetDevice(&current));
  detail::require(current == context.device(), "this thread's current device is ", current, ", but the work is on ",
                  context.device(), ": call cudaSetDevice first");
}

void require_on_device(const Context& context, const void* memory, const char* what) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory));
  detail::require(attributes.type == cudaMemoryTypeManaged ||
                      (attributes.type == cudaMemoryTypeDevice && attributes.device == context.device()),
                  what, " is not memory of device ", context.device());
}

void copy_from_anywhere(const Context& context, void* target, const void* source, size_t bytes) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, context.stream()));
}

}  // namespace spconv::cuda
