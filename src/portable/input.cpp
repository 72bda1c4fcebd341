#include "portable/input.h"

#include "portable/for_each.h"
#include "portable/scalar.h"

namespace spconv::detail {

namespace {
struct LoadVoxels {
  using Piece = Pack<uint32_t, 4>;

  Copy features, indices;
  int32_t* count;
  int32_t rows;

  SPCONV_HD static void copy_piece(const Copy& copy, int64_t piece) {
    const int64_t first = piece * int64_t{sizeof(Piece)};
    if (first + int64_t{sizeof(Piece)} <= copy.bytes) {
      static_cast<Piece*>(copy.target)[piece] = static_cast<const Piece*>(copy.source)[piece];
      return;
    }
    for (int64_t i = first; i < copy.bytes; ++i) {
      static_cast<char*>(copy.target)[i] = static_cast<const char*>(copy.source)[i];
    }
  }

  SPCONV_HD void operator()(int64_t piece) const {
    if (piece == 0) *count = rows;
    copy_piece(features, piece);
    copy_piece(indices, piece);
  }
};
}  // namespace

void load_voxels(const Context& context, const Copy& features, const Copy& indices, int32_t* count, int32_t rows) {
  const int64_t pieces = std::max(features.bytes, indices.bytes) / int64_t{sizeof(LoadVoxels::Piece)} + 1;
  for_each(context, pieces, LoadVoxels{features, indices, count, rows});
}

}  // namespace spconv::detail
