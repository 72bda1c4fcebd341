"""Layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.taps import Axes
from torchsparse import _interface
from torchsparse.nn import functional
from torchsparse.nn.utils import fapply
from torchsparse.tensor import SparseTensor, check_tensor


class Conv3d(engine.Layer):
    """`kernel` is [taps, in, out], or [in, out] for one tap. The further arguments are `dilation=1, bias=False,
    transposed=False`.

    As in the original, dilation does not move the taps. A transposed layer runs an earlier layer's map backwards.

    With the interface of 2.1 the further arguments are `padding=0, dilation=1, bias=False, transposed=False,
    generative=False, config=None`, and the kernel of a strided layer always has three axes.
    """

    kernel: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Axes = 3,
        stride: int | Axes = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"the channels must be positive, got {in_channels} and {out_channels}")
        names = "dilation", "bias", "transposed"
        options = functional._arguments(
            ("padding", *names, "generative", "config") if _interface.IS_2_1 else names, args, kwargs
        )
        has_bias = options.pop("bias", False)
        self._convolution = run = functional._convolution(kernel_size, stride, options)
        self._settings = {"kernel_size": kernel_size, "stride": stride, **options}
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_volume = math.prod(run.size)
        is_matrix = run.is_pointwise if _interface.IS_2_1 else self.kernel_volume == 1
        self.kernel = nn.Parameter(torch.empty((self.kernel_volume, in_channels, out_channels)[is_matrix:]))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if has_bias else None)
        self.reset_parameters()

    def _change(self, **settings: Any) -> None:
        """Programs assign to a layer's sizes, as they may with the original's plain attributes."""
        settings = self._settings | settings
        options = {name: value for name, value in settings.items() if name not in ("kernel_size", "stride")}
        self._convolution = functional._convolution(settings["kernel_size"], settings["stride"], options)
        self._settings = settings

    @property
    def kernel_size(self) -> Axes:
        return self._convolution.size

    @kernel_size.setter
    def kernel_size(self, value: int | Axes) -> None:
        self._change(kernel_size=value)

    @property
    def stride(self) -> Axes:
        return self._convolution.stride

    @stride.setter
    def stride(self, value: int | Axes) -> None:
        self._change(stride=value)

    @property
    def dilation(self) -> int | Axes:
        sizes = self._convolution.dilation
        return sizes[0] if len(set(sizes)) == 1 else sizes

    @dilation.setter
    def dilation(self, value: int | Axes) -> None:
        self._change(dilation=value)

    @property
    def transposed(self) -> bool:
        return self._convolution.transposed

    @transposed.setter
    def transposed(self, value: bool) -> None:
        self._change(transposed=value)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt((self.out_channels if self.transposed else self.in_channels) * self.kernel_volume)
        for parameter in self.kernel, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        return sizes + ", bias=True" * (self.bias is not None) + ", transposed=True" * self.transposed

    def forward(self, input: SparseTensor) -> SparseTensor:
        kernel, bias = engine.kernel_and_bias(self)
        return self._convolution.run(input, kernel, bias)


class BatchNorm(nn.BatchNorm1d, engine.Layer):
    """PyTorch's, on the features."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        check_tensor(self, input)
        features = input._values.normalized(self)
        return fapply(input, super().forward) if features is None else input._with(features)


class GroupNorm(nn.GroupNorm):
    """PyTorch's, on each sample apart."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        samples, features = functional._by_sample("GroupNorm", input), input._values.read()
        if features.shape[1] != self.num_channels:
            raise ValueError(f"features have {features.shape[1]} channels, but the layer expects {self.num_channels}")
        values = samples.standardize(features, self.eps, self.num_channels // self.num_groups)
        if self.affine:
            values = values * self.weight + self.bias
        return input._with(Features(values.to(features.dtype)))


class ReLU(nn.ReLU, engine.Layer):
    """PyTorch's, on the features."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        check_tensor(self, input)
        return input._with(input._values.rectified(self.inplace))


class LeakyReLU(nn.LeakyReLU):
    """PyTorch's, on the features."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return fapply(input, super().forward)


class GlobalAvgPool(nn.Module):
    """Each sample's mean, as a plain tensor [samples, channels]."""

    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    """Each sample's maximum, as a plain tensor [samples, channels]."""

    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_max_pool(input)
