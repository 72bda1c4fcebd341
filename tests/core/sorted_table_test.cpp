#include <bitset>
#include <limits>
#include <numeric>

#include "harness.h"
#include "spconv/rulebook.h"
#include "tuning.h"

namespace spconv::test {

class SortedTables : public OnDevice {
 protected:
  static constexpr double kAlways = std::numeric_limits<double>::infinity();
  static constexpr int kGroup = Table::kRowAlignment;

  // has(row, tap) says which entries are no holes.
  template <class Has>
  std::vector<int32_t> entries_of(int taps, int64_t rows, const Has& has) {
    const int64_t pitch = Table::pitch_for(rows);
    std::vector<int32_t> entries(taps * pitch, -1);
    for (int64_t row = 0; row < rows; ++row) {
      for (int tap = 0; tap < taps; ++tap) {
        if (has(row, tap)) entries[tap * pitch + row] = static_cast<int32_t>((row + tap) % rows);
      }
    }
    return entries;
  }

  static size_t bits_of(const Table::Tile& tile) { return std::bitset<32>(tile.first_half | tile.second_half).count(); }

  // Every tile is listed once, with the taps of its halves, and those in use come first.
  static void expect_tiles(const Table::Tile* tiles, int tile_rows, const std::vector<uint32_t>& masks, int64_t used) {
    const auto mask_of = [&](int first) {
      return std::accumulate(masks.begin() + first, masks.begin() + first + tile_rows / 2, 0U, std::bit_or<>());
    };
    std::vector<bool> seen(masks.size() / tile_rows);
    for (int64_t i = 0; i < static_cast<int64_t>(seen.size()); ++i) {
      const int first = tiles[i].first_position;
      ASSERT_TRUE(first % tile_rows == 0 && !seen.at(first / tile_rows));
      seen[first / tile_rows] = true;
      ASSERT_EQ(tiles[i].first_half, mask_of(first));
      ASSERT_EQ(tiles[i].second_half, mask_of(first + tile_rows / 2));
      ASSERT_EQ(first < Table::pitch_for(used), i * tile_rows < Table::pitch_for(used));
      ASSERT_TRUE(i == 0 || used > tuning::kZoneRows || bits_of(tiles[i]) <= bits_of(tiles[i - 1]));
    }
  }

  void expect_sorted(const std::vector<int32_t>& given, int taps, int rows, int used) const {
    const Table table(upload(given), taps, rows, rows, false,
                      used < rows ? upload<int32_t>({used}) : Buffer<int32_t>());
    ASSERT_EQ(table.sorted(), nullptr);
    const Table::Sorted* sorted = table.sorted_if_worthwhile(context, kAlways);
    ASSERT_NE(sorted, nullptr);
    ASSERT_EQ(table.sorted(), sorted);

    const int64_t pitch = table.pitch(), groups = pitch / kGroup;
    const std::vector<int32_t> entries = download(sorted->entries.on(context), taps * pitch);
    std::vector<int32_t> order = download(sorted->order.on(context), pitch);
    std::vector<uint32_t> masks(pitch);
    for (int64_t i = 0; i < taps * pitch; ++i) {
      const int64_t tap = i / pitch, position = i % pitch;
      ASSERT_EQ(entries[i], given.at(tap * pitch + order[position]));
      if (entries[i] >= 0) masks[position] |= 1U << (tap / table.taps_per_bit());
    }
    std::sort(order.begin(), order.end());
    EXPECT_EQ(std::adjacent_find(order.begin(), order.end()), order.end());

    const std::vector<Table::Tile> tiles = download(sorted->tiles.on(context), 3 * groups);
    for (const int size : {kGroup, kGroup / 2}) expect_tiles(&tiles[table.first_tile_of(size)], size, masks, used);
  }
};

TEST_P(SortedTables, HoldEveryRowAndListTheirTiles) {
  for (const int taps : {1, 3, 27, 32, 49, 125}) {
    for (const auto& [rows, used] : {std::pair{1, 1}, {300, 0}, {700, 700}, {5000, 5000}, {5000, 1300}}) {
      SCOPED_TRACE(testing::Message() << taps << " taps, " << used << " of " << rows << " rows");
      const std::vector<int32_t> given = entries_of(taps, rows, [&, used = used](int64_t row, int tap) {
        return row < used && integer(0, 1 + tap * (row % 40)) == 0;
      });
      expect_sorted(given, taps, rows, used);
    }
  }
}

// So many rows and pairs are sorted in zones, and their groups are ranked in several lots.
TEST_P(SortedTables, MayBeLarge) {
  constexpr int kRows = 600000, kUsed = 560000;
  const auto has = [&](int64_t row, int /*tap*/) { return row < kUsed && integer(0, 3) != 0; };
  expect_sorted(entries_of(3, kRows, has), 3, kRows, kUsed);
}

// Tap 1 is the commonest of all, but rare among the rows that have tap 0. The other taps are tosses of a coin.
TEST_P(SortedTables, GatherTheRowsOfATapThatIsRareOnlyAmongTheirKind) {
  constexpr int kTaps = 27, kRows = 16 * kGroup;
  const auto has = [&](int64_t row, int tap) {
    const bool is_marked = row < kRows / 4;
    if (tap == 0) return is_marked;
    if (tap == 1) return !is_marked || integer(0, 15) == 0;
    return integer(0, 1) == 0;
  };
  const Table table(upload(entries_of(kTaps, kRows, has)), kTaps, kRows, kRows);
  const Table::Sorted* sorted = table.sorted_if_worthwhile(context, kAlways);
  const std::vector<uint32_t> masks = download(sorted->masks.on(context), kRows / Table::kMaskRows);
  // About 64 rows have both taps. Scattered, they would reach nearly all 16 masks of the marked rows.
  EXPECT_LE(std::count_if(masks.begin(), masks.end(), [](uint32_t mask) { return mask % 4 == 3; }), 3);
}

INSTANTIATE_TEST_SUITE_P(On, SortedTables, testing::Values(0), device_name);

}  // namespace spconv::test
