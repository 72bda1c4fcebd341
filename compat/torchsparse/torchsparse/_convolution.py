"""Convolution, and what it keeps in a tensor's `kmaps`."""

from __future__ import annotations

import operator
from typing import NamedTuple

from torch import Tensor

from spconv.pytorch._interop import engine
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.lattice import Lattice, as_int32, lattice_of, rounded
from spconv.pytorch._interop.taps import Axes, Taps
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.sites import Forecast
from torchsparse import _interface
from torchsparse.nn.utils import _box, _taps
from torchsparse.tensor import SparseTensor, check_tensor
from torchsparse.utils import make_ntuple

ONES = (1, 1, 1)


class Level:
    """A `coords` tensor, which the program may edit, and the sites that it held."""

    def __init__(self, coords: Tensor, lattice: Lattice, range: Axes | None = None) -> None:
        self.coords, self.lattice, self.range = coords, lattice, range
        self.version = engine.version(coords)

    def describes(self, x: SparseTensor) -> bool:
        return x.coords is self.coords and engine.version(x.coords) == self.version and x._range == self.range


class KernelMap(NamedTuple):
    """`readers` reads `fine` at the taps, and has the rows of `coarse`."""

    fine: Level
    coarse: Level
    readers: Lattice
    taps: Taps


def level_of(x: SparseTensor) -> Level:
    level: Level | None = x.kmaps.get(x.stride)
    if level is None or not level.describes(x):
        coords = x.coords
        if not isinstance(coords, Tensor) or coords.is_floating_point():
            raise TypeError(f"coords must be a torch.Tensor of integers, not {getattr(coords, 'dtype', type(coords))}")
        if coords.dim() != 2 or coords.shape[1] != 4:
            raise ValueError(f"coords must be [rows, 4], three axes and the sample, not {list(coords.shape)}")
        given = as_int32(coords)
        lattice = lattice_of(given, ONES) if _interface.IS_2_1 else lattice_of(given.roll(1, 1), x.stride)
        level = x.kmaps[x.stride] = Level(coords, lattice, x._range)
        x.cmaps.setdefault(x.stride, coords)
    return level


def downsampled(fine: Lattice, size: Axes, stride: Axes, tensor_stride: Axes, forecast: Forecast | None) -> Lattice:
    """The sites of a strided layer, ascending."""
    coarse = tuple(map(operator.mul, tensor_stride, stride))
    if all(s in (1, k) for s, k in zip(stride, size, strict=True)):
        if all(low >= 0 or step == 1 for low, step in zip(fine.lowest, coarse, strict=True)):
            return fine.parents(coarse, forecast)
        return lattice_of(rounded(fine.coordinates(), coarse, "trunc"), coarse).ascending()
    reached = fine.readers(_taps(size, tensor_stride).mirrored(), coarse, forecast)
    if all(map(operator.ge, reached.lowest, fine.lowest)):
        return reached
    coordinates = reached.coordinates()[:, 1:]
    return reached.select((coordinates >= coordinates.new_tensor(fine.lowest)).all(1).nonzero()[:, 0])


class Convolution:
    """A layer's sizes, and how it runs."""

    def __init__(
        self, size: int | Axes, stride: int | Axes, dilation: int | Axes = 1, transposed: bool = False
    ) -> None:
        sizes = {"kernel_size": size, "stride": stride, "dilation": dilation}
        self.size, self.stride, self.dilation = self.sizes = tuple(make_ntuple(value, 3) for value in sizes.values())
        for name, value in zip(sizes, self.sizes, strict=True):
            if min(value) < 1:
                raise ValueError(f"{name} must be positive on every axis, got {value}")
        self.transposed = transposed
        self.is_pointwise = self.size == self.stride == ONES
        self.is_strided = self.stride != ONES
        self.box = _box(self.size)
        self.forecast = Forecast()

    @eager_only
    def run(self, x: SparseTensor, kernel: Tensor, bias: Tensor | None) -> SparseTensor:
        check_tensor("conv3d", x)
        if self.is_pointwise:
            x.cmaps.setdefault(x.stride, x.coords)
            matrix = kernel.squeeze(0) if kernel.dim() == 3 else kernel
            return x._with(x._values.multiplied(matrix, bias, lambda: level_of(x).lattice.identity()))
        stride, level, kmap = self.way_up(x) if self.transposed else self.way_down(x)
        fine, readers, taps = kmap.fine.lattice, kmap.readers, kmap.taps
        rulebook = fine.rulebook(readers, taps, self.forecast)
        out = x._with(x._values.convolved(kernel, self.box, bias, rulebook, self.transposed))
        if readers is not fine or self.transposed:
            out.coords, out.stride, out._range = level.coords, stride, level.range
        elif fine.has_duplicates and not fine.serves_every_row(taps):
            out._features = Features(engine.Groups(fine.first_rows(), fine.rows).spread(out._values.read()))
        return out

    def way_down(self, x: SparseTensor) -> tuple[Axes, Level, KernelMap]:
        """The output's stride and level, and the map that leads there."""
        key = x.stride, self.sizes
        kmap: KernelMap | None = x.kmaps.get(key)
        stride = tuple(map(operator.mul, x.stride, self.stride)) if self.is_strided else x.stride
        if kmap is None or not kmap.fine.describes(x) or not self.may_reuse(kmap):
            kmap = x.kmaps[key] = self.new_map(x, level_of(x))
            x.kmaps[stride] = kmap.coarse
            x.cmaps.setdefault(stride, kmap.coarse.coords)
        return stride, kmap.coarse, kmap

    def may_reuse(self, kmap: KernelMap) -> bool:
        return kmap.coarse is kmap.fine or engine.version(kmap.coarse.coords) == kmap.coarse.version

    def new_map(self, x: SparseTensor, fine: Level) -> KernelMap:
        taps = _taps(self.size, x.stride)
        if not self.is_strided:
            return KernelMap(fine, fine, fine.lattice, taps)
        if self.size == ONES:  # a shortcut, which must have the rows of the branch that it is added to
            for key, known in x.kmaps.items():
                if (
                    isinstance(known, KernelMap)
                    and known.fine is fine
                    and key[1][1] == self.stride
                    and self.may_reuse(known)
                ):
                    return known._replace(taps=taps)
        lattice = downsampled(fine.lattice, self.size, self.stride, x.stride, self.forecast)
        return KernelMap(fine, Level(lattice.coordinates(sample_last=True), lattice), lattice, taps)

    def way_up(self, x: SparseTensor) -> tuple[Axes, Level, KernelMap]:
        stride = self.finer_stride(x)
        kmap: KernelMap | None = x.kmaps.get((stride, self.sizes))
        if kmap is None:
            raise ValueError(
                f"a transposed layer needs an earlier layer from stride {stride} with its kernel_size {self.size}, "
                f"stride {self.stride} and dilation {self.dilation}. A rebuilt tensor needs the kmaps of its source."
            )
        if x.coords is not kmap.coarse.coords and len(x.coords) != kmap.readers.rows:
            raise ValueError(
                f"the layer that went down gave {kmap.readers.rows} rows, but the input has {len(x.coords)}"
            )
        return stride, kmap.fine, kmap

    def finer_stride(self, x: SparseTensor) -> Axes:
        if any(map(operator.mod, x.stride, self.stride)):
            raise ValueError(f"a transposed layer's stride {self.stride} must divide the tensor's stride {x.stride}")
        return tuple(map(operator.floordiv, x.stride, self.stride))
