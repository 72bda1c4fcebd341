"""What convolutions and pools share: a kernel, and the rules by which it finds its output sites."""

from __future__ import annotations

import operator

from torch import Tensor

from MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase, Size, check_dimension
from MinkowskiEngine.MinkowskiCoordinateManager import CoordinateMapKey
from MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from MinkowskiEngine.MinkowskiTensor import check_tensor
from spconv._native import _C
from spconv.pytorch._interop.taps import Axes, Taps
from spconv.pytorch._sparse.sites import Forecast

Target = SparseTensor | CoordinateMapKey | Tensor | None


class WindowedLayer(MinkowskiModuleBase):
    def __init__(
        self,
        sizes: tuple[Size, Size, Size],
        kernel_generator: KernelGenerator | None,
        dimension: int | None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
    ) -> None:
        super().__init__()
        self.dimension = check_dimension(dimension)
        kernel = kernel_generator or KernelGenerator(*sizes, dimension=self.dimension)
        if kernel.dimension != dimension:
            raise ValueError(f"the layer has dimension={dimension}, but its kernel_generator has {kernel.dimension}")
        self.kernel_generator = kernel
        self.is_transpose = is_transpose
        self._expands = expand_coordinates or kernel.expand_coordinates
        self._keeps_sites = not (is_transpose or self._expands or kernel._is_strided)
        self._forecast = Forecast()

    def extra_repr(self) -> str:
        kernel = self.kernel_generator
        return f"kernel_size={kernel.kernel_size}, stride={kernel.kernel_stride}, dilation={kernel.kernel_dilation}"

    def _route(self, x: SparseTensor, target: Target) -> tuple[CoordinateMapKey, _C.Rulebook]:
        """The output's key, and the rulebook from the finer side to the coarser."""
        key = self._output_key(x, target)
        other, kernel = x._manager._lattices[key], self.kernel_generator
        if self.is_transpose:
            return key, other.rulebook(x._rows, kernel._taps(key.stride))
        return key, x._rows.rulebook(other, kernel._taps(x._key.stride), self._forecast)

    def _output_key(self, x: SparseTensor, target: Target) -> CoordinateMapKey:
        check_tensor(self, x, SparseTensor)
        manager, key, kernel = x._manager, x._key, self.kernel_generator
        if self.dimension != manager.D:
            raise ValueError(f"the layer has dimension={self.dimension}, but the tensor has {manager.D} spatial axes")
        if target is not None:
            return self._key_of(x, target)
        if self.is_transpose:
            finer = CoordinateMapKey(self._output_stride(key))
            if finer in manager._lattices and not self._expands:
                return finer
            return manager._expanded(key, self._new_sites(finer.stride), finer.stride)
        if self._expands:
            return manager._expanded(key, self._new_sites(key.stride), self._output_stride(key))
        return manager._strided(key, kernel._stride, self._forecast) if kernel._is_strided else key

    def _new_sites(self, finer_stride: Axes) -> Taps:
        """Their offsets from an input site."""
        return self.kernel_generator._taps(finer_stride)

    def _output_stride(self, key: CoordinateMapKey) -> Axes:
        stride = self.kernel_generator._stride
        if not self.is_transpose:
            return tuple(map(operator.mul, key.stride, stride))
        if not all(key.stride) or any(map(operator.mod, key.stride, stride)):
            raise ValueError(
                f"a transposed layer's stride {list(stride)} must divide the tensor stride {list(key.stride)}"
            )
        return tuple(map(operator.floordiv, key.stride, stride))

    def _key_of(self, x: SparseTensor, target: Target) -> CoordinateMapKey:
        if isinstance(target, SparseTensor):
            x._check_manager(target)
            return target._key
        if isinstance(target, CoordinateMapKey):
            x._manager._lattice(target)
            return target
        if not isinstance(target, Tensor):
            raise TypeError(f"coordinates must be a SparseTensor, a key or a torch.Tensor, not {type(target).__name__}")
        return x._manager._insert(target.to(x.device), self._output_stride(x._key), None)[0]
