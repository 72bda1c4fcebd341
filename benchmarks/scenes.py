"""The voxels that are timed: a scan on the grid that is usual for each network, and closed surfaces."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    features: Tensor
    indices: Tensor
    shape: list[int]
    size: int

    def tensor(self, api: ModuleType) -> Any:
        """With a copy of the indices, so that no library can recognise them from an earlier call."""
        return api.SparseConvTensor(self.features, self.indices.clone(), self.shape, self.size)


def _shuffled(samples: list[Tensor], shape: list[int], channels: int, dtype: torch.dtype) -> Batch:
    """From each sample's cells [N, 3]. A training loader leaves them in no order, which is the hardest for gathers."""
    rows = [cells[torch.randperm(len(cells))] for cells in samples]
    indices = torch.cat([torch.nn.functional.pad(cells, (1, 0), value=i) for i, cells in enumerate(rows)]).int()
    return Batch(torch.randn(len(indices), channels, device=indices.device).to(dtype), indices, shape, len(samples))


@dataclass(frozen=True)
class Grid:
    """`voxel` and `low` are x, y, z in metres, and `shape` is z, y, x."""

    voxel: tuple[float, float, float]
    low: tuple[float, float, float]
    shape: tuple[int, int, int]

    @property
    def bounds(self) -> list[float]:
        return [*self.low, *(a + b * n for a, b, n in zip(self.low, self.voxel, self.shape[::-1], strict=True))]

    def batch(self, points: Tensor, size: int, channels: int, dtype: torch.dtype) -> Batch:
        """Copies of the scan, each turned a fifth of a radian further, with random features."""
        x, y, z = points[:, :3].double().unbind(1)
        samples = []
        for sample in range(size):
            cos, sin = math.cos(sample / 5), math.sin(sample / 5)
            turned = torch.stack([z, x * sin + y * cos, x * cos - y * sin], 1)
            cells = ((turned - x.new_tensor(self.low[::-1])) / x.new_tensor(self.voxel[::-1])).floor()
            samples.append(cells[((cells >= 0) & (cells < x.new_tensor(self.shape))).all(1)].long().unique(dim=0))
        return _shuffled(samples, list(self.shape), channels, dtype)


KITTI = Grid((0.05, 0.05, 0.1), (0, -40, -3), (41, 1600, 1408))
WAYMO = Grid((0.1, 0.1, 0.15), (-75.2, -75.2, -2), (41, 1504, 1504))
CUBIC = Grid((0.1, 0.1, 0.1), (-80, -80, -2), (128, 1600, 1600))
SEMANTIC_KITTI = Grid((0.05, 0.05, 0.05), (-80, -80, -6.4), (256, 3200, 3200))
COARSE = Grid((0.4, 0.4, 0.6), WAYMO.low, (11, 376, 376))


@dataclass(frozen=True)
class Sphere:
    """The cells that a sphere passes through, in a cube of `side` cells: a surface, as generative models have."""

    side: int

    def batch(self, points: Tensor, size: int, channels: int, dtype: torch.dtype) -> Batch:
        offsets = (torch.arange(self.side, device=points.device) - (self.side - 1) / 2).abs()
        centres, radius = torch.stack(torch.meshgrid(offsets, offsets, offsets, indexing="ij"), -1), self.side / 2 - 0.1
        crossed = ((centres - 0.5).norm(dim=-1) <= radius) & (radius < (centres + 0.5).norm(dim=-1))
        return _shuffled([crossed.nonzero()] * size, [self.side] * 3, channels, dtype)
