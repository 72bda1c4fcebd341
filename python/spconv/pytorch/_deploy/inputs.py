"""A padded model's input, in buffers that stay where they are from call to call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._layers.voxelize import as_clouds
from spconv.pytorch.core import SparseConvTensor, _check_sparse


def _check_like(name: str, given: Tensor, buffer: Tensor) -> None:
    if given.dtype is not buffer.dtype:
        raise TypeError(f"{name} are {given.dtype}, but the example's were {buffer.dtype}")
    if given.device != buffer.device:
        raise ValueError(f"{name} are on {given.device}, but the example's were on {buffer.device}")
    if given.shape[1:] != buffer.shape[1:]:
        raise ValueError(f"{name} are {list(given.shape)}, but the example's had {buffer.shape[1]} columns")


class Voxels:
    """A sparse tensor of up to `capacity` rows."""

    @torch.inference_mode(False)
    def __init__(self, like: Tensor, shape: list[int], batch_size: int, capacity: int) -> None:
        self.features = like.new_zeros(capacity, like.shape[1])
        self.device, self.capacity = like.device, capacity
        self.shape, self.batch_size = shape[:], batch_size
        self.indices = torch.zeros(capacity, 1 + len(shape), dtype=torch.int32, device=self.device)
        self.count = self.indices.new_zeros(1)

    def resized(self, capacity: int) -> Voxels:
        return Voxels(self.features, self.shape, self.batch_size, capacity)

    def load(self, x: SparseConvTensor) -> None:
        _check_sparse("a model captured on a SparseConvTensor", x)
        if x._shape != self.shape or x.batch_size != self.batch_size:
            raise ValueError(
                f"the input has spatial_shape {x._shape} and batch_size {x.batch_size}, but the example had "
                f"{self.shape} and {self.batch_size}"
            )
        features, indices = x._features, x.indices
        if indices.dtype is torch.int64:  # what is outside int32 is outside the grid, and must stay so
            indices = indices.clamp(-(2**31), 2**31 - 1).int()
        _check_like("features", features, self.features)
        _check_like("indices", indices, self.indices)
        rows = features.shape[0]
        if rows != indices.shape[0]:
            raise ValueError(f"features have {rows} rows but indices have {len(indices)}")
        if rows > self.features.shape[0]:
            raise _C.CapacityError(f"input needs a capacity of {rows} rows, but max_voxels is {len(self.features)}")
        _C.load_voxels(features, indices, self.features, self.indices, self.count)


class Clouds:
    """A batch of clouds, with up to `capacity` points in all."""

    @torch.inference_mode(False)
    def __init__(self, like: Tensor, clouds: int, capacity: int) -> None:
        self.points = like.new_zeros(capacity, like.shape[1])
        self.device, self.capacity = like.device, capacity
        self.ends = torch.zeros(clouds, dtype=torch.int32, device=self.device)
        self._each_end = self.ends.unbind()

    def resized(self, capacity: int) -> Clouds:
        return Clouds(self.points, len(self.ends), capacity)

    def load(self, points: Any) -> None:
        clouds = as_clouds(points)
        if len(clouds) != len(self._each_end):
            raise ValueError(f"there are {len(clouds)} clouds, but the example had {len(self.ends)}")
        _check_like("points", clouds[0], self.points)
        total = sum(cloud.shape[0] for cloud in clouds)
        if total > self.points.shape[0]:
            raise _C.CapacityError(f"input needs a capacity of {total} points, but max_points is {len(self.points)}")
        end = 0
        for cloud, slot in zip(clouds, self._each_end, strict=True):
            begin, end = end, end + cloud.shape[0]
            self.points[begin:end] = cloud
            slot.fill_(end)
