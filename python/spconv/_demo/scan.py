"""From a user's points to a scan that the demo's grid holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spconv.utils import read_points

Points = NDArray[np.float32]
"""[N, 4]: x, y and z in metres, and intensity."""


def read_scan(path: Path) -> Points:
    """A scan as its file has it, for networks whose grid lies around the sensor. A missing intensity is 0."""
    cloud = read_points(path)[:, :4].astype(np.float32)
    return np.pad(cloud, [(0, 0), (0, 4 - cloud.shape[1])])


def place_on_grid(cloud: NDArray[np.floating[Any]], bounds: Sequence[float]) -> tuple[Points, list[float]]:
    """The points relative to an origin, and that origin. Intensities are scaled to at most 1, and missing ones are 0.

    The origin is subtracted in float64: float32 has steps of half a metre at a map's northings.
    """
    positions = cloud[:, :3].astype(np.float64)
    finite = positions[np.isfinite(positions).all(1)]
    origin = [_origin(np.sort(finite[:, axis]), bounds[axis], bounds[axis + 3]) for axis in range(3)]
    points = np.zeros((len(cloud), 4), np.float32)
    points[:, :3] = (positions - origin).clip(-1e30, 1e30)
    if cloud.shape[1] > 3:
        intensity = np.nan_to_num(cloud[:, 3], nan=0, posinf=0, neginf=0)
        points[:, 3] = intensity / np.abs(intensity).max(initial=1)
    return points, origin


def _origin(values: NDArray[np.float64], low: float, high: float) -> float:
    """The shift that puts most of these ascending values in [low, high); 0 if that does nearly as well."""
    if len(values) == 0:
        return 0
    ends = np.searchsorted(values, values + (high - low))
    held = ends - np.arange(len(values))
    first = int(held.argmax())
    if np.count_nonzero((values >= low) & (values < high)) >= 0.9 * held[first]:
        return 0
    return round(float(values[first] + values[ends[first] - 1] - low - high) / 2, 1)
