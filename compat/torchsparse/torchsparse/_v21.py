"""What differs in the interface of 2.1: coordinates are sample, x, y, z, in the level's own cells."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch._interop.engine import Groups
from spconv.pytorch._interop.features import Features
from spconv.pytorch._interop.lattice import Lattice, as_int32, lattice_of
from spconv.pytorch._interop.taps import Axes, Run, Taps, taps_of
from torchsparse._convolution import ONES, Convolution, KernelMap, Level, level_of
from torchsparse.nn.utils import _in_kernel_order, _taps, fapply
from torchsparse.tensor import SparseTensor
from torchsparse.utils import make_ntuple


class Config(dict[str, Any]):
    """Settings, as items or attributes. Only `kmap_mode` and `downsample_mode` change results; the rest tune."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _default_config(conv_mode: int = 0, training: bool = False) -> Config:
    return Config(kmap_mode="hashmap_on_the_fly", downsample_mode="spconv")


_settings = SimpleNamespace(config=None)


def _set_global_config(config: Config | None = None) -> None:
    _settings.config = config


def _change(**settings: str) -> None:
    _set_global_config(Config(_settings.config or _default_config(), **settings))


conv_config = SimpleNamespace(
    get_default_conv_config=_default_config,
    get_global_conv_config=lambda: _settings.config,
    set_global_conv_config=_set_global_config,
    clear_global_conv_config=_set_global_config,
)


def set_kmap_mode(kmap_mode: str) -> None:
    """ "hashmap", or the default, "hashmap_on_the_fly"."""
    _change(kmap_mode=kmap_mode)


def set_downsample_mode(downsample_mode: str) -> None:
    """ "minkowski", which needs the kmap_mode "hashmap", or the default, "spconv"."""
    _change(downsample_mode=downsample_mode)


def set_conv_mode(conv_mode: int) -> None:
    """Chooses among the original's kernels, and changes nothing."""


class Convolution21(Convolution):
    def __init__(
        self,
        kernel_size: int | Axes,
        stride: int | Axes = 1,
        padding: int | Axes = 0,
        dilation: int | Axes = 1,
        transposed: bool = False,
        generative: bool = False,
        config: Config | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, transposed)
        if generative and not transposed:
            raise ValueError("generative=True needs transposed=True")
        given = zip(self.size, self.stride, make_ntuple(padding, 3), strict=True)
        self.padding = tuple(k // 2 if k % 2 and s == 1 else p for k, s, p in given)
        self.generative, self.config = generative, config

    def modes(self) -> tuple[bool, bool]:
        """Whether the kmap_mode is "hashmap", and whether the sites of a strided layer are the inputs' parents."""
        config = {**_default_config(), **(self.config or _settings.config or {})}
        modes = config["kmap_mode"], config["downsample_mode"]
        if modes[0] not in ("hashmap", "hashmap_on_the_fly") or modes[1] not in ("spconv", "minkowski"):
            raise NotImplementedError(f"kmap_mode={modes[0]!r} with downsample_mode={modes[1]!r} is not supported")
        return modes[0] == "hashmap", modes == ("hashmap", "minkowski")

    def taps(self) -> Taps:
        is_hashmap, to_parents = self.modes()
        centred = _taps(self.size, ONES)
        if not self.is_strided:
            if any(p for k, p in zip(self.size, self.padding, strict=True) if k % 2 == 0):
                raise NotImplementedError("padding is not supported with an even kernel_size and stride 1")
            if is_hashmap:
                return centred
        padded = taps_of(Run(-p, 1, k) for k, p in zip(self.size, self.padding, strict=True))
        if to_parents and padded is not centred:
            raise NotImplementedError(
                'downsample_mode="minkowski" is supported only with padding (kernel_size - 1) // 2'
            )
        return padded

    def may_reuse(self, kmap: KernelMap) -> bool:
        return kmap.taps is self.taps() and super().may_reuse(kmap)

    def new_map(self, x: SparseTensor, fine: Level) -> KernelMap:
        taps, lattice = self.taps(), fine.lattice
        if not self.is_strided:
            return KernelMap(fine, fine, lattice, taps)
        last = [size - 1 for size in fine.range[1:]] if fine.range else lattice.highest
        sizes = zip(last, self.size, self.stride, self.padding, strict=True)
        ends = [(at + 2 * p - (k - 1)) // s + 1 for at, k, s, p in sizes]
        to_parents = self.modes()[1]
        readers = lattice.parents(self.stride) if to_parents else lattice.readers(taps, self.stride)
        coords = readers.coordinates()
        coords[:, 1:] //= coords.new_tensor(self.stride)
        if not to_parents:
            inside = ((coords[:, 1:] >= 0) & (coords[:, 1:] < coords.new_tensor(ends))).all(1).nonzero()[:, 0]
            readers, coords = readers.select(inside), coords[inside]
        coarse = Level(coords, lattice_of(coords, ONES), fine.range and (fine.range[0], *ends))
        return KernelMap(fine, coarse, readers, taps)

    def way_up(self, x: SparseTensor) -> tuple[Axes, Level, KernelMap]:
        if not self.generative:
            return super().way_up(x)
        if not self.modes()[0]:
            raise ValueError('generative=True needs the kmap_mode "hashmap"')
        stride, coarse, taps = self.finer_stride(x), level_of(x), _taps(self.size, ONES)
        places = coarse.lattice.coordinates().long()
        places *= places.new_tensor([1, *self.stride])
        children = (places[:, None] + taps.offsets(places.device)).flatten(0, 1).clamp_(min=0)
        sizes = coarse.range and tuple(size * s for size, s in zip(coarse.range, (1, *self.stride), strict=True))
        if sizes:
            children = children.minimum(children.new_tensor(sizes) - 1)
        lattice = lattice_of(as_int32(children), ONES).ascending()
        fine = x.kmaps[stride] = Level(lattice.coordinates(), lattice, sizes)
        x.cmaps[stride] = fine.coords
        # Each new site reads site + offset, so each input is read from the opposite offsets, in the same order.
        opposite = taps_of(Run(-run.start, -run.step, run.size) for run in taps.boxes[0])
        return stride, fine, KernelMap(fine, coarse, lattice_of(as_int32(places), self.stride), opposite)


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum, on every site that either has, ascending."""
    coords = as_int32(torch.cat([a.coords, b.coords]))
    lattice = lattice_of(coords, ONES).ascending()
    sums = Groups(lattice.find(coords)[0], lattice.rows).reduce(torch.cat([a.feats, b.feats]), "sum")
    out = a._with(Features(sums))
    out.coords = lattice.coordinates()
    return out


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


class GPUHashTable:
    """Finds rows by their coordinates, which here are x, y, z, sample. It works on the CPU too.

    `keys` and `vals` are the original's memory, and are left as they are.
    """

    def __init__(self, keys: Tensor, vals: Tensor) -> None:
        self._sites: Lattice | None = None

    def insert_coords(self, coords: Tensor) -> None:
        if self._sites is not None:
            raise NotImplementedError("a second insert_coords into one table is not supported")
        self._sites = lattice_of(_sample_first(coords), ONES)

    def lookup_coords(self, coords: Tensor, kernel_sizes: Any, strides: Any, kernel_volume: int) -> Tensor:
        """int32 [rows, taps]: one more than the first row at each of `get_kernel_offsets`, or 0."""
        if self._sites is None:
            raise ValueError("lookup_coords needs an earlier insert_coords")
        if make_ntuple(strides, 3) != ONES:
            raise NotImplementedError("strides other than 1 are not supported")
        sizes = make_ntuple(kernel_sizes, 3)
        if (taps := _taps(sizes, ONES)).count != kernel_volume:
            raise ValueError(f"kernel_volume is {kernel_volume}, but kernel_sizes {sizes} have {taps.count} taps")
        return (_in_kernel_order(self._sites.find(_sample_first(coords), taps), sizes) + 1).t().contiguous()


def _sample_first(coords: Tensor) -> Tensor:
    if coords.dim() != 2 or coords.shape[1] != 4:
        raise ValueError(f"coords must be [rows, 4], three axes and the sample, not {list(coords.shape)}")
    return as_int32(coords).roll(1, 1)


class SiLU(nn.SiLU):
    """PyTorch's, on the features."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return fapply(input, super().forward)


class InstanceNorm(nn.InstanceNorm1d):
    """PyTorch's on the features as they lie, which normalises each row across its channels."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return fapply(input, super().forward)
