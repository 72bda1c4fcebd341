"""A graph as a module, with a layer for each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.assembly import sites_of
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.layers import Layers
from spconv.pytorch._layers.voxelize import Voxelize
from spconv.pytorch._ops.backend import is_traced, symbolic
from spconv.pytorch._sparse.sites import Route
from spconv.pytorch.core import SparseConvTensor, _check_features
from spconv.pytorch.modules import SparseModule


class Layered(SparseModule):
    """`steps[i]` makes the value i + 1, where 0 is the input."""

    _input: tuple[list[int] | None, int | None, int]  # grid, batch size and channels. None lets any in.

    def __init__(self, network: Graph, layers: Layers) -> None:
        super().__init__()
        first, *nodes = network.nodes
        assert isinstance(first.step, graph.Input)
        sites, voxelizer = sites_of(first), first.step.voxelizer
        self.voxelize = None if voxelizer is None else _plain_copy(voxelizer, first.dtype)
        self._input = sites.shape[:], sites.batch_size, first.shape[1]

        undone = _undone(nodes)
        positions = {node: position for position, node in enumerate(network.nodes)}
        keys = {node: f"step{positions[maker] - 1}" for undoer, maker in undone.items() for node in (undoer, maker)}
        self.steps = nn.ModuleList(layers.of(node, keys.get(node)) for node in nodes)
        self._reads = [[positions[x] for x in node.reads()] for node in nodes]
        self._undoes = [keys[node] if node in undone else None for node in nodes]
        self._outputs = [positions[node] for node in network.outputs.values()]
        self._has_int8 = any(node.scale is not None for node in nodes)
        self._differentiates = not self._has_int8  # a gradient through the other layers alone would be wrong

    def forward(self, input: Any) -> Any:
        if self._has_int8 and is_traced():  # its operations have no registered operators
            return symbolic().outside_graph(Layered.forward, self, input)
        x = self._checked(input)
        if self._differentiates:
            return self._result(x, self._walk(x))
        with torch.no_grad():
            return self._result(x, self._walk(x))

    def train(self, mode: bool = True) -> Any:
        """The norms that are not in an int8 weight stay frozen, like those that are."""
        super().train(mode and not self._has_int8)
        self.training = mode
        return self

    def _result(self, x: SparseConvTensor, outputs: list[Any]) -> Any:
        return outputs

    def _checked(self, input: Any) -> SparseConvTensor:
        x: SparseConvTensor = input if self.voxelize is None else self.voxelize(input)
        _check_features("this network", x)
        given = x.spatial_shape, x.batch_size, x.features.shape[1]
        wanted = tuple(given[i] if own is None else own for i, own in enumerate(self._input))
        if given != wanted:
            raise ValueError(f"the network takes (spatial_shape, batch_size, channels) {wanted}, not {given}")
        return x

    def _walk(self, x: SparseConvTensor, watch: Callable[[int, Any], None] | None = None) -> list[Any]:
        """The outputs. `watch` gets each value with its number."""
        values: list[Any] = [with_entries(x, {})]
        if watch is not None:
            watch(0, x)
        entries: dict[str, Any] = {}
        uses = Counter([*self._outputs, *(value for reads in self._reads for value in reads)])
        for step, reads, key in zip(self.steps, self._reads, self._undoes, strict=True):
            first, *others = (values[value] for value in reads)
            y = step(first if key is None else with_entries(first, {key: entries[key]}), *others)
            # A graph says which rulebook a step takes, so keys do not travel with the values.
            if isinstance(y, SparseConvTensor) and y.indice_dict:
                entries.update(y.indice_dict)
                y = with_entries(y, {})
            if watch is not None:
                watch(len(values), y)
            values.append(y)
            for value in reads:
                uses[value] -= 1
                if uses[value] == 0:
                    values[value] = None
        return [values[value] for value in self._outputs]


def with_entries(x: SparseConvTensor, entries: dict[str, Any]) -> SparseConvTensor:
    x = x.shadow_copy()
    x.indice_dict = entries
    return x


def _plain_copy(layer: Voxelize, dtype: torch.dtype) -> Voxelize:
    """Whatever a subclass or a hook did besides is in the graph."""
    grid = layer.vsize_xyz, layer.coors_range_xyz, layer.max_num_points_per_voxel, layer.spatial_shape
    return Voxelize(*grid, max_num_voxels=layer.max_num_voxels, dtype=dtype)


def creators_of(nodes: list[Node]) -> dict[Route | graph.Join, Node]:
    """For each rulebook that creates sites, the first step that takes it."""
    creators: dict[Route | graph.Join, Node] = {}
    for node in nodes:
        route = getattr(node.step, "rulebook", None)
        if isinstance(route, graph.Join) or (route is not None and not route.window.is_submanifold):
            creators.setdefault(route, node)
    return creators


def _undone(nodes: list[Node]) -> dict[Node, Node]:
    """For each step that goes back along a rulebook, the step whose key it needs."""
    creators = creators_of(nodes)
    undone = {}
    for node in nodes:
        match node.step:
            case (
                graph.Convolution(inverse=True)
                | graph.Int8Convolution(inverse=True)
                | graph.Unpool(op="average_unpool")
            ):
                undone[node] = creators[node.step.rulebook]
    return undone
