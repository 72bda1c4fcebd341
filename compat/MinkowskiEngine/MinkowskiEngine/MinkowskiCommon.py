"""Enumerations, and the checks that every layer makes of its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch._interop.engine import Layer
from spconv.pytorch._interop.lattice import MAX_AXES
from spconv.pytorch._sparse.window import expand_nd

Size = int | Sequence[int] | Tensor

RegionType = IntEnum("RegionType", "HYPER_CUBE HYPER_CROSS CUSTOM", start=0)

# These choose among the original's implementations, whose results are equal. Here there is one.
MinkowskiAlgorithm = IntEnum("MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED", start=0)
ConvolutionMode = IntEnum("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM", start=0)
GPUMemoryAllocatorType = IntEnum("GPUMemoryAllocatorType", "PYTORCH CUDA", start=0)
CoordinateMapType = IntEnum("CoordinateMapType", "CPU CUDA", start=0)


class MinkowskiModuleBase(Layer):
    """The base class of the layers that read coordinates."""


class MinkowskiNetwork(nn.Module):
    """A network on `D` spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


def check_dimension(dimension: int | None) -> int:
    if dimension is None or dimension < 1:
        raise ValueError(f"dimension, the number of spatial axes, must be given and positive; got {dimension}")
    if dimension > MAX_AXES:
        raise NotImplementedError(f"dimension={dimension} is not supported: the limit is {MAX_AXES} spatial axes")
    return dimension


def check_allocator(allocator_type: int | None) -> None:
    if allocator_type not in (None, GPUMemoryAllocatorType.PYTORCH):
        raise NotImplementedError(f"allocator_type={allocator_type!r} is not supported: memory comes from PyTorch")


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    """One integer for each axis, from one integer or a sequence of them."""
    return expand_nd(dimension, arg)


def convert_to_int_tensor(arg: Any, dimension: int) -> Tensor:
    """As `convert_to_int_list`, in an int32 tensor."""
    return torch.tensor(expand_nd(dimension, arg), dtype=torch.int32)


def positive_sizes(name: str, value: Any, dimension: int) -> tuple[int, ...]:
    try:
        sizes = expand_nd(dimension, value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    if min(sizes) < 1:
        raise ValueError(f"{name} must be positive on every axis, got {sizes}")
    return tuple(sizes)
