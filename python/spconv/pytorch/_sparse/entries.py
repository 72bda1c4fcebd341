"""The values of `indice_dict`: a rulebook, with the attributes that spconv 2.x gives it made on demand."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv.core import ConvAlgo
from spconv.pytorch._sparse.checks import check_indices
from spconv.pytorch._sparse.pairs import pairs_of, rulebook_of
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Size, Window, expand_nd, window_from_sizes
from spconv.pytorch._torch_compat import version_of

Sizes = tuple[list[int], ...]  # the layer's kernel_size, stride, padding, dilation and output_padding


class _Given(NamedTuple):
    """The arguments of an entry that was made by hand."""

    out_indices: Tensor
    indices: Tensor
    indice_pairs: Tensor
    indice_pair_num: Tensor
    spatial_shape: Sequence[int]
    out_spatial_shape: Sequence[int]
    is_subm: bool
    algo: ConvAlgo
    ksize: Size
    stride: Size
    dilation: Size
    padding: Size
    voxel_num: Any = None

    def route(self, window: Window) -> Route:
        def sites(indices: Tensor, shape: Sequence[int]) -> SiteSet:
            check_indices(indices)
            return SiteSet.of(
                indices, [int(size) for size in shape], int(indices[:, 0].max()) + 1 if len(indices) else 1
            )

        source = sites(self.indices, self.spatial_shape)
        target = source if self.is_subm else sites(self.out_indices, self.out_spatial_shape)
        rows = self.indices.new_empty((source.rows, 0), dtype=torch.float32)
        read, rulebook = rulebook_of(rows, self.indice_pairs, self.indice_pair_num, target.rows, False, self.is_subm)
        if read is not rows:
            raise ValueError("the indice_pairs of an IndiceData name an input row twice for one tap")
        return Route(window, source, target, rulebook)


class Entry:
    """What a layer stores under its `indice_key`. Its tensors are copies: editing them changes no later layer."""

    _input_recipe: tuple[Tensor, list[int], int] | None = None
    _given: _Given | None = None
    voxel_num: Any = None
    _traced: Route | None = None  # in an entry that a compiled graph stored
    # In a max pool's entry: its input features and their version then, or else a copy that nobody can edit.
    _pooled: tuple[Tensor, int | None] | None = None

    def __init__(self, window: Window, sizes: Sizes, algo: ConvAlgo) -> None:
        self._window = window
        self._sizes = sizes
        self.algo = algo

    @cached_property
    def _route(self) -> Route:
        """An eager layer assigns it. It is computed in an entry that was pickled, moved or stored by a graph."""
        if self._given is not None:
            return self._given.route(self._window)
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

    def _keep_pooled(self, features: Tensor | None, is_traced: bool = False) -> None:
        """Max unpooling finds the winners from these, so that a pool which is never undone need not."""
        if features is None:
            return
        if is_traced or features.is_inference():  # edits to it could not be seen
            self._pooled = features.detach().clone(), None
        else:
            self._pooled = features.detach(), version_of(features)

    def _pooled_features(self, is_traced: bool = False) -> Tensor | None:
        """What the max pool took, if that is known to be unchanged. A graph cannot read a version."""
        if self._pooled is None:
            return None
        features, version = self._pooled
        return features if version is None or (not is_traced and version_of(features) == version) else None

    def _to(self, device: torch.device) -> Entry:
        if self._given is not None:
            return IndiceData(*(each.to(device) if isinstance(each, Tensor) else each for each in self._given))
        indices, shape, batch_size = self._recipe()
        moved = type(self)(self._window, self._sizes, self.algo)
        moved._input_recipe = indices.to(device), shape, batch_size
        pooled = self._pooled_features()
        moved._keep_pooled(None if pooled is None else pooled.to(device))
        return moved

    def __reduce__(self) -> tuple[Any, ...]:
        if self._given is not None:
            return IndiceData, tuple(self._given)
        state = {"_input_recipe": self._recipe(), "pooled": self._pooled_features()}
        return type(self), (self._window, self._sizes, self.algo), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._input_recipe = state["_input_recipe"]
        self._keep_pooled(state.get("pooled"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Entry:
        if self._given is not None:
            return IndiceData(*copy.deepcopy(self._given, memo))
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
    """The entry of a layer whose algo is `ConvAlgo.Native`.

    One can also be made by hand, for an inverse or a submanifold convolution to find under its key:

        IndiceData(out_indices, indices, indice_pairs, indice_pair_num, spatial_shape, out_spatial_shape, is_subm, algo,
                   ksize, stride, dilation, padding, voxel_num=None)

    That layer then runs on the given pairs [2, taps, rows], of which `indice_pair_num` [taps] has the counts.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], Window):
            super().__init__(*args)
            return
        given = self._given = _Given(*args, **kwargs)
        ndim = len(given.spatial_shape)
        sizes = [expand_nd(ndim, size) for size in (given.ksize, given.stride, given.padding, given.dilation, 0)]
        super().__init__(window_from_sizes(sizes, bool(given.is_subm), False), tuple(sizes), given.algo)
        self.indices, self.out_indices, self.voxel_num = given.indices, given.out_indices, given.voxel_num
        self._pairs = given.indice_pairs, given.indice_pair_num


class ImplicitGemmIndiceData(Entry):
    """The entry of any other layer."""


def entries_on(device: torch.device, entries: dict[Any, Any]) -> dict[Any, Any]:
    return {key: entry._to(device) if isinstance(entry, Entry) else entry for key, entry in entries.items()}
