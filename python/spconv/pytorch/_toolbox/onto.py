"""Convolution onto output sites that the caller gives."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._layers.folding import keeps_conv_forward
from spconv.pytorch._layers.windowed import Plan
from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._ops.operations import Operation
from spconv.pytorch._ops.rows import take_rows
from spconv.pytorch._sparse.checks import check_indices
from spconv.pytorch._sparse.sites import Route, SiteSet, TracedRulebook
from spconv.pytorch._sparse.window import Size, Window
from spconv.pytorch._toolbox.lookup import traced_arguments
from spconv.pytorch._torch_compat import serial_in_graph
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor

# By input sites, then target sites. A rulebook holds neither key, so it goes as soon as either does.
_rulebooks: WeakKeyDictionary[SiteSet, WeakKeyDictionary[SiteSet, dict[Window, _C.Rulebook]]] = WeakKeyDictionary()


def _rulebook(backend: Backend, sites: SiteSet, targets: SiteSet, window: Window) -> _C.Rulebook:
    known = _rulebooks.setdefault(sites, WeakKeyDictionary()).setdefault(targets, {})
    if window not in known:
        known[window] = backend.building(_C.rulebook_onto, sites.native, targets.native, [_C.Stencil(window.native)])
    return known[window]


@dataclass(slots=True)
class FinishConvOnto(Operation):
    """A table names an input row once for each tap, so later rows of a site have read nothing, and copy the first."""

    targets: SiteSet
    first_rows: Tensor | None  # in a graph, where the rulebook's operator finds them

    @property
    def source(self) -> SiteSet:
        return self.targets

    @property
    def target(self) -> SiteSet:
        return self.targets

    def eager(self) -> Tensor:
        sites = self.targets.native
        if not self.targets.is_padded and not _C.sites_have_duplicates(sites):
            return self.features
        return self._from(_C.find_rows(sites, sites.indices()))

    def symbolic(self) -> Tensor:
        assert self.first_rows is not None
        return self._from(self.first_rows)

    def _from(self, first: Tensor) -> Tensor:
        """A row outside the grid stands for itself."""
        rows = torch.arange(first.shape[0], dtype=first.dtype, device=first.device)
        return take_rows(self.features, first.where(first >= 0, rows))


class _SparseConvOnto(SparseConvolution):
    """The sum of a `SparseConv`, or with `transposed` of a `SparseConvTranspose`, on the rows of a target.

    Features go from [rows, in_channels] to [target rows, out_channels].

    A row that no input reaches gets the bias. `weight` is [out_channels, *kernel_size, in_channels / groups], and is
    read that way even with a kernel of one tap.
    """

    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        transposed: bool = False,
        algo: ConvAlgo | None = None,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = kernel_size, stride, padding, dilation
        super().__init__(
            self._ndim,
            in_channels,
            out_channels,
            *sizes,
            groups,
            bias,
            transposed=transposed,
            algo=algo,
            name=name,
            device=device,
            dtype=dtype,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (", transposed=True" if self.transposed else "")

    def forward(self, input: SparseConvTensor, target: SparseConvTensor | Tensor) -> SparseConvTensor:  # type: ignore[override]
        """The result has the rows, shape and rulebooks of `target`, whose features are not read.

        `target` may also be `indices`, which must lie within the output shape of the equal layer.
        """
        if not keeps_conv_forward(self):
            raise TypeError(f"{type(self).__name__} cannot honour an override of _conv_forward, which takes no target")
        return current().layer(self, partial(self._run_onto, target=target), input, None, None, False, None)

    def _run_onto(
        self, backend: Backend, x: SparseConvTensor, *rest: Any, target: SparseConvTensor | Tensor
    ) -> SparseConvTensor:
        window = self._plan_for(x).window
        sites = backend.snapshot(x)[1]
        out = self._output_on(target, x, window, sites.is_traced)
        out._coordinates, targets = backend.snapshot(out)
        rulebook: Any
        if sites.is_traced:
            both = *traced_arguments(sites), *traced_arguments(targets), isinstance(target, Tensor)
            table, first_rows = torch.ops.spconv.rulebook_onto(*both, *window, serial_in_graph())
            rulebook = TracedRulebook(table, table.new_empty(0))
        else:
            rulebook, first_rows = _rulebook(backend, sites, targets, window), None

        routed: Any = x.shadow_copy()
        routed._given_route = out, Route(window, sites, targets, rulebook)
        out = self._run(backend, routed, *rest)
        out._features = backend.run(FinishConvOnto(out._features, targets, first_rows))
        return out

    def _output_on(
        self, target: SparseConvTensor | Tensor, x: SparseConvTensor, window: Window, is_traced: bool
    ) -> SparseConvTensor:
        if isinstance(target, SparseConvTensor):
            out = target.shadow_copy()
            out.indice_dict = target.indice_dict.copy()
        else:
            check_indices(target)
            out = x.replace_feature(target)  # only its rows and device count
            shape = (window if is_traced else window.native).output_shape(x.spatial_shape)
            out.indices, out.spatial_shape, out.indice_dict = target, shape, {}
        kinds = [(len(t.spatial_shape), t.batch_size, str(t.features.device)) for t in (x, out)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"the input and the target need equal (axes, batch_size, device), got {kinds}")
        return out

    def _keeps_sites(self) -> bool:
        return False

    def _route(self, backend: Backend, x: SparseConvTensor, plan: Plan) -> tuple[SparseConvTensor, Route]:
        route: tuple[SparseConvTensor, Route] = x._given_route  # type: ignore[attr-defined]
        return route


class SparseConvOnto1d(_SparseConvOnto):
    """A convolution onto given sites on 1 spatial axis."""

    _ndim = 1


class SparseConvOnto2d(_SparseConvOnto):
    """A convolution onto given sites on 2 spatial axes."""

    _ndim = 2


class SparseConvOnto3d(_SparseConvOnto):
    """A convolution onto given sites on 3 spatial axes."""

    _ndim = 3


class SparseConvOnto4d(_SparseConvOnto):
    """A convolution onto given sites on 4 spatial axes."""

    _ndim = 4
