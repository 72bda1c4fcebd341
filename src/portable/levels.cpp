#include "portable/levels.h"

#include "bytes.h"
#include "portable/for_each.h"
#include "portable/scalar.h"
#include "portable/window.h"

namespace spconv::detail {

namespace {
template <class Word>
struct AppendLevel {
  Rows rows;
  Space space;
  const int32_t* coordinates;
  int scale, width;
  const Word* features;
  const int32_t* begin;  // null for the first level
  int32_t *end, *stacked_indices;
  Word* stacked_features;

  SPCONV_HD void operator()(int64_t row, int column) const {
    const int64_t first = begin != nullptr ? *begin : 0;
    if (row == 0 && column == 0) *end = static_cast<int32_t>(first + rows.in_use());
    if (row >= rows.in_use()) return;
    stacked_features[(first + row) * width + column] = features[row * width + column];
    if (column != 0 || !space.holds(space.load(coordinates, row))) return;
    const int32_t* const given = coordinates + row * (1 + space.ndim);
    int32_t* const flat = stacked_indices + (first + row) * space.ndim;
    flat[0] = given[0];
    for (int axis = 1; axis < space.ndim; ++axis) flat[axis] = given[1 + axis] * scale;
  }
};
}  // namespace

Stack stack_levels(const Context& context, const std::vector<Level>& levels, int row_bytes) {
  Stack stack;
  for (const Level& level : levels) stack.capacity += level.sites->rows();
  const int64_t integers = stack.capacity * levels[0].sites->grid().ndim();
  stack.ends = {context, static_cast<int64_t>(levels.size())};
  stack.indices = {context, integers};
  stack.features = {context, stack.capacity * row_bytes};
  fill_bytes(context, stack.indices.on(context), 0xff, integers * sizeof(int32_t));

  const auto append_all = [&](auto word) {
    using Word = decltype(word);
    const int width = row_bytes / static_cast<int>(sizeof(Word));
    for (size_t i = 0; i < levels.size(); ++i) {
      const Sites& sites = *levels[i].sites;
      int32_t* const end = stack.ends.on(context) + i;
      const AppendLevel<Word> body{{sites.rows(), sites.count().on(context)},
                                   Space(sites.grid()),
                                   sites.coordinates(context),
                                   levels[i].scale,
                                   width,
                                   static_cast<const Word*>(levels[i].features),
                                   i == 0 ? nullptr : end - 1,
                                   end,
                                   stack.indices.on(context),
                                   reinterpret_cast<Word*>(stack.features.on(context))};
      for_each_cell(context, sites.rows(), width, body);
    }
  };
  row_bytes % 16 == 0 ? append_all(Pack<uint32_t, 4>{}) : append_all(uint16_t{});
  return stack;
}

}  // namespace spconv::detail
