"""From points to the features and indices of a sparse tensor."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from spconv.pytorch.utils import PointToVoxel

REACH = 76.8  # metres to each side of the sensor
FLOOR = -4.0
VOXELS = (0.1, 0.2, 41)  # a Voxelizer's arguments for the detection backbones, which take 41 layers down to 2


class Voxelizer:
    """A square grid around the sensor, whose voxels hold the mean of their first five points.

    Args:
        width, height: of a voxel, in metres.
        layers: the voxels from the grid's floor to its ceiling.
    """

    def __init__(self, width: float, height: float, layers: int, device: torch.device) -> None:
        self.bounds = [-REACH, -REACH, FLOOR, REACH, REACH, FLOOR + layers * height]
        self.size = (width, width, height)
        self._group = PointToVoxel(self.size, self.bounds, 4, 2**31 - 1, 5, device)
        self.shape = list(self._group.grid_size)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features [M, 4], indices [M, 4] of sample 0, and each point's row or -1."""
        voxels, coordinates, counts, rows = self._group.generate_voxel_with_id(points)
        return voxels.sum(1) / counts[:, None], nn.functional.pad(coordinates, (1, 0)), rows
