"""Joining tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from spconv.pytorch._interop.features import Features
from torchsparse.tensor import SparseTensor, check_tensor


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """The channels side by side, row by row, on the coordinates of the first."""
    for x in inputs:
        check_tensor("cat", x)
    features = Features(torch.cat([x._values.read() for x in inputs], 1))
    return inputs[0]._with(features)
