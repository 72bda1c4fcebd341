"""From columns with names to points: x, y, z, intensity, and the rest."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.floating[Any]]

_LEADING = ("x", "y", "z", "intensity")
_SYNONYMS = {"easting": "x", "northing": "y", "elevation": "z", "height": "z", "i": "intensity"}
_SYNONYMS |= dict.fromkeys(["reflectance", "reflectivity", "remission"], "intensity")


def _plain(name: str) -> str:
    """Without case, a unit in brackets, or what CloudCompare puts in front."""
    return re.sub(r"^[\s/#]*(scalar_)?|\s*([(\[].*)?$", "", name.lower())


def find_column(names: Sequence[str], wanted: str) -> int | None:
    """The column of x, y, z or intensity. Its own name comes before a synonym."""
    plain = [_plain(name) for name in names]
    found = [at for at, name in enumerate(plain) if name == wanted]
    return next(iter(found or (at for at, name in enumerate(plain) if _SYNONYMS.get(name) == wanted)), None)


def float_type(positions: np.dtype[Any]) -> type[np.floating[Any]]:
    return np.float32 if positions.kind == "f" and positions.itemsize <= 4 else np.float64


def points_from_fields(path: Path, fields: Sequence[tuple[str, NDArray[Any]]]) -> Points:
    """Fields that are not one number for each point are left out."""
    fields = [(name, values) for name, values in fields if values.ndim == 1 and values.dtype.kind in "fiub"]
    names = [name for name, _ in fields]
    found = [find_column(names, name) for name in _LEADING]
    if None in found[:3]:
        raise ValueError(f"{path} has no numbers named {_LEADING[found.index(None)]}, only {', '.join(names)}")
    if repeated := [name for name in _LEADING[:3] if list(map(_plain, names)).count(name) > 1]:
        raise ValueError(f"{path} has several columns named {repeated[0]}")
    leading = [at for at in found if at is not None]
    columns = [fields[at][1] for at in (*leading, *(at for at in range(len(fields)) if at not in leading))]
    return np.stack(columns, 1, dtype=float_type(np.result_type(*columns[:3])), casting="unsafe")
