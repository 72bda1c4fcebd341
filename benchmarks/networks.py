"""The networks, written as ordinary model code against `api`: spconv.pytorch, or a peer with the same names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import nn

from spconv._demo.backbone import Block, backbone, norm_and_relu, plain_block


def residual_block(api: ModuleType, in_channels: int, out_channels: int, key: str) -> nn.Module:
    """Calls its norms and ReLUs itself, as the blocks of detection frameworks do, so they cannot be fused."""

    class Residual(api.SparseModule):
        def __init__(self) -> None:
            super().__init__()
            self.convs = nn.ModuleList(
                api.SubMConv3d(width, out_channels, 3, bias=False, indice_key=key)
                for width in (in_channels, out_channels)
            )
            self.norms = nn.ModuleList(nn.BatchNorm1d(out_channels) for _ in range(2))
            self.shortcut = nn.Identity() if in_channels == out_channels else nn.Linear(in_channels, out_channels)

        def forward(self, x: Any) -> Any:
            shortcut = self.shortcut(x.features)
            for conv, norm, is_last in zip(self.convs, self.norms, (False, True), strict=True):
                x = conv(x)
                features = norm(x.features)
                x = x.replace_feature(torch.relu(features + shortcut if is_last else features))
            return x

    return Residual()


def u_net(api: ModuleType, widths: Sequence[int], block: Block, down: Callable[[int, str], nn.Module]) -> nn.Module:
    """Two blocks for each level on the way down and two on the way up, joined by inverse convolutions.

    `down(channels, key)` makes a layer that halves the grid with a 2x2x2 window.
    """

    def blocks(level: int, in_channels: int) -> nn.Module:
        channels = pairwise([in_channels, widths[level], widths[level]])
        return api.SparseSequential(*(block(api, *pair, f"level{level}") for pair in channels))

    class Level(api.SparseModule):
        def __init__(self, level: int, in_channels: int) -> None:
            super().__init__()
            width, key = widths[level], f"down{level}"
            self.before = blocks(level, in_channels)
            self.coarser = api.SparseSequential(
                down(width, key),
                Level(level + 1, width) if level + 2 < len(widths) else blocks(level + 1, width),
                norm_and_relu(api, api.SparseInverseConv3d(widths[level + 1], width, 2, indice_key=key, bias=False)),
            )
            self.after = blocks(level, 2 * width)

        def forward(self, x: Any) -> Any:
            x = self.before(x)
            y = self.coarser(x)
            return self.after(y.replace_feature(torch.cat([x.features, y.features], 1)))

    return Level(0, 4)


def second(api: ModuleType) -> nn.Module:
    """The demo's backbone, 12 convolutions, then dense()."""
    return api.SparseSequential(backbone(api), api.ToDense())


def residual(api: ModuleType) -> nn.Module:
    """The same with residual blocks and a last level of 128 channels: 19 convolutions, then dense()."""
    return api.SparseSequential(backbone(api, (16, 32, 64, 128), residual_block), api.ToDense())


def segmenter(api: ModuleType) -> nn.Module:
    """A residual U-Net of five levels: 36 submanifold, 4 strided and 4 inverse convolutions."""

    def down(channels: int, key: str) -> nn.Module:
        return norm_and_relu(api, api.SparseConv3d(channels, channels, 2, 2, bias=False, indice_key=key))

    return u_net(api, (32, 64, 96, 128, 256), residual_block, down)


DOPS_WIDTHS = (32, 64, 96, 128, 160, 192, 224, 256)


def dops(api: ModuleType) -> nn.Module:
    """A U-Net in the style of DOPS: 30 submanifold convolutions, 7 max poolings and 7 inverse convolutions."""
    return u_net(api, DOPS_WIDTHS, plain_block, lambda _, key: api.SparseMaxPool3d(2, 2, indice_key=key))


def hourglass(api: ModuleType) -> nn.Module:
    """One layer of each kind, narrow enough that ten million voxels fit in a few GiB."""
    return api.SparseSequential(
        api.SubMConv3d(4, 16, 3, bias=False),
        api.SparseConv3d(16, 32, 3, 2, 1, bias=False, indice_key="down"),
        api.SparseInverseConv3d(32, 16, 3, indice_key="down", bias=False),
    )
