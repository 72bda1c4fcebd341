"""Joining samples into a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from torchsparse import _interface
from torchsparse.tensor import SparseTensor

__all__ = ["sparse_collate", "sparse_collate_fn"]


def _tensor(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array, order="C"))


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One tensor from tensors with `coords` [rows, 3], which may hold NumPy arrays. It adds the sample's column."""
    if len(strides := {tuple(x.stride) for x in inputs}) != 1:
        raise ValueError(f"sparse_collate needs tensors of one stride, got {sorted(strides)}")
    side = (1, 0) if _interface.IS_2_1 else (0, 1)
    parts = [_tensor(x.coords) for x in inputs]
    parts = [part.to(torch.promote_types(part.dtype, torch.int32)) for part in parts]
    coords = torch.cat([pad(part, side, value=sample) for sample, part in enumerate(parts)])
    return SparseTensor(torch.cat([_tensor(x.feats) for x in inputs]), coords, inputs[0].stride)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """A `collate_fn` for dicts: sparse tensors are collated, arrays stacked, dicts entered, and the rest listed."""
    if not isinstance(inputs[0], dict):
        return inputs
    batch: dict[Any, Any] = {}
    for name, first in inputs[0].items():
        values = [sample[name] for sample in inputs]
        if isinstance(first, np.ndarray | torch.Tensor):
            batch[name] = torch.stack([_tensor(value) for value in values])
        else:
            batch[name] = sparse_collate(values) if isinstance(first, SparseTensor) else sparse_collate_fn(values)
    return batch
