"""Group normalization, with statistics for each sample."""

from __future__ import annotations

from torch import nn

from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._toolbox.samples import NormalizeSamples
from spconv.pytorch.core import SparseConvTensor, _check_features
from spconv.pytorch.modules import _TakesSparse


class SparseGroupNorm(_TakesSparse, nn.GroupNorm):
    """Gives each group of channels mean 0 and variance 1 over each sample's sites; features are [rows, num_channels].

    It takes the arguments of `nn.GroupNorm`, and has its parameters. A plain `nn.GroupNorm` on the features would take
    each row for a sample. Statistics are in fp32 or better, and the result has the features' dtype.
    """

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:  # type: ignore[override]
        return current().layer(self, self._run, input)

    def _run(self, backend: Backend, x: SparseConvTensor) -> SparseConvTensor:
        _check_features("SparseGroupNorm", x)
        features, weight = x.features, self.weight
        if features.shape[1] != self.num_channels:
            raise ValueError(f"expected features [rows, {self.num_channels}], got {list(features.shape)}")
        if weight is not None and weight.device != features.device:
            raise ValueError(f"features are on {features.device} but the weight is on {weight.device}")
        sites, group_size = backend.snapshot(x)[1], self.num_channels // self.num_groups
        return x.replace_feature(
            backend.run(NormalizeSamples(features, sites, self.eps, weight, self.bias, group_size))
        )
