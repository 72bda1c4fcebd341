"""What a call to a child module adds to a recording."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from torch import nn

from spconv.pytorch._fuse.recording import Kind, Recording, Role, Step, Symbol, Unprovable, step
from spconv.pytorch._layers.norm import is_plain
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.identity import Identity
from spconv.pytorch.modules import (
    SparseBatchNorm,
    SparseIdentity,
    SparseReLU,
    SparseSequential,
    SparseSyncBatchNorm,
    is_spconv_module,
)
from spconv.pytorch.pool import _SparseAvgPool, _SparseMaxPool

_NORMS = (SparseBatchNorm, SparseSyncBatchNorm, nn.BatchNorm1d, nn.SyncBatchNorm)
_KNOWN = (
    *_NORMS,
    *(SparseConvolution, SparseSequential, SparseReLU, SparseIdentity, Identity, _SparseMaxPool, _SparseAvgPool),
    *(nn.Sequential, nn.ReLU, nn.Identity, nn.Dropout, nn.Linear),
)
_FORWARDS = {known: known.forward for known in _KNOWN}  # as they were before anyone could replace them


def unfused_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_unfused_class", type(module))


def known_class(module: nn.Module) -> type[nn.Module] | None:
    """The library class whose forward the module's class keeps."""
    own = unfused_class(module)
    if own.__call__ is not nn.Module.__call__:
        return None
    return next((known for known in _KNOWN if issubclass(own, known) and own.forward is _FORWARDS[known]), None)


def _has_length(sized: Sized, length: int) -> bool:
    return len(sized) == length


def members(recording: Recording, container: nn.Module) -> dict[str, Any]:
    children = container._modules
    recording.guard(partial(_has_length, children), len(children))
    return {name: recording.guard(children.get, name) for name in children}


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def call(recording: Recording, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    known = known_class(module)
    if known is None:
        obstacle = "its class has a forward of its own"
    elif not is_plain(module):
        obstacle = "it has hooks, or its forward was replaced"
    elif kwargs or len(args) != 1 or not isinstance(args[0], Symbol):
        obstacle = "it is not called with just one tensor"
    else:
        recording.guard(is_plain, module)
        return _call_known(recording, path, module, known, args[0])

    if any(isinstance(value, list | dict) for value in (*args, *kwargs.values())) and not _is_ours(module):
        raise Unprovable(f"passes {path} a list or dict, which it might change")
    out = recording.record_unknown(path, module, *args, **kwargs)
    if isinstance(module, (*_NORMS, nn.ReLU, SparseConvolution)):
        step(out._node).obstacle = obstacle
    return out


def _is_ours(module: nn.Module) -> bool:
    return unfused_class(module).__module__.startswith("spconv.") and is_plain(module) and not module._modules


def _call_known(recording: Recording, path: str, module: Any, known: type[nn.Module], x: Symbol) -> Any:
    setting: Callable[[str], Any] = partial(recording.guard, vars(module).get)
    if known is SparseConvolution:
        return recording.conv(path, module, x)
    if known in (_SparseMaxPool, _SparseAvgPool):
        return recording.record(Step(Role.OTHER, Kind.SPARSE, path, module, private=True), module, x)
    if known in (SparseSequential, nn.Sequential):
        recording.inlined.add(module)
        return call_members(recording, path, module, x)
    if known in (nn.Identity, Identity) or (known is nn.Dropout and not setting("training")):
        return x
    if is_spconv_module(module):
        if recording.is_sparse(x):
            return recording.replace_feature(x, _call_known(recording, path, module, known, recording.features(x)))
        if step(x._node).kind is not Kind.TENSOR:
            return recording.record_unknown(path, module, x)

    if known is SparseIdentity:
        return x
    if known in (nn.ReLU, SparseReLU):
        return recording.relu(path, x, setting("inplace"))
    if known is nn.Linear:
        return recording.record(Step(Role.OTHER, Kind.TENSOR, path), module, x)
    if known is nn.Dropout:
        return recording.record_unknown(path, module, x)
    about = Step(Role.NORM, Kind.TENSOR, path, module)
    if setting("training"):
        about.role, about.only_reads, about.obstacle = Role.OTHER, False, "it is in training mode"
    elif module.running_mean is None or module.running_var is None:
        about.role, about.obstacle = Role.OTHER, "it has no running statistics"
    return recording.record(about, module, x)


def call_members(recording: Recording, path: str, container: nn.Module, x: Any) -> Any:
    """As the forward of a SparseSequential or an nn.Sequential."""
    named = [(join(path, name), member) for name, member in members(recording, container).items()]
    for takes_sparse, group in itertools.groupby(named, lambda item: is_spconv_module(item[1])):
        run = list(group)
        if takes_sparse or not isinstance(container, SparseSequential) or step(x._node).kind is Kind.TENSOR:
            for name, member in run:
                x = call(recording, name, member, x)
        elif recording.is_sparse(x):
            for name, member in run:
                x = container._with_features(x, call(recording, name, member, recording.features(x)))
        else:  # whether they get `x` or its features shows only when the forward runs
            names, modules = zip(*run, strict=True)
            x = recording.record_unknown(", ".join(names), partial(container._forward_fused, modules), x)
            if any(isinstance(module, (*_NORMS, nn.ReLU)) for module in modules):
                step(x._node).obstacle = "it does not follow a convolution"
    return x
