"""Backbones for detection and segmentation. Each takes a 3-D `SparseConvTensor` with the axes z, y, x."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from spconv import pytorch as sp  # the benchmarks run this file again with a peer library in its place

__all__ = ["SECOND", "CenterPoint", "DOPSUNet", "MinkUNet"]


def _norm(channels: int) -> nn.Module:
    return nn.BatchNorm1d(channels, eps=1e-3)


def _with_norm_and_relu(conv: sp.conv.SparseConvolution) -> nn.Module:
    return sp.SparseSequential(OrderedDict(conv=conv, norm=_norm(conv.out_channels), relu=nn.ReLU()))


def _subm(in_channels: int, out_channels: int, level: int) -> sp.SubMConv3d:
    return sp.SubMConv3d(in_channels, out_channels, 3, padding=1, bias=False, indice_key=f"level{level}")


def _plain(in_channels: int, out_channels: int, level: int) -> nn.Module:
    return _with_norm_and_relu(_subm(in_channels, out_channels, level))


def _pointwise(in_channels: int, out_channels: int) -> nn.Module:
    return _with_norm_and_relu(sp.SubMConv3d(in_channels, out_channels, 1, bias=False))


def _inverse(in_channels: int, out_channels: int, key: str) -> nn.Module:
    return _with_norm_and_relu(sp.SparseInverseConv3d(in_channels, out_channels, 2, indice_key=key, bias=False))


class _Residual(sp.SparseModule):
    """Both norms are in a `SparseSequential`, where they run as part of their convolutions."""

    def __init__(self, in_channels: int, out_channels: int, level: int) -> None:
        super().__init__()
        self.branch = sp.SparseSequential(
            _subm(in_channels, out_channels, level),
            _norm(out_channels),
            nn.ReLU(),
            _subm(out_channels, out_channels, level),
            _norm(out_channels),
        )
        self.shortcut = None if in_channels == out_channels else _pointwise(in_channels, out_channels)

    def forward(self, x: sp.SparseConvTensor) -> Any:
        y = self.branch(x)
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return y.replace_feature(torch.relu(y.features + shortcut.features))


_Block = Callable[[int, int, int], nn.Module]


def _two(block: _Block, in_channels: int, out_channels: int, level: int) -> list[nn.Module]:
    return [block(in_channels, out_channels, level), block(out_channels, out_channels, level)]


class _DetectionBackbone(sp.SparseSequential):
    def __init__(self, in_channels: int, widths: Sequence[int], block: _Block, first_blocks: int) -> None:
        if len(widths) != 5:
            raise ValueError(f"widths must give the channels of 5 levels, got {list(widths)}")
        super().__init__()
        blocks = [block(widths[0], widths[0], 0) for _ in range(first_blocks)]
        self.level0 = sp.SparseSequential(_plain(in_channels, widths[0], 0), *blocks)
        for level, padding in (1, 1), (2, 1), (3, (0, 1, 1)):
            width = widths[level]
            down = _with_norm_and_relu(sp.SparseConv3d(widths[level - 1], width, 3, 2, padding, bias=False))
            self.add_module(f"level{level}", sp.SparseSequential(down, *_two(block, width, width, level)))
        self.level4 = _with_norm_and_relu(sp.SparseConv3d(widths[3], widths[4], (3, 1, 1), (2, 1, 1), bias=False))
        self.dense = sp.ToDense()
        self.out_channels = widths[4]


class SECOND(_DetectionBackbone):
    """The backbone of the SECOND detector: 12 convolutions in five levels, then `dense()`.

    A grid of [41, y, x] gives [batch, widths[-1], 2, y / 8, x / 8].
    """

    def __init__(self, in_channels: int = 4, widths: Sequence[int] = (16, 32, 64, 64, 128)) -> None:
        super().__init__(in_channels, widths, _plain, first_blocks=1)


class CenterPoint(_DetectionBackbone):
    """The backbone of the CenterPoint detector: the levels of `SECOND` with residual blocks, 21 convolutions in all."""

    def __init__(self, in_channels: int = 4, widths: Sequence[int] = (16, 32, 64, 128, 128)) -> None:
        super().__init__(in_channels, widths, _Residual, first_blocks=2)


class _UNet(sp.SparseModule):
    """Each of `downs` halves the grid. Each of `ups` goes back a level, where a merge takes it and the skip."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.stem = sp.SparseSequential(*_two(_plain, in_channels, width, 0))
        self.downs, self.ups, self.merges = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()

    def forward(self, x: sp.SparseConvTensor) -> sp.SparseConvTensor:
        y, skips = self.stem(x), []
        for down in self.downs:
            skips.append(y.features)
            y = down(y)
        for up, merge in zip(self.ups, self.merges, strict=True):
            y = up(y)
            y = merge(y.replace_feature(torch.cat([y.features, skips.pop()], 1)))
        return x.replace_feature(y.features)  # without the keys, which the next U-Net would need for itself


class MinkUNet(_UNet):
    """A residual U-Net, by default MinkUNet-18. The output has `up_widths[-1]` channels on the input's rows.

    Args:
        widths: the channels of each level on the way down, from the finest.
        up_widths: those on the way up, from the second coarsest.

    Each axis of the grid should be a multiple of `2 ** len(up_widths)`: halving an odd axis leaves out its last cell.
    """

    def __init__(
        self,
        in_channels: int = 4,
        widths: Sequence[int] = (32, 32, 64, 128, 256),
        up_widths: Sequence[int] = (256, 128, 96, 96),
    ) -> None:
        if not len(widths) - 1 == len(up_widths) > 0:
            raise ValueError(f"widths needs 2 or more levels and up_widths one fewer, got {widths} and {up_widths}")
        super().__init__(in_channels, widths[0])
        for level, (fine, coarse) in enumerate(pairwise(widths)):
            down = _with_norm_and_relu(sp.SparseConv3d(fine, fine, 2, 2, bias=False, indice_key=f"down{level}"))
            self.downs.append(sp.SparseSequential(down, *_two(_Residual, fine, coarse, level + 1)))
        for level, (coarse, fine) in zip(range(len(up_widths))[::-1], pairwise([widths[-1], *up_widths]), strict=True):
            self.ups.append(_inverse(coarse, fine, f"down{level}"))
            self.merges.append(sp.SparseSequential(*_two(_Residual, fine + widths[level], fine, level)))
        self.out_channels = up_widths[-1]


class DOPSUNet(_UNet):
    """A U-Net in the style of DOPS, which goes down by max pooling. The output has `widths[0]` channels.

    By default it has 30 submanifold convolutions, 7 max poolings and 7 inverse convolutions.

    Args:
        widths: the channels of each level, from the finest.
        unpool: go up by a pointwise convolution and max unpooling, instead of an inverse convolution.

    Each axis of the grid should be a multiple of `2 ** (len(widths) - 1)`, as for `MinkUNet`.
    """

    def __init__(
        self,
        in_channels: int = 4,
        widths: Sequence[int] = (32, 64, 96, 128, 160, 192, 224, 256),
        *,
        unpool: bool = False,
    ) -> None:
        if len(widths) < 2:
            raise ValueError(f"widths needs 2 or more levels, got {widths}")
        super().__init__(in_channels, widths[0])
        for level, (fine, coarse) in enumerate(pairwise(widths)):
            key = f"down{level}"
            pool = sp.SparseMaxPool3d(2, 2, indice_key=key)
            self.downs.append(sp.SparseSequential(pool, *_two(_plain, fine, coarse, level + 1)))
            if unpool:
                self.ups.insert(0, sp.SparseSequential(_pointwise(coarse, fine), sp.SparseMaxUnpool3d(2, key)))
            else:
                self.ups.insert(0, _inverse(coarse, fine, key))
            self.merges.insert(0, sp.SparseSequential(*_two(_plain, 2 * fine, fine, level)))
        self.out_channels = widths[0]
