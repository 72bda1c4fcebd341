#include "network/structure.h"

#include <numeric>
#include <set>

#include "int8_layer.h"
#include "network/json.h"
#include "portable/permute.h"

namespace spconv::detail {

namespace {
constexpr int64_t kMaxChannels = 1 << 15;
constexpr int64_t kMaxBatchSize = 1 << 16;

std::string text_of(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::vector<float> floats(const Field& field) {
  std::vector<float> values;
  for (const Field& item : field.list()) values.push_back(static_cast<float>(item.number()));
  return values;
}

template <class T>
int position_in(const std::vector<T>& list, const Field& field) {
  const int64_t position = field.integer();
  require(position < static_cast<int64_t>(list.size()), field.path(), " refers to nothing: it is ", position,
          ", and there are ", list.size(), " to choose from");
  return static_cast<int>(position);
}

// Adds the field's place to the errors of the core's own checks.
template <class Check>
auto checked_at(const Field& field, const Check& check) {
  try {
    return check();
  } catch (const std::invalid_argument& error) {
    refuse(field.path(), ": ", error.what());
  }
}

class Reader {
 public:
  Reader(const NetworkFile& file, const Network::Capacities& overrides) : file_(file), overrides_(overrides) {}

  Structure read(const Field& network) && {
    result_.dtype = dtype_of(network["dtype"]);
    read_input(network["input"]);
    if (network.has("voxelizer")) read_voxelizer(network["voxelizer"]);
    for (const Field& field : network["rulebooks"].list()) read_rulebook(field);
    for (const Field& field : network["steps"].list()) read_step(field);
    for (const Field& field : network["outputs"].list()) {
      const int value = position_in(result_.values, field["value"]);
      require_int8(false, value, field["value"]);
      result_.values[value].last_use = static_cast<int>(result_.steps.size());
      result_.outputs.push_back({field["name"].text(), value});
    }
    require(!result_.outputs.empty(), "the network has no output");

    std::string names;
    for (const auto& [name, rows] : result_.capacities) names += (names.empty() ? "" : ", ") + name;
    for (const auto& [name, rows] : overrides_) {
      require(result_.capacities.count(name) != 0, "no capacity is named ", name, "; there are ", names);
    }
    return std::move(result_);
  }

 private:
  // Returns its name.
  std::string read_capacity(const Field& field) {
    std::string name = field["name"].text();
    int64_t rows = field["capacity"].integer(1, kMaxRows);
    if (const auto given = overrides_.find(name); given != overrides_.end()) rows = given->second;
    require(rows >= 1 && rows <= kMaxRows, "the capacity of ", name, " is ", rows, "; it must be from 1 to ", kMaxRows);
    take_name(name);
    result_.capacities.emplace(name, rows);
    return name;
  }

  void take_name(const std::string& name) { require(names_.insert(name).second, "two capacities are named ", name); }

  void require_version_2(const Field& field, const std::string& what) const {
    require(file_.version >= 2, field.path(), " is a ", what, ", which format version 1 does not have");
  }

  void read_input(const Field& field) {
    const Grid grid{field["batch_size"].integer(1, kMaxBatchSize), field["shape"].integers()};
    checked_at(field, [&] { grid.validate(); });
    result_.sites.push_back({read_capacity(field), grid});
    result_.values.push_back(sparse(field, 0, field["channels"].integer()));
  }

  void read_voxelizer(const Field& field) {
    const VoxelGrid grid{floats(field["voxel_size"]), floats(field["low"]), floats(field["high"])};
    const int ndim = static_cast<int>(checked_at(field, [&] { return grid.shape(); }).size());
    require(ndim == result_.sites[0].grid.ndim() && ndim <= result_.values[0].channels(), field.path(), " has ", ndim,
            " axes, which does not suit the input's shape and channels");
    int voxels_per_cloud = 0;
    if (field.has("voxels_per_cloud")) {
      require_version_2(field["voxels_per_cloud"], "limit");
      voxels_per_cloud = static_cast<int>(field["voxels_per_cloud"].integer(1, kMaxRows));
    }
    const int points_per_voxel = static_cast<int>(field["points_per_voxel"].integer(0, kMaxRows));
    result_.voxelizer = {read_capacity(field), grid, points_per_voxel, voxels_per_cloud};
  }

  void read_join(const Field& field) {
    require_version_2(field, "join");
    RulebookSpec join{{}, kNone, static_cast<int>(result_.sites.size())};
    for (const Field& name : field["levels"].list()) join.levels.push_back(sites_named(name));
    for (const Field& scale : field["scales"].list())
      join.scales.push_back(static_cast<int>(scale.integer(1, kMaxRows)));
    require(!join.levels.empty() && join.levels.size() == join.scales.size(), field.path(),
            " must have levels, and a scale for each");
    const Grid& first = result_.sites[join.levels[0]].grid;
    Grid grid{first.batch_size, {first.shape.begin() + 1, first.shape.end()}};
    for (int64_t& size : grid.shape) size *= join.scales[0];
    checked_at(field, [&] { grid.validate(); });
    int64_t rows = 0;
    for (size_t i = 0; i < join.levels.size(); ++i) {
      const SitesSpec& level = result_.sites[join.levels[i]];
      bool fits = level.grid.ndim() == 1 + grid.ndim();
      for (int axis = 0; fits && axis < grid.ndim(); ++axis) {
        fits = (level.grid.shape[1 + axis] - 1) * join.scales[i] < grid.shape[axis];
      }
      require(fits, field.path(), " scales ", text_of(level.grid.shape), " by ", join.scales[i],
              ", which does not fit in ", text_of(grid.shape));
      rows += result_.capacities.at(level.name);
    }
    require(rows <= kMaxRows, field.path(), " joins ", rows, " rows; the limit is ", kMaxRows);
    result_.sites.push_back({read_capacity(field), grid});
    take_name(stack_name(result_.sites.back().name));
    result_.rulebooks.push_back(std::move(join));
  }

  void read_rulebook(const Field& field) {
    if (field["kind"].text() == "join") return read_join(field);
    constexpr Kind kKinds[] = {Kind::kSubmanifold, Kind::kRegular, Kind::kTransposed};
    Geometry geometry;
    geometry.kind = kKinds[field["kind"].choice({"submanifold", "regular", "transposed"})];
    geometry.kernel = field["kernel"].integers();
    geometry.stride = field["stride"].integers();
    geometry.padding = field["padding"].integers();
    geometry.dilation = field["dilation"].integers();
    geometry.output_padding = field["output_padding"].integers();
    const int input = sites_named(field["sites"]);
    const Grid grid = checked_at(field, [&] { return geometry.output_grid(result_.sites[input].grid); });
    int output = input;
    if (geometry.kind != Kind::kSubmanifold) {
      output = static_cast<int>(result_.sites.size());
      result_.sites.push_back({read_capacity(field), grid});
    }
    result_.rulebooks.push_back({geometry, input, output});
  }

  void read_step(const Field& field) {
    Step step{};
    step.op = static_cast<Op>(
        field["op"].choice({"convolution", "epilogue", "max_pool", "average_pool", "concatenate", "dense", "sum_pool",
                            "average_unpool", "max_unpool", "global_pool", "join_levels", "activation", "layer_norm",
                            "sum_channels", "permute", "quantize", "dequantize", "int8_convolution"}));
    if (step.op > Op::kDense) require_version_2(field, field["op"].text());
    for (const Field& input : field["inputs"].list()) step.inputs.push_back(use(input, step.op == Op::kPermute));
    const size_t inputs = step.inputs.size();
    const bool takes_any = step.op == Op::kConcatenate || step.op == Op::kJoinLevels;
    require(takes_any ? inputs > 0 : inputs == (step.op == Op::kMaxUnpool ? 2 : 1), field.path(), " has ", inputs,
            " inputs");
    const bool takes_int8 = step.op == Op::kDequantize || step.op == Op::kInt8Convolution ||
                            (step.op == Op::kConcatenate && result_.values[step.inputs[0]].scale);
    for (const int input : step.inputs) require_int8(takes_int8, input, field["inputs"]);
    result_.values.push_back(result_of(field, step));
    result_.steps.push_back(std::move(step));
  }

  // These fill in the step, and return what it makes.
  ValueSpec result_of(const Field& field, Step& step) {
    const ValueSpec& x = result_.values[step.inputs[0]];
    switch (step.op) {
      case Op::kConvolution:
        return with_epilogue(field, step, convolved(field, step, x));
      case Op::kEpilogue:
        return with_epilogue(field, step, sparse(field, x.sites, x.channels()));
      case Op::kMaxPool:
      case Op::kAveragePool:
      case Op::kSumPool:
        step.floor_at_zero = field.flag("floor_at_zero");
        return sparse(field, sites_reached(field, step, x), x.channels());
      case Op::kConcatenate:
        return concatenated(field, step, x);
      case Op::kAverageUnpool:
      case Op::kMaxUnpool:
        return unpooled(field, step, x);
      case Op::kGlobalPool:
        step.reduce = static_cast<Reduce>(field["reduce"].choice({"max", "mean", "sum"}));
        return dense(field, {result_.sites[x.sites].grid.batch_size, x.channels()});
      case Op::kJoinLevels:
        return joined(field, step, x);
      case Op::kActivation:
        step.function =
            static_cast<Activation>(field["function"].choice({"gelu", "gelu_tanh", "silu", "leaky_relu", "sigmoid"}));
        if (step.function == Activation::kLeakyRelu) step.slope = field["slope"].number();
        return sparse(field, x.sites, x.channels());
      case Op::kLayerNorm:
        step.scale = vector_named(field, "scale", x);
        step.shift = vector_named(field, "shift", x);
        step.epsilon = field["epsilon"].number();
        return sparse(field, x.sites, x.channels());
      case Op::kSumChannels: {
        const int64_t channels = field["channels"].integer(1, kMaxChannels);
        require(x.channels() % channels == 0, field.path(), " cannot sum ", x.channels(), " channels to ", channels);
        return sparse(field, x.sites, channels);
      }
      case Op::kPermute:
        return permuted(field, step, x);
      case Op::kQuantize:
        return in_int8(field["scale"], sparse(field, x.sites, x.channels()));
      case Op::kDequantize:
        return sparse(field, x.sites, x.channels());
      case Op::kInt8Convolution:
        return convolved_in_int8(field, step, x);
      case Op::kDense:
        break;
    }
    step.channels_last = field.flag("channels_last");
    const Grid& grid = result_.sites[x.sites].grid;
    return dense(field, {grid.batch_size, grid.volume(), x.channels()});
  }

  ValueSpec convolved(const Field& field, Step& step, const ValueSpec& x) {
    step.inverse = field.flag("inverse");
    step.allow_tf32 = field.flag("allow_tf32");
    step.groups = static_cast<int>(field["groups"].integer(1, kMaxChannels));
    const int sites = sites_reached(field, step, x);
    const int64_t channels = field["channels"].integer(1, kMaxChannels);
    require(x.channels() % step.groups == 0 && channels % step.groups == 0, field.path(), " has ", step.groups,
            " groups, which must divide its ", x.channels(), " and ", channels, " channels");
    const int taps = result_.rulebooks[step.rulebook].geometry.taps();
    step.weight = tensor_named(field["weight"], result_.dtype, {channels, taps, x.channels() / step.groups});
    return sparse(field, sites, channels);
  }

  ValueSpec convolved_in_int8(const Field& field, Step& step, const ValueSpec& x) {
    for (const char* key : {"groups", "mean", "variance", "scale", "shift"}) {
      require(!field.has(key), field.path(), " is an int8 convolution, which has no \"", key, "\"");
    }
    step.inverse = field.flag("inverse");
    const ValueSpec y = sparse(field, sites_reached(field, step, x), field["channels"].integer());
    const int taps = result_.rulebooks[step.rulebook].geometry.taps();
    checked_at(field, [&] { require_int8_shape(x.channels(), taps, y.channels()); });
    step.weight = tensor_named(field["weight"], std::nullopt, {y.channels(), taps, x.channels()});
    step.weight_scale = tensor_named(field["weight_scale"], DType::kFloat32, {y.channels()});
    return with_epilogue(field, step, field.has("output_scale") ? in_int8(field["output_scale"], y) : y);
  }

  static ValueSpec in_int8(const Field& scale, ValueSpec value) {
    value.scale = static_cast<float>(scale.number());
    require_scale(scale.path().c_str(), *value.scale);
    return value;
  }

  ValueSpec with_epilogue(const Field& field, Step& step, ValueSpec y) {
    const auto vector = [&](const char* key) { return vector_named(field, key, y); };
    step.bias = vector("bias");
    step.mean = vector("mean");
    step.variance = vector("variance");
    step.scale = vector("scale");
    step.shift = vector("shift");
    if (field.has("variance")) step.epsilon = field["epsilon"].number();
    if (field.has("residual")) {
      step.residual = use(field["residual"]);
      if (step.op != Op::kInt8Convolution) require_int8(false, step.residual, field["residual"]);
      const ValueSpec& residual = result_.values[step.residual];
      require_on(y.sites, residual, field["residual"]);
      require(residual.channels() == y.channels(), field.path(), " adds a residual of ", residual.channels(),
              " channels to ", y.channels());
    }
    step.relu = field.flag("relu");
    return y;
  }

  ValueSpec concatenated(const Field& field, const Step& step, const ValueSpec& first) const {
    int64_t channels = 0;
    for (const int input : step.inputs) {
      require_on(first.sites, result_.values[input], field["inputs"]);
      require(result_.values[input].scale == first.scale, field.path(), " joins int8 values whose scales differ");
      channels += result_.values[input].channels();
    }
    ValueSpec y = sparse(field, first.sites, channels);
    y.scale = first.scale;
    return y;
  }

  ValueSpec unpooled(const Field& field, Step& step, const ValueSpec& x) const {
    step.inverse = true;
    ValueSpec y = sparse(field, sites_reached(field, step, x), x.channels());
    if (step.op == Op::kMaxUnpool) require_like(y, result_.values[step.inputs[1]], field["inputs"]);
    return y;
  }

  ValueSpec joined(const Field& field, Step& step, const ValueSpec& first) const {
    step.rulebook = position_in(result_.rulebooks, field["rulebook"]);
    const RulebookSpec& join = result_.rulebooks[step.rulebook];
    require(join.levels.size() == step.inputs.size(), field.path(), " needs a join with a level for each input");
    for (size_t i = 0; i < join.levels.size(); ++i) {
      require_like({join.levels[i], first.shape}, result_.values[step.inputs[i]], field["inputs"]);
    }
    return sparse(field, join.output, first.channels());
  }

  ValueSpec permuted(const Field& field, Step& step, const ValueSpec& x) const {
    step.view = shape_holding(field["view"], x.shape);
    step.axes = field["axes"].integers();
    std::vector<int64_t> all(step.view.size());
    std::iota(all.begin(), all.end(), 0);
    require(all.size() <= kMaxPermutedAxes &&
                std::is_permutation(all.begin(), all.end(), step.axes.begin(), step.axes.end()),
            field.path(), " must name each axis of its view once, and there may be ", kMaxPermutedAxes);
    return dense(field, x.shape);
  }

  ValueSpec dense(const Field& field, const std::vector<int64_t>& sizes) const {
    return {kNone, shape_holding(field["shape"], sizes)};
  }

  std::vector<int64_t> shape_holding(const Field& field, const std::vector<int64_t>& sizes) const {
    std::vector<int64_t> shape = field.integers();
    const int64_t bytes = bytes_of(sizes, result_.dtype, field.path());
    require(bytes_of(shape, result_.dtype, field.path()) == bytes, field.path(), " is ", text_of(shape),
            ", which does not hold ", bytes / size_of(result_.dtype), " elements");
    return shape;
  }

  int sites_reached(const Field& field, Step& step, const ValueSpec& x) const {
    step.rulebook = position_in(result_.rulebooks, field["rulebook"]);
    const RulebookSpec& rulebook = result_.rulebooks[step.rulebook];
    require(rulebook.levels.empty(), field.path(), " cannot take a join as its rulebook");
    require(!step.inverse || rulebook.geometry.kind != Kind::kSubmanifold, field.path(),
            " is the inverse of a submanifold rulebook");
    require_on(step.inverse ? rulebook.output : rulebook.input, x, field["inputs"]);
    return step.inverse ? rulebook.input : rulebook.output;
  }

  ValueSpec sparse(const Field& field, int sites, int64_t channels) const {
    require(channels >= 1 && channels <= kMaxChannels, field.path(), " has ", channels, " channels; it must have 1 to ",
            kMaxChannels);
    ValueSpec value{sites, {result_.capacities.at(result_.sites[sites].name), channels}};
    bytes_of(value.shape, result_.dtype, field.path());
    return value;
  }

  // A value that the step being read takes.
  int use(const Field& field, bool is_dense = false) {
    const int value = position_in(result_.values, field);
    require((result_.values[value].sites == kNone) == is_dense, field.path(),
            is_dense ? " is sparse, but must be dense" : " is dense, but must be sparse");
    result_.values[value].last_use = static_cast<int>(result_.steps.size());
    return value;
  }

  void require_int8(bool wanted, int value, const Field& field) const {
    require(result_.values[value].scale.has_value() == wanted, field.path(), wanted ? " must be" : " cannot be",
            " int8, but value ", value, wanted ? " is not" : " is");
  }

  void require_on(int sites, const ValueSpec& value, const Field& field) const {
    require(value.sites == sites, field.path(), " must lie on the sites of ", result_.sites[sites].name,
            ", not those of ", result_.sites[value.sites].name);
  }

  void require_like(const ValueSpec& wanted, const ValueSpec& value, const Field& field) const {
    require_on(wanted.sites, value, field);
    require(value.channels() == wanted.channels(), field.path(), " must have ", wanted.channels(), " channels, not ",
            value.channels());
  }

  int sites_named(const Field& field) const {
    const auto& all = result_.sites;
    const auto found =
        std::find_if(all.begin(), all.end(), [&](const SitesSpec& sites) { return sites.name == field.text(); });
    require(found != all.end(), field.path(), " refers to nothing: no earlier sites are named ", field.text());
    return static_cast<int>(found - all.begin());
  }

  // Empty if the key is absent.
  std::string vector_named(const Field& field, const char* key, const ValueSpec& value) const {
    return field.has(key) ? tensor_named(field[key], DType::kFloat32, {value.channels()}) : "";
  }

  std::string tensor_named(const Field& field, std::optional<DType> dtype, const std::vector<int64_t>& shape) const {
    const std::string& name = field.text();
    const auto found = file_.tensors.find(name);
    require(!name.empty() && found != file_.tensors.end(), field.path(), " refers to nothing: no tensor is named ",
            name);
    require(found->second.dtype == dtype, field.path(), " cannot take the dtype of tensor ", name);
    require(found->second.shape == shape, field.path(), " must have the shape ", text_of(shape), ", but tensor ", name,
            " has ", text_of(found->second.shape));
    return name;
  }

  const NetworkFile& file_;
  const Network::Capacities& overrides_;
  std::set<std::string> names_;
  Structure result_{};
};
}  // namespace

Structure read_structure(const NetworkFile& file, const Network::Capacities& overrides) {
  const nlohmann::json parsed = parse_json(file.structure, "the network's structure");
  return Reader(file, overrides).read({parsed, "network"});
}

}  // namespace spconv::detail
