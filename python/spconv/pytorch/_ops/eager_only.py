"""Keeps what is not a declared operation out of graphs, traces and recordings."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from spconv.pytorch._ops.backend import EAGER, current, symbolic

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager_only(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compile runs the function between graphs, or refuses it with fullgraph=True. Other tracers refuse it."""

    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # Unless a frame has a tensor or names `torch`, the compiler passes it over and traces the functions below.
        backend = symbolic() if torch.compiler.is_dynamo_compiling() else current()
        return function(*args, **kwargs) if backend is EAGER else backend.undeclared(function, *args, **kwargs)

    # The compiler counts recompilations by code object, so each function needs its own.
    guarded.__code__ = guarded.__code__.replace(co_name=function.__name__)
    return wraps(function)(guarded)
