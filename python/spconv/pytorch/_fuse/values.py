"""What a followed forward can hold, beside nodes and its own containers, iterators and functions."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

_CONSTANTS = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
    | {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
)


def is_constant(value: Any) -> bool:
    """True if the value cannot change, and nothing that is done with it runs a user's code."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if isinstance(kind, enum.EnumMeta):
        own = [vars(base) for base in kind.__mro__ if base.__module__ not in ("enum", "builtins")]
        functions = [(name, m) for members in own for name, m in members.items() if isinstance(m, FunctionType)]
        overrides = any(name.startswith("__") and member.__module__ != "enum" for name, member in functions)
        return not overrides and is_constant(value._value_)
    return kind in _CONSTANTS


@dataclass(eq=False)
class Outside:
    """Any other object that existed before the call. It can be used only in the ways that are listed for its type."""

    value: Any
    name: str


@dataclass(eq=False)
class Method:
    """An attribute that can only be called."""

    call: Callable[..., Any]


@dataclass(eq=False)
class View:
    """What can only be looped over, or searched: the keys of a dict, for example."""

    iterate: Callable[[], Iterator[Any]] | None = None
    contains: Callable[[Any], bool] | None = None


@dataclass(eq=False)
class Members:
    """A slice of a container of modules."""

    items: list[Any]
