"""The base class of sparse layers, their container, and layers that only touch features."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from torch import Tensor, bfloat16, float16, nn

from spconv.pytorch._layers.folding import calls_may_be_skipped, epilogue_at, takes_epilogue
from spconv.pytorch._layers.norm import normalize
from spconv.pytorch._ops.backend import Backend, current, is_traced, symbolic
from spconv.pytorch._torch_compat import children_of, is_plain
from spconv.pytorch.core import SparseConvTensor, _check_sparse

if TYPE_CHECKING:
    from typing_extensions import Self

    from spconv.pytorch.conv import SparseConvolution

__all__ = [
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_sparse_conv",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """A module that a `SparseSequential` calls with the sparse tensor, and not with its features."""

    # A convolution's own `forward`. While a subclass keeps it, `_forward` may stand in for it and apply a norm too.
    _fusable_forward: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # mmdetection3d replaces this very method with one that converts weights. Converting here, and not in a hook or
        # a subclass, is what keeps them from being converted twice.
        self._convert_on_load(state_dict, prefix, error_msgs)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _convert_on_load(self, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> None:
        pass


class _OnFeatures:
    """Lets a PyTorch layer take a sparse tensor as well as a plain one."""

    def forward(self, input: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(forward(input.features))
        return forward(input)


def _synchronized(norm: nn.Module, forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """Without rows, `SyncBatchNorm` sends its statistics in the features' dtype, while the other ranks send fp32."""
    if norm.training and features.dtype in (float16, bfloat16) and not is_traced() and features.shape[0] == 0:
        return forward(features.float()).to(features.dtype)
    return forward(features)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`BatchNorm1d` on a sparse tensor's features."""


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """`SyncBatchNorm` on a sparse tensor's features."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(_synchronized(self, super().forward, input.features))
        return _synchronized(self, super().forward, input)


class SparseReLU(_OnFeatures, nn.ReLU):
    """`ReLU` on a sparse tensor's features."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """A new sparse tensor with the same features."""


_TAKE_SPARSE_TENSORS = (SparseModule, _OnFeatures)


def is_spconv_module(module: nn.Module) -> bool:
    """True if the module takes a sparse tensor."""
    return isinstance(module, _TAKE_SPARSE_TENSORS)


def is_sparse_conv(module: nn.Module) -> TypeGuard[SparseConvolution]:
    """True if the module is a sparse convolution of any kind."""
    return isinstance(module, SparseModule) and module._fusable_forward is not None


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Records in each sparse module its path within `module`."""
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Modules in a row: given one by one, as one OrderedDict, or by keyword.

    A sparse module receives the sparse tensor, and any other module its features, even when there are no rows.
    A `BatchNorm1d`, a `ReLU` after it and a convolution before it run as one operation, with the same results. A module
    that has hooks or a `forward` of its own is called as usual, as is a subclass of either PyTorch layer.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], OrderedDict) else enumerate(args)
        for name, module in (*named, *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> Self:
        """Appends a module, named after its position by default."""
        name = str(len(children_of(self))) if name is None else name
        if name in children_of(self):
            raise ValueError(f"there is a module named {name!r} already")
        if name == "name":  # the attribute would hide the module
            self.__dict__.pop(name, None)
        self.add_module(name, module)
        return self

    def __len__(self) -> int:
        return len(children_of(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(children_of(self).values())

    def __getitem__(self, idx: int) -> Any:
        if not -len(self) <= operator.index(idx) < len(self):
            raise IndexError(f"index {idx} is out of range for {len(self)} modules")
        return list(children_of(self).values())[idx]

    def forward(self, input: Any) -> Any:
        traced = is_traced()
        if traced and not symbolic().can_trace():  # one break in the graph, and not one for each layer
            return symbolic().outside_graph(SparseSequential.forward, self, input)
        if (not traced or symbolic().may_fold()) and calls_may_be_skipped():
            return self._forward_fused(children_of(self).values(), input)
        for module in children_of(self).values():
            input = self._call(module, input)
        return input

    def _call(self, module: Any, x: Any) -> Any:
        if isinstance(module, _TAKE_SPARSE_TENSORS) or not isinstance(x, SparseConvTensor):
            return module(x)
        if isinstance(module, nn.SyncBatchNorm):
            return self._with_features(x, _synchronized(module, module, x._features))
        return self._with_features(x, module(x._features))

    def _with_features(self, x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        return x.replace_feature(features)

    def _forward_fused(self, members: Iterable[Any], x: Any) -> Any:
        modules: list[Any] = [*members, None]
        at, end = 0, len(modules) - 1
        while at < end:
            module = modules[at]
            kind = type(module)
            at += 1
            if not (isinstance(x, SparseConvTensor) and is_plain(module)):
                x = self._call(module, x)
            elif kind is nn.BatchNorm1d:
                _, relu, at = epilogue_at(modules, at - 1)
                x = self._with_features(x, normalize(x._features, module, relu))
            elif not isinstance(module, SparseModule) or kind.__call__ is not _MODULE_CALL:
                x = self._call(module, x)
            elif kind.forward is _SEQUENTIAL_FORWARD:
                x = module._forward_fused(children_of(module).values(), x)  # type: ignore[operator]
            elif takes_epilogue(module):
                norm, relu, at = epilogue_at(modules, at)
                x = module._forward(x, None, norm, relu)  # type: ignore[operator]
            else:
                x = module.forward(x)
        return x


_MODULE_CALL = nn.Module.__call__
_SEQUENTIAL_FORWARD = SparseSequential.forward


class ToDense(SparseModule):
    """`x.dense()`: [batch, channels, *spatial]."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        _check_sparse("ToDense", x)
        return current().layer(self, self._run, x)

    def _run(self, backend: Backend, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Drops the tensor's `grid`, a buffer that spconv 1.x could be given and this library does not use."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
