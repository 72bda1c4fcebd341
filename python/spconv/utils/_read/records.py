"""A `.bin`: float32 values, point after point, with nothing to say how many make a point."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spconv.utils._read.fields import Points

_WIDTHS = range(3, 17)  # that a file is compared with
_RUNS, _RUN = 24, 1000  # the values that are judged: a few stretches from all over the file
_ADVICE = "Give the number of float32 values in a point with columns= or, on the command line, --columns"


def read_records(path: Path, columns: int | None) -> Points:
    width = columns or (5 if path.name.lower().endswith(".pcd.bin") else 4)
    size = path.stat().st_size
    if size % (4 * width):
        raise ValueError(
            f"{path} is truncated, or does not have {width} columns: {size:,} bytes is not a whole number of "
            f"{4 * width}-byte points. {_ADVICE}"
        )
    values = np.fromfile(path, "<f4")
    points = values.reshape(-1, width)
    places = np.unique(np.linspace(0, max(len(values) - _RUN, 0), _RUNS).astype(int)[:, None] + np.arange(_RUN))
    places = places[places < len(values)]
    if not _holds_positions(values[places[places % width < 3]]):
        raise ValueError(
            f"{path} is implausible as {width} columns of little-endian float32: many positions are huge or next to "
            f"zero. Is it float64, integers or text? If not: {_ADVICE}"
        )
    likelier = _likelier_width(values[places], places, width, is_stated=columns is not None)
    if likelier is not None:
        raise ValueError(
            f"{path} is implausible as {width} columns: its values repeat their pattern every {likelier}. {_ADVICE}"
        )
    return points


def _holds_positions(positions: NDArray[np.float32]) -> bool:
    """Other types, read as float32, scatter over all its exponents; text stays within ASCII."""
    data = positions.tobytes()
    sizes = np.abs(positions[np.isfinite(positions)])
    odd = np.count_nonzero((sizes > 1e12) | ((sizes > 0) & (sizes < 1e-30)))
    return bool(odd <= 0.02 * positions.size) and not (len(data) > 100 and data.isascii() and b"\0" not in data)


def _likelier_width(values: NDArray[np.float32], places: NDArray[np.intp], width: int, is_stated: bool) -> int | None:
    """A width that fits the values clearly better, if there is one.

    Each column of a cloud has a distribution of its own, and reading at a wrong width mixes them. So a width's score
    is the share of the variance of the values' ranks that its columns explain.
    """
    ranks = [_centred_ranks(np.nan_to_num(each)) for each in (values, np.abs(values))]

    def score(period: int) -> float:
        columns = places % period
        counts = np.bincount(columns).clip(min=1)
        return sum(float((np.bincount(columns, each) ** 2 / counts).sum()) for each in ranks) / len(values)

    own = score(width)
    scores = {other: score(other) for other in _WIDTHS if other != width and len(values) >= 8 * other}
    better = {}
    for other, value in scores.items():
        # Beams that fire in turn give a real cloud some pattern at multiples of its width.
        margin = 4 if is_stated else 1.5 if other % width == 0 else 1.25
        chance = 12 * other / len(values)
        if value > margin * own + chance and not (is_stated and other % width == 0):
            better[other] = value
    return next((other for other, value in better.items() if value > 0.9 * max(better.values())), None)


def _centred_ranks(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """With mean 0 and variance 1, or all 0. Equal values share a rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = (counts.cumsum() - counts / 2)[which] - len(values) / 2
    return ranks / (ranks.std() or 1)
