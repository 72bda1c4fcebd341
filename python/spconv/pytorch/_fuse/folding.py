"""Rewrites a recording, so that each convolution also does the norm, add and ReLU that follow it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from spconv.pytorch._fuse.recording import Recording, Role, operands, step
from spconv.pytorch._layers.norm import normalize
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor

_EPILOGUE = (Role.NORM, Role.ADD, Role.RELU)  # in the order in which a kernel applies them
_READS_ONLY_SITES = (Role.REPLACE, Role.SITES, Role.SAME_SITES)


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
    graph = recording.graph
    _drop_unused(graph)
    _bypass_copies(graph)
    folded = []
    for conv in [node for node in graph.nodes if step(node).role is Role.CONV]:
        if epilogue := _epilogue(conv):
            norm = step(epilogue[Role.NORM]).name if Role.NORM in epilogue else None
            folded.append(Folded(step(conv).name, norm, Role.ADD in epilogue, Role.RELU in epilogue))
            _merge(recording, conv, epilogue)
    left = [
        Left(about.name, about.obstacle or "it does not follow a convolution")
        for about in map(step, graph.nodes)
        if about.obstacle or about.role in _EPILOGUE
    ]
    for norm in [node for node in graph.nodes if step(node).role is Role.NORM]:
        _normalize_natively(recording, norm)
    _drop_unused(graph)
    return folded, left


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and step(node).role in (Role.FEATURES, Role.REPLACE, Role.CONSTANT):
            graph.erase_node(node)


def _bypass_copies(graph: fx.Graph) -> None:
    """Drops a `replace_feature` that serves only for its sites, since it would count as a use of its features."""
    for node in reversed(graph.nodes):
        if step(node).role is Role.REPLACE and all(step(user).role in _READS_ONLY_SITES for user in node.users):
            waiting, later = set(node.users), node.next
            while waiting and (step(later).only_reads or step(later).in_place):
                waiting.discard(later)
                later = later.next
            if not waiting:
                node.replace_all_uses_with(operands(node)[0])
                graph.erase_node(node)


def _features(conv: fx.Node) -> list[fx.Node]:
    return [user for user in conv.users if step(user).role is Role.FEATURES]


def _epilogue(conv: fx.Node) -> dict[Role, fx.Node]:
    """The steps that can join the convolution. The first that cannot is told why."""
    epilogue: dict[Role, fx.Node] = {}
    if not (reads := _features(conv)):
        return epilogue
    value = reads[0]
    is_shared = len(reads) > 1 or any(step(user).role not in (Role.FEATURES, *_READS_ONLY_SITES) for user in conv.users)
    while followers := [user for user in value.users if step(user).role in _EPILOGUE]:
        if is_shared or len(value.users) > 1 or operands(followers[0]).count(value) > 1:
            obstacle = "its input is used elsewhere too"
        else:
            obstacle = _obstacle(conv, epilogue, value, followers[0])
        if obstacle:
            for follower in followers:
                step(follower).obstacle = obstacle
            break
        value = epilogue[step(followers[0]).role] = followers[0]
    return epilogue


def _obstacle(conv: fx.Node, epilogue: dict[Role, fx.Node], value: fx.Node, follower: fx.Node) -> str:
    about = step(follower)
    if step(conv).module._current_plan().activates:
        return f"{step(conv).name} has an activation of its own"
    if any(role in epilogue for role in _EPILOGUE[_EPILOGUE.index(about.role) :]):
        return "a convolution applies one norm, one add and one ReLU, in that order"
    if about.role is Role.RELU:
        return ""
    if about.role is Role.ADD:
        if about.in_place and operands(follower)[0] is not value:
            return "it overwrites its other operand"
        if step(_residual(follower, value)).role is Role.CONSTANT:
            return "it adds a parameter or buffer, not features"

    # A norm moves up to the convolution, but the convolution moves down to an add, where the residual exists.
    passed: list[fx.Node] = []
    node = conv.next
    while node is not follower:
        if node not in epilogue.values() and not _commutes(conv, node, passed, about.role is Role.ADD):
            return f"{step(node).name or 'another step'} runs between it and {step(conv).name}, and must stay there"
        passed.append(node)
        node = node.next
    return ""


def _commutes(conv: fx.Node, node: fx.Node, passed: list[fx.Node], conv_moves: bool) -> bool:
    about = step(node)
    if about.in_place:  # harmless on a tensor that did not exist when the convolution ran
        target = operands(node)[0]
        if step(target).role is Role.FEATURES:
            target = operands(target)[0]
        return target in passed and step(target).role in (Role.CONV, *_EPILOGUE)
    if not conv_moves:
        return about.only_reads
    if isinstance(about.module, WindowedLayer):  # 1.x layers store their keys where the other would look
        layers = step(conv).module, about.module
        same_key = layers[0].indice_key is not None and layers[0].indice_key == layers[1].indice_key
        if same_key and any(type(layer)._route is not WindowedLayer._route for layer in layers):
            return False
    return about.only_reads and (conv not in node.all_input_nodes or about.role in (Role.FEATURES, Role.SAME_SITES))


def _residual(add: fx.Node, value: fx.Node) -> fx.Node:
    first, second = operands(add)
    return second if first is value else first  # type: ignore[no-any-return]


def _merge(recording: Recording, conv: fx.Node, epilogue: dict[Role, fx.Node]) -> None:
    graph, (features,) = recording.graph, _features(conv)
    norm, add = epilogue.get(Role.NORM), epilogue.get(Role.ADD)
    residual = None if add is None else _residual(add, norm or features)
    if add is not None:
        order = {node: at for at, node in enumerate(graph.nodes)}
        for node in (conv, *sorted((user for user in conv.users if order[user] < order[add]), key=order.__getitem__)):
            add.prepend(node)

    layer = step(conv).module
    with graph.inserting_before(conv):
        function = _add_in_place if add is not None and step(add).in_place else type(layer)._forward
        callee, layer_node = recording.constant(function), recording.constant(layer)
        norm_node = None if norm is None else recording.constant(step(norm).module)
    conv.args = callee, layer_node, operands(conv)[0], None, norm_node, Role.RELU in epilogue, residual
    for node in reversed(epilogue.values()):
        node.replace_all_uses_with(features)
        graph.erase_node(node)

    copies = [user for user in conv.users if step(user).role in (Role.REPLACE, Role.SITES)]
    if len(copies) == 1 and operands(copies[0]) == (conv, features):
        copies[0].replace_all_uses_with(conv)
        graph.erase_node(copies[0])


def _normalize_natively(recording: Recording, norm: fx.Node) -> None:
    """A norm with no convolution to join still runs as one operation with its ReLU, as in a SparseSequential."""
    users = list(norm.users)
    relu = len(users) == 1 and step(users[0]).role is Role.RELU
    with recording.graph.inserting_before(norm):
        norm.args = recording.constant(normalize), *operands(norm), recording.constant(step(norm).module), relu
    if relu:
        users[0].replace_all_uses_with(norm)
        recording.graph.erase_node(users[0])


def _add_in_place(
    layer: SparseConvolution, x: SparseConvTensor, _: None, norm: nn.BatchNorm1d | None, relu: bool, residual: Tensor
) -> SparseConvTensor:
    """Unlike `+`, `+=` keeps the dtype of the convolution's result."""
    dtype, device = x.features.dtype, residual.device.type
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
    return layer._forward(x, None, norm, relu, residual if residual.dtype is dtype else residual.to(dtype))
