"""A call of one of PyTorch's operators, as a dispatch mode sees it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from spconv.pytorch._torch_compat import schema_of


class Call:
    """An operator with its arguments.

    Attributes:
        name: without its overload, and the same in place or not.
        arguments: all of them by name, defaults included.
    """

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.name: str = operator.overloadpacket.__name__.removesuffix("_")
        self._declared = schema_of(operator).arguments
        given = dict(zip((argument.name for argument in self._declared), args, strict=False)) | kwargs
        self.arguments = {
            argument.name: given.get(argument.name, argument.default_value) for argument in self._declared
        }

    def written(self) -> list[Tensor]:
        """The arguments that it overwrites."""
        names = [argument.name for argument in self._declared if argument.alias_info and argument.alias_info.is_write]
        return list(tensors_in([self.arguments[name] for name in names]))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])


def storage_of(tensor: Tensor) -> StorageWeakRef:
    """The same for all views of an array, and never that of a later one."""
    return StorageWeakRef(tensor.untyped_storage())
