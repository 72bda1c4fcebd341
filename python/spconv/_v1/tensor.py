"""The 1.x tensor, and the rules by which 1.x layers use its `indice_dict`."""

from __future__ import annotations

import builtins
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch import core
from spconv.pytorch._layers.windowed import Plan, WindowedLayer
from spconv.pytorch._ops.backend import Backend
from spconv.pytorch._ops.traversal import register_pytree
from spconv.pytorch._sparse.entries import Entry
from spconv.pytorch._sparse.recomputation import note_assignment
from spconv.pytorch._sparse.sites import Route


class SparseConvTensor(core.SparseConvTensor):
    """A `spconv.pytorch.SparseConvTensor` whose `features` can be assigned."""

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
    ) -> None:
        super().__init__(features, indices, spatial_shape, batch_size, grid)

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        note_assignment(self, "features")
        self._features = features

    if not TYPE_CHECKING:
        features = core._TracedProperty(features, _C.read_features)

    @property
    def sparity(self) -> builtins.float:
        """The share of all cells that are active."""
        return len(self.indices) / (self.spatial_size * self.batch_size)


def assignable_copy(x: core.SparseConvTensor) -> core.SparseConvTensor:
    out = x.replace_feature(x._features)
    if not isinstance(out, SparseConvTensor):
        out.__class__ = SparseConvTensor
    return out


class _TupleEntry(Entry):
    """Reads as (out_indices, in_indices, pairs, pair_num, in_spatial_shape), made only when someone looks."""

    def __len__(self) -> int:
        return 5

    def __iter__(self) -> Iterator[Any]:
        return iter((self.out_indices, self.indices, self.indice_pairs, self.indice_pair_num, self.spatial_shape))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]


register_pytree(SparseConvTensor)  # `assignable_copy` makes one without its constructor
torch.serialization.add_safe_globals([SparseConvTensor, _TupleEntry])


class SharedKeys(WindowedLayer):
    """Stores into the input's own `indice_dict`, and reuses whatever it finds there."""

    _compiles = False
    _has_warned = False

    def _new_entry(self, x: core.SparseConvTensor, plan: Plan) -> Entry:
        return _TupleEntry(plan.window, plan.sizes, self.algo)

    def _route(self, backend: Backend, x: core.SparseConvTensor, plan: Plan) -> tuple[core.SparseConvTensor, Route]:
        out = assignable_copy(x)
        entry = x.find_indice_pair(self.indice_key)
        if entry is None:
            if self.inverse:
                raise self._missing_key(x)
            return out, self._build(backend, x, out, plan)
        if not isinstance(entry, Entry):
            raise TypeError(
                f"indice_key {self.indice_key!r} holds a {type(entry).__name__} that no layer stored; "
                "spconv.functional takes explicit pairs"
            )

        route = backend.stored(entry)
        source, target = (route.output, route.input) if self.inverse else (route.input, route.output)
        self._check_sites(backend, x, source)
        if route.window != plan.window:
            self._check_other_window(entry, plan)
        if x._coordinates.sites is not target:
            out._move_to(target)
        return out, route

    def _check_other_window(self, entry: Entry, plan: Plan) -> None:
        stored, own = math.prod(entry._window.kernel), math.prod(plan.window.kernel)
        if own == stored and self.inverse:
            return
        clash = f"indice_key {self.indice_key!r} holds a rulebook for {entry._window}, but this layer has "
        if own < stored or self.inverse:
            raise ValueError(f"{clash}kernel {self.kernel_size}: {own} taps for {stored}")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{clash}{plan.window}. As in spconv 1.x, it runs on the stored rulebook, with the first {stored} of "
                f"its {own} weight slices",
                stacklevel=2,
            )
