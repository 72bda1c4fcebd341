"""The pooling layers of spconv 1.x."""

from spconv._v1.tensor import SharedKeys
from spconv.pytorch import pool


class SparseMaxPool2d(SharedKeys, pool.SparseMaxPool2d):
    pass


class SparseMaxPool3d(SharedKeys, pool.SparseMaxPool3d):
    pass
