"""The networks, built from the layers of `api`: spconv.pytorch, or a peer with the same names."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from types import ModuleType
from unittest import mock

from torch import nn

import spconv.models

Network = Callable[[ModuleType], nn.Module]


def from_models(name: str) -> Network:
    """A class of `spconv.models`. Its file is run again with `api` as spconv.pytorch, so a peer gets the same code."""

    def build(api: ModuleType) -> nn.Module:
        spec = spconv.models.__spec__
        models = importlib.util.module_from_spec(spec)
        with mock.patch.object(spconv, "pytorch", api):
            spec.loader.exec_module(models)
        return getattr(models, name)()

    return build


second = from_models("SECOND")
centerpoint = from_models("CenterPoint")
unet = from_models("MinkUNet")
dops = from_models("DOPSUNet")


def hourglass(api: ModuleType) -> nn.Module:
    """One layer of each kind, narrow enough that ten million voxels fit in a few GiB."""
    return api.SparseSequential(
        api.SubMConv3d(4, 16, 3, bias=False),
        api.SparseConv3d(16, 32, 3, 2, 1, bias=False, indice_key="down"),
        api.SparseInverseConv3d(32, 16, 3, indice_key="down", bias=False),
    )
