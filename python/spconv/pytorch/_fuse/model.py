"""`fuse`, and the classes that it gives to the modules of its result."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar, TypeVar

from torch import distributed, nn

from spconv._native import _C
from spconv.pytorch._fuse.copying import copy_model, join
from spconv.pytorch._fuse.folding import Folded, Left, fold
from spconv.pytorch._fuse.interpreter import Unprovable
from spconv.pytorch._fuse.program import Program
from spconv.pytorch._fuse.references import asks_for_a_class, is_library, members_named, names_in, reach
from spconv.pytorch._fuse.steps import SEQUENCES, unfused_class
from spconv.pytorch._fuse.tracing import record
from spconv.pytorch._ops.backend import is_traced
from spconv.pytorch._torch_compat import CHILDREN, children_of, forward_hooks_of, parameters_of
from spconv.pytorch.modules import is_sparse_conv

_Model = TypeVar("_Model", bound=nn.Module)
_FINDS_GRADIENTS = ("zero_grad", "parameters", "named_parameters", "named_modules")
_WALKS = ("modules", "named_modules", "children", "named_children", "apply", "get_submodule", CHILDREN)


def fuse(model: _Model, *, training: bool = False) -> _Model:
    """A copy of the model, whose convolutions also do the batch norm, add and ReLU that follow them.

    The copy has the model's attributes, methods and `state_dict`. Whatever is not understood runs as it was written;
    `fusion_report()` of the copy lists it, with reasons.

    Args:
        training: by default the copy is for inference: it is in eval mode, has its own parameters, which need no
            gradient, and `train()` is an error. With `training` it keeps the model's mode and shares its parameters
            and buffers, so an optimizer of either trains both.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    fused = copy_model(model, share_tensors=training)
    if not training:
        fused.eval()
        fused.requires_grad_(False)
    examined = _examined(fused)
    for module in fused.modules():
        if isinstance(module, _Fused) or (module not in examined and (module is fused or _program(module, training))):
            module.__class__ = _fused_class(unfused_class(module), training)  # type: ignore[arg-type]
            vars(module)["_fused_program"] = _Programs(module)
    if not isinstance(fused, _Fused):
        vars(fused)["fusion_report"] = functools.partial(_report, fused, training)
        vars(fused)["train"] = functools.partial(_train, fused, training)
    return fused


@dataclass(frozen=True)
class FusionReport:
    """What `fuse` folded, and what it left. Names are paths from the model, as in `named_modules`."""

    folded: list[Folded]
    left: list[Left]

    def __str__(self) -> str:
        lines = [f"Folded into {len(self.folded)} convolutions:"]
        for conv, norm, add, relu in self.folded:
            steps = [name for name, is_folded in ((norm or "", norm), ("add", add), ("relu", relu)) if is_folded]
            lines.append(f"  {conv}: {', '.join(steps)}")
        lines.append("Left:" if self.left else "Nothing was left.")
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.left])


def _has_work(module: nn.Module) -> bool:
    has_convolutions = any(is_sparse_conv(m) for m in module.modules() if m is not module)
    return has_convolutions and unfused_class(module).forward is not nn.Module.forward


def _examined(model: nn.Module) -> set[nn.Module]:
    """The modules whose exact class a forward or a hook might ask for, and which therefore keep it."""

    def within_reach(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
        """The module, and those below it that code with these names can get to."""
        yield module
        takes_all = isinstance(module, (*SEQUENCES, nn.ModuleList, nn.ModuleDict)) or not names.isdisjoint(_WALKS)
        for name, child in children_of(module).items():
            if child is not None and (takes_all or name in names):
                yield from within_reach(child, names)

    examined: set[nn.Module] = set()
    for module in model.modules():
        members, named = members_named(unfused_class(module))
        held = [value for name, value in vars(module).items() if name in named and callable(value)]
        parts = reach([members, held, *forward_hooks_of(module)], names=frozenset(), ends=_is_module)
        codes = [part.__code__ for part in parts if type(part) is FunctionType and not is_library(part)]
        if any(map(asks_for_a_class, codes)):
            names = {name for code in codes for name in names_in(code)[1]}
            examined.update([module], *(within_reach(child, names) for child in module.children()))
    return examined


def _is_module(value: object) -> bool:
    return isinstance(value, nn.Module)


def _program(module: nn.Module, training: bool) -> Program | None:
    if not _has_work(module):
        return None
    try:
        recording = record(module, training)
    except Unprovable:
        return None
    return Program(recording) if fold(recording)[0] else None


def _report(model: nn.Module, training: bool) -> FusionReport:
    report = FusionReport([], [])
    inlined: set[object] = set()
    for path, module in model.named_modules():
        if module in inlined or not _has_work(module):
            continue
        try:
            recording = record(module, training)
        except Unprovable as reason:
            report.left.append(Left(join(path, "forward"), f"it {reason}"))
            continue
        folded, left = fold(recording)
        if folded and not isinstance(module, _Fused):
            reason_left = "a forward asks for the class of its module, or that has changed since it was fused"
            report.left.append(Left(join(path, "forward"), reason_left))
            continue
        inlined |= recording.inlined
        report.folded.extend(Folded(join(path, c), norm and join(path, norm), *rest) for c, norm, *rest in folded)
        report.left.extend(Left(join(path, name), reason) for name, reason in left)
    return report


def _train(model: nn.Module, trains: bool, mode: bool = True) -> Any:
    if mode and not trains:
        raise RuntimeError("a fused model is for inference; fuse(model, training=True) makes one that trains")
    return unfused_class(model).train(model, mode)


class _Programs:
    """A module's program for each value of its `training`, made by the first call in that mode."""

    __slots__ = ("by_mode", "children")  # and so `reach` ends here

    def __init__(self, module: nn.Module) -> None:
        self.children = children_of(module)  # which a replica made by DataParallel does not share
        self.by_mode: dict[bool, Program | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own


class _Fused(nn.Module):
    """What a fused module has beyond its own class."""

    _trains: ClassVar[bool]
    _fused_program: _Programs | None = None

    def train(self, mode: bool = True) -> Any:
        return _train(self, self._trains, mode)

    def fusion_report(self) -> FusionReport:
        """What is folded in this module and below it, and what is not. Print it, or read `folded` and `left`."""
        return _report(self, self._trains)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's, but without making the parameters' names, which is most of the time that it takes."""
        kind = unfused_class(self)
        if not set_to_none or any(getattr(kind, name) is not getattr(nn.Module, name) for name in _FINDS_GRADIENTS):
            return super().zero_grad(set_to_none)
        modules, seen = [self], {id(self), id(None)}
        for module in modules:
            for parameter in parameters_of(module).values():
                if parameter is not None:
                    parameter.grad = None
            for child in children_of(module).values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)

    def _get_name(self) -> str:
        return f"Fused{super()._get_name()}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_fused, (unfused_class(self), self._trains), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        vars(self)["_fused_program"] = _Programs(self)


@functools.cache
def _fused_class(unfused: type[nn.Module], training: bool) -> type[nn.Module]:
    def run(self: _Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        programs = self._fused_program
        if not kwargs and programs is not None and programs.children is children_of(self):
            if self.training not in programs.by_mode:
                programs.by_mode[self.training] = _program(self, training)
            program = programs.by_mode[self.training]
            if program is not None and program.stands_for(args):
                return program.run(args)
        return unfused.forward(self, *args, **kwargs)

    @functools.wraps(unfused.forward)
    def forward(self: _Fused, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():  # a compiler does its own fusing
            return unfused.forward(self, *args, **kwargs)
        if not training or (distributed.is_available() and distributed.is_initialized()):
            return run(self, args, kwargs)
        before = _C.set_device_to_itself(True)  # with no process group, there is no collective to overlap with
        try:
            return run(self, args, kwargs)
        finally:
            _C.set_device_to_itself(before)

    members = {"forward": forward, "_unfused_class": unfused, "_trains": training, "__module__": unfused.__module__}
    return type(unfused.__name__, (_Fused, unfused), members)


def _new_fused(unfused: type[nn.Module], training: bool = False) -> nn.Module:
    """Saved models name this function, so it must stay here. All else that they hold is the unfused module."""
    return object.__new__(_fused_class(unfused, training))  # type: ignore[arg-type]
