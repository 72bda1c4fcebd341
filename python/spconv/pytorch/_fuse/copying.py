"""A copy of a model in which nothing leads back to the original's modules."""

from __future__ import annotations

import copy
import functools
import weakref
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spconv.pytorch._fuse.references import contents, reach
from spconv.pytorch._torch_compat import buffers_of, children_of, parameters_of

_Model = TypeVar("_Model", bound=nn.Module)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def copy_model(model: _Model, share_tensors: bool) -> _Model:
    held = list(reach(model, through_code=False))
    shared = {id(value): value for value in held if type(value) is object}  # a sentinel is nothing but its identity
    if share_tensors:
        shared |= {id(value): value for value in held if isinstance(value, Tensor)}
        # With the tables too, `to` on either model moves both, and a buffer that a forward reassigns stays shared.
        shared |= {
            id(table): table for module in model.modules() for table in (parameters_of(module), buffers_of(module))
        }
    originals = {id(value) for value in (*model.modules(), *model.parameters(), *model.buffers())} - shared.keys()

    def uses_original(value: Any, through_code: bool = True) -> bool:
        parts = reach(value, through_code)
        return any(id(part) in originals or (type(part) is int and part in originals) for part in parts)

    result, copied = _copy(model, shared)
    # What the model holds, and its code also finds through a global or a class, must stay one object.
    split = {id(part): part for part in reach(result) if id(part) in copied and not uses_original(part, False)}
    if split:
        result = _copy(model, shared | split)[0]

    if share_tensors:
        tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        for path, tensor in (*result.named_parameters(), *result.named_buffers()):
            if id(tensor) not in tensors:
                raise ValueError(f"fuse cannot share {path}, whose module copies itself in its own way")
    if uses_original(result):
        suspects = [(join(path, "forward"), module) for path, module in result.named_modules()][::-1]
        leaks = (path for path, value in _attributes(result) + suspects if uses_original(value))
        raise ValueError(
            f"fuse copies the model, but {next(leaks)} would still use the original, through a global variable, a "
            "class, an `id` or another object. Reach the modules through `self` or a closure"
        )
    return result


def _copy(model: _Model, shared: dict[int, Any]) -> tuple[_Model, dict[int, Any]]:
    """The copy, and by their ids the objects of which it has copies."""
    memo = shared.copy()
    try:
        with torch.no_grad():  # or a scripted module's parameters would become results of the original's
            result = copy.deepcopy(model, memo)
    except RuntimeError as error:
        for path, value in _attributes(model):
            if any(isinstance(part, Tensor) and not part.is_leaf for part in reach(value, through_code=False)):
                raise RuntimeError(
                    f"fuse copies the model, but {path} holds a tensor that autograd recorded, which PyTorch cannot "
                    "copy. Detach or delete it first"
                ) from error
        raise
    _Rebinding(memo).mend_copies()
    return result, {id(value): value for value in memo[id(memo)]}  # deepcopy lists them there


def _attributes(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        (join(path, name), value)
        for path, module in reversed(list(model.named_modules()))
        for name, value in (*buffers_of(module).items(), *vars(module).items())
        if value is not children_of(module)
    ]


class _Rebinding:
    """deepcopy hands over a function, a built-in method or a weak reference as it is, with all that it refers to."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.twins = {key: twin for key, twin in memo.items() if key not in (id(twin), id(memo))}
        self.copies = {id(twin): twin for twin in self.twins.values()}
        self.replaced: list[object] = []  # so that their ids are not used again

    def mend_copies(self) -> None:
        for twin in self.copies.values():
            if isinstance(twin, functools.partial):
                twin.__setstate__((*map(self.rebound, (twin.func, twin.args, twin.keywords)), vars(twin)))  # type: ignore[attr-defined]
            for holder in (twin, getattr(twin, "__dict__", None)):
                if isinstance(holder, dict | list):
                    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                        if (new := self.rebound(item)) is not item:
                            holder[key] = new

    def leads_back(self, value: Any) -> bool:
        return any(id(part) in self.twins for part in reach(value, names=frozenset(), ends=self.is_mended))

    def is_mended(self, value: Any) -> bool:
        return id(value) in self.copies and not isinstance(value, tuple | MethodType)

    def rebound(self, value: Any) -> Any:
        """Any other object, such as a trainer that holds the model, is not ours to copy."""
        if id(value) in self.twins:
            return (
                self.rebound(self.twins[id(value)]) if isinstance(value, tuple | MethodType) else self.twins[id(value)]
            )
        if self.is_mended(value) or not self.leads_back(value):
            return value
        kind = type(value)
        if kind is tuple:
            return tuple(map(self.rebound, value))
        if kind is MethodType:
            return MethodType(self.rebound(value.__func__), self.rebound(value.__self__))
        if kind in (BuiltinMethodType, MethodWrapperType):
            return getattr(self.rebound(value.__self__), value.__name__)
        if kind is weakref.ref:
            return weakref.ref(self.rebound(value()))
        if kind is functools.partial:
            return functools.partial(
                self.rebound(value.func), *self.rebound(value.args), **self.rebound(value.keywords)
            )
        if kind is list:
            self.remember(value, []).extend(map(self.rebound, value))
        elif kind is dict:
            self.remember(value, {}).update(map(self.rebound, value.items()))
        elif kind is FunctionType:
            self.remake(value)
        return self.twins.get(id(value), value)

    def remember(self, value: object, twin: Any) -> Any:
        self.replaced.append(value)
        return self.twins.setdefault(id(value), twin)

    def remake(self, function: FunctionType) -> None:
        old = function.__closure__ or ()
        new = [self.remember(cell, CellType()) if self.leads_back(contents(cell)) else cell for cell in old]
        twin = self.remember(function, FunctionType(function.__code__, function.__globals__, None, None, tuple(new)))
        for name in ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"):
            setattr(twin, name, self.rebound(getattr(function, name)))
        for cell, new_cell in zip(old, new, strict=True):
            if new_cell is not cell:
                new_cell.cell_contents = self.rebound(cell.cell_contents)
