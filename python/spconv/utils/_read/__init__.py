"""Reading point clouds from the files that sensors, data sets and other programs write."""

from __future__ import annotations

import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spconv.utils._read.formats import read_las, read_npy, read_pcd, read_ply
from spconv.utils._read.records import read_records
from spconv.utils._read.text import read_text

_READERS = {
    ".npy": read_npy,
    ".pcd": read_pcd,
    ".ply": read_ply,
    ".las": read_las,
    ".laz": read_las,
    **dict.fromkeys([".txt", ".csv", ".tsv", ".xyz", ".pts", ".asc"], read_text),
}


def read_points(path: str | os.PathLike[str], columns: int | None = None) -> NDArray[np.floating[Any]]:
    """The points [N, 3 or more] of a `.bin`, `.npy`, `.pcd`, `.ply`, `.las`, `.laz` or text file.

    x, y and z come first, then the intensity if the file names one, then the file's other numbers in its order. The
    result is float32 where the file's positions are, and otherwise float64, which map coordinates need. Points that are
    not finite are kept; voxelizers drop them. `.pcd`, `.ply`, `.las` and `.laz` need the extra `spconv[points]`.

    Args:
        columns: The float32 values in each point of a `.bin`, which the file does not record. By default 4, or 5 for
            a `.pcd.bin`. For any other file it is only checked against the result.

    Raises:
        ValueError: The file is damaged, or implausible as read. The message has one line, and names the file.
        ImportError: The library for this format is not installed.
    """
    path = Path(path)
    if columns is not None and operator.index(columns) < 3:
        raise ValueError(f"columns must be at least 3, for x, y and z, but is {columns}")
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if not file.read(1):
            raise ValueError(f"{path} is empty")
    if suffix != ".bin" and suffix not in _READERS:
        raise ValueError(f"{path} has none of the known endings: .bin, {', '.join(_READERS)}")
    points = read_records(path, columns) if suffix == ".bin" else _READERS[suffix](path)
    if len(points) == 0:
        raise ValueError(f"{path} is empty: it holds no points")
    if columns not in (None, points.shape[1]):
        raise ValueError(f"{path} has {points.shape[1]} columns, not {columns}; only a .bin needs columns or --columns")
    return points
