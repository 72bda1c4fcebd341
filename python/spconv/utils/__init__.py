"""The NumPy voxelizers of spconv 1.x and 2.x, box overlap and non-maximum suppression, and reading point clouds."""

from contextlib import nullcontext

from spconv._native import _C
from spconv.utils._boxes import (
    non_max_suppression,
    non_max_suppression_cpu,
    rbbox_intersection,
    rbbox_iou,
    rotate_non_max_suppression_cpu,
)
from spconv.utils._point2voxel import (
    Point2VoxelCPU1d,
    Point2VoxelCPU2d,
    Point2VoxelCPU3d,
    Point2VoxelCPU4d,
    Point2VoxelGPU1d,
    Point2VoxelGPU2d,
    Point2VoxelGPU3d,
    Point2VoxelGPU4d,
)
from spconv.utils._read import read_points
from spconv.utils._voxel_generator import VoxelGenerator, VoxelGeneratorV2, points_to_voxel

CPU_ONLY_BUILD: bool = not _C.has_cuda

__all__ = [
    "CPU_ONLY_BUILD",
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "Point2VoxelGPU1d",
    "Point2VoxelGPU2d",
    "Point2VoxelGPU3d",
    "Point2VoxelGPU4d",
    "VoxelGenerator",
    "VoxelGeneratorV2",
    "non_max_suppression",
    "non_max_suppression_cpu",
    "nullcontext",
    "points_to_voxel",
    "rbbox_intersection",
    "rbbox_iou",
    "read_points",
    "rotate_non_max_suppression_cpu",
]
