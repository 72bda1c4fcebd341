"""A network's structure and weights as one file, for `spconv::Network`. docs/format.md defines the file."""

from __future__ import annotations

import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from spconv._native import _C
from spconv.pytorch._deploy.inputs import Clouds
from spconv.pytorch._deploy.run import INPUT, POINTS, Output, Route, Run
from spconv.pytorch._deploy.steps import Node, translate
from spconv.pytorch._deploy.trace import Trace

_VERSION = 1
_DTYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}
_KINDS = {_C.SUBMANIFOLD: "submanifold", _C.REGULAR: "regular", _C.TRANSPOSED: "transposed"}


def _named(tree: Any, path: str = "") -> Iterator[tuple[str, Output]]:
    """The tensors of a result, each with its keys and positions joined by dots."""
    if isinstance(tree, Output):
        yield path or "output", tree
    elif isinstance(tree, (Mapping, list, tuple)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(item, f"{path}.{key}" if path else str(key))


def _describe_input(run: Run, trace: Trace) -> tuple[dict[str, Any], torch.dtype]:
    first = next(step for step in run.steps if step.operation in (INPUT, "voxelize"))
    sites, dtype = run.sites[0], first.result.dtype
    if dtype not in _DTYPES:
        raise TypeError(f"an exported network has fp16, bf16 or fp32 features, not {dtype}")
    network: dict[str, Any] = {"dtype": _DTYPES[dtype]}
    network["input"] = {
        "name": sites.name,
        "capacity": sites.rows,
        "batch_size": sites.batch_size,
        "shape": sites.shape,
        "channels": first.result.shape[1],
    }
    if isinstance(trace.inputs, Clouds):
        (layer,), points = first.arguments, trace.inputs.points
        if points.dtype is not torch.float32:
            raise TypeError(f"an exported network takes fp32 points, not {points.dtype}")
        ndim = len(layer.vsize_xyz)
        network["voxelizer"] = {
            "name": POINTS,
            "capacity": len(points),
            "voxel_size": layer.vsize_xyz,
            "low": layer.coors_range_xyz[:ndim],
            "high": layer.coors_range_xyz[ndim:],
            "points_per_voxel": layer.max_num_points_per_voxel or 0,
        }
    return network, dtype


def _describe_rulebook(route: Route) -> dict[str, Any]:
    kind, *sizes = route.window.fields
    by_axis = dict(zip(("kernel", "stride", "padding", "dilation", "output_padding"), sizes, strict=True))
    rulebook = {"sites": route.input.name, "kind": _KINDS[kind], **by_axis}
    if route.window.is_submanifold:
        return rulebook
    return {**rulebook, "name": route.output.name, "capacity": route.output.rows}


def _describe(run: Run, trace: Trace) -> tuple[dict[str, Any], dict[str, Tensor]]:
    named = list(_named(pytree.tree_unflatten(run.outputs, run.structure)))
    outputs = dict(named)
    if not outputs or len(outputs) != sum(isinstance(leaf, Output) for leaf in run.outputs):
        raise ValueError(f"the model must return tensors whose names differ, but gave {[name for name, _ in named]}")
    nodes, results = translate(run, list(outputs.values()))
    network, dtype = _describe_input(run, trace)
    positions = {node: position for position, node in enumerate(nodes)}
    routes: dict[Route, int] = {}
    tensors: dict[str, Tensor] = {}

    def reference(node: Node, key: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            name = f"{positions[node]}.{key}"
            tensors[name] = (
                value.detach().to("cpu", dtype if key == "weight" else torch.float32, copy=True).contiguous()
            )
            return name
        if isinstance(value, Route):
            return routes.setdefault(value, len(routes))
        return positions[value] if isinstance(value, Node) else value

    network["steps"] = [
        {"op": node.op, "inputs": [positions[x] for x in node.inputs]}
        | {key: reference(node, key, value) for key, value in node.fields.items()}
        for node in nodes[1:]
    ]
    network["rulebooks"] = [_describe_rulebook(route) for route in routes]
    network["outputs"] = [{"name": name, "value": positions[node]} for name, node in zip(outputs, results, strict=True)]
    return network, tensors


def _write(path: Path, network: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    structure = json.dumps(network, separators=(",", ":"), allow_nan=False)
    checksum = zlib.crc32(structure.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    metadata = {"spconv_version": str(_VERSION), "network": structure, "crc32": str(checksum)}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that a failure leaves the old file whole
        draft = Path(folder, path.name)
        draft.write_bytes(save(tensors, metadata))
        draft.replace(path)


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
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    trace = Trace(model, example, max_voxels, max_points, capacities)
    run = trace.checked_run(keeps_steps=True)
    try:
        with torch.no_grad():
            network, tensors = _describe(run, trace)
    finally:
        run.release()
    _write(path, network, tensors)
    parts = [network.get("voxelizer", {}), network["input"], *network["rulebooks"]]
    return {part["name"]: part["capacity"] for part in parts if "capacity" in part}
