"""From points to distinct cells."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from MinkowskiEngine.utils.collation import _tensor
from spconv.pytorch._interop.lattice import as_int32, lattice_of


def _words(arr: NDArray[Any]) -> NDArray[np.uint64]:
    if arr.ndim != 2:
        raise ValueError(f"expected a matrix, got {list(arr.shape)}")
    return arr.astype(np.int64).view(np.uint64)


def fnv_hash_vec(arr: NDArray[Any]) -> NDArray[np.uint64]:
    """The 64-bit FNV-1 hash of each row, with each value taken whole."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in _words(arr).T:
        hashes = (hashes * np.uint64(0x100000001B3)) ^ column
    return hashes


def ravel_hash_vec(arr: NDArray[Any]) -> NDArray[np.uint64]:
    """Each row's position, with the last column fastest, in the smallest box that holds them all."""
    keys = np.zeros(len(arr), np.uint64)
    for column in _words(arr - arr.min(0)).T if len(arr) else ():
        keys = keys * (column.max() + np.uint64(1)) + column
    return keys


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """The distinct cells of `coordinates` [points, D], in order of first appearance.

    Returns the int32 cells, then as far as given or asked for: the features and labels of each cell's first point,
    that point's row, and each point's cell. One result comes bare. A cell whose labels disagree gets `ignore_label`.

    Features keep their kind of array. Cells and maps are tensors on `device`, unless NumPy points come with labels.
    Without labels, `return_maps_only` gives just the rows, and each point's cell if that is asked for.
    """
    points = _tensor(coordinates)
    if points.dim() != 2:
        raise ValueError(f"coordinates must be a matrix, not {list(points.shape)}")
    for name, values in ("features", features), ("labels", labels):
        if values is not None and len(values) != len(points):
            raise ValueError(f"{name} have {len(values)} rows, but coordinates have {len(points)}")
    cells = as_int32(points if quantization_size is None else _scaled(coordinates, quantization_size)).to(device)
    _, index, inverse = lattice_of(pad(cells, (1, 0)), (1,) * cells.shape[1]).merged()
    if return_maps_only and labels is None:
        return (index, inverse) if return_inverse else index

    def like(array: Any, tensor: Tensor) -> Any:
        return tensor.to(array.device) if isinstance(array, Tensor) else tensor.cpu().numpy()

    maps = [index] * bool(return_index) + [inverse] * bool(return_inverse)
    results = [cells[index]] if features is None else [cells[index], features[like(features, index)]]
    if labels is not None:
        first = labels[like(labels, index)]
        differs = _tensor(first[like(labels, inverse)] != labels).to(device)
        disputed = inverse[differs.flatten(1).any(1) if differs.dim() > 1 else differs]
        first = _signed(first, ignore_label)
        first[like(labels, disputed)] = ignore_label
        results.append(first)
        if not isinstance(coordinates, Tensor):
            results[0], maps = like(coordinates, results[0]), [like(coordinates, part) for part in maps]
    return results[0] if len(results + maps) == 1 else tuple(results + maps)


def _scaled(coordinates: Any, size: Any) -> Tensor:
    """Divided by the library that the points came in, so that points on a cell's edge fall as they did."""
    sizes = np.asarray(size.cpu() if isinstance(size, Tensor) else size)
    if sizes.shape not in ((), (coordinates.shape[1],)) or not (sizes > 0).all():
        raise ValueError(f"quantization_size must be 1 or {coordinates.shape[1]} positive numbers, got {size}")
    if sizes.ndim == 0:
        return _tensor(coordinates if sizes == 1 else coordinates / sizes.item())
    if isinstance(coordinates, Tensor):
        return coordinates / torch.tensor(sizes, dtype=torch.float32, device=coordinates.device)
    return _tensor(coordinates / sizes)


def _signed(labels: Any, ignore_label: int) -> Any:
    """In a dtype that holds `ignore_label`."""
    if isinstance(labels, Tensor):
        return labels if labels.element_size() >= 4 else labels.int()
    return labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(ignore_label)))
