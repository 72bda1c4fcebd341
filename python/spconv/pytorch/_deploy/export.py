"""`export`: record a model as a graph, fold it, and write it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from spconv.pytorch._deploy import writer
from spconv.pytorch._deploy.folding import fold
from spconv.pytorch._deploy.graph import Graph
from spconv.pytorch._deploy.lowering import Lowering
from spconv.pytorch._deploy.padded import PaddedModel
from spconv.pytorch._deploy.recording import Output
from spconv.pytorch._torch_compat import pytree


def _named(tree: Any, path: str = "") -> Iterator[tuple[str, Output]]:
    """The tensors of a result, each with its keys and positions joined by dots."""
    if isinstance(tree, Output):
        yield path or "output", tree
    elif isinstance(tree, (Mapping, list, tuple)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(item, f"{path}.{key}" if path else str(key))


def graph_of(padded: PaddedModel, example: Any) -> Graph:
    """What the model does to its input, with nothing folded yet."""
    lowering = Lowering()
    recording = padded.checked(example, lowering)
    try:
        named = list(_named(pytree.tree_unflatten(recording.outputs, recording.structure)))
        outputs = {name: (output.values, output.sites) for name, output in named}
        if not outputs or len(outputs) != sum(isinstance(leaf, Output) for leaf in recording.outputs):
            raise ValueError(
                f"the model must return tensors whose names differ, but gave {[name for name, _ in named]}"
            )
        graph = lowering.finish(outputs)
    finally:
        recording.release()
    graph.drop_unused()
    return graph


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
    path = Path(path).resolve()  # so that a link stays one
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    graph = graph_of(PaddedModel(model, example, max_voxels, max_points, capacities), example)
    writer.check(graph)
    fold(graph)
    network, tensors = writer.describe(graph)
    writer.write(path, network, tensors)
    return writer.capacities_in(network)
