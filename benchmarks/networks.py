"""The networks, built from the layers of `api`: spconv.pytorch, or a peer with the same names."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

import spconv.models

Network = Callable[[ModuleType], nn.Module]


def _residual_block(api: ModuleType, models: ModuleType) -> type:
    class Residual(api.SparseModule):
        """As detection and segmentation frameworks write it: the norms and ReLUs are PyTorch's own calls."""

        def __init__(self, in_channels: int, out_channels: int, level: int) -> None:
            super().__init__()
            self.first, self.second = (models._subm(c, out_channels, level) for c in (in_channels, out_channels))
            self.first_norm, self.second_norm = models._norm(out_channels), models._norm(out_channels)
            self.shortcut = None if in_channels == out_channels else models._pointwise(in_channels, out_channels)

        def forward(self, x: Any) -> Any:
            y = self.first(x)
            y = self.second(y.replace_feature(torch.relu(self.first_norm(y.features))))
            shortcut = x if self.shortcut is None else self.shortcut(x)
            return y.replace_feature(torch.relu(self.second_norm(y.features) + shortcut.features))

    return Residual


def from_models(name: str) -> Network:
    """A class of `spconv.models`. Its file is run again with `api` as spconv.pytorch, so a peer gets the same code."""

    def build(api: ModuleType) -> nn.Module:
        spec = spconv.models.__spec__
        models = importlib.util.module_from_spec(spec)
        with mock.patch.object(spconv, "pytorch", api):
            spec.loader.exec_module(models)
        with mock.patch.object(models, "_Residual", _residual_block(api, models)):
            return getattr(models, name)()

    return build


second = from_models("SECOND")
centerpoint = from_models("CenterPoint")
unet = from_models("MinkUNet")
dops = from_models("DOPSUNet")


def encoder(api: ModuleType) -> nn.Module:
    """14 submanifold convolutions of 64 to 256 channels, with a max pool between each two and the next."""
    layers = []
    for level, (fine, coarse) in enumerate(pairwise([4, *range(64, 257, 32)])):
        layers += [api.SubMConv3d(c, coarse, 3, bias=False, indice_key=f"level{level}") for c in (fine, coarse)]
        layers.append(api.SparseMaxPool3d(2, 2))
    model = api.SparseSequential(*layers[:-1])
    for weight in model.parameters():
        weight.data *= 3  # without norms, the activations would fade to zeros, which cost less power
    return model


def stem(api: ModuleType) -> nn.Module:
    return api.SubMConv3d(4, 16, 3, bias=False)


def strided_stem(api: ModuleType) -> nn.Module:
    return api.SparseConv3d(4, 16, 3, 2, 1, bias=False)


def hourglass(api: ModuleType) -> nn.Module:
    """One layer of each kind, narrow enough that ten million voxels fit in a few GiB."""
    return api.SparseSequential(
        api.SubMConv3d(4, 16, 3, bias=False),
        api.SparseConv3d(16, 32, 3, 2, 1, bias=False, indice_key="down"),
        api.SparseInverseConv3d(32, 16, 3, indice_key="down", bias=False),
    )
