"""Unpooling: back to the rows that entered the layer which stored an `indice_key`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch

from spconv._native import _C
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._ops.backend import current
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.window import Size
from spconv.pytorch._toolbox.lookup import pairs_by_window
from spconv.pytorch._toolbox.reduce import first_maxima, sum_rows, take_rows, widened
from spconv.pytorch.core import SparseConvTensor, _check_features


class _Unpool(WindowedLayer):
    _ndim: ClassVar[int]

    def __init__(self, kernel_size: Size, indice_key: Hashable, name: str | None = None) -> None:
        super().__init__(self._ndim, kernel_size, 1, 0, 1, indice_key, None, False, name, inverse=True)

    def _missing_key(self, x: SparseConvTensor) -> ValueError:
        return ValueError(
            f"{type(self).__name__} needs an earlier layer with its indice_key {self.indice_key!r}; "
            f"the input has the keys {list(x.indice_dict)}"
        )


class _SparseAvgUnpool(_Unpool):
    """Each row gets the mean of the windows that hold it: a copy where windows do not overlap, and 0 if none does."""

    @eager_only
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        out, route = self._route(current(), input, self._plan_for(input))
        rulebook = route.rulebook
        reverse = _C.Rulebook.from_table(rulebook.reverse_table(), rulebook.output_rows)
        out._features = _C.avg_pool(input._features, reverse)
        return out


class _SparseMaxUnpool(_Unpool):
    """Each value goes to the row that was largest in its window and channel when the max pool ran. The rest is 0.

    Of equal rows the one at the first tap wins. A row that won several windows gets their mean.
    """

    @eager_only
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        _check_features(type(self).__name__, input)
        out, route = self._route(current(), input, self._plan_for(input))
        rulebook = route.rulebook
        features, pooled = input._features, input.indice_dict[self.indice_key]._pooled_features()
        if pooled is None:
            raise ValueError(
                f"{type(self).__name__} needs indice_key {self.indice_key!r} to come from a SparseMaxPool that ran in "
                "eager mode, on features that have not been edited in place since"
            )
        if (features.shape[1], features.device) != (pooled.shape[1], pooled.device):
            raise ValueError(
                f"the max pool with indice_key {self.indice_key!r} took {pooled.shape[1]} channels on {pooled.device}, "
                f"but the input has {features.shape[1]} on {features.device}"
            )
        windows, rows = pairs_by_window(rulebook)
        pairs = torch.arange(len(rows), device=rows.device)
        won = first_maxima(pooled.index_select(0, rows), windows, len(features))[windows] == pairs[:, None]
        shares = take_rows(widened(features), windows).where(won, 0)
        sums, wins = sum_rows(torch.cat([shares, won.to(shares.dtype)], 1), pairs, rows, len(pooled)).tensor_split(2, 1)
        out._features = (sums / wins.detach().clamp(min=1)).to(features.dtype)
        return out


class SparseAvgUnpool1d(_SparseAvgUnpool):
    _ndim = 1


class SparseAvgUnpool2d(_SparseAvgUnpool):
    _ndim = 2


class SparseAvgUnpool3d(_SparseAvgUnpool):
    _ndim = 3


class SparseAvgUnpool4d(_SparseAvgUnpool):
    _ndim = 4


class SparseMaxUnpool1d(_SparseMaxUnpool):
    _ndim = 1


class SparseMaxUnpool2d(_SparseMaxUnpool):
    _ndim = 2


class SparseMaxUnpool3d(_SparseMaxUnpool):
    _ndim = 3


class SparseMaxUnpool4d(_SparseMaxUnpool):
    _ndim = 4
