#include "network/steps.h"

#include "portable/levels.h"
#include "portable/permute.h"
#include "portable/rows.h"
#include "portable/unpooling.h"
#include "spconv/convolution.h"
#include "spconv/dense.h"
#include "spconv/int8.h"
#include "spconv/lookup.h"
#include "spconv/pooling.h"
#include "spconv/segments.h"

namespace spconv::detail {

namespace {
class Pass {
 public:
  Pass(const Context& context, const Structure& structure, const Weights& weights, Status& status)
      : context_(context),
        structure_(structure),
        weights_(weights),
        status_(status),
        sites_(structure.sites.size()),
        rulebooks_(structure.rulebooks.size()),
        values_(structure.values.size()) {}

  std::vector<Value> run(const FrameInput& input) && {
    take(input);
    for (int i = 0; i < static_cast<int>(structure_.steps.size()); ++i) {
      const Step& step = structure_.steps[i];
      values_[i + 1] = allocate(structure_.values[i + 1]);
      run(step, structure_.values[i + 1], values_[i + 1].on(context_));
      const auto release = [&](int value) {
        if (value != kNone && structure_.values[value].last_use <= i) values_[value] = {};
      };
      for (const int value : step.inputs) release(value);
      release(step.residual);
      release(i + 1);
    }
    std::vector<Value> outputs;
    for (const OutputSpec& output : structure_.outputs) {
      const int sites = structure_.values[output.value].sites;
      outputs.push_back({values_[output.value], sites == kNone ? nullptr : sites_[sites]});
    }
    return outputs;
  }

 private:
  void take(const FrameInput& input) {
    const Grid& grid = structure_.sites[0].grid;
    const Capacity capacity = capacity_of(0);
    auto indices = Buffer<int32_t>::borrow(input.indices);
    auto count = Buffer<int32_t>::borrow(input.ends);
    values_[0] = Buffer<std::byte>::borrow(static_cast<std::byte*>(input.values));
    if (const auto& voxelizer = structure_.voxelizer) {
      indices = {context_, capacity.rows * (1 + grid.ndim())};
      count = {context_, 1};
      values_[0] = allocate(structure_.values[0]);
      VoxelMeans means;
      means.points = {input.values, DType::kFloat32, structure_.capacities.at(voxelizer->name), channels_of(0)};
      means.ends = input.ends;
      means.batch_size = static_cast<int>(grid.batch_size);
      means.max_points = voxelizer->points_per_voxel;
      means.max_voxels = voxelizer->voxels_per_cloud;
      means.dtype = structure_.dtype;
      means.capacity = capacity.rows;
      voxel_means(context_, voxelizer->grid, means, values_[0].on(context_), indices.on(context_), count.on(context_));
    }
    sites_[0] =
        std::make_shared<Sites>(context_, indices.on(context_), IndexType::kInt32, count.on(context_), grid, capacity);
  }

  void run(const Step& step, const ValueSpec& result, void* y) {
    const DType dtype = structure_.dtype;
    const void* x = values_[step.inputs[0]].on(context_);
    if (step.op == Op::kPermute) return permute(context_, x, size_of(dtype), step.view, step.axes, y);
    const int channels = channels_of(step.inputs[0]);
    const Sites& sites = *sites_[structure_.values[step.inputs[0]].sites];
    const auto rows = [&] { return Rows{sites.rows(), sites.count().on(context_)}; };
    const auto features = [&] { return Features{x, dtype, rows(), channels}; };
    const auto quantization = [&](float scale) {
      return Quantization{sites.rows(), channels, dtype, scale, rows().count};
    };
    const std::optional<float> scale = structure_.values[step.inputs[0]].scale;
    switch (step.op) {
      case Op::kConvolution:
      case Op::kInt8Convolution: {
        Convolution conv;
        conv.rulebook = rulebook_of(step);
        conv.inverse = step.inverse;
        conv.in_channels = channels;
        conv.out_channels = result.channels();
        conv.groups = step.groups;
        conv.dtype = conv.weight_dtype = dtype;
        conv.allow_tf32 = step.allow_tf32;
        if (!scale) return convolve(context_, conv, x, tensor(step.weight), y, epilogue_of(step));
        return convolve_int8(context_, conv, static_cast<const int8_t*>(x),
                             static_cast<const int8_t*>(tensor(step.weight)), y,
                             int8_epilogue_of(step, *scale, result));
      }
      case Op::kQuantize:
        return quantize(context_, quantization(*result.scale), x, static_cast<int8_t*>(y));
      case Op::kDequantize:
        return dequantize(context_, quantization(*scale), static_cast<const int8_t*>(x), y);
      case Op::kEpilogue:
        return apply_epilogue(context_, dtype, rows(), channels, x, epilogue_of(step), y);
      case Op::kMaxPool:
        return max_pool(context_, {rulebook_of(step), channels, dtype}, x, y, step.floor_at_zero);
      case Op::kAveragePool:
        return average_pool(context_, {rulebook_of(step), channels, dtype}, x, y);
      case Op::kSumPool:
        return sum_pool(context_, {rulebook_of(step), channels, dtype}, x, y);
      case Op::kConcatenate: {
        const int bytes = scale ? 1 : size_of(dtype);
        int first = 0;
        for (const int part : step.inputs) {
          place_bytes(context_, rows(), values_[part].on(context_), bytes * channels_of(part), y,
                      bytes * result.channels(), bytes * first);
          first += channels_of(part);
        }
        return;
      }
      case Op::kDense: {
        const DenseLayout layout = step.channels_last ? DenseLayout::kChannelsLast : DenseLayout::kChannelsFirst;
        return to_dense(context_, {&sites, channels, size_of(dtype), layout}, x, y);
      }
      case Op::kAverageUnpool:
        return average_unpool(context_, {rulebook_of(step), channels, dtype}, x, y);
      case Op::kMaxUnpool:
        return max_unpool(context_, {rulebook_of(step), channels, dtype}, x, values_[step.inputs[1]].on(context_), y);
      case Op::kGlobalPool: {
        const Buffer<int32_t> samples(context_, sites.rows()), members(context_, sites.rows());
        find_samples(context_, sites, samples.on(context_), members.on(context_));
        return reduce(step.reduce, {x, dtype, sites.rows(), channels}, members, sites.grid().batch_size, y);
      }
      case Op::kJoinLevels:
        return join_levels(step, channels, y);
      case Op::kActivation:
        return activate(context_, features(), step.function, static_cast<float>(step.slope), y);
      case Op::kLayerNorm:
        return layer_norm(context_, features(), static_cast<const float*>(tensor(step.scale)),
                          static_cast<const float*>(tensor(step.shift)), static_cast<float>(step.epsilon), y);
      case Op::kSumChannels:
        return sum_channels(context_, features(), result.channels(), y);
      case Op::kPermute:
        break;
    }
  }

  // y[i] comes from the rows of x whose id is i, for `count` values of i.
  void reduce(Reduce kind, const Matrix& x, const Buffer<int32_t>& ids, int64_t count, void* y) const {
    const Buffer<int32_t> order(context_, x.rows), starts(context_, count + 1);
    const Segments segments{order.on(context_), starts.on(context_), x.rows, count};
    sort_into_segments(context_, ids.on(context_), segments);
    if (kind == Reduce::kMax) return max_segments(context_, segments, x, y, nullptr);
    sum_segments(context_, segments, x, nullptr, kind == Reduce::kMean, y);
  }

  void join_levels(const Step& step, int channels, void* y) {
    const RulebookSpec& join = structure_.rulebooks[step.rulebook];
    std::vector<Level> levels;
    for (size_t i = 0; i < join.levels.size(); ++i) {
      levels.push_back({sites_[join.levels[i]].get(), join.scales[i], values_[step.inputs[i]].on(context_)});
    }
    const Stack stack = stack_levels(context_, levels, channels * size_of(structure_.dtype));
    const int32_t* const indices = stack.indices.on(context_);
    const Capacity capacity = capacity_of(join.output);
    std::shared_ptr<const Sites>& joined = sites_[join.output];
    if (!joined) {  // a window of one tap finds the distinct sites
      const Grid& grid = structure_.sites[join.output].grid;
      const std::vector<int64_t> ones(grid.ndim(), 1), zeros(grid.ndim(), 0);
      const int32_t* const count = stack.ends.on(context_) + levels.size() - 1;
      const auto stacked = std::make_shared<Sites>(context_, indices, IndexType::kInt32, count, grid,
                                                   Capacity{stack.capacity, stack_name(capacity.name), &status_});
      joined = Rulebook::build(context_, stacked, {Kind::kRegular, ones, ones, zeros, ones, zeros}, &capacity)
                   ->output_sites();
    }
    const Buffer<int32_t> rows(context_, stack.capacity);
    find_rows(context_, *joined, indices, IndexType::kInt32, stack.capacity, rows.on(context_));
    reduce(Reduce::kSum, {stack.features.on(context_), structure_.dtype, stack.capacity, channels}, rows, capacity.rows,
           y);
  }

  // Built at its first use, so that in a graph the steps before that do not wait for it. Its input sites exist by then:
  // the step's input lies on them, or on sites made from them.
  const Rulebook* rulebook_of(const Step& step) {
    std::shared_ptr<const Rulebook>& rulebook = rulebooks_[step.rulebook];
    if (!rulebook) {
      const RulebookSpec& spec = structure_.rulebooks[step.rulebook];
      const Capacity capacity = capacity_of(spec.output);
      rulebook = Rulebook::build(context_, sites_[spec.input], spec.geometry, &capacity);
      sites_[spec.output] = rulebook->output_sites();
    }
    return rulebook.get();
  }

  Epilogue epilogue_of(const Step& step) const {
    Epilogue epilogue;
    epilogue.bias.data = tensor(step.bias);
    epilogue.mean.data = tensor(step.mean);
    epilogue.variance.data = tensor(step.variance);
    epilogue.scale.data = tensor(step.scale);
    epilogue.shift.data = tensor(step.shift);
    epilogue.epsilon = step.epsilon;
    if (step.residual != kNone) epilogue.residual = values_[step.residual].on(context_);
    epilogue.relu = step.relu;
    return epilogue;
  }

  Int8Epilogue int8_epilogue_of(const Step& step, float input_scale, const ValueSpec& result) const {
    Int8Epilogue epilogue;
    epilogue.input_scale = input_scale;
    epilogue.weight_scale = static_cast<const float*>(tensor(step.weight_scale));
    epilogue.bias = static_cast<const float*>(tensor(step.bias));
    if (step.residual != kNone) {
      epilogue.residual = values_[step.residual].on(context_);
      epilogue.residual_scale = structure_.values[step.residual].scale;
    }
    epilogue.relu = step.relu;
    epilogue.output_scale = result.scale;
    return epilogue;
  }

  Capacity capacity_of(int sites) const {
    const std::string& name = structure_.sites[sites].name;
    return {structure_.capacities.at(name), name, &status_};
  }

  Buffer<std::byte> allocate(const ValueSpec& value) const {
    const auto dtype = value.scale ? std::nullopt : std::optional(structure_.dtype);
    return {context_, bytes_of(value.shape, dtype, "a step's result")};
  }

  int channels_of(int value) const { return structure_.values[value].channels(); }
  const void* tensor(const std::string& name) const { return name.empty() ? nullptr : weights_.at(name); }

  const Context& context_;
  const Structure& structure_;
  const Weights& weights_;
  Status& status_;
  std::vector<std::shared_ptr<const Sites>> sites_;
  std::vector<std::shared_ptr<const Rulebook>> rulebooks_;
  std::vector<Buffer<std::byte>> values_;
};
}  // namespace

std::vector<Value> run_steps(const Context& context, const Structure& structure, const Weights& weights,
                             const FrameInput& input, Status& status) {
  return Pass(context, structure, weights, status).run(input);
}

}  // namespace spconv::detail
