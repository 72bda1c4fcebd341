"""From the calls that a model makes to the nodes of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from spconv._native import _C
from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.aten import Call, storage_of, tensors_in
from spconv.pytorch._deploy.graph import Graph, Node, Step
from spconv.pytorch._ops import int8, operations
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import one_tap
from spconv.pytorch._toolbox.samples import PoolSamples
from spconv.pytorch._toolbox.unpool import AverageUnpool, MaxUnpool

_MOVED = "a sparse tensor on indices that the model has changed"
_VIEWS = frozenset(("alias", "clone", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze"))
_TRANSPOSES = frozenset(("permute", "t", "transpose"))
_Lowered = Node | tuple[Step, list[Node]]  # a value that exists already, or a new step and its inputs


class _Unknown(Exception):
    """What no step stands for."""


def _memory_order(tensor: Tensor) -> list[int]:
    """Its axes from the outermost to the innermost, but for those of size 1."""
    return sorted((axis for axis, size in enumerate(tensor.shape) if size > 1), key=tensor.stride, reverse=True)


def _permutation(x: Tensor, order: list[int], shape: Iterable[int]) -> graph.Permute | None:
    """What puts a view's elements in the order of these axes, unless they lie so already."""
    own = _memory_order(x)
    if own == order:
        return None
    return graph.Permute([x.shape[axis] for axis in own], [own.index(axis) for axis in order], list(shape))


def _scaled(x: Node, scale: float | None) -> Node:
    """In a graph only the step that makes a value has its scale."""
    if x.scale != scale:
        raise _Unknown(f"reading features of the scale {x.scale} with the scale {scale}")
    return x


class Lowering:
    """Follows values by their storage. Only a view of a whole array keeps its value; any other makes it opaque.

    A node stands for the array as it lies in memory, and a view's own shape and strides count when a step reads it.
    A tensor that has no node is a constant: a weight, or something made from weights alone.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._held: dict[StorageWeakRef, Node] = {}
        self._reshapes: dict[StorageWeakRef, tuple[str, str]] = {}  # the last of each sparse value, and its place

    def add_input(self, step: graph.Input, features: Tensor, sites: SiteSet) -> None:
        self._add(graph.Opaque("a second Voxelize") if self._nodes else step, [], features, sites)

    def add_indices(self, indices: Tensor, sites: SiteSet) -> None:
        self._add(graph.Indices(), [], indices, sites)

    def add_operation(self, operation: operations.Operation, result: Tensor, place: Callable[[], str]) -> None:
        self._lower(lambda: self._operation(operation, result), operation, [result], operation.target, place)

    def add_step(
        self,
        step: Step,
        operands: list[tuple[Tensor, SiteSet]],
        result: Tensor,
        sites: SiteSet,
        place: Callable[[], str],
    ) -> None:
        def lower() -> _Lowered:
            return step, [self._sparse(features, type(step).__name__, own) for features, own in operands]

        self._lower(lower, operands, [result], sites, place)

    def add_call(self, call: Call, result: Any, place: Callable[[], str]) -> None:
        results = [*tensors_in(result), *call.written()]
        if torch.Tag.nondeterministic_seeded in call.operator.tags:  # it is no constant, whatever it reads
            self._add_opaque(str(call.operator), call.arguments, results, place())
        elif results:
            self._lower(lambda: self._call(call, results[0], place), call.arguments, results, None, place)

    def finish(self, outputs: Mapping[str, tuple[Tensor, SiteSet | None]]) -> Graph:
        if not self._nodes or not isinstance(self._nodes[0].step, graph.Input):
            raise ValueError("a model that never voxelizes its points cannot be exported")
        nodes = {name: self._output(*output) for name, output in outputs.items()}
        return Graph(self._nodes, nodes)

    def _add(self, step: Step, inputs: list[Node], result: Tensor, sites: SiteSet | None, place: str = "") -> Node:
        node = self._held[storage_of(result)] = self._append(step, inputs, result, sites, place)
        return node

    def _append(self, step: Step, inputs: list[Node], result: Tensor, sites: SiteSet | None, place: str = "") -> Node:
        shape = step.shape if isinstance(step, graph.DenseStep) else result.shape
        self._nodes.append(Node(step, inputs, sites, result.dtype, tuple(shape), place))
        return self._nodes[-1]

    def _add_opaque(self, what: str, arguments: Any, results: Iterable[Tensor], place: str = "") -> list[Node]:
        inputs = self._nodes_in(arguments)
        return [self._add(graph.Opaque(what), inputs, result, None, place) for result in results]

    def _nodes_in(self, arguments: Any) -> list[Node]:
        return [node for tensor in tensors_in(arguments) if (node := self._held.get(storage_of(tensor))) is not None]

    def _lower(
        self,
        lower: Callable[[], _Lowered],
        arguments: Any,
        results: list[Tensor],
        sites: SiteSet | None,
        place: Callable[[], str],
    ) -> None:
        if not self._nodes_in(arguments):
            return  # work on weights, whose results the steps take as they are
        try:
            lowered = lower()
        except _Unknown as unknown:
            self._add_opaque(str(unknown), arguments, results, place())
            return
        if isinstance(lowered, Node):
            self._held[storage_of(results[0])] = lowered
            return
        step, inputs = lowered
        self._add(
            step, inputs, results[0], None if isinstance(step, graph.DenseStep) else sites or inputs[0].sites, place()
        )
        self._add_opaque("a norm's statistics", arguments, [t for t in results[1:] if storage_of(t) not in self._held])

    def _output(self, values: Tensor, sites: SiteSet | None) -> Node:
        node = self._held.get(storage_of(values))
        if node is None or isinstance(node.step, graph.Indices):
            return self._add_opaque("a result that is not made from the input's features", (), [values])[0]
        if isinstance(node.step, graph.DenseStep):  # it may be a view
            if permute := _permutation(values, sorted(_memory_order(values)), values.shape):
                return self._append(permute, [node], values, None)
            return self._append(replace(node.step, shape=list(values.shape)), node.inputs, values, None)
        if sites is not node.sites:
            return self._append(graph.Opaque(_MOVED), [node], values, None)
        if node.sites is not None and values.shape != node.shape:
            what, place = self._reshapes[storage_of(values)]
            return self._append(graph.Opaque(what), [node], values, None, place)
        return node

    def _sparse(self, tensor: Tensor, taker: Any, sites: SiteSet | None = None) -> Node:
        node = self._in_any_shape(tensor, taker, sites)
        if tensor.shape != node.shape:
            raise _Unknown(f"{taker} on features of the shape {['rows', *tensor.shape[1:]]}".replace("'", ""))
        return node

    def _in_any_shape(self, tensor: Tensor, taker: Any, sites: SiteSet | None = None) -> Node:
        node = self._held.get(storage_of(tensor))
        if node is None or node.sites is None or isinstance(node.step, graph.Indices):
            raise _Unknown(f"{taker} on {'indices' if node and node.sites else 'a dense tensor'}")
        if sites is not None and sites is not node.sites:
            raise _Unknown(_MOVED)
        return node

    def _constant(self, value: Tensor | None) -> Any:
        """A copy, since the model may yet overwrite it."""
        if self._nodes_in(value):
            raise _Unknown("a weight or a bias that is made from the input")
        return None if value is None else value.detach().clone()

    def _norm(self, scale: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> graph.Epilogue:
        if variance is None:
            return graph.Epilogue()
        mean, variance, scale, shift = map(self._constant, (mean, variance, scale, shift))
        return graph.Epilogue(None, mean, variance, scale, shift, float(epsilon))

    def _epilogue(self, e: operations.Epilogue | None, sites: SiteSet | None) -> graph.Epilogue:
        if e is None:
            return graph.Epilogue()
        residual = None if e.residual is None else self._sparse(e.residual, "a residual", sites)
        return replace(
            self._norm(e.scale, e.shift, e.mean, e.variance, e.epsilon), residual=residual, relu=bool(e.relu)
        )

    def _product(self, x: Node, route: Route, weight: Tensor, epilogue: graph.Epilogue) -> graph.Convolution:
        weight = self._constant(weight.reshape(len(weight), -1, weight.shape[-1]))
        return graph.Convolution(route, len(weight), x.shape[1] // weight.shape[2], weight, epilogue=epilogue)

    def _operation(self, operation: operations.Operation, result: Tensor) -> _Lowered:
        name = type(operation).__name__
        x = self._sparse(operation.features, name, operation.source)
        match operation:
            case operations.Convolve():
                epilogue = self._epilogue(operation.epilogue, operation.target)
                if epilogue.residual is not None and epilogue.residual.shape != result.shape:
                    raise _Unknown("a residual that broadcasts")
                epilogue.bias = self._constant(operation.bias)
                step = self._product(x, operation.route, operation.weight_by_tap(), epilogue)
                return replace(step, inverse=bool(operation.inverse), allow_tf32=bool(operation.allow_tf32)), [x]
            case operations.Normalize():
                return self._epilogue(operation.epilogue, None), [x]
            case operations.Pool():
                floor_at_zero = isinstance(operation, operations.MaxPool) and bool(operation.floor_at_zero)
                return graph.Pool(operation.step, operation.route, floor_at_zero), [x]
            case operations.Densify():
                return graph.Dense(not operation.channels_first, list(result.shape)), [x]
            case AverageUnpool():
                return graph.Unpool("average_unpool", operation.route), [x]
            case MaxUnpool():
                pooled = self._sparse(operation.pooled, name, operation.target)
                return graph.Unpool("max_unpool", operation.route), [x, pooled]
            case PoolSamples():
                return graph.GlobalPool(operation.reduce, list(result.shape)), [x]
            case int8.Quantize():
                return graph.Quantize(operation.scale), [x]
            case int8.Dequantize():
                return graph.Dequantize(), [_scaled(x, operation.scale)]
            case int8.Int8Concatenate():
                others = (_scaled(self._sparse(part, name, x.sites), x.scale) for part in operation.others)
                return graph.Concatenate(), [x, *others]
            case int8.Int8Convolve():
                return self._int8_product(operation), [_scaled(x, operation.input_scale)]
        raise _Unknown(name)

    def _int8_product(self, o: int8.Int8Convolve) -> graph.Int8Convolution:
        weight, scale, bias = _C.int8_unpack(o.packed), self._constant(o.weight_scale), self._constant(o.bias)
        residual = None if o.residual is None else self._sparse(o.residual, "a residual", o.target)
        residual = residual and _scaled(residual, o.residual_scale)
        return graph.Int8Convolution(
            o.route, len(weight), weight, scale, o.inverse, bias, residual, o.relu, o.output_scale
        )

    def _call(self, call: Call, result: Tensor, place: Callable[[], str]) -> _Lowered:
        operator, name, arguments = call.operator, call.name, call.arguments
        if operator.namespace != "aten" or "out" in arguments:
            raise _Unknown(operator)
        if name in _VIEWS or name in _TRANSPOSES:
            return self._view(call, result, place)
        elif name in ("gelu", "silu", "leaky_relu", "sigmoid"):
            function = "gelu_tanh" if arguments.get("approximate") == "tanh" else name
            slope = float(arguments["negative_slope"]) if name == "leaky_relu" else None
            return graph.Activation(function, slope), [self._sparse(arguments["self"], operator)]
        elif name == "native_layer_norm":
            scale, shift = self._constant(arguments["weight"]), self._constant(arguments["bias"])
            return graph.LayerNorm(scale, shift, float(arguments["eps"])), [self._sparse(arguments["input"], operator)]
        elif name == "sum":
            x, axes = arguments["self"], arguments.get("dim") or ()
            node = self._in_any_shape(x, operator)
            if result.dim() == 2 and [axis % x.dim() for axis in axes] == [x.dim() - 1]:
                return graph.SumChannels(result.shape[1]), [node]
        elif name == "relu":
            return graph.Epilogue(relu=True), [self._sparse(arguments["self"], operator)]
        elif name == "add" and arguments["alpha"] == 1:
            return self._sum(operator, arguments["self"], arguments["other"], result)
        elif name == "cat":
            first = self._sparse(arguments["tensors"][0], operator)
            return graph.Concatenate(), [self._sparse(part, operator, first.sites) for part in arguments["tensors"]]
        elif name in ("mm", "addmm") and arguments.get("alpha", 1) == arguments.get("beta", 1) == 1:
            features, bias = (arguments["self"], None) if name == "mm" else (arguments["mat1"], arguments["self"])
            node = self._sparse(features, operator)
            assert node.sites is not None
            route = Route(one_tap(len(node.sites.shape)), node.sites, node.sites, None)  # type: ignore[arg-type]
            epilogue = graph.Epilogue(self._by_channel(bias, result))
            return self._product(node, route, arguments["mat2"].t(), epilogue), [node]
        elif name.endswith(("batch_norm", "batch_norm_legit", "batch_norm_legit_no_training")):
            keys = "weight", "bias", "running_mean", "running_var", "eps" if "eps" in arguments else "epsilon"
            node = self._sparse(arguments["input"], operator)
            return self._norm(*(arguments[key] for key in keys)), [node]
        raise _Unknown(operator)

    def _view(self, call: Call, result: Tensor, place: Callable[[], str]) -> _Lowered:
        x = call.arguments["self"]
        node = self._held[storage_of(x)]
        if result.dtype is not node.dtype:
            raise _Unknown(call.operator)
        if node.sites is None:
            order = _memory_order(result)
            permute = _permutation(x, order, (x.shape[axis] for axis in order)) if call.name == "clone" else None
            return node if permute is None else (permute, [node])
        if call.name in _TRANSPOSES or not result.is_contiguous():
            raise _Unknown(call.operator)
        if result.shape != node.shape:
            self._reshapes[storage_of(result)] = str(call.operator), place()
        return node

    def _sum(self, operator: Any, a: Any, b: Any, result: Tensor) -> _Lowered:
        if not self._nodes_in(a):
            a, b = b, a
        x = self._sparse(a, operator)
        if a.shape != result.shape or (self._nodes_in(b) and b.shape != result.shape):
            raise _Unknown(f"{operator} that broadcasts features")
        if self._nodes_in(b):
            return graph.Epilogue(residual=self._sparse(b, operator, x.sites)), [x]
        return graph.Epilogue(self._by_channel(b, result)), [x]

    def _by_channel(self, value: Any, result: Tensor) -> Tensor | None:
        if value is None:
            return None
        vector: Tensor = (
            self._constant(value)
            if isinstance(value, Tensor)
            else torch.tensor(value, dtype=torch.float32, device="cpu")
        )
        return vector.flatten().expand(result.shape[1])
