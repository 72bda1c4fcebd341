"""A graph as a network file, for `spconv::Network`. docs/format.md defines the file, and its reader's limits."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from spconv.pytorch._deploy.format import (
    DTYPES,
    KINDS,
    MAX_ENTRIES,
    MAX_STRUCTURE,
    VERSION_1_STEPS,
    check_limits,
    checksum,
    require,
    stack_name,
)
from spconv.pytorch._deploy.graph import Epilogue, Graph, Indices, Input, Int8Convolution, Join, Node, Opaque
from spconv.pytorch._deploy.padding import POINTS
from spconv.pytorch._sparse.checks import MAX_ROWS
from spconv.pytorch._sparse.sites import Route

_DTYPES = {dtype: name for name, dtype in DTYPES.items()}
_KINDS = {kind: name for name, kind in KINDS.items()}


def check(graph: Graph) -> None:
    """Raises for the first node that a file cannot hold. Folding keeps a graph that passes writable."""
    dtype = graph.nodes[0].dtype
    if dtype not in _DTYPES:
        raise TypeError(f"an exported network has fp16, bf16 or fp32 features, not {dtype}")
    for node in graph.nodes:
        step = node.step
        if isinstance(step, Opaque):
            raise ValueError(
                f"{node.place}{step.what} cannot be exported. A file holds sparse convolutions, linear layers, pools, "
                "unpooling, JoinLevels, batch and layer norm, the usual activations, addition, concatenation and sums "
                "of channels, and a final dense() that may be permuted: docs/cpp.md has the list"
            )
        if node.dtype is not dtype and node.scale is None and not isinstance(step, Indices):
            raise TypeError(
                f"a step turns {dtype} features into {node.dtype}, but an exported network has one dtype. Convert the "
                "whole model, as half() does, and leave autocast off"
            )


def _describe_input(node: Node) -> dict[str, Any]:
    step, sites = node.step, node.sites
    assert isinstance(step, Input) and sites is not None
    network: dict[str, Any] = {"dtype": _DTYPES[node.dtype]}
    network["input"] = {
        "name": _name_of(sites),
        "capacity": sites.rows,
        "batch_size": sites.batch_size,
        "shape": sites.shape,
        "channels": node.shape[1],
    }
    if (layer := step.voxelizer) is not None and (points := step.points) is not None:
        if points.dtype is not torch.float32:
            raise TypeError(f"an exported network takes fp32 points, not {points.dtype}")
        require("max_num_points_per_voxel", layer.max_num_points_per_voxel or 0, 0, MAX_ROWS)
        require("max_points", len(points), 1, MAX_ROWS)
        ndim = len(layer.vsize_xyz)
        network["voxelizer"] = {
            "name": POINTS,
            "capacity": len(points),
            "voxel_size": layer.vsize_xyz,
            "low": layer.coors_range_xyz[:ndim],
            "high": layer.coors_range_xyz[ndim:],
            "points_per_voxel": layer.max_num_points_per_voxel or 0,
        }
        if layer.max_num_voxels is not None:
            require("max_num_voxels", layer.max_num_voxels, 1, MAX_ROWS)
            network["voxelizer"]["voxels_per_cloud"] = layer.max_num_voxels
    return network


def _name_of(sites: Any) -> str:
    name: str = sites.name
    return name


def _describe_rulebook(route: Route | Join) -> dict[str, Any]:
    if isinstance(route, Join):
        require("a scale", max(route.scales), 1, MAX_ROWS)
        levels = {"kind": "join", "levels": [*map(_name_of, route.levels)], "scales": route.scales}
        return {**levels, "name": _name_of(route.output), "capacity": route.output.rows}
    rulebook = {"sites": _name_of(route.input), **route.window._asdict(), "kind": _KINDS[route.window.kind]}
    if route.window.is_submanifold:
        return rulebook
    return {**rulebook, "name": _name_of(route.output), "capacity": route.output.rows}


def _keys_of(step: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(step):
        value = getattr(step, field.name)
        if isinstance(value, Epilogue):
            yield from _keys_of(value)
        elif value is not None and value is not False:
            yield field.name, value


def describe(graph: Graph) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The structure and the tensors of a graph that has passed `check`."""
    require("the number of steps", len(graph.nodes) - 1, 0, MAX_ENTRIES)
    require("the number of outputs", len(graph.outputs), 1, MAX_ENTRIES)
    for node in graph.nodes:
        check_limits(node)
    network = _describe_input(graph.nodes[0])
    positions = {node: position for position, node in enumerate(graph.nodes)}
    rulebooks: list[dict[str, Any]] = []
    tensors: dict[str, Tensor] = {}

    def reference(node: Node, key: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            name = f"{positions[node]}.{key}"
            weights = torch.int8 if isinstance(node.step, Int8Convolution) else node.dtype
            tensors[name] = value.to("cpu", weights if key == "weight" else torch.float32, copy=True).contiguous()
            return name
        if isinstance(value, (Route, Join)):
            if (rulebook := _describe_rulebook(value)) not in rulebooks:
                rulebooks.append(rulebook)
            return rulebooks.index(rulebook)
        return positions[value] if isinstance(value, Node) else value

    network["steps"] = [
        {"op": node.step.op, "inputs": [positions[x] for x in node.inputs]}  # type: ignore[union-attr]
        | {key: reference(node, key, value) for key, value in _keys_of(node.step)}
        for node in graph.nodes[1:]
    ]
    network["rulebooks"] = rulebooks
    if taken := {stack_name(each["name"]) for each in rulebooks if "levels" in each} & capacities_in(network).keys():
        raise ValueError(f"a network file keeps the name {taken.pop()!r} for itself; give that layer another")
    network["outputs"] = [{"name": name, "value": positions[node]} for name, node in graph.outputs.items()]
    return network, tensors


def capacities_in(network: dict[str, Any]) -> dict[str, int]:
    parts = [network.get("voxelizer", {}), network["input"], *network["rulebooks"]]
    return {part["name"]: part["capacity"] for part in parts if "capacity" in part}


def serialize(network: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    """In the lowest version that has every step, so that as many releases as possible read it."""
    has_old_steps = all(step["op"] in VERSION_1_STEPS for step in network["steps"])
    version = 1 if has_old_steps and "voxels_per_cloud" not in network.get("voxelizer", {}) else 2
    # Not escaped: the reader refuses a lone surrogate in a name, and so does encoding it.
    structure = json.dumps(network, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
    require("the length of the structure", len(structure), 0, MAX_STRUCTURE)
    data = save(
        tensors, {"spconv_version": str(version), "network": structure, "crc32": str(checksum(structure, tensors))}
    )

    # safetensors orders the metadata at random.
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end]), separators=(",", ":"), sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data[end:]
