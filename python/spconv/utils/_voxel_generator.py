"""The 1.x voxelizers: NumPy in and out, over PointToVoxel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spconv.pytorch.utils import PointToVoxel

_Array = NDArray[Any]


def _range_maxima(values: _Array, begins: _Array, ends: _Array) -> _Array:
    """The maximum of each values[begin:end], or -inf: two runs of a power of two in length cover any range."""
    maxima = np.full((len(begins), *values.shape[1:]), -np.inf, values.dtype)
    lengths, run = ends - begins, 1
    while run <= lengths.max(initial=0):
        now = (lengths >= run) & (lengths < 2 * run)
        maxima[now] = np.maximum(values[begins[now]], values[ends[now] - run])
        values, run = np.maximum(values[:-run], values[run:]), 2 * run
    return maxima


def _window_maxima(values: _Array, rows: _Array, columns: _Array, size: int) -> _Array:
    """For each cell, the maximum over those in the size x size window around it. The work grows as log(size).

    Rows are paired into ever taller bands. A window is at most two bands of each height, and its part of a band is a
    range of that band's cells in order of column.
    """
    pitch = int(columns.max(initial=0)) + 1
    size = min(size, 2 * max(pitch, int(rows.max(initial=0)) + 1))
    before, after = size // 2, size - size // 2
    left, right = (columns - before).clip(min=0), (columns + after).clip(max=pitch)
    first, end = (rows - before).clip(min=0), rows + after
    maxima = values
    while (is_open := first < end).any():
        keys = rows * pitch + columns
        order = keys.argsort()
        for band, is_left_over in ((first, first % 2 == 1), (end - 1, end % 2 == 1)):
            begins, ends = np.searchsorted(keys[order], [band * pitch + left, band * pitch + right])
            maxima = np.maximum(maxima, _range_maxima(values[order], begins, np.where(is_open & is_left_over, ends, 0)))
        first, end, rows = (first + 1) // 2, end // 2, rows // 2
    return maxima


def _height_ranges(voxels: _Array, filled: _Array, coordinates: _Array, block_factor: int, block_size: int) -> _Array:
    """For each voxel, the z range of the kept points in the block_size x block_size columns around its own."""
    rows, columns = (coordinates[:, 1:].astype(np.int64) // min(block_factor, 2**31)).T
    heights = np.where(filled[..., None], voxels[..., 2:3] * np.array([1, -1], voxels.dtype), -np.inf)
    _, first, column_of_voxel = np.unique(rows << 31 | columns, return_index=True, return_inverse=True)
    order = column_of_voxel.argsort()
    starts = np.searchsorted(column_of_voxel[order], np.arange(len(first)))
    extremes = np.maximum.reduceat(heights.max(1)[order], starts)
    ranges: _Array = _window_maxima(extremes, rows[first], columns[first], block_size).sum(1)[column_of_voxel]
    return ranges


def points_to_voxel(
    points: Any,
    voxel_size: ArrayLike,
    coors_range: ArrayLike,
    coor_to_voxelidx: object = None,
    max_points: int = 35,
    max_voxels: int = 20000,
    full_mean: bool = False,
    block_filtering: bool = False,
    block_factor: int = 1,
    block_size: int = 8,
    height_threshold: float = 0.2,
    height_high_threshold: float = 3.0,
    pad_output: bool = False,
) -> dict[str, Any]:
    """Returns `voxels`, `coordinates` (zyx), `num_points_per_voxel`, `voxel_point_mask` and `voxel_num`.

    `coor_to_voxelidx` is unused. `full_mean` fills empty slots with the mean of the voxel's kept points, and
    `pad_output` pads the arrays with zeros to `max_voxels`. `block_filtering` keeps a voxel only if the points around
    it span a height strictly between the thresholds; see VoxelGeneratorV2.
    """
    points = np.asarray(points.numpy() if hasattr(points, "numpy") else points)
    if points.ndim != 2:
        raise ValueError(f"points must be [N, features], but have shape {list(points.shape)}")
    voxelizer = PointToVoxel(
        np.ravel(voxel_size).tolist(), np.ravel(coors_range).tolist(), points.shape[1], max_voxels, max_points
    )
    if block_filtering and (voxelizer.ndim != 3 or block_factor < 1 or block_size < 1):
        raise ValueError(
            "block filtering needs 3 axes and a positive block_factor and block_size, "
            f"not {voxelizer.ndim}, {block_factor} and {block_size}"
        )
    voxels, coordinates, counts = (tensor.numpy() for tensor in voxelizer(points, empty_mean=full_mean))
    filled = np.arange(max_points) < counts[:, None]
    arrays = {
        "voxels": voxels,
        "coordinates": coordinates,
        "num_points_per_voxel": counts,
        "voxel_point_mask": filled[..., None].astype(voxels.dtype),
    }
    if block_filtering:
        ranges = _height_ranges(voxels, filled, coordinates, block_factor, block_size)
        kept = (ranges > np.float32(height_threshold)) & (ranges < np.float32(height_high_threshold))
        arrays = {name: array[kept] for name, array in arrays.items()}
    count = len(arrays["voxels"])
    if pad_output:
        arrays = {name: np.pad(a, [(0, max_voxels - count)] + [(0, 0)] * (a.ndim - 1)) for name, a in arrays.items()}
    return {**arrays, "voxel_num": count}


class _Generator:
    def __init__(
        self, voxel_size: ArrayLike, point_cloud_range: ArrayLike, max_num_points: int, max_voxels: int, **options: Any
    ) -> None:
        self._voxel_size = np.array(voxel_size, np.float32)
        self._point_cloud_range = np.array(point_cloud_range, np.float32)
        self._max_num_points = max_num_points
        self._max_voxels = max_voxels
        self._options = options
        sizes, bounds = self._voxel_size.tolist(), self._point_cloud_range.tolist()
        checked = PointToVoxel(sizes, bounds, len(sizes), max_voxels, max_num_points)
        self._grid_size = np.array(checked.grid_size[::-1], np.int64)

    @property
    def voxel_size(self) -> _Array:
        return self._voxel_size

    @property
    def point_cloud_range(self) -> _Array:
        return self._point_cloud_range

    @property
    def max_num_points_per_voxel(self) -> int:
        return self._max_num_points

    @property
    def grid_size(self) -> _Array:
        """In **xyz** order."""
        return self._grid_size

    def _generate(self, points: Any, max_voxels: int | None, pad_output: bool) -> dict[str, Any]:
        return points_to_voxel(
            points,
            self._voxel_size,
            self._point_cloud_range,
            max_points=self._max_num_points,
            max_voxels=max_voxels or self._max_voxels,
            pad_output=pad_output,
            **self._options,
        )


class VoxelGenerator(_Generator):
    """Voxelizes arrays on the CPU, as PointToVoxel does.

    Empty slots hold zeros whatever `full_mean` says: it is on by default, and callers sum over a voxel's slots.
    """

    def __init__(
        self,
        voxel_size: ArrayLike,
        point_cloud_range: ArrayLike,
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = True,
    ) -> None:
        super().__init__(voxel_size, point_cloud_range, max_num_points, max_voxels)

    def generate(self, points: Any, max_voxels: int | None = None) -> tuple[_Array, _Array, _Array]:
        """Returns voxels, zyx coordinates and counts."""
        return self._triple(self._generate(points, max_voxels, pad_output=False))

    def generate_multi_gpu(self, points: Any, max_voxels: int | None = None) -> tuple[_Array, _Array, _Array]:
        """As generate, padded with zeros to `max_voxels`."""
        return self._triple(self._generate(points, max_voxels, pad_output=True))

    @staticmethod
    def _triple(result: dict[str, Any]) -> tuple[_Array, _Array, _Array]:
        return result["voxels"], result["coordinates"], result["num_points_per_voxel"]


class VoxelGeneratorV2(_Generator):
    """Voxelizes arrays on the CPU, as PointToVoxel does, and can drop flat or very tall regions.

    With `block_filtering`, the grid is cut into columns of `block_factor` x `block_factor` voxels. A voxel stays if
    the z range of the kept points in the `block_size` x `block_size` columns around it lies strictly between
    `height_threshold` and `height_high_threshold`.
    """

    def __init__(
        self,
        voxel_size: ArrayLike,
        point_cloud_range: ArrayLike,
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        block_factor: int = 8,
        block_size: int = 3,
        height_threshold: float = 0.1,
        height_high_threshold: float = 2.0,
    ) -> None:
        super().__init__(
            voxel_size,
            point_cloud_range,
            max_num_points,
            max_voxels,
            full_mean=full_mean,
            block_filtering=block_filtering,
            block_factor=block_factor,
            block_size=block_size,
            height_threshold=height_threshold,
            height_high_threshold=height_high_threshold,
        )

    def generate(self, points: Any, max_voxels: int | None = None) -> dict[str, Any]:
        """Returns what points_to_voxel does."""
        return self._generate(points, max_voxels, pad_output=False)

    def generate_multi_gpu(self, points: Any, max_voxels: int | None = None) -> dict[str, Any]:
        """As generate, with the arrays padded with zeros to `max_voxels`."""
        return self._generate(points, max_voxels, pad_output=True)
