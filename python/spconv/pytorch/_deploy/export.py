"""`export` and `export_onnx`: record a model as a graph, fold it, and write it. `convert` reads the graph instead."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from spconv.pytorch._deploy import onnx_writer, writer
from spconv.pytorch._deploy.folding import fold
from spconv.pytorch._deploy.graph import Graph
from spconv.pytorch._deploy.load import is_onnx, read_graph
from spconv.pytorch._deploy.lowering import Lowering
from spconv.pytorch._deploy.padded import PaddedModel
from spconv.pytorch._deploy.recording import Output, Recording
from spconv.pytorch._torch_compat import pytree
from spconv.pytorch.core import SparseConvTensor


def _named(tree: Any, path: str = "") -> Iterator[tuple[str, Output]]:
    """The tensors of a result, each with its keys and positions joined by dots."""
    if isinstance(tree, Output):
        yield path or "output", tree
    elif isinstance(tree, (Mapping, list, tuple)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(item, f"{path}.{key}" if path else str(key))


def lowered(recording: Recording) -> Graph:
    """What the model did to its input, with nothing folded yet. The outputs are in order. It releases the recording."""
    try:
        assert recording.lowering is not None
        named = list(_named(pytree.tree_unflatten(recording.outputs, recording.structure)))
        outputs = {name: (output.values, output.sites) for name, output in named}
        if not outputs or len(outputs) != sum(isinstance(leaf, Output) for leaf in recording.outputs):
            raise ValueError(
                f"the model must return tensors whose names differ, but gave {[name for name, _ in named]}"
            )
        graph = recording.lowering.finish(outputs)
    finally:
        recording.release()
    graph.drop_unused()
    return graph


def graph_of(padded: PaddedModel, example: Any) -> Graph:
    return lowered(padded.checked(example, Lowering()))


def _target(path: str | os.PathLike[str]) -> Path:
    path = Path(path).resolve()  # so that a link stays one
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    return path


def _replace(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that a failure leaves the old file whole
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)


def _write(path: Path, graph: Graph) -> dict[str, int]:
    network, tensors = writer.describe(graph)
    _replace(path, writer.serialize(network, tensors))
    return writer.capacities_in(network)


def _write_onnx(path: Path, graph: Graph, axes: str) -> dict[str, int]:
    _replace(path, onnx_writer.serialize(graph, axes))
    all_sites: list[Any] = [node.sites for node in graph.nodes if node.sites is not None]
    return {sites.name: sites.rows for sites in all_sites}


def export(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    max_voxels: int,
    max_points: int | None = None,
    capacities: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Writes a model's structure and weights to one safetensors file, which `spconv::Network` runs from C++.

    The arguments are those of `capture`. Norms, additions and ReLUs are folded into the convolutions, with or without
    `fuse`. An operation that the file cannot hold is refused by name. The file does not depend on the model's device.

    Returns:
        The capacities in the file, by name.
    """
    path = _target(path)
    graph = graph_of(PaddedModel(model, example, max_voxels, max_points, capacities), example)
    writer.check(graph)
    fold(graph)
    return _write(path, graph)


def export_onnx(
    model: nn.Module,
    example: SparseConvTensor,
    path: str | os.PathLike[str],
    *,
    max_voxels: int,
    capacities: Mapping[str, int] | None = None,
    axes: str = "zyx",
) -> dict[str, int]:
    """Writes a model in NVIDIA's ONNX dialect for sparse networks, which is not standard ONNX. It needs `onnx`.

    The arguments are those of `export`, but the example is a 3-D sparse tensor of one sample. Norms are folded into the
    weights, which become fp16. Whatever the dialect lacks or would misread is refused by name. The dialect's outputs
    have no names; they keep their order.

    Args:
        axes: "zyx" or "xyz": the order of the coordinates, which the file records.

    Returns:
        The capacities in the file, by name.
    """
    path = _target(path)
    if not isinstance(example, SparseConvTensor):
        raise TypeError(
            f"the example is a {type(example).__name__}, but must be a SparseConvTensor: NVIDIA's ONNX dialect has no "
            "Voxelize, so export the layers after that"
        )
    graph = graph_of(PaddedModel(model, example, max_voxels, None, capacities), example)
    fold(graph)
    return _write_onnx(path, graph, axes)


def convert(source: Path, target: Path, axes: str, int8: bool) -> dict[str, int]:
    """From either kind of file to either, by their suffixes. Nothing runs, so it needs no example and no GPU."""
    graph, path = read_graph(source, int8), _target(target)
    return _write_onnx(path, graph, axes) if is_onnx(target) else _write(path, graph)
