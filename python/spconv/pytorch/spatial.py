"""Layers that change a tensor's rows without computing anything."""

from spconv.pytorch.core import SparseConvTensor, _check_sparse, _tracing_error, _tracing_state
from spconv.pytorch.modules import SparseModule

__all__ = ["RemoveDuplicate"]


class RemoveDuplicate(SparseModule):
    """Keeps the first row on each site, in the input's order. Rulebooks are left behind."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        _check_sparse("RemoveDuplicate", x)
        if _tracing_state():
            raise _tracing_error()
        return x.select_by_index(x._sites()[1].distinct()[0].sort().values)
