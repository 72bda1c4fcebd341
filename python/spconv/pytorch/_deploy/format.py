"""What the writer and the reader of network files agree on. docs/format.md defines the file."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._deploy.fields import MAX_FLOAT
from spconv.pytorch._deploy.graph import Node, Permute
from spconv.pytorch._ops.int8 import LEAST_SCALE, MOST_SCALE
from spconv.pytorch._sparse.checks import MAX_ROWS
from spconv.pytorch._sparse.window import REGULAR, SUBMANIFOLD, TRANSPOSED

VERSION = 2
VERSION_1_STEPS = frozenset(("convolution", "epilogue", "max_pool", "average_pool", "concatenate", "dense"))
DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
KINDS = {"submanifold": SUBMANIFOLD, "regular": REGULAR, "transposed": TRANSPOSED}
MAX_CHANNELS, MAX_BATCH_SIZE, MAX_BYTES = 2**15, 2**16, 2**40
MAX_ENTRIES = 2**14  # of steps, rulebooks, outputs, or a step's inputs
MAX_STRUCTURE = 2**23  # characters, which Python reads in seconds
MAX_AXES, MAX_PERMUTED_AXES = 64, 8


def stack_name(joined: str) -> str:
    """No capacity may have it: the runtime counts a join's rows under this name, before they are merged."""
    return f"{joined} (stacked)"


def require(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"{what} is {value:,}, but in a network file it must be from {low:,} to {high:,}")


def check_limits(node: Node) -> None:
    require("the number of axes of a value", len(node.shape), 0, MAX_AXES)
    require("the number of bytes in a value", math.prod(node.shape) * node.dtype.itemsize, 0, MAX_BYTES)
    require("the number of a step's inputs", len(node.inputs), 0, MAX_ENTRIES)
    if node.sites is not None:
        require("a capacity", node.sites.rows, 1, MAX_ROWS)
        require("the batch size", node.sites.batch_size, 1, MAX_BATCH_SIZE)
        require("a number of channels", node.shape[1], 1, MAX_CHANNELS)
    if node.scale is not None:
        require("a scale", node.scale, LEAST_SCALE, MOST_SCALE)
    step: Any = node.step
    if isinstance(step, Permute):
        require("the number of axes that are permuted", len(step.view), 0, MAX_PERMUTED_AXES)
    for name, value in vars(node.epilogue or step).items():
        if isinstance(value, float):
            require(f"a step's {name}", value, -MAX_FLOAT, MAX_FLOAT)
    if getattr(step, "inverse", False) and step.rulebook.window.is_submanifold:
        raise ValueError("a network file cannot hold the inverse of a submanifold layer")


def checksum(structure: str, tensors: Mapping[str, Tensor]) -> int:
    crc = zlib.crc32(structure.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return crc
