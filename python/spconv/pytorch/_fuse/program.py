"""A folded recording, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from spconv.pytorch._fuse.recording import Guard, Kind, Node, Recording, nodes_in
from spconv.pytorch.core import SparseConvTensor

_TENSORS = (Tensor, nn.Parameter)

# The function, what fetches its operands from the slots, the slot of its result, and the slots that are then done with.
_Call = tuple[Any, Callable[[list[Any]], Any], int, list[int]]


def _is_plain_sparse(x: Any) -> bool:
    """A subclass, or an instance, may have put code of its own in the place of what is skipped."""
    state = getattr(x, "__dict__", ())
    is_ours = type(x) is SparseConvTensor or (type(x).__module__, type(x).__base__) == (
        "spconv._v1.tensor",
        SparseConvTensor,
    )
    return is_ours and "replace_feature" not in state and type(x._features) in _TENSORS and x._features.dim() == 2


_HAS_KIND: dict[Kind | None, Callable[[Any], bool]] = {
    Kind.SPARSE: _is_plain_sparse,
    Kind.TENSOR: lambda x: type(x) in _TENSORS,
    None: lambda x: x is not None,
}


class _Conditions:
    def __init__(self, guards: Iterable[Guard], kinds: Iterable[tuple[int, Kind | None]]) -> None:
        self.guards, self.kinds = list(guards), [(slot, _HAS_KIND[kind]) for slot, kind in kinds]

    def hold(self, slots: Any) -> bool:
        for slot, has_kind in self.kinds:
            if not has_kind(slots[slot]):
                return False
        for read, key, value in self.guards:  # noqa: SIM110 (quicker than `all`)
            if read(key) is not value:
                return False
        return True


class Program:
    def __init__(self, recording: Recording) -> None:
        self._slot_of = {node: slot for slot, node in enumerate(recording.inputs)}
        self._blank: list[Any] = [None] * len(recording.inputs)  # the slots before a run; they hold the constants

        first, last = recording.stretches[0], recording.stretches[-1].after[-1]
        kinds = [
            (self._slot(x), x.kind if x in first.inputs or x in recording.sparse_inputs else None)
            for x in recording.inputs
        ]
        self._conditions = _Conditions({**recording.guards, **first.guards}.values(), kinds)
        self._result = self._slot(last)

        self._stretches: list[tuple[_Conditions | None, list[_Call], list[_Call]]] = []
        live = {last}
        for stretch in reversed(recording.stretches):
            after = self._calls(stretch.after, live)
            moves = [(Node(_same, (twin,)), step) for step, twin in stretch.results.items()]
            self._slot_of.update({move: self._slot(step) for move, step in moves})
            folded = self._calls([*stretch.nodes, *(move for move, _ in moves)], live | {move for move, _ in moves})
            written = self._calls(stretch.written, live)
            kinds = [(self._slot(x), kind) for x, kind in stretch.inputs.items()]
            conditions = None if stretch is first or not written else _Conditions(stretch.guards.values(), kinds)
            self._stretches.insert(0, (conditions, folded + after, written + after))
        del self._slot_of

    def _slot(self, value: Any) -> int:
        if isinstance(value, Node) and value in self._slot_of:
            return self._slot_of[value]
        self._blank.append(None if isinstance(value, Node) else value)
        if isinstance(value, Node):
            self._slot_of[value] = len(self._blank) - 1
        return len(self._blank) - 1

    def _calls(self, nodes: list[Node], live: set[Node]) -> list[_Call]:
        """Adds to `live`, the nodes that are needed afterwards, those that these need."""
        calls: list[_Call] = []
        for node in reversed(nodes):
            done = [self._slot(value) for value in {node, *nodes_in(node)} - live]
            live.update(nodes_in(node))
            slots = [self._slot(operand) for operand in node.operands]
            fetch = (
                itemgetter(*slots)
                if len(slots) > 1
                else itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
            )
            calls.append((node.function, fetch, self._slot(node), done))
        return calls[::-1]

    def stands_for(self, args: tuple[Any, ...]) -> bool:
        conditions = self._conditions
        return len(args) == len(conditions.kinds) and conditions.hold(args)

    def run(self, args: tuple[Any, ...]) -> Any:
        slots = self._blank.copy()
        slots[: len(args)] = args
        for conditions, folded, written in self._stretches:
            for function, fetch, slot, done in folded if conditions is None or conditions.hold(slots) else written:
                slots[slot] = function(*fetch(slots))
                for slot in done:
                    slots[slot] = None
        return slots[self._result]


def _same(value: Any) -> Any:
    return value
