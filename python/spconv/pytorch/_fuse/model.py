"""`fuse`, and the classes that it gives to the modules of its result."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from spconv.pytorch._deploy.rowwise import tensors_in
from spconv.pytorch._fuse.folding import Folded, Left, fold
from spconv.pytorch._fuse.layers import join, unfused_class
from spconv.pytorch._fuse.recording import Kind, Recording, Unprovable, step
from spconv.pytorch._fuse.sandbox import record
from spconv.pytorch._layers.norm import calls_may_be_skipped
from spconv.pytorch.core import SparseConvTensor, _is_traced
from spconv.pytorch.modules import is_sparse_conv

_Model = TypeVar("_Model", bound=nn.Module)


def fuse(model: _Model) -> _Model:
    """A copy of the model for inference, whose convolutions also do the batch norm, add and ReLU that follow them.

    The copy has the model's attributes, methods and `state_dict`. It is in eval mode, its parameters need no gradient,
    and `train()` is an error. Whatever cannot be proved safe to fold runs as before; `fusion_report()` of the copy
    lists it, with reasons.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    fused = _copy(model)
    fused.eval()
    fused.requires_grad_(False)
    for module in fused.modules():
        program = _program(module)
        if program is not None or module is fused:
            module.__class__ = _fused_class(unfused_class(module))  # type: ignore[arg-type]
            vars(module)["_fused_program"] = program
    return fused


def _copy(model: _Model) -> _Model:
    try:
        return copy.deepcopy(model)
    except RuntimeError as error:
        for path, module in model.named_modules():
            for name, value in chain(module._buffers.items(), vars(module).items()):
                if not all(tensor.is_leaf for tensor in tensors_in(value)):
                    raise RuntimeError(
                        f"fuse copies the model, but {join(path, name)} holds a tensor that autograd recorded, which "
                        "PyTorch cannot copy. Detach or delete it first"
                    ) from error
        raise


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


class _Program:
    """A folded recording, ready to run."""

    def __init__(self, module: nn.Module, recording: Recording) -> None:
        self.run = recording.compile()
        self._children = module._modules  # which a replica made by DataParallel does not share
        self._takes_sparse = [step(node).kind is Kind.SPARSE for node in recording.graph.find_nodes(op="placeholder")]
        self._guards = list(recording.guards.values())

    def stands_for(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        if module._modules is not self._children or len(args) != len(self._takes_sparse):
            return False
        for x, is_sparse in zip(args, self._takes_sparse, strict=False):
            if not (isinstance(x, SparseConvTensor) and x._features.dim() == 2) if is_sparse else x is None:
                return False
        for read, key, value in self._guards:
            if read(key) is not value:
                return False
        return calls_may_be_skipped()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own


def _has_work(module: nn.Module) -> bool:
    has_forward = unfused_class(module).forward is not nn.Module.forward
    return has_forward and any(is_sparse_conv(m) for m in module.modules() if m is not module)


def _program(module: nn.Module) -> _Program | None:
    if not _has_work(module):
        return None
    try:
        recording = record(module)
    except Unprovable:
        return None
    return _Program(module, recording) if fold(recording)[0] else None


class _Fused(nn.Module):
    """What a fused module has beyond its own class."""

    _fused_program: _Program | None = None

    def train(self, mode: bool = True) -> Any:
        if mode:
            raise RuntimeError("a fused model is for inference; train the original, and fuse it again")
        return super().train(mode)

    def fusion_report(self) -> FusionReport:
        """What is folded in this module and below it, and what is not. Print it, or read `folded` and `left`."""
        report = FusionReport([], [])
        inlined: set[nn.Module] = set()
        for path, module in self.named_modules():
            if module in inlined or not _has_work(module):
                continue
            try:
                recording = record(module)
            except Unprovable as reason:
                report.left.append(Left(join(path, "forward"), f"it {reason}"))
                continue
            folded, left = fold(recording)
            inlined |= recording.inlined
            report.folded.extend(Folded(join(path, c), norm and join(path, norm), *rest) for c, norm, *rest in folded)
            report.left.extend(Left(join(path, name), reason) for name, reason in left)
        return report

    def _get_name(self) -> str:
        return f"Fused{super()._get_name()}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_fused, (unfused_class(self),), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        vars(self)["_fused_program"] = _program(self)


@functools.cache
def _fused_class(unfused: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(unfused.forward)
    def forward(self: _Fused, *args: Any, **kwargs: Any) -> Any:
        if not _is_traced():  # a compiler does its own fusing
            program = self._fused_program
            if program is not None and not kwargs and program.stands_for(self, args):
                return program.run(*args)
        return unfused.forward(self, *args, **kwargs)

    members = {"forward": forward, "_unfused_class": unfused, "__module__": unfused.__module__}
    return type(unfused.__name__, (_Fused, unfused), members)


def _new_fused(unfused: type[nn.Module]) -> nn.Module:
    """Saved models name this function, so it must stay here. All else that they hold is the unfused module."""
    return object.__new__(_fused_class(unfused))  # type: ignore[arg-type]
