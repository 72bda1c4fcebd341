"""The pooling layers of spconv 1.x."""

import torch

from spconv._v1.tensor import SharedKeys
from spconv.pytorch import pool
from spconv.pytorch._sparse.window import Size


class SparseMaxPool(SharedKeys, pool.SparseMaxPool):
    """Max pooling of features [rows, channels] in `ndim` axes. With `subm`, onto the input's own rows."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        subm: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        pool.SparseMaxPool.__init__(self, ndim, kernel_size, stride, padding, dilation, subm=subm)


class SparseMaxPool2d(pool.SparseMaxPool2d, SparseMaxPool):
    """As `spconv.pytorch.SparseMaxPool2d`, giving a 1.x tensor."""


class SparseMaxPool3d(pool.SparseMaxPool3d, SparseMaxPool):
    """As `spconv.pytorch.SparseMaxPool3d`, giving a 1.x tensor."""
