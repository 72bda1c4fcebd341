"""The values of `indice_dict`: a rulebook, with the attributes that spconv 2.x gives it made on demand."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spconv.core import ConvAlgo
from spconv.pytorch._sparse.pairs import pairs_of
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Window
from spconv.pytorch._torch_compat import version_of

Sizes = tuple[list[int], ...]  # the layer's kernel_size, stride, padding, dilation and output_padding


class Entry:
    """What a layer stores under its `indice_key`. Its tensors are copies: editing them changes no later layer."""

    _input_recipe: tuple[Tensor, list[int], int] | None = None
    _traced: Route | None = None  # in an entry that a compiled graph stored
    _pooled: tuple[Tensor, int] | None = None  # in a max pool's entry: its input features, and their version then

    def __init__(self, window: Window, sizes: Sizes, algo: ConvAlgo) -> None:
        self._window = window
        self._sizes = sizes
        self.algo = algo

    @cached_property
    def _route(self) -> Route:
        """An eager layer assigns it. It is computed in an entry that was pickled, moved or stored by a graph."""
        sites = SiteSet.of(*self._recipe())
        rulebook, output = sites.rulebook(self._window)
        return Route(self._window, sites, output, rulebook)

    def _recipe(self) -> tuple[Tensor, list[int], int]:
        if self._input_recipe is not None:
            return self._input_recipe
        sites = (self._traced or self._route).input
        return sites.indices(), sites.shape, sites.batch_size

    def _table(self, reverse: bool = False) -> Tensor:
        route = self._route
        route.input.check_readable("reading a rulebook")
        return route.rulebook.reverse_table() if reverse else route.rulebook.table()

    def _keep_pooled(self, features: Tensor | None) -> None:
        """Max unpooling finds the winners from these, so that a pool which is never undone need not."""
        if features is None:
            return
        if features.is_inference():  # edits to it could not be seen
            self._pooled = features.clone(), 0
        else:
            self._pooled = features.detach(), version_of(features)

    def _pooled_features(self) -> Tensor | None:
        """What the max pool took, if that is known and unchanged."""
        if self._pooled is None:
            return None
        features, version = self._pooled
        return features if features.is_inference() or version_of(features) == version else None

    def _to(self, device: torch.device) -> Entry:
        indices, shape, batch_size = self._recipe()
        moved = type(self)(self._window, self._sizes, self.algo)
        moved._input_recipe = indices.to(device), shape, batch_size
        pooled = self._pooled_features()
        moved._keep_pooled(None if pooled is None else pooled.to(device))
        return moved

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_input_recipe": self._recipe(), "pooled": self._pooled_features()}
        return type(self), (self._window, self._sizes, self.algo), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._input_recipe = state["_input_recipe"]
        self._keep_pooled(state.get("pooled"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Entry:
        twin = type(self)(self._window, self._sizes, self.algo)
        twin._route = self._route
        pooled = self._pooled_features()
        twin._keep_pooled(None if pooled is None else pooled.clone())
        return twin

    @property
    def is_subm(self) -> bool:
        return self._window.is_submanifold

    @property
    def ksize(self) -> list[int]:
        return list(self._sizes[0])

    @property
    def stride(self) -> list[int]:
        return list(self._sizes[1])

    @property
    def padding(self) -> list[int]:
        return list(self._sizes[2])

    @property
    def dilation(self) -> list[int]:
        return list(self._sizes[3])

    @property
    def spatial_shape(self) -> list[int]:
        return list(self._route.input.shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self._route.output.shape)

    @cached_property
    def indices(self) -> Tensor:
        return self._route.input.indices()

    @cached_property
    def out_indices(self) -> Tensor:
        return self._route.output.indices()

    @cached_property
    def pair_fwd(self) -> Tensor:
        """int32 [taps, output rows]: the input row, or -1."""
        return self._table()

    @cached_property
    def pair_bwd(self) -> Tensor:
        """int32 [taps, input rows]: the output row, or -1."""
        return self._table(reverse=True)

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor]:
        return pairs_of(self._table(), self._route.input.rows)

    @property
    def indice_pairs(self) -> Tensor:
        """int32 [2, taps, input rows]: input rows, then output rows, packed to the left and padded with -1."""
        return self._pairs[0]

    @property
    def indice_pair_num(self) -> Tensor:
        """int32 [taps]: the number of pairs."""
        return self._pairs[1]


class IndiceData(Entry):
    """The entry of a layer whose algo is `ConvAlgo.Native`."""


class ImplicitGemmIndiceData(Entry):
    """The entry of any other layer."""
