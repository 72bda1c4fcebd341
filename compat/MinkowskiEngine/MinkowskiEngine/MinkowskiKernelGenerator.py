"""The shape of a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from MinkowskiEngine.MinkowskiCommon import RegionType, Size, check_dimension, positive_sizes
from spconv.pytorch._interop.taps import Axes, Run, Taps, taps_of


def _taps(is_cross: bool, sizes: Axes, dilation: Axes, tensor_stride: Axes) -> Taps:
    if len(tensor_stride) != len(sizes):
        raise ValueError(f"the layer has dimension={len(sizes)}, but the tensor has {len(tensor_stride)} spatial axes")
    steps = [d * max(s, 1) for d, s in zip(dilation, tensor_stride, strict=True)]
    if not is_cross:
        return taps_of(Run(-(k // 2) * step if k % 2 else 0, step, k) for k, step in zip(sizes, steps, strict=True))
    centre = [Run(0, 1, 1)] * len(sizes)
    arms = [
        [*centre[:axis], Run(start * step, step, k // 2), *centre[axis + 1 :]]
        for axis, (k, step) in enumerate(zip(sizes, steps, strict=True))
        for start in (1, -(k // 2))
        if k > 1
    ]
    return taps_of(centre, *arms)


class KernelGenerator:
    """A cube of taps, or a cross. A layer that is given one takes its sizes from it.

    In a cube the first axis is fastest; an odd size is centred, and an even one covers 0 to k - 1. A cross is the
    centre, then for each axis 1 to r and -r to -1.
    """

    def __init__(
        self,
        kernel_size: Size = -1,
        stride: Size = 1,
        dilation: Size = 1,
        is_transpose: bool = False,
        region_type: int = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[int] | None = None,
        dimension: int = -1,
    ) -> None:
        self.dimension = check_dimension(dimension)
        self.region_type = RegionType(region_type)
        if self.region_type is RegionType.CUSTOM:
            raise NotImplementedError("region_type=CUSTOM is not supported")
        if region_offsets is not None and len(region_offsets):
            raise NotImplementedError("region_offsets is not supported")
        if axis_types is not None and any(kind != self.region_type for kind in axis_types):
            raise NotImplementedError("axis_types that differ from region_type are not supported")
        sizes = positive_sizes("kernel_size", kernel_size, dimension)
        self._stride = positive_sizes("stride", stride, dimension)
        dilation = positive_sizes("dilation", dilation, dimension)
        is_cross = self.region_type is RegionType.HYPER_CROSS
        if is_cross and not all(k % 2 for k in sizes):
            raise ValueError(f"a HYPER_CROSS needs an odd kernel_size on every axis, got {list(sizes)}")
        self.kernel_volume = 1 + sum(k - 1 for k in sizes) if is_cross else math.prod(sizes)
        self.is_transpose, self.expand_coordinates = is_transpose, expand_coordinates
        self.region_offsets, self.axis_types = region_offsets, axis_types
        self._shape = is_cross, sizes, dilation
        self._box = (self.kernel_volume,) if is_cross else sizes  # that the taps fill, first axis fastest
        self._is_strided = max(self._stride) > 1
        self._taps_by_stride: dict[Axes, Taps] = {}

    @property
    def kernel_size(self) -> list[int]:
        return list(self._shape[1])

    @property
    def kernel_stride(self) -> list[int]:
        return list(self._stride)

    @property
    def kernel_dilation(self) -> list[int]:
        return list(self._shape[2])

    def _taps(self, finer_stride: Axes) -> Taps:
        taps = self._taps_by_stride.get(finer_stride)
        if taps is None:
            taps = self._taps_by_stride[finer_stride] = _taps(*self._shape, finer_stride)
        return taps

    def __repr__(self) -> str:
        sizes = f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"
        return f"KernelGenerator({sizes}, region_type={self.region_type.name})"
