"""What an object refers to, through its attributes and through the code that it holds."""

from __future__ import annotations

import argparse
import dis
import functools
import inspect
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

_Names = frozenset[str] | None  # the attributes that some code can read; None for all
Path = tuple[str | int, ...]  # the names of attributes and variables, and the positions of items
_LEAVES = (Tensor, str, bytes, int, float, type(None))
_CLASS_WORDS = ("type", "__class__", "__name__")
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_CALLS = frozenset({"forward", "__call__"})


def home(value: object) -> str:
    """The module whose code this is. A decorator can copy `__module__`, but not the globals."""
    name = value.__globals__.get("__name__") if type(value) is FunctionType else getattr(value, "__module__", "")
    return name if isinstance(name, str) else ""


def is_library(value: object) -> bool:
    return home(value).partition(".")[0] in ("torch", "spconv")


def is_users(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in ("torch", "spconv", "numpy") and package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code loads, and all of its names and strings. Both include its inner functions."""
    loaded = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    named = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loaded |= names_in(inner)[0]
            named |= names_in(inner)[1]
    return frozenset(loaded), frozenset(named)


@functools.lru_cache(maxsize=1024)
def asks_for_a_class(code: CodeType) -> bool:
    """True if the code has `type(...)` or `__class__`, unless just for the name in a message."""
    words = (i.argval if i.argval in _CLASS_WORDS else i.opname for i in dis.get_instructions(code))
    text = re.sub(r"(type LOAD_FAST\w* (PRECALL )?CALL\w*|__class__) (__name__|FORMAT_\w+)", "", " ".join(words))
    is_named = "type" in names_in(code)[0] and "type" in text.split()
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return is_named or ("__class__" in code.co_names and "__class__" in text) or any(map(asks_for_a_class, inner))


def members_named(kind: type, names: Iterable[str] = _CALLS) -> tuple[list[tuple[str, Any]], frozenset[str]]:
    """The members of a user's class that have these names or are named by one that does, and all such names."""
    found, seen, waiting = [], set(), list(names)
    classes = [vars(base) for base in kind.__mro__ if is_users(home(base))]
    while waiting and classes:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            for member in (members[name] for members in classes if name in members):
                found.append((name, member))
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if isinstance(function, FunctionType):
                    waiting += names_in(getattr(inspect.unwrap(function), "__code__", function.__code__))[1]
    return found, frozenset({*seen, *names})


def contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _variables(function: FunctionType) -> dict[str, Any]:
    code, defaults = function.__code__, function.__defaults__ or ()
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    loaded = sorted(names_in(code)[0]) if is_users(home(function)) else ()
    return {
        **{name: function.__globals__.get(name) for name in loaded},
        **{name: content for name, cell in cells for content in contents(cell)},
        **dict(zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)),
        **(function.__kwdefaults__ or {}),
    }


def _references(value: Any, names: _Names, through_code: bool) -> tuple[Iterable[tuple[str | int, Any]], _Names]:
    if isinstance(value, FunctionType):
        if not through_code:
            return (), None
        own = [(name, item) for name, item in vars(value).items() if name in (names or ())]
        return [*_variables(value).items(), *own], names_in(value.__code__)[1]
    if isinstance(value, MethodType):
        used = None if names is None else members_named(type(value.__self__), [value.__name__])[1]
        return enumerate((value.__func__, value.__self__)), used
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        return [(0, value.__self__)] if through_code else (), frozenset()
    if isinstance(value, weakref.ref):
        return [(0, value())] if through_code else (), names
    if isinstance(value, functools.partial):
        return enumerate((value.func, value.args, value.keywords)), names
    if isinstance(value, property | staticmethod | classmethod):
        return [(0, value.fget if isinstance(value, property) else value.__func__)], names
    if isinstance(value, dict):
        return enumerate([part for item in value.items() for part in item]), names
    if isinstance(value, list | tuple | set | frozenset | deque):
        return enumerate(value), names
    if isinstance(value, ModuleType | type):
        is_read = through_code and is_users(value.__name__ if isinstance(value, ModuleType) else home(value))
        return [(name, vars(value).get(name)) for name in sorted(names or ()) if is_read], names

    if isinstance(value, nn.Module):
        names = None
    elif home(type(value)).partition(".")[0] in sys.stdlib_module_names and not isinstance(value, _NAMESPACES):
        return (), names  # a logger, for one, leads to every stream, and from a notebook's to all of its variables
    members, named = members_named(type(value), _CALLS | (names or set())) if through_code else ([], _CALLS)
    attributes = getattr(value, "__dict__", None)
    attributes = dict(attributes) if isinstance(attributes, dict) else {}
    for base in (base for base in type(value).__mro__ if is_users(home(base))):
        attributes |= {n: getattr(value, n, None) for n, m in vars(base).items() if type(m) is MemberDescriptorType}
    if names is None:
        return [*members, *attributes.items()], None
    return [*members, *((name, attributes[name]) for name in sorted(named) if name in attributes)], named


def references(
    value: object, through_code: bool = True, names: _Names = None, ends: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Path, Any]]:
    """The value and all that it leads to, once for each reference, with the way there.

    Of an object that code refers to, only the attributes that it names count.
    """
    waiting: deque[tuple[Path, Any, _Names]] = deque([((), value, names)])
    seen = {}
    while waiting:
        path, value, names = waiting.popleft()
        yield path, value
        key = id(value), None if isinstance(value, nn.Module) else names
        if not (isinstance(value, _LEAVES) or key in seen or ends(value)):
            seen[key] = value
            found, names = _references(value, names, through_code)
            waiting += [((*path, name), item, names) for name, item in found]


def reach(
    value: object, through_code: bool = True, names: _Names = None, ends: Callable[[Any], bool] = lambda _: False
) -> Iterator[Any]:
    """As `references`, without the ways."""
    return (part for _, part in references(value, through_code, names, ends) if part is not None)
