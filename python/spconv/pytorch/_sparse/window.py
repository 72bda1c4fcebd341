"""The window that a layer slides over its input."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from spconv._native import _C

Size = int | Sequence[int]
Axes = tuple[int, ...]

SUBMANIFOLD, REGULAR, TRANSPOSED = _C.SUBMANIFOLD, _C.REGULAR, _C.TRANSPOSED


def expand_nd(ndim: int, val: Size) -> list[int]:
    """One integer for each of `ndim` axes, from one integer or a sequence of them."""
    values: Any = val.tolist() if hasattr(val, "tolist") else val
    try:
        sizes = [operator.index(v) for v in (values if isinstance(values, Sequence) else [values] * ndim)]
    except TypeError:
        raise TypeError(f"expected an integer or {ndim} integers, got {val!r}") from None
    if len(sizes) != ndim:
        raise ValueError(f"expected an integer or {ndim} integers, got {val!r}")
    return sizes


def regular_size(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def transposed_size(size: int, kernel: int, stride: int, padding: int, output_padding: int) -> int:
    """As in every spconv release, dilation does not enter it."""
    return (size - 1) * stride - 2 * padding + kernel + output_padding


class Window(NamedTuple):
    """A geometry. It is a plain value, so that the compiler can trace the rules that compare two."""

    kind: int
    kernel: Axes
    stride: Axes
    padding: Axes
    dilation: Axes
    output_padding: Axes

    @property
    def is_submanifold(self) -> bool:
        return self.kind == SUBMANIFOLD

    @property
    def native(self) -> _C.Geometry:
        return geometry_of(self)

    def output_shape(self, shape: list[int]) -> list[int]:
        """For sizes that may be symbols. Unlike `native.output_shape`, it does not refuse an axis with no room."""
        if self.kind == SUBMANIFOLD:
            return shape[:]
        axes = zip(shape, self.kernel, self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        if self.kind == TRANSPOSED:
            return [max(1, transposed_size(size, k, s, p, extra)) for size, k, s, p, _, extra in axes]
        return [max(1, regular_size(size, k, s, p, d)) for size, k, s, p, d, _ in axes]

    def __str__(self) -> str:
        return describe(self)


_interned = Window  # stored pickles call this


@cache
def shared(window: Window) -> Window:
    """One object for all equal windows, which then compare by identity."""
    return window


@cache
def geometry_of(window: Window) -> _C.Geometry:
    if max(abs(size) for sizes in window[1:] for size in sizes) >= 2**63:  # the core checks all that it can be told
        raise ValueError(f"a window's sizes must be below 2^31, got {describe(window)}")
    return _C.Geometry(*window)


def describe(window: Window) -> str:
    kind, kernel, stride, padding, dilation, _ = window
    if kind == SUBMANIFOLD:
        return f"submanifold kernel {list(kernel)}, dilation {list(dilation)}"
    prefix = "transposed " if kind == TRANSPOSED else ""
    return f"{prefix}kernel {list(kernel)}, stride {list(stride)}, padding {list(padding)}, dilation {list(dilation)}"


def window_of(
    ndim: int,
    kernel: Size,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    output_padding: Size = 0,
    subm: bool = False,
    transposed: bool = False,
) -> Window:
    sizes = (kernel, stride, padding, dilation, output_padding)
    return window_from_sizes([expand_nd(ndim, size) for size in sizes], subm, transposed)


def window_from_sizes(sizes: Sequence[Sequence[int]], subm: bool, transposed: bool) -> Window:
    """Sizes that the kind of window ignores are dropped, so that layers which differ only in them share rulebooks."""
    kernel, stride, padding, dilation, output_padding = (tuple(size) for size in sizes)
    zeros = (0,) * len(kernel)
    if subm:
        return Window(SUBMANIFOLD, kernel, (1,) * len(kernel), zeros, dilation, zeros)
    if transposed:
        return Window(TRANSPOSED, kernel, stride, padding, dilation, output_padding)
    return Window(REGULAR, kernel, stride, padding, dilation, zeros)


def one_tap(ndim: int) -> Window:
    """The window in which each row reads only itself."""
    ones, zeros = (1,) * ndim, (0,) * ndim
    return Window(SUBMANIFOLD, ones, ones, zeros, ones, zeros)
