"""Layers that branch a network, and join its branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from spconv.pytorch._torch_compat import children_of
from spconv.pytorch.core import SparseConvTensor, _check_sparse
from spconv.pytorch.functional import sparse_add
from spconv.pytorch.modules import SparseModule

if TYPE_CHECKING:
    from typing_extensions import Self


class _Join(SparseModule):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class _RowTable(_Join):
    def _template(self, tensors: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """The tensor whose sites and rulebooks the result takes."""
        if not tensors:
            raise ValueError(f"{type(self).__name__} needs at least one tensor")
        _check_sparse(type(self).__name__, *tensors)
        sizes = [(x.features.shape[0], x.spatial_shape, x.batch_size) for x in tensors]
        if any(size != sizes[0] for size in sizes):
            raise ValueError(
                f"{type(self).__name__} works row by row, but (rows, spatial_shape, batch_size) differ: {sizes}. "
                "AddTableMisaligned adds tensors with different sites"
            )
        return tensors[0]


class JoinTable(_RowTable):
    """Concatenates the channels of a list of tensors, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return self._template(input).replace_feature(torch.cat([x.features for x in input], 1))


class AddTable(_RowTable):
    """Sums a list of tensors, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        template = self._template(input)
        channels = [x.features.shape[1] for x in input]
        if len(set(channels)) > 1:
            raise ValueError(f"AddTable needs equal channel counts, got {channels}")
        return template.replace_feature(sum((x.features for x in input[1:]), input[0].features))


class AddTableMisaligned(_Join):
    """Sums a list of tensors over the union of their sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Calls each of its children on the input, and returns the list of their outputs."""

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in children_of(self).values() if module is not None]

    def input_spatial_size(self, out_size: Any) -> Any:
        """That of the first child."""
        return next(iter(children_of(self).values())).input_spatial_size(out_size)

    def add(self, module: torch.nn.Module) -> Self:
        self.add_module(str(len(children_of(self))), module)
        return self
