"""Convolutions."""

from __future__ import annotations

import math

import torch
from torch import nn

from MinkowskiEngine._windowed import Target, WindowedLayer
from MinkowskiEngine.MinkowskiCommon import ConvolutionMode, Size
from MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, on_key
from MinkowskiEngine.MinkowskiTensor import check_tensor
from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features
from spconv.pytorch._ops.eager_only import eager_only


class _WithKernel(WindowedLayer):
    kernel: nn.Parameter
    bias: nn.Parameter | None

    def _make_parameters(self, in_channels: int, out_channels: int, shape: tuple[int, ...], bias: bool) -> None:
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"the channels must be positive, got {in_channels} and {out_channels}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, out_channels)) if bias else None)
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool | None = None) -> None:
        is_transpose = self.is_transpose if is_transpose is None else is_transpose
        channels = self.out_channels if is_transpose else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_generator.kernel_volume)
        nn.init.uniform_(self.kernel, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(_WithKernel):
    """`kernel` is [taps, in, out], or [in, out] for one tap and stride 1. `bias` is [1, out].

    `convolution_mode` chooses among the original's implementations, and changes nothing.
    """

    _transposes = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = -1,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: int = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        sizes = kernel_size, stride, dilation
        super().__init__(sizes, kernel_generator, dimension, self._transposes, expand_coordinates)
        taps = self.kernel_generator.kernel_volume
        self.convolution_mode = ConvolutionMode(convolution_mode)
        self.use_mm = taps == 1 and not self.kernel_generator._is_strided
        shape = (in_channels, out_channels) if self.use_mm else (taps, in_channels, out_channels)
        self._make_parameters(in_channels, out_channels, shape, bias)

    @eager_only
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """`coordinates` gives the output's sites: a tensor, its key, or [rows, 1 + D]. One tap of stride 1 skips it."""
        kernel, bias = engine.kernel_and_bias(self)
        addend = None if bias is None else bias.flatten()
        generator = self.kernel_generator
        if self.use_mm:
            check_tensor(self, input, SparseTensor)
            return input._with(input._values.multiplied(kernel, addend, input._rows.identity))
        if coordinates is None and self._keeps_sites and type(input) is SparseTensor:  # most layers
            rows = input._rows
            rulebook = rows.rulebook(rows, generator._taps(input._key.stride), self._forecast)
            return input._with(input._values.convolved(kernel, generator._box, addend, rulebook))
        key, rulebook = self._route(input, coordinates)
        features = input._values.convolved(kernel, generator._box, addend, rulebook, self.is_transpose)
        return on_key(features, input._manager, key)


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """out[c] += in[c + offset] @ kernel[tap]. With a stride, the sites are the input's, rounded down."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """out[c + offset] += in[c] @ kernel[tap], on the finer set whose string is empty, or else on every c + offset."""

    _transposes = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution that always makes every c + offset."""

    _transposes = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = -1,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: int = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        sizes = kernel_size, stride, dilation
        super().__init__(in_channels, out_channels, *sizes, bias, kernel_generator, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(_WithKernel):
    """Each channel is convolved alone. `kernel` is [taps, channels]."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Size = -1,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__((kernel_size, stride, dilation), kernel_generator, dimension)
        self._make_parameters(in_channels, in_channels, (self.kernel_generator.kernel_volume, in_channels), bias)

    @eager_only
    def forward(self, input: SparseTensor, coords: Target = None) -> SparseTensor:
        key, rulebook = self._route(input, coords)
        kernel, box = self.kernel[:, None], self.kernel_generator._box
        bias = None if self.bias is None else self.bias.flatten()
        features = engine.convolve(input._values.read(), kernel, box, bias, rulebook, False, self.in_channels)
        return on_key(Features(features), input._manager, key)
