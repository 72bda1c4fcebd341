"""Group normalization, with statistics for each sample."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._toolbox.samples import broadcast_add, broadcast_mul
from spconv.pytorch.core import SparseConvTensor, _check_features
from spconv.pytorch.modules import _TakesSparse
from spconv.pytorch.pool import SparseGlobalAvgPool

_sample_means = SparseGlobalAvgPool()


class SparseGroupNorm(_TakesSparse, nn.GroupNorm):
    """Gives each group of channels mean 0 and variance 1 over each sample's sites; features are [rows, num_channels].

    It takes the arguments of `nn.GroupNorm`, and has its parameters. A plain `nn.GroupNorm` on the features would take
    each row for a sample. Statistics are in fp32 or better, and the result has the features' dtype.
    """

    @eager_only
    def forward(self, input: Any) -> Any:
        _check_features("SparseGroupNorm", input)
        features = input.features
        if features.shape[1] != self.num_channels:
            raise ValueError(f"expected features [rows, {self.num_channels}], got {list(features.shape)}")
        if not features.is_floating_point():
            raise TypeError(f"features must be floating point, got {features.dtype}")
        if self.weight is not None and self.weight.device != features.device:
            raise ValueError(f"features are on {features.device} but the weight is on {self.weight.device}")

        x = input.to(torch.promote_types(features.dtype, torch.float32))
        x = broadcast_add(x, -self._group_means(x))
        variances = self._group_means(x.replace_feature(x.features.square()))
        values = broadcast_mul(x, (variances + self.eps).rsqrt()).features
        if self.weight is not None:
            values = values * self.weight
        if self.bias is not None:
            values = values + self.bias
        return input.replace_feature(values.to(features.dtype))

    def _group_means(self, x: SparseConvTensor) -> Tensor:
        """[batch, channels]: each channel has the mean of its group."""
        by_group: Tensor = _sample_means.forward(x).unflatten(1, (self.num_groups, -1))
        return by_group.mean(2, keepdim=True).expand_as(by_group).flatten(1)
