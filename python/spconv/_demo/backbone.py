"""The sparse backbone of a SECOND-style detector.

Each function takes `api`, a module with the layers of spconv 2.x, so that the benchmarks can build it from a peer's.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import nn

VOXELS = (0.1, 0.2, 41)
"""The arguments of the Voxelizer that the backbone expects: it takes 41 layers down to 2."""

Block = Callable[[ModuleType, int, int, str], nn.Module]


def norm_and_relu(api: ModuleType, conv: Any) -> Any:
    return api.SparseSequential(OrderedDict(conv=conv, norm=nn.BatchNorm1d(conv.out_channels), relu=nn.ReLU()))


def plain_block(api: ModuleType, in_channels: int, out_channels: int, key: str) -> Any:
    return norm_and_relu(api, api.SubMConv3d(in_channels, out_channels, 3, bias=False, indice_key=key))


def backbone(api: ModuleType, widths: Sequence[int] = (16, 32, 64, 64), block: Block = plain_block) -> Any:
    """A SparseSequential of five levels, from 4 channels to 128. Each but the first starts with a strided layer."""
    levels = [
        api.SparseSequential(plain_block(api, 4, widths[0], "level0"), block(api, widths[0], widths[0], "level0"))
    ]
    for level, padding in (1, 1), (2, 1), (3, (0, 1, 1)):
        width = widths[level]
        down = api.SparseConv3d(widths[level - 1], width, 3, 2, padding, bias=False)
        blocks = [block(api, width, width, f"level{level}") for _ in range(2)]
        levels.append(api.SparseSequential(norm_and_relu(api, down), *blocks))
    levels.append(norm_and_relu(api, api.SparseConv3d(widths[3], 128, (3, 1, 1), (2, 1, 1), bias=False)))
    return api.SparseSequential(OrderedDict((f"level{level}", layers) for level, layers in enumerate(levels)))
