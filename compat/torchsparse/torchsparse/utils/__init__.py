"""From point clouds to a batch."""

from __future__ import annotations

from typing import Any

from spconv.pytorch._sparse.window import expand_nd
from torchsparse import _interface

__all__ = ["make_ntuple"]
__all__ += ["make_tensor"] * _interface.IS_2_1
__getattr__ = _interface.names_of_2_1(__name__, "make_tensor")


def make_ntuple(x: Any, ndim: int) -> tuple[int, ...]:
    """`ndim` integers, from one or from a sequence of them."""
    return (x,) * ndim if type(x) is int else tuple(expand_nd(ndim, x))
