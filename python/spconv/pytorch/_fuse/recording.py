"""The steps of one forward as a graph, and the conditions under which the forward takes just these steps."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from spconv.pytorch.core import SparseConvTensor


class Unprovable(BaseException):
    """Says what a forward does that a recording cannot stand for. Not an Exception, which the forward could catch."""


class Kind(enum.Enum):
    SPARSE = enum.auto()
    TENSOR = enum.auto()
    UNKNOWN = enum.auto()


class Role(enum.Enum):
    CONV = enum.auto()
    NORM = enum.auto()
    ADD = enum.auto()
    RELU = enum.auto()
    FEATURES = enum.auto()  # x.features
    REPLACE = enum.auto()  # x.replace_feature(features)
    SITES = enum.auto()  # x.indices and the like
    SAME_SITES = enum.auto()  # the check in a + b
    CONSTANT = enum.auto()
    OTHER = enum.auto()


@dataclass
class Step:
    """What is known about a node of the graph."""

    role: Role
    kind: Kind
    name: str = ""
    module: Any = None
    only_reads: bool = True
    in_place: bool = False  # of a ReLU or an add: it writes its first operand, and nothing else
    private: bool = False  # a sparse tensor made here, that no unknown code has seen and so none can change
    features: Symbol | None = None  # of a private tensor
    obstacle: str = ""  # why it was not folded


def step(node: fx.Node) -> Step:
    return node.meta["step"]  # type: ignore[no-any-return]


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return (
        value is None or value is ... or isinstance(value, int | float | str | enum.Enum | torch.dtype | torch.device)
    )


def features_of(x: SparseConvTensor) -> Tensor:
    return x.features


def check_same_sites(a: SparseConvTensor, b: SparseConvTensor) -> None:
    a._addend(b)


class Recording:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.constants = SimpleNamespace()
        self.inputs: list[Symbol] = []
        # The steps are right while `read(key) is value` for each of these.
        self.guards: dict[object, tuple[Callable[[Any], object], Any, object]] = {}
        self.inlined: set[nn.Module] = set()  # containers whose members were recorded in their place

    def guard(self, read: Callable[[Any], Any], key: Any) -> Any:
        """Reads a value on which the steps depend."""
        value = read(key)
        self.guards[read, key if isinstance(key, str) else id(key)] = read, key, value
        return value

    def input(self) -> Symbol:
        node = self.graph.placeholder(f"input_{len(self.inputs)}")
        node.meta["step"] = Step(Role.OTHER, Kind.UNKNOWN)
        self.inputs.append(Symbol(self, node))
        return self.inputs[-1]

    def constant(self, value: object) -> fx.Node:
        name = f"constant_{len(vars(self.constants))}"
        setattr(self.constants, name, value)
        node = self.graph.get_attr(name)
        node.meta["step"] = Step(Role.CONSTANT, Kind.UNKNOWN)
        return node

    def add_node(self, about: Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        def argument(value: Any) -> Any:
            if isinstance(value, Symbol):
                step(value._node).private &= about.only_reads
                return value._node
            if isinstance(value, fx.Node) or value is None:
                return value
            if not is_constant(value):
                name = getattr(value, "_stands_at", f"a {type(value).__name__}")
                raise Unprovable(f"passes on {name or 'its module'}, which is not a constant")
            return self.constant(value)

        args, kwargs = fx.node.map_aggregate((args, kwargs), argument)  # type: ignore[assignment, misc, type-var]
        node = self.graph.call_method("__call__", (self.constant(function), *args), kwargs)
        node.meta["step"] = about
        return node

    def record(self, about: Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Symbol:
        return Symbol(self, self.add_node(about, function, *args, **kwargs))

    def record_unknown(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Symbol:
        """A call that may return anything, and change or keep its arguments."""
        return self.record(Step(Role.OTHER, Kind.UNKNOWN, name, only_reads=False), function, *args, **kwargs)

    def finish(self, result: Any) -> None:
        returned = self.record_unknown("return", lambda value: value, result)
        self.graph.output(returned._node).meta["step"] = Step(Role.OTHER, Kind.UNKNOWN)

    def compile(self) -> Callable[..., Any]:
        code = self.graph.python_code("self")
        names = dict(code.globals)
        exec(compile(code.src, "<fused forward>", "exec"), names)
        return partial(names["forward"], self.constants)

    def is_sparse(self, x: object) -> bool:
        """Asking this of an input settles it: the recording is then used only for sparse tensors there."""
        if not isinstance(x, Symbol):
            return False
        if x._node.op == "placeholder":
            step(x._node).kind = Kind.SPARSE
        return step(x._node).kind is Kind.SPARSE

    def conv(self, name: str, conv: nn.Module, x: Symbol) -> Symbol:
        self.is_sparse(x)
        out = self.record(Step(Role.CONV, Kind.SPARSE, name, conv, private=True), conv, x)
        step(out._node).features = self.features(out)
        return out

    def features(self, x: Symbol) -> Symbol:
        about = step(x._node)
        if about.private and about.features is not None:
            return about.features
        return self.record(Step(Role.FEATURES, Kind.TENSOR), features_of, x)

    def sites(self, x: Symbol) -> fx.Node:
        """The earliest tensor that is sure to differ from `x` only in its features."""
        about = step(x._node)
        if about.private and about.role is Role.REPLACE and step(source := operands(x._node)[0]).private:
            return source  # type: ignore[no-any-return]
        return x._node

    def replace_feature(self, x: Symbol, feature: Symbol) -> Symbol:
        if not isinstance(feature, Symbol) or step(feature._node).kind is Kind.SPARSE:
            raise Unprovable("gives a sparse tensor features that are not a tensor")
        about = Step(Role.REPLACE, Kind.SPARSE, private=True, features=feature)
        return self.record(about, _replace_feature, self.sites(x), feature)

    def assign_features(self, x: Symbol, attribute: str, features: Symbol) -> None:
        if step(x._node).private:  # `x` is its only name, so a new tensor can take its place
            x._node = self.replace_feature(x, features)._node
        else:
            self.record_unknown("an assignment to features", setattr, x, attribute, features)

    def relu(self, name: str, x: Symbol, in_place: bool) -> Symbol:
        about = Step(Role.RELU, Kind.TENSOR, name, only_reads=not in_place, in_place=in_place)
        return self._result(x, self.record(about, torch.relu_ if in_place else torch.relu, x))

    def add(self, a: Any, b: Any, in_place: bool) -> Symbol:
        kinds = [step(x._node).kind if isinstance(x, Symbol) else None for x in (a, b)]
        if kinds == [Kind.TENSOR, Kind.TENSOR]:
            about = Step(Role.ADD, Kind.TENSOR, "add", only_reads=not in_place, in_place=in_place)
            return self._result(a, self.record(about, operator.iadd if in_place else operator.add, a, b))
        if kinds[0] is Kind.SPARSE and kinds[1] in (Kind.SPARSE, Kind.TENSOR):
            if kinds[1] is Kind.SPARSE:
                self.record(Step(Role.SAME_SITES, Kind.UNKNOWN), check_same_sites, self.sites(a), self.sites(b))
                b = self.features(b)
            total = self.add(self.features(a), b, False)
            if not in_place:
                return self.replace_feature(a, total)
            self.assign_features(a, "_features", total)
            return a  # type: ignore[no-any-return]
        out = self.operate(operator.iadd if in_place else operator.add, a, b)
        if Kind.UNKNOWN in kinds and None not in kinds:
            step(out._node).obstacle = "an operand is not known to be features"
        return out

    def operate(self, function: Callable[..., Any], *values: Any) -> Symbol:
        """One of Python's operators."""
        name = function.__name__
        kinds = {step(x._node).kind for x in values if isinstance(x, Symbol)}
        if kinds != {Kind.TENSOR}:
            return self.record_unknown(name, function, *values)
        return self.record(Step(Role.OTHER, Kind.TENSOR, name, only_reads=name not in _IN_PLACE), function, *values)

    def _result(self, operand: Symbol, result: Symbol) -> Symbol:
        if not step(result._node).in_place:
            return result
        operand._node = result._node
        return operand


def operands(node: fx.Node) -> tuple[Any, ...]:
    """The arguments of a recorded call."""
    return node.args[1:]


def _replace_feature(x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
    return x.replace_feature(features)


def _call_method(x: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


# None of these is ever None, which a symbol could not pretend to be.
_SITE_ATTRIBUTES = ("indices", "spatial_shape", "batch_size", "indice_dict")
_TENSOR_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "T")


class Symbol:
    """Stands for a value that exists only when the forward really runs."""

    __slots__ = ("_node", "_recording")
    _node: fx.Node
    _recording: Recording

    def __init__(self, recording: Recording, node: fx.Node) -> None:
        self._recording, self._node = recording, node

    def __getattr__(self, name: str) -> Any:
        recording = self._recording
        if name in ("features", "_features"):
            recording.is_sparse(self)
            return recording.features(self)
        if name == "replace_feature" and recording.is_sparse(self):
            return partial(recording.replace_feature, self)
        if name in _SITE_ATTRIBUTES and step(self._node).kind is not Kind.TENSOR:
            return recording.record(Step(Role.SITES, Kind.UNKNOWN, name), getattr, recording.sites(self), name)
        if name in ("dim", "ndim") and self._is_matrix():
            return 2 if name == "ndim" else lambda: 2
        if name in _TENSOR_ATTRIBUTES:
            return recording.record(Step(Role.OTHER, Kind.UNKNOWN, name), getattr, self, name)
        if step(self._node).kind is Kind.TENSOR and name in ("relu", "relu_"):
            return lambda: recording.relu("relu", self, name == "relu_")
        if step(self._node).kind is Kind.TENSOR and name in ("add", "add_"):
            return lambda other, **options: (
                recording.record_unknown(name, _call_method, self, name, other, **options)
                if options
                else recording.add(self, other, name == "add_")
            )
        if any(callable(getattr(owner, name, None)) for owner in (Tensor, SparseConvTensor)):
            return partial(recording.record_unknown, name, _call_method, self, name)
        raise Unprovable(f"reads the attribute {name} of a value that it is given or computes")

    def _is_matrix(self) -> bool:
        """True for the features of an input, which are checked, and for those of a convolution's output."""
        if step(self._node).role is not Role.FEATURES:
            return False
        source = operands(self._node)[0]
        if source.op == "placeholder":
            return all(step(node).only_reads for node in self._recording.graph.nodes)
        return step(source).role is Role.CONV and step(source).private

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Symbol.__slots__:
            object.__setattr__(self, name, value)
        elif name in ("features", "_features"):
            self._recording.assign_features(self, name, value)
        else:
            raise Unprovable(f"assigns the attribute {name} of a value that it is given or computes")

    def __dir__(self) -> Any:
        if not self._recording.is_sparse(self):
            raise Unprovable("lists the attributes of a value whose type is not known")
        return _SparseAttributes()

    def __add__(self, other: Any) -> Symbol:
        return self._recording.add(self, other, False)

    def __iadd__(self, other: Any) -> Symbol:
        return self._recording.add(self, other, True)

    def __radd__(self, other: Any) -> Symbol:
        return self._recording.add(other, self, False)

    def __neg__(self) -> Symbol:
        return self._recording.operate(operator.neg, self)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise Unprovable("assigns an item of a value that it is given or computes")

    def _needs_value(self, *_: Any) -> NoReturn:
        raise Unprovable("needs a value that depends on its input")

    __bool__ = __len__ = __iter__ = __contains__ = __index__ = __int__ = __float__ = _needs_value
    __hash__ = __format__ = __str__ = __repr__ = _needs_value


class _SparseAttributes:
    """`x.__dir__()`, with which frameworks tell spconv 2.x from 1.x."""

    def __contains__(self, name: object) -> bool:
        if not hasattr(SparseConvTensor, str(name)):
            raise Unprovable(f"asks whether a sparse tensor has the attribute {name}")
        return True


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    function = getattr(operator, f"__{name}__")
    return lambda self, other: self._recording.operate(function, *((other, self) if reflected else (self, other)))


_ARITHMETIC = ("sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_IN_PLACE = tuple(f"i{name}" for name in ("add", *_ARITHMETIC))
for _name in (*_ARITHMETIC, *_IN_PLACE[1:], "getitem", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
