"""Keeps operations whose shapes depend on data out of graphs and traces."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

import torch

from spconv.pytorch.core import _is_traced, _tracing_error, _tracing_state

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager_only(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compile runs the function between graphs, or refuses it with fullgraph=True. Other tracers refuse it."""

    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # Unless a frame has a tensor or names `torch`, the compiler passes it over and traces the functions below.
        if torch.compiler.is_dynamo_compiling() or _is_traced():
            from spconv.pytorch._ops import symbolic

            return symbolic.eagerly(partial(function, *args, **kwargs))
        if _tracing_state():
            raise _tracing_error()
        return function(*args, **kwargs)

    # The compiler counts recompilations by code object, so each function needs its own.
    guarded.__code__ = guarded.__code__.replace(co_name=function.__name__)
    return wraps(function)(guarded)
