"""Residual blocks. Subclasses call their members by name."""

from __future__ import annotations

from typing import Any

from torch import nn

from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.MinkowskiNonlinearity import MinkowskiReLU
from MinkowskiEngine.MinkowskiNormalization import MinkowskiBatchNorm

_Sizes = tuple[int, int, int, int, int]  # channels in and out, kernel size, stride, dilation


class _Block(nn.Module):
    relu: nn.Module
    downsample: nn.Module | None
    expansion: int
    conv1: nn.Module
    norm1: nn.Module
    conv2: nn.Module
    norm2: nn.Module

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        for number, sizes in enumerate(self._convolutions(inplanes, planes, stride, dilation), 1):
            self.add_module(f"conv{number}", MinkowskiConvolution(*sizes, dimension=dimension))
            self.add_module(f"norm{number}", MinkowskiBatchNorm(sizes[1], momentum=bn_momentum))
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[_Sizes]:
        raise NotImplementedError

    def _branch(self, x: Any) -> Any:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        out = self._branch(x)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Block):
    """Two convolutions of size 3, both dilated, the first strided. `downsample` is the shortcut."""

    expansion = 1

    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[_Sizes]:
        return [(inplanes, planes, 3, stride, dilation), (planes, planes, 3, 1, dilation)]

    def _branch(self, x: Any) -> Any:
        return self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))


class Bottleneck(_Block):
    """Convolutions of sizes 1, 3 and 1, the second strided and dilated, ending in `expansion` times `planes`."""

    expansion = 4
    conv3: nn.Module
    norm3: nn.Module

    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[_Sizes]:
        widened = planes * self.expansion
        return [(inplanes, planes, 1, 1, 1), (planes, planes, 3, stride, dilation), (planes, widened, 1, 1, 1)]

    def _branch(self, x: Any) -> Any:
        x = self.relu(self.norm1(self.conv1(x)))
        return self.norm3(self.conv3(self.relu(self.norm2(self.conv2(x)))))
