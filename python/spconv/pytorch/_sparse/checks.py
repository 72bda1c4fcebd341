"""Checks on arguments that several subsystems share."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

MAX_ROWS = 2**31 - 1024  # kMaxRows


def check_rows(name: str, tensor: Tensor) -> None:
    """The core refuses too many rows as well, but only after a strided tensor has been copied for it."""
    if tensor.shape[0] > MAX_ROWS:
        raise ValueError(f"{name} have {tensor.shape[0]} rows; the limit is {MAX_ROWS}")


def check_indices(indices: Tensor) -> None:
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices must be an int32 or int64 tensor, got {type(indices).__name__}")
    if indices.dtype is not torch.int32 and indices.dtype is not torch.int64:
        raise TypeError(f"indices must be int32 or int64, got {indices.dtype}")
    if indices.dim() != 2:
        raise ValueError(f"indices must be [rows, 1 + ndim], got {list(indices.shape)}")


def checked_limit(name: str, value: int) -> int:
    value = operator.index(value)
    if not 1 <= value < 2**31:
        raise ValueError(f"{name} must be from 1 to 2^31 - 1, but is {value}")
    return value
