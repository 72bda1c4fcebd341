"""The values of `indice_dict`: a rulebook, with the attributes that spconv 2.x gives it made on demand."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._sparse.pairs import pairs_of
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Window, _interned

if TYPE_CHECKING:
    from spconv.pytorch._ops.symbolic import Stored

Sizes = tuple[list[int], ...]  # the layer's kernel_size, stride, padding, dilation and output_padding


class Entry:
    """What a layer stores under its `indice_key`. Its tensors are copies: editing them changes no later layer."""

    _input_recipe: tuple[Tensor, list[int], int] | None = None
    _traced: Stored | None = None  # in an entry that a compiled graph stored
    _pooled: tuple[Tensor, int] | None = None  # in a max pool's entry: its input features, and their version then

    def __init__(self, window: Window, sizes: Sizes, algo: ConvAlgo) -> None:
        self._window = window
        self._sizes = sizes
        self.algo = algo

    # An eager layer assigns the next four. They are computed only in an entry that was pickled, moved to another device
    # or stored by a compiled graph.

    @cached_property
    def _window(self) -> Window:
        assert self._traced is not None
        return _interned(*self._traced.window)

    @cached_property
    def _input(self) -> SiteSet:
        return SiteSet.of(*self.__dict__.pop("_input_recipe"))

    @cached_property
    def _output(self) -> SiteSet:
        return self._input.rulebook(self._window)[1]

    @cached_property
    def _rulebook(self) -> _C.Rulebook:
        output = self._output
        return output.rulebook(self._window)[0] if self.is_subm else output.origin

    def _recipe(self) -> tuple[Tensor, list[int], int]:
        if self._input_recipe is not None:
            return self._input_recipe
        return self._input.native.indices(), self._input.shape, self._input.batch_size

    def _keep_pooled(self, features: Tensor | None) -> None:
        """Max unpooling finds the winners from these, so that a pool which is never undone need not."""
        if features is None:
            return
        if features.is_inference():  # edits to it could not be seen
            self._pooled = features.clone(), 0
        else:
            self._pooled = features.detach(), features._version

    def _pooled_features(self) -> Tensor | None:
        """What the max pool took, if that is known and unchanged."""
        if self._pooled is None:
            return None
        features, version = self._pooled
        return features if features.is_inference() or features._version == version else None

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
        twin._input, twin._output, twin._rulebook = self._input, self._output, self._rulebook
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
        return list(self._input.shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self._output.shape)

    @cached_property
    def indices(self) -> Tensor:
        return self._input.native.indices()

    @cached_property
    def out_indices(self) -> Tensor:
        return self._output.native.indices()

    @cached_property
    def pair_fwd(self) -> Tensor:
        """int32 [taps, output rows]: the input row, or -1."""
        return self._rulebook.table()

    @cached_property
    def pair_bwd(self) -> Tensor:
        """int32 [taps, input rows]: the output row, or -1."""
        return self._rulebook.reverse_table()

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor]:
        return pairs_of(self._rulebook.table(), self._input.rows)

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
