"""The Python values that a model can reach. A graph freezes them, so a call must not keep changing one that it reads.

Comparing runs would miss a counter that decides something only every hundredth call. Comparing the values does not.
"""

from __future__ import annotations

import dis
import inspect
import operator
import pickle
import random
import re
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import numpy as np
from torch import nn

from spconv.pytorch._deploy.forms import frozen
from spconv.pytorch._fuse.copying import join
from spconv.pytorch._fuse.references import Path, home, is_users, references
from spconv.pytorch.core import SparseConvTensor

# What follows the load of a variable that is only written to, in the words of `_words`.
_UPDATES = (
    r"LOAD\S* BINARY (SWAP |LOAD\S* )?STORE:{0}",  # n += 1
    r"LOAD\S* (COPY )+BINARY LOAD\S* BINARY",  # n[0] += 1
    r"LOAD\S* STORE",  # n[0] = ...
    r"LOAD:(append|extend|add)",
)
_UPDATE = f"LOAD:{{0}} ({'|'.join(_UPDATES)})(?= )"
_SYNONYMS = {"INPLACE": "BINARY", "DUP": "COPY", "ROT": "SWAP"}  # of Python 3.10


class State:
    """As it is when this is made."""

    def __init__(self, model: nn.Module) -> None:
        self._labels: dict[Path, Any] = {}
        self._ids: dict[Path, int] = {}  # of what can change under one name, and be read under another
        self._owners: dict[Path, str] = {}
        self._code: set[CodeType] = set()
        names = {id(module): name for name, module in model.named_modules()}
        for path, value in references(model, ends=lambda value: isinstance(value, SparseConvTensor)):
            self._labels[path] = _label(value)
            if isinstance(value, list | dict | set | deque | np.ndarray):
                self._ids[path] = id(value)
            if id(value) in names:
                self._owners[path] = names[id(value)]
            if type(value) is FunctionType and is_users(home(value)):
                self._code.add(value.__code__)

    def change(self, later: State) -> str | None:
        """The name of a value that differs, unless the code only ever writes to it, as to a log."""
        changed = [path for path, label in self._labels.items() if later._labels.get(path, label) != label]
        text = " ".join(word for code in self._code for word in _words(code)) + " " if changed else ""
        for path in changed:
            if self._labels[path][0] is np:  # which the code may use for anything, while another thread draws
                if "LOAD:random " in text:
                    return "numpy.random"
                continue
            at = _last_name_in(path)
            holders = {self._ids.get(path[:end]) for end in range(at + 1, len(path) + 1)}
            ways = [path, *(way for way, holder in self._ids.items() if holder in holders)]
            if not all(_is_only_written(str(way[_last_name_in(way)]), text) for way in ways):
                return join(self._owners.get(path[:at], ""), str(path[at]))
        return None


def _last_name_in(path: Path) -> int:
    return max((at for at, part in enumerate(path) if isinstance(part, str)), default=0)


def _is_only_written(name: str, text: str) -> bool:
    rest, writes = re.subn(_UPDATE.format(re.escape(name)), "", text)
    return (writes > 0 or f"STORE:{name} " in rest) and f"LOAD:{name} " not in rest


def _label(value: Any) -> tuple[Any, Any]:
    """What there is to a value beside the values that it refers to."""
    if isinstance(value, list | tuple | dict | set | frozenset | deque):
        return type(value), len(value)
    if value is np or value is np.random:
        return np, pickle.dumps(np.random.get_state())
    if value is random or isinstance(value, random.Random):
        return random, None if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return random, pickle.dumps(value)
    if isinstance(value, GeneratorType):
        return GeneratorType, [*map(frozen, inspect.getgeneratorlocals(value).values())]
    if isinstance(value, Iterator) and not is_users(home(type(value))):
        return Iterator, (repr(value).partition(" at ")[0], operator.length_hint(value))
    return type(value).__name__, frozen(value)


def _words(code: CodeType) -> Iterator[str]:
    """The kind of each instruction, with the name or string that it loads or stores."""
    for instruction in dis.get_instructions(code):
        kinds = re.findall(r"(?:^|_)(LOAD|STORE)", instruction.opname) or [instruction.opname.partition("_")[0]]
        values = instruction.argval if len(kinds) > 1 else [instruction.argval]  # one instruction may stand for two
        for kind, value in zip(kinds, values, strict=False):
            if isinstance(value, CodeType):
                yield from _words(value)
            elif kind in ("LOAD", "STORE") and isinstance(value, str) and value.isidentifier():
                yield f"{kind}:{value}"
            elif kind != "EXTENDED":
                yield _SYNONYMS.get(kind, kind)
