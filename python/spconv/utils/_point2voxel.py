"""The 2.x voxelizers that speak cumm's tensors, as wrappers of PointToVoxel that need no cumm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray

from spconv.pytorch.utils import PointToVoxel


class TensorView:
    """What callers use of a cumm tensor. The bundled `cumm.tensorview` calls it `Tensor`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    @property
    def ndim(self) -> int:
        return self._tensor.dim()

    @property
    def size(self) -> int:
        return self._tensor.numel()

    def dim(self, axis: int) -> int:
        return self._tensor.shape[axis]

    def cpu(self) -> TensorView:
        return TensorView(self._tensor.cpu())

    def cuda(self) -> TensorView:
        return TensorView(self._tensor.cuda())

    def clone(self) -> TensorView:
        return TensorView(self._tensor.clone())

    def numpy(self) -> NDArray[Any]:
        """A copy."""
        return self._tensor.cpu().numpy().copy()

    def numpy_view(self) -> NDArray[Any]:
        """A view of a result on the CPU. Later calls of the voxelizer leave it alone."""
        return self._tensor.numpy()


_Result = TensorView  # as stored pickles name it
_Views = tuple[TensorView, TensorView, TensorView]


class _Point2Voxel:
    _ndim: ClassVar[int]
    _device: ClassVar[str] = "cpu"

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._ndim:
            raise ValueError(f"{type(self).__name__} needs a voxel size with {self._ndim} axes, not {len(vsize_xyz)}")
        self._voxelizer = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel, self._device
        )

    @property
    def grid_size(self) -> list[int]:
        """In zyx order."""
        return self._voxelizer.grid_size

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> _Views:
        """Returns voxels, zyx coordinates and counts, each with `numpy()` and `numpy_view()`."""
        return self._run(points, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> _Views:
        """As point_to_voxel, with the mean of each voxel's kept points in its empty slots."""
        return self._run(points, empty_mean=True)

    def _run(self, points: Any, empty_mean: bool) -> _Views:
        if isinstance(points, TensorView):
            points = points._tensor.to(self._device)
        elif self._device == "cuda" and not isinstance(points, torch.Tensor) and hasattr(points, "cpu"):
            points = points.cpu()  # a real cumm's tensor, which has no array while it is on the GPU
        voxels, coordinates, counts = self._voxelizer(points, empty_mean=empty_mean)
        return TensorView(voxels), TensorView(coordinates), TensorView(counts)


class _Point2VoxelGPU(_Point2Voxel):
    _device = "cuda"

    def point_to_voxel_hash(self, points: Any, clear_voxels: bool = True, empty_mean: bool = False) -> _Views:
        """As point_to_voxel, on the current stream."""
        return self._run(points, empty_mean)


class Point2VoxelCPU1d(_Point2Voxel):
    """Voxelizes in 1-D on the CPU."""

    _ndim = 1


class Point2VoxelCPU2d(_Point2Voxel):
    """Voxelizes in 2-D on the CPU."""

    _ndim = 2


class Point2VoxelCPU3d(_Point2Voxel):
    """Voxelizes in 3-D on the CPU."""

    _ndim = 3


class Point2VoxelCPU4d(_Point2Voxel):
    """Voxelizes in 4-D on the CPU."""

    _ndim = 4


class Point2VoxelGPU1d(_Point2VoxelGPU):
    """Voxelizes in 1-D on CUDA."""

    _ndim = 1


class Point2VoxelGPU2d(_Point2VoxelGPU):
    """Voxelizes in 2-D on CUDA."""

    _ndim = 2


class Point2VoxelGPU3d(_Point2VoxelGPU):
    """Voxelizes in 3-D on CUDA."""

    _ndim = 3


class Point2VoxelGPU4d(_Point2VoxelGPU):
    """Voxelizes in 4-D on CUDA."""

    _ndim = 4
