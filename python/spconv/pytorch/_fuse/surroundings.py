"""How a followed forward reads what existed before the call: its module, its globals and its closure."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn

from spconv.pytorch._fuse.copying import join
from spconv.pytorch._fuse.interpreter import Interpreter, Unprovable
from spconv.pytorch._fuse.recording import Node
from spconv.pytorch._fuse.references import is_library
from spconv.pytorch._fuse.steps import Steps, unfused_class
from spconv.pytorch._fuse.values import Method, Outside, View, is_constant
from spconv.pytorch._torch_compat import buffers_of, children_of, parameters_of
from spconv.pytorch.modules import SparseSequential

ABSENT: Any = object()
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, SparseSequential)


class Missing(Unprovable):
    """The attribute is known not to exist."""


def described(value: Any) -> str:
    return (value.name or "its module") if isinstance(value, Outside) else f"a {type(value).__name__.lower()}"


def refuse(value: Any) -> NoReturn:
    if isinstance(value, Node):
        raise Unprovable("needs a value that depends on its input")
    raise Unprovable(f"uses {described(value)} in a way that cannot be followed")


class Surroundings(Interpreter):
    def __init__(self, steps: Steps) -> None:
        super().__init__()
        self.steps = steps

    def follow(self, function: Outside, /, *args: Any, **kwargs: Any) -> Any:
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self.steps.guards.read(partial(getattr, function.value), part)
        return self.enter(function.value, args, kwargs, is_own=False)

    def outside(self, value: Any, name: str) -> Any:
        if is_constant(value):
            return value
        if type(value) is tuple:
            return tuple(self.outside(item, f"{name}[{at}]") for at, item in enumerate(value))
        return Outside(value, name)

    def read(self, read: Callable[[Any], Any], key: Any, name: str, may_change: bool = False) -> Any:
        if may_change:
            return self.steps.opaque(name, read, key)
        return self.outside(self.steps.read(read, key, name), name)

    def read_variable(self, read: Callable[[str], Any], key: str, name: str) -> Any:
        """Any of the user's code may assign a variable. Definitions are taken to stay, and are checked."""
        is_definition = isinstance(read(key), FunctionType | BuiltinFunctionType | ModuleType | type | nn.Module)
        return self.read(read, key, name, self.steps.ran_users_code and not is_definition)

    def load_global(self, function: FunctionType, name: str) -> Any:
        if name in function.__globals__:
            return self.read_variable(partial(_item, function.__globals__), name, name)
        self.steps.read(function.__globals__.__contains__, name, name)
        return self.outside(function.__builtins__[name], name)  # type: ignore[attr-defined]

    def load_nonlocal(self, cell: CellType, name: str) -> Any:
        return self.read_variable(partial(getattr, cell), "cell_contents", name)

    def attribute_of_outside(self, owner: Outside, name: str) -> Any:
        value, path = owner.value, join(owner.name, name)
        if name.startswith("__"):
            raise Unprovable(f"reads {name}")
        if isinstance(value, nn.Module):
            return self.attribute_of_module(owner, name)
        if isinstance(value, enum.EnumMeta) and name in value.__members__:
            return self.outside(value.__members__[name], path)
        if isinstance(value, ModuleType) and not hasattr(type(value), name):
            if value.__name__.partition(".")[0] in ("torch", "spconv", "math"):  # which may import it on demand
                return self.read(partial(getattr, value), name, path)
            if name in vars(value):
                return self.read_variable(partial(_item, vars(value)), name, path)
        refuse(owner)

    def attribute_of_module(self, owner: Outside, name: str) -> Any:
        """In Python's order: a property, the instance, the class, and then what `nn.Module.__getattr__` finds."""
        module, path, steps = owner.value, join(owner.name, name), self.steps
        kind, is_exposed = unfused_class(module), id(module) in steps.exposed
        if kind.__getattribute__ is not object.__getattribute__ or kind.__getattr__ is not nn.Module.__getattr__:
            raise Unprovable(f"reads {path} of a module that looks up attributes in its own way")
        member = class_member(kind, name)
        if member is not ABSENT:
            steps.read(partial(class_member, kind), name, path)
        if type(member) is property and type(member.fget) is FunctionType and not is_library(member.fget):
            return self.follow(Outside(member.fget, path), owner)
        if member is ABSENT or type(member) in (FunctionType, staticmethod) or is_constant(member):
            if name in vars(module):
                return self.read(
                    partial(getattr, module) if is_exposed else partial(_item, vars(module)), name, path, is_exposed
                )
            if is_constant(member):
                return self.read(partial(getattr, module), name, path, is_exposed)
        if member is not ABSENT:
            steps.read(vars(module).__contains__, name, path)
            if type(member) is staticmethod:
                return self.outside(member.__func__, path)
            if type(member) is FunctionType and not is_library(member):
                return Method(partial(self.follow, Outside(member, path), owner))
            if name in ("keys", "values", "items") and kind is nn.ModuleDict:
                view = getattr(self.members(owner), name)()
                return Method(lambda: View(lambda: iter(view)))
            raise Unprovable(f"uses {path}")

        for tensors in (parameters_of(module), buffers_of(module)):
            if name in tensors:
                if is_exposed:
                    return steps.opaque(path, getattr, module, name)
                is_there = steps.read(partial(_holds_a_tensor, tensors), name, path)
                return (
                    steps.parameter(path, module, name) if is_there else self.read(partial(getattr, module), name, path)
                )
        if name in children_of(module):
            return self.read(partial(_item, children_of(module)), name, path, is_exposed)
        if is_exposed:
            raise Unprovable(f"reads {path}, which a module that it has called might set")
        steps.read(partial(hasattr, module), name, path)
        raise Missing(f"reads {path}, which does not exist")

    def members(self, owner: Outside) -> dict[str, Any]:
        kind = unfused_class(owner.value) if isinstance(owner.value, nn.Module) else object
        protocol = ("__len__", "__iter__", "__getitem__", "__contains__", "__bool__", "__reversed__")
        if not any(all(class_member(kind, n) is class_member(base, n) for n in protocol) for base in _CONTAINERS):
            refuse(owner)
        if id(owner.value) in self.steps.exposed:
            raise Unprovable(f"reads {owner.name}, which a module that it has called might change")
        items = self.steps.members(owner.name, owner.value)
        return {name: self.outside(member, join(owner.name, name)) for name, member in items}


def _item(table: dict[str, Any], name: str) -> Any:
    return table.get(name, ABSENT)


def class_member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return ABSENT


def _holds_a_tensor(tensors: dict[str, Tensor | None], name: str) -> bool:
    return type(tensors.get(name)) in (Tensor, nn.Parameter)
