"""The steps of one forward, and the conditions under which the forward takes just these steps.

Each step is kept exactly as the forward wrote it. A run of steps that are all understood is a stretch, which also has
a second form, in terms of features and sites. Only that form is folded, and it is used only if the stretch's
conditions hold as it begins. Nothing is assumed about any other step, and nothing moves across one.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from spconv.pytorch.core import SparseConvTensor

# Holds while `read(key) is value`.
Guard = tuple[Callable[[Any], Any], Any, object]


class Guards(dict[object, Guard]):
    def read(self, read: Callable[[Any], Any], key: Any) -> Any:
        value = read(key)
        self[read, key if type(key) is str else id(key)] = read, key, value
        return value


class Kind(enum.Enum):
    SPARSE = enum.auto()
    TENSOR = enum.auto()


class Role(enum.Enum):
    CONV = enum.auto()
    NORM = enum.auto()
    ADD = enum.auto()
    RELU = enum.auto()
    FEATURES = enum.auto()  # x.features
    REPLACE = enum.auto()  # x.replace_feature(features)
    SITES = enum.auto()  # reads nothing of a sparse tensor but its sites
    PARAMETER = enum.auto()
    OTHER = enum.auto()


@dataclass(eq=False, repr=False)
class Node:
    """`function(*operands)`, and its result. An operand that is not a node is a constant."""

    function: Any
    operands: tuple[Any, ...] = ()
    name: str = ""
    role: Role = Role.OTHER
    module: Any = None
    writes: bool = False  # to its first operand
    kind: Kind | None = None
    is_certain: bool = False  # of its kind, even if the conditions of its stretch fail
    follows: str = ""  # the convolution whose epilogue it could be part of
    obstacle: str = ""  # why it was not folded


@dataclass(eq=False)
class Dense:
    """A tensor. After a step in place, `node` is that step."""

    node: Node


class Sparse:
    """A sparse tensor. If the stretch made it, it need not exist: it is the sites of `base`, with `features`."""

    def __init__(self, stretch: Stretch, base: Node, features: Dense | None = None, is_base: bool = True) -> None:
        self.stretch, self.base, self.held, self.is_base = stretch, base, features, is_base

    @property
    def _features(self) -> Dense:
        return self.held or Dense(self.stretch.add(_features, self.base, role=Role.FEATURES))

    @_features.setter
    def _features(self, features: Dense) -> None:
        if self.held is None:
            self.stretch.add(setattr, self.base, "_features", features, name="an assignment to features", writes=True)
        else:
            self.held, self.is_base = features, False

    def replace_feature(self, features: Dense) -> Sparse:
        return Sparse(self.stretch, self.base, features, is_base=False)


@dataclass(eq=False)
class Site:
    """An attribute of a sparse tensor's sites. No step of a stretch uses or changes one, so it is read at the end."""

    owner: Sparse
    name: str


Value = Dense | Sparse | Site | Node


@dataclass(eq=False)
class Stretch:
    written: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # the second form
    after: list[Node] = field(default_factory=list)  # the steps up to the next stretch
    values: dict[Node, Value] = field(default_factory=dict)  # what the written steps are in the second form
    inputs: dict[Node, Kind] = field(default_factory=dict)  # from earlier steps, with the kind that each must have
    guards: Guards = field(default_factory=Guards)
    results: dict[Node, Node] = field(default_factory=dict)  # the written steps that are used later, and their twins

    def value(self, written: Node) -> Any:
        if written not in self.values:
            assert written.kind is not None
            self.inputs[written] = written.kind
            self.values[written] = Sparse(self, written) if written.kind is Kind.SPARSE else Dense(written)
        return self.values[written]

    def add(self, function: Any, *operands: Any, **about: Any) -> Node:
        self.nodes.append(Node(function, tuple(map(self.node_of, operands)), **about))
        return self.nodes[-1]

    def node_of(self, value: Any) -> Any:
        if isinstance(value, Dense):
            return value.node
        if not isinstance(value, Sparse):
            return value
        return value.base if value.is_base else self.add(replace_feature, value.base, value.held, role=Role.REPLACE)

    def finish(self, used_later: set[Node]) -> None:
        """Makes the values that outlive the stretch, each once."""
        outliving = {step: self.values[step] for step in self.written if step in used_later}
        made = {value: self.node_of(value) for value in dict.fromkeys(outliving.values())}
        for site in [value for value in made if isinstance(value, Site)]:
            if site.owner in made or site.owner.held is None:
                made[site] = self.add(getattr, made.get(site.owner, site.owner.base), site.name, role=Role.SITES)
            else:
                made[site] = self.add(_attribute_of_a_copy, site.owner.base, site.name, role=Role.SITES)
        self.results = {step: made[value] for step, value in outliving.items()}


class Recording:
    def __init__(self, inputs: int) -> None:
        self.inputs = [Node(None, name="an argument") for _ in range(inputs)]
        self.stretches = [Stretch()]
        self.guards = Guards()
        self.sparse_inputs: set[Node] = set()  # the forward has asked about them
        self.inlined: set[object] = set()  # containers whose members were recorded in their place
        self.last_opaque: Stretch | None = None  # the last stretch with steps after it

    @property
    def stretch(self) -> Stretch:
        if self.stretches[-1].after:
            self.stretches.append(Stretch())
        return self.stretches[-1]

    def read(self, read: Callable[[Any], Any], key: Any, name: str) -> Any:
        """Reads a value that decides which steps there are. Steps that are not understood could change it."""
        value = self.guards.read(read, key)
        if self.last_opaque is not None:
            after = self.last_opaque.after
            if after[-1].function is not _check_unchanged:
                after.append(Node(_check_unchanged, ([],)))
            after[-1].operands[0].append((read, key, value, name))
        return value

    def opaque(self, name: str, function: Any, *operands: Any, obstacle: str = "") -> Node:
        """A step that may do anything."""
        step = Node(function, operands, name, obstacle=obstacle)
        self.last_opaque = self.stretches[-1]
        self.last_opaque.after.append(step)
        return step

    def understood(self, value: Value, function: Any, *operands: Any) -> Node:
        """A step whose second form, which gave `value`, is in the stretch already."""
        step, stretch = Node(function, operands), self.stretch
        stretch.written.append(step)
        stretch.values[step] = value
        if isinstance(value, Sparse):
            source = value.held.node if value.held else value.base
            step.kind, step.follows = Kind.SPARSE, source.follows
            step.is_certain = value.base.is_certain or value.base in self.stretches[0].inputs
        elif isinstance(value, Dense):
            step.kind, step.is_certain, step.follows = Kind.TENSOR, value.node.is_certain, value.node.follows
        step.is_certain |= stretch is self.stretches[0]  # whose conditions are checked before anything runs
        return step

    def expect(self, value: object, kind: Kind) -> bool:
        """Takes a value of unknown kind for this one, on which the stretches that use it then depend."""
        if not isinstance(value, Node):
            return False
        if value.kind is None and value not in self.stretch.values:
            value.kind = kind
        return value.kind is kind

    def certain_kind(self, value: Node) -> Kind | None:
        """A kind on which the forward may branch. An argument is taken for a sparse tensor, and checked."""
        if value in self.inputs and self.expect(value, Kind.SPARSE):
            self.sparse_inputs.add(value)
            value.is_certain = True
            return Kind.SPARSE
        for stretch in self.stretches:
            self.guards.update(stretch.guards)
        return value.kind if value.is_certain else None

    def finish(self) -> None:
        used: set[Node] = set()
        for stretch in reversed(self.stretches):
            used.update(operand for step in stretch.after for operand in nodes_in(step))
            stretch.finish(used)
            used.update(operand for step in stretch.written for operand in nodes_in(step))


def nodes_in(node: Node) -> list[Node]:
    return [operand for operand in node.operands if isinstance(operand, Node)]


def _features(x: SparseConvTensor) -> Tensor:
    return x.features


def replace_feature(x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
    return x.replace_feature(features)


def _attribute_of_a_copy(x: SparseConvTensor, name: str) -> Any:
    return getattr(x.shadow_copy(), name)


def _check_unchanged(reads: list[tuple[Callable[[Any], Any], Any, object, str]]) -> None:
    for read, key, value, name in reads:
        if read(key) is not value:
            raise RuntimeError(
                f"{name} was changed in the middle of a fused forward; fuse the module's children instead"
            )
