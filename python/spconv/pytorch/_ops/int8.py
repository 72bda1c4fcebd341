"""The operations on int8 features. Such features come with one scale: a real value is the integer times that.

They have no registered operators and no derivatives. docs/int8.md gives their arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.operations import Operation
from spconv.pytorch._sparse.sites import Route, SiteSet

LARGEST = 127
LEAST_SCALE, MOST_SCALE = 2.0**-126, 2.0**126  # a scale and its reciprocal are normal in fp32
_CHANNEL_MULTIPLE, _MAX_TERMS = 16, 2**17 - 1  # more terms could overflow a sum


def why_not_int8(weight_shape: Sequence[int], groups: int = 1) -> str | None:
    """None if the int8 kernels take a convolution with a weight [out, taps, in / groups]."""
    out_channels, taps, in_channels = weight_shape
    if groups != 1:
        return "it has groups"
    if in_channels % _CHANNEL_MULTIPLE or out_channels % _CHANNEL_MULTIPLE:
        return f"its {in_channels} and {out_channels} channels are not both multiples of {_CHANNEL_MULTIPLE}"
    if taps * in_channels > _MAX_TERMS:
        return f"its sums have {taps * in_channels:,} terms, which could overflow int32"
    return None


def rounded_weight(weight: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From fp32 [out, taps, in] to int8, and the scale of each output channel. By default nothing is clamped."""
    if scale is None:
        scale = weight.abs().amax((1, 2)) * (1 / LARGEST)  # a division by a number rounds differently on a GPU
    integers = (weight / scale[:, None, None]).nan_to_num(0).round().clamp(-LARGEST, LARGEST)
    return integers.to(torch.int8), scale


@dataclass(slots=True)
class _OnSites(Operation):
    sites: SiteSet

    @property
    def source(self) -> SiteSet:
        return self.sites

    @property
    def target(self) -> SiteSet:
        return self.sites


@dataclass(slots=True)
class Quantize(_OnSites):
    scale: float

    def eager(self) -> Tensor:
        return _C.int8_quantize(self.features, self.scale, self.sites.native)


@dataclass(slots=True)
class Dequantize(_OnSites):
    scale: float
    like: Tensor  # has the result's dtype

    def eager(self) -> Tensor:
        return _C.int8_dequantize(self.features, self.scale, self.like, self.sites.native)


@dataclass(slots=True)
class Int8Concatenate(_OnSites):
    """Joins the channels of features that have one scale."""

    others: list[Tensor]

    def companions(self) -> list[Tensor]:
        return self.others

    def eager(self) -> Tensor:
        parts = [self.features, *self.others]
        if any(part.shape[1] % 8 for part in parts):
            return torch.cat(parts, 1)
        return torch.cat([part.view(torch.int64) for part in parts], 1).view(torch.int8)  # it is slow on single bytes


@dataclass(slots=True)
class Int8Convolve(Operation):
    """The residual is int8 if it has a scale, and so is the result. Otherwise they have the dtype of `like`."""

    input_scale: float
    packed: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    route: Route
    inverse: bool
    residual: Tensor | None
    residual_scale: float | None
    relu: bool
    output_scale: float | None
    like: Tensor

    @property
    def source(self) -> SiteSet:
        return self.route.output if self.inverse else self.route.input

    @property
    def target(self) -> SiteSet:
        return self.route.input if self.inverse else self.route.output

    def companions(self) -> list[Tensor]:
        return [] if self.residual is None else [self.residual]

    def eager(self) -> Tensor:
        product = self.features, self.input_scale, self.packed, self.weight_scale, self.bias
        epilogue = self.residual, self.residual_scale, self.relu, self.output_scale, self.like
        return _C.int8_conv(*product, self.route.rulebook, self.inverse, *epilogue)
