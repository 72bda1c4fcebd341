"""From the calls that a traced model made to the steps that `spconv::Network` runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._deploy import rowwise
from spconv.pytorch._deploy.run import INPUT, Output, PaddedSites, Route, Run, Step, storage_of
from spconv.pytorch._sparse.window import window_of

# The parts of an epilogue, by their turn.
_TURNS = {"bias": 0, "mean": 1, "variance": 1, "scale": 1, "shift": 1, "epsilon": 1, "residual": 2, "relu": 3}


@dataclass(eq=False)
class Node:
    """A step and its result. `fields` are those of docs/format.md, with nodes, routes and tensors for references."""

    op: str
    inputs: list[Node]
    sites: PaddedSites | None  # None if it is dense
    fields: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.fields = {key: value for key, value in self.fields.items() if value is not None and value is not False}

    def reads(self) -> list[Node]:
        return [*self.inputs, *([self.fields["residual"]] if "residual" in self.fields else [])]

    def turns(self) -> list[int]:
        return [_TURNS[key] for key in self.fields if key in _TURNS]


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot be exported. A file holds sparse convolutions, linear layers, batch norm, ReLU, addition, "
        "concatenation of channels, max and average pooling, and a final dense()"
    )


def _norm(scale: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> dict[str, Any]:
    if variance is None:
        return {}
    return {"mean": mean, "variance": variance, "scale": scale, "shift": shift, "epsilon": epsilon}


class _Translator:
    """Follows values by their storage. It lets no view through but of a whole array, so a storage has one value."""

    def __init__(self, run: Run, features: Tensor) -> None:
        self._run = run
        self._dtype = features.dtype
        self.nodes = [Node(INPUT, [], run.sites[0])]
        self._held = {storage_of(features): self.nodes[0]}

    def add(self, step: Step) -> None:
        operation, arguments, result, _ = step
        if not any(map(self._is_traced, rowwise.tensors_in(arguments))):
            return  # work on weights, whose results the steps take as they are
        if operation is torch.ops.aten.clone.default and storage_of(arguments["self"]) not in self._held:
            return  # of indices, and the run knows whether the copy still stands for their sites
        if isinstance(operation, str):
            node = self._native(operation, arguments, result)
        else:
            result = result[0] if isinstance(result, (tuple, list)) else result
            node = self._aten(operation, arguments, result)
        if result.dtype is not self._dtype:
            raise TypeError(
                f"{operation} turns {self._dtype} features into {result.dtype}, but an exported network has one dtype. "
                "Convert the whole model, as half() does, and leave autocast off"
            )
        if node not in self.nodes:
            self.nodes.append(node)
        self._held[storage_of(result)] = node

    def output(self, output: Output) -> Node:
        node = self._held.get(storage_of(output.values))
        if node is None:
            raise _refusal("a result that is not made from the input's features")
        if node.sites is None:  # it may be a view
            self.nodes.append(Node(node.op, node.inputs, None, node.fields | {"shape": list(output.values.shape)}))
            return self.nodes[-1]
        if output.sites is not node.sites:
            raise _refusal("a sparse tensor on indices that the model has changed")
        return node

    def _is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (storage_of(value) in self._held or self._run.sites_of(value) is not None)

    def _sparse(self, tensor: Tensor, operation: Any, sites: PaddedSites | None = None) -> Node:
        node = self._held.get(storage_of(tensor))
        if node is None or node.sites is None:
            raise _refusal(f"{operation} on {'indices' if node is None else 'a dense tensor'}")
        if sites not in (None, node.sites):
            raise _refusal("a sparse tensor on indices that the model has changed")
        return node

    def _native(self, name: str, arguments: Any, result: Tensor) -> Node:
        features, *rest = arguments
        if name == "batch_norm":
            scale, shift, mean, variance, _, _, _, epsilon, relu = rest
            return _epilogue(self._sparse(features, name), **_norm(scale, shift, mean, variance, epsilon), relu=relu)
        if name == "dense":
            sites = next(sites for sites in self._run.sites if sites.native is rest[0])
            return Node("dense", [self._sparse(features, name, sites)], None, {"channels_last": not rest[1]})
        if name in ("max_pool", "avg_pool"):
            route = self._run.routes[rest[0]]
            fields = {"rulebook": route, "floor_at_zero": name == "max_pool" and rest[1]}
            op = "max_pool" if name == "max_pool" else "average_pool"
            return Node(op, [self._sparse(features, name, route.input)], route.output, fields)

        weight, bias, rulebook, inverse, _, allow_tf32, transposed, *epilogue = rest
        route = self._run.routes[rulebook]
        source, target = (route.output, route.input) if inverse else (route.input, route.output)
        channels, taps = result.shape[1], math.prod(route.window.kernel)
        weight = (
            weight.reshape(-1, taps, channels).permute(2, 1, 0) if transposed else weight.reshape(channels, taps, -1)
        )
        fields = _product(route, weight, features) | {"inverse": inverse, "allow_tf32": allow_tf32, "bias": bias}
        if name == "conv_norm":
            scale, shift, mean, variance, _, _, _, epsilon, relu, residual, *_ = epilogue
            fields |= _norm(scale, shift, mean, variance, epsilon) | {"relu": relu}
            if residual is not None:
                fields["residual"] = self._sparse(residual, "a residual", target)
        return Node("convolution", [self._sparse(features, name, source)], target, fields)

    def _aten(self, operation: Any, arguments: dict[str, Any], result: Tensor) -> Node:
        name = rowwise.name_of(operation)
        if name in ("alias", "clone", "detach", "view", "_unsafe_view"):
            x = arguments["self"]
            node = self._held.get(storage_of(x))
            keeps_order = result.is_contiguous() and result.dtype is x.dtype
            if node is not None and keeps_order and (node.sites is None or result.shape == x.shape):
                return node
        elif name in ("squeeze", "unsqueeze"):
            node = self._held.get(storage_of(result))
            if node is not None and node.sites is None:
                return node
        elif name == "relu":
            return _epilogue(self._sparse(arguments["self"], operation), relu=True)
        elif name == "add" and arguments["alpha"] == 1 and "out" not in arguments:
            return self._sum(operation, arguments["self"], arguments["other"], result)
        elif name == "cat" and "out" not in arguments:
            first = self._sparse(arguments["tensors"][0], operation)
            parts = [self._sparse(part, operation, first.sites) for part in arguments["tensors"]]
            return Node("concatenate", parts, first.sites)
        elif name in ("mm", "addmm") and arguments.get("alpha", 1) == arguments.get("beta", 1) == 1:
            features, bias = (arguments["self"], None) if name == "mm" else (arguments["mat1"], arguments["self"])
            x = self._sparse(features, operation)
            assert x.sites is not None
            route = Route(x.sites, window_of(len(x.sites.shape), 1, subm=True), x.sites)
            fields = _product(route, arguments["mat2"].t()[:, None], features)
            return Node("convolution", [x], x.sites, fields | {"bias": self._by_channel(operation, bias, result)})
        elif name.endswith(("batch_norm", "batch_norm_legit", "batch_norm_legit_no_training")):
            keys = "weight", "bias", "running_mean", "running_var", "eps" if "eps" in arguments else "epsilon"
            return _epilogue(self._sparse(arguments["input"], operation), **_norm(*(arguments[key] for key in keys)))
        raise _refusal(str(operation))

    def _sum(self, operation: Any, a: Any, b: Any, result: Tensor) -> Node:
        if not self._is_traced(a):
            a, b = b, a
        x = self._sparse(a, operation)
        if a.shape != result.shape or (self._is_traced(b) and b.shape != result.shape):
            raise _refusal(f"{operation} that broadcasts features")
        if self._is_traced(b):
            return _epilogue(x, residual=self._sparse(b, operation, x.sites))
        return _epilogue(x, bias=self._by_channel(operation, b, result))

    def _by_channel(self, operation: Any, value: Any, result: Tensor) -> Tensor | None:
        if self._is_traced(value):
            raise _refusal(f"{operation} with features for a bias")
        return None if value is None else torch.as_tensor(value).flatten().expand(result.shape[1])


def _product(route: Route, weight: Tensor, features: Tensor) -> dict[str, Any]:
    """The fields of a convolution with this [out, taps, in / groups] weight."""
    groups = features.shape[1] // weight.shape[2]
    return {"rulebook": route, "channels": len(weight), "groups": groups, "weight": weight}


def _epilogue(x: Node, **fields: Any) -> Node:
    return Node("epilogue", [x], x.sites, fields)


def _needed(nodes: list[Node], outputs: Iterable[Node]) -> list[Node]:
    needed = {nodes[0], *outputs}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.reads())
    return [node for node in nodes if node in needed]


def _fold(nodes: list[Node], outputs: list[Node]) -> None:
    """Lets each epilogue take over the step before it, where nothing else reads that step's result."""
    uses = Counter([*outputs, *(read for node in nodes for read in node.reads())])
    for node in nodes:
        if node.op != "epilogue":
            continue
        terms = node.reads()  # two only for a plain sum, of which either may be the residual
        for source, *residual in terms, terms[::-1]:
            in_turn = max(source.turns(), default=-1) < min(node.turns())
            if uses[source] == 1 and source.op in ("convolution", "epilogue") and in_turn:
                node.op, node.inputs = source.op, source.inputs
                node.fields = source.fields | ({"residual": residual[0]} if residual else node.fields)
                break


def translate(run: Run, outputs: list[Output]) -> tuple[list[Node], list[Node]]:
    """The input and the steps in order, and the node of each output. Refuses by name what a file cannot hold."""
    start = next((i for i, step in enumerate(run.steps) if step.operation in (INPUT, "voxelize")), None)
    if start is None:
        raise _refusal("a model that never voxelizes its points")
    translator = _Translator(run, run.steps[start].result)
    for step in run.steps[start + 1 :]:
        if step.operation == "voxelize":
            raise _refusal("a second Voxelize")
        try:
            translator.add(step)
        except ValueError as error:
            raise ValueError(f"{step.place}{error}") from None
    results = [translator.output(output) for output in outputs]
    nodes = _needed(translator.nodes, results)
    _fold(nodes, results)
    return _needed(nodes, results), results
