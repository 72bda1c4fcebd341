"""From points to voxels, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from spconv._native import _C
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.checks import check_rows, checked_limit
from spconv.pytorch._toolbox.cells import (
    Placement,
    batched_coordinates,
    from_array,
    sparse_collate,
    sparse_quantize,
    tensor_from_cells,
    tensor_from_points,
)
from spconv.pytorch._toolbox.points import points_to_voxels, voxels_to_points

__all__ = [
    "Placement",
    "PointToVoxel",
    "batched_coordinates",
    "gather_features_by_pc_voxel_id",
    "points_to_voxels",
    "sparse_collate",
    "sparse_quantize",
    "tensor_from_cells",
    "tensor_from_points",
    "voxels_to_points",
]


class PointToVoxel:
    """Groups points into voxels, with the same result on the CPU and on CUDA.

    Voxels are numbered by first appearance and keep their first points, in input order. Past `max_num_voxels` new
    voxels are refused, while those that exist still fill. Points outside the grid, or not finite, are dropped.

    Args:
        vsize_xyz: The size of a voxel on 1 to 4 axes, in the order of a point's columns.
        coors_range_xyz: The lower corner of the grid, then the upper corner.
        num_point_features: The columns of a point, its position included.
        max_num_voxels: The most voxels that a call returns.
        max_num_points_per_voxel: The slots in a voxel.
        device: Where the work runs and the results are.

    Attributes:
        grid_size: The voxels on each axis, in **zyx** order: range / size in fp32, rounded with ties to even.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.vsize_xyz = [float(size) for size in vsize_xyz]
        self.coors_range_xyz = [float(bound) for bound in coors_range_xyz]
        self.grid_size = _C.voxel_grid_shape(self.vsize_xyz, self.coors_range_xyz)[::-1]
        self.ndim = len(self.grid_size)
        self.num_point_features = checked_limit("num_point_features", num_point_features)
        self.max_num_voxels = checked_limit("max_num_voxels", max_num_voxels)
        self.max_num_points_per_voxel = checked_limit("max_num_points_per_voxel", max_num_points_per_voxel)
        self.device = torch.device(device)
        if self.num_point_features < self.ndim:
            raise ValueError(f"num_point_features is {num_point_features}, but a position has {self.ndim} columns")

    def __call__(
        self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns new tensors: voxels [M, slots, features], int32 zyx coordinates [M, ndim] and int32 counts [M].

        Args:
            pc: Points [N, features]: a tensor on the voxelizer's device, an array, or anything with `numpy()`.
            clear_voxels: Has no effect, since no buffer is reused.
            empty_mean: Fills empty slots with the mean of the voxel's kept points instead of zeros.
        """
        return self._voxelize(pc, empty_mean, with_ids=False)[:3]

    def generate_voxel_with_id(
        self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """As a call, and each point's int64 voxel: -1 if the point was dropped or its voxel refused."""
        voxels, coordinates, counts, ids = self._voxelize(pc, empty_mean, with_ids=True)
        assert ids is not None
        return voxels, coordinates, counts, ids

    @eager_only
    def _voxelize(
        self, pc: Any, empty_mean: bool, with_ids: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        points = pc if isinstance(pc, torch.Tensor) else from_array(pc).to(self.device)
        if points.device.type != self.device.type:
            raise ValueError(f"the points are on {points.device}, but the voxelizer is on {self.device}")
        if points.dim() != 2 or points.shape[1] != self.num_point_features:
            raise ValueError(f"points must be [N, {self.num_point_features}], but have shape {list(points.shape)}")
        check_rows("points", points)
        return _C.voxelize(
            points,
            self.vsize_xyz,
            self.coors_range_xyz,
            self.max_num_voxels,
            self.max_num_points_per_voxel,
            bool(empty_mean),
            with_ids,
        )


def gather_features_by_pc_voxel_id(
    seg_res_features: torch.Tensor, pc_voxel_id: torch.Tensor, invalid_value: float = 0
) -> torch.Tensor:
    """Gives each point its voxel's row of `seg_res_features`, or `invalid_value` where its id is -1. Differentiable."""
    ids = pc_voxel_id.to(seg_res_features.device)
    voxels = len(seg_res_features)
    wrong = (ids < -1) | (ids >= voxels)
    if wrong.any():  # on CUDA, indexing would answer with an assertion that ends the context
        raise ValueError(f"voxel id {int(ids[wrong][0])} is out of range for {voxels} voxels")
    # Index -1 is the row appended here.
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    table = torch.cat([seg_res_features, filler])
    if table.requires_grad and table.element_size() == 2:  # so that the gradients of a voxel's points add up in fp32
        return table.float()[ids.long()].to(table.dtype)
    return table[ids.long()]
