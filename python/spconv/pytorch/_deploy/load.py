"""`load`: read a file as a graph, and make a module of that."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._deploy import graph, onnx_reader, reader
from spconv.pytorch._deploy.assembly import at
from spconv.pytorch._deploy.graph import Graph
from spconv.pytorch._deploy.layered import Layered, creators_of
from spconv.pytorch._deploy.layers import Layers
from spconv.pytorch._deploy.padding import INPUT, POINTS
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._toolbox.levels import JoinLevels
from spconv.pytorch.core import SparseConvTensor

_MAX_DEPTH = 32  # of a result


class Loaded(Layered):
    """What `load` returns: call it as the model.

    Attributes:
        voxelize: the first layer if the network takes points, and otherwise None.
        steps: a module for each step of the file.
        capacities: the file's, under the names of these layers, for `capture` and `export`. Eager mode has no limits.
    """

    def __init__(self, network: Graph) -> None:
        first, *nodes = network.nodes
        assert isinstance(first.step, graph.Input)
        super().__init__(network, Layers(first.dtype))
        self._names = list(network.outputs)

        points = {} if first.step.points is None else {POINTS: len(first.step.points)}
        self.capacities = {INPUT: first.shape[0], **points}
        creators = set(creators_of(nodes).values())
        for step, node in enumerate(nodes):
            if node in creators:
                modules = self.steps[step].named_modules(prefix=f"steps.{step}")
                name = next(name for name, module in modules if isinstance(module, (WindowedLayer, JoinLevels)))
                self.capacities[name] = node.shape[0]

    def _result(self, x: SparseConvTensor, outputs: list[Any]) -> Any:
        results = dict(zip(self._names, outputs, strict=True))
        return results["output"] if self._names == ["output"] else _nested(results, _MAX_DEPTH)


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


def read_graph(path: Path, int8: bool) -> Graph:
    path.open("rb").close()  # for Python's own errors, which name the file
    with at(path):
        network = onnx_reader.read(path, int8) if is_onnx(path) else reader.read(path)
        if not int8 and any(node.scale for node in network.nodes):
            raise ValueError("its int8 steps cannot be left out: only an ONNX file has fp16 weights for them")
    network.drop_unused()
    return network


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu", *, int8: bool = True) -> Loaded:
    """Opens a file from `export` as a module of ordinary layers, in `eval()`, so that what is shipped can be checked.

    The module takes what the model took, with the same grid, batch size and dtype, and returns what it returned, as far
    as the file knows: tuples become lists, numbers and strings are left out, and features [rows, channels] come as a
    sparse tensor. Its `capacities` are the file's, in the form that `capture` and `export` take.

    A file whose name ends in `.onnx` is read as NVIDIA's dialect for sparse networks. The module then takes an fp16
    `SparseConvTensor` of one sample, and returns its one output or a list. Its int8 layers stay int8, or with
    `int8=False` are fp16.

    Raises:
        ValueError: if the file is damaged, or of a later version.
    """
    network = read_graph(Path(path), int8)
    with torch.inference_mode(False):
        return Loaded(network).to(device).eval()
