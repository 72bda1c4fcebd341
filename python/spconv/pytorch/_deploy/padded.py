"""What `capture` and `export` stand on: a model with fixed buffers and capacities, checked to be safe on them."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spconv._native import _C
from spconv.pytorch._deploy.forms import Form, Seen, added_to
from spconv.pytorch._deploy.inputs import Clouds, Voxels
from spconv.pytorch._deploy.lowering import Lowering
from spconv.pytorch._deploy.padding import INPUT, POINTS, PaddedSites, refusal
from spconv.pytorch._deploy.recording import Recording
from spconv.pytorch._deploy.state import State
from spconv.pytorch._layers.voxelize import Voxelize, as_clouds
from spconv.pytorch._sparse.checks import checked_limit
from spconv.pytorch._sparse.window import TRANSPOSED, Window
from spconv.pytorch._torch_compat import BatchNormBase
from spconv.pytorch.core import SparseConvTensor

_HEADROOM = 1.25
_LEAST_ROWS = 2  # one row would broadcast


class PaddedModel:
    """A model, the buffers that hold its input, and the capacity of each set of sites that it makes."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        max_voxels: int,
        max_points: int | None,
        capacities: Mapping[str, int] | None,
    ) -> None:
        """Runs nothing yet; `checked` does."""
        _check_model(model)
        self.model = model
        self.max_voxels = max(checked_limit("max_voxels", max_voxels), _LEAST_ROWS)
        self.capacities = {
            name: max(checked_limit(f"the capacity of {name}", rows), _LEAST_ROWS)
            for name, rows in (capacities or {}).items()
        }
        self.status = _C.Status()
        voxelizes = any(isinstance(module, Voxelize) for module in model.modules())
        if isinstance(example, Mapping) or (isinstance(example, (list, tuple)) and not voxelizes):
            raise TypeError(
                f"the example is a {type(example).__name__}, but must be a SparseConvTensor, or points for a model "
                "that begins with a Voxelize. Wrap the model in a module that takes a SparseConvTensor: see "
                '"A framework\'s backbone" in docs/deployment.md'
            )
        self.inputs: Voxels | Clouds
        if isinstance(example, SparseConvTensor):
            if max_points is not None:
                raise ValueError("max_points is for a model that takes points, but the example is a sparse tensor")
            self.inputs = Voxels(example.features, example.spatial_shape, example.batch_size, self.max_voxels)
        else:
            clouds = as_clouds(example)
            if max_points is None or not voxelizes:
                raise ValueError("a model that takes points needs max_points, and a Voxelize as its first layer")
            self.inputs = Clouds(clouds[0], len(clouds), checked_limit("max_points", max_points))
        for name, argument, limit in (INPUT, "max_voxels", max_voxels), (POINTS, "max_points", max_points):
            if limit is not None and (rows := self.capacities.pop(name, None)) not in (None, max(limit, _LEAST_ROWS)):
                raise ValueError(
                    f"capacities gives {name!r} {rows} rows, but {argument} is {limit}. Make them equal, or leave "
                    f"{name!r} out"
                )
        kind = self.inputs.device.type
        self.autocast: dict[str, Any] = {
            "device_type": kind,
            "dtype": torch.get_autocast_dtype(kind),
            "enabled": torch.is_autocast_enabled(kind),
        }
        self._form = Form(example)
        self._kinds: set[tuple[type, frozenset[str]]] = (
            set()
        )  # of inputs that are known to be treated as the example is
        self._seen = Seen()

    def record(self) -> Recording:
        """On whatever the buffers hold. Faults that the device finds are left in `status`."""
        return Recording(self, self._form)

    def checked(self, example: Any, lowering: Lowering | None = None) -> Recording:
        """Settles the capacities, and raises whatever is wrong with them, the example or the model."""
        first = self._finished(self._form, example, lowering)
        self._fingerprint, self._keys = first.fingerprint, first.keys
        names = [sites.name for sites in first.sites if sites.window is not None]
        if unknown := self.capacities.keys() - names:
            raise ValueError(f"capacities names {sorted(unknown)}, but the layers that create sites are {names}")
        self.capacities = {name: self.capacities[name] for name in names}

        own = {INPUT: self.max_voxels, POINTS: self.inputs.capacity, **self.capacities}
        self._check_keeps_no_state(own, example)

        # Python sees a capacity where it asks for a count of rows, so runs with others must do the same: with one row
        # more, with just the example's rows, and with so few that they are on the other side of any threshold.
        exact = {name: self.status.rows(name) for name in (INPUT, *names) if first.sites}
        exact[POINTS] = 0 if isinstance(self.inputs, Voxels) else sum(map(len, as_clouds(example)))
        for rows, given in ({name: n + 1 for name, n in own.items()}, example), (exact, example), ({}, None):
            if where := self._difference(rows, self._form, given):
                raise refusal(f"using the number of rows, {where},")
        self._kinds.add(_kind_of(example))
        self._note_use_of(self._form)
        self.admit(example)
        return first

    def admit(self, x: Any) -> None:
        """Raises if the model would treat this input otherwise than the example, for more than its arrays."""
        if (kind := _kind_of(x)) not in self._kinds:
            form = Form(x)
            form.has_long_indices = self._form.has_long_indices
            if isinstance(x, SparseConvTensor):
                self._seen.check(self._form, x)
            if where := self._difference({}, form, None):
                raise ValueError(
                    f"the model was captured on {_described(self._form)}, and treats {_described(form)} otherwise, "
                    f"{where}"
                )
            self._note_use_of(form)
            self._kinds.add(kind)
        if isinstance(x, SparseConvTensor):
            self._seen.check(self._form, x)
            for key, entry in x.indice_dict.items():
                window = self._keys.get(key)
                is_same = window is None or (window.is_submanifold and window == getattr(entry, "_window", None))
                if self._seen.keys or not is_same:
                    raise ValueError(
                        f"the input has the indice_key {key!r}, which the model would use, but only features and "
                        "indices go into a captured or exported model. Give it a tensor with an empty indice_dict"
                    )

    def attribute_check(self) -> Callable[[SparseConvTensor], None]:
        """After `checked`: the part of `admit` that compares attributes. It holds neither the model nor the example."""
        form = Form(None)
        form.frozen = self._form.frozen
        return partial(self._seen.check, form)

    def on_other_grid(self, shape: list[int], batch_size: int, lowering: Lowering) -> Recording:
        """After `checked`: a run on an empty input. Points have no grid, so only the batch size counts for them."""
        twin, form = self._twin({}), copy.copy(self._form)
        if isinstance(self.inputs, Voxels):
            twin.inputs = Voxels(self.inputs.features, shape, batch_size, _LEAST_ROWS)
        else:
            twin.inputs = Clouds(self.inputs.points, batch_size, _LEAST_ROWS)
            form.kind = list if issubclass(form.kind, Tensor) else form.kind
        return twin._finished(form, None, lowering)

    def capacity(self, name: str, parent: PaddedSites, window: Window) -> int:
        """Unless given: the example's rows here, scaled as `max_voxels` is to its voxels, with headroom."""
        if name not in self.capacities:
            self.status.check(self.inputs.device)
            voxels = self.status.rows(INPUT)
            if voxels == 0:
                raise ValueError(f"the example has no voxels, so capacities must give the rows of {name!r}")
            indices = parent.native.indices()[: self.status.rows(parent.name)]
            rows = _C.Rulebook(_C.Sites(indices, parent.shape, parent.batch_size), window.native).output_rows
            wanted = math.ceil(_HEADROOM * rows * self.max_voxels / voxels) + 256  # small counts vary the most
            self.capacities[name] = max(min(wanted, _most_rows(parent, window)), _LEAST_ROWS)
        return self.capacities[name]

    def _twin(self, rows: Mapping[str, int]) -> PaddedModel:
        """With these capacities, and the least for any other."""
        twin = copy.copy(self)
        twin.max_voxels, points = (max(rows.get(name, 0), _LEAST_ROWS) for name in (INPUT, POINTS))
        twin.capacities = {name: max(rows.get(name, 0), _LEAST_ROWS) for name in self.capacities}
        twin.inputs = self.inputs.resized(twin.max_voxels if isinstance(self.inputs, Voxels) else points)
        twin.status = _C.Status()
        return twin

    def _difference(self, rows: Mapping[str, int], form: Form, example: Any) -> str | None:
        """Where another run first departs from the first one. Without an example its input is empty."""
        try:
            other = self._twin(rows)._finished(form, example)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            return f"so that another run fails with {type(error).__name__}({str(error)!r})"
        other.release()
        call = self._fingerprint.difference(other.fingerprint)
        return call and f"in {call} or in a branch before it"

    def _note_use_of(self, form: Form) -> None:
        if isinstance(self.inputs, Voxels) and self._difference({}, form.probe(self._seen), None):
            self._seen.everything = self._seen.keys = True  # the model has noticed the probe

    def _check_keeps_no_state(self, rows: Mapping[str, int], example: Any) -> None:
        """The first call may set things up. A second must do the same, and leave them as they are."""
        refused = "a model that keeps state cannot be captured or exported"
        before = State(self.model)
        if where := self._difference(rows, self._form, example):
            raise ValueError(f"{refused}: a second call on the same input differs from the first, {where}")
        if name := before.change(State(self.model)):
            raise ValueError(
                f"{refused}: each call changes the Python value {name}, which a graph would freeze. Keep it outside "
                "the model, or for `capture` in a buffer that is updated in place"
            )

    def _finished(self, form: Form, example: Any, lowering: Lowering | None = None) -> Recording:
        """A run that only checks, and so leaves the model's tensors as they were."""
        if example is not None:
            with torch.inference_mode(False), torch.no_grad():
                self.inputs.load(example)
        overwritten: list[tuple[Tensor, Tensor]] = []
        try:
            recording = Recording(self, form, lowering, overwritten)
        except BaseException:
            if self.inputs.device.type == "cuda":  # kernels may yet write to the status
                torch.cuda.synchronize(self.inputs.device)
            raise
        finally:
            with torch.inference_mode(False), torch.no_grad():
                while overwritten:
                    Tensor.copy_(*overwritten.pop())
        self.status.check(self.inputs.device)
        return recording


def _kind_of(x: Any) -> tuple[type, frozenset[str]]:
    """With the names of its attributes, which `dir` shows without a use of any."""
    return type(x), frozenset(added_to(x) if isinstance(x, SparseConvTensor) else ())


def _described(form: Form) -> str:
    attributes = f" with the attributes {sorted(form.frozen)}" if form.frozen else ""
    return f"a {form.kind.__module__}.{form.kind.__name__}{attributes}"


def _most_rows(parent: PaddedSites, window: Window) -> int:
    steps = [stride // math.gcd(stride, d) for stride, d in zip(window.stride, window.dilation, strict=True)]
    reach = window.kernel if window.kind == TRANSPOSED else map(math.ceil, map(operator.truediv, window.kernel, steps))
    cells = parent.batch_size * math.prod(window.native.output_shape(parent.shape))
    return min(parent.rows * math.prod(reach), cells)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, BatchNormBase) and (module.training or module.running_mean is None):
            raise ValueError(
                f"{name or 'the model'} normalizes by batch statistics, which padding rows would enter. Call eval() on "
                "the model; its norms need running statistics"
            )
