"""Features between a tensor's sites and points at any position.

A position is a sample's number, then a place on each axis, in cells of the finest level. At a level with stride s,
site c covers [c s, (c + 1) s).
"""

from __future__ import annotations

import torch
from torch import Tensor

from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.checks import check_rows
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Size, expand_nd
from spconv.pytorch._toolbox.lookup import find_rows
from spconv.pytorch._toolbox.reduce import check_reduction, reduce_rows, sum_rows
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse


def _on_level(x: SparseConvTensor, positions: Tensor, stride: Size) -> tuple[SiteSet, Tensor, Tensor]:
    """The tensor's sites, each point's sample, and its place in the tensor's own cells as float64 [ndim, N]."""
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

    positions = positions.double()
    samples = positions.detach()[:, 0]
    wrong = ~positions.isfinite().all(1) | (samples != samples.floor().clamp(0, x.batch_size - 1))
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(
            f"position {row} is {positions[row].tolist()}; it must be finite, and begin with a sample from 0 to "
            f"{x.batch_size - 1}"
        )
    return x._sites()[1], samples.long(), (positions[:, 1:] / positions.new_tensor(strides)).t()


def _cells_at(places: Tensor) -> Tensor:
    """Those far outside every grid stay outside, and fit int64."""
    return places.detach().floor().clamp(-2, 2**31).long()


def _rows_under(sites: SiteSet, samples: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The points that lie in an active site, ascending, and that site's row."""
    rows = find_rows(sites, samples, _cells_at(places).split(1))[0]
    points = (rows >= 0).nonzero()[:, 0]
    return points, rows[points]


@eager_only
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
    sites, samples, places = _on_level(x, positions, stride)
    if mode == "nearest":
        points, rows = _rows_under(sites, samples, places)
        return sum_rows(x.features, rows, points, len(positions), ascending=True)

    places = places - 0.5
    below, beyond = _cells_at(places), places - places.detach().floor()
    table = find_rows(sites, samples, torch.stack([below, below + 1], 1).unbind())
    weights, *others = torch.stack([1 - beyond, beyond], 1)
    for factors in others:
        weights = (weights[:, None] * factors).flatten(0, 1)
    active = table >= 0
    if normalize:
        total = (weights * active).sum(0)
        weights = weights / total.where(total > 0, 1)
    points, corners = active.t().nonzero().unbind(1)
    return sum_rows(x.features, table[corners, points], points, len(positions), weights[corners, points], True)


@eager_only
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
    sites, samples, places = _on_level(x, positions, stride)
    if not isinstance(features, Tensor):
        raise TypeError(f"features must be a tensor, got {type(features).__name__}")
    if features.dim() != 2 or len(features) != len(positions):
        raise ValueError(f"features must be [{len(positions)}, channels], got {list(features.shape)}")
    if features.device != positions.device:
        raise ValueError(f"features are on {features.device} but positions are on {positions.device}")
    points, rows = _rows_under(sites, samples, places)
    rows, order = rows.sort(stable=True)
    return x.replace_feature(reduce_rows(features, points[order], rows, sites.rows, reduce))
