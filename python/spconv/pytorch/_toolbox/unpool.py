"""Unpooling: back to the rows that entered the layer which stored an `indice_key`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._ops.operations import Composed, Operation
from spconv.pytorch._ops.rows import unpool
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Size
from spconv.pytorch.core import SparseConvTensor, _check_features


@dataclass(slots=True)
class _Unpooling(Composed):
    route: Route

    @property
    def source(self) -> SiteSet:
        return self.route.output

    @property
    def target(self) -> SiteSet:
        return self.route.input

    def _unpool(self, pooled: Tensor | None) -> Tensor:
        route: Any = self.route
        table = route.rulebook.table if route.input.is_traced else _C.table_of(route.rulebook)
        return unpool(self.features, pooled, table, route.input.rows)


@dataclass(slots=True)
class AverageUnpool(_Unpooling):
    def eager(self) -> Tensor:
        return self._unpool(None)


@dataclass(slots=True)
class MaxUnpool(_Unpooling):
    pooled: Tensor

    def companions(self) -> list[Tensor]:
        return [self.pooled]

    def eager(self) -> Tensor:
        return self._unpool(self.pooled)


class _Unpool(WindowedLayer):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        indice_key: Hashable,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(self._ndim, kernel_size, 1, 0, 1, indice_key, None, False, name, inverse=True)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        return current().layer(self, self._run, input)

    def _run(self, backend: Backend, x: SparseConvTensor) -> SparseConvTensor:
        _check_features(type(self).__name__, x)
        out, route = self._route(backend, x, self._plan_for(x))
        out._features = backend.run(self._operation(x, route))
        return out

    def _operation(self, x: SparseConvTensor, route: Route) -> Operation:
        raise NotImplementedError

    def _missing_key(self, x: SparseConvTensor) -> ValueError:
        return ValueError(
            f"{type(self).__name__} needs an earlier layer with its indice_key {self.indice_key!r}; "
            f"the input has the keys {list(x.indice_dict)}"
        )


class _SparseAvgUnpool(_Unpool):
    """Each row gets the mean of the windows that hold it: a copy where windows do not overlap, and 0 if none does.

    Features go from [rows, channels] to [that layer's input rows, channels], where the layer is the one that stored
    `indice_key`, with the same `kernel_size`.
    """

    def _operation(self, x: SparseConvTensor, route: Route) -> Operation:
        return AverageUnpool(x._features, route)


class _SparseMaxUnpool(_Unpool):
    """Each value goes to the row that was largest in its window and channel when the max pool ran. The rest is 0.

    Of equal rows the one at the first tap wins. A row that won several windows gets their mean.

    Features go from [rows, channels] to [that layer's input rows, channels], where the layer is the one that stored
    `indice_key`, with the same `kernel_size`.
    """

    def _operation(self, x: SparseConvTensor, route: Route) -> Operation:
        features, pooled = x._features, x.indice_dict[self.indice_key]._pooled_features(route.input.is_traced)
        if pooled is None:
            raise ValueError(
                f"{type(self).__name__} needs indice_key {self.indice_key!r} to come from a SparseMaxPool, on features "
                "that have not been edited in place since. A graph knows that only if the pool was compiled too"
            )
        if (features.shape[1], features.device) != (pooled.shape[1], pooled.device):
            raise ValueError(
                f"the max pool with indice_key {self.indice_key!r} took {pooled.shape[1]} channels on {pooled.device}, "
                f"but the input has {features.shape[1]} on {features.device}"
            )
        return MaxUnpool(features, route, pooled)


class SparseAvgUnpool1d(_SparseAvgUnpool):
    """Average unpooling on 1 spatial axis."""

    _ndim = 1


class SparseAvgUnpool2d(_SparseAvgUnpool):
    """Average unpooling on 2 spatial axes."""

    _ndim = 2


class SparseAvgUnpool3d(_SparseAvgUnpool):
    """Average unpooling on 3 spatial axes."""

    _ndim = 3


class SparseAvgUnpool4d(_SparseAvgUnpool):
    """Average unpooling on 4 spatial axes."""

    _ndim = 4


class SparseMaxUnpool1d(_SparseMaxUnpool):
    """Max unpooling on 1 spatial axis."""

    _ndim = 1


class SparseMaxUnpool2d(_SparseMaxUnpool):
    """Max unpooling on 2 spatial axes."""

    _ndim = 2


class SparseMaxUnpool3d(_SparseMaxUnpool):
    """Max unpooling on 3 spatial axes."""

    _ndim = 3


class SparseMaxUnpool4d(_SparseMaxUnpool):
    """Max unpooling on 4 spatial axes."""

    _ndim = 4
