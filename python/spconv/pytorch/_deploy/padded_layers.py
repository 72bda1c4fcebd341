"""Layers that read a count back in eager mode, as a recording runs them. They take features on any number of sets of
sites, which no declared operation does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._deploy import graph
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import window_of
from spconv.pytorch._toolbox.levels import JoinLevels, flattened, on_sites, summed
from spconv.pytorch._torch_compat import without_dispatch_modes
from spconv.pytorch.core import SparseConvTensor

if TYPE_CHECKING:
    from spconv.pytorch._deploy.recording import Recording


def _stacked(levels: list[SiteSet], scales: list[int], features: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The indices and features of the rows in use, and their count. Each level overwrites the last one's padding."""
    rows, device = sum(sites.rows for sites in levels), features[0].device
    numbers = torch.arange(rows, device=device)
    count = torch.zeros(1, dtype=torch.int32, device=device)
    indices, values = count.new_empty(rows, len(levels[0].shape)), features[0].new_empty(rows, features[0].shape[1])
    for sites, scale, own in zip(levels, scales, features, strict=True):
        places = numbers[: sites.rows] + count
        indices.index_copy_(0, places, flattened(sites, scale))
        values.index_copy_(0, places, own)
        count = count + _C.count_of(sites.native)
    return indices.where((numbers < count)[:, None], -1), values, count


def _join_levels(recording: Recording, layer: JoinLevels, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
    levels, shape = layer._levels_of(input)
    features = [x.features for x in input]
    operands = list(zip(features, levels, strict=True))
    recording.check_operands(layer, operands)
    with without_dispatch_modes():
        indices, values, count = _stacked(levels, layer.scales, features)
        stack = recording.counted_sites(indices, count, shape, levels[0].batch_size)
        sites = recording.route(layer, stack, window_of(len(shape), 1), None).output  # one tap finds the distinct ones
        result = summed(values, indices, sites)
        recording.note_step(graph.JoinLevels(graph.Join(levels, layer.scales[:], sites)), operands, result, sites)
    return on_sites(input[0], sites, result)


PADDED_FORWARDS: dict[Callable[..., Any], Callable[..., Any]] = {
    unwrap(JoinLevels.forward): _join_levels,
}
