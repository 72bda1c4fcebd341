"""The steps that are understood: layers, and operations on features. Each falls back on an opaque step."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from spconv.pytorch._fuse.copying import join
from spconv.pytorch._fuse.interpreter import IN_PLACE
from spconv.pytorch._fuse.recording import Dense, Guards, Kind, Node, Recording, Role, Site, Sparse
from spconv.pytorch._fuse.references import is_library, reach
from spconv.pytorch._layers.folding import calls_may_be_skipped, is_plain_natively, takes_epilogue
from spconv.pytorch._torch_compat import buffers_of, children_of, forward_hooks_of, has_global_hooks, is_plain
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.identity import Identity
from spconv.pytorch.modules import (
    SparseBatchNorm,
    SparseIdentity,
    SparseReLU,
    SparseSequential,
    SparseSyncBatchNorm,
    is_spconv_module,
)
from spconv.pytorch.pool import _SparseAvgPool, _SparseMaxPool

NORMS = (SparseBatchNorm, SparseSyncBatchNorm, nn.BatchNorm1d, nn.SyncBatchNorm)
SEQUENCES = (SparseSequential, nn.Sequential)
_KNOWN = (
    *(*NORMS, *SEQUENCES, SparseConvolution, _SparseMaxPool, _SparseAvgPool, SparseReLU, SparseIdentity, Identity),
    *(nn.ReLU, nn.Identity, nn.Dropout, nn.Linear),
)
_FORWARDS = {known: known.forward for known in _KNOWN}  # as they were before anyone could replace them
_REPLACE_FEATURE = SparseConvTensor.replace_feature
_COMPARISONS = (operator.eq, operator.ne, operator.contains)  # whose result need not be a tensor
NO_CONVOLUTION = "it does not follow a convolution"


def unfused_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_unfused_class", type(module))


def known_class(module: nn.Module) -> type[nn.Module] | None:
    """The library class whose forward the module's class keeps."""
    own = unfused_class(module)
    if own.__call__ is not nn.Module.__call__:
        return None
    if issubclass(own, SparseConvolution) and not takes_epilogue(module):
        return None
    if issubclass(own, nn.Sequential) and own.__iter__ is not nn.Sequential.__iter__:
        return None
    return next((known for known in _KNOWN if issubclass(own, known) and own.forward is _FORWARDS[known]), None)


def obstacle_of(module: nn.Module) -> str:
    if known_class(module) is None:
        return "its class has a forward of its own"
    return "" if is_plain(module) else "it has hooks, or its forward was replaced"


def _is_unchanged(kind: type[nn.Module], forward: object, module: nn.Module) -> bool:
    return type(module) is kind and kind.forward is forward and is_plain(module)


def _skippable(_: None) -> bool:
    return calls_may_be_skipped() and SparseConvTensor.replace_feature is _REPLACE_FEATURE


def _has_members(children: dict[str, Any], items: list[tuple[str, Any]]) -> bool:
    return list(children.items()) == items


def _check_assignable(x: SparseConvTensor) -> None:
    x.features = x._features


def _check_same_sites(a: SparseConvTensor, b: SparseConvTensor) -> None:
    a._addend(b)


def _note_input(container: Any, member: nn.Module, x: object) -> None:
    if isinstance(x, SparseConvTensor):
        container._inputs[id(member)] = x._features.shape, x._shape, x.batch_size


class _Code:
    """The hooks, children and functions that a module and those below it hold. Others might change more than these."""

    def __init__(self, module: nn.Module) -> None:
        self._plain = [m for m in module.modules() if is_plain(m) and is_library(unfused_class(m))]
        tables: list[dict[Any, Any]] = [children_of(m) for m in self._plain if children_of(m)]
        for m in module.modules():
            if not (is_plain(m) and is_library(unfused_class(m))):
                tables += [vars(m), children_of(m), *forward_hooks_of(m)]
        self._views = [table.values() for table in tables]
        self._held = self._callables()

    def _callables(self) -> list[Any]:
        return [*filter(callable, itertools.chain.from_iterable(self._views))]

    def is_unchanged(self) -> bool:
        now = self._callables()
        is_same = len(now) == len(self._held) and all(map(operator.is_, now, self._held))
        return is_same and all(map(is_plain_natively, self._plain)) and not has_global_hooks()


class Steps(Recording):
    def __init__(self, inputs: int, training: bool) -> None:
        super().__init__(inputs)
        self.training = training
        self.exposed: set[int] = set()  # the ids of what the modules called so far might have changed
        self.ran_users_code = False
        self._called: list[nn.Module] = []  # since the last read

    def read(self, read: Callable[[Any], Any], key: Any, name: str) -> Any:
        """That the modules called so far leave the value alone is known only for the code that they have now."""
        for code in map(_Code, self._called):
            self.guards[code] = _Code.is_unchanged, code, True
        self._called.clear()
        return super().read(read, key, name)

    # Sparse tensors

    def features(self, x: Node, name: str) -> Node:
        if not self.expect(x, Kind.SPARSE):
            return self.opaque(name, getattr, x, name)
        features = self.stretch.value(x)._features
        features.node.follows = features.node.follows or x.follows
        return self.understood(features, getattr, x, name)

    def is_sparse(self, x: Node) -> bool:
        return self.expect(x, Kind.SPARSE) if x in self.inputs else x.kind is Kind.SPARSE

    def site(self, x: Node, name: str) -> Node:
        if not self.is_sparse(x):
            return self.opaque(name, getattr, x, name)
        return self.understood(Site(self.stretch.value(x), name), getattr, x, name)

    def with_features(self, function: Callable[[Any, Any], Any], x: Node, features: Node) -> Node:
        """`replace_feature`, or a container's `_with_features`. Either can be applied to the second form."""
        if not (self.expect(x, Kind.SPARSE) and self.expect(features, Kind.TENSOR)):
            return self.opaque("replace_feature", function, x, features)
        return self.understood(function(self.stretch.value(x), self.stretch.value(features)), function, x, features)

    def assign_features(self, x: Node, name: str, features: Node) -> None:
        if not (self.expect(x, Kind.SPARSE) and self.expect(features, Kind.TENSOR)):
            self.opaque("an assignment to features", setattr, x, name, features)
            return
        value = self.stretch.value(x)
        if name == "features":
            self.stretch.add(_check_assignable, value.base, role=Role.SITES)
        value._features = self.stretch.value(features)
        self.understood(value, setattr, x, name, features)

    def is_matrix(self, x: Node) -> bool:
        """True for the features of a convolution's output, and for those of an argument, which are checked."""
        value = self.stretches[-1].values.get(x)
        if self.stretches[-1].after or not isinstance(value, Dense) or value.node.role is not Role.FEATURES:
            return False
        if any(node.function is setattr for node in self.stretch.nodes):
            return False
        source = value.node.operands[0]
        self.certain_kind(x)
        return source.role is Role.CONV or (source in self.inputs and self.stretch is self.stretches[0])

    # Features

    def parameter(self, path: str, module: nn.Module, name: str) -> Node:
        if isinstance(module, NORMS) and name in buffers_of(module):  # which the norm may update, so nothing may move
            return self.opaque(path, getattr, module, name)
        node = self.stretch.add(getattr, module, name, name=path, role=Role.PARAMETER, is_certain=True)
        return self.understood(Dense(node), getattr, module, name)

    def compute(self, name: str, function: Any, *operands: Any, is_tensor: bool = True) -> Node:
        """A function of tensors that changes nothing but, if it is an operator in place, its first operand."""
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        if not nodes or any(node.kind is not Kind.TENSOR for node in nodes) or function in _COMPARISONS:
            return self.opaque(name, function, *operands)
        values = [self.stretch.value(operand) if isinstance(operand, Node) else operand for operand in operands]
        node = self.stretch.add(function, *values, name=name, writes=function in IN_PLACE)
        return self.understood(Dense(node) if is_tensor else node, function, *operands)

    def relu(self, name: str, x: Node, in_place: bool, function: Callable[..., Any]) -> Node:
        if not self.expect(x, Kind.TENSOR):
            return self.opaque(name, function, x, obstacle=NO_CONVOLUTION)
        return self.understood(self._relu(name, self.stretch.value(x), in_place), function, x)

    def add(self, function: Callable[..., Any], a: Any, b: Any, in_place: bool) -> Node:
        kinds = [x.kind if isinstance(x, Node) else None for x in (a, b)]
        if kinds == [Kind.TENSOR, Kind.TENSOR]:
            total = self._add(self.stretch.value(a), self.stretch.value(b), in_place)
            return self.understood(total, function, a, b)
        if kinds[0] is Kind.SPARSE and kinds[1] is not None and function in (operator.add, operator.iadd):
            x, addend = self.stretch.value(a), self.stretch.value(b)
            if kinds[1] is Kind.SPARSE:
                self.stretch.add(_check_same_sites, x.base, addend.base, role=Role.SITES)
                addend = addend._features
            total = self._add(x._features, addend, False)
            if in_place:
                x._features = total
            return self.understood(x if in_place else x.replace_feature(total), function, a, b)
        if isinstance(a, Node) and isinstance(b, Node):
            return self.opaque("add", function, a, b, obstacle="an operand is not known to be features")
        is_operator = function in (operator.add, operator.iadd)
        return (self.compute if is_operator else self.opaque)("add", function, a, b)

    def _epilogue_step(self, role: Role, function: Any, *operands: Dense, **about: Any) -> Dense:
        node = self.stretch.add(function, *operands, role=role, **about)
        for source in node.operands:
            node.follows = node.follows or source.follows
            comes_from = source.operands[0] if source.role is Role.FEATURES else source
            if source.follows and comes_from in self.stretch.inputs and self.last_opaque is not None:
                between = self.last_opaque.after[0].name or "another step"
                node.obstacle = f"{between} runs between it and {source.follows}, and must stay there"
        if not node.writes:
            return Dense(node)
        operands[0].node = node
        return operands[0]

    def _relu(self, name: str, x: Dense, in_place: bool) -> Dense:
        return self._epilogue_step(Role.RELU, torch.relu_ if in_place else torch.relu, x, name=name, writes=in_place)

    def _add(self, a: Dense, b: Dense, in_place: bool) -> Dense:
        function = operator.iadd if in_place else operator.add
        return self._epilogue_step(Role.ADD, function, a, b, name="add", writes=in_place)

    # Modules

    def members(self, path: str, container: nn.Module) -> list[tuple[str, Any]]:
        items = list(children_of(container).items())
        self.read(partial(_has_members, children_of(container)), items, path or "the module")
        return items

    def call_opaque(self, path: str, module: nn.Module, function: Any, *operands: Any, obstacle: str = "") -> Node:
        self.expose(module)
        if not isinstance(module, (*NORMS, nn.ReLU, SparseConvolution)):
            obstacle = ""
        return self.opaque(path, function, *operands, obstacle=obstacle)

    def expose(self, module: nn.Module) -> None:
        self._called.append(module)
        self.exposed.update(map(id, reach(module)))
        self.ran_users_code |= not all(is_library(unfused_class(m)) and is_plain(m) for m in module.modules())

    def call_module(self, path: str, module: Any, x: Node, container: Any = None) -> Node:
        """`module(x)`, or what a SparseSequential does with a member that takes features."""
        known, guards = known_class(module), Guards()
        written = module if container is None else partial(container._call, module)
        on_features = container is not None and x.kind is Kind.SPARSE
        is_unchanged = partial(_is_unchanged, type(module), known and type(module).forward)
        obstacle = obstacle_of(module)
        is_sequence = not obstacle and known in SEQUENCES and id(module) not in self.exposed
        if is_sequence and (container is None or self.certain_kind(x) is not None):
            self.read(is_unchanged, module, path)
            self.read(_skippable, None, "a global hook")
            self.inlined.add(module)
            if not on_features:
                return self.call_members(path, module, x)
            features = self.call_members(path, module, self.features(x, "features"))
            return self.with_features(container._with_features, x, features)

        if obstacle := obstacle or self._why_not_understood(module, known, x, on_features, guards):
            out = self.call_opaque(path, module, written, x, obstacle=obstacle)
            if on_features:
                out.kind, out.is_certain = x.kind, x.is_certain
            return out
        self.stretch.guards.update(guards)
        self.stretch.guards.read(is_unchanged, module)
        self.stretch.guards.read(_skippable, None)
        if known is SparseConvolution:
            self.stretch.guards.read(takes_epilogue, module)
        value = self.stretch.value(x)
        if not on_features:
            return self.understood(self._apply(path, module, known, value), written, x)
        features = self._apply(path, module, known, value._features)
        return self.understood(container._with_features(value, features), written, x)

    def _why_not_understood(self, module: Any, known: Any, x: Node, on_features: bool, guards: Guards) -> str:
        if known in (nn.Dropout, SparseSyncBatchNorm, nn.SyncBatchNorm) and guards.read(vars(module).get, "training"):
            return "it is in training mode"
        if known in NORMS and not self.training and (module.running_mean is None or module.running_var is None):
            return "it has no running statistics"
        if known in SEQUENCES:
            takes = False
        elif known in (SparseConvolution, _SparseMaxPool, _SparseAvgPool):
            takes = self.expect(x, Kind.SPARSE)
        elif is_spconv_module(module) or known in (nn.Identity, Identity):
            takes = self.is_sparse(x) or x.kind is Kind.TENSOR
        else:
            takes = on_features or self.expect(x, Kind.TENSOR)
        return "" if takes else NO_CONVOLUTION

    def _apply(self, path: str, module: Any, known: Any, x: Any) -> Any:
        stretch = self.stretch
        if known in (SparseConvolution, _SparseMaxPool, _SparseAvgPool):
            stretch.guards.read(vars(module).get, "indice_key")
            role, follows = (Role.CONV, path) if known is SparseConvolution else (Role.OTHER, "")
            out = stretch.add(module, x, name=path, role=role, module=module, is_certain=True)
            features = Sparse(stretch, out)._features
            features.node.follows = follows
            return Sparse(stretch, out, features)
        if known in (nn.Identity, Identity, nn.Dropout):
            return x
        if isinstance(x, Sparse):
            return x.replace_feature(self._apply(path, module, known, x._features))
        if known is SparseIdentity:
            return x
        if known in (nn.ReLU, SparseReLU):
            return self._relu(path, x, bool(stretch.guards.read(vars(module).get, "inplace")))
        if known is nn.Linear:
            return Dense(stretch.add(module, x, name=path, module=module))
        return self._epilogue_step(Role.NORM, module, x, name=path, module=module)

    def _note_input(self, container: SparseSequential, member: nn.Module, x: Node) -> None:
        """For the `sparity_dict` of a 1.x container."""
        note = partial(_note_input, container, member)
        if self.is_sparse(x):
            self.understood(self.stretch.add(note, self.stretch.value(x).base, role=Role.SITES), note, x)
        else:
            self.opaque("sparity_dict", note, x)

    def call_members(self, path: str, container: Any, x: Node) -> Node:
        """As the forward of a SparseSequential or an nn.Sequential."""
        named = [(join(path, name), member) for name, member in self.members(path, container)]
        for takes_sparse, run in itertools.groupby(named, lambda item: is_spconv_module(item[1])):
            is_direct = takes_sparse or not isinstance(container, SparseSequential)
            if is_direct or self.is_sparse(x) or x.kind is Kind.TENSOR:
                for name, member in run:
                    if takes_sparse and isinstance(container, SparseSequential) and container._inputs is not None:
                        self._note_input(container, member, x)
                    x = self.call_module(name, member, x, None if is_direct else container)
            else:  # whether they get `x` or its features shows only when the forward runs
                names, modules = zip(*run, strict=True)
                for module in modules:
                    self.expose(module)
                x = self.opaque(", ".join(names), partial(container._forward_fused, modules), x)
                x.obstacle = NO_CONVOLUTION if any(isinstance(m, (*NORMS, nn.ReLU)) for m in modules) else ""
        return x
