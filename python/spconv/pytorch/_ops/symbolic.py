"""What sparse layers do while torch.compile or torch.export traces them. Imported only then: it loads the compiler.

Eager mode keeps sites and rulebooks in native objects, which a graph cannot hold. Here they are tensors that pass from
one registered operator to the next. Whatever cannot be traced leaves the graph and runs in eager mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spconv import constants
from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._ops.operators import ops
from spconv.pytorch._sparse.entries import Entry, ImplicitGemmIndiceData, IndiceData, Sizes
from spconv.pytorch._sparse.sites import Coordinates
from spconv.pytorch._sparse.window import Fields, describe, fields_of
from spconv.pytorch.conv import SparseConvolution, _runs_in_16_bits_on_cuda
from spconv.pytorch.core import SparseConvTensor, _is_traced
from spconv.pytorch.modules import SparseSequential
from spconv.pytorch.pool import _SparseAvgPool, _SparseMaxPool

_TORCH_CAN_TRACE = torch.__version__ >= (2, 11)  # type: ignore[operator]
_OPTIONAL_ATTRIBUTES = ("grid", "voxel_num", "benchmark", "benchmark_record", "force_algo", "int8_scale")
_Result = TypeVar("_Result")
_Sparse = TypeVar("_Sparse", bound=SparseConvTensor)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _sizes_may_depend_on_data() -> bool:
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError("sparse layers cannot be exported to ONNX, which has no such operators. Use torch.export")
    mode = torch._guards.detect_fake_mode()
    return mode is not None and mode.shape_env is not None and mode.shape_env.allow_dynamic_output_shape_ops


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """PyTorch 2.11 takes `is_exporting()` for true wherever it traces the call, so this one is run instead."""
    return torch.compiler.is_exporting()


def can_trace() -> bool:
    """Whether this graph may hold sizes that depend on data, as with fullgraph=True.

    Otherwise each rulebook would break the graph in the middle of a layer, and eager mode is faster than the pieces.
    """
    # Older compilers must not reach the call: PyTorch 2.4 overwrites a function with its constant result.
    return _TORCH_CAN_TRACE and _sizes_may_depend_on_data()  # type: ignore[no-any-return]


_REASON = (
    "this part of spconv runs only in eager mode. The 2.x convolutions, max and average pools over windows, and "
    "dense() enter a graph on PyTorch 2.11 and later. These do not: the 1.x layers, subclasses of SparseConvTensor, "
    "global and sum pools, unpooling, SparseConvOnto, SparseInstanceNorm, RemoveDuplicate, sparse_add, union, prune, "
    "split_batch, broadcast_add, broadcast_mul, and the functions between points and voxels"
)


def eagerly(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls a function outside the graph. With fullgraph=True that is an error, which gives the reason."""
    if _is_traced():  # still, so this is torch.export, which has no way out of its graph
        raise RuntimeError(_REASON)
    return function(*args)


eagerly = torch.compiler.disable(eagerly, **({"reason": _REASON} if _TORCH_CAN_TRACE else {}))


def _traces(layer: WindowedLayer, x: SparseConvTensor) -> bool:
    """False for key rules other than those of 2.x, and for an input that eager mode is left to refuse."""
    return (
        can_trace()
        and type(layer)._route is WindowedLayer._route
        and isinstance(x, SparseConvTensor)
        and len(x._shape) == layer.ndim
    )


class Rulebook(NamedTuple):
    """A rulebook as tensors."""

    table: Tensor
    out_indices: Tensor
    first_row: Tensor
    in_indices: Tensor


class Stored(NamedTuple):
    """What a graph knows of an entry of `indice_dict`."""

    rulebook: Rulebook
    in_shape: list[int]
    window: Fields


def batch_size(value: Any) -> int:
    if can_trace():
        value = value.item() if isinstance(value, Tensor) else value
        if not (symbolic_shapes.guard_or_false(value >= 1) or symbolic_shapes.guard_or_false(value < 1)):
            raise ValueError(
                "batch_size is computed from a tensor's values, which a graph does not know. Pass it in as an int"
            )
    return int(value)


def indices_of(coordinates: Coordinates) -> Tensor:
    """The indices of an eager layer's output, which until now existed only in its snapshot."""
    if not can_trace():
        return eagerly(coordinates.tensor)
    assert coordinates.sites is not None
    coordinates.indices = coordinates.sites.native.traceable_indices.clone()
    coordinates.sites = None  # a graph cannot note the version that would vouch for the snapshot
    return coordinates.indices


def replace_feature(x: _Sparse, features: Tensor) -> _Sparse:
    """The compiler cannot list an object's attributes, so it copies only the library's own tensors."""
    if not (can_trace() and type(x).__module__.startswith("spconv.")):
        return eagerly(x.replace_feature, features)
    out: _Sparse = object.__new__(type(x))
    out._features, out._coordinates, out._shape = features, x._coordinates, x._shape[:]
    out.batch_size, out.indice_dict = x.batch_size, x.indice_dict
    for name in _OPTIONAL_ATTRIBUTES:
        if name in x.__dict__:
            setattr(out, name, getattr(x, name))
    return out


def attribute_names(x: SparseConvTensor) -> list[str]:
    """Those that `replace_feature` keeps."""
    if not (can_trace() and type(x).__module__.startswith("spconv.")):
        return list(eagerly(x.__dir__))
    return [*dir(type(x)), "batch_size", "indice_dict"]


def addend(x: SparseConvTensor, other: SparseConvTensor) -> Tensor | float:
    """The other's features. That its sites are the same is asserted when the graph runs."""
    if not can_trace() or x._shape != other._shape or x.batch_size != other.batch_size:
        return eagerly(x._addend, other)
    if x._coordinates is not other._coordinates:
        torch._check(x.indices.shape[0] == other.indices.shape[0])
        torch._check((x.indices != other.indices).sum().item() == 0)
    return other._features


def _build(indices: Tensor, shape: list[int], batch_size: int, window: Fields, least_rows: int = 0) -> Rulebook:
    table, out_indices, first_row = ops.rulebook(indices, shape, batch_size, *window, least_rows)
    return Rulebook(table, out_indices, first_row, indices)


def _output_shape(shape: list[int], window: Fields) -> list[int]:
    """As Geometry::output_grid, for sizes that may be symbols. The operator reports an axis with no room."""
    kind, *axes = window
    if kind == _C.SUBMANIFOLD:
        return shape[:]
    return [
        max(
            1,
            (size - 1) * s - 2 * p + k + extra if kind == _C.TRANSPOSED else (size + 2 * p - d * (k - 1) - 1) // s + 1,
        )
        for size, k, s, p, d, extra in zip(shape, *axes, strict=True)
    ]


def _sizes(layer: WindowedLayer) -> Sizes:
    return layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding


def _window(layer: WindowedLayer) -> Fields:
    return fields_of(_sizes(layer), layer.subm, layer.transposed)


def _stored(entry: Entry) -> Stored:
    """The rulebook of an entry that eager mode stored is built again."""
    if entry._traced is not None:
        return entry._traced
    if entry._input_recipe is not None:
        indices, shape, batch_size = entry._input_recipe
    else:
        indices, shape, batch_size = entry._input.native.traceable_indices, entry._input.shape, entry._input.batch_size
    window = entry._window.fields
    return Stored(_build(indices, shape, batch_size, window), shape, window)


def _store(layer: WindowedLayer, x: SparseConvTensor, window: Fields, rulebook: Rulebook) -> Entry:
    """An entry that later layers can use, in this graph, in another or in eager mode."""
    algo = x.force_algo or layer.algo
    entry: Entry = object.__new__(IndiceData if algo is ConvAlgo.Native else ImplicitGemmIndiceData)
    entry.algo = algo
    entry._sizes = tuple(size[:] for size in _sizes(layer))
    indices = rulebook.in_indices.to(torch.int32, copy=True)  # the caller may edit its own
    entry._input_recipe = indices, x._shape[:], x.batch_size
    entry._traced = Stored(Rulebook(*rulebook[:3], indices), x._shape[:], window)
    return entry


def _reaches_every_site(shape: list[int], window: Fields) -> bool:
    """True only if each input site has an output, so that an input with rows gives an output with rows."""
    kind, kernel, stride, padding, dilation, _ = window
    for size, out, k, s, p, d in zip(
        shape, _output_shape(shape, window), kernel, stride, padding, dilation, strict=True
    ):
        if kind == _C.TRANSPOSED:
            reaches = 2 * p < k
        else:  # the windows leave no gaps, and the last one gets to the edge
            reaches = k >= s and (p >= s - 1 or statically_known_true((out - 1) * s - p + k >= size))
        if d != 1 or not reaches:
            return False
    return True


def _least_rows(layer: WindowedLayer, x: SparseConvTensor, window: Fields) -> int:
    """What the graph may assume of a count of new sites, on which it cannot branch."""
    if layer.training:
        return 2  # a batch norm asks whether there is just one row
    # torch.compile gives an empty input a graph of its own, but an exported program has only the one.
    has_rows = not _is_exporting() and statically_known_true(x.indices.shape[0] > 0)
    return 1 if has_rows and _reaches_every_site(x._shape, window) else 0


def _route(layer: WindowedLayer, x: SparseConvTensor, window: Fields) -> tuple[SparseConvTensor, Rulebook, Fields]:
    """As WindowedLayer._route; also gives the window that the rulebook was built for."""
    out = x.replace_feature(x._features)
    out.indice_dict = x.indice_dict.copy()
    key = layer.indice_key
    entry = x.find_indice_pair(key)
    if entry is None:
        if layer.inverse:
            raise layer._missing_key(x)
        least_rows = 0 if layer.subm else _least_rows(layer, x, window)
        rulebook = _build(x.indices, x._shape, x.batch_size, window, least_rows)
        if not layer.subm or x.indices.dtype is not torch.int32:
            out._coordinates, out._shape = Coordinates(rulebook.out_indices), _output_shape(x._shape, window)
        if not layer.subm and layer.record_voxel_count and (count := layer.get_max_num_voxels()) is not None:
            count.clamp_(min=rulebook.out_indices.shape[0])
        if key is not None:
            out.indice_dict[key] = _store(layer, x, window, rulebook)
        return out, rulebook, window

    rulebook, shape, stored = _stored(entry)
    if not (layer.inverse or layer.subm):
        raise ValueError(f"indice_key {key!r} is in use already, and only submanifold layers can share one")
    if (stored[0] == _C.SUBMANIFOLD or stored[1] != window[1]) if layer.inverse else stored != window:
        has = f"is the inverse of kernel {layer.kernel_size}" if layer.inverse else f"has {describe(window)}"
        raise ValueError(f"indice_key {key!r} holds a rulebook for {describe(stored)}, but this layer {has}")
    if x._shape != _output_shape(shape, stored):
        raise ValueError(f"indice_key {key!r} holds a rulebook for another spatial_shape than the input's")
    if layer.inverse:
        out._coordinates, out._shape = Coordinates(rulebook.in_indices.clone()), shape[:]
    return out, rulebook, stored


def sequential(modules: SparseSequential, x: Any) -> Any:
    """Nothing is fused here: that is the compiler's job."""
    if not can_trace():
        return eagerly(SparseSequential.forward, modules, x)
    for module in modules._modules.values():
        x = modules._call(module, x)
    return x


def _autocast(features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """As the native convolution does: an fp32 weight is left for the kernel to round."""
    device = features.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (features.dtype, weight.dtype):
        dtype = torch.get_autocast_dtype(device)
        return features.to(dtype), weight if weight.dtype is torch.float32 else weight.to(dtype)
    if features.dtype is not weight.dtype:
        raise TypeError(f"features are {features.dtype}, but the weight is {weight.dtype}")
    return features, weight


def conv(layer: SparseConvolution, x: SparseConvTensor, add_input: SparseConvTensor | None) -> SparseConvTensor:
    """As SparseConvolution._forward."""
    if not _traces(layer, x):
        return eagerly(layer._forward, x, add_input, None, False)
    window = _window(layer)
    weight: Tensor = layer.weight
    is_pointwise = math.prod(layer.kernel_size) == 1 and (layer.subm or layer._keeps_sites())
    keeps_rows = is_pointwise and not (layer.inverse and x.find_indice_pair(layer.indice_key) is not None)
    identity = (_C.SUBMANIFOLD, *window[1:])
    if keeps_rows and layer.groups == 1 and not _runs_in_16_bits_on_cuda(x._features):
        out = x.replace_feature(layer._pointwise(x._features, weight, layer.bias))
        if x.indices.dtype is not torch.int32:  # narrowed by an operator that checks them
            out.indices = _build(x.indices, x._shape, x.batch_size, identity).out_indices
    else:
        if keeps_rows:
            out, (kind, kernel, *_) = x.replace_feature(x._features), identity
            rulebook = _build(x.indices, x._shape, x.batch_size, identity)
            if x.indices.dtype is not torch.int32:
                out.indices = rulebook.out_indices
        else:
            out, rulebook, (kind, kernel, *_) = _route(layer, x, window)
        if is_pointwise and layer.groups == 1:
            weight = weight.reshape(1, layer.in_channels, layer.out_channels).permute(2, 0, 1)
        arguments = (
            rulebook.table,
            rulebook.first_row,
            rulebook.in_indices.shape[0],
            rulebook.out_indices.shape[0],
            kernel if kind == _C.SUBMANIFOLD else (),
            layer.inverse,
            (x.force_algo or layer._algo_used()) is ConvAlgo.Native,
            constants.SPCONV_ALLOW_TF32,
            layer.groups,
        )
        out._features = ops.conv(*_autocast(x._features, weight), layer.bias, *arguments)

    if add_input is not None:
        torch._check(add_input._features.shape[0] == out._features.shape[0])
        torch._check(add_input._features.shape[1] == out._features.shape[1])
        out._features = out._features + add_input._features
    if layer.act_type is not None:
        out._features = layer._activate(out._features)
    return out


def _pool(layer: WindowedLayer, x: SparseConvTensor, operator: Callable[..., Tensor], flag: bool) -> SparseConvTensor:
    out, rulebook, _ = _route(layer, x, _window(layer))
    rows = rulebook.in_indices.shape[0], rulebook.out_indices.shape[0]
    out._features = operator(x._features, rulebook.table, *rows, flag)
    return out


def max_pool(layer: _SparseMaxPool, x: SparseConvTensor) -> SparseConvTensor:
    if layer.subm or not _traces(layer, x):
        return eagerly(_SparseMaxPool.forward, layer, x)
    out = _pool(layer, x, ops.max_pool, layer.floor_at_zero)
    out._features = out._features.clone()  # backward needs the result, which the next layer may overwrite
    return out


def avg_pool(layer: _SparseAvgPool, x: SparseConvTensor) -> SparseConvTensor:
    if layer.subm or not _traces(layer, x):
        return eagerly(_SparseAvgPool.forward, layer, x)
    return _pool(layer, x, ops.avg_pool, False)


def dense(x: SparseConvTensor, channels_first: bool) -> Tensor:
    if not can_trace():
        return eagerly(SparseConvTensor.dense, x, channels_first)
    indices = x.indices.clone()  # for backward, before which the caller may edit its own
    array: Tensor = ops.dense(x._features, indices, x._shape, x.batch_size, channels_first)
    return array
