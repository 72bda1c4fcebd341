"""Class attributes that only some callers see.

A sparse tensor passes for a dataclass, and for a tensor, because some of PyTorch's tools ask for nothing less. Other
functions ask the same questions with the same `hasattr`, and would go wrong on the same answer, so only the stack tells
them apart. Those that are told apart this way are named; to any other a sparse tensor is what it is by default.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NamedTuple


class Callers(NamedTuple):
    """Functions of one module."""

    module: str
    functions: tuple[str, ...]

    def are_asking(self) -> bool:
        """For a descriptor's `__get__`: whether one of them reads the attribute, itself or through one helper."""
        reader = sys._getframe(1).f_back
        return reader is not None and (self._has(reader) or self._has(reader.f_back))

    def _has(self, frame: FrameType | None) -> bool:
        return (
            frame is not None
            and frame.f_code.co_name in self.functions
            and frame.f_globals.get("__name__") == self.module
        )


# They would turn a sparse tensor into a dict or a tuple, or give its fields to a subclass that is a real dataclass.
_TAKE_DATACLASSES_APART = Callers(
    "dataclasses", ("asdict", "_asdict_inner", "astuple", "_astuple_inner", "_process_class")
)
_TESTS_FOR_TENSORS = Callers("torch.overrides", ("is_tensor_like",))


class FieldsForTools:
    """The `__dataclass_fields__` of another class, for all but the standard library's converters and decorator."""

    def __init__(self, dataclass: Any) -> None:
        self._fields = dataclass.__dataclass_fields__

    def __get__(self, x: Any, owner: Any = None) -> Any:
        if _TAKE_DATACLASSES_APART.are_asking():
            raise AttributeError("__dataclass_fields__")
        return self._fields


class FieldsForWrappers(FieldsForTools):
    """For DDP and FSDP alone. Other tools copy a dataclass deeply, which would part it from its coordinate manager."""

    def __get__(self, x: Any, owner: Any = None) -> Any:
        reader = sys._getframe(1)
        while reader.f_back is not None and reader.f_globals.get("__name__") == "dataclasses":
            reader = reader.f_back
        if not reader.f_globals.get("__name__", "").startswith(("torch.distributed", "torch.nn.parallel")):
            raise AttributeError("__dataclass_fields__")
        return self._fields


class TorchFunction(classmethod):  # type: ignore[type-arg]
    """A `__torch_function__` that does not make `gradcheck` and its like take the object for a tensor."""

    def __get__(self, x: Any, owner: Any = None) -> Any:
        if _TESTS_FOR_TENSORS.are_asking():
            raise AttributeError("__torch_function__")
        return super().__get__(x, owner)
