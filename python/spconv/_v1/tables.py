"""The tables of spconv 1.x, whose results take the sites and rulebooks of their second input."""

from collections.abc import Sequence

from spconv._v1.tensor import assignable_copy
from spconv.pytorch import tables
from spconv.pytorch.core import SparseConvTensor, _check_sparse
from spconv.pytorch.tables import ConcatTable

__all__ = ["AddTable", "ConcatTable", "JoinTable"]


class _OnSecondInput(tables._RowTable):
    def _template(self, tensors: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _check_sparse(type(self).__name__, *tensors)
        rows = [len(x.features) for x in tensors]
        if len(set(rows)) != 1:
            raise ValueError(f"{type(self).__name__} needs one or more tensors with equal row counts, got {rows}")
        return assignable_copy(tensors[:2][-1])


class JoinTable(_OnSecondInput, tables.JoinTable):
    """Concatenates the channels of a list of tensors, row by row."""


class AddTable(_OnSecondInput, tables.AddTable):
    """Sums a list of tensors, row by row."""
