"""Sites whose coordinates have any sign and no bounds, laid on one of the engine's grids where they fit."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._interop.taps import Axes, Taps, children, one_tap
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.sites import Forecast, SiteSet
from spconv.pytorch._sparse.window import Window, window_of

MAX_AXES = 4
_ALIGNMENT = 32  # of a grid's corners, in cells: five halvings then need the same windows for every input
_MAX_COORDINATE, _MAX_VOLUME = 2**29, 2**61  # of a grid; they leave room for the grids that derive from it
_MAX_REACH = 512  # the taps of a window through which the engine finds new sites


def as_int32(coordinates: Tensor) -> Tensor:
    """Floating point is rounded down. Values that do not fit are refused, which waits for the device."""
    if coordinates.dtype is torch.int32:
        return coordinates
    if coordinates.is_complex():
        raise TypeError(f"coordinates must be real numbers, not {coordinates.dtype}")
    whole = coordinates.detach().floor() if coordinates.is_floating_point() else coordinates.long()
    for bound in torch.stack(whole.aminmax()).tolist() if whole.numel() else ():
        if not -(2**31) <= bound < 2**31:
            raise ValueError(f"coordinates must be finite and fit int32, but one is {bound}")
    return whole.int()


def rounded(coordinates: Tensor, stride: Axes, mode: str = "floor") -> Tensor:
    """int32 [rows, 1 + axes]: each axis rounded to a multiple of its stride, down or with "trunc" toward zero."""
    if max(stride) == 1 and mode == "floor":
        return as_int32(coordinates)
    unit = torch.tensor([1, *stride], device=coordinates.device)
    return as_int32(as_int32(coordinates).long().div(unit, rounding_mode=mode) * unit)


@eager_only
def lattice_of(coordinates: Tensor, stride: Axes) -> Lattice:
    """From int32 [rows, 1 + axes], sample first. `stride` is what they are expected to be multiples of."""
    if len(stride) > MAX_AXES:
        return Lattice(coordinates.clone())
    lowest, highest, aligned = _C.bounds_of(coordinates, (1, *stride))
    if lowest[0] < 0:
        raise ValueError(f"the sample column of the coordinates must not be negative, but holds {lowest[0]}")
    unit = tuple(size if fits else 1 for size, fits in zip(stride, aligned[1:], strict=True))
    blocks = [_ALIGNMENT * size for size in unit]
    origin = tuple(low - low % block for low, block in zip(lowest[1:], blocks, strict=True))
    shape = [
        ((high - low) // block + 1) * _ALIGNMENT for low, high, block in zip(origin, highest[1:], blocks, strict=True)
    ]
    samples = highest[0] + 1
    if max(-min(origin), *highest) >= _MAX_COORDINATE or samples * math.prod(shape) >= _MAX_VOLUME:
        return Lattice(coordinates.clone())
    sites = SiteSet.of(_C.to_indices(coordinates, (0, *origin), (1, *unit)), shape, samples)
    lattice = _Grid(sites, origin, unit, coordinates.device)
    lattice.lowest, lattice.highest = tuple(lowest[1:]), tuple(highest[1:])
    return lattice


class Lattice:
    """Immutable sites with the rulebooks that read them. Of rows that share a site, the first stands for it.

    This class sorts coordinates to compare them, which is slow but takes any. `_Grid` has the usual, fast way.
    """

    def __init__(self, coordinates: Tensor) -> None:
        self._coordinates = coordinates
        self._describe(len(coordinates), (1,) * (coordinates.shape[1] - 1), coordinates.device)

    def _describe(self, rows: int, unit: Axes, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.unit = unit  # every coordinate is a multiple of it
        self._own: dict[Taps, _C.Rulebook] = {}
        self._onto: WeakKeyDictionary[Lattice, dict[Taps, _C.Rulebook]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return lattice_of, (self.coordinates(), self.unit)

    def coordinates(self, sample_last: bool = False) -> Tensor:
        """A fresh int32 [rows, 1 + axes]."""
        return self._coordinates.roll(-1, 1) if sample_last else self._coordinates.clone()

    @cached_property
    def lowest(self) -> Axes:
        """The least coordinate on each axis."""
        return tuple(_C.bounds_of(self.coordinates(), (1, *self.unit))[0][1:])

    @cached_property
    def highest(self) -> Axes:
        return tuple(_C.bounds_of(self.coordinates(), (1, *self.unit))[1][1:])

    @cached_property
    def has_duplicates(self) -> bool:
        return self.ascending().rows != self.rows

    def find(self, coordinates: Tensor, taps: Taps | None = None) -> Tensor:
        """int32 [taps, N]: the row at each offset from each of the int32 `coordinates`, or -1. One tap by default."""
        taps = taps or one_tap(len(self.unit))
        asked = (coordinates[None] + taps.offsets(self.device)[:, None]).flatten(0, 1)
        everything = torch.cat([self._coordinates, asked])
        numbers = everything.unique(dim=0, return_inverse=True)[1] if len(everything) else everything[:, 0]
        rows = torch.arange(self.rows, device=self.device)
        first = torch.full_like(numbers, -1).scatter_reduce_(0, numbers[: self.rows], rows, "amin", include_self=False)
        return first[numbers[self.rows :]].view(taps.count, len(coordinates)).int()

    def first_rows(self) -> Tensor:
        """int64 [rows]: the row that stands for each row's site."""
        return self.find(self.coordinates())[0].long()

    def select(self, rows: Tensor) -> Lattice:
        return Lattice(self._coordinates[rows])

    def ascending(self) -> Lattice:
        """Each site once, sorted."""
        return Lattice(self._coordinates.unique(dim=0)) if self.rows else self

    def merged(self) -> tuple[Lattice, Tensor, Tensor]:
        """Each site once, in order of first appearance; the row that each came from; and where each row went."""
        first = self.first_rows()
        is_first = first == torch.arange(self.rows, device=self.device)
        kept = is_first.nonzero()[:, 0]
        return self.select(kept), kept, (is_first.cumsum(0) - 1)[first]

    def parents(self, stride: Axes, forecast: Forecast | None = None) -> Lattice:
        """The sites rounded down to multiples of `stride`, ascending."""
        return lattice_of(rounded(self.coordinates(), stride), stride).ascending()

    def readers(self, taps: Taps, stride: Axes, forecast: Forecast | None = None) -> Lattice:
        """The multiples of `stride` that have a site at one of the taps, ascending."""
        places = (self.coordinates()[:, None] - taps.offsets(self.device)).flatten(0, 1)
        if max(stride) > 1:
            places = places[(places % places.new_tensor([1, *stride]) == 0).all(1)]
        return lattice_of(as_int32(places), stride).ascending()

    def rulebook(self, target: Lattice, taps: Taps, forecast: Forecast | None = None) -> _C.Rulebook:
        """Each of the target's rows reads these sites at its taps. It is kept for as long as both lattices live."""
        known = self._own if target is self else self._onto.get(target)
        if known is None:
            if (target.device, len(target.unit)) != (self.device, len(self.unit)):
                raise ValueError(
                    f"sites with {len(self.unit)} axes on {self.device} cannot be read from sites with "
                    f"{len(target.unit)} axes on {target.device}"
                )
            known = self._onto[target] = {}
        rulebook = known.get(taps)
        if rulebook is None:
            rulebook = known[taps] = self._build(target, taps, forecast)
        return rulebook

    def identity(self) -> _C.Rulebook:
        """The rulebook in which each row reads itself."""
        return _C.Rulebook.from_table(torch.arange(self.rows, dtype=torch.int32, device=self.device)[None], self.rows)

    def serves_every_row(self, taps: Taps) -> bool:
        """Whether, in the rulebook onto these same sites, a site's later rows read their taps as the first does."""
        return False

    def _build(self, target: Lattice, taps: Taps, forecast: Forecast | None) -> _C.Rulebook:
        table = self.find(target.coordinates(), taps)
        if target.has_duplicates:
            table = table.where(target.first_rows() == torch.arange(target.rows, device=self.device), -1)
        return _C.Rulebook.from_table(table, self.rows)


class _Grid(Lattice):
    """coordinate = origin + unit * index, for the indices of `sites`."""

    def __init__(self, sites: SiteSet, origin: Axes, unit: Axes, device: torch.device) -> None:
        self.sites, self.origin = sites, origin
        self._describe(sites.rows, unit, device)

    def coordinates(self, sample_last: bool = False) -> Tensor:
        return _C.to_coordinates(self.sites.native, (0, *self.origin), (1, *self.unit), sample_last)

    @cached_property
    def has_duplicates(self) -> bool:
        return _C.sites_have_duplicates(self.sites.native)

    def find(self, coordinates: Tensor, taps: Taps | None = None) -> Tensor:
        ndim = len(self.unit)
        return _C.look_up(
            self.sites.native, coordinates, self._stencils((0,) * ndim, (1,) * ndim, taps or one_tap(ndim))
        )

    def select(self, rows: Tensor) -> Lattice:
        sites = SiteSet.of(self.sites.native.indices()[rows], self.sites.shape, self.sites.batch_size)
        return _Grid(sites, self.origin, self.unit, self.device)

    def ascending(self) -> Lattice:
        return self.readers(one_tap(len(self.unit)), self.unit)

    def parents(self, stride: Axes, forecast: Forecast | None = None) -> Lattice:
        if any(map(operator.mod, stride, self.unit)) or (taps := children(self.unit, stride)).count > _MAX_REACH:
            return super().parents(stride)
        parents = self.readers(taps, stride, forecast)
        if "lowest" in self.__dict__:
            parents.lowest = tuple(map(operator.sub, self.lowest, map(operator.mod, self.lowest, stride)))
        return parents

    def readers(self, taps: Taps, stride: Axes, forecast: Forecast | None = None) -> Lattice:
        found = _regular_window(taps, stride, self.origin, self.unit, tuple(self.sites.shape))
        if found is None:
            return super().readers(taps, stride)
        window, origin = found
        rulebook, sites = self.sites.rulebook(window, forecast)
        readers = _Grid(sites, origin, stride, self.device)
        self._onto[readers] = {taps: rulebook}
        return readers

    def identity(self) -> _C.Rulebook:
        return self.rulebook(self, one_tap(len(self.unit)))

    def serves_every_row(self, taps: Taps) -> bool:
        return _submanifold_window(taps, self.unit) is not None

    def _build(self, target: Lattice, taps: Taps, forecast: Forecast | None) -> _C.Rulebook:
        if target is self and (window := _submanifold_window(taps, self.unit)) is not None:
            return self.sites.rulebook(window, forecast)[0]
        if isinstance(target, _Grid):
            stencils = self._stencils(target.origin, target.unit, taps)
            return _C.rulebook_onto(self.sites.native, target.sites.native, stencils)
        return super()._build(target, taps, forecast)

    def _stencils(self, origin: Axes, unit: Axes, taps: Taps) -> list[_C.Stencil]:
        """What the taps read here from the place origin + unit * o."""
        stencils = []
        for box in taps.boxes:
            axes = []
            for run, theirs, scale, own, divisor in zip(box, origin, unit, self.origin, self.unit, strict=True):
                terms = scale, theirs + run.start - own, run.step if run.size > 1 else 0, divisor
                common = math.gcd(*terms)  # most divisors become 1, which spares the kernel a division
                axes.append((run.size, *(term // common for term in terms)))
            stencils.append(_C.Stencil(*zip(*axes, strict=True)))
        return stencils


def _in_cells(taps: Taps, unit: Axes) -> Sequence[tuple[int, int, int]] | None:
    """The start, step and size on each axis, if the taps are one box and lie on multiples of `unit`."""
    runs = [
        (start, step if size > 1 else cell, size, cell)
        for (start, step, size), cell in zip(taps.boxes[0], unit, strict=True)
    ]
    if len(taps.boxes) > 1 or any(start % cell or step % cell or step < 0 for start, step, _, cell in runs):
        return None
    return [(start // cell, step // cell, size) for start, step, size, cell in runs]


@lru_cache(1024)
def _submanifold_window(taps: Taps, unit: Axes) -> Window | None:
    runs = _in_cells(taps, unit)
    if runs is None or any(start != -(size // 2) * step for start, step, size in runs):
        return None
    _, dilation, kernel = zip(*runs, strict=True)
    return window_of(len(unit), kernel, dilation=dilation, subm=True)


def _regular_window(taps: Taps, stride: Axes, origin: Axes, unit: Axes, shape: Axes) -> tuple[Window, Axes] | None:
    """The window whose outputs are the multiples of `stride` that read this grid, and the origin of those outputs."""
    # Only how the corners lie among the multiples matters, so inputs of any extent share the answer.
    phases = tuple(map(operator.mod, origin, stride))
    ends = tuple(map(operator.mod, map(operator.mul, shape, unit), stride))
    found = _window_for_phases(taps, stride, unit, phases, ends)
    if found is None:
        return None
    return found[0], tuple(map(operator.add, origin, found[1]))


@lru_cache(1024)
def _window_for_phases(taps: Taps, stride: Axes, unit: Axes, phases: Axes, ends: Axes) -> tuple[Window, Axes] | None:
    runs = _in_cells(taps, unit)
    if runs is None or taps.count > _MAX_REACH or any(map(operator.mod, stride, unit)):
        return None
    axes, shifts = [], []
    for (start, step, size), whole, cell, phase, end in zip(runs, stride, unit, phases, ends, strict=True):
        jump, span, last = whole // cell, (size - 1) * step, end // cell - 1
        # Output 0 must be aligned, and no output that reads the first or the last cell may be left out.
        padding = span - (span + start - phase // cell) % jump
        while padding < 0 or (last + 2 * padding - span) // jump < (last + padding) // jump:
            padding += jump
        axes.append((size, jump, padding, step))
        shifts.append(-(padding + start) * cell)
    kernel, jumps, paddings, dilation = zip(*axes, strict=True)
    return window_of(len(unit), kernel, jumps, paddings, dilation), tuple(shifts)
