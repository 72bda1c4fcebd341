"""Conversions between rulebooks and `indice_pairs`, the form in which spconv 1.x and 2.x expose them."""

from __future__ import annotations

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._sparse.checks import MAX_ROWS, check_rows, check_taps


def pairs_of(table: Tensor, input_rows: int) -> tuple[Tensor, Tensor]:
    """From a table, int32 pairs [2, taps, input rows], packed to the left and padded with -1, and their counts."""
    used = table >= 0
    taps, rows = used.nonzero(as_tuple=True)
    slots = used.cumsum(1)[taps, rows] - 1
    pairs = table.new_full((2, len(table), input_rows), -1)
    pairs[0, taps, slots] = table[taps, rows]
    pairs[1, taps, slots] = rows.int()
    return pairs, used.sum(1, dtype=torch.int32)


def rulebook_of(
    features: Tensor, pairs: Tensor, counts: Tensor, output_rows: int, inverse: bool, subm: bool
) -> tuple[Tensor, _C.Rulebook]:
    """The rulebook that the pairs describe, and the features to apply it to."""
    if pairs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indice_pairs must be int32 or int64, got {pairs.dtype}")
    if pairs.dim() != 3 or len(pairs) != 2 or counts.shape != pairs.shape[1:2]:
        raise ValueError(
            "expected indice_pairs [2, taps, rows] and indice_pair_num [taps], "
            f"got {list(pairs.shape)} and {list(counts.shape)}"
        )
    if not 0 <= output_rows <= MAX_ROWS:
        raise ValueError(f"num_activate_out is {output_rows}; it must be from 0 to {MAX_ROWS}")
    check_taps(pairs.shape[1:2])
    check_rows("features", features)
    if pairs.device != features.device:
        raise ValueError(f"features are on {features.device} but indice_pairs are on {pairs.device}")

    used = (pairs >= 0).all(0)
    if not subm:  # spconv 2.x counts only half of a submanifold layer's taps
        used &= torch.arange(pairs.shape[2], device=pairs.device) < counts.to(pairs.device)[:, None]
    taps, slots = used.nonzero(as_tuple=True)
    sources, rows = pairs[int(inverse), taps, slots].long(), pairs[int(not inverse), taps, slots].long()
    for side, named, bound in (("input", sources, len(features)), ("output", rows, output_rows)):
        if len(named) and (last := int(named.max())) >= bound:
            raise ValueError(f"indice_pairs name {side} row {last}, but there are {bound} {side} rows")

    def repeats(named: Tensor, bound: int) -> bool:
        return len(torch.unique(taps * bound + named)) < len(named)

    if repeats(rows, output_rows):
        raise ValueError("indice_pairs name an output row twice for one tap")
    if repeats(sources, len(features)):
        # Duplicate sites share their neighbours, which a bare table cannot express, so each pair gets its own copy of
        # the source. On each device this is the gather whose gradient is summed in a fixed order, here in fp32.
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        features = (wide[sources] if wide.is_cuda else wide.index_select(0, sources)).to(features.dtype)
        sources = torch.arange(len(sources), device=sources.device)

    table = torch.full((pairs.shape[1], output_rows), -1, dtype=torch.int32, device=pairs.device)
    table[taps, rows] = sources.int()
    return features, _C.Rulebook.from_table(table, len(features))
