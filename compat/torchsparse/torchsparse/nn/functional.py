"""Layers as functions, and the functions that point-voxel networks are made of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._interop import engine
from spconv.pytorch._interop.taps import Axes
from spconv.pytorch.hash import HashTable
from torchsparse import _interface
from torchsparse._convolution import Convolution, downsampled, level_of
from torchsparse._v21 import Convolution21
from torchsparse.nn.utils import fapply, get_kernel_offsets
from torchsparse.tensor import SparseTensor, check_tensor

__getattr__ = _interface.names_of_2_1(__name__, "conv_config", "set_conv_mode", "set_downsample_mode", "set_kmap_mode")

_FNV_BASIS, _FNV_PRIME = 0xCBF29CE484222325 - 2**64, 0x100000001B3


def _arguments(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, given the names in their order. The order depends on the interface."""
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        raise TypeError(f"too many arguments by position; after the stride they are {', '.join(names)}")
    for name in kwargs.keys() - set(names):
        if name in ("padding", "generative", "config", "training") and not _interface.IS_2_1:
            raise TypeError(_interface.needs_2_1(f"the argument {name}"))
        raise TypeError(f"unexpected keyword argument {name!r}")
    return dict(zip(names, args, strict=False), **kwargs)


def _convolution(kernel_size: int | Axes, stride: int | Axes, options: dict[str, Any]) -> Convolution:
    return (Convolution21 if _interface.IS_2_1 else Convolution)(kernel_size, stride, **options)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: int | Axes,
    bias: Tensor | None = None,
    stride: int | Axes = 1,
    *args: Any,
    **kwargs: Any,
) -> SparseTensor:
    """As `Conv3d`. The further arguments are `dilation=1, transposed=False`.

    With the interface of 2.1 they are `padding=0, dilation=1, config=None, transposed=False, generative=False,
    training=False`, of which the last changes nothing.
    """
    of_2_1 = "padding", "dilation", "config", "transposed", "generative", "training"
    options = _arguments(of_2_1 if _interface.IS_2_1 else ("dilation", "transposed"), args, kwargs)
    options.pop("training", None)
    return _convolution(kernel_size, stride, options).run(input, weight, bias)


def spdownsample(
    coords: Tensor, stride: int | Axes = 2, kernel_size: int | Axes = 2, tensor_stride: int | Axes = 1
) -> Tensor:
    """The `coords` that a strided layer gives."""
    if _interface.IS_2_1:
        raise NotImplementedError("spdownsample is not supported with the interface of 2.1")
    x, layer = SparseTensor(None, coords, tensor_stride), Convolution(kernel_size, stride)
    return downsampled(level_of(x).lattice, layer.size, layer.stride, x.stride, None).coordinates(sample_last=True)


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    check_tensor("relu", input)
    return input._with(input._values.rectified(inplace))


def leaky_relu(input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True) -> SparseTensor:
    return fapply(input, torch.nn.functional.leaky_relu, negative_slope, inplace)


def _by_sample(taker: str, x: SparseTensor) -> engine.Groups:
    check_tensor(taker, x)
    samples = x._samples()
    low, high = _bounds(samples)
    if low < 0:
        raise ValueError(f"the sample column of the coordinates must not be negative, but holds {low}")
    if len(samples) != len(x._values.read()):
        raise ValueError(f"feats have {len(x._values.read())} rows, but coords have {len(samples)}")
    return engine.Groups(samples, high + 1)


def global_avg_pool(inputs: SparseTensor) -> Tensor:
    """[samples, channels]. A sample without rows gets 0."""
    return _by_sample("global_avg_pool", inputs).reduce(inputs._values.read(), "mean")


def global_max_pool(inputs: SparseTensor) -> Tensor:
    """[samples, channels]. A sample without rows gets 0."""
    return _by_sample("global_max_pool", inputs).reduce(inputs._values.read(), "max")


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """int64 [rows], from int32 [rows, 4]. With `offsets` [taps, 3] for the first three columns, [taps, rows]."""
    for name, values, width in ("coords", coords, 4), ("offsets", offsets, 3):
        if values is not None and values.dtype is not torch.int32:
            raise TypeError(f"{name} must be torch.int32, not {values.dtype}")
        if values is not None and (values.dim() != 2 or values.shape[1] != width):
            raise ValueError(f"{name} must be [rows, {width}], not {list(values.shape)}")
    columns = list(coords.t().long())
    if offsets is not None:
        columns[:3] = [
            column + steps[:, None] for column, steps in zip(columns, offsets.to(coords.device).t(), strict=False)
        ]
    hashes: Any = _FNV_BASIS
    for column in columns:
        hashes = ((column & 0xFFFFFFFF) ^ hashes) * _FNV_PRIME
    folded: Tensor = ((hashes >> 60) & 15) ^ (hashes & (2**60 - 1))
    return folded


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """int64, shaped like `queries`: the first row of `references` that equals each, or -1."""
    table = HashTable(references.device, torch.int64, torch.int64)
    table.insert(references.flip(0), torch.arange(len(references) - 1, -1, -1, device=references.device))
    rows = torch.full((queries.numel(),), -1, device=queries.device)
    return table.query(queries.flatten(), rows)[0].view(queries.shape)


def _bounds(values: Tensor) -> list[int]:
    return torch.stack(values.aminmax()).tolist() if values.numel() else [0, -1]


def _checked_rows(rows: Tensor, count: int) -> Tensor:
    """Waits for the device, because a row out of range would end the CUDA context."""
    if rows.is_floating_point():
        raise TypeError(f"coords must hold row numbers, but are {rows.dtype}")
    low, high = _bounds(rows)
    if low < -1 or high >= count:
        raise ValueError(f"coords must hold -1 or one of {count} rows, but run from {low} to {high}")
    return rows.long()


def spcount(coords: Tensor, num: int) -> Tensor:
    """int32 [num]: how often each row occurs in `coords`, where -1 stands for none."""
    rows = _checked_rows(coords, int(num)).flatten() + 1
    counts = torch.zeros(int(num) + 1, dtype=torch.int32, device=rows.device)
    return counts.index_add_(0, rows, torch.ones_like(rows, dtype=torch.int32))[1:]


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """[voxels, channels]: the sum of the points whose `coords` name each voxel, divided by its `counts`."""
    if feats.dim() != 2 or coords.shape != feats.shape[:1]:
        raise ValueError(f"expected feats [points, channels] and coords [points], got {feats.shape} and {coords.shape}")
    sums = engine.Groups(_checked_rows(coords, len(counts)), len(counts)).reduce(engine.widened(feats), "sum")
    return (sums / counts.where(counts != 0, torch.inf)[:, None]).to(feats.dtype)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """[points, channels]: the weighted sum of the corners' rows. `coords` and `weights` are [points, 8]."""
    if coords.dim() != 2 or coords.shape[1] != 8 or weights.shape != coords.shape:
        raise ValueError(f"coords and weights must be [points, 8], not {list(coords.shape)} and {list(weights.shape)}")
    return engine.weighted_sums(feats, _checked_rows(coords, len(feats)), weights.detach())


@torch.no_grad()
def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Trilinear weights for the points `coords[:, :3]` in cells of size `scale`, summing to 1 over the corners found.

    They are shaped like `idx_query`: [8, points], or with the interface of 2.1 [points, 8].
    """
    shape = (len(coords), 8) if _interface.IS_2_1 else (8, len(coords))
    if idx_query.shape != shape:
        raise ValueError(f"idx_query must be {list(shape)}, not {list(idx_query.shape)}")
    points = coords[:, None, :3].float() / scale
    within = points - points.floor()
    weights = within.where(get_kernel_offsets(2, device=coords.device) > 0, 1 - within).prod(2)
    weights = weights.where((idx_query if _interface.IS_2_1 else idx_query.t()) != -1, 0)
    weights /= weights.sum(1, keepdim=True) + 1e-8
    return weights if _interface.IS_2_1 else weights.t().contiguous()
