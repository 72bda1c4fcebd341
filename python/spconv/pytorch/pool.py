"""Pooling over windows, and over whole samples."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch
from torch import Tensor

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._layers.windowed import Plan, WindowedLayer
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.entries import Entry
from spconv.pytorch._sparse.window import Size
from spconv.pytorch._toolbox.lookup import pairs_by_window
from spconv.pytorch._toolbox.reduce import sum_rows, widened
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse, _is_traced
from spconv.pytorch.modules import SparseModule


class _SparseMaxPool(WindowedLayer):
    """The maximum over each window that holds an input. `stride` defaults to `kernel_size`.

    As in every spconv release the maximum starts from 0, unless `floor_at_zero` is False. Every input that equals the
    output gets the whole gradient.
    """

    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        floor_at_zero: bool = True,
    ) -> None:
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self._ndim, *sizes, indice_key, algo, record_voxel_count, name)
        self.floor_at_zero = floor_at_zero

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        if _is_traced():
            from spconv.pytorch._ops import symbolic

            return symbolic.max_pool(self, input)
        out, rulebook = self._route(input, self._plan_for(input))
        out._features = _C.max_pool(input._features, rulebook, self.floor_at_zero)
        return out

    def _new_entry(self, x: SparseConvTensor, plan: Plan) -> Entry:
        entry = super()._new_entry(x, plan)
        entry._keep_pooled(x._features)
        return entry


class _LinearPool(WindowedLayer):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self._ndim, *sizes, indice_key, algo, record_voxel_count, name)


class _SparseAvgPool(_LinearPool):
    """The mean of the active inputs in each window that holds one. `stride` defaults to `kernel_size`."""

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        if _is_traced():
            from spconv.pytorch._ops import symbolic

            return symbolic.avg_pool(self, input)
        out, rulebook = self._route(input, self._plan_for(input))
        out._features = _C.avg_pool(input._features, rulebook)
        return out


class _SparseSumPool(_LinearPool):
    """The sum of the active inputs in each window that holds one. `stride` defaults to `kernel_size`."""

    @eager_only
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        _check_features(type(self).__name__, input)
        out, rulebook = self._route(input, self._plan_for(input))
        windows, rows = pairs_by_window(rulebook)
        out._features = sum_rows(input._features, rows, windows, rulebook.output_rows, ascending=True)
        return out


@eager_only
def _samples(x: SparseConvTensor) -> tuple[Tensor, ...]:
    """The features of each sample, with one row for each site."""
    _check_sparse("global pooling", x)
    sites = x._sites()[1]
    rows, indices = sites.distinct()
    counts = torch.bincount(indices[:, 0], minlength=sites.batch_size)
    return x._features.index_select(0, rows).split_with_sizes(counts.tolist())


class SparseGlobalMaxPool(SparseModule):
    """The maximum over each sample's sites, as a plain [batch, channels] tensor; 0 for a sample without any."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return torch.stack(
            [rows.max(0).values if len(rows) else rows.sum(0, dtype=rows.dtype) for rows in _samples(input)]
        )


class SparseGlobalAvgPool(SparseModule):
    """The mean over each sample's sites, as a plain [batch, channels] tensor; 0 for a sample without any."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return torch.stack([rows.mean(0) if len(rows) else rows.sum(0, dtype=rows.dtype) for rows in _samples(input)])


class SparseGlobalSumPool(SparseModule):
    """The sum over each sample's sites, as a plain [batch, channels] tensor.

    Under autocast it is fp32, since a sum over a whole sample soon exceeds fp16's range.
    """

    @eager_only
    def forward(self, input: SparseConvTensor) -> Tensor:
        _check_features("global pooling", input)
        rows, indices = input._sites()[1].distinct()
        features = input._features
        if torch.is_autocast_enabled(features.device.type):
            features = widened(features)
        return sum_rows(features, rows, indices[:, 0], input.batch_size, ascending=True)


class SparseMaxPool1d(_SparseMaxPool):
    _ndim = 1


class SparseMaxPool2d(_SparseMaxPool):
    _ndim = 2


class SparseMaxPool3d(_SparseMaxPool):
    _ndim = 3


class SparseMaxPool4d(_SparseMaxPool):
    _ndim = 4


class SparseAvgPool1d(_SparseAvgPool):
    _ndim = 1


class SparseAvgPool2d(_SparseAvgPool):
    _ndim = 2


class SparseAvgPool3d(_SparseAvgPool):
    _ndim = 3


class SparseAvgPool4d(_SparseAvgPool):
    _ndim = 4


class SparseSumPool1d(_SparseSumPool):
    _ndim = 1


class SparseSumPool2d(_SparseSumPool):
    _ndim = 2


class SparseSumPool3d(_SparseSumPool):
    _ndim = 3


class SparseSumPool4d(_SparseSumPool):
    _ndim = 4
