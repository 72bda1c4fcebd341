"""From points to cells, from samples to a batch, and from either to a sparse tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._ops.rows import needs_gradient, segments_of, take_rows
from spconv.pytorch._sparse.checks import check_indices, check_rows
from spconv.pytorch._sparse.window import Size, expand_nd
from spconv.pytorch._toolbox.lookup import distinct_sites
from spconv.pytorch._toolbox.reduce import check_reduction, reduce_rows
from spconv.pytorch.core import SparseConvTensor

Lengths = float | Sequence[float]


def from_array(values: Any, name: str = "points") -> Tensor:
    """Shares the memory of an array, or of what `numpy()` returns, where PyTorch can."""
    array = values.numpy() if hasattr(values, "numpy") else values
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a tensor, an array or have a numpy() method, but are {type(values).__name__}")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))


def _tensor(values: Any, name: str) -> Tensor:
    return values if isinstance(values, Tensor) else from_array(values, name)


def _points(values: Any, name: str = "points") -> Tensor:
    points = _tensor(values, name)
    if points.dim() != 2 or not 1 <= points.shape[1] <= 4:
        raise ValueError(f"{name} must be [N, 1 to 4 axes], got {list(points.shape)}")
    if points.is_complex() or points.dtype is torch.bool:
        raise TypeError(f"{name} must be real numbers, got {points.dtype}")
    check_rows(name, points)
    return points


def _features_of(points: Tensor, values: Any) -> Tensor:
    features = _tensor(values, "features")
    if features.shape[:1] != points.shape[:1]:
        raise ValueError(f"there are {len(points)} points, but features are {list(features.shape)}")
    if features.device != points.device:
        raise ValueError(f"points are on {points.device} but features are on {features.device}")
    return features


def _joined(parts: Sequence[Tensor], name: str) -> Tensor:
    kinds = [(list(part.shape[1:]), str(part.device)) for part in parts]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"the samples' {name} need the same columns and device, got {kinds}")
    return torch.cat(list(parts))


def _samples_of(values: Sequence[Any], name: str) -> list[Tensor]:
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list with an entry for each sample, got {type(values).__name__}")
    if not values:
        raise ValueError("a batch needs at least one sample")
    return [_points(value, name) for value in values]


def _batched(parts: Sequence[Tensor], name: str) -> Tensor:
    """The rows of all parts, each after the number of its part."""
    joined = _joined(parts, name)
    samples = torch.cat([joined.new_full((len(part), 1), sample) for sample, part in enumerate(parts)])
    return torch.cat([samples, joined], 1)


def _lengths(size: Any, ndim: int) -> list[float]:
    values = size.tolist() if hasattr(size, "tolist") else size
    lengths = values if isinstance(values, Sequence) else [values] * ndim
    try:
        is_valid = len(lengths) == ndim and all(0 < length < math.inf for length in lengths)
    except TypeError:
        raise TypeError(f"quantization_size must be a number or a list of numbers, got {size!r}") from None
    if not is_valid:
        raise ValueError(f"quantization_size must be one positive, finite number or {ndim} of them, got {size!r}")
    return [float(length) for length in lengths]


def _in_cells(points: Tensor, lengths: list[float]) -> Tensor:
    """points / size. The divisor is a tensor since CUDA multiplies by a number's reciprocal, which moves points."""
    narrow = points.is_floating_point() and points.dtype is not torch.float64
    points = points.float() if narrow else points.double()
    return points / points.new_tensor(lengths)


def _bounds(places: Tensor, bits: int) -> tuple[list[int], list[int]]:
    """The lowest and the highest cell on each axis, which must fit signed integers of that many bits."""
    if len(places) == 0:
        return [0] * places.shape[1], [0] * places.shape[1]
    low, high = torch.stack(places.detach().aminmax(dim=0)).tolist()
    limit = 2 ** (bits - 1)
    if not all(-limit <= bound < limit for bound in low + high):
        row = int((~((places.double() >= -limit) & (places.double() < limit))).any(1).nonzero()[0])
        raise ValueError(
            f"row {row} is in cell {places[row].floor().tolist()}; cells must be finite and fit {bits} bits"
        )
    return [math.floor(bound) for bound in low], [math.floor(bound) for bound in high]


def _merged(features: Tensor, index: Tensor, inverse: Tensor, reduce: str) -> Tensor:
    """From each row's first point, and each point's row."""
    if reduce == "first":
        return take_rows(features, index)
    return reduce_rows(features, segments_of(inverse, len(index)), reduce)


@eager_only
def sparse_quantize(
    points: Any,
    features: Any = None,
    *,
    quantization_size: Lengths,
    reduce: str = "first",
    return_index: bool = False,
    return_inverse: bool = False,
) -> tuple[Any, ...]:
    """The distinct cells `floor(points / quantization_size)`, in ascending order, and their features.

    Args:
        points: [N, ndim], a tensor or an array. A point that is not finite is an error.
        features: [N, ...], or None.
        quantization_size: The size of a cell, on all axes or on each.
        reduce: How a cell's points make its features: 'first', 'mean', 'max' or 'sum'.

    Returns:
        int32 cells [M, ndim], which may be negative, and features [M, ...] or None. Then, if asked for, each cell's
        first point [M] and each point's cell [N], as int64 row numbers.
    """
    check_reduction(reduce)
    points = _points(points)
    features = None if features is None else _features_of(points, features)
    places = _in_cells(points.detach(), _lengths(quantization_size, points.shape[1]))
    low, high = _bounds(places, 32)
    shape = [b - a + 1 for a, b in zip(low, high, strict=True)]
    if max(shape) <= 2**30 and math.prod(shape) < 2**63:
        indices = _C.place_points(places, [len(places)], low)[1]
        sites, firsts = distinct_sites(indices, shape, 1)
        index, inverse = firsts.table()[0], _C.find_rows(sites.native, indices)
    else:  # no grid holds them
        cells, inverse = places.floor().int().unique(dim=0, return_inverse=True)
        inverse = inverse.int()
        index = segments_of(inverse, len(cells)).first_rows()
    features = None if features is None else _merged(features, index, inverse, reduce)
    maps = [rows.long() for rows, is_wanted in ((index, return_index), (inverse, return_inverse)) if is_wanted]
    return take_rows(places, index).floor().int(), features, *maps


@eager_only
def batched_coordinates(coordinates: Sequence[Any]) -> Tensor:
    """[rows, 1 + ndim] from one [rows, ndim] for each sample: the sample's number, then its coordinates.

    Integers give int32, as `indices` are. Floating point gives float64, as `positions` are.
    """
    parts = _samples_of(coordinates, "coordinates")
    if any(part.is_floating_point() for part in parts):
        return _batched([part.double() for part in parts], "coordinates")
    batch = _batched([part.long() for part in parts], "coordinates")
    _bounds(batch[:, 1:], 32)
    return batch.int()


def _collated(field: Sequence[Any], name: str) -> Any:
    if all(value is None for value in field):
        return None
    if all(isinstance(value, Tensor | np.ndarray) and value.ndim > 0 for value in field):
        return _joined([_tensor(value, name) for value in field], name)
    return list(field)


def sparse_collate(samples: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """A `collate_fn` for samples `(cells, features, ...)`, which gives `(indices, features, ...)`.

    Cells go through `batched_coordinates`. Other tensors and arrays are concatenated with their values unchanged, a
    field of None stays None, and any other becomes a list.
    """
    for sample in samples:
        if not isinstance(sample, tuple | list):
            raise TypeError(f"a sample must be a tuple (cells, features, ...), got {type(sample).__name__}")
    lengths = [len(sample) for sample in samples]
    if len(set(lengths)) != 1 or lengths[0] < 2:
        raise ValueError(f"a batch needs samples (cells, features, ...) of one length, got lengths {lengths}")
    cells, features, *others = zip(*samples, strict=True)
    indices = batched_coordinates(cells)
    if any(own is not None for own in features):
        features = tuple(_tensor(own, "the features of every sample") for own in features)
        for own_cells, own_features in zip(cells, features, strict=True):
            if len(own_features) != len(own_cells):
                raise ValueError(f"a sample has {len(own_cells)} cells but {len(own_features)} rows of features")
    return indices, _collated(features, "features"), *(_collated(f, f"fields {i}") for i, f in enumerate(others, 2))


def _grid_around(cells: Tensor, batch_size: int, align: Size) -> tuple[list[int], list[int]]:
    """An origin and a shape that are multiples of `align`, with at least as many free cells on every side."""
    steps = expand_nd(cells.shape[1], align)
    if min(steps) < 1:
        raise ValueError(f"align must be at least 1 on every axis, got {steps}")
    low, high = _bounds(cells, 53)  # what float64 holds exactly
    origin = [(a // step - 1) * step for a, step in zip(low, steps, strict=True)]
    shape = [(b // step + 2) * step - a for a, b, step in zip(origin, high, steps, strict=True)]
    if max(shape) >= 2**31 or batch_size * math.prod(shape) >= 2**63:
        raise ValueError(
            f"the cells reach from {low} to {high}, which is too far: an axis holds fewer than 2^31 cells, and a batch "
            "fewer than 2^63"
        )
    return origin, shape


@eager_only
def tensor_from_cells(
    features: Tensor, indices: Tensor, batch_size: int | None = None, *, align: Size = 64
) -> tuple[SparseConvTensor, list[int]]:
    """A sparse tensor with these rows, whose cells may be negative, and the origin that was subtracted from them.

    Args:
        indices: [rows, 1 + ndim], as `batched_coordinates` and `sparse_collate` give.
        batch_size: By default, one more than the highest sample that has a row.
        align: The origin and the shape are multiples of this, which should be a multiple of the network's total stride.
    """
    check_indices(indices)
    cells = _points(indices[:, 1:], "the cells in indices")
    features = _features_of(cells, features)
    (first,), (last,) = _bounds(indices[:, :1], 32)
    batch_size = last + 1 if batch_size is None else operator.index(batch_size)
    if first < 0 or last >= batch_size:
        raise ValueError(f"indices hold samples {first} to {last}, outside a batch of {batch_size}")
    origin, shape = _grid_around(cells, batch_size, align)
    shifted = indices - torch.tensor([0, *origin], device=indices.device)
    return SparseConvTensor(features, shifted.int(), shape, batch_size), origin


def _clouds_in_cells(clouds: list[Tensor], lengths: list[float]) -> Tensor:
    """All their points, each cloud divided in its own precision."""
    if any(cloud.shape[1] != len(lengths) for cloud in clouds):
        raise ValueError(f"points must be [N, {len(lengths)}], got {[list(cloud.shape) for cloud in clouds]}")
    if all(cloud.is_floating_point() and cloud.dtype is clouds[0].dtype for cloud in clouds):
        places = _in_cells(_joined(clouds, "points"), lengths)
    else:
        places = _joined([_in_cells(cloud, lengths).double() for cloud in clouds], "points")
    check_rows("points", places)
    return places


def _placed(places: Tensor, clouds: list[Tensor], origin: list[int]) -> tuple[Tensor, Tensor]:
    """Each point's position, and the indices of the site that holds it."""
    positions, indices = _C.place_points(places, list(accumulate(map(len, clouds))), origin)
    if needs_gradient(places):
        positions = positions + torch.nn.functional.pad(places - places.detach(), (1, 0))
    return positions, indices


@dataclass(frozen=True, eq=False)
class Placement:
    """Where `tensor_from_points` put the points, which are numbered through all clouds in turn.

    Attributes:
        quantization_size: The size of a cell on each axis.
        origin: The cell that became site 0.
        index: int64 [rows]: each row's first point.
        inverse: int64 [points]: each point's row.
        positions: float64 [points, 1 + ndim]: the sample, then `point / quantization_size - origin`.
    """

    quantization_size: list[float]
    origin: list[int]
    index: Tensor
    inverse: Tensor
    positions: Tensor

    @eager_only
    def locate(self, points: Sequence[Any]) -> Tensor:
        """The positions of other points, given as one [N, ndim] for each sample."""
        clouds = _samples_of(points, "points")
        places = _clouds_in_cells(clouds, self.quantization_size)
        _bounds(places, 53)
        return _placed(places, clouds, self.origin)[0]


@eager_only
def tensor_from_points(
    points: Sequence[Any],
    features: Sequence[Any] | None = None,
    *,
    quantization_size: Lengths,
    reduce: str = "mean",
    align: Size = 64,
) -> tuple[SparseConvTensor, Placement]:
    """A batch of point clouds as a sparse tensor with ascending rows, and the way back to the points.

    Args:
        points: One [N, ndim] for each sample. The tensor's axes are in the order of these columns.
        features: One [N, channels] for each sample. Without them every row has the one feature 1.
        quantization_size: The size of a cell, on all axes or on each.
        reduce: How a cell's points make its features: 'first', 'mean', 'max' or 'sum'.
        align: The origin and the shape are multiples of this, which should be a multiple of the network's total stride.
            Strided layers then group the same cells, wherever the clouds begin.
    """
    check_reduction(reduce)
    clouds = _samples_of(points, "points")
    joined = None
    if features is not None:
        if not isinstance(features, Sequence) or len(features) != len(clouds):
            raise ValueError(f"features must be a list with an entry for each of the {len(clouds)} clouds")
        joined = _joined([_features_of(*sample) for sample in zip(clouds, features, strict=True)], "features")
        if joined.dim() != 2:
            raise ValueError(f"features must be [N, channels], but together they are {list(joined.shape)}")
    lengths = _lengths(quantization_size, clouds[0].shape[1])
    places = _clouds_in_cells(clouds, lengths)
    origin, shape = _grid_around(places, len(clouds), align)
    positions, indices = _placed(places, clouds, origin)
    sites, firsts = distinct_sites(indices, shape, len(clouds))
    index, inverse = firsts.table()[0], _C.find_rows(sites.native, indices)
    merged = (
        torch.ones(len(index), 1, device=index.device) if joined is None else _merged(joined, index, inverse, reduce)
    )
    x = SparseConvTensor(merged, indices[:0], shape, len(clouds))
    x._move_to(sites)  # so that the first layer finds them indexed
    return x, Placement(lengths, origin, index.long(), inverse.long(), positions)
