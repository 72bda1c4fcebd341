"""Several levels of a backbone as one bird's-eye tensor, as fully sparse detectors make it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._ops.rows import segments_of
from spconv.pytorch._sparse.checks import MAX_ROWS, checked_limit
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._toolbox.lookup import distinct_sites
from spconv.pytorch.core import SparseConvTensor, _check_features
from spconv.pytorch.modules import SparseModule


def joined_shape(shapes: Sequence[list[int]], scales: Sequence[int]) -> list[int]:
    if len(shapes) != len(scales) or not shapes:
        raise ValueError(f"there are {len(shapes)} levels, but {len(scales)} scales")
    joined = [size * scales[0] for size in shapes[0][1:]]
    for shape, scale in zip(shapes, scales, strict=True):
        if len(shape) != len(shapes[0]) or not joined:
            raise ValueError(f"levels need the same number of axes, and at least 2, but one has the shape {shape}")
        if any((size - 1) * scale >= room for size, room in zip(shape[1:], joined, strict=True)):
            raise ValueError(f"a level of shape {shape}, scaled by {scale}, does not fit in the joined grid {joined}")
    return joined


def flattened(sites: SiteSet, scale: int) -> Tensor:
    """The indices without the first axis, and with the others scaled. A row outside its own grid stays outside."""
    indices = sites.native.indices()
    inside = (indices >= 0).all(1)
    for axis, size in enumerate(sites.shape, 1):
        inside &= indices[:, axis] < size
    return torch.cat([indices[:, :1], indices[:, 2:] * scale], 1).where(inside[:, None], -1)


def summed(features: Tensor, indices: Tensor, sites: SiteSet) -> Tensor:
    """For each of the sites, the sum of the rows whose indices name it."""
    return segments_of(_C.find_rows(sites.native, indices), sites.rows).sum(features)


def on_sites(first: SparseConvTensor, sites: SiteSet, features: Tensor) -> SparseConvTensor:
    out = first.replace_feature(features)
    out._move_to(sites)
    out.indice_dict = {}
    return out


class JoinLevels(SparseModule):
    """Scales levels to one grid, drops their first axis, and sums the rows that then share a site.

    It takes a list of tensors with features [rows, channels] and grids [z, y, x], and gives one with features
    [sites, channels], in ascending order of site. A row at (z, y, x) goes to (y * scale, x * scale). The grid is the
    first level's [y, x], scaled likewise. Duplicate rows all count. Other numbers of axes, from 2, work the same way.

    Args:
        scales: one for each level, such as (1, 2, 4) for the strides 8, 16 and 32.
    """

    def __init__(
        self,
        scales: Sequence[int],
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name=name)
        self.scales = [checked_limit("a scale", scale) for scale in scales]

    def extra_repr(self) -> str:
        return f"scales={self.scales}"

    @eager_only
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        levels, shape = self._levels_of(input)
        indices = torch.cat([flattened(sites, scale) for sites, scale in zip(levels, self.scales, strict=True)])
        sites = distinct_sites(indices, shape, levels[0].batch_size)[0]
        return on_sites(input[0], sites, summed(torch.cat([x.features for x in input]), indices, sites))

    def _levels_of(self, tensors: Sequence[SparseConvTensor]) -> tuple[list[SiteSet], list[int]]:
        """Their sites, and the result's shape."""
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"JoinLevels takes a list of sparse tensors, got {type(tensors).__name__}")
        _check_features("JoinLevels", *tensors)
        shape = joined_shape([x.spatial_shape for x in tensors], self.scales)
        kinds = [(x.batch_size, x.features.shape[1], x.features.dtype, x.features.device) for x in tensors]
        if len(set(kinds)) > 1:
            raise ValueError(f"JoinLevels needs equal (batch_size, channels, dtype, device), got {kinds}")
        levels = [x._sites()[1] for x in tensors]
        if (rows := sum(sites.rows for sites in levels)) > MAX_ROWS:
            raise ValueError(f"the levels have {rows} rows; the limit is {MAX_ROWS}")
        return levels, shape
