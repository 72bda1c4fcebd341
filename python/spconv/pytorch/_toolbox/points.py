"""Features between a tensor's sites and points at any position.

A position is a sample's number, then a place on each axis, in cells of the finest level. At a level with stride s,
site c covers [c s, (c + 1) s).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._ops.operations import Composed
from spconv.pytorch._ops.rows import blend_rows, needs_gradient, segments_of, take_rows, wide_dtype
from spconv.pytorch._sparse.checks import check_rows
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Size, expand_nd
from spconv.pytorch._toolbox.lookup import traced_arguments
from spconv.pytorch._toolbox.reduce import check_reduction, reduce_rows
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse


@dataclass(slots=True)
class _AtPositions(Composed):
    sites: SiteSet
    positions: Tensor
    stride: list[int]

    @property
    def source(self) -> SiteSet:
        return self.sites

    def _located(
        self, use: Callable[[Tensor, Tensor], Tensor], interpolates: bool = False, normalize: bool = False
    ) -> Tensor:
        """use(table, weights). The table has the row that holds each position, or else the corners around it."""
        positions, sites = self.positions.detach().double(), self.sites
        if sites.is_traced:
            weight_type = wide_dtype(self.features) if interpolates else None
            return use(
                *torch.ops.spconv.locate(*traced_arguments(sites), positions, self.stride, weight_type, normalize)
            )
        # A CUDA graph cannot raise an error for a bad position, so it gives a result that nobody could mistake.
        is_captured = sites.is_padded and positions.is_cuda and torch.cuda.is_current_stream_capturing()
        like = self.features if interpolates else None
        table, weights, first_bad = _C.locate(sites.native, positions, self.stride, like, normalize, not is_captured)
        out = use(table, weights)
        return out.masked_fill(first_bad >= 0, torch.nan if out.is_floating_point() else -1) if is_captured else out


@dataclass(slots=True)
class ReadAtPoints(_AtPositions):
    interpolates: bool
    normalize: bool

    def eager(self) -> Tensor:
        if self.interpolates:
            return self._located(self._interpolated, True, self.normalize)
        return self._located(lambda table, _: take_rows(self.features, table[0]))

    def _interpolated(self, table: Tensor, weights: Tensor) -> Tensor:
        if needs_gradient(self.positions):
            again = self._weights(table >= 0)
            weights = weights + (again - again.detach()).to(weights.dtype)  # the same values, with a derivative
        return blend_rows(self.features, table, weights)

    def _weights(self, is_active: Tensor) -> Tensor:
        weights = torch.ones_like(self.positions[:, 0], dtype=torch.float64)[None]
        for axis, stride in enumerate(self.stride, 1):
            places = self.positions[:, axis].double() / stride - 0.5
            beyond = places - places.detach().floor()
            weights = (weights[:, None] * torch.stack([1 - beyond, beyond])).flatten(0, 1)
        if not self.normalize:
            return weights
        total = (weights * is_active).sum(0)
        return weights / total.where(total > 0, 1)


@dataclass(slots=True)
class GatherPoints(_AtPositions):
    """Of `features`, only the sites matter."""

    values: Tensor
    reduce: str

    @property
    def target(self) -> SiteSet:
        return self.sites

    def eager(self) -> Tensor:
        rows = self.sites.rows
        return self._located(lambda table, _: reduce_rows(self.values, segments_of(table[0], rows), self.reduce))


def _checked_strides(x: SparseConvTensor, positions: Tensor, stride: Size) -> list[int]:
    """Checks all of the positions but their values."""
    ndim = len(x.spatial_shape)
    if not isinstance(positions, Tensor) or positions.is_complex() or positions.dtype is torch.bool:
        found = positions.dtype if isinstance(positions, Tensor) else type(positions).__name__
        raise TypeError(f"positions must be a real tensor, got {found}")
    if positions.dim() != 2 or positions.shape[1] != 1 + ndim:
        raise ValueError(
            f"positions must be [N, {1 + ndim}], the sample and then each axis, got {list(positions.shape)}"
        )
    if positions.device != x.features.device:
        raise ValueError(f"features are on {x.features.device} but positions are on {positions.device}")
    check_rows("positions", positions)
    strides = expand_nd(ndim, stride)
    if min(strides) < 1:
        raise ValueError(f"stride must be at least 1 on every axis, got {strides}")
    return strides


def _read(backend: Backend, x: SparseConvTensor, *arguments: Any) -> Tensor:
    return backend.run(ReadAtPoints(x._features, backend.snapshot(x)[1], *arguments))


def _gather(backend: Backend, x: SparseConvTensor, *arguments: Any) -> SparseConvTensor:
    return x.replace_feature(backend.run(GatherPoints(x._features, backend.snapshot(x)[1], *arguments)))


def voxels_to_points(
    x: SparseConvTensor, positions: Tensor, *, stride: Size = 1, mode: str = "nearest", normalize: bool = False
) -> Tensor:
    """[N, channels]: the tensor's features at each position. Sites that are not active count as 0.

    Args:
        positions: [N, 1 + ndim]: the sample, then the place in cells of the finest level.
        stride: How many of those cells one of the tensor's covers, on all axes or on each.
        mode: 'nearest' reads the site that holds the point. 'trilinear' interpolates between the centres of the 2^ndim
            sites around it, and is differentiable in `positions` too.
        normalize: Scales the weights of a point's active sites so that they sum to 1.
    """
    _check_features("voxels_to_points", x)
    if mode not in ("nearest", "trilinear"):
        raise ValueError(f"mode must be nearest or trilinear, got {mode!r}")
    strides = _checked_strides(x, positions, stride)
    wide_dtype(x._features)  # refuses integers
    return current().function(_read, x, positions, strides, mode == "trilinear", normalize)


def points_to_voxels(
    x: SparseConvTensor, positions: Tensor, features: Tensor, *, stride: Size = 1, reduce: str = "mean"
) -> SparseConvTensor:
    """A tensor with the rows and rulebooks of `x`, and on each site the features of the points that it holds.

    A site without points gets 0, and a point outside every active site is left out.

    Args:
        positions, stride: As for `voxels_to_points`.
        features: [N, channels].
        reduce: 'first', 'mean', 'max' or 'sum'.
    """
    _check_sparse("points_to_voxels", x)
    check_reduction(reduce)
    strides = _checked_strides(x, positions, stride)
    if not isinstance(features, Tensor):
        raise TypeError(f"features must be a tensor, got {type(features).__name__}")
    if features.dim() != 2 or features.shape[0] != positions.shape[0]:
        raise ValueError(f"features must be [{len(positions)}, channels], got {list(features.shape)}")
    if features.device != positions.device:
        raise ValueError(f"features are on {features.device} but positions are on {positions.device}")
    return current().function(_gather, x, positions, strides, features, reduce)
