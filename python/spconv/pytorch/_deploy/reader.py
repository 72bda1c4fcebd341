"""A network file as a graph: the Python twin of src/network/. docs/format.md defines the file."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.assembly import Assembly, StoredSites, at, stored_join, stored_route
from spconv.pytorch._deploy.fields import Field, quoted
from spconv.pytorch._deploy.format import (
    DTYPES,
    KINDS,
    MAX_AXES,
    MAX_BATCH_SIZE,
    MAX_CHANNELS,
    MAX_ENTRIES,
    MAX_STRUCTURE,
    VERSION,
    VERSION_1_STEPS,
    checksum,
    require,
    stack_name,
)
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._layers.voxelize import Voxelize
from spconv.pytorch._sparse.checks import MAX_ROWS
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import SUBMANIFOLD, TRANSPOSED, Window, window_from_sizes

_MAX_DIMS, _TENSORS_PER_STEP = 4, 6
_REDUCTIONS = {name: name for name in ("max", "mean", "sum")}
_FUNCTIONS = {name: name for name in ("gelu", "gelu_tanh", "silu", "leaky_relu", "sigmoid")}
_Rulebook = TypeVar("_Rulebook", Route, graph.Join)


def read(path: Path) -> Graph:
    """Raises ValueError unless the file is whole, of a known version, and makes sense."""
    try:
        with safe_open(path, "pt") as file:
            metadata = Field(file.metadata() or {}, "the metadata")
            version = _known_version(metadata)
            structure, names = metadata["network"].text(), file.keys()
            require("the length of the structure", len(structure), 0, MAX_STRUCTURE)
            require("the number of tensors", len(names), 0, _TENSORS_PER_STEP * MAX_ENTRIES)
            tensors = {name: _stored(file, name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"this is not a safetensors file, or is truncated or damaged: {str(error)[:200]}") from None
    if checksum(structure, tensors) != _decimal(metadata["crc32"]):
        raise ValueError("the file is damaged: its checksum does not match")
    return _Reader(version, tensors, Field.parse(structure, "network")).graph


def _decimal(field: Field) -> int:
    if not re.fullmatch("[0-9]{1,18}", field.text()):
        raise ValueError(f"{field.path} must be a decimal number")
    return int(field.text())


def _known_version(metadata: Field) -> int:
    if "spconv_version" not in metadata:
        raise ValueError("this is not a network from spconv.pytorch.export: its metadata has no spconv_version")
    version = _decimal(metadata["spconv_version"])
    if version > VERSION:
        raise ValueError(
            f"the file has format version {version}, but this spconv reads up to version {VERSION}; it needs a later "
            "spconv"
        )
    if version == 0:
        raise ValueError("the file is damaged: there is no format version 0")
    return version


def _stored(file: Any, name: str) -> Tensor:
    """A copy, since the file is mapped and may yet be replaced."""
    entry = file.get_slice(name)
    dtype, shape = entry.get_dtype(), entry.get_shape()
    if dtype not in (*DTYPES, "I8") or not 1 <= len(shape) <= 3 or 0 in shape:
        raise ValueError(f"tensor {quoted(name)} is {dtype} {quoted(shape)}, as no weight is")
    tensor: Tensor = file.get_tensor(name).clone()
    return tensor


class _Reader:
    def __init__(self, version: int, tensors: dict[str, Tensor], network: Field) -> None:
        self._format_version, self._tensors = version, tensors
        self._names: set[str] = set()
        self._sites: dict[str, SiteSet] = {}
        self._assembly = self._input(network)
        self._rulebooks = [
            self._join(field) if field["kind"].text() == "join" else self._route(field)
            for field in network["rulebooks"].items(MAX_ENTRIES)
        ]
        for field in network["steps"].items(MAX_ENTRIES):
            step, inputs = self._step(field), [self._value(x) for x in field["inputs"].items(MAX_ENTRIES)]
            with at(field.path):
                self._assembly.add(step, inputs)

        listed = network["outputs"].items(MAX_ENTRIES)
        outputs = {field["name"].text(): self._value(field["value"]) for field in listed}
        if not outputs or len(outputs) != len(listed):
            raise ValueError("the network must have outputs, whose names differ")
        if int8 := [name for name, node in outputs.items() if node.scale is not None]:
            raise ValueError(f"the network's output {quoted(int8[0])} is int8, which an output cannot be")
        self.graph = Graph(self._assembly.nodes, outputs)

    def _require_version_2(self, field: Field, what: str) -> None:
        if self._format_version == 1:
            raise ValueError(f"{field.path} is a {what}, which format version 1 does not have")

    def _taken(self, name: str) -> str:
        if name in self._names:
            raise ValueError(f"two capacities are named {quoted(name)}")
        self._names.add(name)
        return name

    def _capacity(self, field: Field) -> tuple[str, int]:
        return self._taken(field["name"].text()), field["capacity"].integer(1, MAX_ROWS)

    def _input(self, network: Field) -> Assembly:
        field, dtype = network["input"], network["dtype"].choice(DTYPES)
        name, rows = self._capacity(field)
        shape, batch_size = field["shape"].integers(_MAX_DIMS), field["batch_size"].integer(1, MAX_BATCH_SIZE)
        channels = field["channels"].integer(1, MAX_CHANNELS)
        with at(field.path):
            sites = self._sites[name] = StoredSites(name, rows, shape, batch_size)
        step = self._voxelizer(network["voxelizer"], shape, channels) if "voxelizer" in network else graph.Input()
        return Assembly(step, sites, channels, dtype)

    def _voxelizer(self, field: Field, shape: list[int], channels: int) -> graph.Input:
        size, low, high = ([x.number() for x in field[key].items(_MAX_DIMS)] for key in ("voxel_size", "low", "high"))
        if not len(size) == len(low) == len(high) == len(shape) <= channels:
            raise ValueError(f"the axes of {field.path} do not suit the input's shape and channels")
        points_per_voxel = field["points_per_voxel"].integer(0, MAX_ROWS)
        voxels_per_cloud = None
        if "voxels_per_cloud" in field:
            self._require_version_2(field["voxels_per_cloud"], "limit")
            voxels_per_cloud = field["voxels_per_cloud"].integer(1, MAX_ROWS)
        with at(field.path):
            layer = Voxelize(size, low + high, points_per_voxel or None, shape, max_num_voxels=voxels_per_cloud)
        return graph.Input(layer, torch.empty(self._capacity(field)[1], channels, dtype=torch.float32, device="meta"))

    def _route(self, field: Field) -> Route:
        kind, sites = field["kind"].choice(KINDS), field["sites"].choice(self._sites)
        sizes = [field[key].integers(_MAX_DIMS) for key in Window._fields[1:]]
        window = window_from_sizes(sizes, kind == SUBMANIFOLD, kind == TRANSPOSED)
        name, rows = ("", 0) if window.is_submanifold else self._capacity(field)
        with at(field.path):
            route = stored_route(sites, window, name, rows)
        if not window.is_submanifold:
            self._sites[name] = route.output
        return route

    def _join(self, field: Field) -> graph.Join:
        self._require_version_2(field, "join")
        levels = [name.choice(self._sites) for name in field["levels"].items(MAX_ENTRIES)]
        scales = [scale.integer(1, MAX_ROWS) for scale in field["scales"].items(MAX_ENTRIES)]
        name, rows = self._capacity(field)
        self._taken(stack_name(name))
        with at(field.path):
            join = stored_join(levels, scales, name, rows)
        self._sites[name] = join.output
        return join

    def _rulebook(self, step: Field, kind: type[_Rulebook]) -> _Rulebook:
        if not isinstance(rulebook := step["rulebook"].position_in(self._rulebooks), kind):
            raise ValueError(f"{step.path} {'needs' if kind is graph.Join else 'cannot take'} a join as its rulebook")
        return rulebook

    def _value(self, field: Field) -> Node:
        return field.position_in(self._assembly.nodes)

    def _tensor(self, field: Field, dtype: torch.dtype) -> Tensor:
        tensor = field.choice(self._tensors)
        if tensor.dtype is not dtype:
            raise ValueError(f"{field.path} must be {dtype}, not {tensor.dtype}")
        return tensor

    def _vector(self, field: Field, key: str) -> Tensor | None:
        return self._tensor(field[key], torch.float32) if key in field else None

    def _step(self, field: Field) -> graph.Step:
        readers: dict[str, Callable[[Field], graph.Step]] = {
            "convolution": self._convolution,
            "epilogue": self._epilogue,
            **{op: partial(self._pool, op) for op in ("max_pool", "average_pool", "sum_pool")},
            "concatenate": lambda _: graph.Concatenate(),
            "dense": lambda f: graph.Dense(f.flag("channels_last"), f["shape"].integers(MAX_AXES)),
            **{op: partial(self._unpool, op) for op in ("average_unpool", "max_unpool")},
            "global_pool": lambda f: graph.GlobalPool(f["reduce"].choice(_REDUCTIONS), f["shape"].integers(MAX_AXES)),
            "join_levels": lambda f: graph.JoinLevels(self._rulebook(f, graph.Join)),
            "activation": self._activation,
            "layer_norm": self._layer_norm,
            "sum_channels": lambda f: graph.SumChannels(f["channels"].integer(1, MAX_CHANNELS)),
            "permute": lambda f: graph.Permute(*(f[key].integers(MAX_AXES) for key in ("view", "axes", "shape"))),
            "quantize": lambda f: graph.Quantize(f["scale"].fp32()),
            "dequantize": lambda _: graph.Dequantize(),
            "int8_convolution": self._int8_convolution,
        }
        reader = field["op"].choice(readers)
        if (op := field["op"].text()) not in VERSION_1_STEPS:
            self._require_version_2(field, op)
        return reader(field)

    def _convolution(self, field: Field) -> graph.Convolution:
        return graph.Convolution(
            self._rulebook(field, Route),
            field["channels"].integer(1, MAX_CHANNELS),
            field["groups"].integer(1, MAX_CHANNELS),
            self._tensor(field["weight"], self._assembly.dtype),
            field.flag("inverse"),
            field.flag("allow_tf32"),
            self._epilogue(field),
        )

    def _int8_convolution(self, field: Field) -> graph.Int8Convolution:
        return graph.Int8Convolution(
            self._rulebook(field, Route),
            field["channels"].integer(1, MAX_CHANNELS),
            self._tensor(field["weight"], torch.int8),
            self._tensor(field["weight_scale"], torch.float32),
            field.flag("inverse"),
            self._vector(field, "bias"),
            self._residual(field),
            field.flag("relu"),
            field["output_scale"].fp32() if "output_scale" in field else None,
        )

    def _residual(self, field: Field) -> Node | None:
        return self._value(field["residual"]) if "residual" in field else None

    def _epilogue(self, field: Field) -> graph.Epilogue:
        bias, mean, variance, scale, shift = (
            self._vector(field, key) for key in ("bias", "mean", "variance", "scale", "shift")
        )
        epsilon = None if variance is None else field["epsilon"].number()
        return graph.Epilogue(bias, mean, variance, scale, shift, epsilon, self._residual(field), field.flag("relu"))

    def _pool(self, op: str, field: Field) -> graph.Pool:
        return graph.Pool(op, self._rulebook(field, Route), field.flag("floor_at_zero"))

    def _unpool(self, op: str, field: Field) -> graph.Unpool:
        return graph.Unpool(op, self._rulebook(field, Route))

    def _activation(self, field: Field) -> graph.Activation:
        function = field["function"].choice(_FUNCTIONS)
        return graph.Activation(function, field["slope"].number() if function == "leaky_relu" else None)

    def _layer_norm(self, field: Field) -> graph.LayerNorm:
        return graph.LayerNorm(self._vector(field, "scale"), self._vector(field, "shift"), field["epsilon"].number())
