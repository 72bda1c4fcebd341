#include "spconv/status.h"

#include <algorithm>

#include "bytes.h"
#include "report.h"
#include "require.h"

namespace spconv {

using namespace detail;

struct Status::Slot {
  std::string name;
  int64_t capacity;
  Grid grid;
  std::unique_ptr<Report> report;
};

CapacityError::CapacityError(const std::string& name, int64_t needed, int64_t capacity)
    : std::runtime_error(name + " needs a capacity of " + std::to_string(needed) + " rows, but has " +
                         std::to_string(capacity)),
      name(name),
      needed(needed) {}

Status::Status() = default;
Status::~Status() = default;

Findings* Status::findings_for(const Context& context, const Capacity& capacity, const Grid& grid) {
  auto slot = std::find_if(slots_.begin(), slots_.end(), [&](const Slot& each) { return each.name == capacity.name; });
  if (slot == slots_.end()) slot = slots_.insert(slot, {capacity.name, 0, grid, std::make_unique<Report>(context)});
  require(slot->report->device() == context.device(), "a status serves one device");
  slot->capacity = capacity.rows;
  slot->grid = grid;
  return slot->report->target();
}

void Status::check(const Context& context) {
  synchronize(context);
  std::vector<std::pair<const Slot*, Findings>> faults;
  for (const Slot& slot : slots_) {
    Findings& findings = *slot.report->target();
    if (findings.bad_row >= 0 || findings.misfit != 0) faults.emplace_back(&slot, findings);
    findings.bad_row = -1;
    findings.misfit = 0;
  }
  for (const auto& [slot, findings] : faults) {
    require(findings.misfit >= 0, slot->name, " was given a count of ", findings.misfit, " rows");
    judge_outside_rows(findings, slot->grid);
    if (findings.misfit != 0) throw CapacityError(slot->name, findings.misfit, slot->capacity);
  }
}

int64_t Status::rows(const std::string& name) const {
  for (const Slot& slot : slots_) {
    if (slot.name == name) return slot.report->target()->rows;
  }
  refuse("no sites are named ", name);
}

}  // namespace spconv
