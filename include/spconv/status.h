// Work that never waits for the device. Its arrays have a capacity that the host chose, the number of rows in use stays
// on the device, and a Status collects the faults that only the device can find.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "spconv/context.h"
#include "spconv/geometry.h"

namespace spconv {

namespace detail {
struct Findings;
class Report;
}  // namespace detail

class Status;

struct Capacity {
  int64_t rows = 0;  // at least 1
  std::string name;  // of the layer, for errors; one name for each set of sites in a frame
  Status* status = nullptr;
};

// There were more sites than their capacity. The rest were left out, so later layers may need more room too.
class CapacityError : public std::runtime_error {
 public:
  CapacityError(const std::string& name, int64_t needed, int64_t capacity);

  std::string name;
  int64_t needed;
};

// For one stream at a time. It must outlive the work that reports to it.
class Status {
 public:
  Status();
  ~Status();
  Status(const Status&) = delete;
  Status& operator=(const Status&) = delete;

  // Waits for the stream. Throws for the first fault of any frame since the last check, and forgets them all:
  // std::invalid_argument for a coordinate outside the grid or a negative count, otherwise CapacityError.
  void check(const Context& context);

  // The rows that the named sites had in the last frame. Valid after a check.
  int64_t rows(const std::string& name) const;

 private:
  friend class Sites;
  struct Slot;

  detail::Findings* findings_for(const Context& context, const Capacity& capacity, const Grid& grid);

  std::vector<Slot> slots_;
};

}  // namespace spconv
