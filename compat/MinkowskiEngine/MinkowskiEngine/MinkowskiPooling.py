"""Pooling over windows and over whole samples."""

from __future__ import annotations

from enum import Enum
from typing import ClassVar

from MinkowskiEngine._windowed import Target, WindowedLayer
from MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase, Size
from MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, on_key
from MinkowskiEngine.MinkowskiTensor import Tensor, check_tensor
from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.taps import Axes, Run, Taps, children, taps_of
from spconv.pytorch._ops.eager_only import eager_only

_GLOBAL = [
    f"GLOBAL_{kind}_POOLING_{way}" for way in ("DEFAULT", "KERNEL", "PYTORCH_INDEX") for kind in ("SUM", "AVG", "MAX")
]
PoolingMode = Enum("PoolingMode", [f"LOCAL_{kind}_POOLING" for kind in ("SUM", "AVG", "MAX")] + _GLOBAL, start=0)  # type: ignore[misc]
_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "max"}
_MAX_CHILDREN = 64  # a table for more would be mostly holes


class MinkowskiPoolingBase(WindowedLayer):
    """Where the kernel equals the stride, each input goes to the site that it rounds down to. An empty window is 0."""

    _reduce: ClassVar[str]

    def __init__(
        self,
        kernel_size: Size = -1,
        stride: Size = 1,
        dilation: Size = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__((kernel_size, stride, dilation), kernel_generator, dimension)

    def _goes_to_parents(self) -> bool:
        return self.kernel_generator.kernel_size == self.kernel_generator.kernel_stride

    @eager_only
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        key = self._output_key(input, coordinates)
        manager, rows, features = input._manager, input._rows, input._values.read()
        if not self._goes_to_parents():
            taps = self.kernel_generator._taps(input._key.stride)
        elif coordinates is not None or (taps := children(rows.unit, key.stride)).count > _MAX_CHILDREN:
            return on_key(Features(manager._cells(rows, key).reduce(features, self._reduce)), manager, key)
        return on_key(Features(engine.pool(features, rows, manager._lattices[key], taps, self._reduce)), manager, key)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    """The sum of each window."""

    _reduce = "sum"


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    """The mean of each window's active sites."""

    _reduce = "mean"


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    """The maximum of each window. Of equal inputs, one gets the gradient."""

    _reduce = "max"


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each finer site gets the sum of the windows that hold it. The sites are those of a transposed convolution."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size,
        dilation: Size = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        WindowedLayer.__init__(
            self, (kernel_size, stride, dilation), kernel_generator, dimension, True, expand_coordinates
        )

    def _new_sites(self, finer_stride: Axes) -> Taps:
        if not self._goes_to_parents():
            return super()._new_sites(finer_stride)
        return taps_of(Run(0, step, k) for step, k in zip(finer_stride, self.kernel_generator.kernel_size, strict=True))

    @eager_only
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        key, manager = self._output_key(input, coordinates), input._manager
        fine = manager._lattices[key]
        if self._goes_to_parents():
            features = manager._cells(fine, input._key).spread(input._values.read())
        else:
            taps = self.kernel_generator._taps(key.stride).mirrored()
            features = engine.pool(input._values.read(), input._rows, fine, taps, "sum")
        return on_key(Features(features), manager, key)


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """A row for each sample, in ascending order, with coordinates and tensor stride 0. By default it is the mean."""

    _kind: ClassVar[str] = "AVG"

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = PoolingMode[f"GLOBAL_{self._kind}_POOLING_DEFAULT"] if mode is None else PoolingMode(mode)
        if self.pooling_mode.name not in _GLOBAL:
            raise ValueError(f"mode must be one of the global pooling modes, not {mode}")

    @eager_only
    def forward(self, input: Tensor, coordinates: Target = None) -> SparseTensor:
        check_tensor(self, input)
        if coordinates is not None:
            raise NotImplementedError("a global pool onto given coordinates is not supported")
        manager, reduce = input._manager, _REDUCTIONS[self.pooling_mode.name.split("_")[1]]
        key = manager.origin()
        return on_key(Features(manager._cells(input._rows, key).reduce(input._values.read(), reduce)), manager, key)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """Each sample's mean."""


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """Each sample's sum."""

    _kind = "SUM"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """Each sample's maximum."""

    _kind = "MAX"
