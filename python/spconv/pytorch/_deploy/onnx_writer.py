"""A folded graph in NVIDIA's ONNX dialect for sparse networks. docs/onnx.md describes the dialect."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.assembly import sites_of
from spconv.pytorch._deploy.fields import MAX_FLOAT
from spconv.pytorch._deploy.format import MAX_ENTRIES, MAX_PERMUTED_AXES, check_limits, require
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.onnx_reader import import_onnx
from spconv.pytorch._deploy.quantizing import folded_weights
from spconv.pytorch._ops.int8 import LARGEST
from spconv.pytorch._sparse.window import TRANSPOSED, Window, one_tap

_MAX_WEIGHT_BYTES = 2**31 - 2**24  # which leaves room for the nodes


def _refusal(place: str, what: str) -> ValueError:
    return ValueError(
        f"{place}{what} cannot be written in NVIDIA's ONNX dialect; `export` writes a file that holds more. The "
        "dialect has plain 3-D convolutions with their batch norm, addition, ReLU, and a final dense() of one sample"
    )


class _Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    origin: str  # the rulebook that made its rows. The engine may order those of two equal layers differently.


_Convolution = graph.Convolution | graph.Int8Convolution


def _folded(node: Node, step: _Convolution) -> tuple[Tensor, Tensor]:
    """The fp16 weight and bias, with the norm in them. fp16 has the bits to give an int8 weight's integers back."""
    if isinstance(step, graph.Convolution):
        weight, bias = folded_weights(node)
    else:
        weight = step.weight.cpu() * step.weight_scale.cpu()[:, None, None]
        bias = weight.new_zeros(step.channels) if step.bias is None else step.bias.cpu()
    weight, bias = weight.half(), bias.half()
    if not (weight.isfinite().all() and bias.isfinite().all()):
        raise ValueError(f"{node.place}a weight or a bias, with its norm folded in, is not finite in fp16")
    return weight.view(step.channels, *step.rulebook.window.kernel, -1), bias


def _precision(is_int8: object) -> str:
    return "int8" if is_int8 else "fp16"


def _adds_int8(node: Node) -> bool:
    return bool(node.scale and node.residual and node.residual.scale)


def _range(scale: float | None) -> float:
    limit = LARGEST * (scale or 0.0)
    require("an int8 range", limit, 0, MAX_FLOAT / 2)  # two may be added
    return limit


class _Writer:
    def __init__(self, network: Graph, axes: str) -> None:
        first, outputs = network.nodes[0], set(network.outputs.values())
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.values = {first: _Value("0", first.shape, "input")}
        self._onnx, self._axes = import_onnx(), axes
        self._int8 = {  # the values that only int8 layers read
            node
            for node, readers in network.readers().items()
            if node.scale or (node not in outputs and all(isinstance(each.step, graph.Quantize) for each in readers))
        }
        self._keys: dict[tuple[str, Window], str] = {}  # of submanifold rulebooks
        self._parents: dict[str, str] = {}  # the origin of each rulebook's input

    def add(self, node: Node) -> None:
        x = self.values[node.inputs[0]]
        match step := node.step:
            case graph.Convolution() | graph.Int8Convolution():
                relu = step.epilogue.relu if isinstance(step, graph.Convolution) else step.relu
                x = self._convolution(node, step, x, relu and node.residual is None)
                x = self._after(node, x, relu and node.residual is not None)
            case graph.Quantize():  # its readers state the range
                pass
            case graph.Epilogue():
                if any(isinstance(part, Tensor) for part in vars(step).values()):
                    raise _refusal(node.place, "a norm or a bias that cannot be folded into a convolution")
                x = self._after(node, x, step.relu)
            case graph.Dense():
                x = self._reshaped(self._dense(node, step, x), step.shape)
            case graph.Permute():
                x = self._reshaped(self._permuted(x, step.view, step.axes), step.shape)
            case graph.Activation():
                raise _refusal(node.place, step.function)
            case _:
                raise _refusal(node.place, getattr(step, "op", type(step).__name__))
        self.values[node] = x

    def _emit(self, kind: str, inputs: list[str], result: _Value, name: str = "", **attributes: Any) -> _Value:
        number = str(len(self.nodes) + 1)
        self.nodes.append(self._onnx.helper.make_node(kind, inputs, [number], name or f"{kind}_{number}", **attributes))
        return result._replace(name=number)

    def _convolution(self, node: Node, step: _Convolution, x: _Value, relu: bool) -> _Value:
        window, name = step.rulebook.window, f"conv{len(self.initializers) // 2}"
        if (has_groups := getattr(step, "groups", 1) != 1) or window.kind == TRANSPOSED:
            raise _refusal(node.place, "a convolution with groups" if has_groups else "a transposed convolution")
        padding = window.padding
        if step.inverse:
            key, origin = x.origin, self._parents[x.origin]
        elif window.is_submanifold:
            key, origin = self._keys.setdefault((x.origin, window), f"subm{len(self._keys)}"), x.origin
            padding = tuple(k // 2 * d for k, d in zip(window.kernel, window.dilation, strict=True))
        elif window[1:4] == one_tap(3)[1:4]:
            raise _refusal(node.place, "a pointwise convolution that sorts its rows")
        else:
            key = origin = name
            self._parents[key] = x.origin

        ranges: dict[str, Any] = {}
        if isinstance(step, graph.Int8Convolution):
            ranges["input_dynamic_range"] = _range(node.inputs[0].scale)
            ranges["weight_dynamic_ranges"] = [*map(_range, step.weight_scale.abs().tolist())]
        names = f"{name}.weight", f"{name}.bias"
        self.initializers += map(self._onnx.numpy_helper.from_array, (t.numpy() for t in _folded(node, step)), names)
        return self._emit(
            "SparseConvolution",
            [x.name, *names],
            _Value("", node.shape, origin),
            name,
            ndim=3,
            in_channels=x.shape[1],
            out_channels=step.channels,
            kernel_size=window.kernel,
            stride=window.stride,
            padding=padding,
            dilation=window.dilation,
            output_padding=window.output_padding,
            groups=1,
            transposed=0,
            subm=int(window.is_submanifold),
            inverse=int(step.inverse),
            rulebook=key,
            activation="ReLU" if relu else "None",
            output_bound=node.shape[0],
            input_spatial_shape=sites_of(node.inputs[0]).shape,
            output_spatial_shape=sites_of(node).shape,
            input_shape=x.shape,
            output_shape=node.shape,
            precision=_precision(ranges),
            output_precision=_precision(node in self._int8 if node.residual is None else _adds_int8(node)),
            **ranges,
        )

    def _after(self, node: Node, x: _Value, relu: bool) -> _Value:
        """The node's residual, and then the ReLU."""
        if node.residual is not None:
            residual = self.values[node.residual]
            if residual.origin != x.origin:
                raise _refusal(node.place, "a sum of the results of two layers that each create their sites")
            attributes: dict[str, Any] = {"output_precision": _precision(node in self._int8)}
            if node.residual.scale:
                attributes["input1_dynamic_range"] = _range(node.residual.scale)
            if _adds_int8(node):  # We never round the first term. Clamping it to this range changes no sum's integer.
                attributes["input0_dynamic_range"] = _range(node.scale) + _range(node.residual.scale)
            x = self._emit("Add", [x.name, residual.name], x, precision=_precision(_adds_int8(node)), **attributes)
        return self._emit("Relu", [x.name], x) if relu else x

    def _dense(self, node: Node, step: graph.Dense, x: _Value) -> _Value:
        grid = sites_of(node.inputs[0]).shape
        y = x._replace(shape=(1, x.shape[1], *grid))
        y = self._emit("ScatterDense", [x.name], y, format=self._axes, input_spatial_shape=grid, output_shape=y.shape)
        return self._transposed(y, [0, 2, 3, 4, 1]) if step.channels_last else y

    def _reshaped(self, x: _Value, shape: list[int]) -> _Value:
        if list(x.shape) == shape:
            return x
        return self._emit("Reshape", [x.name], x._replace(shape=tuple(shape)), dims=shape)

    def _transposed(self, x: _Value, axes: list[int]) -> _Value:
        return self._emit("Transpose", [x.name], x._replace(shape=tuple(x.shape[axis] for axis in axes)), dims=axes)

    def _permuted(self, x: _Value, view: list[int], axes: list[int]) -> _Value:
        """On the value's own axes if the view only leaves out those of size 1, as NVIDIA's exporters write it."""
        own = [axis for axis, size in enumerate(x.shape) if size > 1]
        if [x.shape[axis] for axis in own] != view or len(x.shape) > MAX_PERMUTED_AXES:
            return self._transposed(self._reshaped(x, view), axes)
        moved = dict(zip(own, (own[axis] for axis in axes), strict=True))
        return self._transposed(x, [moved.get(axis, axis) for axis in range(len(x.shape))])


def serialize(network: Graph, axes: str) -> bytes:
    if axes not in ("zyx", "xyz"):
        raise ValueError(f'axes must be "zyx" or "xyz", not {axes!r}')
    first = network.nodes[0]
    sites = sites_of(first)
    if getattr(first.step, "voxelizer", None) is not None:
        raise _refusal("", "Voxelize")
    if len(sites.shape) != 3 or sites.batch_size != 1:
        raise _refusal("", f"an input with {len(sites.shape)} axes and a batch of {sites.batch_size}")
    for node in network.nodes:
        if isinstance(node.step, graph.Opaque):
            raise _refusal(node.place, node.step.what)
    check_limits(first)
    writer = _Writer(network, axes)
    for node in network.nodes[1:]:
        check_limits(node)
        writer.add(node)
    if not writer.initializers:
        raise _refusal("", "a network without convolutions")
    require("the number of nodes", len(writer.nodes), 1, MAX_ENTRIES)
    require("the number of outputs", len(network.outputs), 1, MAX_ENTRIES)
    if (size := sum(2 * math.prod(tensor.dims) for tensor in writer.initializers)) > _MAX_WEIGHT_BYTES:
        raise ValueError(f"the weights have {size:,} bytes, but an ONNX file is under 2 GiB")

    onnx = import_onnx()
    helper = onnx.helper

    def described(node: Node) -> Any:
        return helper.make_tensor_value_info(writer.values[node].name, onnx.TensorProto.FLOAT16, node.shape)

    outputs = [*map(described, network.outputs.values())]
    proto = helper.make_graph(writer.nodes, "scn", [described(first)], outputs, writer.initializers)
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("ai.onnx", 11)], producer_name="spconv")
    data: bytes = model.SerializeToString()
    return data
