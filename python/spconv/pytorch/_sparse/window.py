"""The window that a layer slides over its input."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

from spconv._native import _C

Size = int | Sequence[int]
Axes = tuple[int, ...]
Fields = tuple[int, Axes, Axes, Axes, Axes, Axes]  # the arguments of a Window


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


class Window:
    """An immutable geometry. Made by `window_of`, so equal windows are one object."""

    __slots__ = ("dilation", "is_submanifold", "kernel", "kind", "native", "output_padding", "padding", "stride")

    def __init__(self, kind: int, kernel: Axes, stride: Axes, padding: Axes, dilation: Axes, output_padding: Axes):
        self.kind = kind
        self.is_submanifold = kind == _C.SUBMANIFOLD
        self.kernel = kernel
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.output_padding = output_padding
        self.native = _C.Geometry(kind, kernel, stride, padding, dilation, output_padding)

    @property
    def fields(self) -> Fields:
        return self.kind, self.kernel, self.stride, self.padding, self.dilation, self.output_padding

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, self.fields

    def __str__(self) -> str:
        return describe(self.fields)


def describe(fields: Fields) -> str:
    kind, kernel, stride, padding, dilation, _ = fields
    if kind == _C.SUBMANIFOLD:
        return f"submanifold kernel {list(kernel)}, dilation {list(dilation)}"
    prefix = "transposed " if kind == _C.TRANSPOSED else ""
    return f"{prefix}kernel {list(kernel)}, stride {list(stride)}, padding {list(padding)}, dilation {list(dilation)}"


@cache
def _interned(kind: int, kernel: Axes, stride: Axes, padding: Axes, dilation: Axes, output_padding: Axes) -> Window:
    return Window(kind, kernel, stride, padding, dilation, output_padding)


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
    return _interned(*fields_of([expand_nd(ndim, size) for size in sizes], subm, transposed))


def fields_of(sizes: Sequence[Sequence[int]], subm: bool, transposed: bool) -> Fields:
    """Sizes that the kind of window ignores are dropped, so that layers which differ only in them share rulebooks."""
    kernel, stride, padding, dilation, output_padding = (tuple(size) for size in sizes)
    zeros = (0,) * len(kernel)
    if subm:
        return _C.SUBMANIFOLD, kernel, (1,) * len(kernel), zeros, dilation, zeros
    if transposed:
        return _C.TRANSPOSED, kernel, stride, padding, dilation, output_padding
    return _C.REGULAR, kernel, stride, padding, dilation, zeros
