"""Pooling over windows, and over whole samples."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch
from torch import Tensor

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._layers.windowed import Plan, WindowedLayer
from spconv.pytorch._ops.backend import Backend, current, is_traced
from spconv.pytorch._ops.operations import AveragePool, MaxPool, Pool, SumPool
from spconv.pytorch._sparse.entries import Entry
from spconv.pytorch._sparse.pairs import pairs_of, rulebook_of
from spconv.pytorch._sparse.sites import Route
from spconv.pytorch._sparse.window import Size
from spconv.pytorch._toolbox.samples import PoolSamples
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse
from spconv.pytorch.modules import SparseModule


class _Pool(WindowedLayer):
    def __init__(
        self,
        ndim: int,
        kernel_size: Size = 3,
        stride: Size | None = 1,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: Hashable = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, *sizes, indice_key, algo, record_voxel_count, name, subm=subm, device=device)

    @property
    def _compiles(self) -> bool:  # type: ignore[override]
        return not self.subm  # a graph could not tell whether there are duplicates

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        """From features [rows, channels] to [windows that hold a row, channels]."""
        return current().layer(self, self._run, input)

    def _run(self, backend: Backend, x: SparseConvTensor) -> SparseConvTensor:
        plan = self._plan_for(x)
        out, route = self._route(backend, x, plan)
        features = x._features
        if plan.subm and features.requires_grad and _C.has_duplicates(route.rulebook):
            # The core's gradient needs each row to feed one output for each tap, as it does on explicit pairs.
            pairs = pairs_of(route.rulebook.table(), route.input.rows)
            features, rulebook = rulebook_of(features, *pairs, route.output.rows, False, True)
            route = Route(route.window, route.input, route.output, rulebook)
        out._features = backend.run(self._operation(features, route))
        return out

    def _operation(self, features: Tensor, route: Route) -> Pool:
        raise NotImplementedError


class SparseMaxPool(_Pool):
    """The maximum over each window that holds an input, in `ndim` axes. With `subm`, on the input's own rows.

    As in every spconv release the maximum starts from 0, unless `floor_at_zero` is False. Every input that equals the
    output gets the whole gradient. Features are [rows, channels].
    """

    floor_at_zero = True

    def _operation(self, features: Tensor, route: Route) -> Pool:
        return MaxPool(features, route, self.floor_at_zero)

    def _new_entry(self, x: SparseConvTensor, plan: Plan) -> Entry:
        entry = super()._new_entry(x, plan)
        entry._keep_pooled(x._features, is_traced())
        return entry


class SparseAvgPool(_Pool):
    """The mean of the active inputs [rows, channels] in each window, in `ndim` axes. With `subm`, on their own rows."""

    def _operation(self, features: Tensor, route: Route) -> Pool:
        return AveragePool(features, route)


class _WithAxes(_Pool):
    """A pool whose class fixes the number of axes."""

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = kernel_size, stride, padding, dilation
        _Pool.__init__(self, self._ndim, *sizes, indice_key, False, algo, record_voxel_count, name, device=device)


class _SparseMaxPool(_WithAxes, SparseMaxPool):
    """The maximum over each window that holds an input. `stride` defaults to `kernel_size`.

    As in every spconv release the maximum starts from 0, unless `floor_at_zero` is False. Every input that equals the
    output gets the whole gradient.

    Features go from [rows, channels] to [windows, channels], on the output sites of the equal `SparseConv`.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        y = sp.SparseMaxPool3d(2, floor_at_zero=False)(x)
        assert torch.equal(y.features[0], x.features.amax(0))
    """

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = kernel_size, stride, padding, dilation
        super().__init__(*sizes, indice_key, algo, record_voxel_count, name, device=device)
        self.floor_at_zero = floor_at_zero


class _SparseAvgPool(_WithAxes, SparseAvgPool):
    """The mean of the active inputs in each window that holds one. `stride` defaults to `kernel_size`.

    Features go from [rows, channels] to [windows, channels], on the output sites of the equal `SparseConv`.
    """


class _SparseSumPool(_WithAxes):
    """The sum of the active inputs in each window that holds one. `stride` defaults to `kernel_size`.

    Features go from [rows, channels] to [windows, channels], on the output sites of the equal `SparseConv`.
    """

    def _operation(self, features: Tensor, route: Route) -> Pool:
        return SumPool(features, route)


class _GlobalPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        """From features [rows, channels] to a plain [batch, channels] tensor."""
        return current().layer(self, self._run, input)

    def _run(self, backend: Backend, x: SparseConvTensor) -> Tensor:
        reduce = self._reduction()
        (_check_features if reduce == "sum" else _check_sparse)("global pooling", x)
        return backend.run(PoolSamples(x._features, backend.snapshot(x)[1], reduce))

    def _reduction(self) -> str:
        raise NotImplementedError


class SparseGlobalMaxOrAvgPool(_GlobalPool):
    """The mean or the maximum over each sample's sites, as a plain [batch, channels] tensor; 0 without sites."""

    def __init__(
        self,
        is_mean: bool,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        SparseModule.__init__(self, name)
        self.is_mean = is_mean

    def _reduction(self) -> str:
        return "mean" if self.is_mean else "max"


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    """The maximum over each sample's sites, as a plain [batch, channels] tensor; 0 for a sample without any."""

    __init__, is_mean = SparseModule.__init__, False


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    """The mean over each sample's sites, as a plain [batch, channels] tensor; 0 for a sample without any."""

    __init__, is_mean = SparseModule.__init__, True


class SparseGlobalSumPool(_GlobalPool):
    """The sum over each sample's sites, as a plain [batch, channels] tensor.

    Under autocast it is fp32, since a sum over a whole sample soon exceeds fp16's range.
    """

    def _reduction(self) -> str:
        return "sum"


class SparseMaxPool1d(_SparseMaxPool):
    """Max pooling on 1 spatial axis."""

    _ndim = 1


class SparseMaxPool2d(_SparseMaxPool):
    """Max pooling on 2 spatial axes."""

    _ndim = 2


class SparseMaxPool3d(_SparseMaxPool):
    """Max pooling on 3 spatial axes."""

    _ndim = 3


class SparseMaxPool4d(_SparseMaxPool):
    """Max pooling on 4 spatial axes."""

    _ndim = 4


class SparseAvgPool1d(_SparseAvgPool):
    """Average pooling on 1 spatial axis."""

    _ndim = 1


class SparseAvgPool2d(_SparseAvgPool):
    """Average pooling on 2 spatial axes."""

    _ndim = 2


class SparseAvgPool3d(_SparseAvgPool):
    """Average pooling on 3 spatial axes."""

    _ndim = 3


class SparseAvgPool4d(_SparseAvgPool):
    """Average pooling on 4 spatial axes."""

    _ndim = 4


class SparseSumPool1d(_SparseSumPool):
    """Sum pooling on 1 spatial axis."""

    _ndim = 1


class SparseSumPool2d(_SparseSumPool):
    """Sum pooling on 2 spatial axes."""

    _ndim = 2


class SparseSumPool3d(_SparseSumPool):
    """Sum pooling on 3 spatial axes."""

    _ndim = 3


class SparseSumPool4d(_SparseSumPool):
    """Sum pooling on 4 spatial axes."""

    _ndim = 4


ALL_POOL_LAYERS = {SparseMaxPool, SparseAvgPool, *_SparseMaxPool.__subclasses__(), *_SparseAvgPool.__subclasses__()}
"""The pools over windows that spconv 2.x has."""
