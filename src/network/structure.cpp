#include "network/structure.h"

#include "network/json.h"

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
    require(result_.capacities.emplace(name, rows).second, "two capacities are named ", name);
    return name;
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
    result_.voxelizer = {read_capacity(field), grid, static_cast<int>(field["points_per_voxel"].integer(0, kMaxRows))};
  }

  void read_rulebook(const Field& field) {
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
    step.op = static_cast<Op>(field["op"].choice(
        {"convolution", "epilogue", "max_pool", "average_pool", "concatenate", "dense", "sum_pool"}));
    require(step.op <= Op::kDense || file_.version >= 2, field.path(), " is a ", field["op"].text(),
            ", which format version 1 does not have");
    for (const Field& input : field["inputs"].list()) step.inputs.push_back(use(input));
    require(step.inputs.size() == 1 || (step.op == Op::kConcatenate && !step.inputs.empty()), field.path(), " has ",
            step.inputs.size(), " inputs");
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
      default:
        return densified(field, step, x);
    }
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

  ValueSpec with_epilogue(const Field& field, Step& step, ValueSpec y) {
    const auto vector = [&](const char* key) {
      return field.has(key) ? tensor_named(field[key], DType::kFloat32, {y.channels()}) : "";
    };
    step.bias = vector("bias");
    step.mean = vector("mean");
    step.variance = vector("variance");
    step.scale = vector("scale");
    step.shift = vector("shift");
    if (field.has("variance")) step.epsilon = field["epsilon"].number();
    if (field.has("residual")) {
      step.residual = use(field["residual"]);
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
      channels += result_.values[input].channels();
    }
    return sparse(field, first.sites, channels);
  }

  ValueSpec densified(const Field& field, Step& step, const ValueSpec& x) const {
    step.channels_last = field.flag("channels_last");
    const Grid& grid = result_.sites[x.sites].grid;
    const std::vector<int64_t> shape = field["shape"].integers();
    require(bytes_of(shape, result_.dtype, field.path()) ==
                bytes_of({grid.batch_size, grid.volume(), x.channels()}, result_.dtype, field.path()),
            field.path(), " has the shape ", text_of(shape), ", which does not hold ", grid.batch_size, " samples of ",
            text_of(grid.shape), " with ", x.channels(), " channels");
    return {kNone, shape};
  }

  int sites_reached(const Field& field, Step& step, const ValueSpec& x) const {
    step.rulebook = position_in(result_.rulebooks, field["rulebook"]);
    const RulebookSpec& rulebook = result_.rulebooks[step.rulebook];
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
  int use(const Field& field) {
    const int value = position_in(result_.values, field);
    require(result_.values[value].sites != kNone, field.path(), " is dense, and only sparse values can be inputs");
    result_.values[value].last_use = static_cast<int>(result_.steps.size());
    return value;
  }

  void require_on(int sites, const ValueSpec& value, const Field& field) const {
    require(value.sites == sites, field.path(), " must lie on the sites of ", result_.sites[sites].name,
            ", not those of ", result_.sites[value.sites].name);
  }

  int sites_named(const Field& field) const {
    const auto& all = result_.sites;
    const auto found =
        std::find_if(all.begin(), all.end(), [&](const SitesSpec& sites) { return sites.name == field.text(); });
    require(found != all.end(), field.path(), " refers to nothing: no earlier sites are named ", field.text());
    return static_cast<int>(found - all.begin());
  }

  std::string tensor_named(const Field& field, DType dtype, const std::vector<int64_t>& shape) const {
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
  Structure result_{};
};
}  // namespace

Structure read_structure(const NetworkFile& file, const Network::Capacities& overrides) {
  const nlohmann::json parsed = parse_json(file.structure, "the network's structure");
  return Reader(file, overrides).read({parsed, "network"});
}

}  // namespace spconv::detail
