"""Several tensors on the union of their sites."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.rows import take_rows
from spconv.pytorch._toolbox.lookup import distinct_sites
from spconv.pytorch.core import SparseConvTensor, _check_features


def on_union(
    taker: str, tensors: Sequence[SparseConvTensor], same_channels: bool
) -> tuple[SparseConvTensor, list[Tensor]]:
    """A tensor on every site that any of these has, ascending, which still needs its features; and theirs there.

    It has the rulebooks of an operand that has exactly its rows, if there is one. That operand's features are no copy.
    """
    if not tensors:
        raise ValueError(f"{taker} needs at least one tensor")
    _check_features(taker, *tensors)
    kinds = [(x.spatial_shape, x.batch_size, x.features.shape[1], str(x.features.device)) for x in tensors]
    if len({(*shape, batch, same_channels and channels, device) for shape, batch, channels, device in kinds}) > 1:
        but = "" if same_channels else " but for the channels"
        raise ValueError(f"{taker} needs equal (spatial_shape, batch_size, channels, device){but}, got {kinds}")
    operands = [x._sites()[1] for x in tensors]
    for sites in operands:
        sites.validate()

    out = tensors[0].shadow_copy()
    union = distinct_sites(torch.cat([x.indices for x in tensors]), operands[0].shape, operands[0].batch_size)[0]
    out._move_to(union)

    def moved(i: int) -> Tensor:
        return take_rows(tensors[i].features, _C.find_rows(operands[i].native, out.indices))

    # Comparing sites waits for the device, so it is first given the work that is certain.
    parts = {i: moved(i) for i, sites in enumerate(operands) if sites.rows != union.rows}
    whole = next((i for i, x in enumerate(tensors) if i not in parts and out._has_sites_of(x)), None)
    out.indice_dict = {}
    if whole is not None:
        parts[whole], out.indice_dict = tensors[whole].features, tensors[whole].indice_dict
    return out, [parts[i] if i in parts else moved(i) for i in range(len(tensors))]
