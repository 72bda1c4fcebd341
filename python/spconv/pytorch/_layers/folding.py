"""The one rule for what a convolution's kernel may also do: `SparseSequential`, `fuse` and `export` all ask here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any

from torch import nn

from spconv._native import _C
from spconv.pytorch._torch_compat import CALL_CHANGERS, has_global_hooks

_NORM_FORWARD, _RELU_FORWARD, _MODULE_CALL = nn.BatchNorm1d.forward, nn.ReLU.forward, nn.Module.__call__

is_plain_natively = partial(_C.has_none, CALL_CHANGERS)  # `is_plain`, for code that is not being traced


class Part(IntEnum):
    """The parts of an epilogue, in the order in which a kernel applies them."""

    BIAS = 0
    NORM = 1
    ADD = 2
    RELU = 3


def may_follow(held: Iterable[Part], new: Iterable[Part]) -> bool:
    """An epilogue applies each part at most once, in order."""
    return max(held, default=-1) < min(new)


def calls_may_be_skipped() -> bool:
    """False if something watches every module, or has replaced the code of those that are folded."""
    return not has_global_hooks() and nn.BatchNorm1d.forward is _NORM_FORWARD and nn.ReLU.forward is _RELU_FORWARD


def keeps_conv_forward(conv: Any) -> bool:
    """False if a subclass, a patch or the layer itself has another `_conv_forward`."""
    kind = type(conv)
    return kind._conv_forward is kind._fusable_conv_forward and "_conv_forward" not in conv.__dict__


def takes_epilogue(module: Any) -> bool:
    """True for a convolution whose call does just what its `_forward` does. Hooks are for `is_plain` to find."""
    kind = type(module)
    return (
        kind.forward is getattr(kind, "_fusable_forward", None)
        and kind.__call__ is _MODULE_CALL
        and kind._conv_forward is kind._fusable_conv_forward  # `keeps_conv_forward`, without the cost of a call
        and "_conv_forward" not in module.__dict__
    )


def epilogue_at(
    modules: list[Any], at: int, is_plain: Callable[[Any], bool]
) -> tuple[nn.BatchNorm1d | None, bool, int]:
    """The norm and the ReLU that start at this position, and the position after them. The list ends in None."""
    norm, relu = None, False
    if type(modules[at]) is nn.BatchNorm1d and is_plain(modules[at]):
        norm, at = modules[at], at + 1
    if type(modules[at]) is nn.ReLU and is_plain(modules[at]):
        relu, at = True, at + 1
    return norm, relu, at
