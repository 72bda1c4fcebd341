"""Features on sites, and features on points."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spconv.pytorch import SparseConvTensor
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.lattice import as_int32
from spconv.pytorch._interop.taps import Axes
from spconv.pytorch._interop.tensor import HoldsFeatures
from torchsparse import _interface
from torchsparse.utils import make_ntuple

if TYPE_CHECKING:
    from typing_extensions import Self


class _Movable(HoldsFeatures):
    """Moves happen in place."""

    C: Any
    _may_move = True

    feats: Any = HoldsFeatures._spconv_features
    F = feats

    def _convert(self, function: Callable[[Tensor], Tensor]) -> Self:
        self.F, self.C = function(self.F), function(self.C)
        return self

    def cpu(self) -> Self:
        return self._convert(Tensor.cpu)

    def cuda(self) -> Self:
        return self._convert(Tensor.cuda)

    def detach(self) -> Self:
        return self._convert(Tensor.detach)

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> Self:
        # A copy to the CPU that does not block could be read before it arrives.
        target = torch.device(device)
        return self._convert(lambda tensor: tensor.to(target, non_blocking=non_blocking and target.type != "cpu"))


class SparseTensor(_Movable):
    """`feats` [rows, channels] on integer `coords` [rows, 4]: x, y, z, sample, in cells of the finest level.

    `cmaps` holds the coordinates of each stride, and `kmaps` what layers have worked out. Tensors that derive from one
    another share both. With the interface of 2.1 the sample comes first, and coordinates count the level's own cells.
    """

    _range: Axes | None = None

    def __init__(self, feats: Any, coords: Any, stride: int | Axes = 1, spatial_range: Any = None) -> None:
        self._features = Features(feats, True)
        self.coords = coords
        self.stride = make_ntuple(stride, 3)
        self.cmaps: dict[Axes, Tensor] = {}
        self.kmaps: dict[Any, Any] = {}
        if spatial_range is not None:
            self.spatial_range = spatial_range

    def _with(self, features: Features) -> SparseTensor:
        out = object.__new__(SparseTensor)
        out._features, out.coords, out.stride = features, self.coords, self.stride
        out.cmaps, out.kmaps, out._range = self.cmaps, self.kmaps, self._range
        return out

    def _samples(self) -> Tensor:
        return as_int32(self.coords[:, 0 if _interface.IS_2_1 else 3])

    @property
    def C(self) -> Any:
        return self.coords

    @C.setter
    def C(self, coords: Any) -> None:
        self.coords = coords

    @property
    def s(self) -> Axes:
        return self.stride

    @s.setter
    def s(self, stride: int | Axes) -> None:
        self.stride = make_ntuple(stride, 3)

    def __add__(self, other: SparseTensor) -> SparseTensor:
        """Row by row, on the coordinates of the first."""
        check_tensor("+", other)
        if other.coords is not self.coords and len(other.coords) != len(self.coords):
            raise ValueError(f"+ goes row by row, but the tensors have {len(self.coords)} and {len(other.coords)} rows")
        return self._with(self._values.plus(other._values))

    @property
    def spatial_range(self) -> Axes | None:
        """Of 2.1: the batch size and the size of each axis, if known."""
        _require_2_1("spatial_range")
        return self._range

    @spatial_range.setter
    def spatial_range(self, sizes: Any) -> None:
        _require_2_1("spatial_range")
        self._range = None if sizes is None else make_ntuple(sizes, 4)

    @property
    def _caches(self) -> _Caches:
        _require_2_1("_caches")
        return _Caches(self)

    @_caches.setter
    def _caches(self, caches: _Caches) -> None:
        _require_2_1("_caches")
        self.cmaps, self.kmaps = caches.cmaps, caches.kmaps

    def half(self) -> Self:
        self.feats = self.feats.half()
        return self

    def dense(self) -> Tensor:
        """Of 2.1: [*spatial_range, channels]."""
        _require_2_1("dense()")
        if self._range is None:
            raise ValueError("dense() needs a tensor with a spatial_range")
        return SparseConvTensor(self.feats, self.coords, list(self._range[1:]), self._range[0]).dense(False)


class _Caches:
    """A tensor's `cmaps` and `kmaps`. Attributes that a program adds travel with the latter."""

    __slots__ = ("__dict__", "_owner")

    def __init__(self, owner: SparseTensor) -> None:
        self._owner, self.__dict__ = owner, owner.kmaps.setdefault("added", {})

    @property
    def cmaps(self) -> dict[Axes, Tensor]:
        return self._owner.cmaps

    @cmaps.setter
    def cmaps(self, cmaps: dict[Axes, Tensor]) -> None:
        self._owner.cmaps = cmaps

    @property
    def kmaps(self) -> dict[Any, Any]:
        return self._owner.kmaps

    @kmaps.setter
    def kmaps(self, kmaps: dict[Any, Any]) -> None:
        self._owner.kmaps = kmaps


class PointTensor(_Movable):
    """Features `F` on points `C` [points, 4], with dicts in which programs keep what they have looked up."""

    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: PointTensor) -> PointTensor:
        out = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        out.additional_features = self.additional_features
        return out


def _require_2_1(name: str) -> None:
    if not _interface.IS_2_1:
        raise AttributeError(_interface.needs_2_1(name))


def check_tensor(taker: object, x: Any) -> None:
    if not isinstance(x, SparseTensor):
        name = taker if isinstance(taker, str) else type(taker).__name__
        raise TypeError(f"{name} takes a SparseTensor, got {type(x).__name__}")
