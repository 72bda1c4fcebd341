"""The voxelizer as a model's first layer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.backend import current
from spconv.pytorch._sparse.checks import MAX_ROWS, check_grid, checked_limit
from spconv.pytorch.core import SparseConvTensor, _integers
from spconv.pytorch.modules import SparseModule


def as_clouds(points: Any) -> list[Tensor]:
    """One cloud or several, checked to be alike."""
    clouds = list(points) if isinstance(points, (list, tuple)) else [points]
    if not clouds:
        raise ValueError("there must be at least one cloud")
    for cloud in clouds:
        if not isinstance(cloud, Tensor):
            raise TypeError(f"points must be a tensor or a list of tensors, got {type(cloud).__name__}")
        if cloud.dim() != 2:
            raise ValueError(f"a cloud must be [points, features], got {list(cloud.shape)}")
    kinds = [(cloud.shape[1], cloud.dtype, cloud.device) for cloud in clouds]
    if len(set(kinds)) > 1:
        raise ValueError(f"the clouds must agree in columns, dtype and device, got {kinds}")
    return clouds


class Voxelize(SparseModule):
    """From a cloud [points, features], or a list of them, to a sparse tensor of each voxel's mean point.

    The voxels and their order are those of `PointToVoxel`, sample after sample. The features take the module's dtype,
    so that `half()` on a model leaves its points in fp32. There is no gradient.

    Args:
        vsize_xyz: The size of a voxel on 1 to 4 axes, in the order of a point's columns.
        coors_range_xyz: The lower corner of the grid, then the upper corner.
        max_num_points_per_voxel: How many of a voxel's first points make its mean. By default all do.
        spatial_shape: The result's, in zyx order, where it is to be larger than the grid.
        max_num_voxels: How many of a cloud's first voxels are kept, as detectors are trained. By default all are.
    """

    _like: Tensor
    max_num_voxels: int | None = None  # older pickles lack it

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        max_num_points_per_voxel: int | None = None,
        spatial_shape: Sequence[int] | None = None,
        *,
        max_num_voxels: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.vsize_xyz = [float(size) for size in vsize_xyz]
        self.coors_range_xyz = [float(bound) for bound in coors_range_xyz]
        limit = max_num_points_per_voxel
        self.max_num_points_per_voxel = None if limit is None else checked_limit("max_num_points_per_voxel", limit)
        self.max_num_voxels = None if max_num_voxels is None else checked_limit("max_num_voxels", max_num_voxels)
        grid = _C.voxel_grid_shape(self.vsize_xyz, self.coors_range_xyz)[::-1]
        self.spatial_shape = grid if spatial_shape is None else _integers(spatial_shape)
        if len(self.spatial_shape) != len(grid) or any(a < b for a, b in zip(self.spatial_shape, grid, strict=True)):
            raise ValueError(f"spatial_shape {self.spatial_shape} does not hold the grid of {grid} voxels")
        check_grid(self.spatial_shape, 1)
        self.register_buffer("_like", torch.empty(0, device=device, dtype=dtype), persistent=False)

    def _convert_on_load(self, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> None:
        if self._like.is_meta:  # no checkpoint holds it, so `assign=True` would leave it there
            self._like = torch.empty_like(self._like, device="cpu")

    def extra_repr(self) -> str:
        return f"{self.vsize_xyz}, {self.coors_range_xyz}, spatial_shape={self.spatial_shape}"

    def forward(self, points: Tensor | Sequence[Tensor]) -> SparseConvTensor:
        return current().voxelize(self, points)

    def _voxelize(self, points: Any) -> SparseConvTensor:
        clouds = as_clouds(points)
        counts = list(accumulate(map(len, clouds)))
        if counts[-1] > MAX_ROWS:
            raise ValueError(f"points have {counts[-1]} rows; the limit is {MAX_ROWS}")
        joined = clouds[0] if len(clouds) == 1 else _C.join_rows(clouds)
        ends = torch.tensor(counts, dtype=torch.int32, device=joined.device)
        features, indices, count = self._means(joined, ends, len(joined))
        rows = int(count)
        # Copies, since a slice would keep a row for every point alive, and save it.
        features, indices = _C.join_rows([features[:rows]]), _C.join_rows([indices[:rows]])
        return SparseConvTensor(features, indices, self.spatial_shape, len(clouds))

    def _means(self, points: Tensor, ends: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
        grid = self.vsize_xyz, self.coors_range_xyz
        max_points, max_voxels = self.max_num_points_per_voxel or 0, self.max_num_voxels or 0
        return _C.voxel_means(points, ends, *grid, capacity, max_points, self._like, max_voxels)
