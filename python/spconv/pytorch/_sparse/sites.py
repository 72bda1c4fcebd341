"""What is known about a tensor's sites, and for how long it stays true.

A `SiteSet` is an immutable snapshot, so the rulebooks cached on it cannot go stale. `Coordinates` ties the `indices`
tensor, which callers may edit, to its latest snapshot. Nothing here forms a reference cycle: rulebooks are large, and
must be freed as soon as the last tensor that needs them is.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._sparse.checks import check_grid, check_rows
from spconv.pytorch._sparse.recomputation import changed_input
from spconv.pytorch._sparse.window import SUBMANIFOLD, Window, geometry_of, window_of
from spconv.pytorch._torch_compat import is_in_backward, version_of

_Built = TypeVar("_Built")


class Builder:
    """Makes the native objects. A back end may time them, or give them a capacity."""

    def build_sites(self, indices: Tensor, shape: list[int], batch_size: int) -> SiteSet:
        return SiteSet.of(indices, shape, batch_size)

    def building(self, build: Callable[..., _Built], *args: Any) -> _Built:
        """Calls a function that makes a rulebook."""
        return build(*args)

    def start_rulebook(self, sites: SiteSet, geometry: _C.Geometry) -> Callable[[], _C.Rulebook]:
        """Queues the search for new sites, and returns what finishes the rulebook."""
        return _C.RulebookBuilder(sites.native, geometry).finish


_PLAIN = Builder()


class Forecast:
    """The window that next created sites from a layer's output, the last time that the layer ran.

    Creating sites means waiting for their count. If the search is queued as soon as its input sites exist, ahead of the
    convolutions on them, the wait no longer drains the queue. Going by the last run finds the next such layer however
    the model is written. A wrong forecast costs one unused search, and results never depend on it.
    """

    __slots__ = ("geometry",)

    def __init__(self) -> None:
        self.geometry: _C.Geometry | None = None


class SiteSet:
    """Immutable sites, with the rulebooks built on them."""

    __slots__ = (
        "__weakref__",
        "_children",
        "_forecast",
        "_rulebooks",
        "_started",
        "batch_size",
        "native",
        "origin",
        "rows",
        "samples",
        "shape",
    )

    is_padded: ClassVar[bool] = False
    """True if `rows` is a capacity."""

    is_traced: ClassVar[bool] = False
    """True if a compiler's graph made these. They then have only `rows`, `shape`, `batch_size` and `indices`."""

    origin: _C.Rulebook
    """The rulebook that created these sites, if one did."""

    def __init__(self, native: _C.Sites, batch_size: int) -> None:
        self.native = native
        self.rows, self.shape = _C.rows_and_shape(native)
        self.batch_size = batch_size
        self.samples: Any = None  # the toolbox's, once it has sorted the rows by sample
        self._rulebooks: dict[_C.Geometry, _C.Rulebook] = {}
        # Weak, or a network's input would keep the rulebooks of every level alive.
        self._children: dict[_C.Geometry, weakref.ref[SiteSet]] = {}
        self._started: dict[_C.Geometry, Callable[[], _C.Rulebook]] = {}
        self._forecast: Forecast | None = None

    @staticmethod
    def of(indices: Tensor, shape: list[int], batch_size: int) -> SiteSet:
        check_rows("indices", indices)
        try:
            return SiteSet(_C.Sites(indices, shape, batch_size), batch_size)
        except TypeError:
            check_grid(shape, batch_size)
            raise

    def indices(self) -> Tensor:
        """A fresh int32 copy."""
        return self.native.indices()

    def validate(self) -> None:
        self.native.validate()

    def check_readable(self, what: str) -> None:
        """Raises if `what` would read padding rows."""

    def rulebook(
        self, window: Window, forecast: Forecast | None = None, builder: Builder = _PLAIN
    ) -> tuple[_C.Rulebook, SiteSet]:
        """The window's rulebook on these sites, and its output sites."""
        geometry = geometry_of(window)  # one for each window, and quicker to hash
        if window.kind == SUBMANIFOLD:
            rulebook = self._rulebooks.get(geometry)
            if rulebook is None:
                if self._forecast is None and forecast is not None:
                    self._look_ahead(forecast, builder)
                rulebook = self._rulebooks[geometry] = builder.building(_C.Rulebook, self.native, geometry)
            return rulebook, self

        known = self._children.get(geometry)
        child = None if known is None else known()
        if child is None:
            finish = self._started.pop(geometry, None)
            rulebook = builder.building(_C.Rulebook, self.native, geometry) if finish is None else finish()
            child = SiteSet(rulebook.output_sites, self.batch_size)
            child.origin = rulebook
            self._children[geometry] = weakref.ref(child)
            if self._forecast is not None and self._forecast.geometry is None:
                self._forecast.geometry = geometry
            if forecast is not None:
                child._look_ahead(forecast, builder)
        return child.origin, child

    def distinct(self) -> tuple[Tensor, Tensor]:
        """The first row on each site, as int64, and the indices of those rows; in ascending order of site."""
        self.check_readable("merging sites")
        rulebook = _C.Rulebook(self.native, window_of(len(self.shape), 1).native)  # no forecast should learn of it
        return rulebook.table()[0].long(), rulebook.output_sites.indices()

    def _look_ahead(self, forecast: Forecast, builder: Builder) -> None:
        # The forecast is used up, and whichever layer does come next renews it.
        geometry, forecast.geometry = forecast.geometry, None
        self._forecast = forecast
        if geometry is not None:
            try:  # noqa: SIM105 (contextlib.suppress would cost a microsecond)
                self._started[geometry] = builder.start_rulebook(self, geometry)
            except (ValueError, RuntimeError):
                pass  # if that layer is reached, it raises this itself


class TracedRulebook(NamedTuple):
    """Stands for a native rulebook in a compiler's graph."""

    table: Tensor
    first_row: Tensor


@dataclass(slots=True, eq=False)
class Route:
    """A rulebook, and what it joins."""

    window: Window
    input: SiteSet
    output: SiteSet
    rulebook: _C.Rulebook


class Coordinates:
    """An `indices` tensor, shared by the sparse tensors that alias it, and the snapshot last taken of it."""

    __module__ = "spconv.pytorch._sites"  # torch.load's list of safe classes goes by the name that was stored
    __slots__ = ("indices", "sites", "version")

    def __init__(self, indices: Tensor | None, sites: SiteSet | None = None) -> None:
        self.indices = indices  # None until someone reads it, and until then no one can have edited it
        self.sites = sites
        self.version = -1

    def tensor(self) -> Tensor:
        if self.indices is None:
            sites = self.sites
            assert sites is not None
            indices = sites.indices()
            if sites.is_traced:
                self.sites = None
            else:
                self.version = version_of(indices)
            self.indices = indices
        return self.indices

    def unedited_sites(self) -> SiteSet | None:
        """The snapshot, if there is one and the indices still equal it."""
        sites, indices = self.sites, self.indices
        return sites if sites is None or indices is None or version_of(indices) == self.version else None

    def snapshot(self, shape: list[int], batch_size: int, builder: Builder) -> tuple[Coordinates, SiteSet]:
        """A new snapshot, and the coordinates that a layer's output on the same sites should carry."""
        indices = self.tensor()
        # A reentrant checkpoint sets no hooks, so this is all that shows of it.
        if self.sites is not None and self.unedited_sites() is None and is_in_backward():
            raise changed_input("indices")
        sites = builder.build_sites(indices, shape, batch_size)
        # Edits to an inference tensor cannot be seen, and outputs have int32 indices. Either way the output gets a copy
        # of its own, which later layers can trust.
        if indices.is_inference() or indices.dtype is not torch.int32:
            return Coordinates(None, sites), sites
        self.sites, self.version = sites, version_of(indices)
        return self, sites

    def clone(self) -> Coordinates:
        sites = self.unedited_sites()
        return Coordinates(self.tensor().clone()) if sites is None else Coordinates(None, sites)

    def __reduce__(self) -> tuple[Any, ...]:
        return Coordinates, (self.tensor(),)
