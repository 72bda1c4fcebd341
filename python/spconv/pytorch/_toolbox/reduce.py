"""Sums and maxima over groups of rows, with the same bits on every run, forward and backward.

PyTorch's scatters, and the gradients of its gathers, add with atomics. Here the terms are sorted by group and summed by
`embedding_bag`, whose forward pass adds each group's terms in order. Callers keep row numbers in range.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_REDUCTIONS = ("first", "mean", "max", "sum")
_PIECE = 128  # the terms that one thread adds, where groups are long


def widened(values: Tensor) -> Tensor:
    """In the dtype that sums are kept in."""
    if not values.is_floating_point():
        raise TypeError(f"features must be floating point, got {values.dtype}")
    return values if values.dtype is torch.float64 else values.float()


def _sum_runs(values: Tensor, sources: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """For each run of `sources`, from one start to the next, the sum of those rows of `values`."""
    terms, runs, device = len(sources), len(starts), values.device
    if terms <= _PIECE * runs:
        return embedding_bag(sources, values, starts, mode="sum", per_sample_weights=weights)
    # One thread would take long over a long run, and lose digits. So runs are also cut at every multiple of _PIECE.
    cuts = torch.cat([starts, torch.arange(0, terms, _PIECE, device=device)]).sort().values
    pieces = embedding_bag(sources, values, cuts, mode="sum", per_sample_weights=weights)
    return _sum_runs(pieces, torch.arange(len(cuts), device=device), torch.searchsorted(cuts, starts), None)


class _Sum(torch.autograd.Function):
    """A product with a sparse matrix. Its gradient is the product with the transpose, so it has every derivative."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weights: Tensor | None, sources: Tensor, groups: Tensor, count: int, ascending: bool
    ) -> Tensor:
        ctx.save_for_backward(values if ctx.needs_input_grad[1] else None, weights, sources, groups)
        ctx.rows = len(values)
        wide = widened(values.detach()).contiguous()
        if len(sources) == 0 or values.shape[1] == 0:
            return values.new_zeros(count, values.shape[1])
        weights = None if weights is None else weights.detach().to(wide.dtype)
        groups = groups.int().contiguous()  # half the passes of a radix sort
        if not ascending:
            groups, order = groups.sort(stable=True)
            sources, weights = sources[order], None if weights is None else weights[order]
        starts = torch.searchsorted(groups, torch.arange(count, dtype=torch.int32, device=groups.device))
        return _sum_runs(wide, sources.long().contiguous(), starts, weights).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weights, sources, groups = ctx.saved_tensors
        of_values = of_weights = None
        if ctx.needs_input_grad[0]:
            of_values = sum_rows(gradient, groups, sources, ctx.rows, weights)
        if ctx.needs_input_grad[1]:
            of_weights = (take_rows(widened(gradient), groups) * take_rows(widened(values), sources)).sum(1)
        return of_values, of_weights, None, None, None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.rows = len(values)
        return values.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return sum_rows(gradient, torch.arange(len(rows), device=rows.device), rows, ctx.rows), None


def sum_rows(
    values: Tensor, sources: Tensor, groups: Tensor, count: int, weights: Tensor | None = None, ascending: bool = False
) -> Tensor:
    """[count, channels]: out[groups[i]] += weights[i] * values[sources[i]]. `ascending` says that `groups` is."""
    out: Tensor = _Sum.apply(values, weights, sources, groups, count, ascending)
    return out


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """values[rows], where rows may repeat."""
    out: Tensor = _Take.apply(values, rows)
    return out


def group_sizes(groups: Tensor, count: int) -> Tensor:
    """[count, 1], from ascending groups. An empty group counts as one, so that its mean is 0."""
    bounds = torch.arange(count + 1, dtype=groups.dtype, device=groups.device)
    return torch.searchsorted(groups.contiguous(), bounds).diff().clamp_(min=1)[:, None]


def _first_where(mask: Tensor, groups: Tensor, count: int) -> Tensor:
    """[count, channels]: the first row of each group at which the mask is set, or else the number of rows."""
    none = len(mask)
    rows = torch.arange(none, device=mask.device)[:, None].where(mask, none)
    return rows.new_full((count, mask.shape[1]), none).scatter_reduce_(0, groups[:, None].expand_as(rows), rows, "amin")


def first_maxima(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """[count, channels]: the first row that holds its group's maximum, or else the number of rows. NaN is largest."""
    values = widened(values.detach()) if values.is_floating_point() else values.long()
    best = values.new_zeros(count, values.shape[1])
    best.scatter_reduce_(0, groups[:, None].expand_as(values), values, "amax", include_self=False)
    return _first_where((values == best[groups]) | values.isnan(), groups, count)


def check_reduction(reduce: str) -> None:
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}; got {reduce!r}")


def reduce_rows(values: Tensor, sources: Tensor, groups: Tensor, count: int, reduce: str) -> Tensor:
    """[count, ...]: each group's rows of `values` as one, or 0 if it has none. Groups ascend, and no source repeats."""
    shape = count, *values.shape[1:]
    values = values.reshape(len(values), math.prod(shape[1:]))
    if reduce == "mean":
        sums = sum_rows(widened(values), sources, groups, count, ascending=True)
        return (sums / group_sizes(groups, count)).to(values.dtype).view(shape)
    if reduce == "sum" and values.is_floating_point():
        return sum_rows(values, sources, groups, count, ascending=True).view(shape)
    dtype = values.dtype
    if reduce != "first" and (values.is_complex() or dtype is torch.uint64):
        raise TypeError(f"reduce={reduce!r} needs features that are floating point or fit int64, got {dtype}")
    if not (values.is_floating_point() or values.is_complex()):
        values = values.long()  # PyTorch cannot gather unsigned integers, which labels often are
    values = values.index_select(0, sources)
    if reduce == "sum":  # of integers, which is exact in any order
        return values.new_zeros(count, values.shape[1]).index_add_(0, groups, values).view(shape)
    if reduce == "max":
        chosen = first_maxima(values, groups, count)
    else:
        chosen = _first_where(torch.ones_like(groups, dtype=torch.bool)[:, None], groups, count)
    padded = torch.nn.functional.pad(values, (0, 0, 0, 1))
    return padded.gather(0, chosen.expand(count, values.shape[1])).to(dtype).view(shape)
