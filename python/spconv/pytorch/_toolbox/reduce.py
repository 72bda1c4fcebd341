"""Reductions over segments of rows, for features of every dtype and shape."""

from __future__ import annotations

import torch
from torch import Tensor

from spconv.pytorch._ops.rows import Segments, take_rows, wide_dtype

_REDUCTIONS = ("first", "mean", "max", "sum")


def check_reduction(reduce: str) -> None:
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}; got {reduce!r}")


def reduce_rows(values: Tensor, segments: Segments, reduce: str) -> Tensor:
    """[segments, ...] from [rows, ...]: each segment's rows as one, or 0 if it has none."""
    if reduce == "first":
        return take_rows(values, segments.first_rows())
    if reduce == "mean" and values.is_complex():
        return torch.view_as_complex(reduce_rows(torch.view_as_real(values.resolve_conj()), segments, reduce))
    count = segments.starts.shape[0] - 1
    if values.dim() != 2:
        return reduce_rows(values[..., None].flatten(1), segments, reduce).view(count, *values.shape[1:])
    if reduce == "mean" or values.is_floating_point():
        wide_dtype(values)  # refuses integers
        return segments.max(values) if reduce == "max" else segments.sum(values, reduce == "mean")
    if values.is_complex() or values.dtype is torch.uint64:
        raise TypeError(f"reduce={reduce!r} needs features that are floating point or fit int64, got {values.dtype}")

    # Integers give the same in any order. Rows without a segment go to a spare one.
    targets = segments.ids.where(segments.ids >= 0, count).long()[:, None].expand(values.shape)
    out = targets.new_zeros(count + 1, values.shape[1])
    out = out.scatter_reduce(0, targets, values.long(), "sum" if reduce == "sum" else "amax", include_self=False)[
        :count
    ]
    return out if reduce == "sum" else out.to(values.dtype)
