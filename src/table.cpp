#include "bytes.h"
#include "cuda_entry.h"
#include "implied.h"
#include "require.h"
#include "spconv/rulebook.h"
#include "tuning.h"

namespace spconv {

namespace {
Table::Pairs make_pairs(const Context& context, const Table& table) {
  if constexpr (cuda::kBuilt) {
    if (context.is_cuda()) return cuda::make_pairs(context, table);
  }
  const int64_t pitch = table.pitch();
  Table::Pairs pairs{{context, table.lists() * pitch}, {context, table.lists() * pitch}, {context, table.lists()}};
  const int32_t* all_entries = table.entries(context);  // takes the lock, which the pool's threads cannot
  context.parallel_for(table.lists(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t tap = begin; tap < end; ++tap) {
      const int32_t* entries = all_entries + tap * pitch;
      int32_t* sources = pairs.sources.on(context) + tap * pitch;
      int32_t* rows = pairs.rows.on(context) + tap * pitch;
      int32_t count = 0;
      for (int32_t row = 0; row < table.rows(); ++row) {
        if (entries[row] < 0) continue;
        sources[count] = entries[row];
        rows[count++] = row;
      }
      pairs.counts.on(context)[tap] = count;
    }
  });
  return pairs;
}
}  // namespace

const int32_t* Table::entries(const Context& context) const {
  const std::lock_guard lock(mutex_);
  entries_ = entries_for_now(context);
  keeps_entries_ = true;
  return entries_.on(context);
}

Buffer<int32_t> Table::entries_for_now(const Context& context, int taps) const {
  detail::require(taps >= 1 && taps <= taps_, "the table has ", taps_, " taps; ", taps, " were asked for");
  const std::lock_guard lock(mutex_);
  if constexpr (cuda::kBuilt) {
    if (!entries_ && sorted_.order) return cuda::restore_entries(context.for_sites(), *this, sorted_, taps);
  }
  if (!entries_ && implied_by_ != nullptr) return detail::implied_entries(context.for_sites(), *this, 0, rows_);
  return entries_;
}

const Table::Pairs& Table::pairs(const Context& context) const {
  const std::lock_guard lock(mutex_);
  if (!pairs_.counts) pairs_ = make_pairs(context, *this);
  return pairs_;
}

const std::vector<int32_t>& Table::host_pair_counts(const Context& context) const {
  const Pairs& stored = pairs(context);
  const std::lock_guard lock(mutex_);
  if (host_pair_counts_.empty()) {
    std::vector<int32_t> counts(lists());
    detail::copy_to_host(context, counts.data(), stored.counts.on(context), counts.size() * sizeof(int32_t));
    host_pair_counts_ = std::move(counts);
  }
  return host_pair_counts_;
}

const Table::Sorted* Table::sorted() const {
  const std::lock_guard lock(mutex_);
  return sorted_.order ? &sorted_ : nullptr;
}

const Table::Sorted* Table::sorted_if_worthwhile([[maybe_unused]] const Context& context, double saving,
                                                 double uses) const {
  const std::lock_guard lock(mutex_);
  if (sorted_.order) return &sorted_;
  if constexpr (cuda::kBuilt) {
    const int passes = cuda::sort_passes(*this);
    const double words = static_cast<double>(rows_) * (tuning::kSortWordsPerRow + taps_);
    unsorted_calls_ += saving > 0;
    const bool is_for_one_pass = !count_ && unsorted_calls_ <= tuning::kMostCallsOfOnePass;
    const double cost = tuning::kSortMicroseconds + (is_for_one_pass ? tuning::kEagerSortMicroseconds : 0) +
                        tuning::kSortPassMicroseconds * passes + words * tuning::kSortMicrosecondsPerWord;
    const double gain = forgone_ + uses * saving;
    forgone_ += saving;
    if (context.is_cuda() && rows_ > 0 && !tried_sorting_ && gain > cost) {
      tried_sorting_ = true;  // should memory run out, a retry does without
      sorted_ = cuda::make_sorted(context.for_sites(), *this);
      if (!keeps_entries_) entries_ = {};
      return &sorted_;
    }
  }
  return nullptr;
}

}  // namespace spconv
