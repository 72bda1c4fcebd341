"""Helpers that test suites written for spconv 1.x and 2.x import."""

from __future__ import annotations

import itertools
import math
import unittest
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

__all__ = ["TestCase", "generate_sparse_data", "params_grid"]


class TestCase(unittest.TestCase):
    """Compares arrays, shapes included."""

    def assertAllEqual(self, a: ArrayLike, b: ArrayLike) -> None:
        self.assertEqual(np.shape(a), np.shape(b))
        np.testing.assert_array_equal(a, b)

    def assertAllClose(self, a: ArrayLike, b: ArrayLike, rtol: float = 1e-6, atol: float = 1e-6) -> None:
        self.assertEqual(np.shape(a), np.shape(b))
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol, atol)


def params_grid(*params: Iterable[Any]) -> list[list[Any]]:
    """Every combination of one value from each argument; the last varies fastest."""
    return [list(combination) for combination in itertools.product(*params)]


def generate_sparse_data(
    shape: Sequence[int],
    num_points: Sequence[int],
    num_channels: int,
    integer: bool = False,
    data_range: tuple[float, float] = (-1, 1),
    with_dense: bool = True,
    dtype: DTypeLike = np.float32,
) -> dict[str, NDArray[Any]]:
    """Draws `num_points[b]` distinct sites for each sample b, from NumPy's global generator.

    Returns `features` [N, channels], int32 `indices` [N, ndim + 1] with the batch in the **last** column, and with
    `with_dense` also `features_dense` [batch, channels, *shape].
    """
    volume = math.prod(shape)
    if max(num_points) > volume:
        raise ValueError(f"a grid of {list(shape)} has no room for {max(num_points)} distinct sites")
    generator = np.random.default_rng(np.random.randint(2**31))  # this kind samples without listing the whole grid
    keys = np.concatenate([generator.choice(volume, count, replace=False) for count in num_points])
    axes, batch = np.unravel_index(keys, shape), np.repeat(np.arange(len(num_points)), num_points)
    features = generator.uniform(*data_range, (len(keys), num_channels))
    result = {
        "features": (np.floor(features) if integer else features).astype(dtype),
        "indices": np.stack([*axes, batch], 1).astype(np.int32),
    }
    if with_dense:
        result["features_dense"] = np.zeros((len(num_points), num_channels, *shape), dtype)
        np.moveaxis(result["features_dense"], 1, -1)[(batch, *axes)] = result["features"]
    return result
