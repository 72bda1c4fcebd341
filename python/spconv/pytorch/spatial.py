"""Changing which rows a tensor has."""

import torch
from torch import Tensor

from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._ops.rows import take_rows
from spconv.pytorch._toolbox.union import on_union
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse
from spconv.pytorch.functional import sparse_add
from spconv.pytorch.modules import SparseModule

__all__ = ["RemoveDuplicate", "prune", "union"]


class RemoveDuplicate(SparseModule):
    """Keeps the first row on each site, in the input's order. Rulebooks are left behind."""

    @eager_only
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        _check_sparse("RemoveDuplicate", x)
        return x.select_by_index(x._sites()[1].distinct()[0].sort().values)


@eager_only
def prune(x: SparseConvTensor, mask: Tensor) -> SparseConvTensor:
    """Keeps the rows at which `mask`, a bool [rows], is True, in their order. The result's `indice_dict` is empty."""
    _check_sparse("prune", x)
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor, got {found}")
    sites = x._sites()[1]
    sites.validate()
    if mask.shape != (sites.rows,):
        raise ValueError(f"mask must be [{sites.rows}], a value for each row, got {list(mask.shape)}")
    indices = x.indices.int()
    rows = mask.to(indices.device).nonzero().view(-1).int()
    out = x.replace_feature(take_rows(x._features, rows))
    out.indices, out.indice_dict = take_rows(indices, rows), {}
    return out


@eager_only
def union(*tensors: SparseConvTensor, concatenate: bool = False) -> SparseConvTensor:
    """A tensor on every site that any of these has, in ascending order.

    Features are added, as by `functional.sparse_add`, or with `concatenate` put side by side. A tensor gives 0 on the
    sites that it lacks.
    """
    _check_features("union", *tensors)
    if not concatenate:
        return sparse_add(*tensors)
    out, parts = on_union("union", tensors, same_channels=False)
    out._features = torch.cat(parts, 1)
    return out
