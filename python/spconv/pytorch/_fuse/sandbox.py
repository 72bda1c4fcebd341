"""Runs a forward so that all it does is either recorded or refused.

A tracer such as torch.fx's sees only what happens to its proxies: it misses side effects, and answers `isinstance` and
`is None` wrongly. Here the forward's code runs with stand-ins for all that it can reach: its arguments, its module,
its globals and its closure. The few instructions that a stand-in cannot notice are looked for beforehand.
"""

from __future__ import annotations

import builtins
import dis
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from spconv.pytorch._fuse import layers
from spconv.pytorch._fuse.recording import Kind, Recording, Role, Step, Symbol, Unprovable, is_constant, step
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseSequential

_PURE_BUILTINS = (len, range, zip, enumerate, reversed, list, tuple, dict, int, float, bool, min, max, sum, getattr)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, SparseSequential)
_REFUSED_INSTRUCTIONS = {
    ("STORE_GLOBAL", "DELETE_GLOBAL"): "assigns a global variable",
    ("IMPORT_NAME",): "imports a module",
    ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"): "has a try or with statement",
    ("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"): "has a match statement",
}


def record(module: nn.Module) -> Recording:
    """The steps of `module.forward` when it gets its required arguments by position. Raises Unprovable."""
    if "forward" in vars(module):
        raise Unprovable("was replaced on the instance")
    recording = Recording()
    sandbox = _Sandbox(recording)
    try:
        if layers.known_class(module) in (SparseSequential, nn.Sequential):
            result = layers.call_members(recording, "", module, recording.input())
        else:
            forward = layers.unfused_class(module).forward
            parameters = list(inspect.signature(forward).parameters.values())[1:]
            required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
            result = sandbox.function(forward)(sandbox.module(module, ""), *[recording.input() for _ in required])
        recording.finish(result)
    except Exception as error:
        raise Unprovable(f"cannot be followed without its input ({type(error).__name__}: {error})") from error
    if sandbox.tests_a_variable_for_none and any(map(_may_be_none, recording.graph.nodes)):
        raise Unprovable("asks whether a value is None, and calls code that might return None")
    return recording


def _may_be_none(node: torch.fx.Node) -> bool:
    about = step(node)
    return about.kind is Kind.UNKNOWN and not about.only_reads and about.name != "return"


class _Sandbox:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.tests_a_variable_for_none = False

    def stand_in(self, value: Any, name: str) -> Any:
        """What the forward gets in place of a value from outside."""
        if is_constant(value) or value is AssertionError or any(value is pure for pure in _PURE_BUILTINS):
            return value
        if value is isinstance:
            return self._isinstance
        if value is hasattr:
            return self._hasattr
        if isinstance(value, nn.Module):
            return self.module(value, name)
        if isinstance(value, FunctionType) and not _is_library(value):
            return self.function(value)
        return _Object(self, value, name)

    def module(self, module: nn.Module, path: str) -> _Module:
        return _Module(self, module, path)

    def function(self, function: Any) -> Callable[..., Any]:
        if not isinstance(function, FunctionType):
            raise Unprovable("is not a Python function")
        code = function.__code__
        self._inspect(code, code.co_freevars)

        def run(*args: Any, **kwargs: Any) -> Any:
            cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
            closure = tuple(
                CellType(self.stand_in(self.recording.guard(cell.__getattribute__, "cell_contents"), name))
                for cell, name in cells
            )
            defaults = tuple(self.stand_in(value, "a default argument") for value in function.__defaults__ or ())
            twin = FunctionType(code, _Globals(self, function.__globals__), None, defaults, closure)
            twin.__kwdefaults__ = {k: self.stand_in(v, k) for k, v in (function.__kwdefaults__ or {}).items()}
            return twin(*args, **kwargs)

        return run

    def _inspect(self, code: CodeType, outer_variables: tuple[str, ...]) -> None:
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        for at, instruction in enumerate(instructions):
            name = instruction.opname
            for names, reason in _REFUSED_INSTRUCTIONS.items():
                if name in names:
                    raise Unprovable(reason)
            if name in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in outer_variables:
                raise Unprovable("assigns a nonlocal variable")
            if name == "IS_OP":
                other = instructions[at - 1]
                if other.opname != "LOAD_CONST" or other.argval is not None or instruction.is_jump_target:
                    raise Unprovable("compares objects with `is`")
                self._note_test_for_none(instructions[at - 2], other)
            elif name.startswith("POP_JUMP") and name.endswith("_NONE"):
                self._note_test_for_none(instructions[at - 1], instruction)
        for special in {"__class__", "__dict__"}.intersection(code.co_names):
            raise Unprovable(f"reads {special}")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._inspect(constant, outer_variables)

    def _note_test_for_none(self, operand: dis.Instruction, following: dis.Instruction) -> None:
        # A stand-in's attribute is None just if the real one is.
        self.tests_a_variable_for_none |= operand.opname != "LOAD_ATTR" or following.is_jump_target

    def _isinstance(self, value: Any, classes: Any) -> bool:
        if isinstance(classes, tuple):
            return any(self._isinstance(value, one) for one in classes)
        wanted = classes._stands_for if isinstance(classes, _Object) else classes
        if not isinstance(value, Symbol):
            return isinstance(value._stands_for if isinstance(value, _Object) else value, wanted)
        if self.recording.is_sparse(value) or step(value._node).kind is Kind.TENSOR:
            known = SparseConvTensor if step(value._node).kind is Kind.SPARSE else Tensor
            if issubclass(known, wanted) or not issubclass(wanted, known):
                return issubclass(known, wanted)
        raise Unprovable("asks for the type of a value whose type is not known")

    def _hasattr(self, value: Any, name: str) -> bool:
        if isinstance(value, Symbol):
            return name in value.__dir__()
        if isinstance(value, _Object):
            return self.recording.guard(partial(hasattr, value._stands_for), name)  # type: ignore[no-any-return]
        raise Unprovable(f"asks whether a value has the attribute {name}")


def _is_library(value: object) -> bool:
    """True for the functions and classes of PyTorch and spconv, which are recorded and not entered."""
    return (getattr(value, "__module__", None) or "").split(".")[0] in ("torch", "spconv")


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: _Sandbox, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._sandbox, self._real = sandbox, real

    def __missing__(self, name: str) -> Any:
        value = self._sandbox.recording.guard(self._real.get, name) if name in self._real else getattr(builtins, name)
        return self._sandbox.stand_in(value, name)


class _Object:
    """Stands for something outside the forward. Python modules can be read, and library functions called."""

    __slots__ = ("_sandbox", "_stands_at", "_stands_for")
    _sandbox: _Sandbox
    _stands_for: Any
    _stands_at: str

    def __init__(self, sandbox: _Sandbox, value: object, name: str) -> None:
        for slot, content in (("_sandbox", sandbox), ("_stands_for", value), ("_stands_at", name)):
            object.__setattr__(self, slot, content)

    def __getattr__(self, name: str) -> Any:
        if not isinstance(self._stands_for, ModuleType):
            self._refuse()
        getattr(self._stands_for, name)  # which may import it
        value = self._sandbox.recording.guard(vars(self._stands_for).get, name)
        return self._sandbox.stand_in(value, f"{self._stands_at}.{name}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Unprovable(f"assigns the attribute {layers.join(self._stands_at, name)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, name, recording = self._stands_for, self._stands_at, self._sandbox.recording
        if not _is_library(function):
            raise Unprovable(f"calls {name}")
        if args and isinstance(args[0], Symbol):
            if function is nn.functional.relu:
                in_place = args[1] if len(args) > 1 else kwargs.get("inplace", False)
                return recording.relu("relu", args[0], bool(in_place))
            if function in (torch.relu, torch.relu_) and len(args) == 1 and not kwargs:
                return recording.relu("relu", args[0], function is torch.relu_)
            if function is torch.add and len(args) == 2 and not kwargs:
                return recording.add(args[0], args[1], False)
        if function is torch.cat and "out" not in kwargs:
            return recording.record(Step(Role.OTHER, Kind.TENSOR, name), function, *args, **kwargs)
        if isinstance(function, type) and issubclass(function, SparseConvTensor):
            kwargs = {key: self._shape(value) for key, value in kwargs.items()}
            out = recording.record_unknown(name, function, *map(self._shape, args), **kwargs)
            step(out._node).kind = Kind.SPARSE
            return out
        return recording.record_unknown(name, function, *args, **kwargs)

    def _shape(self, value: Any) -> Any:
        """A sparse tensor copies its shape when it is made, so the steps can give it the list or array itself."""
        if isinstance(value, _Object) and isinstance(value._stands_for, (list, np.ndarray)):
            return self._sandbox.recording.constant(value._stands_for)
        return value

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unprovable(f"uses {self._stands_at or 'its module'} in a way that cannot be followed")

    __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __delitem__ = __delattr__ = __contains__ = _refuse
    __eq__ = __ne__ = __hash__ = __format__ = __str__ = __repr__ = _refuse


class _Module(_Object):
    """Stands for a module. Its settings and children can be read, and it can be called."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        module, sandbox, path = self._stands_for, self._sandbox, layers.join(self._stands_at, name)
        recording = sandbox.recording
        for tensors in (module._parameters, module._buffers):
            if name in tensors:
                if recording.guard(partial(_is_none, tensors), name):
                    return None
                return recording.record(Step(Role.CONSTANT, Kind.TENSOR, path), partial(getattr, module, name))
        for attributes in (vars(module), module._modules):
            if name in attributes:
                return sandbox.stand_in(recording.guard(attributes.get, name), path)

        recording.guard(partial(_has_own, module), name)
        value = inspect.getattr_static(layers.unfused_class(module), name)
        if isinstance(value, property):
            return sandbox.function(value.fget)(self)
        if isinstance(value, FunctionType) and not _is_library(value):
            return partial(sandbox.function(value), self)
        if isinstance(value, staticmethod):
            return sandbox.stand_in(value.__func__, path)
        if is_constant(value):
            return recording.guard(partial(getattr, module), name)
        raise Unprovable(f"uses {path}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return layers.call(self._sandbox.recording, self._stands_at, self._stands_for, *args, **kwargs)

    def _stand_ins(self) -> dict[str, Any]:
        if not (isinstance(self._stands_for, _CONTAINERS) and _is_library(layers.unfused_class(self._stands_for))):
            self._refuse()
        members = layers.members(self._sandbox.recording, self._stands_for)
        return {name: self._sandbox.stand_in(m, layers.join(self._stands_at, name)) for name, m in members.items()}

    def __bool__(self) -> bool:  # type: ignore[override]
        return not any(hasattr(self._stands_for, name) for name in ("__len__", "__bool__")) or len(self) > 0

    def __len__(self) -> int:  # type: ignore[override]
        return len(self._stand_ins())

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        members = self._stand_ins()
        return iter(members if isinstance(self._stands_for, nn.ModuleDict) else members.values())

    def __getitem__(self, key: Any) -> Any:  # type: ignore[override]
        members = self._stand_ins()
        return members[key] if isinstance(self._stands_for, nn.ModuleDict) else list(members.values())[key]


def _is_none(tensors: dict[str, Tensor | None], name: str) -> bool:
    return tensors.get(name) is None


def _has_own(module: nn.Module, name: str) -> bool:
    return any(name in names for names in (vars(module), module._modules, module._parameters, module._buffers))
