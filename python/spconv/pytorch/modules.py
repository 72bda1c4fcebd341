"""The base class of sparse layers, their container, and layers that only touch features."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

import torch
from torch import Tensor, bfloat16, float16, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.utils.hooks import RemovableHandle

from spconv.pytorch._layers import backward_hooks
from spconv.pytorch._layers.folding import calls_may_be_skipped, epilogue_at, is_plain_natively, takes_epilogue
from spconv.pytorch._layers.gives_way import GivesWay
from spconv.pytorch._layers.norm import normalize
from spconv.pytorch._ops.backend import Backend, current, is_traced, symbolic
from spconv.pytorch._torch_compat import CHILDREN, children_of, is_plain, wrapped_by
from spconv.pytorch.core import SparseConvTensor, _check_sparse

if TYPE_CHECKING:
    from typing_extensions import Self

    from spconv.pytorch.conv import SparseConvolution

__all__ = [
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseLayerNorm",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_sparse_conv",
    "is_spconv_module",
]


class _TakesSparse:
    """What every module that takes a sparse tensor does differently from a plain one."""

    def register_full_backward_hook(self: Any, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """As for any module. The hook gets the gradients of the features in the place of sparse tensors."""
        return backward_hooks.register(self, hook, prepend, is_pre_hook=False)

    def register_full_backward_pre_hook(self: Any, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """As for any module. The hook gets the gradients of the features in the place of sparse tensors."""
        return backward_hooks.register(self, hook, prepend, is_pre_hook=True)

    def __prepare_scriptable__(self) -> Self:
        # A program's own subclass may work on plain tensors. Its sparse children refuse for themselves.
        if not any(kind.__module__.startswith("spconv.") and "forward" in vars(kind) for kind in type(self).__mro__):
            return self
        raise RuntimeError(
            f"torch.jit.script cannot compile {type(self).__name__}, or any other sparse layer. Use torch.export or "
            "torch.compile, spconv.pytorch.export for C++, or script the model's dense parts by themselves"
        )


class SparseModule(_TakesSparse, nn.Module):
    """A module that a `SparseSequential` calls with the sparse tensor, and not with its features.

    `device` and `dtype` are taken so that every layer can be given them. They matter only to one with weights.
    """

    # A convolution's own `forward`. While a subclass keeps it, `_forward` may stand in for it and apply a norm too.
    _fusable_forward: ClassVar[Callable[..., Any] | None] = None

    def __init__(
        self, name: str | None = None, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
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


def _features_of(x: Any) -> Any:
    return x.features if isinstance(x, SparseConvTensor) else x


def _like(x: Any, features: Tensor) -> Any:
    return x.replace_feature(features) if isinstance(x, SparseConvTensor) else features


def _on_features_of_proxy(function: Callable[[Any], Any], x: Proxy) -> Proxy:
    """Whether a proxy of torch.fx stands for a sparse tensor shows only when its graph runs."""
    features = function(x.tracer.create_proxy("call_function", _features_of, (x,), {}))
    out: Proxy = x.tracer.create_proxy("call_function", _like, (x, features), {})
    return out


class _OnFeatures(_TakesSparse):
    """Lets a PyTorch layer take a sparse tensor as well as a plain one."""

    def forward(self, input: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(forward(input.features))
        return _on_features_of_proxy(forward, input) if isinstance(input, Proxy) else forward(input)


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

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As `nn.SyncBatchNorm`'s, but a norm that takes sparse tensors still does."""
        sparse = [name for name, m in module.named_modules(remove_duplicate=False) if isinstance(m, _OnFeatures)]
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for norm in map(converted.get_submodule, sparse):
            if type(norm) is nn.SyncBatchNorm:
                norm.__class__ = SparseSyncBatchNorm
        return converted


class SparseLayerNorm(_OnFeatures, nn.LayerNorm):
    """`LayerNorm` on a sparse tensor's features [rows, channels]: each row is normalized by itself."""


class SparseReLU(_OnFeatures, nn.ReLU):
    """`ReLU` on a sparse tensor's features."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """A new sparse tensor with the same features."""


def is_spconv_module(module: nn.Module) -> bool:
    """True if the module takes a sparse tensor, or is one of PyTorch's wrappers around a module that does."""
    if isinstance(module, _TakesSparse):
        return True
    inner = wrapped_by(module) if isinstance(module, nn.Module) else None
    return inner is not None and is_spconv_module(inner)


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
    A 16-bit result of such an operation may be rounded once instead of twice.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        block = sp.SparseSequential(sp.SubMConv3d(4, 16, 3), torch.nn.BatchNorm1d(16), torch.nn.ReLU())
        assert block(x).features.shape == (2, 16)
    """

    # Only the 1.x container notes the size of each sparse module's last input.
    _inputs: dict[int, tuple[torch.Size, list[int], int]] | None = None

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
        if name in ("append", "extend"):  # `add_module` refuses the name of a method, unless a child has it already
            children_of(self)[name] = None
        self.add_module(name, module)
        return self

    def __len__(self) -> int:
        return len(children_of(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(children_of(self).values())

    def __getitem__(self, idx: int | slice) -> Any:
        """A module, or for a slice a `SparseSequential` of those modules, under their names."""
        if isinstance(idx, slice):
            return self._of(OrderedDict(list(children_of(self).items())[idx]))
        return children_of(self)[self._name_at(idx)]

    def __setitem__(self, idx: int, module: nn.Module) -> None:
        self.add_module(self._name_at(idx), module)

    def __delitem__(self, idx: int | slice) -> None:
        """The other modules keep their names."""
        for name in list(children_of(self))[idx] if isinstance(idx, slice) else [self._name_at(idx)]:
            del children_of(self)[name]

    def append(self, module: nn.Module) -> Self:
        """Named after its position, or the first number after it that is free."""
        return self.add(module, next(str(n) for n in count(len(self)) if str(n) not in children_of(self)))

    def extend(self, modules: Iterable[nn.Module]) -> Self:
        for module in list(modules):
            SparseSequential.append(self, module)
        return self

    if not TYPE_CHECKING:
        append, extend = GivesWay(append), GivesWay(extend)

    def _name_at(self, idx: int) -> str:
        if not -len(self) <= operator.index(idx) < len(self):
            raise IndexError(f"index {idx} is out of range for {len(self)} modules")
        return list(children_of(self))[idx]

    def _of(self, members: OrderedDict[str, Any]) -> SparseSequential:
        """Not of this one's class, whose constructor and `forward` may want anything."""
        return SparseSequential(members)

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
        if is_spconv_module(module):
            if self._inputs is not None and isinstance(x, SparseConvTensor) and not is_dynamo_compiling():
                self._inputs[id(module)] = x._features.shape, x._shape, x.batch_size
            return module(x)
        if not isinstance(x, SparseConvTensor):
            return _on_features_of_proxy(module, x) if isinstance(x, Proxy) else module(x)
        if isinstance(module, nn.SyncBatchNorm):
            return self._with_features(x, _synchronized(module, module, x.features))
        return self._with_features(x, module(x.features))

    def _with_features(self, x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        return x.replace_feature(features)

    def _forward_fused(self, members: Iterable[Any], x: Any) -> Any:
        modules: list[Any] = [*members, None]
        at, end, inputs = 0, len(modules) - 1, self._inputs
        plain: Callable[[Any], bool] = is_plain_natively
        if is_dynamo_compiling():
            plain, inputs = is_plain, None
        while at < end:
            module = modules[at]
            kind = type(module)
            at += 1
            if not (isinstance(x, SparseConvTensor) and plain(module)):
                x = self._call(module, x)
            elif kind is SparseSequential and inputs is None and kind.forward is _SEQUENTIAL_FORWARD:  # the usual block
                x = module._forward_fused(module.__dict__[CHILDREN].values(), x)
            elif takes_epilogue(module):
                if inputs is not None:
                    inputs[id(module)] = x._features.shape, x._shape, x.batch_size
                norm, relu, at = epilogue_at(modules, at, plain)
                x = module._forward(x, None, norm, relu)
            elif kind is nn.BatchNorm1d:
                _, relu, at = epilogue_at(modules, at - 1, plain)
                x = self._with_features(x, normalize(x.features, module, relu))
            elif not isinstance(module, SparseModule) or kind.__call__ is not _MODULE_CALL:
                x = self._call(module, x)
            else:
                if inputs is not None:
                    inputs[id(module)] = x._features.shape, x._shape, x.batch_size
                if kind.forward is _SEQUENTIAL_FORWARD:
                    x = module._forward_fused(children_of(module).values(), x)  # type: ignore[operator]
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
