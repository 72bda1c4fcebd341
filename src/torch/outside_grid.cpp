#include "outside_grid.h"

#include <pybind11/pybind11.h>

#include "spconv/outside_grid.h"

namespace spconv::pytorch {

// Python holds the switch. It is asked only once such a row has been found, so other input pays nothing.
void ask_python_about_rows_outside() {
  set_outside_grid_handler([](const std::string& finding) {
    const pybind11::gil_scoped_acquire gil;
    const pybind11::object refusal = pybind11::module_::import("spconv._outside_grid").attr("refusal")(finding);
    if (!refusal.is_none()) throw std::invalid_argument(refusal.cast<std::string>());
  });
}

}  // namespace spconv::pytorch
