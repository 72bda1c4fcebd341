// Which input row feeds which output row through which tap.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "spconv/sites.h"

namespace spconv {

// For each tap and row, the source row that it reads, or -1: entries[tap * pitch() + row]. The padding from rows()
// to pitch() holds -1. Immutable; the other forms derive from the entries on demand, once, and may be asked for
// from any thread.
class Table {
 public:
  static constexpr int kRowAlignment = 256;
  static constexpr int kMaskRows = 64;
  static constexpr int64_t pitch_for(int64_t rows) {
    return (rows + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  }

  // The entries without holes. Tap t has counts[t] pairs, from t * pitch() on, in ascending order of row. Only the
  // first lists() taps are stored; a later one is its mirror image with sources and rows swapped.
  struct Pairs {
    Buffer<int32_t> sources, rows, counts;
  };

  // Adjacent positions of the sorted form, with the union of the masks of each half.
  struct alignas(16) Tile {
    int32_t first_position;
    uint32_t first_half, second_half;
  };

  // The entries with their rows ordered so that rows with like taps are adjacent. CUDA only.
  struct Sorted {
    Buffer<int32_t> entries;
    Buffer<int32_t> order;   // [pitch]: the row at each position; rows() or more in the padding
    Buffer<uint32_t> masks;  // for each kMaskRows positions, bit t / taps_per_bit() says that tap t may be in use
    Buffer<Tile> tiles;      // those of kRowAlignment positions, then those of half as many; each the heaviest first
  };

  // Symmetric: row a reads b at a tap exactly when b reads a at the opposite one.
  Table(Buffer<int32_t> entries, int taps, int64_t rows, int64_t source_rows, bool symmetric = false,
        Buffer<int32_t> count = {})
      : taps_(taps),
        rows_(rows),
        source_rows_(source_rows),
        symmetric_(symmetric),
        count_(std::move(count)),
        entries_(std::move(entries)) {}

  // The reverse of a table that outlives it. Where each source feeds hundreds of rows, it would be nearly all holes, so
  // it stores no entries unless they are asked for, and layers make a few rows at a time.
  explicit Table(const Table* reverse, Buffer<int32_t> count = {})
      : taps_(reverse->taps_),
        rows_(reverse->source_rows_),
        source_rows_(reverse->rows_),
        symmetric_(false),
        count_(std::move(count)),
        implied_by_(reverse) {}

  const Table* implied_by() const { return implied_by_; }
  int taps() const { return taps_; }
  bool is_symmetric() const { return symmetric_; }
  int lists() const { return symmetric_ ? taps_ / 2 + 1 : taps_; }
  int64_t rows() const { return rows_; }
  int64_t source_rows() const { return source_rows_; }
  int64_t pitch() const { return pitch_for(rows_); }

  // Of a mask. Up to a quarter more than the least if that divides the taps, so that bits follow the lines of a kernel
  // such as 5x5x5: a tile often uses only one of its planes.
  int taps_per_bit() const {
    const int least = (taps_ + 31) / 32;
    for (int taps = least; taps > 1 && 4 * taps <= 5 * least; ++taps) {
      if (taps_ % taps == 0) return taps;
    }
    return least;
  }
  int mask_bits() const { return (taps_ - 1) / taps_per_bit() + 1; }

  // As Sites::count. Rows past it read nothing, and kernels may skip them. The sorted form keeps the rows in use within
  // the first pitch_for(count) positions.
  const Buffer<int32_t>& count() const { return count_; }

  // Valid for the table's life.
  const int32_t* entries(const Context& context) const;

  // The same for one use, of all taps or at least the first `taps`. The sorted form replaces entries that nobody has
  // asked to keep, and they are then restored.
  Buffer<int32_t> entries_for_now(const Context& context) const { return entries_for_now(context, taps_); }
  Buffer<int32_t> entries_for_now(const Context& context, int taps) const;

  const Pairs& pairs(const Context& context) const;
  const std::vector<int32_t>& host_pair_counts(const Context& context) const;  // waits for the device, once

  const Sorted* sorted() const;  // null unless it has been made

  // Where in Sorted::tiles those of so many positions begin.
  int64_t first_tile_of(int positions) const { return positions < kRowAlignment ? pitch() / kRowAlignment : 0; }

  // Sorting pays only when enough arithmetic follows. Each caller says how many microseconds it would save, and how
  // many such uses it expects, its own included. It gets null until those savings and the ones forgone exceed the cost.
  // With finite weights, results do not depend on which form a kernel reads.
  const Sorted* sorted_if_worthwhile(const Context& context, double saving, double uses = 1) const;

 private:
  int taps_;
  int64_t rows_, source_rows_;
  bool symmetric_;
  Buffer<int32_t> count_;
  const Table* implied_by_ = nullptr;

  mutable std::recursive_mutex mutex_;
  mutable Buffer<int32_t> entries_;
  mutable bool keeps_entries_ = false;
  mutable Pairs pairs_;
  mutable std::vector<int32_t> host_pair_counts_;
  mutable Sorted sorted_;
  mutable double forgone_ = 0;
  mutable int64_t unsorted_calls_ = 0;
  mutable bool tried_sorting_ = false;
};

// Immutable. Duplicate coordinates: in a submanifold rulebook every row reads itself at the centre tap; everywhere
// else the first row stands for the site.
class Rulebook {
 public:
  // What a submanifold table has that others lack.
  struct Submanifold {
    int centre = -1;            // the tap at which each row reads itself; -1 if the table is not submanifold
    bool odd = false;           // every kernel size is odd
    Buffer<int32_t> first_row;  // [rows]: the first row on the same site; absent without duplicates

    Submanifold() = default;
    explicit Submanifold(const std::vector<int64_t>& kernel) : centre(0), odd(true) {
      for (const int64_t size : kernel) {
        centre = static_cast<int>(centre * size + size / 2);
        odd = odd && size % 2 == 1;
      }
    }
  };

  // Waits for the device once: for the count of new sites, or for the input's validity. It never waits if the input has
  // a capacity; new sites then need one too.
  static std::shared_ptr<Rulebook> build(const Context& context, std::shared_ptr<const Sites> input,
                                         const Geometry& geometry, const Capacity* capacity = nullptr);

  // Around entries that exist already. Within a tap no two rows may read one source, submanifold duplicates aside.
  Rulebook(int device, Buffer<int32_t> entries, int taps, int64_t output_rows, int64_t input_rows,
           Submanifold submanifold, std::shared_ptr<const Sites> output = nullptr, Buffer<int32_t> input_count = {});

  // Around the entries of the reverse table, which imply the table. Not submanifold.
  static std::shared_ptr<Rulebook> from_reverse(int device, Buffer<int32_t> entries, int taps, int64_t output_rows,
                                                int64_t input_rows, std::shared_ptr<const Sites> output = nullptr,
                                                std::shared_ptr<const Sites> input = nullptr);

  // The rulebook with inputs and outputs swapped. Null unless this one was made from its reverse table.
  const Rulebook* opposite() const { return opposite_.get(); }
  int device() const { return device_; }
  int taps() const { return table_.taps(); }
  int64_t input_rows() const { return table_.source_rows(); }
  int64_t output_rows() const { return table_.rows(); }
  const std::shared_ptr<const Sites>& output_sites() const { return output_; }
  const Submanifold& submanifold() const { return submanifold_; }

  // Rows are outputs, sources are inputs.
  const Table& table() const { return table_; }

  // True if the reverse table is table() with its taps in the opposite order.
  bool is_symmetric() const { return table_.is_symmetric(); }

  // Rows are inputs, sources are outputs. With submanifold duplicates there are twice as many sources: source
  // output_rows() + r stands for the sum of all the rows on the site whose first row is r.
  const Table& reverse_table(const Context& caller) const;

 private:
  Rulebook(std::shared_ptr<const Rulebook> opposite, std::shared_ptr<const Sites> output)
      : device_(opposite->device_),
        table_(&opposite->table_, output ? output->count() : Buffer<int32_t>()),
        output_(std::move(output)),
        opposite_(std::move(opposite)) {}

  int device_;
  Table table_;
  Submanifold submanifold_;
  std::shared_ptr<const Sites> output_;
  Buffer<int32_t> input_count_;
  std::shared_ptr<const Rulebook> opposite_;

  mutable std::mutex mutex_;
  mutable std::unique_ptr<Table> reverse_;
};

// Rulebook::build in two halves, for layers that create sites. Work queued between the two hides the wait.
class RulebookBuilder {
 public:
  // Queues the search for the output sites.
  RulebookBuilder(const Context& context, std::shared_ptr<const Sites> input, Geometry geometry,
                  const Capacity* capacity = nullptr);

  // Waits for their count, unless they have a capacity, and queues the table.
  std::shared_ptr<Rulebook> finish(const Context& caller) const;

 private:
  std::shared_ptr<const Sites> input_;
  Geometry geometry_;
  Sites output_;
};

}  // namespace spconv
