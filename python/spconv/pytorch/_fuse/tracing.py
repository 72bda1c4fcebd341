"""What each operation of a forward means. Only what is listed here is understood, and the rest is refused.

None of the user's code runs. Constants and the forward's own containers are worked on at once; whatever depends on the
input becomes a step; and whatever else the forward reads becomes a condition, which each call checks.
"""

from __future__ import annotations

import enum
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spconv.pytorch._fuse.copying import join
from spconv.pytorch._fuse.interpreter import IN_PLACE, Unprovable
from spconv.pytorch._fuse.recording import Kind, Node, replace_feature
from spconv.pytorch._fuse.references import home, is_library
from spconv.pytorch._fuse.steps import SEQUENCES, Steps, known_class, obstacle_of, unfused_class
from spconv.pytorch._fuse.surroundings import ABSENT, Missing, Surroundings, class_member, described, refuse
from spconv.pytorch._fuse.values import Members, Method, Outside, View, is_constant
from spconv.pytorch._torch_compat import children_of, is_plain
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule

_SITE_ATTRIBUTES = ("indices", "spatial_shape", "batch_size", "indice_dict")
_TENSOR_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "T")
_OF_CONSTANTS = (int, float, bool, str, abs, round, min, max, range, sorted, divmod)
_UNRELATED = (Tensor, SparseConvTensor, nn.Module, list, tuple, dict, int, float, str)  # nothing is two of these
_ONLY_READ_LISTS = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg")
_RELU, _RELU_IN_PLACE, _F_RELU, _ADD, _CAT = torch.relu, torch.relu_, nn.functional.relu, torch.add, torch.cat


def record(module: nn.Module, training: bool) -> Steps:
    """The steps of `module.forward` when it gets its required arguments by position. Raises Unprovable."""
    if "forward" in vars(module):
        raise Unprovable("was replaced on the instance")
    kind = unfused_class(module)
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        steps = Steps(sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters), training)
        tracer = _Tracer(steps)
        forward = steps.read(partial(getattr, kind), "forward", "forward")
        if known_class(module) in SEQUENCES:
            result = steps.call_members("", module, *steps.inputs)
        elif type(forward) is FunctionType:
            result = tracer.follow(Outside(forward, "forward"), Outside(module, ""), *steps.inputs)
        else:
            raise Unprovable("is not a Python function")
        steps.opaque("return", *tracer.packed(lambda value: value, (result,), {}, keeps=True))
    except Unprovable:
        raise
    except Exception as error:
        raise Unprovable(f"cannot be followed without its input ({type(error).__name__}: {error})") from error
    steps.finish()
    return steps


class _Tracer(Surroundings):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.given_away: dict[int, Any] = {}  # lists and dicts that other code has, and may change

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Node):
            return self.attribute_of_node(owner, name)
        if isinstance(owner, Outside):
            return self.attribute_of_outside(owner, name)
        if self.is_own(owner, list) and name in ("append", "insert", "pop", "reverse", "copy", "extend"):
            return Method(partial(self.change_list, owner, name))
        if self.is_own(owner, dict) and name in ("keys", "values", "items"):
            view = getattr(owner, name)()
            return Method(lambda: View(lambda: self.walk(owner, view)))
        if self.is_own(owner, dict) and name in ("get", "pop", "setdefault", "update", "copy"):
            return Method(partial(self.change_dict, owner, name))
        if type(owner) is str and not name.startswith("_"):
            return Method(partial(self.of_constants, getattr(owner, name)))
        if isinstance(owner, enum.Enum) and name in ("name", "value") and name not in vars(type(owner)):
            return getattr(owner, name)
        refuse(owner)

    def assign(self, owner: Any, name: str, value: Any) -> None:
        if not isinstance(owner, Node):
            raise Unprovable(f"assigns the attribute {join(getattr(owner, 'name', ''), name)}")
        if name not in ("features", "_features") or not isinstance(value, Node):
            raise Unprovable(f"assigns the attribute {name} of a value that it is given or computes")
        self.steps.assign_features(owner, name, value)

    # Values that exist only when the forward runs

    def attribute_of_node(self, x: Node, name: str) -> Any:
        steps = self.steps
        if name in ("features", "_features"):
            return steps.features(x, name)
        if name in _SITE_ATTRIBUTES:
            return steps.site(x, name)
        if name in ("dim", "ndim") and steps.is_matrix(x):
            return 2 if name == "ndim" else Method(lambda: 2)
        if name in _TENSOR_ATTRIBUTES:
            return steps.compute(name, getattr, x, name, is_tensor=False)
        if name == "__dir__":
            return Method(lambda: View(contains=partial(self.has_attribute, x)))
        if not name.startswith("_") and any(callable(getattr(kind, name, None)) for kind in (Tensor, SparseConvTensor)):
            return Method(partial(self.call_method, x, name))
        raise Unprovable(f"reads the attribute {name} of a value that it is given or computes")

    def call_method(self, x: Node, name: str, /, *args: Any, **kwargs: Any) -> Node:
        method = partial(_call_method, name)
        if name == "replace_feature" and not args and list(kwargs) == ["feature"]:
            args, kwargs = (kwargs["feature"],), {}
        if not kwargs and all(isinstance(value, Node) for value in args):
            if name == "replace_feature" and len(args) == 1:
                return self.steps.with_features(replace_feature, x, args[0])
            if x.kind is Kind.TENSOR and name in ("relu", "relu_") and not args:
                return self.steps.relu("relu", x, name == "relu_", method)
            if x.kind is Kind.TENSOR and name in ("add", "add_") and len(args) == 1:
                return self.steps.add(method, x, args[0], name == "add_")
        return self.steps.opaque(name, *self.packed(method, (x, *args), kwargs, keeps=True))

    def has_attribute(self, owner: Any, name: Any) -> bool:
        if isinstance(owner, Node):
            is_method = type(name) is str and type(class_member(SparseConvTensor, name)) is FunctionType
            if (is_method or name in ("features", *_SITE_ATTRIBUTES)) and self.steps.certain_kind(owner) is Kind.SPARSE:
                return True
            raise Unprovable(f"asks whether a value that it is given or computes has the attribute {name}")
        return self.attribute_or(owner, name, ABSENT) is not ABSENT

    def attribute_or(self, owner: Any, name: Any, *default: Any) -> Any:
        if type(name) is not str:
            refuse(name)
        if not default:
            return self.attribute(owner, name)
        if not (isinstance(owner, Outside) and isinstance(owner.value, nn.Module)):
            if isinstance(owner, Node) and self.has_attribute(owner, name):
                return self.attribute(owner, name)
            refuse(owner)
        if type(class_member(type(owner.value), name)) is property or id(owner.value) in self.steps.exposed:
            raise Unprovable(f"asks whether {join(owner.name, name)} exists, which shows only when it runs")
        try:
            return self.attribute(owner, name)
        except Missing:
            (value,) = default
            return value

    def is_instance(self, value: Any, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self.is_instance(value, one) for one in classes)
        if not (isinstance(classes, Outside) and type(classes.value) in (type, type(Tensor), type(nn.Parameter))):
            refuse(classes)
        if isinstance(value, Outside) or is_constant(value) or type(value) in (list, tuple, dict):
            return isinstance(value.value if isinstance(value, Outside) else value, classes.value)
        if isinstance(value, Node) and classes.value in _UNRELATED and (kind := self.steps.certain_kind(value)):
            return classes.value is (SparseConvTensor if kind is Kind.SPARSE else Tensor)
        raise Unprovable("asks for the type of a value whose type is not known")

    def same(self, a: Any, b: Any) -> bool:
        if a is None or b is None:
            other = b if a is None else a
            if isinstance(other, Node) and other not in self.steps.inputs and not self.steps.certain_kind(other):
                raise Unprovable("asks whether a value is None, and calls code that might return None")
            return other is None
        if not all(isinstance(value, Outside | bool | enum.Enum | torch.dtype) for value in (a, b)):
            raise Unprovable("compares objects with `is`")
        return a.value is b.value if isinstance(a, Outside) and isinstance(b, Outside) else a is b

    def packed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keeps: bool) -> tuple[Any, ...]:
        """The function and operands of a step. With `keeps`, the function may keep or change a list or dict."""
        if not kwargs and all(isinstance(value, Node) or is_constant(value) for value in args):
            return function, *args
        nodes: list[Node] = []

        def maker(value: Any) -> Callable[[tuple[Any, ...]], Any]:
            if isinstance(value, Node):
                nodes.append(value)
                return operator.itemgetter(len(nodes) - 1)
            if is_constant(value):
                return lambda _: value
            if not self.is_own(value, list, tuple, dict):
                raise Unprovable(f"passes on {described(value)}, which is not a constant")
            kind, keys = type(value), list(value)
            makers = [maker(item) for item in (value.values() if kind is dict else value)]
            if keeps and kind is not tuple:
                self.given_away[id(value)] = value
            if kind is dict:
                return lambda operands: {key: make(operands) for key, make in zip(keys, makers, strict=True)}
            return lambda operands: kind([make(operands) for make in makers])

        make_args, make_kwargs = maker(args), maker(dict(kwargs))
        return (lambda *operands: function(*make_args(operands), **make_kwargs(operands))), *nodes

    # The forward's own containers

    def is_own(self, value: Any, *kinds: type) -> bool:
        if id(value) in self.given_away:
            raise Unprovable("uses a list or dict that it has passed to code which might change it")
        return type(value) in kinds

    def is_data(self, value: Any) -> bool:
        if self.is_own(value, list, tuple, dict):
            return all(map(self.is_data, value.values() if type(value) is dict else value))
        return is_constant(value)

    def of_constants(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(list(value) if type(value) in _ITERATORS else value for value in args)
        for value in (*args, *kwargs.values()):
            if not self.is_data(value):
                refuse(value)
        return function(*args, **kwargs)

    def change_list(self, owner: list[Any], name: str, /, *args: Any) -> Any:
        if name == "extend":
            args = (list(self.iterate(*args)),)
        elif name in ("insert", "pop") and args and not is_constant(args[0]):
            refuse(args[0])
        self.is_own(owner)
        return getattr(owner, name)(*args)

    def change_dict(self, owner: dict[Any, Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        if args and not (self.is_own(args[0], dict) if name == "update" else is_constant(args[0])):
            refuse(args[0])
        self.is_own(owner)
        return getattr(owner, name)(*args, **kwargs)

    def make_dict(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        self.change_dict(made, "update", *args, **kwargs)
        return made

    def walk(self, owner: Any, items: Any) -> Iterator[Any]:
        self.is_own(owner)
        for item in items:
            yield item
            self.is_own(owner)

    def sequence(self, value: Any) -> Any:
        """A Python container with the same items."""
        if isinstance(value, Members):
            return value.items
        if isinstance(value, Outside):
            members = self.members(value)
            return members if isinstance(value.value, nn.ModuleDict) else list(members.values())
        if not (self.is_own(value, list, tuple, dict) or is_constant(value)):
            refuse(value)
        return value

    def iterate(self, value: Any) -> Iterator[Any]:
        if type(value) in _ITERATORS:
            return value  # type: ignore[no-any-return]
        if isinstance(value, View) and value.iterate is not None:
            return self.walk(None, value.iterate())
        return self.walk(value, iter(self.sequence(value)))

    def truth(self, value: Any) -> bool:
        if isinstance(value, Outside) and not any(hasattr(type(value.value), n) for n in ("__len__", "__bool__")):
            return True
        return bool(self.sequence(value))

    def operate(self, function: Any, *operands: Any) -> Any:
        first, second = operands[0], operands[-1]
        if function in (operator.getitem, operator.setitem) and not isinstance(first, Node):
            if not is_constant(key := operands[1]):
                refuse(key)
            if function is operator.getitem:
                item = self.sequence(first)[key]
                return Members(item) if type(key) is slice and isinstance(first, Outside | Members) else item
            if type(key) is slice or not self.is_own(first, list, dict):
                refuse(first)
            return function(*operands)
        if function is operator.contains and is_constant(second) and type(first) not in _ITERATORS:
            if isinstance(first, View) and first.contains is not None:
                return first.contains(second)
            return self.of_constants(function, first if is_constant(first) else list(self.iterate(first)), second)
        if all(map(self.is_data, operands)):
            return function(*operands)
        if function in (operator.eq, operator.ne) and all(map(_is_compared_by_identity, operands)):
            return self.same(*operands) == (function is operator.eq)
        if function in (operator.add, operator.iadd, operator.mul) and self.is_own(first, list, tuple):
            if self.is_own(second, list, tuple, int):
                return function(first, second)
            if function is operator.iadd and not isinstance(second, Node):
                refuse(second)
        if function is operator.setitem:
            raise Unprovable("assigns an item of a value that it is given or computes")
        if function in (format, str, repr, ascii, operator.contains) or not any(map(self.has_node, operands)):
            refuse(next(value for value in operands if not is_constant(value)))
        if any(self.is_own(value, list, tuple, dict) and not is_constant(value) for value in operands):
            if function in IN_PLACE and not isinstance(first, Node):
                refuse(second)
            if function in (operator.eq, operator.ne) and not isinstance(first, Node):
                refuse(first)
            return self.steps.opaque(function.__name__, *self.packed(function, operands, {}, keeps=True))
        self.packed(function, operands, {}, keeps=True)  # which refuses what is neither a node nor a constant
        if function in (operator.add, operator.iadd):
            return self.steps.add(function, first, second, function is operator.iadd)
        return (self.steps.opaque if function is slice else self.steps.compute)(function.__name__, function, *operands)

    def has_node(self, value: Any) -> bool:
        return any(map(self.has_node, value)) if self.is_own(value, list, tuple) else isinstance(value, Node)

    # Calls

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Method):
            return function.call(*args, **kwargs)
        if type(function) is FunctionType:
            return self.enter(function, args, kwargs, is_own=True)
        if not isinstance(function, Outside):
            refuse(function)
        value = function.value
        if isinstance(value, nn.Module):
            return self.call_module(function.name, value, args, kwargs)
        if type(value) is FunctionType and not is_library(value):
            return self.follow(function, *args, **kwargs)
        if type(value) in (type, BuiltinFunctionType, FunctionType):
            if (builtin := self.builtin(value)) is not None:
                return builtin(*args, **kwargs)
            if home(value).partition(".")[0] == "torch":
                return self.call_torch(function.name, value, args, kwargs)
            if home(value).startswith("spconv.") and (type(value) is not type or issubclass(value, SparseConvTensor)):
                return self.call_spconv(function.name, value, args, kwargs)
        raise Unprovable(f"calls {function.name}")

    def builtin(self, function: Any) -> Callable[..., Any] | None:
        if function in _OF_CONSTANTS or (type(function) is BuiltinFunctionType and home(function) == "math"):
            return partial(self.of_constants, function)
        iterate = self.iterate
        builtins: dict[Any, Callable[..., Any]] = {
            len: lambda value, /: len(self.sequence(value)),
            list: lambda values=(), /: list(iterate(values)),
            tuple: lambda values=(), /: tuple(iterate(values)),
            dict: self.make_dict,
            zip: lambda *values, strict=False: zip(*map(iterate, values), strict=self.truth(strict)),
            enumerate: lambda values, start=0: enumerate(iterate(values), self.of_constants(operator.index, start)),
            reversed: lambda values, /: self.walk(values, reversed(self.sequence(values))),
            sum: self.total,
            any: lambda values, /: any(map(self.truth, iterate(values))),
            all: lambda values, /: all(map(self.truth, iterate(values))),
            dir: lambda value, /: (
                View(contains=partial(self.has_attribute, value)) if isinstance(value, Node) else refuse(value)
            ),
            getattr: self.attribute_or,
            hasattr: self.has_attribute,
            isinstance: self.is_instance,
        }
        return builtins.get(function)

    def total(self, values: Any, /, start: Any = 0) -> Any:
        items = list(self.iterate(values))
        if self.is_data([start, items]):  # `sum` adds floats more exactly than `+` does
            return sum(items, start)
        return reduce(partial(self.operate, operator.add), items, start)

    def call_module(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        if len(args) == 1 and not kwargs and isinstance(args[0], Node):
            return self.steps.call_module(path, module, args[0])
        # Our own tables and toolbox layers only read a list.
        only_reads = isinstance(module, SparseModule) and is_library(unfused_class(module)) and not children_of(module)
        only_reads = only_reads and known_class(module) is None and self.steps.read(is_plain, module, path)
        obstacle = obstacle_of(module) or "it is not called with just one tensor"
        step = self.packed(module, args, kwargs, keeps=not only_reads)
        return self.steps.call_opaque(path, module, *step, obstacle=obstacle)

    def call_torch(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        steps, nodes = self.steps, all(isinstance(value, Node) for value in args) and not kwargs
        if function is _F_RELU and args and isinstance(args[0], Node):
            in_place = (lambda _, inplace=False: self.truth(inplace))(*args, **kwargs)
            return steps.relu("relu", args[0], in_place, partial(function, inplace=in_place))
        if function in (_RELU, _RELU_IN_PLACE) and nodes and len(args) == 1:
            return steps.relu("relu", args[0], function is _RELU_IN_PLACE, function)
        if function is _ADD and nodes and len(args) == 2:
            return steps.add(function, args[0], args[1], False)
        is_pure = function is _CAT and "out" not in kwargs
        step = self.packed(
            function, args, kwargs, keeps=home(function) not in _ONLY_READ_LISTS or type(function) is type
        )
        return (steps.compute if is_pure else steps.opaque)(name, *step)

    def call_spconv(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        if type(function) is not type:
            return self.steps.opaque(name, *self.packed(function, args, kwargs, keeps=False))

        def shape(value: Any) -> Any:
            """A sparse tensor copies its shape when it is made, so the step can give it the list or array itself."""
            is_shape = isinstance(value, Outside) and type(value.value) in (list, np.ndarray)
            return self.steps.opaque(value.name, lambda: value.value) if is_shape else value

        step = self.packed(function, tuple(map(shape, args)), {k: shape(v) for k, v in kwargs.items()}, keeps=True)
        out = self.steps.opaque(name, *step)
        out.kind, out.is_certain = Kind.SPARSE, True
        return out


_ITERATORS = (GeneratorType, zip, enumerate)


def _is_compared_by_identity(value: Any) -> bool:
    if not isinstance(value, Outside):
        return value is None
    kind: Any = type(value.value)
    return kind.__eq__ is object.__eq__ and kind.__ne__ is object.__ne__


def _call_method(name: str, x: object, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)
