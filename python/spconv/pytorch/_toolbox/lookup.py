"""Which rows lie on given sites, and in a rulebook's windows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from spconv._native import _C
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch.functional import _cells


def find_rows(sites: SiteSet, samples: Tensor, axes: Sequence[Tensor]) -> Tensor:
    """[taps, N]: the first row on each site asked for, or -1.

    `samples` is [N], and each axis has [k, N] coordinates, which may lie outside the grid. All are int64. The taps are
    every choice of one coordinate for each axis, numbered row-major.
    """
    keys = samples[None]
    for coordinates, size in zip(axes, sites.shape, strict=True):
        inside = (keys >= 0)[:, None] & (coordinates >= 0) & (coordinates < size)
        keys = (keys[:, None] * size + coordinates.clamp(0, size - 1)).where(inside, -1).flatten(0, 1)
    rows, indices = sites.distinct()
    known = _cells(indices, sites.shape)
    places = torch.searchsorted(known, keys.contiguous())
    # A key above all that are known is placed past their end.
    return pad(rows, (0, 1), value=-1)[places].where(pad(known, (0, 1))[places] == keys, -1)


def pairs_by_window(rulebook: _C.Rulebook) -> tuple[Tensor, Tensor]:
    """The output row and the input row of every pair, as int64; by output row, and then by tap."""
    table = rulebook.table().t()
    windows, taps = (table >= 0).nonzero().unbind(1)
    return windows, table[windows, taps].long()
