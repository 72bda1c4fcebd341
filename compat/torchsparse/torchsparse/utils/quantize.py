"""From points to distinct cells, in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from spconv.pytorch._interop.lattice import as_int32, lattice_of

__all__ = ["sparse_quantize"]


def sparse_quantize(
    coords: NDArray[Any], voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct int32 cells of `coords` [points, 3], ascending; if asked, their first points and each point's."""
    coords, sizes = np.asarray(coords), np.asarray(voxel_size, np.float64)
    if coords.ndim != 2 or coords.shape[1] != 3:
        raise ValueError(f"coords must be [points, 3], not {list(coords.shape)}")
    if sizes.shape not in ((), (3,)) or not (sizes > 0).all():
        raise ValueError(f"voxel_size must be 1 or 3 positive numbers, got {voxel_size}")
    cells = pad(as_int32(torch.from_numpy(coords.astype(np.float64) / sizes)), (1, 0))
    points = lattice_of(cells, (1, 1, 1))
    distinct = points.ascending()
    results = [distinct.coordinates()[:, 1:].contiguous()]
    if return_index:
        results.append(points.find(distinct.coordinates())[0].long())
    if return_inverse:
        results.append(distinct.find(cells)[0].long())
    return results[0].numpy() if len(results) == 1 else [result.numpy() for result in results]
