"""The recording back end: one call of a model on sites with a capacity, where nothing waits for the device."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from spconv._native import _C
from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.aten import storage_of, tensors_in
from spconv.pytorch._deploy.fingerprint import Fingerprint
from spconv.pytorch._deploy.forms import Form, frozen, set_by_model
from spconv.pytorch._deploy.inputs import Clouds, Voxels
from spconv.pytorch._deploy.lowering import Lowering
from spconv.pytorch._deploy.padded_layers import PADDED_FORWARDS
from spconv.pytorch._deploy.padding import INPUT, PaddedSites, Padding, refusal
from spconv.pytorch._deploy.watch import WatchMethods, WatchOperators
from spconv.pytorch._layers.voxelize import Voxelize, as_clouds
from spconv.pytorch._ops.backend import Backend, thread
from spconv.pytorch._ops.operations import Epilogue, Operation
from spconv.pytorch._sparse.entries import Entry
from spconv.pytorch._sparse.sites import Coordinates, Forecast, Route, SiteSet
from spconv.pytorch._sparse.window import Window
from spconv.pytorch._torch_compat import pytree, without_dispatch_modes
from spconv.pytorch.core import SparseConvTensor

if TYPE_CHECKING:
    from spconv.pytorch._deploy.padded import PaddedModel

_TOUCHED_POINTS = (
    "a model that uses its points before Voxelize cannot be captured or exported. Give Voxelize the model's argument "
    "as it is, and slice, convert or batch the points before the call"
)


class Output(NamedTuple):
    """A tensor that the model returned. If it is padded, it has sites; if it is sparse, also the rest."""

    values: Tensor
    sites: PaddedSites | None
    indices: Tensor | None = None
    sparse: SparseConvTensor | None = None


class Recording(Backend):
    """Made by running the model.

    Attributes:
        outputs, structure: the leaves of its result, and their places.
        keys: the window under each `indice_key` that a layer stored.
        overwritten: if given, it gets each tensor that the model keeps and writes to, with what that held before.
    """

    def __init__(
        self,
        padded: PaddedModel,
        form: Form,
        lowering: Lowering | None = None,
        overwritten: list[tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self.device = padded.inputs.device
        self.lowering, self.overwritten = lowering, overwritten
        self.padding = Padding()
        self.fingerprint = Fingerprint(self.padding)
        self.sites: list[PaddedSites] = []
        self.keys: dict[Hashable, Window] = {}
        self._padded = padded
        self._routes: dict[tuple[SiteSet, Window], Route] = {}
        self._names = {id(module): name for name, module in padded.model.named_modules()}
        self._uses: Counter[str] = Counter({INPUT: 1})
        self._clouds: list[Tensor] = []

        # Inference mode would hide the parts of composite operations.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(**padded.autocast, cache_enabled=False):
            x = self._input(padded.inputs, form)
            outer = thread.backend
            try:
                thread.backend = self
                with WatchMethods(self), WatchOperators(self):
                    result = padded.model(x)
                    leaves, self.structure = pytree.tree_flatten(result, is_leaf=_is_sparse)
                    self.outputs = [self._output(leaf) for leaf in leaves]
            finally:
                thread.backend = outer
        self.fingerprint.note("the result", [str(self.structure), *map(_comparable, self.outputs)])

    def release(self) -> None:
        """Frees the rulebooks, which would otherwise wait for the garbage collector."""
        self._routes.clear()
        self.sites.clear()
        self.padding.clear()
        self.outputs.clear()
        self.lowering = None

    def place(self) -> str:
        """The innermost module that is running. Hooks would tell too, but they keep layers from being fused."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name in ("forward", "_run") and (
                name := self._names.get(id(frame.f_locals.get("self")))
            ):
                return graph.place_of(name)
            frame = frame.f_back
        return ""

    def refusal(self, what: str) -> ValueError:
        return refusal(self.place() + what)

    def check_spares_points(self, values: Any) -> None:
        if self._clouds and storage_of(self._clouds[0]) in map(storage_of, tensors_in(values)):
            raise ValueError(_TOUCHED_POINTS)

    # The back end

    def run(self, operation: Operation) -> Tensor:
        name, sites_of = type(operation).__name__, self.padding.sites_of
        own = sites_of(operation.features)
        source, target = (own, own) if operation.source is None else (operation.source, operation.target)
        epilogue: Epilogue = getattr(operation, "epilogue", None) or Epilogue(False)
        if own is not None and epilogue.use_batch_statistics:
            raise self.refusal("a norm by batch statistics")
        self.check_spares_points(operation)
        # Beside the features, only their companions may have rows.
        others = [sites for tensor in tensors_in(operation) if (sites := sites_of(tensor)) is not None][
            own is not None :
        ]
        expected = [_counter(target) for tensor in operation.companions() if sites_of(tensor) is not None]
        if _counter(own) != _counter(source) or [*map(_counter, others)] != expected:
            raise self.refusal(f"{name} on features that were made for other sites")

        with without_dispatch_modes():
            result = operation.eager()
            if self.padding.is_from_input(operation):
                self.padding.mark(result, target if isinstance(target, PaddedSites) else None)
            self.fingerprint.note(name, operation, result)
            if self.lowering is not None:
                self.lowering.add_operation(operation, result, self.place)
        return result

    def undeclared(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function in PADDED_FORWARDS:
            return PADDED_FORWARDS[function](self, *args, **kwargs)
        is_method = "." in function.__qualname__
        raise self.refusal(type(args[0]).__name__ if is_method else f"{function.__name__}()")

    def voxelize(self, layer: Voxelize, points: Any) -> SparseConvTensor:
        inputs = self._padded.inputs
        if not isinstance(inputs, Clouds) or [*map(id, as_clouds(points))] != [*map(id, self._clouds)]:
            raise ValueError(_TOUCHED_POINTS)
        with without_dispatch_modes():
            features, indices, count = layer._means(inputs.points, inputs.ends, self._padded.max_voxels)
        self.fingerprint.note("Voxelize", id(layer))
        x = SparseConvTensor(features, indices, layer.spatial_shape, len(self._clouds))
        return self._begin(x, count, graph.Input(layer, inputs.points))

    def snapshot(self, x: SparseConvTensor) -> tuple[Coordinates, SiteSet]:
        indices, sites = x._coordinates.indices, x._coordinates.unedited_sites()
        if (
            indices is not None
            and sites
            and sites is self.padding.sites_of(indices)
            and not self.padding.is_unedited_copy(indices)
        ):
            raise self.refusal("an edit of indices through `data`, which eager mode may or may not see,")
        return super().snapshot(x)

    def build_sites(self, indices: Tensor, shape: list[int], batch_size: int) -> PaddedSites:
        parent = self.padding.sites_of(indices)
        if parent is None:
            raise self.refusal("a sparse tensor whose indices do not come from the input's")
        if self.padding.is_unedited_copy(indices) and (shape, batch_size) == (parent.shape, parent.batch_size):
            return parent
        with without_dispatch_modes():
            sites = self._given_sites(indices, _C.count_of(parent.native), shape, batch_size, parent)
            self.fingerprint.note("SparseConvTensor", (indices, sites))
        return sites

    def route(self, layer: nn.Module, sites: SiteSet, window: Window, forecast: Forecast | None) -> Route:
        if not isinstance(sites, PaddedSites):
            raise self.refusal("a layer on sites that do not come from the input's")
        if (sites, window) not in self._routes:
            creates = not window.is_submanifold
            name = self._new_name(self._names.get(id(layer)) or type(layer).__name__) if creates else sites.name
            with without_dispatch_modes():
                rows = self._padded.capacity(name, sites, window) if creates else sites.rows
                rulebook = _C.rulebook_with_capacity(sites.native, window.native, rows, name, self._padded.status)
            output = self._add_sites(name, rulebook.output_sites, sites.batch_size, name, window) if creates else sites
            self._routes[sites, window] = Route(window, sites, output, rulebook)
        return self._routes[sites, window]

    def store(self, entry: Entry, key: Hashable, route: Route) -> None:
        self.keys[key] = route.window
        super().store(entry, key, route)

    def stored(self, entry: Entry) -> Route:
        if not isinstance(route := vars(entry).get("_route"), Route) or not route.input.is_padded:
            raise self.refusal("a layer on sites that do not come from the input's")
        return route

    # For padded_layers

    def check_operands(self, layer: nn.Module, operands: list[tuple[Tensor, SiteSet]]) -> None:
        for features, sites in operands:
            if not sites.is_padded or _counter(self.padding.sites_of(features)) != _counter(sites):
                raise self.refusal(f"{type(layer).__name__} on features that were made for other sites")

    def counted_sites(self, indices: Tensor, count: Tensor, shape: list[int], batch_size: int) -> PaddedSites:
        return self._given_sites(indices, count, shape, batch_size, None)

    def note_step(self, step: graph.Step, operands: list[tuple[Tensor, SiteSet]], result: Tensor, sites: Any) -> None:
        self.padding.mark(result, sites)
        self.fingerprint.note(type(step).__name__, (step, operands), result)
        if self.lowering is not None:
            self.lowering.add_step(step, operands, result, sites, self.place)

    # Inputs, sites and outputs

    def _input(self, inputs: Voxels | Clouds, form: Form) -> Any:
        if isinstance(inputs, Voxels):
            x = SparseConvTensor(inputs.features, inputs.indices, inputs.shape, inputs.batch_size)
            x = self._begin(x, inputs.count, graph.Input())
            if form.has_long_indices:  # on which the model's arithmetic may rely
                x.indices = inputs.indices.long()
                self._note_indices(x.indices, self.sites[0])
            return form.dress(x)
        self._clouds = [inputs.points.detach() for _ in range(len(inputs.ends))]
        self.padding.mark(inputs.points, None)
        return form.dress(self._clouds)

    def _begin(self, x: SparseConvTensor, count: Tensor, step: graph.Input) -> SparseConvTensor:
        with without_dispatch_modes():
            sites = self._given_sites(x.indices, count, x._shape, x.batch_size, None)
        x._coordinates = Coordinates(None, sites)
        self.padding.mark(x._features, sites)
        self.fingerprint.note_made(x._features)
        if self.lowering is not None:
            self.lowering.add_input(step, x._features, sites)
        return x

    def _new_name(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"

    def _given_sites(
        self, indices: Tensor, count: Tensor, shape: list[int], batch_size: int, parent: PaddedSites | None
    ) -> PaddedSites:
        name = INPUT if not self.sites else self._new_name(INPUT if parent is None else f"{parent.name}.indices")
        native = _C.sites_with_capacity(indices, shape, batch_size, count, name, self._padded.status)
        return self._add_sites(name, native, batch_size, name if parent is None else parent.counter, None)

    def _add_sites(
        self, name: str, native: _C.Sites, batch_size: int, counter: str, window: Window | None
    ) -> PaddedSites:
        self.sites.append(PaddedSites(name, native, batch_size, counter, window, self._note_indices))
        return self.sites[-1]

    def _note_indices(self, indices: Tensor, sites: PaddedSites) -> None:
        self.padding.mark(indices, sites)
        self.padding.note_copy(indices)
        self.fingerprint.note("indices", sites, indices)
        if self.lowering is not None:
            self.lowering.add_indices(indices, sites)

    def _output(self, leaf: Any) -> Any:
        self.check_spares_points(leaf)
        if isinstance(leaf, Tensor):
            return Output(leaf, self.padding.sites_of(leaf))
        if isinstance(leaf, SparseConvTensor):
            sites = self.snapshot(leaf)[1]
            if not isinstance(sites, PaddedSites) or _counter(self.padding.sites_of(leaf._features)) != sites.counter:
                raise self.refusal("a result whose features were not made for its sites")
            return Output(leaf._features, sites, leaf.indices, leaf)
        if not isinstance(leaf, (int, float, str, type(None))):
            raise TypeError(
                f"the model must return tensors, in lists, tuples or dicts; it gave a {type(leaf).__name__}"
            )
        return leaf


def _is_sparse(value: Any) -> bool:
    return isinstance(value, SparseConvTensor)


def _counter(sites: SiteSet | None) -> str | None:
    return sites.counter if isinstance(sites, PaddedSites) else None


def _comparable(leaf: Any) -> Any:
    if not isinstance(leaf, Output):
        return leaf
    attributes = {} if leaf.sparse is None else set_by_model(leaf.sparse)
    return leaf.values, leaf.sites, {name: frozen(value) for name, value in attributes.items()}
