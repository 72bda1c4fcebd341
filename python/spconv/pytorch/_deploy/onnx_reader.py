"""A file in NVIDIA's ONNX dialect for sparse networks, as a graph. docs/onnx.md describes the dialect."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.assembly import Assembly, StoredSites, at, sites_of, stored_route
from spconv.pytorch._deploy.fields import quoted, to_fp32
from spconv.pytorch._deploy.folding import fold
from spconv.pytorch._deploy.format import MAX_AXES, MAX_ENTRIES, require
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.padding import INPUT
from spconv.pytorch._deploy.quantizing import Scales, may_stay_int8, quantize
from spconv.pytorch._ops.int8 import LARGEST, LEAST_SCALE, MOST_SCALE, why_not_int8
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Window, describe, one_tap, window_of

_DEFAULT_BOUND = 150_000  # the engine's


def import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise ImportError(
            "ONNX files need onnx, which spconv's extra `onnx` brings: python -m pip install onnx"
        ) from error
    return onnx


class _Operator:
    """A node of the file. An absent attribute is zero or empty, as it is to the engine."""

    def __init__(self, position: int, proto: Any) -> None:
        self.kind, self.inputs, self.outputs = proto.op_type, list(proto.input), list(proto.output)
        self.name = proto.name if isinstance(proto.name, str) and proto.name else f"node{position}"
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}

    def __str__(self) -> str:
        return f"{quoted(self.kind)} node {quoted(self.name)}"

    def _get(self, name: str, kind: str) -> Any:
        if (attribute := self._attributes.get(name)) is None:
            return import_onnx().AttributeProto()
        if attribute.type != getattr(attribute, kind):
            raise ValueError(f"the attribute {name} must have the type {kind}")
        return attribute

    def integer(self, name: str) -> int:
        return int(self._get(name, "INT").i)

    def integers(self, name: str, count: int | None = None) -> list[int]:
        values = self._get(name, "INTS").ints
        if len(values) > MAX_AXES or count not in (None, len(values)):
            raise ValueError(f"{name} has {len(values)} values, but must have {count or f'at most {MAX_AXES}'}")
        return list(values)

    def text(self, name: str) -> str:
        return str(self._get(name, "STRING").s.decode(errors="backslashreplace"))

    def bound(self) -> int:
        return self.integer("output_bound") if "output_bound" in self._attributes else _DEFAULT_BOUND

    def scale(self, name: str) -> float | None:
        """From a range. None if that is absent."""
        if (limit := self._get(name, "FLOAT").f) == 0:
            return None
        if not LEAST_SCALE <= limit / LARGEST <= MOST_SCALE:
            raise ValueError(f"{name} is {limit}, but must be positive, finite and not tiny")
        return to_fp32(limit / LARGEST)

    def scales(self, name: str, count: int) -> Tensor | None:
        if not (limits := self._get(name, "FLOATS").floats):
            return None
        if len(limits) != count or not all(0 <= limit < math.inf for limit in limits):
            raise ValueError(f"{name} must have a value for each of {count} channels, finite and not negative")
        return torch.tensor([limit / LARGEST for limit in limits], dtype=torch.float32, device="cpu")


def read(path: Path, int8: bool) -> Graph:
    """Without `int8`, as an engine that is built for fp16 reads it."""
    onnx = import_onnx()
    from google.protobuf.message import DecodeError

    if (size := path.stat().st_size) >= 2**31:
        raise ValueError(f"the file has {size:,} bytes, but an ONNX file is under 2 GiB")
    try:
        proto = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError:
        raise ValueError("this is not an ONNX file, or is truncated or damaged") from None
    require("the number of nodes", len(proto.node), 0, MAX_ENTRIES)
    require("the number of outputs", len(proto.output), 0, MAX_ENTRIES)
    operators = [_Operator(position, node) for position, node in enumerate(proto.node)]
    reader = _Reader(proto, operators)
    for operator in operators:
        with at(operator):
            reader.add(operator)
    outputs = [reader.value(output.name) for output in proto.output]
    if not outputs:
        raise ValueError("the network has no output")
    if int8 and reader.left:
        warnings.warn(f"{path}: these int8 nodes will be fp16: {'; '.join(reader.left)}", stacklevel=4)
    named = {"output": outputs[0]} if len(outputs) == 1 else {str(i): node for i, node in enumerate(outputs)}
    network = Graph(reader.assembly.nodes, named)
    origins = fold(network)
    if int8:
        reader.quantize(network, origins)
    return network


class _Reader:
    def __init__(self, proto: Any, operators: list[_Operator]) -> None:
        self._initializers = {tensor.name: tensor for tensor in proto.initializer}
        self._tensors: dict[str, Tensor] = {}
        self._routes: dict[tuple[SiteSet, Window], Route] = {}
        self._keyed: dict[str, Route] = {}
        self._names = {INPUT}
        self._int8_layers: dict[Node, Scales] = {}
        self._int8_values: set[Node] = set()
        self._addend_scales: dict[Node, float] = {}
        self.left: list[str] = []  # the int8 layers that cannot be so here, with reasons

        # The file has no grid or capacity for its input, but the first layer's attributes tell.
        first = next((each for each in operators if each.kind == "SparseConvolution"), None)
        inputs = [value for value in proto.input if value.name not in self._initializers]
        if first is None or len(inputs) != 1:
            raise ValueError(
                "this is not a sparse network in NVIDIA's dialect, which has one input and SparseConvolution nodes. "
                "Standard ONNX is for ONNX Runtime or TensorRT"
            )
        with at(first):
            rows = max([first.bound(), *first.integers("input_shape")[:1]])  # a strided layer's bound may be less
            sites = StoredSites(INPUT, rows, first.integers("input_spatial_shape", 3), 1)
            channels = self._weight(first).shape[-1]
        self.assembly = Assembly(graph.Input(), sites, channels, torch.float16)
        self._values = {inputs[0].name: self.assembly.nodes[0]}

    def value(self, name: str) -> Node:
        if name not in self._values:
            raise ValueError(f"no earlier node makes the value {quoted(name)}")
        return self._values[name]

    def add(self, operator: _Operator) -> None:
        kinds = {  # with their numbers of inputs
            "SparseConvolution": (self._convolution, (2, 3)),
            "Add": (self._sum, (2,)),
            "QuantAdd": (self._sum, (2,)),
            "Relu": (lambda _, x: self.assembly.add(graph.Epilogue(relu=True), [x]), (1,)),
            "ScatterDense": (self._dense, (1,)),
            "Reshape": (self._reshape, (1,)),
            "Transpose": (self._transpose, (1,)),
        }
        if operator.kind not in kinds:
            raise ValueError(f"the dialect has only {', '.join(kinds)}")
        read, counts = kinds[operator.kind]
        if len(operator.inputs) not in counts or len(operator.outputs) != 1:
            raise ValueError(f"it must have {counts[-1]} inputs and 1 output")
        if operator.outputs[0] in self._values:
            raise ValueError(f"the value {quoted(operator.outputs[0])} exists already")
        x = self.value(operator.inputs[0])
        y = self._values[operator.outputs[0]] = read(operator, x)
        if operator.text("output_precision") == "int8" or (operator.kind == "Relu" and x in self._int8_values):
            self._int8_values.add(y)

    def quantize(self, network: Graph, origins: dict[Node, Node]) -> None:
        """After folding. The file gives no scale for an int8 result, which takes that of the nodes that read it."""
        layers = {node: scales for node in network.nodes if (scales := self._int8_layers.get(origins.get(node, node)))}
        readers, held = network.readers(), {}
        for value in self._int8_values.intersection(may_stay_int8(network, layers)):
            wanted = {layers[each].input for each in readers[value] if each.inputs[0] is value}
            if len(wanted) <= 1 and (scale := min(wanted, default=self._addend_scales.get(value))):
                held[value] = scale
        quantize(network, layers, held)

    def _tensor(self, name: str, axes: int) -> Tensor:
        if (stored := self._initializers.get(name)) is None:
            raise ValueError(f"no initializer is named {quoted(name)}")
        if len(stored.dims) != axes or min(stored.dims) < 1:
            raise ValueError(f"initializer {quoted(name)} must have {axes} axes, none of them empty")
        if name not in self._tensors:
            data = stored.raw_data
            if stored.data_type != stored.FLOAT16 or len(data) != 2 * math.prod(stored.dims):
                raise ValueError(f"initializer {quoted(name)} must be FLOAT16, with all its values in raw_data")
            values = torch.frombuffer(bytearray(data), dtype=torch.float16).view(*stored.dims)
            self._tensors[name] = values.float() if axes == 1 else values.flatten(1, 3)
        return self._tensors[name]

    def _weight(self, operator: _Operator) -> Tensor:
        """[out, taps, in]"""
        name = operator.inputs[1] if len(operator.inputs) > 1 else ""
        weight, kernel = self._tensor(name, 5), operator.integers("kernel_size", 3)
        if (shape := list(self._initializers[name].dims))[1:4] != kernel:
            raise ValueError(f"the weight has the shape {shape}, which is not [out, *{kernel}, in]")
        return weight

    def _convolution(self, operator: _Operator, x: Node) -> Node:
        if operator.integer("groups") > 1 or operator.integer("transposed"):
            raise ValueError("it has groups or is transposed, which NVIDIA's engine would ignore")
        activation = operator.text("activation") or "None"
        if activation not in ("None", "ReLU", "Sigmoid"):
            reason = "the file gives no slope for it" if activation == "LeakyReLU" else "it is unknown"
            raise ValueError(f"the activation is {quoted(activation)}, and {reason}")
        weight, inverse = self._weight(operator), bool(operator.integer("inverse"))
        bias = self._tensor(operator.inputs[2], 1) if any(operator.inputs[2:]) else None
        route = self._undone(operator) if inverse else self._route(operator, sites_of(x))
        epilogue = graph.Epilogue(bias, relu=activation == "ReLU")
        y = self.assembly.add(graph.Convolution(route, len(weight), 1, weight, inverse, epilogue=epilogue), [x])
        if operator.text("precision") == "int8":
            self._note_int8(operator, y, weight)
        return self.assembly.add(graph.Activation("sigmoid"), [y]) if activation == "Sigmoid" else y

    def _note_int8(self, operator: _Operator, y: Node, weight: Tensor) -> None:
        y.place = f"{operator}: "
        scale, scales = operator.scale("input_dynamic_range"), operator.scales("weight_dynamic_ranges", len(weight))
        if scale is None or scales is None:
            self.left.append(f"{quoted(operator.name)}, as it lacks a range")
        elif reason := why_not_int8(weight.shape):
            self.left.append(f"{quoted(operator.name)}, as {reason}")
        else:
            self._int8_layers[y] = Scales(scale, scales)

    def _undone(self, operator: _Operator) -> Route:
        route = self._keyed.get(key := operator.text("rulebook"))
        if route is None or list(route.window.kernel) != operator.integers("kernel_size"):
            raise ValueError(f"no earlier layer has the rulebook {quoted(key)} and this inverse layer's kernel_size")
        return route

    def _route(self, operator: _Operator, sites: SiteSet) -> Route:
        kernel, dilation = operator.integers("kernel_size", 3), operator.integers("dilation", 3)
        if operator.integer("subm"):
            window = window_of(3, kernel, dilation=dilation, subm=True)
        else:
            window = window_of(3, kernel, operator.integers("stride", 3), operator.integers("padding", 3), dilation)
        if is_pointwise := window[1:4] == one_tap(3)[1:4]:  # which keeps its rows, and stores no rulebook
            window = one_tap(3)

        if (sites, window) not in self._routes:
            name = operator.name
            while name in self._names:
                name = f"{name}#{len(self._names)}"
            self._names.add(name)
            self._routes[sites, window] = stored_route(sites, window, name, operator.bound())
        route = self._routes[sites, window]
        key = "" if is_pointwise else operator.text("rulebook")
        if key and (known := self._keyed.setdefault(key, route)) is not route:
            raise ValueError(f"the rulebook {quoted(key)} is for {describe(known.window)}, or for other sites")
        return route

    def _sum(self, operator: _Operator, x: Node) -> Node:
        terms = x, self.value(operator.inputs[1])
        for position, term in enumerate(terms):
            if scale := operator.scale(f"input{position}_dynamic_range"):
                self._addend_scales[term] = max(scale, self._addend_scales.get(term, 0))
        return self.assembly.add(graph.Epilogue(residual=terms[1]), [x])

    def _dense(self, operator: _Operator, x: Node) -> Node:
        if (layout := operator.text("output_layout")) in ("NCHW32", "NHWzC"):
            raise ValueError(f"the output_layout {layout} is not supported")
        shape = [1, x.shape[1], *sites_of(x).shape]
        for name, expected in ("input_spatial_shape", shape[2:]), ("output_shape", shape):
            if (given := operator.integers(name)) != expected:
                raise ValueError(f"{name} is {quoted(given)}, but the layers before it give {expected}")
        return self.assembly.add(graph.Dense(False, shape), [x])

    def _reshape(self, operator: _Operator, x: Node) -> Node:
        if not isinstance(x.step, graph.DenseStep):
            raise ValueError("the input is sparse, but must be dense")
        shape, elements = operator.integers("dims"), math.prod(x.shape)
        if shape.count(-1) == 1 and 0 not in shape:
            shape[shape.index(-1)] = elements // -math.prod(shape)
        return self.assembly.add(replace(x.step, shape=shape), x.inputs)

    def _transpose(self, operator: _Operator, x: Node) -> Node:
        axes = operator.integers("dims")
        shape = [x.shape[axis] for axis in axes if 0 <= axis < len(x.shape)]
        return self.assembly.add(graph.Permute(list(x.shape), axes, shape), [x])
