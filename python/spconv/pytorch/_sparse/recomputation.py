"""Keeps activation checkpointing from recomputing a block on an input that has changed.

PyTorch saves a plain input and checks its version. A sparse one it keeps by reference, and would recompute from what it
holds by then. So each sparse tensor that a checkpointed block reads is noted, and compared when it is read again.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from spconv._native import _C
from spconv.pytorch._torch_compat import (
    checkpoint_of,
    is_in_backward,
    is_reentrant_argument,
    reentrant_checkpoints,
    version_of,
    without_compiler,
)

if TYPE_CHECKING:
    from spconv.pytorch.core import SparseConvTensor

_NO_GRADIENT = (
    "activation checkpointing with use_reentrant=True follows only plain tensors, so a sparse result of the block gets "
    "no gradient. Pass use_reentrant=False"
)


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
    def __init__(self, x: SparseConvTensor, with_features: bool) -> None:
        super().__init__(x)
        self._grid = x._shape[:], x.batch_size
        self._has_features = watch(x._features) if with_features else lambda _: True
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


# For each call of `checkpoint` whose backward is still to come, by the id of the tensor and whether its features count.
_readings: weakref.WeakKeyDictionary[Any, dict[tuple[int, bool], Reading]] = weakref.WeakKeyDictionary()


def _checkpoints() -> Iterator[tuple[Any, Any]]:
    """Each call that this code is within, and what stands for its recomputation, or None in its first run."""
    for hook in _C.pack_hooks():
        if (found := checkpoint_of(hook)) is not None:
            yield found[0], hook if found[1] else None
    if _C.may_be_reentrant():
        for context, is_recomputing in reentrant_checkpoints():
            yield context, context if is_recomputing else None


@without_compiler
def guard(x: SparseConvTensor, with_features: bool) -> None:
    """The native module calls this for each read of a sparse tensor where a checkpoint may be at work."""
    kind = getattr(type(x), "_spconv_reading", None)
    if kind is None and not isinstance(getattr(x, "_features", None), Tensor):
        return
    for call, recomputation in _checkpoints():
        readings = _readings.setdefault(call, {})
        first = readings.get((id(x), with_features))
        if first is None or first.tensor() is not x:
            if recomputation is None:
                readings[id(x), with_features] = _Reading(x, with_features) if kind is None else kind(x)
                if with_features and is_reentrant_argument(call, x):
                    warnings.warn(_NO_GRADIENT, stacklevel=1)
        elif recomputation is not None and recomputation not in first.verified_under:
            if change := first.change(x, recomputation):
                raise changed_input(change, first.advice)
            first.verified_under.add(recomputation)  # any later change is the block's own, made again


def note_assignment(x: SparseConvTensor, name: str) -> None:
    """What a block assigns to its input before it reads it is computed again, and so is another tensor."""
    if is_dynamo_compiling() or not is_in_backward():
        return
    for (call, recomputation), with_features in product(_checkpoints(), (False, True)):
        if recomputation is not None and (first := _readings.get(call, {}).get((id(x), with_features))):
            first.assigned_under.setdefault(recomputation, set()).add(name)


def changed_input(change: str, advice: str = Reading.advice) -> RuntimeError:
    return RuntimeError(
        f"activation checkpointing is recomputing a block, but the {change} of its sparse input changed after the "
        f"block read it, so the gradients would be wrong. {advice}"
    )
