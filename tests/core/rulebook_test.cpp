#include "reference.h"

namespace spconv::test {

class Rulebooks : public WithLayers {
 protected:
  void expect_sites(const Sites& sites, const std::vector<Site>& expected) const {
    std::vector<int32_t> flat;
    for (const Site& site : expected) flat.insert(flat.end(), site.begin(), site.end());
    EXPECT_EQ(download(sites.coordinates(context), sites.rows() * (1 + sites.grid().ndim())), flat);
  }

  void expect_table(const Table& table, const std::vector<Pair>& pairs, bool reverse) const {
    std::vector<int32_t> entries(table.taps() * table.pitch(), -1), counts(table.taps());
    for (const Pair& pair : pairs) {
      entries.at(pair.tap * table.pitch() + (reverse ? pair.input : pair.output)) = reverse ? pair.output : pair.input;
      ++counts[pair.tap];
    }
    ASSERT_EQ(download(table.entries(context), static_cast<int64_t>(entries.size())), entries);
    // The taps that have no list of their own must be the mirror images of those that have.
    for (int tap = table.lists(); tap < table.taps(); ++tap) {
      const int mirror = table.taps() - 1 - tap;
      ASSERT_EQ(counts[tap], counts[mirror]);
      for (int64_t row = 0; row < table.rows(); ++row) {
        const int32_t source = entries[tap * table.pitch() + row];
        if (source < 0) continue;
        ASSERT_EQ(entries[mirror * table.pitch() + source], row);
      }
    }
    counts.resize(table.lists());
    const int64_t size = table.lists() * table.pitch();
    ASSERT_EQ(table.host_pair_counts(context), counts);

    const std::vector<int32_t> rows = download(table.pairs(context).rows.on(context), size);
    const std::vector<int32_t> sources = download(table.pairs(context).sources.on(context), size);
    for (int64_t first = 0; first < size; first += table.pitch()) {
      for (int64_t row = 0, next = first; row < table.rows(); ++row) {
        if (entries[first + row] < 0) continue;
        ASSERT_EQ(rows[next], row);
        ASSERT_EQ(sources[next++], entries[first + row]);
      }
    }
  }

  void expect_rulebook(const Layer& layer) const {
    const Rulebook& rulebook = *layer.rulebook;
    ASSERT_EQ(rulebook.output_rows(), layer.outputs.size());
    if (layer.geometry.kind != Kind::kSubmanifold) expect_sites(*rulebook.output_sites(), layer.outputs);
    expect_table(rulebook.table(), layer.pairs, false);
    // With submanifold duplicates the reverse table names sums of rows; the convolution's gradient tests those.
    if (!rulebook.submanifold().first_row) expect_table(rulebook.reverse_table(context), layer.pairs, true);
  }

  static Geometry cube(Kind kind, int ndim, int64_t kernel, int64_t stride, int64_t padding) {
    const auto each = [&](int64_t value) { return std::vector<int64_t>(ndim, value); };
    return {kind, each(kernel), each(stride), each(padding), each(1), each(0)};
  }
};

TEST_P(Rulebooks, SitesKeepTheirOwnCopyAndNoticeDuplicates) {
  const Buffer<int32_t> indices = upload<int32_t>({1, 4, 0, 2, 1, 4});
  const Sites two(context, indices.on(context), IndexType::kInt32, 2, {2, {5}});
  const Sites three(context, indices.on(context), IndexType::kInt32, 3, {2, {5}});
  detail::fill_bytes(context, indices.on(context), 0, 6 * sizeof(int32_t));
  EXPECT_FALSE(two.has_duplicates());
  EXPECT_TRUE(three.has_duplicates());
  expect_sites(three, {{1, 4}, {0, 2}, {1, 4}});
}

TEST_P(Rulebooks, CoordinatesOutsideTheGridAreRefused) {
  const Grid grid{2, {4, 64}};
  EXPECT_REFUSED("50", make_sites({{0, 1, 1}, {0, 50, 3}}, grid)->validate());
  EXPECT_REFUSED("-1", make_sites({{0, 1, -1}}, grid)->validate());
  EXPECT_REFUSED("batch", make_sites({{2, 1, 1}}, grid)->validate());
  EXPECT_REFUSED("4294967297", make_sites({{0, 1, (int64_t{1} << 32) + 1}}, grid)->validate());
  for (const Kind kind : kKinds) EXPECT_REFUSED("50", make_layer(grid, {{0, 50, 3}}, cube(kind, 2, 3, 1, 1)));
}

TEST_P(Rulebooks, MatchBruteForce) {
  for (int trial = 0; trial < 72; ++trial) {
    SCOPED_TRACE(trial);
    expect_rulebook(random_layer(kKinds[trial % 3], 1 + trial % 4, trial < 12 ? 0 : integer(1, 300), trial % 5 == 0));
  }
}

TEST_P(Rulebooks, NewSitesServeAsInputs) {
  const Layer first = random_layer(Kind::kRegular, 3, 400, false);
  const std::shared_ptr<const Sites>& sites = first.rulebook->output_sites();
  for (const Kind kind : kKinds) {
    const Geometry geometry = cube(kind, 3, 3, 2, 1);
    Layer second{sites->grid(), first.outputs, {}, geometry, {}, Rulebook::build(context, sites, geometry)};
    connect(second);
    expect_rulebook(second);
  }
}

TEST_P(Rulebooks, KeysMayNeedSixtyFourBits) {
  const Grid grid{32, {1 << 28, 1 << 27}};
  std::vector<Site> sites = random_sites({32, {6, 6}}, 300, false);
  for (size_t row = 0; row < sites.size(); row += 2) {
    sites[row] = {sites[row][0], grid.shape[0] - 1 - sites[row][1], grid.shape[1] - 1 - sites[row][2]};
  }
  for (const Kind kind : kKinds) expect_rulebook(make_layer(grid, sites, cube(kind, 2, 3, 2, 1)));
}

SPCONV_ON_EACH_DEVICE(Rulebooks);

TEST(Geometry, OutputShapes) {
  Geometry geometry{Kind::kRegular, {3, 2}, {2, 3}, {1, 0}, {1, 2}, {0, 0}};
  EXPECT_EQ(geometry.taps(), 6);
  EXPECT_EQ(geometry.output_grid({1, {7, 9}}).shape, (Site{4, 3}));
  EXPECT_REFUSED("axis 1", geometry.output_grid({1, {7, 2}}));
  geometry.kind = Kind::kTransposed;
  geometry.output_padding = {1, 0};
  EXPECT_EQ(geometry.output_grid({1, {7, 9}}).shape, (Site{14, 26}));
}

}  // namespace spconv::test
