#include "spconv/onto.h"

#include "reference.h"

namespace spconv::test {

class Onto : public WithLayers {
 protected:
  std::vector<int32_t> entries_of(const Rulebook& rulebook) const {
    return download(rulebook.table().entries(context), rulebook.taps() * rulebook.table().pitch());
  }
};

TEST_P(Onto, ALayersOwnOutputsGetItsPairs) {
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    const Layer layer = random_layer(kKinds[trial % 3], 1 + trial % 4, trial < 3 ? 0 : integer(1, 200), false);
    const auto rulebook = rulebook_onto(context, *make_sites(layer.inputs, layer.grid), layer.rulebook->output_sites(),
                                        {Stencil::of(layer.geometry)});
    std::vector<int32_t> expected(rulebook->taps() * rulebook->table().pitch(), -1);
    for (const Pair& pair : layer.pairs) expected.at(pair.tap * rulebook->table().pitch() + pair.output) = pair.input;
    ASSERT_EQ(entries_of(*rulebook), expected);
  }
}

TEST_P(Onto, AnyCoordinatesMayAskButOnlyTheFirstRowOfASiteReads) {
  const auto input = make_sites({{0, 2}, {0, 3}, {0, 2}}, {1, {4}});
  const Stencil next{{1}, {1}, {1}, {0}, {1}};
  const Buffer<int32_t> asked = upload<int32_t>({0, 1, 0, 1, 0, 2, 0, INT32_MAX, 0, -2, 1, 1, -1, 1});
  const Buffer<int32_t> found(context, 7);
  look_up(context, *input, asked.on(context), 7, {next}, found.on(context));
  EXPECT_EQ(download(found.on(context), 7), (std::vector<int32_t>{0, 0, 1, -1, -1, -1, -1}));

  std::vector<int32_t> entries =
      entries_of(*rulebook_onto(context, *input, make_sites({{0, 1}, {0, 1}, {0, 2}}, {1, {9}}), {next}));
  entries.resize(4);
  EXPECT_EQ(entries, (std::vector<int32_t>{0, -1, 1, -1}));
  EXPECT_REFUSED("divisor", rulebook_onto(context, *input, input, {{{1}, {1}, {0}, {0}, {0}}}));
  EXPECT_REFUSED("axes", rulebook_onto(context, *input, make_sites({}, {1, {2, 2}}), {next}));
}

SPCONV_ON_EACH_DEVICE(Onto);

}  // namespace spconv::test
