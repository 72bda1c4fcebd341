"""Convolution weights in the layouts of every spconv release.

A layout names the axes of a weight: K is the output channel, C the input channel, and RS the kernel. A checkpoint has
one source, which fixes the layout of each layer; every weight's shape rules some sources out.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from spconv import constants
from spconv.core import ConvAlgo
from spconv.pytorch._torch_compat import buffers_of, parameters_of
from spconv.pytorch.modules import is_sparse_conv

if TYPE_CHECKING:
    from spconv.pytorch.conv import SparseConvolution

_LAYOUTS = ("KRSC", "RSKC", "RSCK")
_OWN = "own"  # each layer's own layout; a model may hold layers of both APIs
_RELEASE_2_1 = "2.1"  # RSKC where it took the Native algorithm, otherwise KRSC
_SOURCES = (_OWN, *_LAYOUTS, _RELEASE_2_1)


def _axes(layout: str, ndim: int) -> list[int]:
    """For each axis of the layout, the axis of a KRSC weight that it holds."""
    out, kernel, inp = 0, range(1, ndim + 1), ndim + 1
    return {"KRSC": [out, *kernel, inp], "RSKC": [*kernel, out, inp], "RSCK": [*kernel, inp, out]}[layout]


def _layout(layer: SparseConvolution, source: str) -> str:
    if source == _OWN:
        return layer._layout
    if source == _RELEASE_2_1:
        took_native = math.prod(layer.kernel_size) > 32 or (layer._layout == "KRSC" and layer.algo is ConvAlgo.Native)
        return "RSKC" if took_native else "KRSC"
    return source


def weight_shape(layer: SparseConvolution, layout: str) -> tuple[int, ...]:
    sizes = [layer.out_channels, *layer.kernel_size, layer.in_channels // layer.groups]
    return tuple(sizes[axis] for axis in _axes(layout, layer.ndim))


def _converted(layer: SparseConvolution, weight: Tensor, old: str, new: str) -> Tensor:
    if old == new:  # the very tensor where possible, which `assign=True` then takes
        return weight.contiguous()
    if layer._current_plan().reads_weight_as_matrix:
        return weight.reshape(weight_shape(layer, new))
    old_axes = _axes(old, layer.ndim)
    return weight.permute([old_axes.index(axis) for axis in _axes(new, layer.ndim)]).contiguous()


def _weight_names(layer: SparseConvolution) -> tuple[str, ...]:
    """The layer's entries that have the weight's layout. Pruning splits it in two.

    A weight that is computed in any other way has none: what its parts mean is not known.
    """
    if parameters_of(layer).get("weight") is not None:
        return ("weight",)
    return ("weight_orig", "weight_mask") if "weight_mask" in buffers_of(layer) else ()


def _checked_layout(layout: str) -> str:
    if layout not in _LAYOUTS:
        raise ValueError(f"a weight layout is one of {', '.join(_LAYOUTS)}; got {layout!r}")
    return layout


class _Evidence:
    """The sources that the weights seen so far allow."""

    def __init__(self) -> None:
        self.sources = list(_SOURCES)
        self._witness = ""

    def weigh(self, layer: SparseConvolution, key: str, weight: Any) -> bool:
        """False if no layout has this shape, which `load_state_dict` reports. Raises if weights disagree."""
        shape = tuple(weight.shape) if isinstance(weight, Tensor) else None
        fitting = [source for source in _SOURCES if weight_shape(layer, _layout(layer, source)) == shape]
        if not fitting:
            return False
        layouts = " or ".join(layout for layout in _LAYOUTS if layout in fitting)
        witness = f"{key} {list(weight.shape)} is {layouts}"
        remaining = [source for source in self.sources if source in fitting]
        if not remaining:
            raise ValueError(f"the checkpoint's weights disagree on their layout: {self._witness}, but {witness}")
        if remaining != self.sources:
            self.sources, self._witness = remaining, witness
        return True

    def depends_on_source(self, layer: SparseConvolution) -> bool:
        if layer._current_plan().reads_weight_as_matrix or layer.in_channels // layer.groups * layer.out_channels == 1:
            return False
        return len({_layout(layer, source) for source in self.sources}) > 1

    def preferred(self) -> str | None:
        """The source to assume where the shapes leave a choice."""
        named = constants.SAVED_WEIGHT_LAYOUT
        if named and _checked_layout(named) in self.sources:
            return named
        return _OWN if _OWN in self.sources else None


def _undecided(key: str) -> str:
    return (
        f"no shape in the checkpoint shows whether {key} is RSCK (spconv 1.x) or RSKC (spconv 2.0 and 2.1). Name the "
        "layout with spconv.pytorch.convert_state_dict(model, state_dict, layout), or set the environment variable "
        "SPCONV_SAVED_WEIGHT_LAYOUT"
    )


def convert_state_dict(model: nn.Module, state_dict: Mapping[str, Any], layout: str | None = None) -> dict[str, Any]:
    """A copy of `state_dict` with the weights of `model`'s sparse convolutions in the layout that they hold.

    `load_state_dict` does this by itself whenever the shapes show the checkpoint's layout.

    Args:
        layout: 'RSCK' (spconv 1.x), 'RSKC' (2.0, and 2.1 with the Native algorithm) or 'KRSC' (later releases).
            By default it is told from the shapes; ValueError is raised if they do not show it, or disagree.
    """
    evidence = _Evidence()
    layers = {
        f"{name}.{entry}" if name else entry: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if is_sparse_conv(layer)
        for entry in _weight_names(layer)
    }
    if layers and state_dict.keys().isdisjoint(layers):
        raise ValueError(
            f"state_dict has none of the model's convolution weights, such as {next(iter(layers))!r}; "
            f"its keys begin with {list(state_dict)[:3]}"
        )
    layers = {key: layer for key, layer in layers.items() if evidence.weigh(layer, key, state_dict.get(key))}
    source = evidence.preferred() if layout is None else _checked_layout(layout)

    converted = OrderedDict(state_dict)
    for key, layer in layers.items():
        if source is None and evidence.depends_on_source(layer):
            raise ValueError(_undecided(key))
        old = _layout(layer, source or evidence.sources[0])
        if state_dict[key].shape != weight_shape(layer, old):
            raise ValueError(f"{key} is {list(state_dict[key].shape)}, not {old} {list(weight_shape(layer, old))}")
        converted[key] = _converted(layer, state_dict[key], old, layer._layout)
    if hasattr(state_dict, "_metadata"):
        converted._metadata = state_dict._metadata  # type: ignore[attr-defined]
    return converted


class _Guess(NamedTuple):
    """An entry that was loaded on the assumption of a layout."""

    layer: weakref.ref[SparseConvolution]
    name: str
    key: str
    assumed: str
    given: weakref.ref[Tensor]  # in the checkpoint


class _Load:
    """One call of `load_state_dict`.

    PyTorch shows each layer only its own keys, and does not say which layer is the last. So a layer whose shape leaves
    a choice is loaded on a guess and corrected when a later one decides, and the error for a checkpoint that nothing
    decides is filed at once and withdrawn then. All layers get the same list of errors, which identifies the call.
    """

    def __init__(self, errors: list[str]) -> None:
        self.errors = errors
        self._evidence = _Evidence()
        self._guesses: list[_Guess] = []
        self._complaint: str | None = None
        self._computed: dict[str, weakref.ref[SparseConvolution]] = {}

    def convert(self, layer: SparseConvolution, name: str, key: str, weight: Any) -> Any:
        try:
            if not self._evidence.weigh(layer, key, weight):
                return weight
        except ValueError as disagreement:
            self.errors.append(str(disagreement))
            return getattr(layer, name)
        preferred = self._evidence.preferred()
        source = preferred or self._evidence.sources[0]
        self._correct_guesses(source)
        self._refuse_computed()

        old = _layout(layer, source)
        if self._evidence.depends_on_source(layer):
            self._guesses.append(_Guess(weakref.ref(layer), name, key, old, weakref.ref(weight)))
        weight = _converted(layer, weight, old, layer._layout)

        if self._complaint is not None:
            self.errors.remove(self._complaint)
        self._complaint = _undecided(self._guesses[0].key) if self._guesses and preferred is None else None
        if self._complaint is not None:
            self.errors.append(self._complaint)
        return weight

    def leave(self, layer: SparseConvolution, key: str) -> None:
        """For the parts of a computed weight, which may have the right shapes in the wrong layout."""
        self._computed[key] = weakref.ref(layer)
        self._refuse_computed()

    def _refuse_computed(self) -> None:
        for key, reference in list(self._computed.items()):
            layer = reference()
            if layer is not None and all(_layout(layer, source) != layer._layout for source in self._evidence.sources):
                del self._computed[key]
                self.errors.append(
                    f"{key} is computed, as by a parametrization, so it cannot be converted from the checkpoint's "
                    f"layout to {layer._layout}. Make it a plain weight before saving"
                )

    def _correct_guesses(self, source: str) -> None:
        guesses, self._guesses = self._guesses, []
        seen = set()  # a weight may have several names, and correcting it twice would undo the correction
        for guess in guesses:
            layer = guess.layer()
            if layer is None:
                continue
            old, held = _layout(layer, source), getattr(layer, guess.name)
            if old != guess.assumed and id(held) not in seen:
                saved = _converted(layer, held.detach(), layer._layout, guess.assumed)
                right = _converted(layer, saved, old, layer._layout).clone()
                if _shares_memory(held, guess.given()):  # after assign=True, and the checkpoint must stay as it is
                    is_parameter = isinstance(held, nn.Parameter)
                    setattr(layer, guess.name, nn.Parameter(right, held.requires_grad) if is_parameter else right)
                else:
                    seen.add(id(held))
                    held.detach().copy_(right)
            if self._evidence.depends_on_source(layer):
                self._guesses.append(guess._replace(assumed=old))


def _shares_memory(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.device == b.device and a.data_ptr() == b.data_ptr()


_latest = threading.local()


def convert_on_load(layer: SparseConvolution, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> None:
    """Puts the layer's entries of `state_dict` in the layer's own layout."""
    if not hasattr(_latest, "load") or _latest.load.errors is not errors:
        _latest.load = _Load(errors)
    names = _weight_names(layer)
    for name in names:
        if (key := prefix + name) in state_dict:
            state_dict[key] = _latest.load.convert(layer, name, key, state_dict[key])
    if not names and any(
        key.startswith((prefix + "weight_", prefix + "parametrizations.weight.")) for key in state_dict
    ):
        _latest.load.leave(layer, prefix + "weight")
