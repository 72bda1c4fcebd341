"""Joining samples into a batch. Arrays may be NumPy's or PyTorch's."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from spconv.pytorch._interop.lattice import as_int32


def _tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> Tensor:
    """[all rows, 1 + D], sample first, from each sample's [rows, D]. Integer dtypes round down.

    The result is on `device`, by default that of the first sample.
    """
    parts = [_tensor(part) for part in coords]
    if not parts or any(part.dim() != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
        raise ValueError(f"coords must be matrices of one width, got {[list(part.shape) for part in parts]}")
    if dtype not in (torch.int32, torch.int64, torch.float32, torch.float64):
        raise TypeError(f"dtype must be an integer or floating-point type of 32 or 64 bits, not {dtype}")
    device = parts[0].device if device is None else device
    parts = [(part if dtype.is_floating_point else as_int32(part)).to(device, dtype) for part in parts]
    return torch.cat([pad(part, (1, 0), value=sample) for sample, part in enumerate(parts)])


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """`batched_coordinates` on `device`, the features, and any labels; those that are not arrays stay a list."""
    rows = [[len(part) for part in parts] for parts in (coords, feats)]
    if rows[0] != rows[1]:
        raise ValueError(f"the samples have {rows[0]} coordinates, but {rows[1]} features")
    batch = batched_coordinates(coords, dtype, device), torch.cat([_tensor(part) for part in feats])
    if labels is None:
        return batch
    if all(isinstance(part, Tensor | np.ndarray) for part in labels):
        return *batch, torch.cat([torch.atleast_1d(_tensor(part)) for part in labels])
    return *batch, list(labels)


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    """`sparse_collate` as a `collate_fn`: each sample is (coordinates, features) or (coordinates, features, labels)."""
    if {len(sample) for sample in data} not in ({2}, {3}):
        raise ValueError("each sample must be (coordinates, features) or (coordinates, features, labels)")
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` on as many leading samples as stay within `limit_numpoints`, if that is positive."""

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        if self.limit_numpoints > 0:
            totals = itertools.accumulate(len(sample[0]) for sample in list_data)
            kept = sum(total <= self.limit_numpoints for total in totals)
            if kept == 0:
                raise ValueError(f"the first sample alone has more points than limit_numpoints={self.limit_numpoints}")
            if kept < len(list_data):
                warnings.warn(f"limit_numpoints keeps {kept} of {len(list_data)} samples", stacklevel=2)
            list_data = list_data[:kept]
        return batch_sparse_collate(list_data, self.dtype, self.device)
