// Random sites and layers, and their rulebooks by brute force.
#pragma once

#include <map>

#include "harness.h"
#include "spconv/rulebook.h"

namespace spconv::test {

using Site = std::vector<int64_t>;  // batch first

struct Pair {
  int tap;
  int32_t input, output;
};

struct Layer {
  Grid grid;
  std::vector<Site> inputs, outputs;
  Geometry geometry;
  std::vector<Pair> pairs;
  std::shared_ptr<const Rulebook> rulebook;
};

inline std::map<Site, int32_t> first_rows(const std::vector<Site>& sites) {
  std::map<Site, int32_t> rows;
  for (size_t row = 0; row < sites.size(); ++row) rows.emplace(sites[row], static_cast<int32_t>(row));
  return rows;
}

// The output site that `site` feeds through the tap; empty if there is none.
inline Site reached(const Geometry& geometry, const Grid& output, Site site, int tap) {
  for (int axis = output.ndim() - 1; axis >= 0; --axis) {
    const int64_t k = geometry.kernel[axis], s = geometry.stride[axis], p = geometry.padding[axis];
    const int64_t d = geometry.dilation[axis], r = tap % k;
    tap /= static_cast<int>(k);
    int64_t& at = site[1 + axis];
    if (geometry.kind == Kind::kSubmanifold) {
      at -= (r - k / 2) * d;
    } else if (geometry.kind == Kind::kTransposed) {
      at = at * s - p + r * d;
    } else {
      at = (at + p - r * d) % s == 0 ? (at + p - r * d) / s : -1;
    }
    if (at < 0 || at >= output.shape[axis]) return {};
  }
  return site;
}

// Fills in the layer's outputs and pairs.
inline void connect(Layer& layer) {
  const Grid output = layer.geometry.output_grid(layer.grid);
  const bool submanifold = layer.geometry.kind == Kind::kSubmanifold;
  std::map<Site, std::vector<Pair>> arrivals;
  for (const auto& [site, row] : first_rows(layer.inputs)) {
    for (int tap = 0; tap < layer.geometry.taps(); ++tap) {
      const Site target = reached(layer.geometry, output, site, tap);
      if (!target.empty()) arrivals[target].push_back({tap, row, -1});
    }
  }
  if (submanifold) {
    layer.outputs = layer.inputs;
  } else {
    for (const auto& arrival : arrivals) layer.outputs.push_back(arrival.first);
  }
  for (int32_t row = 0; row < static_cast<int32_t>(layer.outputs.size()); ++row) {
    for (const Pair& pair : arrivals[layer.outputs[row]]) {
      const bool centre = submanifold && layer.inputs[pair.input] == layer.inputs[row];
      layer.pairs.push_back({pair.tap, centre ? row : pair.input, row});
    }
  }
}

class WithLayers : public OnDevice {
 protected:
  std::vector<Site> random_sites(const Grid& grid, int64_t draws, bool duplicates) {
    std::vector<Site> sites;
    std::map<Site, int> seen;
    for (int64_t draw = 0; draw < draws; ++draw) {
      Site site = {integer(0, grid.batch_size - 1)};
      for (const int64_t size : grid.shape) site.push_back(integer(0, size - 1));
      if (seen[site]++ == 0 || duplicates) sites.push_back(site);
    }
    return sites;
  }

  std::shared_ptr<const Sites> make_sites(const std::vector<Site>& sites, const Grid& grid) const {
    std::vector<int64_t> flat;
    for (const Site& site : sites) flat.insert(flat.end(), site.begin(), site.end());
    return std::make_shared<Sites>(context, upload(flat).on(context), IndexType::kInt64, sites.size(), grid);
  }

  Layer make_layer(const Grid& grid, const std::vector<Site>& inputs, const Geometry& geometry) const {
    Layer layer{grid, inputs, {}, geometry, {}, Rulebook::build(context, make_sites(inputs, grid), geometry)};
    connect(layer);
    return layer;
  }

  Layer random_layer(Kind kind, int ndim, int64_t draws, bool duplicates) {
    Grid grid{integer(1, 3), {}};
    Geometry geometry{kind, {}, {}, {}, {}, {}};
    for (int axis = 0; axis < ndim; ++axis) {
      const int64_t kernel = kind == Kind::kSubmanifold ? 2 * integer(0, ndim < 3 ? 2 : 1) + 1 : integer(1, 3);
      grid.shape.push_back(integer(5, ndim == 1 ? 200 : 40 / ndim));
      geometry.kernel.push_back(kernel);
      geometry.stride.push_back(integer(1, 3));
      geometry.padding.push_back(integer(0, 1));
      geometry.dilation.push_back(integer(1, 2));
      geometry.output_padding.push_back(kind == Kind::kTransposed ? integer(0, geometry.stride.back() - 1) : 0);
    }
    return make_layer(grid, random_sites(grid, draws, duplicates), geometry);
  }
};

constexpr Kind kKinds[] = {Kind::kSubmanifold, Kind::kRegular, Kind::kTransposed};

}  // namespace spconv::test
