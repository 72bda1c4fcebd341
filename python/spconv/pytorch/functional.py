"""Differentiable functions: layers on explicit `indice_pairs`, and sums of tensors with different sites."""

from __future__ import annotations

import torch
from torch import Tensor

from spconv.core import ConvAlgo
from spconv.pytorch import ops
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch.core import SparseConvTensor, _check_features
from spconv.pytorch.ops import indice_maxpool

__all__ = [
    "indice_conv",
    "indice_inverse_conv",
    "indice_maxpool",
    "indice_subm_conv",
    "sparse_add",
    "sparse_add_hash_based",
]


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    algo: ConvAlgo = ConvAlgo.Native,
) -> Tensor:
    """A regular or transposed convolution. `filters` is [out, *kernel, in]."""
    return ops.indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, algo=algo)


def indice_subm_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    algo: ConvAlgo = ConvAlgo.Native,
) -> Tensor:
    """A submanifold convolution."""
    return ops.indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, subm=True, algo=algo)


def indice_inverse_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    algo: ConvAlgo = ConvAlgo.Native,
) -> Tensor:
    """A convolution from the pairs' output rows to their input rows."""
    return ops.indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, inverse=True, algo=algo)


def _cells(indices: Tensor, shape: list[int]) -> Tensor:
    """Each site's position in the flattened batch."""
    cells = indices[:, 0].long()
    for axis, size in enumerate(shape, 1):
        cells = cells * size + indices[:, axis]
    return cells


@eager_only
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum over the union of the tensors' sites, in ascending order.

    The result keeps the rulebooks of an operand that has exactly its rows, if there is one.
    """
    if not tens:
        raise ValueError("sparse_add needs at least one tensor")
    _check_features("sparse_add", *tens)
    kinds = [(x.spatial_shape, x.batch_size, x.features.shape[1], str(x.features.device)) for x in tens]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"sparse_add needs equal (spatial_shape, batch_size, channels, device), got {kinds}")

    rows, indices = zip(*(x._sites()[1].distinct() for x in tens), strict=True)
    all_indices = torch.cat(indices)
    cells, targets = torch.unique(_cells(all_indices, tens[0].spatial_shape), return_inverse=True)
    union = all_indices.new_empty(len(cells), all_indices.shape[1])
    union[targets] = all_indices

    # One operand at a time: no row is then written twice at once, so the order of the sum is fixed.
    counts = [len(r) for r in rows]
    addends = torch.cat([x.features.index_select(0, r) for x, r in zip(tens, rows, strict=True)])
    dtype = addends.dtype
    addends = addends.float() if dtype in (torch.float16, torch.bfloat16) else addends
    total = addends.new_zeros(len(cells), addends.shape[1])
    for target, addend in zip(targets.split_with_sizes(counts), addends.split_with_sizes(counts), strict=True):
        total.index_add_(0, target, addend)

    out = tens[0].replace_feature(total.to(dtype))
    out.indices = union
    out.indice_dict = next((x.indice_dict for x in tens if len(x.features) == len(union) and out._has_sites_of(x)), {})
    return out


sparse_add_hash_based = sparse_add
