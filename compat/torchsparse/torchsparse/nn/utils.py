"""What programs build their own layers from."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.taps import Axes, Run, Taps, taps_of
from torchsparse.tensor import SparseTensor, check_tensor
from torchsparse.utils import make_ntuple

__all__ = ["fapply", "get_kernel_offsets"]


@cache
def _taps(size: Axes, step: Axes) -> Taps:
    return taps_of(Run(-((k - 1) // 2) * s, s, k) for k, s in zip(size, step, strict=True))


def _box(size: Axes) -> Axes:
    """The box that a kernel's taps fill, first axis fastest. An even count is in the engine's order already."""
    count = math.prod(size)
    return size if count % 2 else (count,)


def _in_kernel_order(by_tap: Tensor, size: Axes) -> Tensor:
    """From [taps, N] in the order of `_taps`."""
    return by_tap.unflatten(0, size).permute(2, 1, 0, 3).flatten(0, 2) if len(by_tap) % 2 else by_tap


def get_kernel_offsets(
    size: int | Axes, stride: int | Axes = 1, dilation: int | Axes = 1, device: Any = "cpu"
) -> Tensor:
    """int32 [taps, 3], from -((k - 1) // 2) to k // 2 steps. An odd count of taps has x fastest, an even count z."""
    sizes = make_ntuple(size, 3)
    step = tuple(s * d for s, d in zip(make_ntuple(stride, 3), make_ntuple(dilation, 3), strict=True))
    offsets = _taps(sizes, step).offsets(torch.device("cpu"))[:, 1:]
    return _in_kernel_order(offsets, sizes).to(device, torch.int32).contiguous()


def fapply(input: SparseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> SparseTensor:
    """A tensor on the same rows, with the features `fn(input.feats, *args, **kwargs)`."""
    check_tensor("fapply", input)
    return input._with(Features(fn(input.feats, *args, **kwargs), True))
