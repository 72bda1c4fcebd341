"""Named sets of coordinates."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from MinkowskiEngine.MinkowskiCommon import (
    RegionType,
    Size,
    check_allocator,
    check_dimension,
    convert_to_int_list,
    positive_sizes,
)
from MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from spconv.pytorch._interop.engine import Groups
from spconv.pytorch._interop.lattice import Lattice, as_int32, lattice_of, rounded
from spconv.pytorch._interop.taps import Axes, Taps
from spconv.pytorch._sparse.sites import Forecast


class _Name(NamedTuple):
    stride: Axes
    string: str


class CoordinateMapKey(_Name):
    """The name of a set of coordinates within its manager: a tensor stride and a string."""

    __slots__ = ()

    def __new__(cls, tensor_stride: Sequence[int], string_id: str = "") -> CoordinateMapKey:
        return tuple.__new__(cls, (tuple(tensor_stride), string_id))

    def get_tensor_stride(self) -> list[int]:
        return list(self.stride)

    def get_key(self) -> tuple[list[int], str]:
        return list(self.stride), self.string

    def get_coordinate_size(self) -> int:
        return 1 + len(self.stride)

    def is_key_set(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"coordinate map key:{list(self.stride)}" + (f":{self.string}" if self.string else "")


class Points:
    """The coordinates of a field."""

    def __init__(self, coordinates: Tensor) -> None:
        dtype = torch.float64 if coordinates.dtype is torch.float64 else torch.float32
        self._coordinates = coordinates.detach().to(dtype, copy=True)
        if not (coordinates.is_floating_point() or torch.equal(self._coordinates.long(), coordinates.long())):
            self._coordinates = coordinates.double()  # past 2^24, fp32 would move points to other cells
        self.rows, self.device = len(coordinates), coordinates.device
        self.sparse_keys: dict[Axes, CoordinateMapKey] = {}  # the sets made from them, by tensor stride

    def coordinates(self) -> Tensor:
        return self._coordinates.clone()


Rows = Lattice | Points


class CoordinateManager:
    """Holds sets of coordinates on one device, and the rulebooks between them.

    `coordinate_map_type`, `num_threads` and `minkowski_algorithm` tune the original, and change nothing: the device is
    that of the coordinates, and the threads are PyTorch's.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: int | None = None,
        allocator_type: int | None = None,
        minkowski_algorithm: int | None = None,
    ) -> None:
        check_allocator(allocator_type)
        self.D = check_dimension(D)
        self.minkowski_algorithm = minkowski_algorithm
        self._lattices: dict[CoordinateMapKey, Lattice] = {}
        self._fields: dict[CoordinateMapKey, Points] = {}
        self._device: torch.device | None = None
        self._unsurveyed: list[Rows] = []  # given since the samples were last listed
        self._origin: CoordinateMapKey | None = None
        self._cells_known: dict[tuple[Rows, CoordinateMapKey], Groups] = {}
        self._samples_known: dict[tuple[Rows, CoordinateMapKey], tuple[Tensor, list[int]]] = {}

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Size = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Adds the distinct rows of `coordinates`: their key, the row that each came from, and where each row went."""
        key, maps = self._insert(coordinates, tensor_stride, string_id)
        if maps is None:
            maps = (rows := torch.arange(len(coordinates), device=coordinates.device)), rows.clone()
        return key, maps

    def insert_field(self, coordinates: Tensor, tensor_stride: Size = 1, string_id: str = "") -> CoordinateMapKey:
        """Adds points, [rows, 1 + D]."""
        self._admit(coordinates)
        key = self._free_key(positive_sizes("tensor_stride", tensor_stride, self.D), string_id, self._fields)
        self._fields[key] = Points(coordinates)
        self._unsurveyed.append(self._fields[key])
        return key

    def stride(self, coordinate_map_key: CoordinateMapKey, stride: Size, string_id: str = "") -> CoordinateMapKey:
        """The set rounded down to a tensor stride that is `stride` times its own."""
        return self._strided(coordinate_map_key, positive_sizes("stride", stride, self.D), None, string_id)

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return self._lattice(coordinate_map_key).rows

    def exists(self, coordinate_map_key: CoordinateMapKey) -> bool:
        return coordinate_map_key in self._lattices

    def get_coordinates(self, coords_key_or_tensor_strides: CoordinateMapKey | Size) -> Tensor:
        """A fresh int32 [rows, 1 + D]."""
        return self._lattice(self._key(coords_key_or_tensor_strides)).coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: CoordinateMapKey | Size) -> Tensor:
        return self._field(self._key(coords_key_or_tensor_strides)).coordinates()

    def get_coordinate_map_keys(self, tensor_stride: Size) -> list[CoordinateMapKey]:
        stride = self._key(tensor_stride).stride
        return [key for key in self._lattices if key.stride == stride]

    def origin(self) -> CoordinateMapKey:
        """A set with a row for each sample that the manager has been given, ascending, and with tensor stride 0."""
        if self._unsurveyed:
            known = [] if self._origin is None else [self._lattices[self._origin]]
            samples = torch.cat([_sample_column(part) for part in (*known, *self._unsurveyed)]).unique()
            if not known or len(samples) != known[0].rows:
                coordinates = pad(samples[:, None], (0, self.D))
                self._origin = self._add(lattice_of(coordinates, (1,) * self.D), (0,) * self.D, "")
            self._unsurveyed = []
        if self._origin is None:
            raise ValueError("the coordinate manager holds no coordinates")
        return self._origin

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The samples, and the set's rows for each sample number up to the highest."""
        return _sample_column(self._lattices[self.origin()]), self._rows_by_sample(self._lattice(key))

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def kernel_map(
        self,
        in_key: CoordinateMapKey | Size,
        out_key: CoordinateMapKey | Size,
        stride: Size = 1,
        kernel_size: Size = 3,
        dilation: Size = 1,
        region_type: int = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that has pairs, int32 [2, pairs]: the input rows and the output rows."""
        kernel = KernelGenerator(kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D)
        fine, coarse = (self._key(key) for key in ((out_key, in_key) if is_transpose else (in_key, out_key)))
        if is_pool and kernel.kernel_size == kernel.kernel_stride:
            maps = [torch.stack(_pairs(self._cells(self._lattice(fine), coarse).ids)[::-1])]
        else:
            table = self._lattice(fine).find(self.get_coordinates(coarse), kernel._taps(fine.stride))
            ndim = len(kernel._box)
            table = table.view(*kernel._box, table.shape[1]).permute(*reversed(range(ndim)), ndim).flatten(0, -2)
            maps = [torch.stack(_pairs(sources)) for sources in table]
        return {
            tap: (pairs.flip(0) if is_transpose else pairs).int() for tap, pairs in enumerate(maps) if pairs.numel()
        }

    get_kernel_map = kernel_map

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """The rows of the finer set that have a parent in the coarser, and those parents."""
        parents, rows = _pairs(self._cells(self._lattice(in_key), stride_key).ids)
        return rows, parents

    def _key(self, key: CoordinateMapKey | Size) -> CoordinateMapKey:
        return (
            key if isinstance(key, CoordinateMapKey) else CoordinateMapKey(positive_sizes("tensor stride", key, self.D))
        )

    def _lattice(self, key: CoordinateMapKey) -> Lattice:
        if key not in self._lattices:
            raise ValueError(f"the coordinate manager has no {key!r}; a key works only with the manager that made it")
        return self._lattices[key]

    def _field(self, key: CoordinateMapKey) -> Points:
        if key not in self._fields:
            raise ValueError(f"the coordinate manager has no field with {key!r}")
        return self._fields[key]

    def _admit(self, coordinates: Tensor) -> None:
        if not isinstance(coordinates, Tensor):
            raise TypeError(f"coordinates must be a torch.Tensor, not {type(coordinates).__name__}")
        if coordinates.dim() != 2 or coordinates.shape[1] != 1 + self.D:
            raise ValueError(f"coordinates must be [rows, {1 + self.D}], sample first, not {list(coordinates.shape)}")
        self._device = self._device or coordinates.device
        if coordinates.device != self._device:
            raise ValueError(
                f"the coordinate manager is on {self._device}, but the coordinates on {coordinates.device}"
            )

    def _free_key(self, stride: Axes, string: str | None, taken: dict[CoordinateMapKey, Any]) -> CoordinateMapKey:
        """The given name if it is free. Otherwise, and for None, a string that no stride has had."""
        key = CoordinateMapKey(stride, string or "")
        return CoordinateMapKey(stride, f"{string or ''}#{len(taken)}") if string is None or key in taken else key

    def _add(self, lattice: Lattice, stride: Axes, string: str | None = None) -> CoordinateMapKey:
        key = self._free_key(stride, string, self._lattices)
        self._lattices[key] = lattice
        return key

    def _insert(
        self, coordinates: Tensor, tensor_stride: Size, string: str | None
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor] | None]:
        """As `insert_and_map`, but without maps if the rows are distinct."""
        self._admit(coordinates)
        stride = tuple(convert_to_int_list(tensor_stride, self.D))
        # A global pool's result, which programs rebuild, has stride 0.
        unit = positive_sizes("tensor_stride", stride if any(stride) else 1, self.D)
        lattice, maps = lattice_of(as_int32(coordinates), unit), None
        if lattice.has_duplicates:
            lattice, kept, went = lattice.merged()
            maps = kept, went
        self._unsurveyed.append(lattice)
        return self._add(lattice, stride, string), maps

    def _strided(
        self, key: CoordinateMapKey, stride: Axes, forecast: Forecast | None, string: str = ""
    ) -> CoordinateMapKey:
        coarse = CoordinateMapKey(tuple(map(operator.mul, key.stride, stride)), string or key.string)
        if coarse not in self._lattices:
            if not all(key.stride):
                raise ValueError("the result of a global pool has no stride to multiply")
            self._lattices[coarse] = self._lattice(key).parents(coarse.stride, forecast)
        return coarse

    def _expanded(self, key: CoordinateMapKey, taps: Taps, stride: Axes) -> CoordinateMapKey:
        """A new set: every site plus every offset. Where that is coarser, only the multiples of its stride."""
        lattice = self._lattices[key]
        unit = [
            new if new > old else math.gcd(new, cell)
            for new, old, cell in zip(stride, key.stride, lattice.unit, strict=True)
        ]
        return self._add(lattice.readers(taps.mirrored(), tuple(unit)), stride, "")

    def _cells(self, rows: Rows, key: CoordinateMapKey) -> Groups:
        """For each of the rows, the site of the set that it rounds down to."""
        groups = self._cells_known.get((rows, key))
        if groups is None:
            lattice = self._lattice(key)
            if all(key.stride):
                cells = rounded(rows.coordinates(), key.stride)
            else:
                cells = pad(_sample_column(rows)[:, None], (0, self.D))
            with torch.inference_mode(False):  # a later step, with gradients, may save them
                groups = self._cells_known[rows, key] = Groups(lattice.find(cells)[0], lattice.rows)
        return groups

    def _rows_by_sample(self, rows: Rows) -> list[Tensor]:
        origin = self.origin()
        if (rows, origin) not in self._samples_known:
            samples = _sample_column(self._lattices[origin])
            column, order = _sample_column(rows).sort(stable=True)
            counts = column.bincount(minlength=int(samples[-1]) + 1).tolist() if len(samples) else []
            self._samples_known[rows, origin] = order, counts
        order, counts = self._samples_known[rows, origin]
        return list(order.clone().split(counts))


def _sample_column(rows: Rows) -> Tensor:
    return as_int32(rows.coordinates()[:, 0])


def _pairs(sources: Tensor) -> tuple[Tensor, Tensor]:
    """The entries that are not -1, and their positions."""
    positions = (sources >= 0).nonzero()[:, 0]
    return sources[positions].long(), positions
