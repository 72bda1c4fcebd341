#pragma once

#include "spconv/convolution.h"

namespace spconv::pytorch {

// Sets what override_choice and override_tiling have asked for.
void apply_overrides(Convolution& conv);

}  // namespace spconv::pytorch
