"""One call of a model on sites with a capacity, where nothing waits for the device.

Features then have as many rows as the capacity, and those past the count, the padding, hold anything. A run follows
which tensors are padded, and refuses every operation that could carry padding into a real row.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from spconv._native import _C
from spconv.pytorch._deploy import rowwise
from spconv.pytorch._deploy.inputs import Clouds, Voxels
from spconv.pytorch._deploy.rowwise import tensors_in
from spconv.pytorch._layers.voxelize import Voxelize
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._replace import replaced
from spconv.pytorch._sparse.sites import Coordinates, Forecast, SiteSet
from spconv.pytorch._sparse.window import Window
from spconv.pytorch.core import SparseConvTensor

if TYPE_CHECKING:
    from spconv.pytorch._deploy.trace import Trace

INPUT = "input"
POINTS = "input.points"
_TOUCHED_POINTS = (
    "a model that uses its points before Voxelize cannot be captured or exported. Give Voxelize the model's argument "
    "as it is, and slice, convert or batch the points before the call"
)


class PaddedSites(SiteSet):
    """Sites whose `rows` is a capacity.

    Attributes:
        name: `INPUT`, or the layer that made them.
        parent, window: what they were made from. Sites that the model made from `indices` have no window.
        counter: the name of the sites whose count these have: their own, or for such sites their parent's.
    """

    is_padded = True

    def __init__(
        self, run: Run, name: str, native: _C.Sites, batch_size: int, parent: PaddedSites | None, window: Window | None
    ) -> None:
        super().__init__(native, batch_size)
        self.name, self.parent, self.window = name, parent, window
        self.counter: str = parent.counter if parent is not None and window is None else name
        self._run = run

    def rulebook(self, window: Window, forecast: Forecast | None = None) -> tuple[_C.Rulebook, SiteSet]:
        return self._run.rulebook(self, window)

    def distinct(self) -> NoReturn:
        raise self._run.refusal("pooling over whole samples, or merging sites,")


class Route(NamedTuple):
    """What a rulebook joins."""

    input: PaddedSites
    window: Window
    output: PaddedSites


class Step(NamedTuple):
    """A call: "conv" and the like with `_C`'s arguments, or an ATen operation with its own by name."""

    operation: Any
    arguments: Any
    result: Any
    place: str  # begins an error about it


class Output(NamedTuple):
    """A tensor that the model returned. If it is padded, it has sites; if it is sparse, also the rest."""

    values: Tensor
    sites: PaddedSites | None
    indices: Tensor | None = None
    shape: list[int] | None = None
    batch_size: int = 0


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _crosses_devices(name: str, arguments: dict[str, Any]) -> bool:
    kinds = {tensor.device.type for tensor in tensors_in(arguments)}
    if name == "lift_fresh":  # torch.tensor(...)
        return kinds != {"cpu"}
    if name == "_to_copy" and arguments["device"] is not None:
        kinds.add(arguments["device"].type)
    return name in ("_to_copy", "copy", "index") and len(kinds) > 1


class Run(TorchDispatchMode):
    """One call of a traced model. Afterwards `outputs` has the leaves of its result, and `structure` their places."""

    def __init__(self, trace: Trace, keeps_steps: bool) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.sites: list[PaddedSites] = []
        self.routes: dict[_C.Rulebook, Route] = {}
        self.constants: list[Any] = []  # of each operation, and of the result: none may follow a capacity
        self._trace = trace
        self._keeps_steps = keeps_steps
        self._padded: dict[StorageWeakRef, PaddedSites] = {}
        self._from_input: set[StorageWeakRef] = set()  # padded or dense; the rest is made from weights alone
        self._copies: dict[StorageWeakRef, tuple[Tensor, int]] = {}  # of coordinates, and their first versions
        self._names = {id(module): name for name, module in trace.model.named_modules()}
        weights = chain(trace.model.named_parameters(), trace.model.named_buffers())
        self._weights = {id(tensor): name for name, tensor in weights}
        self._labels: dict[StorageWeakRef, int] = {}
        self._uses: Counter[str] = Counter({INPUT: 1})
        self._layer = ""

        with ExitStack() as stack:
            for entry_point in self._entry_points():
                stack.enter_context(replaced(*entry_point))
            stack.enter_context(torch.inference_mode(False))  # which would hide the parts of composite operations
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(**trace.autocast, cache_enabled=False))
            inputs = trace.inputs
            x = inputs if isinstance(inputs, Clouds) else self._sparse_input(inputs)
            with self:
                leaves, self.structure = pytree.tree_flatten(
                    self._call_model(x), is_leaf=lambda leaf: isinstance(leaf, SparseConvTensor)
                )
                self.outputs = [self._output(leaf) for leaf in leaves]
        self._note_constants("the result", self.outputs, self.structure)

    def release(self) -> None:
        """Frees the rulebooks, which would otherwise wait for the garbage collector."""
        self.routes.clear()
        self.sites.clear()
        self._padded.clear()
        self._from_input.clear()
        self._copies.clear()
        self._labels.clear()
        self.outputs.clear()

    def sites_of(self, tensor: Tensor) -> PaddedSites | None:
        """The sites that a tensor has a row for, or None if it is not padded."""
        return self._padded.get(storage_of(tensor))

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"{self._place()}{what} cannot be captured or exported: features have padding rows there, and it could mix "
            "them with real ones or needs their count on the host. Apply it to the result instead"
        )

    def rulebook(self, sites: PaddedSites, window: Window) -> tuple[_C.Rulebook, PaddedSites]:
        for rulebook, route in self.routes.items():
            if route.input is sites and route.window is window:
                return rulebook, route.output
        name = sites.name if window.is_submanifold else self._new_name(self._layer)
        with _disable_current_modes():
            rows = sites.rows if window.is_submanifold else self._trace.capacity(name, sites, window)
            rulebook = _C.rulebook_with_capacity(sites.native, window.native, rows, name, self._trace.status)
        output = sites
        if not window.is_submanifold:
            output = PaddedSites(self, name, rulebook.output_sites, sites.batch_size, sites, window)
            self.sites.append(output)
        self.routes[rulebook] = Route(sites, window, output)
        return rulebook, output

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = rowwise.arguments_of(func, args, kwargs)
        name = rowwise.name_of(func)
        padded = [sites for tensor in tensors_in(arguments) if (sites := self.sites_of(tensor)) is not None]
        if self._trace.inputs.device.type == "cuda" and _crosses_devices(name, arguments):
            raise ValueError(
                f"{self._place()}{func} copies between the host and the device, which cannot be captured or exported. "
                "Keep constants in a buffer of the model, and move results after the call"
            )
        if padded and name in ("bernoulli", "native_dropout"):
            raise ValueError(
                f"{self._place()}{func}, as in dropout during training, cannot be captured or exported. Call eval() on "
                "the model"
            )
        if self._waits(func, arguments) or len({sites.counter for sites in padded}) > 1:
            raise self.refusal(str(func))
        if padded and not rowwise.is_rowwise(func, arguments, lambda tensor: self.sites_of(tensor) is not None):
            raise self.refusal(str(func))
        result = func(*args, **kwargs)
        for tensor in rowwise.rows_of_result(func, result) if padded else ():
            if tensor.shape[:1] != (padded[0].rows,) or (name == "expand" and tensor.dim() != args[0].dim()):
                raise self.refusal(str(func))
            self._mark(tensor, padded[0])
        if name == "clone" and self._is_unedited_copy(args[0]):
            self._copies[storage_of(result)] = result, result._version
        elif func._schema.is_mutable:  # an edit through `data` leaves the version as it was
            for tensor in tensors_in(result):
                self._copies.pop(storage_of(tensor), None)

        if name == "lift_fresh":  # torch.tensor(...)
            self._note_constants(func, result, repr(result.tolist()))
        elif not (padded and name in (*rowwise.RESHAPES, "native_group_norm")):
            self._note_constants(func, (arguments, result))
        return self._note(func, arguments, result)

    def _call_model(self, x: Any) -> Any:
        try:
            return self._trace.model(x)
        except (TypeError, AttributeError) as error:
            if isinstance(x, Clouds) and Clouds.__name__ in str(error):  # which is neither a tensor nor a list
                raise ValueError(_TOUCHED_POINTS) from error
            raise

    def _place(self) -> str:
        """The innermost module that is running. Hooks would tell too, but they keep layers from being fused."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "forward" and (name := self._names.get(id(frame.f_locals.get("self")))):
                return f"in module {name}, "
            frame = frame.f_back
        return ""

    def _waits(self, operation: Any, arguments: dict[str, Any]) -> bool:
        """True if the host would have to read a tensor."""
        tensors = [tensor for tensor in tensors_in(arguments) if tensor.device == self._trace.inputs.device]
        if rowwise.name_of(operation) == "index":
            return any(tensor.dtype is torch.bool for tensor in tensors[1:])
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return bool(tensors and reads.intersection(operation.tags))

    def _entry_points(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        yield WindowedLayer, "_build", self._build
        yield Voxelize, "_voxelize", self._voxelize
        yield SiteSet, "of", self._sites_from_indices
        yield _C.Sites, "indices", self._indices
        for name in ("conv", "conv_norm", "max_pool", "avg_pool", "batch_norm", "dense"):
            yield _C, name, partial(self._native, name)
        for owner, name in (_C, "voxelize"), (_C.Rulebook, "table"), (_C.Rulebook, "reverse_table"):
            yield owner, name, partial(self._refuse, "PointToVoxel" if owner is _C else "reading a rulebook")
        for name in "numpy", "tolist":
            yield Tensor, name, partial(self._read, name)

    def _read(self, name: str, read: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """These methods pass the dispatcher by. Printing uses them too, but with the modes off."""
        if _get_current_dispatch_mode() is not None and storage_of(tensor) in self._from_input:
            raise self.refusal(f"{name}()")
        return read(tensor, *args, **kwargs)

    def _refuse(self, what: str, *_: Any) -> NoReturn:
        raise self.refusal(what)

    def _note(self, operation: Any, arguments: Any, result: Any) -> Any:
        if any(storage_of(tensor) in self._from_input for tensor in tensors_in(arguments)):
            self._from_input.update(map(storage_of, tensors_in(result)))
            if self._keeps_steps:
                arguments = pytree.tree_map_only(Tensor, self._as_it_is_now, arguments)
        if self._keeps_steps:
            self.steps.append(Step(operation, arguments, result, self._place()))
        return result

    def _as_it_is_now(self, tensor: Tensor) -> Tensor:
        """Steps are read after the run, and by then the model may have overwritten a constant."""
        with _disable_current_modes():
            return tensor if storage_of(tensor) in self._from_input else tensor.clone()

    def _note_constants(self, operation: Any, values: Any, *more: Any) -> None:
        self.constants.append((operation, repr(pytree.tree_map(self._label, values)), *more))

    def _label(self, value: Any) -> Any:
        """What stands for a value in any run: a weight's name, or the order in which other arrays appeared."""
        if isinstance(value, Tensor):
            return self._weights.get(id(value)) or self._labels.setdefault(storage_of(value), len(self._labels))
        if isinstance(value, _C.Rulebook):
            return self.routes[value].input.name, self.routes[value].window.fields
        if isinstance(value, _C.Sites):
            return value.shape
        return value.name if isinstance(value, PaddedSites) else value

    def _mark(self, tensor: Tensor, sites: PaddedSites) -> None:
        self._padded[storage_of(tensor)] = sites
        self._from_input.add(storage_of(tensor))

    def _new_name(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"

    def _given_sites(
        self, indices: Tensor, count: Tensor, shape: list[int], batch_size: int, parent: PaddedSites | None
    ) -> PaddedSites:
        name = INPUT if not self.sites else self._new_name(INPUT if parent is None else f"{parent.name}.indices")
        with _disable_current_modes():
            native = _C.sites_with_capacity(indices, shape, batch_size, count, name, self._trace.status)
        self.sites.append(PaddedSites(self, name, native, batch_size, parent, None))
        return self.sites[-1]

    def _sparse(
        self, features: Tensor, indices: Tensor, count: Tensor, shape: list[int], batch_size: int
    ) -> SparseConvTensor:
        x = SparseConvTensor(features, indices, shape, batch_size)
        sites = self._given_sites(indices, count, shape, batch_size, None)
        x._coordinates = Coordinates(None, sites)
        self._mark(features, sites)
        return x

    def _sparse_input(self, voxels: Voxels) -> SparseConvTensor:
        x = self._sparse(voxels.features, voxels.indices, voxels.count, voxels.shape, voxels.batch_size)
        self._note(INPUT, (), voxels.features)
        return x

    def _voxelize(self, _: Any, layer: Voxelize, clouds: Any) -> SparseConvTensor:
        if not isinstance(clouds, Clouds):
            raise ValueError(_TOUCHED_POINTS)
        with _disable_current_modes():
            features, indices, count = layer._means(clouds.points, clouds.ends, self._trace.max_voxels)
        x = self._sparse(features, indices, count, layer.spatial_shape, len(clouds.ends))
        self._note("voxelize", (layer,), features)
        return x

    def _build(self, build: Callable[..., Any], layer: WindowedLayer, *args: Any) -> Any:
        self._layer = self._names.get(id(layer)) or type(layer).__name__
        return build(layer, *args)

    def _indices(self, indices_of: Callable[[_C.Sites], Tensor], native: _C.Sites) -> Tensor:
        with _disable_current_modes():
            indices = indices_of(native)
        for sites in self.sites:
            if sites.native is native:
                self._mark(indices, sites)
                self._copies[storage_of(indices)] = indices, indices._version
        return indices

    def _is_unedited_copy(self, indices: Tensor) -> bool:
        copy, version = self._copies.get(storage_of(indices), (None, 0))
        return copy is indices and indices._version == version

    def _sites_from_indices(self, _: Any, indices: Tensor, shape: list[int], batch_size: int) -> PaddedSites:
        parent = self.sites_of(indices)
        if parent is None:
            raise self.refusal("a sparse tensor whose indices do not come from the input's")
        if self._is_unedited_copy(indices) and (shape, batch_size) == (parent.shape, parent.batch_size):
            return parent
        with _disable_current_modes():
            count = _C.count_of(parent.native)
        return self._given_sites(indices, count, shape, batch_size, parent)

    def _native(self, name: str, function: Callable[..., Tensor], *args: Any) -> Tensor:
        source = target = self.sites_of(args[0])
        if name == "dense":
            source, target = next((sites for sites in self.sites if sites.native is args[1]), None), None
        elif name != "batch_norm":
            is_conv = name.startswith("conv")
            route = self.routes.get(args[3 if is_conv else 1])
            if route is None:
                raise self.refusal("a layer on sites that do not come from the input's")
            source, target = (route.output, route.input) if is_conv and args[4] else (route.input, route.output)

        # After the features, only a residual has rows.
        given = [self.sites_of(tensor) for tensor in tensors_in(args)]
        wanted = [source, *(sites and target for sites in given[1:])]
        if [sites and sites.counter for sites in given] != [sites and sites.counter for sites in wanted]:
            raise self.refusal(f"{name} on features that were made for other sites")
        with _disable_current_modes():
            result = function(*args)
        if target is not None:
            self._mark(result, target)
        self._note_constants(name, (args, result))
        self._note(name, args, result)
        return result

    def _output(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Output(leaf, self.sites_of(leaf))
        if isinstance(leaf, SparseConvTensor):
            sites = leaf._sites()[1]
            found = self.sites_of(leaf._features)
            if not isinstance(sites, PaddedSites) or found is None or found.counter != sites.counter:
                raise self.refusal("a result whose features were not made for its sites")
            return Output(leaf._features, sites, leaf.indices, sites.shape, sites.batch_size)
        if not isinstance(leaf, (int, float, str, type(None))):
            raise TypeError(
                f"the model must return tensors, in lists, tuples or dicts; it gave a {type(leaf).__name__}"
            )
        return leaf
