"""Full backward hooks for modules that take or give sparse tensors.

PyTorch's own look only at plain arguments and results. These run its machinery on the features instead, from a pair of
forward hooks that a module has only while it has a backward hook.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import BackwardHook, RemovableHandle

from spconv.pytorch.core import SparseConvTensor

_ATTRIBUTE = "_sparse_backward_hooks"


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[nn.Module, BackwardHook]] = []


_calls = _Calls()


def _on_features(setup: Callable[[tuple[Any, ...]], Any], values: tuple[Any, ...], copy: bool) -> tuple[Any, ...]:
    """`setup` gives views that may not be edited in place. With `copy`, a ReLU that follows may edit the features."""

    def rebuilt(value: Any, new: Any) -> Any:
        return value.replace_feature(new.clone() if copy else new) if isinstance(value, SparseConvTensor) else new

    plain = tuple(value.features if isinstance(value, SparseConvTensor) else value for value in values)
    return tuple(
        value if new is old else rebuilt(value, new)
        for value, old, new in zip(values, plain, setup(plain), strict=True)
    )


def _before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    hooks = vars(module)[_ATTRIBUTE]
    call = BackwardHook(module, list(hooks.after.values()), list(hooks.before.values()))
    _calls.open.append((module, call))
    return _on_features(call.setup_input_hook, args, copy=False)


def _after(module: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
    if not _calls.open or _calls.open[-1][0] is not module:  # an earlier pre-hook has raised
        return result
    setup = _calls.open.pop()[1].setup_output_hook
    if not isinstance(result, tuple):
        return _on_features(setup, (result,), copy=True)[0]
    results = _on_features(setup, result, copy=True)
    return results if type(result) is tuple else type(result)(*results)


class _Hooks:
    def __init__(self, module: nn.Module) -> None:
        self.before: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        self.after: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        self.handles = module.register_forward_pre_hook(_before), module.register_forward_hook(_after, always_call=True)


class _Handle(RemovableHandle):
    module: nn.Module | None = None

    def remove(self) -> None:
        super().remove()
        state = {} if self.module is None else vars(self.module)
        if (hooks := state.get(_ATTRIBUTE)) and not (hooks.before or hooks.after):
            for handle in state.pop(_ATTRIBUTE).handles:
                handle.remove()


def register(module: nn.Module, hook: Callable[..., Any], prepend: bool, is_pre_hook: bool) -> RemovableHandle:
    if _ATTRIBUTE not in vars(module):
        vars(module)[_ATTRIBUTE] = _Hooks(module)
    hooks = vars(module)[_ATTRIBUTE]
    registered = hooks.before if is_pre_hook else hooks.after
    handle = _Handle(registered)
    handle.module, registered[handle.id] = module, hook
    registered.move_to_end(handle.id, last=not prepend)
    return handle
