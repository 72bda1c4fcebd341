"""Convolution onto output sites that the caller gives."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._layers.windowed import Plan
from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._ops.rows import take_rows
from spconv.pytorch._sparse.checks import check_indices
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Size, Window
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor


def _table(sites: SiteSet, window: Window, outputs: Tensor) -> Tensor:
    """[taps, output rows]: the input row that each tap of each output reads, or -1."""
    samples, *columns = outputs.long().t()
    axes = []
    for column, k, s, p, d in zip(columns, window.kernel, window.stride, window.padding, window.dilation, strict=True):
        if max(s, p, d) >= 2**31:
            raise ValueError(f"stride, padding and dilation must be below 2^31, got {window}")
        offsets = torch.arange(-p, k * d - p, d, device=outputs.device)[:, None]
        if window.kind == _C.TRANSPOSED:
            scaled = column - offsets
            axes.append((scaled // s).where(scaled % s == 0, -1))
        else:
            axes.append(column * s + offsets)
    columns = [c[None].expand(1, -1) for c in [samples]]
    for axis in axes:
        columns = [c.repeat_interleave(len(axis), 0) for c in columns] + [axis.repeat(len(columns[0]), 1)]
    return _C.find_rows(sites.native, torch.stack(columns, 2).flatten(0, 1)).view(columns[0].shape)


class _SparseConvOnto(SparseConvolution):
    """The sum of a `SparseConv`, or with `transposed` of a `SparseConvTranspose`, on the rows of a target.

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
    ) -> None:
        sizes = kernel_size, stride, padding, dilation
        super().__init__(
            self._ndim, in_channels, out_channels, *sizes, groups, bias, transposed=transposed, algo=algo, name=name
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (", transposed=True" if self.transposed else "")

    @eager_only
    def forward(self, input: SparseConvTensor, target: SparseConvTensor | Tensor) -> SparseConvTensor:  # type: ignore[override]
        """The result has the rows, shape and rulebooks of `target`, whose features are not read.

        `target` may also be `indices`, which must lie within the output shape of the equal layer.
        """
        window = self._plan_for(input).window
        sites = input._sites()[1]
        out = self._output_on(target, input, window)
        out._coordinates, targets = out._sites()

        # A table names an input row once for each tap, so rows on one site share a column and are copied afterwards.
        rows, indices = targets.distinct()
        has_duplicates = len(rows) != targets.rows
        table = current().building(_table, sites, window, indices if has_duplicates else targets.native.indices())
        routed = input.shadow_copy()
        routed.__dict__["_given_route"] = out, Route(window, sites, targets, _C.Rulebook.from_table(table, sites.rows))
        out = self._run(current(), routed, None, None, False, None)
        if has_duplicates:
            distinct = SiteSet.of(indices, targets.shape, targets.batch_size)
            out._features = take_rows(out._features, _C.find_rows(distinct.native, targets.native.indices()))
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
    _ndim = 1


class SparseConvOnto2d(_SparseConvOnto):
    _ndim = 2


class SparseConvOnto3d(_SparseConvOnto):
    _ndim = 3


class SparseConvOnto4d(_SparseConvOnto):
    _ndim = 4
