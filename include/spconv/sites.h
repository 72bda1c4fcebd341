// The active sites of a sparse tensor, with the index that finds a site's row.
#pragma once

#include <memory>

#include "spconv/context.h"
#include "spconv/geometry.h"
#include "spconv/status.h"

namespace spconv {

enum class IndexType { kInt32, kInt64 };

namespace detail {
struct IndexLayout;
struct Node;
struct SiteIndex;
}  // namespace detail

// Immutable. Holds its own copy of the coordinates, so the caller may change or free the original.
class Sites {
 public:
  // `indices` is [rows, 1 + ndim], batch first, in any order, duplicates allowed. Does not wait for the device:
  // coordinates outside the grid are reported by validate(), which every consumer calls.
  Sites(const Context& context, const void* indices, IndexType type, int64_t rows, Grid grid);

  // With a capacity: `indices` has room for that many rows, and `count`, on the device, says how many are in use.
  // Nothing that consumes such sites waits for the device. Their features have rows() rows, and those past the count
  // hold anything.
  Sites(const Context& context, const void* indices, IndexType type, const int32_t* count, Grid grid,
        const Capacity& capacity);

  const Grid& grid() const { return grid_; }
  int64_t rows() const { return rows_; }
  int device() const { return device_; }

  // The rows in use, on the device; absent without a capacity.
  const Buffer<int32_t>& count() const { return count_; }

  // Waits, the first time, for the device's verdict. Throws if a coordinate is outside the grid, unless it is kept
  // (outside_grid.h). With a capacity, that is left to the Status.
  void validate() const;
  bool has_duplicates() const;  // not with a capacity

  const int32_t* coordinates(const Context& context) const { return coordinates_.on(context); }  // [rows, 1 + ndim]
  detail::SiteIndex index(const Context& context) const;

 private:
  friend class RulebookBuilder;

  // The sites that `input` reaches. Their count and coordinates are left to the RulebookBuilder.
  Sites(const Context& context, const Sites& input, const Geometry& geometry, const Capacity* capacity);

  void take(const Context& context, const void* indices, IndexType type, const int32_t* count,
            const Capacity* capacity);

  // Each of `rows` rows brings at most `leaves_per_row` leaves.
  detail::IndexLayout allocate_index(const Context& context, int64_t rows, int64_t leaves_per_row);

  template <class Keys>
  void build_index(const Context& context, detail::IndexLayout layout, const Keys& keys, const Capacity* capacity);

  Grid grid_;
  int64_t rows_ = 0;
  int device_ = Context::kCpu;
  int depth_ = 0;
  Buffer<int32_t> count_;
  Buffer<int32_t> coordinates_;
  Buffer<detail::Node> nodes_;
  Buffer<int32_t> row_of_rank_;  // absent when the rows are distinct and ascending by construction
  std::shared_ptr<detail::Report> report_;
};

}  // namespace spconv
