"""`load`: read a file as a graph, and make a module of that."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch._deploy import graph, onnx_reader, reader
from spconv.pytorch._deploy.assembly import at, sites_of
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.layers import Layers
from spconv.pytorch._deploy.padding import INPUT, POINTS
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._sparse.sites import Route
from spconv.pytorch._toolbox.levels import JoinLevels
from spconv.pytorch.core import SparseConvTensor, _check_features
from spconv.pytorch.modules import SparseModule

_MAX_DEPTH = 32  # of a result


class Loaded(SparseModule):
    """What `load` returns: call it as the model.

    Attributes:
        voxelize: the first layer if the network takes points, and otherwise None.
        steps: a module for each step of the file.
        capacities: the file's, under the names of these layers, for `capture` and `export`. Eager mode has no limits.
    """

    def __init__(self, network: Graph) -> None:
        super().__init__()
        first, *nodes = network.nodes
        assert isinstance(first.step, graph.Input)
        sites, voxelizer = sites_of(first), first.step.voxelizer
        self.voxelize = None if voxelizer is None else voxelizer.to(first.dtype)
        self._input = sites.shape, sites.batch_size, first.shape[1]

        undone = _undone(nodes)
        positions = {node: position for position, node in enumerate(network.nodes)}
        keys = {node: f"step{positions[maker] - 1}" for undoer, maker in undone.items() for node in (undoer, maker)}
        layers = Layers(first.dtype)
        self.steps = nn.ModuleList(layers.of(node, keys.get(node)) for node in nodes)
        self._reads = [[positions[x] for x in node.reads()] for node in nodes]
        self._undoes = [keys[node] if node in undone else None for node in nodes]
        self._outputs = {name: positions[node] for name, node in network.outputs.items()}

        self.capacities = {INPUT: sites.rows} | ({} if first.step.points is None else {POINTS: len(first.step.points)})
        for node in _creators(nodes).values():
            step = positions[node] - 1
            modules = self.steps[step].named_modules(prefix=f"steps.{step}")
            name = next(name for name, module in modules if isinstance(module, (WindowedLayer, JoinLevels)))
            self.capacities[name] = node.shape[0]

    def forward(self, input: Any) -> Any:
        x = input if self.voxelize is None else self.voxelize(input)
        _check_features("this network", x)
        if (given := (x.spatial_shape, x.batch_size, x.features.shape[1])) != self._input:
            raise ValueError(f"the network takes (spatial_shape, batch_size, channels) {self._input}, not {given}")

        values: list[Any] = [_with_entries(x, {})]
        entries: dict[str, Any] = {}
        uses = Counter([*self._outputs.values(), *(value for reads in self._reads for value in reads)])
        for step, reads, key in zip(self.steps, self._reads, self._undoes, strict=True):
            first, *others = (values[value] for value in reads)
            y = step(first if key is None else _with_entries(first, {key: entries[key]}), *others)
            # A file says which rulebook a step takes, so keys do not travel with the values.
            if isinstance(y, SparseConvTensor) and y.indice_dict:
                entries.update(y.indice_dict)
                y = _with_entries(y, {})
            values.append(y)
            for value in reads:
                uses[value] -= 1
                if uses[value] == 0:
                    values[value] = None
        results = {name: values[value] for name, value in self._outputs.items()}
        return results["output"] if list(results) == ["output"] else _nested(results, _MAX_DEPTH)


def _with_entries(x: SparseConvTensor, entries: dict[str, Any]) -> SparseConvTensor:
    x = x.shadow_copy()
    x.indice_dict = entries
    return x


def _creators(nodes: list[Node]) -> dict[Route | graph.Join, Node]:
    """For each rulebook that creates sites, the first step that takes it."""
    creators: dict[Route | graph.Join, Node] = {}
    for node in nodes:
        route = getattr(node.step, "rulebook", None)
        if isinstance(route, graph.Join) or (route is not None and not route.window.is_submanifold):
            creators.setdefault(route, node)
    return creators


def _undone(nodes: list[Node]) -> dict[Node, Node]:
    """For each step that goes back along a rulebook, the step whose key it needs."""
    creators = _creators(nodes)
    undone = {}
    for node in nodes:
        match node.step:
            case graph.Convolution(inverse=True) | graph.Unpool(op="average_unpool"):
                undone[node] = creators[node.step.rulebook]
    return undone


def _nested(named: dict[str, Tensor | SparseConvTensor], depth: int) -> Any:
    """The dicts and lists whose keys and positions, joined by dots, are these names."""
    groups: dict[str, Any] = {}
    for name, value in named.items():
        head, dot, rest = name.partition(".")
        if not dot or head in named or depth == 0:
            groups[name] = value
        else:
            groups.setdefault(head, {})[rest] = value
    items = {key: _nested(item, depth - 1) if isinstance(item, dict) else item for key, item in groups.items()}
    return list(items.values()) if list(items) == [str(i) for i in range(len(items))] else items


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_graph(path: Path) -> Graph:
    path.open("rb").close()  # for Python's own errors, which name the file
    with at(path):
        network = onnx_reader.read(path) if is_onnx(path) else reader.read(path)
    network.drop_unused()
    return network


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Loaded:
    """Opens a file from `export` as a module of ordinary layers, in `eval()`, so that what is shipped can be checked.

    The module takes what the model took, with the same grid, batch size and dtype, and returns what it returned, as far
    as the file knows: tuples become lists, numbers and strings are left out, and features [rows, channels] come as a
    sparse tensor. Its `capacities` are the file's, in the form that `capture` and `export` take.

    A file whose name ends in `.onnx` is read as NVIDIA's dialect for sparse networks. The module then takes an fp16
    `SparseConvTensor` of one sample, and returns its one output or a list. int8 ranges are left out, with a warning.

    Raises:
        ValueError: if the file is damaged, or of a later version.
    """
    network = read_graph(Path(path))
    with torch.inference_mode(False):
        return Loaded(network).to(device).eval()
