"""The offsets that a kernel reads, in cells of the finest level."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Axes = tuple[int, ...]


class Run(NamedTuple):
    """The offsets along one axis."""

    start: int
    step: int
    size: int

    @property
    def last(self) -> int:
        return self.start + (self.size - 1) * self.step


Box = tuple[Run, ...]


class Taps:
    """Boxes of offsets, one after another, each with its last axis fastest. Equal taps are one object."""

    __slots__ = ("boxes", "count")

    def __init__(self, boxes: tuple[Box, ...]) -> None:
        self.boxes = boxes
        self.count = sum(math.prod(run.size for run in box) for box in boxes)

    def offsets(self, device: torch.device) -> Tensor:
        """int64 [taps, 1 + axes], with 0 for the sample."""
        boxes = ([range(run.start, run.last + run.step, run.step) for run in box] for box in self.boxes)
        return torch.tensor([offset for box in boxes for offset in itertools.product([0], *box)], device=device)

    def mirrored(self) -> Taps:
        """The opposite offsets, in no promised order."""
        return taps_of(*([Run(-run.last, run.step, run.size) for run in box] for box in self.boxes))

    def parts(self, limit: int) -> Iterator[Taps]:
        """The same offsets in the same order, at most `limit` at a time."""
        if self.count <= limit:
            yield self
        elif len(self.boxes) > 1:
            for box in self.boxes:
                yield from taps_of(box).parts(limit)
        else:
            (box,) = self.boxes
            axis = next(axis for axis, run in enumerate(box) if run.size > 1)
            start, step, size = box[axis]
            for half in Run(start, step, size // 2), Run(start + size // 2 * step, step, size - size // 2):
                yield from taps_of((*box[:axis], half, *box[axis + 1 :])).parts(limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.boxes,)


@cache
def _interned(boxes: tuple[Box, ...]) -> Taps:
    return Taps(boxes)


def taps_of(*boxes: Iterable[Run]) -> Taps:
    return _interned(tuple(tuple(run if run.size > 1 else Run(run.start, 1, 1) for run in box) for box in boxes))


@cache
def one_tap(ndim: int) -> Taps:
    return taps_of([Run(0, 1, 1)] * ndim)


@cache
def children(unit: Axes, stride: Axes) -> Taps:
    """From a multiple of `stride` to each multiple of `unit` that rounds down to it."""
    return taps_of(Run(0, fine, coarse // fine) for fine, coarse in zip(unit, stride, strict=True))
