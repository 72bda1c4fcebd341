"""Features on sites, and features on points. Each kind turns into the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from MinkowskiEngine.MinkowskiCommon import Size, convert_to_int_list, positive_sizes
from MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey, Points
from MinkowskiEngine.MinkowskiTensor import SparseTensorQuantizationMode, Tensor, check_tensor, reduction_of
from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.lattice import Lattice, lattice_of, rounded
from spconv.pytorch._interop.taps import Axes, Run, Taps, taps_of

_Mode = SparseTensorQuantizationMode


def on_key(features: Features, manager: CoordinateManager, key: CoordinateMapKey) -> SparseTensor:
    """A layer's result, which needs no checks."""
    out = object.__new__(SparseTensor)
    out._features, out._manager, out._key, out._rows = features, manager, key, manager._lattices[key]
    return out


def union_of(tensors: Sequence[SparseTensor], operation: Callable[..., Any]) -> SparseTensor:
    """On every site that any has. Each tensor in turn is combined, on its own sites, with the result so far or 0."""
    first = tensors[0]
    for x in tensors:
        check_tensor("a union", x, SparseTensor)
        first._check_manager(x)
        if (x._key.stride, x.shape[1]) != (first._key.stride, first.shape[1]):
            kinds = [(x.tensor_stride, x.shape[1]) for x in tensors]
            raise ValueError(f"a union needs equal (tensor stride, channels), got {kinds}")
    parts = [x._rows.coordinates() for x in tensors]
    lattice = lattice_of(torch.cat(parts), tuple(max(s, 1) for s in first._key.stride)).ascending()
    out = first._values.read().new_zeros(lattice.rows, first.shape[1])
    for i, (x, coordinates) in enumerate(zip(tensors, parts, strict=True)):
        rows, values = lattice.find(coordinates)[0].long(), x._values.read()
        values = operation(out.index_select(0, rows), values) if i else values
        out = out.to(values.dtype).index_copy(0, rows, values)
    return on_key(Features(out), first._manager, first._manager._add(lattice, first._key.stride))


def _corners(points: torch.Tensor, stride: Axes) -> tuple[torch.Tensor, Taps, torch.Tensor]:
    """Each point's cell, the taps that lead to its corners, and their multilinear weights [points, corners]."""
    if not isinstance(points, torch.Tensor) or points.dim() != 2 or points.shape[1] != 1 + len(stride):
        raise ValueError(f"the coordinates must be a tensor [points, {1 + len(stride)}], sample first")
    cells, taps = rounded(points, stride), taps_of(Run(0, size, 2) for size in stride)
    within = engine.widened((points.detach().double() - cells)[:, None, 1:].to(torch.result_type(points, 1.0)))
    within = within / within.new_tensor(stride)
    return cells, taps, within.where(taps.offsets(points.device)[:, 1:] > 0, 1 - within).prod(2)


class SparseTensor(Tensor):
    """Features [rows, channels] on distinct int32 coordinates [rows, 1 + D], sample first.

    Floating-point coordinates are rounded down, and rows that share a site are merged in order of first appearance.
    Instead of coordinates, a key and its manager may be given. `minkowski_algorithm` changes nothing.
    """

    _rows: Lattice
    _maps: tuple[torch.Tensor, torch.Tensor] | None = None
    quantization_mode = _Mode.RANDOM_SUBSAMPLE

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Size = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.RANDOM_SUBSAMPLE,
        allocator_type: int | None = None,
        minkowski_algorithm: int | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        key = coordinate_map_key
        features, coordinates = self._start(features, coordinates, key, coordinate_manager, allocator_type, device)
        self.quantization_mode = _Mode(quantization_mode)
        if self.quantization_mode is _Mode.SPLAT_LINEAR_INTERPOLATION:
            raise NotImplementedError("quantization_mode=SPLAT_LINEAR_INTERPOLATION is for TensorField.splat")
        if coordinates is not None:
            key, self._maps = self._manager._insert(coordinates, tensor_stride, "")
            if self._maps is not None:
                (kept, went), reduce = self._maps, reduction_of(self.quantization_mode)
                features = (
                    features[kept] if reduce == "first" else engine.Groups(went, len(kept)).reduce(features, reduce)
                )
        assert key is not None
        if coordinates is None and (stride := convert_to_int_list(tensor_stride, self.D)) not in (
            [1] * self.D,
            list(key.stride),
        ):
            raise ValueError(f"tensor_stride={stride} differs from that of the {key!r}")
        self._finish(features, key, self._manager._lattice(key), requires_grad)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def tensor_stride(self) -> list[int]:
        return list(self._key.stride)

    @property
    def unique_index(self) -> torch.Tensor:
        """int64 [rows]: the constructor's row that each row came from."""
        return torch.arange(len(self), device=self.device) if self._maps is None else self._maps[0]

    @property
    def inverse_mapping(self) -> torch.Tensor:
        """int64: the row that each of the constructor's rows went to."""
        return torch.arange(len(self), device=self.device) if self._maps is None else self._maps[1]

    def _on_union(self, other: Any, operation: Callable[..., Any]) -> Any:
        return union_of([self, other], operation)

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Size | None = None,
        contract_stride: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The array [batch, channels, *spatial], the least coordinate [1, D] or `min_coordinate`, and the stride.

        The array begins at `min_coordinate`, by default 0. With `contract_stride` it has a cell for each multiple of
        the tensor stride. Of `shape`, the channels are not read.
        """
        features = self._values.read()
        cells, minimum, stride = self._cells("min_coordinate", min_coordinate, contract_stride)
        needed = (cells.amax(0) + 1).tolist() if len(cells) else [0] * (1 + self.D)
        sizes = needed if shape is None else [shape[0], *shape[2:]]
        if len(sizes) != len(needed) or any(size < least for size, least in zip(sizes, needed, strict=True)):
            raise ValueError(f"shape must be [batch, channels, *spatial], with room for a batch and axes of {needed}")
        array = features.new_zeros(sizes[0], features.shape[1], *sizes[1:])
        array.movedim(1, -1)[cells.unbind(1)] = features
        return array, minimum, stride

    def sparse(
        self, min_coords: Size | None = None, max_coords: Size | None = None, contract_coords: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """PyTorch's sparse tensor [batch, *spatial, channels], the coordinate [D] of its first cell, and the stride.

        It runs from `min_coords` to `max_coords` inclusive, by default the least and the greatest there are. With
        `contract_coords` it has a cell for each multiple of the tensor stride.
        """
        features, first = self._values.read(), self._rows.lowest if min_coords is None else min_coords
        cells, minimum, stride = self._cells("min_coords", first, contract_coords)
        last = self._given_coordinate(self._rows.highest if max_coords is None else max_coords)
        if len(cells) and (last < last.new_tensor(self._rows.highest)).any():
            raise ValueError(f"max_coords must be at least {list(self._rows.highest)}, the greatest there is")
        sizes = (last.long() - minimum)[0].cpu() // (stride.clamp(min=1) if contract_coords else 1) + 1
        shape = len(self.decomposition_permutations), *sizes.tolist(), features.shape[1]
        return torch.sparse_coo_tensor(cells.t(), features.clone(), shape, check_invariants=False), minimum[0], stride

    def _given_coordinate(self, value: Size) -> torch.Tensor:
        """int32 [1, D]."""
        given = value.flatten() if isinstance(value, torch.Tensor) else value
        return torch.tensor([convert_to_int_list(given, self.D)], dtype=torch.int32, device=self.device)

    def _cells(self, name: str, first: Size | None, contracts: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each row's place in an array that begins at `first` or 0; `first` or the least coordinate; the stride."""
        cells, stride = self._rows.coordinates().long(), torch.tensor(self._key.stride, dtype=torch.int32)
        minimum, unit = self._given_coordinate(self._rows.lowest if first is None else first), stride.clamp(min=1)
        unit = unit.to(self.device)
        if first is not None:
            if (minimum % unit).any():
                raise ValueError(f"{name} {minimum[0].tolist()} must be a multiple of the tensor stride")
            cells[:, 1:] -= minimum
        if (cells < 0).any():
            raise ValueError(f"this tensor needs a {name} of at most {list(self._rows.lowest)}, the least there is")
        if contracts:
            if (cells[:, 1:] % unit).any():
                raise ValueError("to contract the stride, coordinates must be multiples of the tensor stride")
            cells[:, 1:] //= unit
        return cells, minimum, stride

    def slice(self, X: Tensor) -> TensorField:
        """For each point of the field `X`, the features of the site that holds it, or 0 if there is none.

        `X` may also be a sparse tensor, which then stands for the rows that it was made from.
        """
        check_tensor("slice", X)
        self._check_manager(X)
        if isinstance(X, SparseTensor):
            points = X._rows.coordinates()[X.inverse_mapping]
            X = TensorField(
                points[:, :0], points, coordinate_manager=self._manager, quantization_mode=X.quantization_mode
            )
        assert isinstance(X, TensorField)
        return X._with(Features(self._manager._cells(X._rows, self._key).spread(self._values.read())))

    def cat_slice(self, X: Tensor) -> TensorField:
        """`slice(X)`, followed by the channels of `X`."""
        sliced, own = self.slice(X), X._values.read()
        if isinstance(X, SparseTensor):
            own = engine.Groups(X.inverse_mapping, len(X)).spread(own)
        return sliced._with(Features(torch.cat([sliced._values.read(), own], 1)))

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """[points, channels], multilinear. A site's value lies at its coordinates, and a missing one counts as 0."""
        return engine.weighted_sums(self._values.read(), *self._corner_rows(query_coordinates))

    def interpolate(self, X: TensorField) -> TensorField:
        """`features_at_coordinates` at a field's points."""
        check_tensor("interpolate", X, TensorField)
        return X._with(Features(self.features_at_coordinates(X._rows.coordinates())))

    def _corner_rows(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[points, corners] each: rows or -1, and weights."""
        cells, taps, weights = _corners(points, self._key.stride)
        if points.device != self.device:
            raise ValueError(f"the tensor is on {self.device}, but the coordinates are on {points.device}")
        return self._rows.find(cells, taps).t(), weights


class TensorField(Tensor):
    """Features [rows, channels] on points [rows, 1 + D], sample first, which may share a cell."""

    _rows: Points
    quantization_mode = _Mode.UNWEIGHTED_AVERAGE

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Size = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.UNWEIGHTED_AVERAGE,
        allocator_type: int | None = None,
        minkowski_algorithm: int | None = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        key = coordinate_field_map_key
        features, coordinates = self._start(features, coordinates, key, coordinate_manager, allocator_type, device)
        self.quantization_mode = _Mode(quantization_mode)
        if coordinates is not None:
            key = self._manager.insert_field(coordinates, tensor_stride)
        assert key is not None
        self._finish(features, key, self._manager._field(key), requires_grad)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._key

    def _with(self, features: Features) -> TensorField:
        out = super()._with(features)
        out.quantization_mode = self.quantization_mode
        return out

    def sparse(
        self,
        tensor_stride: Size = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: _Mode | None = None,
    ) -> SparseTensor:
        """The points merged by cell, in order of first appearance; or merged onto the sites of a given key."""
        manager, key = self._manager, coordinate_map_key
        reduce = reduction_of(_Mode(quantization_mode or self.quantization_mode))
        if key is None:
            stride, keys = positive_sizes("tensor_stride", tensor_stride, self.D), self._rows.sparse_keys
            if stride not in keys:
                keys[stride] = manager._insert(rounded(self._rows.coordinates(), stride), stride, "")[0]
            key = keys[stride]
        return on_key(Features(manager._cells(self._rows, key).reduce(self._values.read(), reduce)), manager, key)

    def splat(self) -> SparseTensor:
        """Each point's features shared among the corners of its cell, by their multilinear weights."""
        stride = (1,) * self.D
        cells, taps, weights = _corners(self._rows.coordinates(), stride)
        lattice = lattice_of(cells, stride).readers(taps.mirrored(), stride)
        features = self._values.read()
        shares = (weights.t()[:, :, None] * features).flatten(0, 1)
        sums = engine.Groups(lattice.find(cells, taps).flatten(), lattice.rows).reduce(shares, "sum")
        return on_key(Features(sums.to(features.dtype)), self._manager, self._manager._add(lattice, stride, ""))

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """int64 [points]: the row of the set that holds each point, or -1."""
        return self._manager._cells(self._rows, sparse_tensor_map_key).ids.to(torch.int64, copy=True)
