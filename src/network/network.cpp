#include "spconv/network.h"

#include <cstring>

#include "bytes.h"
#include "cuda_entry.h"
#include "network/steps.h"
#include "portable/rows.h"
#include "require.h"

namespace spconv {

using namespace detail;

namespace {
void copy_in([[maybe_unused]] const Context& context, void* target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::copy_from_anywhere(context, target, source, bytes);
  }
  std::memcpy(target, source, bytes);
}

void require_current(const Context& context) {
  if (!context.is_cuda()) return;
  require(cuda::kBuilt, "spconv was built without CUDA");
  if constexpr (cuda::kBuilt) cuda::require_current(context);
}

// The input's arrays, which come first in the workspace.
class InputLayout {
 public:
  explicit InputLayout(const Structure& structure) {
    const auto aligned = [](int64_t bytes) { return round_up(static_cast<size_t>(bytes), Frame::kAlignment); };
    const auto& voxelizer = structure.voxelizer;
    const SitesSpec& sites = structure.sites[0];
    const int64_t rows = structure.capacities.at(voxelizer ? voxelizer->name : sites.name);
    const DType dtype = voxelizer ? DType::kFloat32 : structure.dtype;
    indices_ = aligned(bytes_of({rows, structure.values[0].channels()}, dtype, "the input"));
    ends_ = indices_ + aligned(voxelizer ? 0 : rows * (1 + sites.grid.ndim()) * sizeof(int32_t));
    bytes_ = ends_ + aligned(sites.grid.batch_size * sizeof(int32_t));
  }

  size_t bytes() const { return bytes_; }

  // An input with no rows.
  FrameInput clear(const Context& context, std::byte* memory) const {
    fill_bytes(context, memory, 0, bytes_);
    return {memory, reinterpret_cast<int32_t*>(memory + indices_), reinterpret_cast<int32_t*>(memory + ends_)};
  }

 private:
  size_t indices_, ends_, bytes_;
};
}  // namespace

class Network::State {
 public:
  State(const Context& caller, const NetworkFile& file, const Capacities& overrides)
      : context(caller.device(), caller.stream()), structure(read_structure(file, overrides)), layout_(structure) {
    input = {structure.voxelizer.has_value(), structure.sites[0].grid, structure.values[0].channels(), structure.dtype};
    ends.resize(input.takes_points ? input.grid.batch_size : 1);
    for (const OutputSpec& spec : structure.outputs) {
      const ValueSpec& value = structure.values[spec.value];
      Output& output = outputs.emplace_back();
      output.name = spec.name;
      output.dtype = structure.dtype;
      output.shape = value.shape;
      if (value.sites != kNone) output.grid = structure.sites[value.sites].grid;
    }
    for (const auto& [name, tensor] : file.tensors) {
      void* memory = weight_memory_.emplace_back(caller.allocate(tensor.bytes.size())).get();
      copy_in(context, memory, tensor.bytes.data(), tensor.bytes.size());
      weights_[name] = memory;
    }
  }

  ~State() {
    try {
      synchronize(context);  // frames in flight write to the status
    } catch (const std::runtime_error&) {
      // After a fault of the device nothing is in flight.
    }
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void measure(const Context& caller) {
    const Buffer<std::byte> memory(caller, static_cast<int64_t>(layout_.bytes()));
    const FrameInput empty = layout_.clear(context, memory.on(caller));
    workspace_bytes = layout_.bytes() + Frame::workspace_bytes(caller, [&](const Context& own) {
                        run_steps(own, structure, weights_, empty, status_);
                      });
  }

  void attach(std::byte* workspace, size_t bytes) {
    require(workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % Frame::kAlignment == 0,
            "the workspace must be memory that is aligned to ", Frame::kAlignment, " bytes");
    require(bytes >= workspace_bytes, "the workspace has ", bytes, " bytes, but the network needs ", workspace_bytes);
    require_current(context);
    if constexpr (cuda::kBuilt) {
      if (context.is_cuda()) cuda::require_on_device(context, workspace, "the workspace");
    }
    frame_.reset();
    arrays = layout_.clear(context, workspace);
    frame_.emplace(context.device(), workspace + layout_.bytes(), workspace_bytes - layout_.bytes(),
                   [this](const Context& own) { publish(own, run_steps(own, structure, weights_, arrays, status_)); });
    // CUDA loads a kernel at its first launch, and on the CPU only a run tells where the outputs are.
    std::fill(ends.begin(), ends.end(), 0);
    launch();
    synchronize(context);
  }

  void require_ready() const {
    require(frame_.has_value(), "the network has no workspace: call attach() first");
    require_current(context);
  }

  void require_room(const std::string& name, int64_t rows) const {
    const int64_t capacity = structure.capacities.at(name);
    if (rows > capacity) throw CapacityError(name, rows, capacity);
  }

  void launch() {
    write_integers(context, ends, arrays.ends);
    if (frame_) frame_->run(context.stream());
  }

  void check() {
    require_current(context);
    status_.check(context);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const int sites = structure.values[structure.outputs[i].value].sites;
      if (sites != kNone) outputs[i].rows = status_.rows(structure.sites[sites].name);
    }
  }

  const Context context;
  const Structure structure;
  Input input;
  std::vector<Output> outputs;
  size_t workspace_bytes = 0;
  FrameInput arrays{};
  std::vector<int32_t> ends;  // on the host, for the next launch

 private:
  void publish(const Context& own, std::vector<Value> values) {
    results_ = std::move(values);
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i].data = results_[i].memory.on(own);
      if (const auto& sites = results_[i].sites) {
        outputs[i].indices = sites->coordinates(own);
        outputs[i].count = sites->count().on(own);
      }
    }
  }

  InputLayout layout_;
  std::vector<std::shared_ptr<void>> weight_memory_;
  Weights weights_;
  Status status_;
  std::vector<Value> results_;
  std::optional<Frame> frame_;
};

Network::Network(const Context& context, const std::string& path, const Capacities& capacities) {
  require_current(context);
  try {
    const NetworkFile file = read_network_file(path);
    state_ = std::make_unique<State>(context, file, capacities);
    state_->measure(context);  // waits, so the weights have arrived before the file's copy of them goes
  } catch (const std::invalid_argument& error) {
    refuse(path, ": ", error.what());
  } catch (const std::bad_alloc&) {
    throw std::runtime_error(path + ": the network and its capacities need more memory than there is");
  }
}

Network::~Network() = default;
Network::Network(Network&& other) noexcept = default;
Network& Network::operator=(Network&& other) noexcept = default;

const Network::Input& Network::input() const { return state_->input; }
const std::vector<Network::Output>& Network::outputs() const { return state_->outputs; }
const Network::Capacities& Network::capacities() const { return state_->structure.capacities; }
size_t Network::workspace_bytes() const { return state_->workspace_bytes; }

void Network::attach(void* workspace, size_t bytes) { state_->attach(static_cast<std::byte*>(workspace), bytes); }

void Network::run(const Points* clouds, int batch_size) {
  State& state = *state_;
  const auto& voxelizer = state.structure.voxelizer;
  if (!voxelizer) refuse("the network takes features and indices, not points");
  state.require_ready();
  require(batch_size == state.input.grid.batch_size, "the network takes ", state.input.grid.batch_size, " clouds, not ",
          batch_size);
  require(clouds != nullptr, "the clouds are null");
  int64_t total = 0;
  for (int i = 0; i < batch_size; ++i) {
    const Points& cloud = clouds[i];
    require(cloud.dtype == DType::kFloat32, "the points of cloud ", i, " must be fp32");
    require(cloud.columns == state.input.channels, "the points of cloud ", i, " have ", cloud.columns,
            " columns, but the network takes ", state.input.channels);
    require(cloud.rows >= 0 && cloud.rows <= kMaxRows, "cloud ", i, " has ", cloud.rows, " points");
    require(cloud.data != nullptr || cloud.rows == 0, "the points of cloud ", i, " are null");
    total += cloud.rows;
  }
  state.require_room(voxelizer->name, total);

  int64_t end = 0;
  for (int i = 0; i < batch_size; ++i) {
    const Points& cloud = clouds[i];
    copy_in(state.context, static_cast<float*>(state.arrays.values) + end * cloud.columns, cloud.data,
            cloud.rows * cloud.columns * sizeof(float));
    end += cloud.rows;
    state.ends[i] = static_cast<int32_t>(end);
  }
  state.launch();
}

void Network::run(const void* features, const int32_t* indices, int64_t rows) {
  State& state = *state_;
  const Input& input = state.input;
  require(!input.takes_points, "the network takes points, not features and indices");
  state.require_ready();
  require(rows >= 0, "the input has ", rows, " rows");
  require((features != nullptr && indices != nullptr) || rows == 0, "the features or the indices are null");
  state.require_room(state.structure.sites[0].name, rows);

  copy_in(state.context, state.arrays.values, features, rows * input.channels * size_of(input.dtype));
  copy_in(state.context, state.arrays.indices, indices, rows * (1 + input.grid.ndim()) * sizeof(int32_t));
  state.ends[0] = static_cast<int32_t>(rows);
  state.launch();
}

void Network::check() { state_->check(); }

}  // namespace spconv
