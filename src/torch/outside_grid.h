#pragma once

namespace spconv::pytorch {

// Leaves rows outside the grid to spconv.constants.SPCONV_OUTSIDE_GRID.
void ask_python_about_rows_outside();

}  // namespace spconv::pytorch
