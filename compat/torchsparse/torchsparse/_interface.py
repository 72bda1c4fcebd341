"""The one switch: which release's interface the program was written for."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

_CHOSEN = os.environ.get("TORCHSPARSE_INTERFACE", "1.4")
if _CHOSEN not in ("1.4", "2.0", "2.1"):
    raise ImportError(f"TORCHSPARSE_INTERFACE must be 1.4, 2.0 or 2.1, not {_CHOSEN!r}")

IS_2_1 = _CHOSEN == "2.1"


def needs_2_1(name: str) -> str:
    return (
        f"{name} belongs to the interface of TorchSparse 2.1, whose coordinates have the sample first. If the program "
        "was written for that, set TORCHSPARSE_INTERFACE=2.1 before importing torchsparse."
    )


def names_of_2_1(module: str, *names: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which gives those names only with the switch."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if not IS_2_1:
            raise AttributeError(needs_2_1(f"{module}.{name}"))
        from torchsparse import _v21

        return getattr(_v21, name)

    return find
