"""An attribute of a layer whose name a program may use for something else."""

from __future__ import annotations

from typing import Any

from torch import nn


class GivesWay:
    """Wraps a method or a property. What a module holds under its name comes first: a value, a child or a parameter."""

    def __init__(self, attribute: Any) -> None:
        self._attribute = attribute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        try:
            return self._attribute if module is None else nn.Module.__getattr__(module, self._name)
        except AttributeError:
            return self._attribute.__get__(module, owner)
