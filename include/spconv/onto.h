// Looking sites up from given coordinates, and rulebooks whose output sites the caller gives.
#pragma once

#include <memory>
#include <vector>

#include "spconv/rulebook.h"

namespace spconv {

// A box of taps, numbered row-major, with one entry for each axis. At kernel position r the coordinate o reads
// (o * scale + shift + r * step) / divisor of its own sample, if that is a whole number.
struct Stencil {
  std::vector<int64_t> kernel, scale, shift, step, divisor;

  // What the geometry's layer reads from each of its outputs.
  static Stencil of(const Geometry& geometry);
};

// Checks the stencils, whose taps follow one another.
int taps_of(const std::vector<Stencil>& stencils, int ndim);

// entries[tap * rows + row] becomes the first row on the site that is read, or -1. `coordinates` is [rows, 1 + ndim],
// aligned to 16 bytes, and may hold any values.
void look_up(const Context& context, const Sites& sites, const int32_t* coordinates, int64_t rows,
             const std::vector<Stencil>& stencils, int32_t* entries);

// The two grids may differ in size. Of output rows that share a site, only the first reads anything. Waits for the
// device only if either set of sites has yet to be validated.
std::shared_ptr<Rulebook> rulebook_onto(const Context& caller, const Sites& input, std::shared_ptr<const Sites> output,
                                        const std::vector<Stencil>& stencils);

}  // namespace spconv
