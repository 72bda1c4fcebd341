#pragma once

#include "portable/portable.h"
#include "spconv/rulebook.h"

namespace spconv::detail {

// A table's pairs as a layer reads them: for each tap, the rows of y and of x. The table's rows are y's, or x's for an
// inverse layer.
class PairLists {
 public:
  PairLists(const Context& context, const Table& table, bool inverse)
      : pitch_(table.pitch()), taps_(table.taps()), lists_(table.lists()) {
    const Table::Pairs& pairs = table.pairs(context);
    y_ = (inverse ? pairs.sources : pairs.rows).on(context);
    x_ = (inverse ? pairs.rows : pairs.sources).on(context);
    counts_ = pairs.counts.on(context);
  }

  SPCONV_HD int taps() const { return taps_; }
  SPCONV_HD int64_t pitch() const { return pitch_; }
  SPCONV_HD int list_of(int tap) const { return tap < lists_ ? tap : taps_ - 1 - tap; }

  // On the device.
  SPCONV_HD int count(int tap) const { return counts_[list_of(tap)]; }
  SPCONV_HD const int32_t* y_rows(int tap) const { return (tap < lists_ ? y_ : x_) + list_of(tap) * pitch_; }
  SPCONV_HD const int32_t* x_rows(int tap) const { return (tap < lists_ ? x_ : y_) + list_of(tap) * pitch_; }

 private:
  const int32_t *y_, *x_, *counts_;
  int64_t pitch_;
  int taps_, lists_;
};

}  // namespace spconv::detail
