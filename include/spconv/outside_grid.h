// What becomes of rows whose coordinates lie outside the grid.
#pragma once

#include <string>

namespace spconv {

// Is told of the first such row, and returns to keep them all or throws to refuse them. A kept row has no neighbours
// and is nobody's neighbour: a submanifold table gives it its centre tap, other tables and dense arrays leave it out.
using OutsideGridHandler = void (*)(const std::string& finding);

// For the whole process. Sites::validate and Status::check call the handler, on their caller's thread. Without one they
// throw std::invalid_argument, as they always do for a coordinate that does not fit in 32 bits.
void set_outside_grid_handler(OutsideGridHandler handler);

}  // namespace spconv
