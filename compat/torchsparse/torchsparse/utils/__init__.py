"""From point clouds to a batch."""

from __future__ import annotations

from typing import Any

from spconv.pytorch._sparse.window import expand_nd

__all__ = ["make_ntuple"]


def make_ntuple(x: Any, ndim: int) -> tuple[int, ...]:
    """`ndim` integers, from one or from a sequence of them."""
    return (x,) * ndim if type(x) is int else tuple(expand_nd(ndim, x))
