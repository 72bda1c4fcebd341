"""Rewrites a stretch, so that each convolution also does the norm, add and ReLU that follow it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spconv.pytorch._fuse.recording import Node, Recording, Role, Stretch, nodes_in
from spconv.pytorch._fuse.steps import NO_CONVOLUTION
from spconv.pytorch._layers.folding import Part, may_follow
from spconv.pytorch._layers.norm import normalize
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._torch_compat import children_of
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor

_EPILOGUE = {Role.NORM: Part.NORM, Role.ADD: Part.ADD, Role.RELU: Part.RELU}


class Folded(NamedTuple):
    """A convolution, and what it now does as well."""

    conv: str
    norm: str | None
    add: bool
    relu: bool


class Left(NamedTuple):
    """A step that was not folded, or a whole forward."""

    name: str
    reason: str


def fold(recording: Recording) -> tuple[list[Folded], list[Left]]:
    folded, left = [], []
    for stretch in recording.stretches:
        graph = _Graph(stretch)
        for conv in [node for node in stretch.nodes if node.role is Role.CONV]:
            if epilogue := graph.epilogue(conv):
                norm = epilogue[Role.NORM].name if Role.NORM in epilogue else None
                folded.append(Folded(conv.name, norm, Role.ADD in epilogue, Role.RELU in epilogue))
                graph.merge(conv, epilogue)
        steps = (node for node in (*stretch.nodes, *stretch.after) if node.obstacle or node.role in _EPILOGUE)
        left += [Left(node.name, node.obstacle or NO_CONVOLUTION) for node in steps]
        for node in [node for node in stretch.nodes if node.role is Role.NORM]:
            graph.normalize_natively(node)
        graph.drop_unused()
    return folded, left


class _Graph:
    def __init__(self, stretch: Stretch) -> None:
        self.nodes, self.results = stretch.nodes, stretch.results
        self.drop_unused()

    def users(self, value: Node) -> list[Node]:
        """Once for each use. Outliving the stretch is one."""
        later = [Node(None) for result in self.results.values() if result is value]
        return [node for node in self.nodes for operand in node.operands if operand is value] + later

    def replace(self, old: Node, new: Node) -> None:
        self.nodes.remove(old)
        for node in self.nodes:
            node.operands = tuple(new if operand is old else operand for operand in node.operands)
        self.results.update({step: new for step, result in self.results.items() if result is old})

    def drop_unused(self) -> None:
        used = {*self.results.values(), *(operand for node in self.nodes for operand in nodes_in(node))}
        self.nodes[:] = [node for node in self.nodes if node in used or node.role is not Role.FEATURES]

    def epilogue(self, conv: Node) -> dict[Role, Node]:
        """The steps that can join the convolution. The first that cannot is told why."""
        epilogue: dict[Role, Node] = {}
        value = next((user for user in self.users(conv) if user.role is Role.FEATURES), None)
        is_shared = any(user.role not in (Role.FEATURES, Role.REPLACE, Role.SITES) for user in self.users(conv))
        while value and (followers := [user for user in self.users(value) if user.role in _EPILOGUE]):
            if is_shared or len(self.users(value)) > 1:
                obstacle = "its input is used elsewhere too"
            else:
                obstacle = self._obstacle(conv, epilogue, value, followers[0])
            if obstacle:
                for follower in followers:
                    follower.obstacle = obstacle
                break
            value = epilogue[followers[0].role] = followers[0]
        return epilogue

    def _obstacle(self, conv: Node, epilogue: dict[Role, Node], value: Node, follower: Node) -> str:
        if conv.module._current_plan().activates:
            return f"{conv.name} has an activation of its own"
        if not may_follow([_EPILOGUE[role] for role in epilogue], [_EPILOGUE[follower.role]]):
            return "a convolution applies one norm, one add and one ReLU, in that order"
        if follower.role is Role.RELU:
            return ""
        if follower.role is Role.ADD:
            if follower.writes and follower.operands[0] is not value:
                return "it overwrites its other operand"
            if _residual(follower, value).role is Role.PARAMETER:
                return "it adds a parameter or buffer, not features"

        # A norm moves up to the convolution, but both move down to an add, where the residual exists.
        moved = [conv, *epilogue.values()] if follower.role is Role.ADD else [follower]
        between = self.nodes[self.nodes.index(conv) + 1 : self.nodes.index(follower)]
        for node in between:
            if node not in moved and not all(_commutes(step, node, between) for step in moved):
                return f"{node.name or 'another step'} runs between it and {conv.name}, and must stay there"
        return ""

    def merge(self, conv: Node, epilogue: dict[Role, Node]) -> None:
        (features,) = (user for user in self.users(conv) if user.role is Role.FEATURES)
        norm, add = epilogue.get(Role.NORM), epilogue.get(Role.ADD)
        residual = None if add is None else _residual(add, norm or features)
        if add is not None:
            for node in [node for node in self.nodes[: self.nodes.index(add)] if conv in (node, *nodes_in(node))]:
                self.nodes.remove(node)
                self.nodes.insert(self.nodes.index(add), node)
        conv.function = _add_in_place if add is not None and add.writes else type(conv.module)._forward
        conv.operands = conv.module, conv.operands[0], None, norm and norm.module, Role.RELU in epilogue, residual
        for node in reversed(epilogue.values()):
            self.replace(node, features)

        # Nothing else has the convolution's output, so it can stand for one copy of itself.
        copies = (user for user in self.users(conv) if user.role is Role.REPLACE and user.operands[1] is features)
        if (copy := next(copies, None)) is not None:
            self.replace(copy, conv)

    def normalize_natively(self, norm: Node) -> None:
        """A norm with no convolution to join still runs as one operation with its ReLU, as in a SparseSequential."""
        users = self.users(norm)
        relu = len(users) == 1 and users[0].role is Role.RELU
        norm.function, norm.operands = normalize, (*norm.operands, norm.module, relu)
        if relu:
            self.replace(users[0], norm)


def _commutes(step: Node, node: Node, between: list[Node]) -> bool:
    if node.writes:  # harmless on a tensor that did not exist when the convolution ran
        target = node.operands[0]
        target = target.operands[0] if getattr(target, "role", None) is Role.FEATURES else target
        return any(target is other and other.role in (Role.CONV, *_EPILOGUE) for other in between)
    if step.module is None:
        return True
    # A norm may update its statistics, and a parametrized weight may do anything.
    modules = [module for module in (node.module, *node.operands) if isinstance(module, nn.Module)]
    if step.role is Role.NORM and any(module is step.module for module in modules):
        return False
    if any(children_of(module) for module in (step.module, *modules)) and node.module is not None:
        return False
    if isinstance(step.module, WindowedLayer) and isinstance(node.module, WindowedLayer):
        # A 1.x layer stores its key in its input, where the other would look, and a 2.x layer copies what is there.
        keys = step.module.indice_key, node.module.indice_key
        shares = [type(layer)._route is not WindowedLayer._route for layer in (step.module, node.module)]
        if any(shares) and keys != (None, None) and (keys[0] == keys[1] or not all(shares)):
            return False
    return step.role is Role.NORM or step not in nodes_in(node) or node.role in (Role.FEATURES, Role.SITES)


def _residual(add: Node, value: Node) -> Node:
    first, second = add.operands
    return second if first is value else first  # type: ignore[no-any-return]


def _add_in_place(
    layer: SparseConvolution, x: SparseConvTensor, _: None, norm: Any, relu: bool, residual: Tensor
) -> SparseConvTensor:
    """Unlike `+`, `+=` keeps the dtype of the convolution's result."""
    dtype, device = x._features.dtype, residual.device.type
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
    if residual.dtype is dtype:
        return layer._forward(x, None, norm, relu, residual)
    out = layer._forward(x, None, norm, False)
    out._features += residual
    out._features = out._features.relu() if relu else out._features
    return out
