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

    def affine(self, channels: int) -> tuple[Tensor, Tensor]:
        """The bias and the norm as one factor and one addend for each channel, in fp64 on the CPU."""

        def given(vector: Tensor | None, absent: float) -> Tensor:
            return torch.full([channels], absent, dtype=torch.float64) if vector is None else vector.cpu().double()

        factor = given(self.scale, 1) / (given(self.variance, 1) + (self.epsilon or 0)).sqrt()
        return factor, (given(self.bias, 0) - given(self.mean, 0)) * factor + given(self.shift, 0)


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


@dataclass(eq=False)
class Unpool:
    """Max unpooling has a second input: the features that were pooled."""

    op: str
    rulebook: Route


@dataclass(eq=False)
class GlobalPool:
    op: ClassVar[str] = "global_pool"

    reduce: str
    shape: list[int]


@dataclass(eq=False)
class Join:
    """To a join what a `Route` is to a window."""

    levels: list[SiteSet]
    scales: list[int]
    output: SiteSet


@dataclass(eq=False)
class JoinLevels:
    op: ClassVar[str] = "join_levels"

    rulebook: Join


@dataclass(eq=False)
class Activation:
    op: ClassVar[str] = "activation"

    function: str
    slope: float | None = None


@dataclass(eq=False)
class LayerNorm:
    op: ClassVar[str] = "layer_norm"

    scale: Tensor | None
    shift: Tensor | None
    epsilon: float


@dataclass(eq=False)
class SumChannels:
    op: ClassVar[str] = "sum_channels"

    channels: int


@dataclass(eq=False)
class Permute:
    """x.view(view).permute(axes).reshape(shape), of a dense value."""

    op: ClassVar[str] = "permute"

    view: list[int]
    axes: list[int]
    shape: list[int]


@dataclass(eq=False)
class Quantize:
    op: ClassVar[str] = "quantize"

    scale: float


@dataclass(eq=False)
class Dequantize:
    op: ClassVar[str] = "dequantize"


@dataclass(eq=False)
class Int8Convolution:
    op: ClassVar[str] = "int8_convolution"

    rulebook: Route
    channels: int
    weight: Tensor  # int8 [channels, taps, input channels]
    weight_scale: Tensor
    inverse: bool = False
    bias: Tensor | None = None
    residual: Node | None = None
    relu: bool = False
    output_scale: float | None = None  # None if the result is not int8


DenseStep = Dense | GlobalPool | Permute
"""Those whose result is dense. Their `shape` may be any with as many elements."""

Step = (
    Input
    | Indices
    | Opaque
    | Epilogue
    | Convolution
    | Pool
    | Concatenate
    | Unpool
    | JoinLevels
    | Activation
    | LayerNorm
    | SumChannels
    | DenseStep
    | Quantize
    | Dequantize
    | Int8Convolution
)


def place_of(module: str) -> str:
    """For a node that the module with this name made. The model itself has the empty name."""
    return f"in module {module}, " if module else ""


@dataclass(eq=False)
class Node:
    """A step, and the value that it makes."""

    step: Step
    inputs: list[Node]
    sites: SiteSet | None  # None if it is dense
    dtype: torch.dtype
    shape: tuple[int, ...]
    place: str = ""  # begins an error about it
    scale: float | None = field(init=False, default=None)  # if it is int8

    def __post_init__(self) -> None:
        match self.step:
            case Quantize(scale=scale) | Int8Convolution(output_scale=scale):
                self.scale = scale
            case Concatenate():
                self.scale = self.inputs[0].scale
        if self.scale is not None:
            self.dtype = torch.int8

    @property
    def epilogue(self) -> Epilogue | None:
        step = self.step
        return step.epilogue if isinstance(step, Convolution) else step if isinstance(step, Epilogue) else None

    @property
    def residual(self) -> Node | None:
        return getattr(self.epilogue or self.step, "residual", None)

    def reads(self) -> list[Node]:
        return self.inputs if self.residual is None else [*self.inputs, self.residual]


@dataclass
class Graph:
    nodes: list[Node]  # in the order of running, from the input on
    outputs: dict[str, Node]

    def readers(self) -> dict[Node, list[Node]]:
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for value in node.reads():
                readers[value].append(node)
        return readers

    def drop_unused(self) -> None:
        needed = {self.nodes[0], *self.outputs.values()}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.reads())
        self.nodes = [node for node in self.nodes if node in needed]
