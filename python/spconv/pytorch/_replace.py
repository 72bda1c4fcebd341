"""Standing in for the library's entry points for a while, so that watching them costs nothing the rest of the time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

_lock = threading.Lock()
# For each entry point that is replaced: what its owner held, or None if it inherits it, and each thread's stand-in.
_replacements: dict[tuple[Any, str], tuple[Any, dict[int, Callable[..., Any]]]] = {}


def _install(owner: Any, name: str) -> None:
    original = getattr(owner, name)
    by_thread: dict[int, Callable[..., Any]] = {}

    def entry_point(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        return by_thread.get(threading.get_ident(), original)(*args, **kwargs)

    entry_point.__wrapped__ = original  # type: ignore[attr-defined]
    _replacements[owner, name] = vars(owner).get(name), by_thread
    setattr(owner, name, entry_point)


@contextmanager
def replaced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls go to `stand_in`, with what it replaces first. Other threads and the compiler see none."""
    thread = threading.get_ident()
    with _lock:
        if (owner, name) not in _replacements:
            _install(owner, name)
        stored, by_thread = _replacements[owner, name]
        outer = by_thread.get(thread)
        by_thread[thread] = partial(stand_in, outer or getattr(owner, name).__wrapped__)
    try:
        yield
    finally:
        with _lock:
            del by_thread[thread]
            if outer is not None:
                by_thread[thread] = outer
            if not by_thread:
                del _replacements[owner, name]
                if stored is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, stored)
