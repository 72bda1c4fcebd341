"""Files that describe their own layout. Their libraries are imported when needed."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spconv.utils._read.fields import Points, float_type, points_from_fields

_MOST_COLUMNS = 64  # of an array that has more columns than rows


@contextmanager
def _library(module: str, path: Path) -> Iterator[Any]:
    """Gives the module, and turns the many kinds of error that it raises into one line."""
    try:
        library = importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{path} needs {package}, which spconv's extra `points` brings: python -m pip install {package}"
        ) from error
    try:
        yield library
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"{path} is truncated, or is not a {path.suffix} file that {module} reads ({type(error).__name__}: {cause})"
        ) from error


def _check_count(path: Path, points: Points, promised: int) -> Points:
    if len(points) != promised:
        fault = "truncated" if len(points) < promised else "damaged"
        raise ValueError(f"{path} is {fault}: its header names {promised:,} points, and it holds {len(points):,}")
    return points


def _fields_of(records: NDArray[Any]) -> list[tuple[str, NDArray[Any]]]:
    return [(name, records[name]) for name in records.dtype.names or ()]


def read_npy(path: Path) -> Points:
    try:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path} is truncated, or is not a NumPy array of numbers ({error})") from error
    if array.dtype.names:
        return points_from_fields(path, _fields_of(array.reshape(-1)))
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold numbers [points, 3 or more], not {array.dtype} {list(array.shape)}")
    if array.shape[1] > max(len(array), _MOST_COLUMNS):
        raise ValueError(f"{path} is implausible as [points, columns]: it is {list(array.shape)}. Is it transposed?")
    return np.array(array, float_type(array.dtype), order="C")


def read_pcd(path: Path) -> Points:
    with _library("pypcd4", path) as pypcd4:
        cloud = pypcd4.PointCloud.from_path(path)
    fields: list[tuple[str, NDArray[Any]]] = []
    for name, values in _fields_of(cloud.pc_data.reshape(-1)):
        if name in ("rgb", "rgba") and values.itemsize == 4:  # a byte for each colour, in the place of one number
            packed = values.view(np.uint32)
            fields += [("red", packed >> 16 & 255), ("green", packed >> 8 & 255), ("blue", packed & 255)]
        elif not name.startswith("#"):  # as pypcd4 names padding
            fields.append((name, values))
    return _check_count(path, points_from_fields(path, fields), cloud.metadata.points)


def read_ply(path: Path) -> Points:
    with _library("trimesh.exchange.ply", path) as ply, path.open("rb") as file:
        # The elements as stored: a mesh would have its vertices merged, and lose their other properties.
        vertices = ply.load_ply(file, fix_texture=False, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
        if vertices["length"] == 0:
            return np.empty((0, 3))
        fields = [(name, np.asarray(vertices["data"][name])) for name in vertices["properties"]]
    fields = [(name, values[:, 0] if values.shape[1:] == (1,) else values) for name, values in fields]
    return _check_count(path, points_from_fields(path, fields), vertices["length"])


def read_las(path: Path) -> Points:
    """Of the many fields of a record: the position, the intensity and any colour."""
    with _library("laspy", path) as laspy:
        cloud = laspy.read(path)
        colours = [name for name in ("red", "green", "blue") if name in cloud.point_format.dimension_names]
        fields = [(name, np.asarray(getattr(cloud, name))) for name in ("x", "y", "z", "intensity", *colours)]
        with laspy.open(path) as reader:
            promised = reader.header.point_count
    return _check_count(path, points_from_fields(path, fields), promised)
