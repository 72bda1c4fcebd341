"""What a model does to its input, as steps on values. docs/format.md says what each step means."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from spconv.pytorch._layers.folding import Part
from spconv.pytorch._sparse.sites import Route, SiteSet

if TYPE_CHECKING:
    from spconv.pytorch._layers.voxelize import Voxelize


@dataclass(eq=False)
class Input:
    """The first features. With a voxelizer they are made from `points`, whose rows are a capacity."""

    voxelizer: Voxelize | None = None
    points: Tensor | None = None


@dataclass(eq=False)
class Indices:
    """A copy of some sites' coordinates."""


@dataclass(eq=False)
class Opaque:
    """Any other call. Nothing is known of it but what it read and where its results are."""

    what: str
    place: str = ""  # begins an error about it


@dataclass(eq=False)
class Epilogue:
    op: ClassVar[str] = "epilogue"

    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    epsilon: float | None = None
    residual: Node | None = None
    relu: bool = False

    def parts(self) -> list[Part]:
        present = {
            Part.BIAS: self.bias,
            Part.NORM: self.variance,
            Part.ADD: self.residual,
            Part.RELU: self.relu or None,
        }
        return [part for part, value in present.items() if value is not None]


@dataclass(eq=False)
class Convolution:
    op: ClassVar[str] = "convolution"

    rulebook: Route
    channels: int
    groups: int
    weight: Tensor  # [channels, taps, input channels / groups]
    inverse: bool = False
    allow_tf32: bool = False
    epilogue: Epilogue = field(default_factory=Epilogue)


@dataclass(eq=False)
class Pool:
    op: str
    rulebook: Route
    floor_at_zero: bool = False


@dataclass(eq=False)
class Concatenate:
    op: ClassVar[str] = "concatenate"


@dataclass(eq=False)
class Dense:
    op: ClassVar[str] = "dense"

    channels_last: bool
    shape: list[int]


Step = Input | Indices | Opaque | Epilogue | Convolution | Pool | Concatenate | Dense


@dataclass(eq=False)
class Node:
    """A step, and the value that it makes."""

    step: Step
    inputs: list[Node]
    sites: SiteSet | None  # None if it is dense
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def epilogue(self) -> Epilogue | None:
        step = self.step
        return step.epilogue if isinstance(step, Convolution) else step if isinstance(step, Epilogue) else None

    def reads(self) -> list[Node]:
        residual = None if self.epilogue is None else self.epilogue.residual
        return self.inputs if residual is None else [*self.inputs, residual]


@dataclass
class Graph:
    nodes: list[Node]  # in the order of running, from the input on
    outputs: dict[str, Node]

    def drop_unused(self) -> None:
        needed = {self.nodes[0], *self.outputs.values()}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.reads())
        self.nodes = [node for node in self.nodes if node in needed]
