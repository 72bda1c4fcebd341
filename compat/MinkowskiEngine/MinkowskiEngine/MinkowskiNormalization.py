"""Batch and instance norms."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from MinkowskiEngine.MinkowskiTensor import Tensor, check_tensor
from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features
from spconv.pytorch._torch_compat import CHILDREN


class MinkowskiBatchNorm(engine.Layer):
    """`nn.BatchNorm1d`, held as `bn`, on the features."""

    bn: nn.Module

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Tensor:
        check_tensor(self, input)
        norm = self.__dict__[CHILDREN]["bn"]
        if engine.may_skip(norm, nn.BatchNorm1d) and (features := input._values.normalized(norm)) is not None:
            return input._with(features)
        if isinstance(norm, nn.SyncBatchNorm):
            return input._map(lambda features: engine.synchronized(norm, norm, features))
        return input._map(norm)


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """`nn.SyncBatchNorm`, held as `bn`, on the features."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(num_features, eps, momentum, affine, track_running_stats, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """The module, with every `MinkowskiBatchNorm` in it replaced by one of these, which shares its tensors."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = cls(1).train(module.training)
            converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return converted
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Mean 0 and variance 1 for each sample and channel, then `weight` and `bias`, which are [1, channels]."""

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return str(self.num_features)

    def forward(self, input: Tensor) -> Tensor:
        check_tensor(self, input)
        features, manager = input._values.read(), input._manager
        if features.shape[1] != self.num_features:
            raise ValueError(f"features have {features.shape[1]} channels, but the layer expects {self.num_features}")
        standard = manager._cells(input._rows, manager.origin()).standardize(features, self.eps)
        return input._with(Features((standard * self.weight + self.bias).to(features.dtype)))


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    """The same with a larger epsilon."""

    eps = 1e-6
