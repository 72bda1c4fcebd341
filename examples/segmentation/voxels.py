"""From scans to the network's input. All of it runs on the scans' device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from spconv.pytorch import SparseConvTensor
from spconv.pytorch.utils import tensor_from_points

SENSOR_HEIGHT = 1.73  # metres above the road


def augment(points: Tensor, rng: np.random.Generator) -> Tensor:
    """Turns, mirrors, scales, tilts and shifts a scan, and varies its remission: one affine map of its four columns."""
    angle = rng.uniform(0, 2 * np.pi)
    cos, sin = np.cos(angle), np.sin(angle)
    matrix = np.diag([1, 1, 1, rng.uniform(0.85, 1.15)])
    matrix[:2, :2] = np.array([[cos, sin], [-sin, cos]]) * [1, rng.choice([-1, 1])] * rng.uniform(0.85, 1.15, 2)
    matrix[:2, 2] = rng.normal(0, 0.02, 2)
    shift = rng.normal(0, [0.1, 0.1, 0.1, 0.02])
    affine = torch.tensor(np.vstack([matrix, shift]), dtype=points.dtype).to(points.device, non_blocking=True)
    return torch.addmm(affine[4], points, affine[:4])


def point_features(points: Tensor) -> Tensor:
    """Height, distance, remission and roughness, each of about unit size.

    Roughness tells grass from paving by bumps that are smaller than a voxel. It compares a point's distance with those
    before and after it, so the points must be in the order in which each beam took them, as they are in KITTI's files.
    """
    distance = points[:, :3].norm(dim=1)
    bump = (distance.roll(1) + distance.roll(-1) - 2 * distance).abs()
    height, remission = points[:, 2] + SENSOR_HEIGHT, points[:, 3]
    return torch.stack([height, distance.log1p() / 2, 7 * remission - 2, (bump + 0.01).log() + 3], 1)


def voxelize(clouds: list[Tensor], size: float) -> tuple[SparseConvTensor, Tensor]:
    """A batch whose voxels hold the mean features of their points, and the row of each point."""
    features = [point_features(points) for points in clouds]
    x, placement = tensor_from_points([points[:, :3] for points in clouds], features, quantization_size=size)
    return x, placement.inverse
