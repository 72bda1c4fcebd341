"""What the toolbox asks of the index of some sites, in eager mode or in a compiler's graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.rows import Segments
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import window_of


class Samples(NamedTuple):
    """The rows of some sites, by sample.

    Attributes:
        of_rows: int32 [rows]: each row's sample.
        segments: each sample's rows, with one for each site.
    """

    of_rows: Tensor
    segments: Segments


def traced_arguments(sites: Any) -> tuple[Any, ...]:
    """How an operator takes sites that a graph made."""
    return sites.tensor, sites.shape, sites.batch_size, sites.is_snapshot


def samples_of(sites: SiteSet, features: Tensor) -> Samples:
    """They are kept with the sites, for the stream that made them: on another they might not be ready."""
    if sites.is_traced:
        of_rows, *segments = torch.ops.spconv.find_samples(*traced_arguments(sites))
        return Samples(of_rows, Segments(*segments))
    stream, known = _C.current_stream(features), sites.samples
    if known is None or known[0] != stream:
        of_rows, *segments = _C.find_samples(sites.native)
        known = sites.samples = stream, Samples(of_rows, Segments(*segments))
    return known[1]  # type: ignore[no-any-return]


def distinct_sites(indices: Tensor, shape: list[int], batch_size: int) -> tuple[SiteSet, _C.Rulebook]:
    """The sites among these rows, in ascending order, and the rulebook whose one tap reads the first row of each."""
    rulebook = _C.Rulebook(SiteSet.of(indices, shape, batch_size).native, window_of(len(shape), 1).native)
    return SiteSet(rulebook.output_sites, batch_size), rulebook
