#include "spconv/frame.h"

#include <algorithm>
#include <limits>
#include <map>

#include "bytes.h"
#include "cuda_entry.h"
#include "portable/portable.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
// Gives out the offsets of a workspace. Features take the first gap that fits, from the bottom. What depends on sites
// alone is stacked from the top and never reused, since its stream may run any distance ahead of the other.
class Arena {
 public:
  explicit Arena(size_t bytes) : bytes_(bytes / Frame::kAlignment * Frame::kAlignment) {}

  size_t take(size_t bytes, bool for_sites) {
    bytes = round_up(std::max<size_t>(bytes, 1), Frame::kAlignment);
    size_t offset = 0;
    if (for_sites) {
      top_ += bytes;
      offset = bytes_ - top_;
    } else {
      for (auto next = taken_.begin(); next != taken_.end() && next->first < offset + bytes; ++next) {
        offset = next->second;
      }
      taken_[offset] = offset + bytes;
      bottom_ = std::max(bottom_, offset + bytes);
    }
    require(needed() <= bytes_, "a workspace of ", bytes_, " bytes is too small; workspace_bytes() gives the size");
    return offset;
  }

  void release(size_t offset) { taken_.erase(offset); }
  size_t needed() const { return bottom_ + top_; }

 private:
  size_t bytes_;
  size_t bottom_ = 0, top_ = 0;
  std::map<size_t, size_t> taken_;  // begin and end
};

class FrameContext final : public Context {
 public:
  // The memory for an allocation, given its offset and size.
  using Place = std::function<std::shared_ptr<void>(size_t, size_t)>;

  FrameContext(int device, Stream stream, std::shared_ptr<Arena> arena, Place place, const Context* for_sites)
      : Context(device, stream), arena_(std::move(arena)), place_(std::move(place)), for_sites_(for_sites) {}

  std::shared_ptr<void> allocate(size_t bytes) const override {
    const size_t offset = arena_->take(bytes, for_sites_ == nullptr);
    const std::shared_ptr<void> memory = place_(offset, bytes);
    return {memory.get(), [arena = arena_, memory, offset](void* /*address*/) { arena->release(offset); }};
  }

  const Context& for_sites() const override { return for_sites_ != nullptr ? *for_sites_ : *this; }

 private:
  std::shared_ptr<Arena> arena_;
  Place place_;
  const Context* for_sites_;
};

// Returns the bytes that the work needed.
size_t run_work(const Frame::Work& work, int device, Stream stream, Stream sites_stream, size_t bytes,
                const FrameContext::Place& place) {
  const auto arena = std::make_shared<Arena>(bytes);
  const FrameContext for_sites(device, sites_stream, arena, place, nullptr);
  work(FrameContext(device, stream, arena, place, &for_sites));
  return arena->needed();
}

FrameContext::Place place_in(void* workspace) {
  return [workspace](size_t offset, size_t /*bytes*/) {
    return std::shared_ptr<void>(static_cast<char*>(workspace) + offset, [](void* /*address*/) {});
  };
}
}  // namespace

size_t Frame::workspace_bytes(const Context& context, const Work& work) {
  const size_t bytes =
      run_work(work, context.device(), context.stream(), context.stream(), std::numeric_limits<size_t>::max(),
               [&](size_t /*offset*/, size_t size) { return context.allocate(size); });
  synchronize(context);
  return bytes;
}

Frame::Frame(int device, void* workspace, size_t bytes, Work work)
    : workspace_(workspace), bytes_(bytes), work_(std::move(work)) {
  require(workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % kAlignment == 0,
          "the workspace must be memory that is aligned to ", kAlignment, " bytes");
  if (device == Context::kCpu) return;
  require(cuda::kBuilt, "spconv was built without CUDA");
  if constexpr (cuda::kBuilt) {
    graph_ = cuda::record_graph([&](Stream stream, Stream sites_stream) {
      run_work(work_, device, stream, sites_stream, bytes_, place_in(workspace_));
    });
  }
}

void Frame::run([[maybe_unused]] Stream stream) const {
  if constexpr (cuda::kBuilt) {
    if (graph_) return cuda::launch_graph(graph_.get(), stream);
  }
  run_work(work_, Context::kCpu, nullptr, nullptr, bytes_, place_in(workspace_));
}

}  // namespace spconv
