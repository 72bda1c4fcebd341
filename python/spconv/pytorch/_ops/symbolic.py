"""The back end of torch.compile and torch.export. Imported only when they trace: it loads the compiler.

Eager mode keeps sites and rulebooks in native objects, which a graph cannot hold. Here they are tensors that pass from
one registered operator to the next. Whatever cannot be traced leaves the graph and runs in eager mode.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spconv.pytorch._ops.backend import Backend, current, is_traced
from spconv.pytorch._ops.operators import ops
from spconv.pytorch._ops.traversal import OWN_ATTRIBUTES
from spconv.pytorch._sparse.sites import Coordinates, Forecast, Route, TracedRulebook
from spconv.pytorch._sparse.window import TRANSPOSED, Window, one_tap
from spconv.pytorch._torch_compat import (
    check,
    is_tracing_add_in_place,
    refuse_assignments_to_data,
    serial_in_graph,
    share_traced_attributes,
    sizes_may_depend_on_data,
    value_from_held_arrays,
)

if TYPE_CHECKING:
    from spconv.pytorch._layers.voxelize import Voxelize
    from spconv.pytorch._ops.operations import Operation
    from spconv.pytorch._sparse.entries import Entry
    from spconv.pytorch.core import SparseConvTensor

_TORCH_CAN_TRACE = torch.__version__ >= (2, 11)  # type: ignore[operator]
_Result = TypeVar("_Result")
_Sparse = TypeVar("_Sparse", bound="SparseConvTensor")

_REASON = (
    "this part of spconv runs only in eager mode. The 2.x convolutions, pools, and dense() enter a graph "
    "on PyTorch 2.11 and later. The 1.x layers, subclasses of SparseConvTensor, the voxelizers, and operations such "
    "as union and prune do not: docs/compile.md lists them"
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _sizes_may_depend_on_data() -> bool:
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError(
            "sparse layers cannot be exported to ONNX, which has no such operators. Use torch.export, or "
            "spconv.pytorch.export_onnx for NVIDIA's dialect"
        )
    refuse_assignments_to_data()
    return sizes_may_depend_on_data()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """PyTorch 2.11 takes `is_exporting()` for true wherever it traces the call, so this one is run instead."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _adds_in_place() -> bool:
    return is_tracing_add_in_place("__torch_function__")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _held_size() -> int | None:
    value = value_from_held_arrays("size")
    return None if value is None else int(value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _hand_on_attributes() -> None:
    share_traced_attributes("x", "out", OWN_ATTRIBUTES)


def _can_trace() -> bool:
    """Whether this graph may hold sizes that depend on data, as with fullgraph=True.

    Otherwise each rulebook would break the graph in the middle of a layer, and eager mode is faster than the pieces.
    """
    # Older compilers must not reach the call: PyTorch 2.4 overwrites a function with its constant result.
    return _TORCH_CAN_TRACE and _sizes_may_depend_on_data()  # type: ignore[no-any-return]


def _eagerly(function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Calls a function outside the graph. With fullgraph=True that is an error, which gives the reason."""
    if is_traced():  # still, so this is torch.export, which has no way out of its graph
        raise RuntimeError(_REASON)
    return function(*args, **kwargs)


_eagerly = torch.compiler.disable(_eagerly, **({"reason": _REASON} if _TORCH_CAN_TRACE else {}))


def _on_current(method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(current(), method)(*args, **kwargs)


class TracedSites:
    """Stands for a `SiteSet`. Nobody else can reach `tensor`, so it is never edited.

    Attributes:
        is_snapshot: `tensor` is a result of the rulebook operator, and so carries its index with it.
    """

    is_padded, is_traced = False, True

    def __init__(self, tensor: Tensor, shape: list[int], batch_size: int, is_snapshot: bool) -> None:
        self.tensor, self.shape, self.batch_size, self.is_snapshot = tensor, shape[:], batch_size, is_snapshot
        # The sites that each leads to, or None for these: a cycle would keep tables alive after the graph.
        self.known: list[tuple[Window, TracedRulebook, TracedSites | None]] = []

    @property
    def rows(self) -> int:
        return self.tensor.shape[0]

    def indices(self) -> Tensor:
        return self.tensor.clone()

    def validate(self) -> None:
        """Left to the operators that read the coordinates."""

    def route(self, window: Window, least_rows: int = 0) -> Route:
        found = [known for known in self.known if known[0] == window]
        if not found:
            sites = self.tensor, self.shape, self.batch_size
            table, tensor, first_row = ops.rulebook(*sites, *window, least_rows, self.is_snapshot, serial_in_graph())
            output = None
            if not window.is_submanifold:
                output = TracedSites(tensor, window.output_shape(self.shape), self.batch_size, True)
            elif not self.is_snapshot:
                self.tensor, self.is_snapshot = tensor, True
            found.append((window, TracedRulebook(table, first_row), output))
            self.known.append(found[0])
        _, rulebook, output = found[0]
        return Route(window, self, self if output is None else output, rulebook)  # type: ignore[arg-type]


def _reaches_every_site(shape: list[int], window: Window) -> bool:
    """True only if each input site has an output, so that an input with rows gives an output with rows."""
    kind, kernel, stride, padding, dilation, _ = window
    for size, out, k, s, p, d in zip(shape, window.output_shape(shape), kernel, stride, padding, dilation, strict=True):
        if kind == TRANSPOSED:
            reaches = 2 * p < k
        else:  # the windows leave no gaps, and the last one gets to the edge
            reaches = k >= s and (p >= s - 1 or statically_known_true((out - 1) * s - p + k >= size))
        if d != 1 or not reaches:
            return False
    return True


def _least_rows(layer: nn.Module, sites: TracedSites, window: Window) -> int:
    """What the graph may assume of a count of new sites, on which it cannot branch."""
    if layer.training:
        return 2  # a batch norm asks whether there is just one row
    # torch.compile gives an empty input a graph of its own, but an exported program has only the one.
    has_rows = not _is_exporting() and statically_known_true(sites.rows > 0)
    return 1 if has_rows and _reaches_every_site(sites.shape, window) else 0


class Symbolic(Backend):
    def layer(self, layer: nn.Module | None, body: Callable[..., _Result], *args: Any) -> _Result:
        if _can_trace() and getattr(layer, "_compiles", True):
            return body(self, *args)
        return _eagerly(_on_current, "layer", layer, body, *args)  # type: ignore[no-any-return]

    def function(self, body: Callable[..., _Result], *args: Any) -> _Result:
        return body(self, *args) if _can_trace() else _eagerly(_on_current, "function", body, *args)

    def run(self, operation: Operation) -> Tensor:
        return operation.symbolic()

    def undeclared(self, function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
        return _eagerly(_on_current, "undeclared", function, *args, **kwargs)  # type: ignore[no-any-return]

    def voxelize(self, layer: Voxelize, points: Any) -> SparseConvTensor:
        return _eagerly(_on_current, "voxelize", layer, points)  # type: ignore[no-any-return]

    def snapshot(self, x: SparseConvTensor) -> tuple[Coordinates, Any]:
        """A graph cannot read a version counter, so it trusts a snapshot only while nobody has had its indices."""
        if not _can_trace():
            return _eagerly(_on_current, "snapshot", x)  # type: ignore[no-any-return]
        coordinates = x._coordinates
        known = coordinates.sites if coordinates.indices is None else None
        if known is not None and known.is_traced and known.shape == x._shape and known.batch_size == x.batch_size:
            return coordinates, known
        sites = TracedSites(self.indices(coordinates).clone(), x._shape, x.batch_size, False)
        if sites.tensor.dtype is torch.int32:
            return coordinates, sites
        sites.route(one_tap(len(x._shape)))  # narrows them, and checks them first
        return Coordinates(None, sites), sites  # type: ignore[arg-type]

    def route(self, layer: nn.Module, sites: Any, window: Window, forecast: Forecast | None) -> Route:
        route: Route = sites.route(window, 0 if window.is_submanifold else _least_rows(layer, sites, window))
        return route

    def store(self, entry: Entry, key: Hashable, route: Route) -> None:
        entry._traced = route

    def stored(self, entry: Entry) -> Route:
        """The rulebook of an entry that eager mode stored is built again."""
        if entry._traced is not None:
            return entry._traced
        if entry._given is not None:
            raise ValueError("a graph cannot run on the pairs of an IndiceData that was made by hand")
        if entry._input_recipe is not None:
            indices, shape, batch_size = entry._input_recipe
        else:
            sites = entry._route.input
            indices, shape, batch_size = sites.native.traceable_indices, sites.shape, sites.batch_size
        return TracedSites(indices, shape, batch_size, False).route(entry._window)

    def equal(self, rows: int, other_rows: int) -> bool:
        if symbolic_shapes.guard_or_false(rows != other_rows):
            return False
        check(rows == other_rows)
        return True

    # What containers and the sparse tensor's own methods need while they are traced.

    def outside_graph(self, function: Callable[..., _Result], *args: Any) -> _Result:
        return _eagerly(function, *args)

    def may_fold(self) -> bool:
        """Whether a container may run a norm and a ReLU as an epilogue, without calling their modules."""
        return not (torch.is_grad_enabled() or _is_exporting())  # an exported program may yet be trained

    def can_trace(self) -> bool:
        return _can_trace()

    def size(self, size: Any) -> int:
        """Detectors keep their grid in a NumPy array, and the dense layers after them need to know it."""
        held = _held_size() if _can_trace() else None
        return int(size) if held is None else held

    def add_plain(self, x: _Sparse, other: Tensor) -> _Sparse:
        """The compiler hands `x + other` and `x += other` to `__torch_function__` alike."""
        if not _TORCH_CAN_TRACE:
            raise TypeError("adding a tensor to a sparse tensor in a graph needs PyTorch 2.11")
        return x.__iadd__(other) if _adds_in_place() else x.__add__(other)

    def batch_size(self, value: Any) -> int:
        if _can_trace():
            value = value.item() if isinstance(value, Tensor) else value
            if not (symbolic_shapes.guard_or_false(value >= 1) or symbolic_shapes.guard_or_false(value < 1)):
                raise ValueError(
                    "batch_size is computed from a tensor's values, which a graph does not know. Pass it in as an int"
                )
        return int(value)

    def indices(self, coordinates: Coordinates) -> Tensor:
        """Those of a layer's output, which until now existed only in its snapshot."""
        if coordinates.indices is None:
            if not _can_trace():
                return _eagerly(coordinates.tensor)
            sites = coordinates.sites
            assert sites is not None
            coordinates.indices = sites.indices() if sites.is_traced else sites.native.traceable_indices.clone()
            coordinates.sites = None  # a graph cannot note the version that would vouch for the snapshot
        return coordinates.indices

    def replace_feature(self, x: _Sparse, features: Tensor) -> _Sparse:
        """A subclass may treat its attributes in a way of its own, so only the library's tensors are copied here."""
        if not (_can_trace() and type(x).__module__.startswith("spconv.")):
            return _eagerly(x.replace_feature, features)
        out: _Sparse = object.__new__(type(x))
        out._features, out._coordinates, out._shape = features, x._coordinates, x._shape[:]
        out.batch_size, out.indice_dict = x.batch_size, x.indice_dict
        _hand_on_attributes()
        return out

    def attribute_names(self, x: SparseConvTensor) -> list[str]:
        """But for those that a program has added."""
        if not (_can_trace() and type(x).__module__.startswith("spconv.")):
            return list(_eagerly(x.__dir__))
        return [*dir(type(x)), "batch_size", "indice_dict"]

    def addend(self, x: SparseConvTensor, other: SparseConvTensor) -> Tensor | float:
        """The other's features. That its sites are the same is asserted when the graph runs."""
        if not _can_trace() or x._shape != other._shape or x.batch_size != other.batch_size:
            return _eagerly(x._addend, other)
        ours, theirs = x._coordinates, other._coordinates
        is_shared = ours.indices is None and theirs.indices is None and ours.sites is theirs.sites
        if ours is not theirs and not is_shared:
            check(x.indices.shape[0] == other.indices.shape[0])
            check((x.indices != other.indices).sum().item() == 0)
        return other._features


SYMBOLIC = Symbolic()
