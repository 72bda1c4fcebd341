"""A folded graph in NVIDIA's ONNX dialect for sparse networks. docs/onnx.md describes the dialect."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.assembly import sites_of
from spconv.pytorch._deploy.format import MAX_ENTRIES, MAX_PERMUTED_AXES, check_limits, require
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.onnx_reader import import_onnx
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


def _folded(node: Node, step: graph.Convolution) -> tuple[Tensor, Tensor]:
    """The fp16 weight and bias, with the norm in them."""

    def given(vector: Tensor | None, absent: float) -> Tensor:
        return torch.full([step.channels], absent, dtype=torch.float64) if vector is None else vector.cpu().double()

    e = step.epilogue
    scale = given(e.scale, 1) / (given(e.variance, 1) + (e.epsilon or 0)).sqrt()
    weight = (step.weight.cpu().double() * scale[:, None, None]).half()
    bias = ((given(e.bias, 0) - given(e.mean, 0)) * scale + given(e.shift, 0)).half()
    if not (weight.isfinite().all() and bias.isfinite().all()):
        raise ValueError(f"{node.place}a weight or a bias, with its norm folded in, is not finite in fp16")
    return weight.view(step.channels, *step.rulebook.window.kernel, -1), bias


class _Writer:
    def __init__(self, first: Node, axes: str) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.values = {first: _Value("0", first.shape, "input")}
        self._onnx, self._axes = import_onnx(), axes
        self._keys: dict[tuple[str, Window], str] = {}  # of submanifold rulebooks
        self._parents: dict[str, str] = {}  # the origin of each rulebook's input

    def add(self, node: Node) -> None:
        x = self.values[node.inputs[0]]
        match step := node.step:
            case graph.Convolution():
                x = self._after(node, step.epilogue, self._convolution(node, step, x), has_relu=True)
            case graph.Epilogue():
                if any(isinstance(part, Tensor) for part in vars(step).values()):
                    raise _refusal(node.place, "a norm or a bias that cannot be folded into a convolution")
                x = self._after(node, step, x, has_relu=False)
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

    def _convolution(self, node: Node, step: graph.Convolution, x: _Value) -> _Value:
        window, name = step.rulebook.window, f"conv{len(self.initializers) // 2}"
        if step.groups != 1 or window.kind == TRANSPOSED:
            raise _refusal(node.place, "a convolution with groups" if step.groups != 1 else "a transposed convolution")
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
            activation="ReLU" if step.epilogue.relu and step.epilogue.residual is None else "None",
            output_bound=node.shape[0],
            input_spatial_shape=sites_of(node.inputs[0]).shape,
            output_spatial_shape=sites_of(node).shape,
            input_shape=x.shape,
            output_shape=node.shape,
            precision="fp16",
            output_precision="fp16",
        )

    def _after(self, node: Node, epilogue: graph.Epilogue, x: _Value, has_relu: bool) -> _Value:
        """The residual, and the ReLU unless a convolution has applied it."""
        if epilogue.residual is not None:
            residual = self.values[epilogue.residual]
            if residual.origin != x.origin:
                raise _refusal(node.place, "a sum of the results of two layers that each create their sites")
            x = self._emit("Add", [x.name, residual.name], x, precision="fp16", output_precision="fp16")
        is_applied = has_relu and epilogue.residual is None
        return self._emit("Relu", [x.name], x) if epilogue.relu and not is_applied else x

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
    writer = _Writer(first, axes)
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
