"""Keeps activation checkpointing from recomputing a block on an input that has changed.

PyTorch saves a plain input and checks its version. A sparse one it keeps by reference, and would recompute from what it
holds by then. So each sparse tensor that a checkpointed block reads is noted, and compared when it is read again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from spconv._native import _C
from spconv.pytorch._torch_compat import checkpoint_of, is_in_backward, version_of, without_compiler

if TYPE_CHECKING:
    from spconv.pytorch.core import SparseConvTensor


def watch(tensor: Tensor) -> Callable[[Tensor | None], bool]:
    """A test of whether a tensor is this one, unedited. It does not keep it alive."""
    reference, version = weakref.ref(tensor), None if tensor.is_inference() else version_of(tensor)
    return lambda now: now is not None and now is reference() and (version is None or version == version_of(now))


class Reading:
    """A sparse tensor as a block first read it. Another library's tensor names its own kind in `_spconv_reading`."""

    advice = (
        "`x += ...`, assigning to x or editing it in place, and a 1.x SparseSequential that begins with a norm all do "
        "that. Write x = x + ..., or give the block a copy of its own: "
        "checkpoint(lambda x: block(x.clone()), x.clone(), use_reentrant=False)"
    )

    def __init__(self, x: Any) -> None:
        self.tensor = weakref.ref(x)
        self.verified_under: weakref.WeakSet[Any] = weakref.WeakSet()  # each recomputation has a hook of its own
        self.assigned_under: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    def change(self, x: Any, hook: Any) -> str | None:
        raise NotImplementedError


class _Reading(Reading):
    def __init__(self, x: SparseConvTensor) -> None:
        super().__init__(x)
        self._grid = x._shape[:], x.batch_size
        self._has_features = watch(x._features)
        indices, sites = x._coordinates.indices, x._coordinates.sites
        self._has_indices = None if indices is None else watch(indices)
        self._sites = weakref.ref(sites) if indices is None else None

    def change(self, x: SparseConvTensor, hook: Any) -> str | None:
        """What differs now, but for what this recomputation has assigned itself."""
        assigned = self.assigned_under.get(hook, ())
        if "features" not in assigned and not self._has_features(x._features):
            return "features"
        if self._grid != (x._shape, x.batch_size):
            return "spatial_shape or batch_size"
        if "indices" in assigned:
            return None
        if self._has_indices is not None:
            return None if self._has_indices(x._coordinates.indices) else "indices"
        sites = x._coordinates.unedited_sites()
        return None if sites is not None and self._sites is not None and sites is self._sites() else "indices"


# For each call of `checkpoint` whose backward is still to come, by the id of the tensor.
_readings: weakref.WeakKeyDictionary[Any, dict[int, Reading]] = weakref.WeakKeyDictionary()


@without_compiler
def guard(x: SparseConvTensor, pack_hooks: list[Any]) -> None:
    """The native module calls this for each read of a sparse tensor under saved-tensor hooks."""
    kind = getattr(type(x), "_spconv_reading", _Reading)
    if kind is _Reading and not isinstance(getattr(x, "_features", None), Tensor):
        return
    for hook in pack_hooks:
        if (found := checkpoint_of(hook)) is None:
            continue
        call, is_recomputing = found
        readings = _readings.setdefault(call, {})
        first = readings.get(id(x))
        if first is None or first.tensor() is not x:
            if not is_recomputing:
                readings[id(x)] = kind(x)
        elif is_recomputing and hook not in first.verified_under:  # any later change is the block's own, made again
            if change := first.change(x, hook):
                raise changed_input(change, first.advice)
            first.verified_under.add(hook)


def note_assignment(x: SparseConvTensor, name: str) -> None:
    """What a block assigns to its input before it reads it is computed again, and so is another tensor."""
    if is_dynamo_compiling() or not is_in_backward():
        return
    for hook in _C.pack_hooks():
        if (found := checkpoint_of(hook)) is not None and (first := _readings.get(found[0], {}).get(id(x))):
            first.assigned_under.setdefault(hook, set()).add(name)


def changed_input(change: str, advice: str = Reading.advice) -> RuntimeError:
    return RuntimeError(
        f"activation checkpointing is recomputing a block, but the {change} of its sparse input changed after the "
        f"block read it, so the gradients would be wrong. {advice}"
    )
