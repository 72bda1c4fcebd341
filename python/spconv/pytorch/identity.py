"""A layer that does nothing."""

from typing import TypeVar

from torch import nn

_T = TypeVar("_T")


class Identity(nn.Module):
    """Returns its input. It is a plain module, so a `SparseSequential` passes it the features."""

    def forward(self, input: _T) -> _T:
        return input

    def input_spatial_size(self, out_size: _T) -> _T:
        return out_size
