"""What the tensors of both APIs share: how PyTorch's wrappers and activation checkpointing see their features."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from spconv._native import _C
from spconv.pytorch._interop.features import Features
from spconv.pytorch._ops.lookalike import FieldsForWrappers
from spconv.pytorch._sparse.recomputation import Reading, watch
from spconv.pytorch._torch_compat import pytree
from spconv.pytorch.core import _TracedProperty


class _Reading(Reading):
    advice = (
        "`x += ...`, a ReLU in place, assigning to x and editing its features all do that. Write x = x + ..., or give "
        "the block a tensor that nothing changes"
    )

    def __init__(self, x: HoldsFeatures) -> None:
        super().__init__(x)
        self._tests = {name: watch(value) for name, value in self._parts(x).items() if isinstance(value, Tensor)}

    @staticmethod
    def _parts(x: HoldsFeatures) -> dict[str, Any]:
        return {"features": x._features.take(), "coordinates": getattr(x, "C") if x._may_move else None}  # noqa: B009

    def change(self, x: HoldsFeatures, hook: Any) -> str | None:
        parts = self._parts(x)
        return next((name for name, is_same in self._tests.items() if not is_same(parts[name])), None)


class _Rest:
    """All but the features. Tools do not look into it, or mixed precision would round the coordinates of points."""

    def __init__(self, x: HoldsFeatures) -> None:
        self.kind, self.state = type(x), {name: value for name, value in vars(x).items() if name != "_features"}

    def fill(self, x: HoldsFeatures, features: Any) -> HoldsFeatures:
        vars(x).update(self.state, _features=Features(features, True))
        return x


@dataclasses.dataclass(init=False)
class _Fields:
    """Older releases of FSDP assign to the fields of a copy, which `F` may refuse."""

    _spconv_features: Tensor
    _spconv_rest: _Rest


def _for_tools(init: Callable[..., None]) -> Callable[..., None]:
    """Lets a constructor take the fields, as `dataclasses.replace` passes them."""

    @wraps(init)
    def construct(self: HoldsFeatures, *args: Any, **kwargs: Any) -> None:
        if "_spconv_rest" in kwargs:
            kwargs["_spconv_rest"].fill(self, kwargs["_spconv_features"])
        else:
            init(self, *args, **kwargs)

    return construct


class HoldsFeatures:
    """A tensor of either API, with its features as `F`. It is a pytree, and to DDP and FSDP also a dataclass."""

    _features: Features
    _may_move: ClassVar[bool] = False  # whether a program can give it other coordinates

    _spconv_reading = _Reading
    _spconv_rest = property(_Rest, lambda x, rest: None)
    __dataclass_fields__ = FieldsForWrappers(_Fields)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _for_tools(cls.__init__)  # type: ignore[method-assign]
        pytree.register_pytree_node(
            cls,
            lambda x: ([x._values.take()], _Rest(x)),
            lambda leaves, rest: rest.fill(object.__new__(rest.kind), *leaves),
        )

    @property
    def _spconv_features(self) -> Tensor:
        return self._values.take()

    @_spconv_features.setter
    def _spconv_features(self, features: Tensor) -> None:
        self._features = Features(features, True)

    @property
    def _values(self) -> Features:
        """`_features`, for whatever computes with them: checkpointing notes the read."""
        return self._features

    if not TYPE_CHECKING:
        _values = _TracedProperty(_values, _C.read_features)
