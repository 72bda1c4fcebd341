"""Arrays as the `Point2Voxel` classes of `spconv.utils` take and give them."""

from typing import Any

from numpy.typing import NDArray

from cumm.tensorview import gemm
from spconv.pytorch._toolbox.cells import from_array
from spconv.utils._point2voxel import TensorView as Tensor

__all__ = ["Tensor", "from_numpy", "gemm"]


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A tensor of the array's shape. It shares the memory of an array that is contiguous and writable."""
    return Tensor(from_array(array, "the values"))
