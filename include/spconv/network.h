// A whole network, from the file that spconv.pytorch.export writes.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "spconv/context.h"
#include "spconv/frame.h"
#include "spconv/geometry.h"
#include "spconv/status.h"
#include "spconv/voxelizer.h"

namespace spconv {

// Load it, attach a workspace, then run and check each frame. For one thread at a time; separate networks share
// nothing.
class Network {
 public:
  // Rows, by the names that CapacityError gives.
  using Capacities = std::map<std::string, int64_t>;

  struct Input {
    bool takes_points = false;  // otherwise features and indices
    Grid grid;
    int channels = 0;               // of the features, or the columns of the points
    DType dtype = DType::kFloat32;  // of the features; points are fp32
  };

  // The addresses are in the workspace, and change only with it. What they hold lasts until the next frame.
  struct Output {
    std::string name;
    DType dtype = DType::kFloat32;
    std::vector<int64_t> shape;  // [capacity, channels] if it is sparse
    const void* data = nullptr;

    // For a sparse output only.
    Grid grid;
    const int32_t* indices = nullptr;  // [capacity, 1 + ndim]
    const int32_t* count = nullptr;    // the rows in use, on the device
    int64_t rows = 0;                  // the same, as of the last check()
  };

  // Takes the weights' memory from the context. All work runs on the context's stream, which must outlive the network.
  // `capacities` replace the file's. Throws std::invalid_argument for a file that is damaged or of a later version.
  Network(const Context& context, const std::string& path, const Capacities& capacities = {});
  ~Network();  // waits for the stream
  Network(Network&& other) noexcept;
  Network& operator=(Network&& other) noexcept;

  const Input& input() const;
  const std::vector<Output>& outputs() const;
  const Capacities& capacities() const;
  size_t workspace_bytes() const;

  // The workspace is on the device, aligned to Frame::kAlignment, and this network's alone until its last frame ends.
  // Records the frame, and waits for the stream.
  void attach(void* workspace, size_t bytes);

  // Each queues one frame, and on CUDA neither allocates nor waits. The arrays are copied in order with the stream,
  // from the device or the host; CUDA may wait to copy host memory that is not pinned. More points or rows than their
  // capacity throw CapacityError at once.
  void run(const Points* clouds, int batch_size);
  void run(const void* features, const int32_t* indices, int64_t rows);

  // Waits for the stream, and throws as Status::check does. The network stays usable.
  void check();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace spconv
