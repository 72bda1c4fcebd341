"""How PyTorch's tools take a sparse tensor apart, and put it together again.

The compilers and some wrappers go by pytrees. DDP, FSDP and others walk only Python's own containers and dataclasses,
so a sparse tensor also passes for a dataclass. torch.fx needs the constructor to accept its proxies.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from spconv.pytorch._ops.backend import is_traced
from spconv.pytorch._ops.lookalike import FieldsForTools
from spconv.pytorch._sparse.entries import entries_on
from spconv.pytorch._sparse.sites import Coordinates
from spconv.pytorch._torch_compat import pytree, run_while_tracing

if TYPE_CHECKING:
    from spconv.pytorch.core import SparseConvTensor

OWN_ATTRIBUTES = frozenset(("_features", "_coordinates", "_shape", "batch_size", "indice_dict"))
_HINTS = frozenset(("force_algo", "benchmark", "benchmark_record"))  # on which no value depends


class _LeftBehind:
    """Stands in a traced program for an attribute of its input, so that the model cannot take it for absent."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"the model uses the attribute {self._name!r} of a sparse tensor, but only features and indices go into a "
            "traced program. Pass it as an argument"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __int__ = __index__ = __float__ = __len__ = __iter__ = __getitem__ = __call__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse


class _Grid(tuple[tuple[int, ...], int]):
    """What a pytree keeps of a sparse tensor: (spatial_shape, batch_size), which torch.export compares."""

    rest: SparseConvTensor | None = None  # its keys and other attributes, unless it was being traced
    added: tuple[tuple[str, bool], ...] = ()  # the attributes that a program gave it, and whether each is None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _flatten(x: SparseConvTensor) -> tuple[list[Any], Any]:
    grid: Any = tuple(x._shape), x.batch_size
    if not is_dynamo_compiling():
        grid = _Grid(grid)
        names = vars(x).keys() - OWN_ATTRIBUTES - _HINTS
        grid.added = tuple((name, vars(x)[name] is None) for name in names)
        grid.rest = None if is_traced() else x.replace_feature(None)  # type: ignore[arg-type]
    return [x.features, x.indices], grid


def _flatten_with_keys(x: SparseConvTensor) -> tuple[list[tuple[Any, Any]], Any]:
    (features, indices), grid = _flatten(x)
    return [(pytree.GetAttrKey("features"), features), (pytree.GetAttrKey("indices"), indices)], grid


def _unflatten(kind: type[SparseConvTensor], leaves: Iterable[Any], grid: Any) -> SparseConvTensor:
    """The leaves need not be tensors."""
    features, indices = leaves
    if isinstance(grid, _Grid) and grid.rest is not None and not is_traced():
        return _rebuilt(grid.rest, features, indices)
    out = object.__new__(kind)
    out._features, out._shape, out.batch_size = features, list(grid[0]), grid[1]
    out._coordinates, out.indice_dict = Coordinates(indices), {}
    if isinstance(grid, _Grid) and is_traced():
        for name, is_none in grid.added:
            vars(out)[name] = None if is_none else _LeftBehind(name)
    return out


def _rebuilt(rest: SparseConvTensor, features: Any, indices: Any) -> SparseConvTensor:
    """Wrappers such as FSDP rebuild their arguments, so keys must survive for as long as the sites do."""
    out = rest.replace_feature(features)
    if indices is not rest.indices:
        out._coordinates, out.indice_dict = Coordinates(indices), {}
        if rest.indice_dict and _equals(indices, rest.indices):
            has_moved = indices.device != rest.indices.device
            out.indice_dict = entries_on(indices.device, rest.indice_dict) if has_moved else rest.indice_dict
    return out


def _equals(leaf: object, indices: Tensor) -> bool:
    return type(leaf) is Tensor and not leaf.is_meta and torch.equal(leaf, indices.to(leaf))


class _Rest:
    """A sparse tensor that tools do not look into."""

    def __init__(self, x: SparseConvTensor) -> None:
        self.x = x


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _Fields:
    """Some tools assign to the fields of a copy, which `features` would refuse."""

    _features: Tensor
    indices: Tensor
    _spconv_rest: _Rest


def _for_tools(init: Callable[..., None]) -> Callable[..., None]:
    """Lets a constructor take the fields, as `dataclasses.replace` passes them, and the proxies of torch.fx."""

    @wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if "_spconv_rest" in kwargs:
            self.__dict__ = _rebuilt(kwargs["_spconv_rest"].x, kwargs["_features"], kwargs["indices"]).__dict__
            return
        for value in (*args[:2], *kwargs.values()):
            if isinstance(value, Proxy):  # a constructor cannot return another object, so this one becomes it
                proxy = value.tracer.create_proxy("call_function", type(self), args, kwargs)
                self.__dict__, self.__class__ = proxy.__dict__, type(proxy)
                return
        register_pytree(type(self))
        init(self, *args, **kwargs)

    return construct


def open_to_tools(kind: Any) -> None:
    """For the sparse tensor's class, and for each subclass."""
    if "__init__" in vars(kind):
        kind.__init__ = _for_tools(kind.__init__)
    kind.__dataclass_fields__, kind.__dataclass_params__ = FieldsForTools(_Fields), _Fields.__dataclass_params__  # type: ignore[attr-defined]
    kind._spconv_rest = property(_Rest, lambda x, rest: None)


@run_while_tracing
def register_pytree(kind: Any, saved_name: str | None = None) -> None:
    """Saved programs hold `saved_name` and the grid.

    PyTorch refuses a second registration, so a subclass waits for its first instance: the program may have its own.
    """
    if kind in pytree.SUPPORTED_NODES:
        return
    with suppress(ValueError):  # another thread came first
        pytree.register_pytree_node(
            kind,
            _flatten,
            partial(_unflatten, kind),
            serialized_type_name=saved_name,
            to_dumpable_context=tuple,
            from_dumpable_context=lambda grid: (tuple(grid[0]), grid[1]),
            flatten_with_keys_fn=_flatten_with_keys,
        )
