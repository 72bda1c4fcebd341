// Putting a frame's voxels where a graph reads them.
#pragma once

#include "spconv/context.h"

namespace spconv::detail {

// Both arrays are aligned to 16 bytes.
struct Copy {
  void* target;
  const void* source;
  int64_t bytes;
};

// Makes both copies and sets the count in one launch: the device is idle until they are queued.
void load_voxels(const Context& context, const Copy& features, const Copy& indices, int32_t* count, int32_t rows);

}  // namespace spconv::detail
