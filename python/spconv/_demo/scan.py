"""Reading LiDAR scans."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float32]
"""[N, 4]: x, y and z in metres, and intensity."""


def read_scan(path: Path) -> Points:
    """A KITTI .bin, a nuScenes .pcd.bin, or an .npy of [N, 3 or more]. Raises OSError or ValueError."""
    name = path.name.lower()
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")
    if name.endswith(".npy"):
        table = _read_array(path)
    elif name.endswith(".bin"):
        table = _read_records(path, columns=5 if name.endswith(".pcd.bin") else 4)
    else:
        raise ValueError(f"{path} is not a KITTI .bin, a nuScenes .pcd.bin or an .npy file")
    points = np.zeros((len(table), 4), np.float32)
    points[:, : table.shape[1]] = table[:, :4]
    return points


def _read_records(path: Path, columns: int) -> NDArray[np.float32]:
    data, record = path.read_bytes(), 4 * columns
    if len(data) % record:
        raise ValueError(f"{path} is truncated: {len(data):,} bytes is not a whole number of {record}-byte points")
    return np.frombuffer(data, "<f4").reshape(-1, columns)


def _read_array(path: Path) -> NDArray[np.generic]:
    try:
        array: NDArray[np.generic] = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is truncated, or is not a NumPy array of numbers ({error})") from error
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold numbers [points, 3 or more], not {array.dtype} {list(array.shape)}")
    if len(array) == 0:
        raise ValueError(f"{path} is empty: it holds no points")
    return array
