"""Checks on arguments that several subsystems share."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_ROWS = 2**31 - 1024  # kMaxRows
_MAX_TAPS = _MAX_CHANNELS = 2**15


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


def check_grid(shape: list[int], batch_size: int) -> None:
    """The core checks a grid, but cannot be told of sizes past 64 bits."""
    if max(map(abs, (batch_size, *shape))) >= 2**63:
        raise ValueError(f"batch_size {batch_size} and each axis of spatial_shape {shape} must be from 1 to 2^31 - 1")


def check_taps(kernel: Sequence[int]) -> None:
    if math.prod(kernel) > _MAX_TAPS:
        raise ValueError(f"kernel_size {list(kernel)} has a volume over the limit of {_MAX_TAPS} taps")


def check_channels(*channels: int) -> None:
    if max(channels) > _MAX_CHANNELS:
        raise ValueError(f"a convolution has 1 to {_MAX_CHANNELS} channels, not {max(channels)}")
