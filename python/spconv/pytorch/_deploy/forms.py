"""What an input has besides its arrays: its class, and attributes that its maker added.

A graph is made for one form. Another is let in only if the model cannot tell the two apart.
"""

from __future__ import annotations

import copy
import sys
from enum import Enum
from typing import Any

import numpy as np
import torch

from spconv.pytorch.core import SparseConvTensor

_GIVEN = "_given_attributes"  # marks the input's descendants, which inherit them
_OWN = frozenset(("_features", "_coordinates", "_shape", "batch_size", "indice_dict", "force_algo", _GIVEN))
_ATOMS = (type(None), bool, int, float, str, bytes, Enum, np.generic, torch.dtype, torch.device)
_ABSENT = object()


def frozen(value: Any) -> Any:
    """Equal for equal values that consist of numbers and strings, at any depth. None for anything else."""
    if isinstance(value, _ATOMS) or value is _ABSENT:
        return type(value), repr(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if type(value) in (list, tuple, dict, torch.Size):
        items = [frozen(item) for item in (value.items() if isinstance(value, dict) else value)]
        return None if None in items else (type(value), *items)
    return None


def added_to(x: SparseConvTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in _OWN}


def set_by_model(x: SparseConvTensor) -> dict[str, Any]:
    """The attributes of a result that are not just the input's, handed on."""
    given = vars(x).get(_GIVEN, {})
    return {name: value for name, value in added_to(x).items() if name not in given or given[name] != frozen(value)}


def inherits(x: SparseConvTensor) -> bool:
    return _GIVEN in vars(x)


class Form:
    def __init__(self, x: Any) -> None:
        self.kind: Any = type(x)
        self.has_long_indices = isinstance(x, SparseConvTensor) and x.indices.dtype is torch.int64
        attributes = added_to(x) if isinstance(x, SparseConvTensor) else {}
        self.frozen = {name: frozen(value) for name, value in attributes.items()}
        self._attributes = self._copied(attributes)

    def dress(self, x: Any) -> Any:
        """A plain sparse tensor, or a list of clouds, in this form."""
        if not isinstance(x, SparseConvTensor):
            return x[0] if issubclass(self.kind, torch.Tensor) else (list if issubclass(self.kind, list) else tuple)(x)
        out = object.__new__(self.kind)
        vars(out).update(vars(x), **self._copied(self._attributes), **{_GIVEN: self.frozen})
        return out

    def probe(self, seen: Seen) -> Form:
        """This form, with a class that tells which attributes are used."""

        def __getattribute__(x: Any, name: str) -> Any:
            is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith(("spconv.pytorch.", "spconv._v1."))
            if name in ("indice_dict", "find_indice_pair"):
                seen.keys |= not is_ours
            seen.everything |= name == "__dict__" and not is_ours
            seen.names.add(name)
            return self.kind.__getattribute__(x, name)

        def __setattr__(x: Any, name: str, value: Any) -> None:
            seen.everything |= name == "__class__"  # which ends the watch
            seen.names.add(name)
            self.kind.__setattr__(x, name, value)

        probe = copy.copy(self)
        probe.kind = type(
            self.kind.__name__, (self.kind,), {"__getattribute__": __getattribute__, "__setattr__": __setattr__}
        )
        return probe

    def _copied(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The model, or the caller, may edit a list."""
        return {
            name: value if self.frozen[name] is None else copy.deepcopy(value) for name, value in attributes.items()
        }


class Seen:
    """What a model uses of its input's attributes, whether they exist or not."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.everything = False
        self.keys = False

    def check(self, example: Form, x: SparseConvTensor) -> None:
        """Raises unless those attributes are the same in both."""
        attributes = added_to(x)
        for name in attributes.keys() | example.frozen.keys():
            if self.everything or name in self.names:
                value = attributes.get(name, _ABSENT)
                if frozen(value) is None:
                    raise ValueError(
                        f"the model uses its input's attribute {name!r}, a {type(value).__name__}, which cannot be "
                        "captured or exported. Only features and indices go in; other attributes must be constants"
                    )
                if frozen(value) != example.frozen.get(name, frozen(_ABSENT)):
                    raise ValueError(
                        f"the model uses its input's attribute {name!r}, and was captured with the example's, which "
                        f"differs from this input's. Capture it once for each value of {name!r}"
                    )
