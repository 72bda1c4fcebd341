"""What convolutions and poolings share: a window, and the rules by which it finds its rulebook and output sites."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from spconv.core import ConvAlgo
from spconv.pytorch._ops.backend import Backend, note_read
from spconv.pytorch._sparse.checks import check_taps
from spconv.pytorch._sparse.entries import Entry, ImplicitGemmIndiceData, IndiceData
from spconv.pytorch._sparse.sites import Forecast, Route, SiteSet
from spconv.pytorch._sparse.window import Size, describe, expand_nd, one_tap, shared, window_from_sizes
from spconv.pytorch._torch_compat import buffers_of, call_before_loading, state_to_pickle
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule

_SIZES = ("kernel_size", "stride", "padding", "dilation", "output_padding")
_SETTINGS = frozenset((*_SIZES, "subm", "transposed", "inverse", "groups", "indice_key", "algo", "act_type"))
_VOXEL_COUNT = "max_num_voxels_during_training"
_BY_PAIRS = (ConvAlgo.Native, ConvAlgo.GatherScatter)


class Plan:
    """A layer's settings and what follows from them, gathered once: reading a module's attributes is slow.

    Assigning a setting drops the plan. The sizes are lists that may also be edited in place, hence `live_sizes`.
    """

    has_shortcut = False
    """True for an ordinary layer. See `SparseConvolution._forward`."""

    def __init__(self, layer: WindowedLayer) -> None:
        for name, least in zip(_SIZES, (1, 1, 0, 1, 0), strict=True):
            # A size that is not read costs a compiled model no guards.
            if name in ("stride", "padding") and layer.subm:
                continue
            if name == "output_padding" and not layer.transposed and is_dynamo_compiling():
                continue
            if min(getattr(layer, name)) < least:
                raise ValueError(f"{name} must be at least {least} on every axis, got {getattr(layer, name)}")
            if max(getattr(layer, name)) >= 2**31:
                raise ValueError(f"{name} must be below 2^31 on every axis, got {getattr(layer, name)}")
        check_taps(layer.kernel_size)
        self.live_sizes = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding
        self.sizes = tuple(size[:] for size in self.live_sizes)
        self.ndim = layer.ndim
        self.window = window_from_sizes(self.sizes, layer.subm, layer.transposed)
        self.forecast = Forecast()
        self.key = layer.indice_key
        self.subm = layer.subm
        self.inverse = layer.inverse
        self.groups = layer.groups
        self.is_grouped = layer.groups != 1
        self.algo = layer.algo
        act_type = getattr(layer, "act_type", None)
        self.activates = getattr(act_type, "name", act_type) not in (None, "None_")
        self.is_pointwise = math.prod(layer.kernel_size) == 1 and (layer.subm or layer._keeps_sites())
        # Every spconv release reads such a weight's memory as [in, out], whatever its shape says.
        self.reads_weight_as_matrix = self.is_pointwise and not self.is_grouped
        self.weight_is_krsc = layer._layout == "KRSC"
        self.identity = one_tap(layer.ndim)

    def is_ordinary(self) -> bool:
        is_special = self.inverse or self.is_grouped or self.is_pointwise or self.activates or not self.weight_is_krsc
        return self.algo is not ConvAlgo.GatherScatter and not is_special


def _default_voxel_count(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint may lack the count. With `assign=True`, one on the meta device would stay there."""
    count = buffers_of(layer).get(_VOXEL_COUNT)
    if count is not None and count.is_meta:
        beside = (value.device for value in state_dict.values() if isinstance(value, Tensor))
        count = torch.zeros_like(count, device=next(beside, "cpu"))
    if count is not None:
        state_dict.setdefault(prefix + _VOXEL_COUNT, count)


class WindowedLayer(SparseModule):
    _layout: ClassVar[str] = "KRSC"  # of the weight, in layers that have one
    _compiles: ClassVar[bool] = True  # False keeps it out of a compiler's graph
    _plan: Plan | None = None

    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        indice_key: Hashable,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
        *,
        output_padding: Size = 0,
        subm: bool = False,
        transposed: bool = False,
        inverse: bool = False,
        groups: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not 1 <= ndim <= 4:
            raise ValueError(f"ndim must be 1 to 4, got {ndim}")
        self.ndim = ndim
        self.kernel_size = expand_nd(ndim, kernel_size)
        self.stride = expand_nd(ndim, stride)
        self.padding = expand_nd(ndim, padding)
        self.dilation = expand_nd(ndim, dilation)
        self.output_padding = expand_nd(ndim, output_padding)
        self.subm = subm
        self.transposed = transposed
        self.inverse = inverse
        self.groups = groups
        self.indice_key = indice_key
        self.algo = ConvAlgo.MaskImplicitGemm if algo is None else ConvAlgo(algo)
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm and not inverse:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32, device=device))
            call_before_loading(self, _default_voxel_count)
        self._current_plan()

    def __init_subclass__(cls, **options: Any) -> None:
        """The library's classes for 1 to 4 axes share one description, which stands on their private base."""
        super().__init_subclass__(**options)
        family = cls.__bases__[0]
        if cls.__module__.startswith("spconv.") and "_ndim" in vars(cls) and cls.__doc__ and family.__doc__:
            cls.__doc__ += f"\n\n{inspect.cleandoc(family.__doc__)}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "ndim" in self.__dict__:
            self.__dict__.pop("_plan", None)
            value = expand_nd(self.ndim, value) if name in _SIZES else value
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = state_to_pickle(self)
        state.pop("_plan", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Layers that spconv 1.x and 2.x pickled lack some settings."""
        absent = {"output_padding": [0] * state["ndim"], "transposed": False, "inverse": False, "groups": 1}
        absent |= {"indice_key": None, "algo": ConvAlgo.Native, "record_voxel_count": False, "name": None}
        super().__setstate__(absent | {"_sparse_unique_name": ""} | state)

    def get_max_num_voxels(self) -> Tensor | None:
        """With `record_voxel_count`, int32 [1]: the most rows that this layer has produced."""
        return buffers_of(self).get(_VOXEL_COUNT)

    def extra_repr(self) -> str:
        shown = {"kernel_size": self.kernel_size}
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)):
            if set(getattr(self, name)) != {default}:
                shown[name] = getattr(self, name)
        text = ", ".join(f"{name}={value}" for name, value in shown.items())
        return text if self.indice_key is None else f"{text}, indice_key={self.indice_key!r}"

    def _keeps_sites(self) -> bool:
        """With a kernel of one tap: whether the output lies on the input's rows."""
        return set(self.stride) == {1} and set(self.padding) == {0}

    def _current_plan(self) -> Plan:
        plan = self._plan
        if plan is None or plan.sizes != plan.live_sizes:
            plan = self.__dict__["_plan"] = Plan(self)
            if not is_dynamo_compiling():
                plan.window = shared(plan.window)
                plan.has_shortcut = type(self)._route is WindowedLayer._route and plan.is_ordinary()
        return plan

    def _plan_for(self, x: SparseConvTensor) -> Plan:
        plan: Plan | None
        if is_dynamo_compiling():
            plan = Plan(self)  # the compiler then guards on the settings alone
        else:
            plan = self._plan
            note_read(x)
            if plan is None or plan.sizes != plan.live_sizes:
                plan = self._current_plan()
        if not isinstance(x, SparseConvTensor):
            advice = ". For torch.fx, make sparse layers leaves, in is_leaf_module" if isinstance(x, Proxy) else ""
            raise TypeError(f"{type(self).__name__} takes a SparseConvTensor, got {type(x).__name__}{advice}")
        if len(x._shape) != plan.ndim:
            raise ValueError(
                f"{type(self).__name__} takes {self.ndim} spatial axes and indices [rows, {1 + self.ndim}], "
                f"got spatial_shape {x._shape} and indices {list(x.indices.shape)}"
            )
        return plan

    def _route(self, backend: Backend, x: SparseConvTensor, plan: Plan) -> tuple[SparseConvTensor, Route]:
        """The output, still holding the input's features, and the route to it. These are the key rules of 2.x."""
        out = x.replace_feature(x._features)
        entries = out.indice_dict = x.indice_dict.copy()
        key = plan.key
        entry = None if key is None else entries.get(key)
        if entry is None:
            if plan.inverse:
                raise self._missing_key(x)
            return out, self._build(backend, x, out, plan)
        if not (plan.subm or plan.inverse):
            raise ValueError(f"indice_key {key!r} is in use already, and only submanifold layers can share one")

        route = backend.stored(entry)
        if plan.inverse:
            if route.window.is_submanifold or route.window.kernel != plan.window.kernel:
                raise ValueError(
                    f"indice_key {key!r} holds a rulebook for {describe(route.window)}, but this inverse convolution "
                    f"needs a layer that is not submanifold, with kernel {self.kernel_size}"
                )
            self._check_sites(backend, x, route.output)
            out._move_to(route.input)
        elif route.window != plan.window:
            raise ValueError(
                f"indice_key {key!r} holds a rulebook for {describe(route.window)}, but this layer has "
                f"{describe(plan.window)}"
            )
        elif x._shape != route.input.shape or x._coordinates.sites is not route.input:
            self._check_sites(backend, x, route.input)
        return out, route

    def _build(self, backend: Backend, x: SparseConvTensor, out: SparseConvTensor, plan: Plan) -> Route:
        """Puts `out` on the window's output sites, and stores the rulebook under the layer's key."""
        coordinates, sites = backend.snapshot(x)
        route = backend.route(self, sites, plan.window, plan.forecast)
        output = route.output
        if plan.subm:
            out._coordinates = coordinates
        else:
            out._move_to(output)
            if self.record_voxel_count and not output.is_padded and (count := self.get_max_num_voxels()) is not None:
                count.clamp_(min=output.rows)
        if plan.key is not None:
            entry = out.indice_dict[plan.key] = self._new_entry(x, plan)
            backend.store(entry, plan.key, route)
        return route

    def _new_entry(self, x: SparseConvTensor, plan: Plan) -> Entry:
        algo = x.force_algo or plan.algo
        return (IndiceData if algo in _BY_PAIRS else ImplicitGemmIndiceData)(plan.window, plan.sizes, algo)

    def _missing_key(self, x: SparseConvTensor) -> ValueError:
        return ValueError(
            f"an inverse convolution needs an earlier layer with its indice_key {self.indice_key!r}; "
            f"the input has the keys {list(x.indice_dict)}"
        )

    def _check_sites(self, backend: Backend, x: SparseConvTensor, sites: SiteSet) -> None:
        """A key is the caller's word that the coordinates are the same, so only their count and grid are compared."""
        rows = x._features.shape[0]
        if x._coordinates.sites is not sites and not backend.equal(x.indices.shape[0], rows):
            raise ValueError(f"features have {rows} rows but indices have {len(x.indices)}")
        if x._shape != sites.shape or not backend.equal(rows, sites.rows):
            raise ValueError(
                f"indice_key {self.indice_key!r} holds a rulebook for {sites.rows} rows in spatial_shape "
                f"{sites.shape}, but the input has {rows} rows in {x._shape}"
            )
