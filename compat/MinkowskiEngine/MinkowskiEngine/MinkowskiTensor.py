"""What sparse tensors and fields have in common, and the manager that they may all share."""

from __future__ import annotations

import operator
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch

from MinkowskiEngine.MinkowskiCommon import check_allocator
from MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey, Rows
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.tensor import HoldsFeatures

if TYPE_CHECKING:
    from typing_extensions import Self


class SparseTensorOperationMode(Enum):
    """Whether a tensor made from coordinates gets a manager of its own."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class SparseTensorQuantizationMode(Enum):
    """How the rows on one site become one. RANDOM_SUBSAMPLE keeps the first."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


_REDUCTIONS = {"RANDOM_SUBSAMPLE": "first", "UNWEIGHTED_AVERAGE": "mean", "UNWEIGHTED_SUM": "sum", "MAX_POOL": "max"}
_operation_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_global_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _operation_mode
    _operation_mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _operation_mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _global_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _global_manager
    _global_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Lets go of the shared manager, which otherwise keeps every set of coordinates."""
    set_global_coordinate_manager(None)


def reduction_of(mode: SparseTensorQuantizationMode) -> str:
    if mode.name not in _REDUCTIONS:
        raise NotImplementedError(f"quantization_mode={mode.name} cannot merge the rows that share a site")
    return _REDUCTIONS[mode.name]


class Tensor(HoldsFeatures):
    """Features [rows, channels] on a manager's coordinates."""

    _manager: CoordinateManager
    _key: CoordinateMapKey
    _rows: Rows
    _coordinates: torch.Tensor | None = None  # a copy, so that editing it changes nothing else
    quantization_mode: SparseTensorQuantizationMode

    def _start(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None,
        key: CoordinateMapKey | None,
        manager: CoordinateManager | None,
        allocator_type: int | None,
        device: torch.device | str | int | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Checks a constructor's arguments and finds the manager. Returns the two tensors, on one device."""
        check_allocator(allocator_type)
        for name, value in ("features", features), ("coordinates", features if coordinates is None else coordinates):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
            if value.dim() != 2:
                raise ValueError(f"{name} must be a matrix, not {list(value.shape)}")
        if (coordinates is None) == (key is None) or (key is not None and manager is None):
            raise ValueError("give either coordinates, or a coordinate map key with its coordinate_manager")
        if device is not None:
            features = features.to(device)
        if coordinates is not None:
            if len(coordinates) != len(features):
                raise ValueError(f"features have {len(features)} rows, but coordinates have {len(coordinates)}")
            coordinates = coordinates.to(features.device)
            shares = _operation_mode is SparseTensorOperationMode.SHARE_COORDINATE_MANAGER and manager is None
            manager = manager or (_global_manager if shares else None) or CoordinateManager(coordinates.shape[1] - 1)
            if shares:
                set_global_coordinate_manager(manager)
        assert manager is not None
        self._manager = manager
        return features, coordinates

    def _finish(self, features: torch.Tensor, key: CoordinateMapKey, rows: Rows, requires_grad: bool | None) -> None:
        self._key, self._rows = key, rows
        self._F = features if requires_grad is None else features.requires_grad_(requires_grad)

    def _with(self, features: Features) -> Self:
        """A tensor on the same rows."""
        out = object.__new__(type(self))
        out._features = features
        out._manager, out._key, out._rows = self._manager, self._key, self._rows
        return out

    def _map(self, function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Self:
        """With any function of the features, which may keep them or change them."""
        return self._with(Features(function(self._values.take(), *args, **kwargs), True))

    @property
    def F(self) -> torch.Tensor:
        return self._values.take()

    features = F

    @property
    def _F(self) -> torch.Tensor:
        return self._values.take()

    @_F.setter
    def _F(self, features: torch.Tensor) -> None:
        if len(features) != self._rows.rows:
            raise ValueError(f"features have {len(features)} rows, but the coordinates have {self._rows.rows}")
        if features.device != self._rows.device:
            raise ValueError(f"features are on {features.device}, but the coordinates are on {self._rows.device}")
        self._features = Features(features, True)

    @property
    def C(self) -> torch.Tensor:
        """[rows, 1 + D], sample first, in cells of the finest level."""
        if self._coordinates is None:
            self._coordinates = self._rows.coordinates()
        return self._coordinates

    coordinates = _C = C

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def D(self) -> int:
        return self._manager.D

    dimension = _D = D

    @property
    def device(self) -> torch.device:
        return self._rows.device

    @property
    def dtype(self) -> torch.dtype:
        return self._values.read().dtype

    @property
    def shape(self) -> torch.Size:
        return self._values.read().shape

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self._rows.rows

    def get_device(self) -> int:
        return self._values.read().get_device()

    @property
    def requires_grad(self) -> bool:
        return self._values.read().requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.F.requires_grad_(requires_grad)
        return self

    def float(self) -> Self:
        """In place, as is `double`."""
        self._F = self.F.float()
        return self

    def double(self) -> Self:
        self._F = self.F.double()
        return self

    def detach(self) -> Self:
        return self._map(torch.Tensor.detach)

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        """For each sample number up to the manager's highest, its rows in ascending order."""
        return self._manager._rows_by_sample(self._rows)

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        """For each sample, [its rows, D]."""
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._values.read().index_select(0, rows) for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._values.read().index_select(0, self.decomposition_permutations[batch_index])

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _check_manager(self, other: Tensor) -> None:
        if other._manager is not self._manager:
            raise ValueError(
                "the tensors have different coordinate managers: pass the first one's as coordinate_manager when the "
                "other is made, or use SparseTensorOperationMode.SHARE_COORDINATE_MANAGER"
            )

    def _check_same_rows(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"expected a SparseTensor or a TensorField, got {type(other).__name__}")
        if other._rows is not self._rows:
            self._check_manager(other)
            kinds = [f"a {type(x).__name__} with {x._key!r}" for x in (self, other)]
            raise ValueError(f"the tensors must have the same coordinate map key, but are {' and '.join(kinds)}")

    def _on_union(self, other: Any, operation: Callable[..., Any]) -> Self:
        """What a binary operation gives on different rows."""
        self._check_same_rows(other)
        return self

    def _binary(self, other: Any, operation: Callable[..., Any]) -> Self:
        if isinstance(other, Tensor):
            if other._rows is not self._rows:
                return self._on_union(other, operation)
            other = other._values.read()
        features = operation(self._values.read(), other)
        if features.dim() != 2 or len(features) != self._rows.rows:
            raise ValueError(f"features of {list(self.shape)} would become {list(features.shape)}")
        return self._with(Features(features))

    def _in_place(self, other: Any, operation: Callable[..., Any]) -> Self:
        if isinstance(other, Tensor):
            self._check_same_rows(other)
            other = other._values.read()
        operation(self._values.edit(), other)
        return self

    def __add__(self, other: Any) -> Self:
        if isinstance(other, Tensor) and other._rows is self._rows:
            return self._with(self._values.plus(other._values))
        return self._binary(other, operator.add)

    def __iadd__(self, other: Any) -> Self:
        if isinstance(other, Tensor) and other._rows is self._rows:
            self._values.add(other._values)
            return self
        return self._in_place(other, operator.iadd)

    def __sub__(self, other: Any) -> Self:
        return self._binary(other, operator.sub)

    def __isub__(self, other: Any) -> Self:
        return self._in_place(other, operator.isub)

    def __mul__(self, other: Any) -> Self:
        return self._binary(other, operator.mul)

    def __imul__(self, other: Any) -> Self:
        return self._in_place(other, operator.imul)

    def __truediv__(self, other: Any) -> Self:
        return self._binary(other, operator.truediv)

    def __pow__(self, power: Any) -> Self:
        return self._binary(power, operator.pow)

    def __neg__(self) -> Self:
        return self._with(Features(-self._values.read()))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._values.read()}\n  {self._key!r})"


def check_tensor(taker: object, x: Any, kind: type[Tensor] = Tensor) -> None:
    if not isinstance(x, kind):
        name = taker if isinstance(taker, str) else type(taker).__name__
        wanted = "SparseTensor or a TensorField" if kind is Tensor else kind.__name__
        raise TypeError(f"{name} takes a {wanted}, got {type(x).__name__}")
