"""The seam between layers and whatever runs them.

A layer's logic is written once, against a `Backend`. This class is the eager one. The others are `symbolic.Symbolic`
for torch.compile and torch.export, `_deploy.recording.Recording` for `capture` and `export`, and
`_profile.timing.Timing`. Nothing is patched to switch between them: `current` says which one applies.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from spconv._native import _C
from spconv.pytorch._sparse.sites import Builder, Coordinates, Forecast, Route, SiteSet
from spconv.pytorch._torch_compat import count_dispatch_modes, has_fake_tensors, has_func_transform, is_in_make_fx

if TYPE_CHECKING:
    from spconv.pytorch._layers.voxelize import Voxelize
    from spconv.pytorch._ops.operations import Operation
    from spconv.pytorch._ops.symbolic import Symbolic
    from spconv.pytorch._sparse.entries import Entry
    from spconv.pytorch._sparse.window import Window
    from spconv.pytorch.core import SparseConvTensor

_Result = TypeVar("_Result")
is_jit_tracing, note_read = _C.is_jit_tracing, _C.note_read


class Backend(Builder):
    def layer(self, layer: nn.Module | None, body: Callable[..., _Result], *args: Any) -> _Result:
        """One call of a layer, or with None of `dense()`. `body` gets a back end, and then the arguments."""
        try:
            return body(self, *args)
        except RuntimeError as error:
            explain_func_transform(error)
            raise

    def function(self, body: Callable[..., _Result], *args: Any) -> _Result:
        """The same for a function, which a profile does not list."""
        return Backend.layer(self, None, body, *args)

    def run(self, operation: Operation) -> Tensor:
        return operation.eager()

    def undeclared(self, function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
        """A function that works on sites without going through this seam, so that only eager mode can run it."""
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            explain_func_transform(error)
            raise

    def voxelize(self, layer: Voxelize, points: Any) -> SparseConvTensor:
        return layer._voxelize(points)

    def snapshot(self, x: SparseConvTensor) -> tuple[Coordinates, SiteSet]:
        """The coordinates that an output on the same sites should carry, and those sites as they are now."""
        note_read(x)
        coordinates = x._coordinates
        sites = coordinates.unedited_sites()
        if sites is None or sites.is_traced or sites.shape != x._shape or sites.batch_size != x.batch_size:
            device = coordinates.tensor().device
            if device != x._features.device:
                raise ValueError(f"features are on {x._features.device} but indices are on {device}")
            coordinates, sites = coordinates.snapshot(x._shape, int(x.batch_size), self)
        if x._features.shape[0] != sites.rows:
            raise ValueError(f"features have {x._features.shape[0]} rows but indices have {sites.rows}")
        return coordinates, sites

    def route(self, layer: nn.Module, sites: SiteSet, window: Window, forecast: Forecast | None) -> Route:
        """The window's rulebook on these sites, built unless it exists."""
        rulebook, output = sites.rulebook(window, forecast, self)
        return Route(window, sites, output, rulebook)

    def store(self, entry: Entry, key: Hashable, route: Route) -> None:
        entry._route = route

    def stored(self, entry: Entry) -> Route:
        return entry._route

    def equal(self, rows: int, other_rows: int) -> bool:
        """A graph, which cannot branch on a count that it computes, says yes and checks when it runs."""
        return rows == other_rows


EAGER = Backend()


class _Thread(threading.local):
    backend = EAGER


thread = _Thread()
"""Assign `thread.backend` inside a `try`, and restore it first thing in the `finally`: no signal can come between."""


def is_traced() -> bool:
    """True in code that torch.compile or torch.export is tracing. Refuses make_fx, which cannot see native calls."""
    if is_dynamo_compiling():
        return True
    if not count_dispatch_modes():
        return False
    if is_compiling() and has_fake_tensors():  # the first is also true in other threads
        return True
    if is_in_make_fx():
        raise _tracing_error()
    return False


def current() -> Backend:
    # Every layer asks, so the usual answer takes no further call.
    if is_dynamo_compiling() or (count_dispatch_modes() and is_traced()):
        return symbolic()
    if is_jit_tracing():
        raise _tracing_error()
    return thread.backend


def symbolic() -> Symbolic:
    from spconv.pytorch._ops.symbolic import SYMBOLIC  # late, because it loads the compiler

    return SYMBOLIC


def explain_func_transform(error: RuntimeError) -> None:
    if has_func_transform():
        raise RuntimeError(
            "sparse layers cannot run inside torch.func transforms (grad, vjp, jvp, vmap). Use torch.autograd.grad, "
            "with create_graph=True for higher derivatives, and a loop or the batch axis in the place of vmap. "
            "torch.func.functional_call by itself works"
        ) from error


def _tracing_error() -> RuntimeError:
    return RuntimeError(
        "sparse layers cannot be recorded by torch.jit.trace, the ONNX exporter built on it, or make_fx: the trace "
        "would freeze the example's coordinates. Use torch.compile or torch.export"
    )
