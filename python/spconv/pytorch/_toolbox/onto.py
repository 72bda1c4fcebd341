"""Convolution onto output sites that the caller gives."""

from __future__ import annotations

from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._layers.folding import keeps_conv_forward
from spconv.pytorch._layers.windowed import Plan
from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._ops.rows import take_rows
from spconv.pytorch._sparse.checks import check_indices
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Size, Window
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor

# By input sites, then target sites. A rulebook holds neither key, so it goes as soon as either does.
_rulebooks: WeakKeyDictionary[SiteSet, WeakKeyDictionary[SiteSet, dict[Window, _C.Rulebook]]] = WeakKeyDictionary()


def _rulebook(sites: SiteSet, targets: SiteSet, window: Window) -> _C.Rulebook:
    known = _rulebooks.setdefault(sites, WeakKeyDictionary()).setdefault(targets, {})
    if window not in known:
        known[window] = current().building(_C.rulebook_onto, sites.native, targets.native, [_C.Stencil(window.native)])
    return known[window]


def _first_rows(sites: SiteSet) -> Tensor:
    """The row that stands for each row's site. A row outside the grid stands for itself."""
    first = _C.find_rows(sites.native, sites.indices())
    return first.where(first >= 0, torch.arange(sites.rows, dtype=first.dtype, device=first.device))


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

    @eager_only
    def forward(self, input: SparseConvTensor, target: SparseConvTensor | Tensor) -> SparseConvTensor:  # type: ignore[override]
        """The result has the rows, shape and rulebooks of `target`, whose features are not read.

        `target` may also be `indices`, which must lie within the output shape of the equal layer.
        """
        if not keeps_conv_forward(self):
            raise TypeError(f"{type(self).__name__} cannot honour an override of _conv_forward, which takes no target")
        window = self._plan_for(input).window
        sites = input._sites()[1]
        out = self._output_on(target, input, window)
        out._coordinates, targets = out._sites()

        routed = input.shadow_copy()
        routed.__dict__["_given_route"] = out, Route(window, sites, targets, _rulebook(sites, targets, window))
        out = self._run(current(), routed, None, None, False, None)
        # A table names an input row once for each tap, so later rows of a site read nothing, and are copied.
        if _C.sites_have_duplicates(targets.native):
            out._features = take_rows(out._features, _first_rows(targets))
        return out

    def _output_on(self, target: SparseConvTensor | Tensor, x: SparseConvTensor, window: Window) -> SparseConvTensor:
        if isinstance(target, SparseConvTensor):
            out = target.shadow_copy()
            out.indice_dict = target.indice_dict.copy()
        else:
            check_indices(target)
            out = x.replace_feature(torch.empty(len(target), 0, device=target.device))
            out.indices, out.spatial_shape, out.indice_dict = target, window.native.output_shape(x.spatial_shape), {}
        kinds = [(len(t.spatial_shape), t.batch_size, str(t.features.device)) for t in (x, out)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"the input and the target need equal (axes, batch_size, device), got {kinds}")
        return out

    def _keeps_sites(self) -> bool:
        return False

    def _route(self, backend: Backend, x: SparseConvTensor, plan: Plan) -> tuple[SparseConvTensor, Route]:
        route: tuple[SparseConvTensor, Route] = x.__dict__["_given_route"]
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
