"""Joining tensors, removing rows, and going to and from dense arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, TensorField, on_key, union_of
from MinkowskiEngine.MinkowskiTensor import Tensor, check_tensor
from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features


def _on_same_rows(taker: str, tensors: Sequence[Any]) -> tuple[Tensor, list[torch.Tensor]]:
    """The first of the tensors, which may also come as one list, and the features of all."""
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    if not tensors:
        raise ValueError(f"{taker} needs at least one tensor")
    check_tensor(taker, tensors[0])
    for x in tensors[1:]:
        tensors[0]._check_same_rows(x)
    return tensors[0], [x._values.read() for x in tensors]


def cat(*sparse_tensors: Any) -> Tensor:
    """The channels of tensors that have one key, side by side."""
    first, features = _on_same_rows("cat", sparse_tensors)
    return first._with(Features(torch.cat(features, 1)))


def sum(*sparse_tensors: Any) -> Tensor:
    """The sum of tensors that have one key."""
    first, features = _on_same_rows("sum", sparse_tensors)
    return first._with(Features(torch.stack(features).sum(0)))


def mean(*sparse_tensors: Any) -> Tensor:
    """The mean of tensors that have one key."""
    first, features = _on_same_rows("mean", sparse_tensors)
    return first._with(Features(torch.stack(features).mean(0)))


def var(*sparse_tensors: Any) -> Tensor:
    """The biased variance of tensors that have one key."""
    first, features = _on_same_rows("var", sparse_tensors)
    return first._with(Features(torch.stack(features).var(0, correction=0)))


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """int32 [cells, 1 + D]: every cell of an array [batch, channels, *spatial], in ascending order."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def _channels_last(array: torch.Tensor, format: str | None) -> torch.Tensor:
    if not isinstance(array, torch.Tensor) or array.dim() < 3:
        raise ValueError("expected a torch.Tensor with a batch axis, channels and at least one spatial axis")
    format = format or "BC" + "X" * (array.dim() - 2)
    if format.replace("C", "", 1) != "B" + "X" * (array.dim() - 2) or format.find("C") < 1:
        raise ValueError(f"format must be B, then one C among {array.dim() - 2} X; got {format!r}")
    return array.movedim(format.index("C"), -1)


def to_sparse(x: torch.Tensor, format: str | None = None, coordinates: None = None, device: Any = None) -> SparseTensor:
    """The cells of a dense array that are not all zero. `format` names its axes, by default as in "BCXXX"."""
    if coordinates is not None:
        raise NotImplementedError("to_sparse does not support coordinates; to_sparse_all does")
    array = _channels_last(x, format)
    active = array.ne(0).any(-1)
    return SparseTensor(array[active], active.nonzero().int(), device=device)


def to_sparse_all(dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None) -> SparseTensor:
    """Every cell of an array [batch, channels, *spatial]. `coordinates` may be its `dense_coordinates`."""
    features = _channels_last(dense_tensor, None).flatten(0, -2)
    return SparseTensor(features, dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates)


class MinkowskiLinear(nn.Module):
    """`nn.Linear`, held as `linear`, on the features."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Tensor:
        check_tensor(self, input)
        return input._map(self.linear)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """From a field, or from a dense array. Its cells that are all zero stay if `coordinates` is given."""

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """The array of `dense(shape)`."""

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        check_tensor(self, input, SparseTensor)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """The features, as a plain tensor."""

    def forward(self, x: Tensor) -> torch.Tensor:
        check_tensor(self, x)
        return x.F


class MinkowskiStackCat(nn.Sequential):
    """Gives each module the input, and joins their channels."""

    _join = staticmethod(cat)

    def forward(self, x: Tensor) -> Tensor:
        return self._join([module(x) for module in self])


class MinkowskiStackSum(MinkowskiStackCat):
    """Gives each module the input, and adds their results."""

    _join = staticmethod(sum)


class MinkowskiStackMean(MinkowskiStackCat):
    """Gives each module the input, and takes the mean of their results."""

    _join = staticmethod(mean)


class MinkowskiStackVar(MinkowskiStackCat):
    """Gives each module the input, and takes the variance of their results."""

    _join = staticmethod(var)


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum of tensors that have one manager and tensor stride, on every site that any of them has."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if not inputs:
            raise ValueError("a union needs at least one tensor")
        return union_of(inputs, operator.add)


class MinkowskiPruning(MinkowskiModuleBase):
    """The rows at which a bool `mask` is set, in their order, as a new set."""

    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        check_tensor(self, input, SparseTensor)
        if not isinstance(mask, torch.Tensor) or mask.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"mask must be a bool tensor, not {getattr(mask, 'dtype', type(mask).__name__)}")
        if mask.numel() != len(input):
            raise ValueError(f"mask must have a value for each of {len(input)} rows, but is {list(mask.shape)}")
        rows, manager = mask.flatten().nonzero()[:, 0].to(input.device), input._manager
        key = manager._add(input._rows.select(rows), input._key.stride)
        return on_key(Features(input._values.read().index_select(0, rows)), manager, key)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`features_at_coordinates`; if asked, also the pairs (input rows, points) and their weights."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        check_tensor(self, input, SparseTensor)
        rows, weights = input._corner_rows(tfield)
        results: list[Any] = [engine.weighted_sums(input._values.read(), rows, weights)]
        if self.return_kernel_map:
            results.append((rows[rows >= 0], (rows >= 0).nonzero()[:, 0].int()))
        if self.return_weights:
            results.append(weights[rows >= 0])
        return results[0] if len(results) == 1 else tuple(results)
