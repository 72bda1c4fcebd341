"""Differentiable functions: layers on explicit `indice_pairs`, and sums of tensors with different sites."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from spconv.core import ConvAlgo
from spconv.pytorch import ops
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._toolbox.union import on_union
from spconv.pytorch.core import SparseConvTensor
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


@eager_only
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum over the union of the tensors' sites, in ascending order.

    The result keeps the rulebooks of an operand that has exactly its rows, if there is one.
    """
    out, (total, *others) = on_union("sparse_add", tens, same_channels=True)
    dtype = reduce(torch.promote_types, (part.dtype for part in others), total.dtype)
    if len(others) > 1 and dtype in (torch.float16, torch.bfloat16):  # one addition rounds only once as it is
        total = total.float()
    out._features = sum(others, total).to(dtype) if others else total.clone()
    return out


sparse_add_hash_based = sparse_add
