"""The containers of spconv 1.x."""

from torch import Tensor

from spconv.pytorch import modules
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import RemoveGrid, SparseModule, ToDense, is_sparse_conv, is_spconv_module

__all__ = ["RemoveGrid", "SparseModule", "SparseSequential", "ToDense", "is_sparse_conv", "is_spconv_module"]


class SparseSequential(modules.SparseSequential):
    """Stores a plain module's result into the sparse tensor that it came from, even if that is the caller's."""

    def _with_features(self, x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        x._features = features
        return x
