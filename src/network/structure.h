// What a network's file says, once it is known to make sense. Each number that refers to something is a position in
// one of the lists of Structure, and kNone stands for an absent one.
#pragma once

#include <optional>

#include "network/file.h"
#include "portable/rowwise.h"
#include "spconv/network.h"

namespace spconv::detail {

constexpr int kNone = -1;

struct VoxelizerSpec {
  std::string name;  // of the points' capacity
  VoxelGrid grid;
  int points_per_voxel, voxels_per_cloud;
};

struct SitesSpec {
  std::string name;  // of their capacity
  Grid grid;
};

struct RulebookSpec {
  Geometry geometry;
  int input, output;  // sites

  // A join has these in place of a geometry and an input.
  std::vector<int> levels = {}, scales = {};
};

struct ValueSpec {
  int sites;                        // kNone if it is dense
  std::vector<int64_t> shape;       // [capacity, channels] if it is sparse
  int last_use = kNone;             // the last step that reads it; past them all for an output
  std::optional<float> scale = {};  // if it is int8

  int channels() const { return static_cast<int>(shape[1]); }
};

// Version 1 ends with kDense.
enum class Op {
  kConvolution,
  kEpilogue,
  kMaxPool,
  kAveragePool,
  kConcatenate,
  kDense,
  kSumPool,
  kAverageUnpool,
  kMaxUnpool,
  kGlobalPool,
  kJoinLevels,
  kActivation,
  kLayerNorm,
  kSumChannels,
  kPermute,
  kQuantize,
  kDequantize,
  kInt8Convolution,
};

enum class Reduce { kMax, kMean, kSum };

// The name under which a join's rows, before they are merged, report to the status.
inline std::string stack_name(const std::string& joined) { return joined + " (stacked)"; }

// Tensors go by name, and an empty name is an absent one.
struct Step {
  Op op;
  std::vector<int> inputs;
  int rulebook = kNone;

  std::string weight, weight_scale;
  int groups = 1;
  bool inverse = false, allow_tf32 = false;

  std::string bias, mean, variance, scale, shift;
  double epsilon = 0;
  int residual = kNone;
  bool relu = false;

  bool floor_at_zero = false;
  bool channels_last = false;
  Reduce reduce = Reduce::kMax;
  Activation function = Activation::kGelu;
  double slope = 0;
  std::vector<int64_t> view, axes;
};

struct OutputSpec {
  std::string name;
  int value;
};

struct Structure {
  DType dtype;
  Network::Capacities capacities;
  std::optional<VoxelizerSpec> voxelizer;
  std::vector<SitesSpec> sites;  // the input's come first
  std::vector<RulebookSpec> rulebooks;
  std::vector<ValueSpec> values;  // the input's features, then each step's result
  std::vector<Step> steps;
  std::vector<OutputSpec> outputs;
};

// Throws std::invalid_argument unless every step would stay within its arrays.
Structure read_structure(const NetworkFile& file, const Network::Capacities& overrides);

}  // namespace spconv::detail
