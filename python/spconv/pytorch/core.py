"""The sparse tensor."""

from __future__ import annotations

import copy
import inspect
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._ops.backend import Backend, current, is_traced, symbolic
from spconv.pytorch._ops.lookalike import TorchFunction
from spconv.pytorch._ops.operations import Densify
from spconv.pytorch._ops.traversal import open_to_tools, register_pytree
from spconv.pytorch._sparse.checks import check_indices
from spconv.pytorch._sparse.entries import ImplicitGemmIndiceData, IndiceData, entries_on
from spconv.pytorch._sparse.recomputation import note_assignment
from spconv.pytorch._sparse.sites import Coordinates, SiteSet
from spconv.pytorch._sparse.window import Window, expand_nd

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["ConvAlgo", "ImplicitGemmIndiceData", "IndiceData", "SparseConvTensor", "expand_nd", "scatter_nd"]

_Number = float  # within the class, `float` is a method


_ADDITIONS = (Tensor.add, Tensor.add_, operator.add, operator.iadd)


def _check_sparse(taker: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, SparseConvTensor):
            raise TypeError(f"{taker} takes a SparseConvTensor, got {type(value).__name__}")


def _check_features(taker: str, *values: SparseConvTensor) -> None:
    """`replace_feature` takes any tensor, so operations that work by channel must look."""
    _check_sparse(taker, *values)
    for x in values:
        if x._features.dim() != 2:
            raise ValueError(f"features must be [rows, channels] for {taker}, not {list(x._features.shape)}")


def _integers(values: Iterable[Any]) -> list[int]:
    if is_dynamo_compiling() and not isinstance(values, Tensor):
        return [symbolic().size(v) for v in values]
    return [int(v) for v in (values.tolist() if isinstance(values, Tensor) else values)]


def _check_range(name: str, values: Tensor, low: int, high: int) -> None:
    """On CUDA, indexing answers a value out of range with an assertion that ends the context."""
    if not is_traced() and (wrong := (values < low) | (values >= high)).any():
        raise ValueError(f"{name} is {int(values[wrong][0])}, outside [{low}, {high})")


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of the given shape with `updates` written at `indices` [..., n], which address the first n axes."""
    out = updates.new_zeros(tuple(shape))
    axes = indices.shape[-1]
    columns = indices.reshape(-1, axes).long().unbind(1)
    for axis, (column, size) in enumerate(zip(columns, out.shape, strict=False)):
        _check_range(f"an index on axis {axis}", column, 0, size)
    out[columns] = updates.reshape(indices.shape[:-1].numel(), *out.shape[axes:])
    return out


class _TracedProperty(property):
    """torch.compile passes over a plain property's setter and stores an attribute, but it traces a Python `__set__`."""

    fget: Any = None

    def __init__(self, plain: property, read: Callable[[Any], Any] | None = None) -> None:
        """Python reads through a subclass of `property` more slowly, unless the getter is native, as `read` is."""
        super().__init__(read or plain.fget, plain.fset)
        vars(self).update(fget=plain.fget, getter=plain.getter, setter=plain.setter)  # for the compiler and subclasses
        self.__doc__ = plain.__doc__  # not that of `read`

    def __set__(self, owner: Any, value: Any) -> None:
        self.fset(owner, value)  # type: ignore[misc]


class _OfFeatures:
    """The features' attribute of the same name. Unlike a property, it gives way to one that a program assigns."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, x: Any, owner: Any = None) -> Any:
        if x is None and owner is not SparseConvTensor:  # a dataclass would take this for its field's default
            raise AttributeError(self._name)
        return self if x is None else self._read(x)

    def _read(self, x: Any) -> Any:
        return getattr(x._features, self._name)


class _NotATensor(_OfFeatures):
    """`dim` is the first thing that PyTorch's norms ask of their input."""

    def _read(self, x: Any) -> Any:
        raise AttributeError(
            "a SparseConvTensor has no attribute 'dim': a plain layer takes x.features, or a place in a "
            "SparseSequential. In the place of checkpoint_sequential, checkpoint slices of a SparseSequential; in the "
            "place of nn.SyncBatchNorm.convert_sync_batchnorm, use that of SparseSyncBatchNorm"
        )


class SparseConvTensor:
    """Features on the active sites of a batch of grids.

    Args:
        features: [rows, channels].
        indices: int32 or int64 [rows, 1 + ndim]: the sample, then the axes of `spatial_shape`. Rows may come in any
            order. A coordinate outside the grid is an error, raised by the first layer that meets it.
        spatial_shape: the size of each of 1 to 4 axes.
        batch_size: the number of samples.
        indice_dict: rulebooks by `indice_key`, from a tensor that this one continues.
        force_algo: overrides the `algo` of the layers that this tensor and its descendants pass through.

    The other arguments are carried along for code written against spconv 2.x, and change nothing.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        assert x.replace_feature(x.features.relu()).dense().shape == (1, 4, 8, 8, 8)
    """

    # Rarely set, so they stay out of the instance, which every layer copies.
    grid: Tensor | None = None
    voxel_num: Tensor | None = None
    benchmark: bool = False
    force_algo: ConvAlgo | None = None
    thrust_allocator: Any = None
    int8_scale: Any = None
    _timer: Any = None

    device, dtype, is_quantized = _OfFeatures(), _OfFeatures(), _OfFeatures()
    dim = _NotATensor()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        mixins = cls.__mro__[cls.__mro__.index(SparseConvTensor) + 1 :]
        for name, default in vars(SparseConvTensor).items():  # these stand in only where a program has no such name
            if isinstance(default, _OfFeatures) and inspect.getattr_static(cls, name) is default:
                for mixin in reversed(mixins):
                    if name in vars(mixin):
                        setattr(cls, name, vars(mixin)[name])
        open_to_tools(cls)

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if not isinstance(features, Tensor):
            raise TypeError(f"features must be a tensor, got {type(features).__name__}")
        if features.dim() != 2:
            raise ValueError(f"features must be [rows, channels], got {list(features.shape)}")
        check_indices(indices)
        shape = _integers(spatial_shape)
        if indices.shape[1] != 1 + len(shape):
            raise ValueError(
                f"indices must be [rows, {1 + len(shape)}] for spatial_shape {shape}, got {list(indices.shape)}"
            )
        self._features = features
        self._coordinates = Coordinates(indices)
        self._shape = shape
        if type(batch_size) is not int or is_dynamo_compiling():
            batch_size = symbolic().batch_size(batch_size) if is_traced() else int(batch_size)
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self.batch_size = batch_size
        self.indice_dict: dict[Any, Any] = {} if indice_dict is None else indice_dict
        if grid is not None:
            self.grid = grid
        if voxel_num is not None:
            self.voxel_num = voxel_num
        if benchmark:
            self.benchmark = benchmark
        if force_algo is not None:
            self.force_algo = force_algo

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """The sites of a channels-last [batch, *spatial, channels] tensor at which any channel is not zero."""
        if x.dim() < 3:
            raise ValueError(f"expected [batch, *spatial, channels], got {list(x.shape)}")
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.int().contiguous(), x.shape[1:-1], len(x))

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        raise ValueError("features cannot be assigned in the 2.x API; use x = x.replace_feature(features)")

    @property
    def indices(self) -> Tensor:
        indices = self._coordinates.indices
        if indices is None:
            return symbolic().indices(self._coordinates) if is_dynamo_compiling() else self._coordinates.tensor()
        return indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        check_indices(indices)
        note_assignment(self, "indices")
        self._coordinates = Coordinates(indices)

    @property
    def spatial_shape(self) -> list[int]:
        return self._shape

    @spatial_shape.setter
    def spatial_shape(self, spatial_shape: Iterable[int]) -> None:
        self._shape = _integers(spatial_shape)

    if not TYPE_CHECKING:
        features = _TracedProperty(features, _C.read_features)
        indices = _TracedProperty(indices)
        spatial_shape = _TracedProperty(spatial_shape, operator.attrgetter("_shape"))

    @property
    def spatial_size(self) -> int:
        """The number of cells in one sample."""
        return math.prod(self._shape)

    @cached_property
    def benchmark_record(self) -> dict[str, Any]:
        return {}

    def find_indice_pair(self, key: Hashable) -> Any:
        """The entry stored under an `indice_key`, or None."""
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """A contiguous [batch, channels, *spatial] or [batch, *spatial, channels] tensor, zero at inactive sites."""
        return current().layer(None, _densify, self, channels_first)

    def replace_feature(self, feature: Tensor) -> Self:
        """A new tensor with these features, and the same `indices` and `indice_dict` objects."""
        if is_dynamo_compiling():
            return symbolic().replace_feature(self, feature)
        return _C.with_features(self, feature)

    def shadow_copy(self) -> Self:
        """A new tensor with the same `features`, `indices` and `indice_dict` objects."""
        return self.replace_feature(self.features)

    def clone(self) -> Self:
        """A copy that shares nothing editable. Gradients flow back to this tensor."""
        out = self.replace_feature(self.features.clone())
        out._coordinates = self._coordinates.clone()
        out.indice_dict = self.indice_dict.copy()
        return out

    def detach(self) -> Self:
        return self.replace_feature(self.features.detach())

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Takes the arguments of `Tensor.to`. The dtype applies to the features; sites and rulebooks follow them."""
        return self._holding(self.features.to(*args, **kwargs), kwargs.get("non_blocking", False))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None, non_blocking: bool = False) -> Self:
        return self._holding(self.features.cuda(device, non_blocking), non_blocking)

    def half(self) -> Self:
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        return self.to(torch.bfloat16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def double(self) -> Self:
        return self.to(torch.float64)

    def pin_memory(self) -> Self:
        """With features and indices in pinned memory. A `DataLoader` with `pin_memory=True` calls it."""
        out = self.replace_feature(self.features.pin_memory())
        out.indices = self.indices.pin_memory()
        return out

    def _holding(self, features: Tensor, non_blocking: bool) -> Self:
        """With these features, and everything else on their device."""
        out, device = self.replace_feature(features), features.device
        if device != self._features.device:
            out.indices = self.indices.to(device, non_blocking=non_blocking and features.is_cuda)
            out.indice_dict = entries_on(device, self.indice_dict)
        return out

    def select_by_index(self, valid_indices: Tensor) -> Self:
        """The rows that an index tensor or a mask picks. Rulebooks are left behind, since they describe other rows."""
        if isinstance(valid_indices, Tensor) and valid_indices.dtype in (torch.int32, torch.int64):
            rows = self._features.shape[0]
            _check_range("a selected row", valid_indices.long(), -rows, rows)
        out = self.replace_feature(self.features[valid_indices])
        out.indices = self.indices[valid_indices]
        out.indice_dict = {}
        return out

    def minus(self) -> Self:
        return self.replace_feature(-self.features)

    def __add__(self, other: SparseConvTensor | Tensor | _Number) -> Self:
        return self.replace_feature(self.features + self._addend(other))

    __radd__ = __add__

    def __iadd__(self, other: SparseConvTensor | Tensor | _Number) -> Self:
        # Not in place: other sparse tensors, and autograd, may hold the same features.
        self._features = self.features + self._addend(other)
        return self

    @TorchFunction  # type: ignore[arg-type]
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """torch.compile traces an operator between a tensor and another object only if that object has this method."""
        if is_dynamo_compiling() and func in _ADDITIONS and len(args) == 2 and not kwargs:
            first, second = args
            if isinstance(first, SparseConvTensor):
                return symbolic().add_plain(first, second)
            return second.__add__(first) if func is Tensor.add_ else symbolic().add_plain(second, first)
        return NotImplemented

    def __setstate__(self, state: Any) -> None:
        register_pytree(type(self))
        own, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(own)
        for name, value in slots.items():
            setattr(self, name, value)

    def __copy__(self) -> Self:
        return self.shadow_copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        out = memo[id(self)] = object.__new__(type(self))
        state = self.__dict__.copy()
        out._coordinates = state.pop("_coordinates").clone()
        if not self._features.is_leaf:  # which PyTorch would refuse to copy
            out._features = state.pop("_features").detach().clone().requires_grad_()
        out.__dict__.update({name: copy.deepcopy(value, memo) for name, value in state.items()})
        return out

    def __dir__(self) -> Iterable[str]:
        """Frameworks look for `replace_feature` here, and the compiler cannot trace `object.__dir__`."""
        if is_dynamo_compiling():
            return symbolic().attribute_names(self)
        return object.__dir__(self)

    def __repr__(self) -> str:
        features = self._features
        return (
            f"SparseConvTensor(features={list(features.shape)}, spatial_shape={self._shape}, "
            f"batch_size={self.batch_size}, dtype={features.dtype}, device={features.device})"
        )

    def _sites(self) -> tuple[Coordinates, SiteSet]:
        return current().snapshot(self)

    def _move_to(self, sites: SiteSet) -> None:
        self._coordinates = Coordinates(None, sites)
        self._shape = sites.shape[:]

    def _has_sites_of(self, other: SparseConvTensor) -> bool:
        """True if both have the same sites in the same order. Waits for the device only if their origins differ."""
        if self._shape != other._shape or self.batch_size != other.batch_size:
            return False
        if self._coordinates is other._coordinates:
            return True
        sites = self._coordinates.unedited_sites()
        if sites is not None and sites is other._coordinates.unedited_sites():
            return True
        return torch.equal(self.indices, other.indices.to(self.indices))

    def _addend(self, other: SparseConvTensor | Tensor | _Number) -> Tensor | _Number:
        if not isinstance(other, SparseConvTensor):
            return other
        if is_traced():
            return symbolic().addend(self, other)
        if not self._has_sites_of(other):
            raise ValueError(
                f"+ needs the same sites in the same order, and those of {self} and {other} differ; "
                "spconv.pytorch.functional.sparse_add takes any"
            )
        return other.features


def _densify(backend: Backend, x: SparseConvTensor, channels_first: bool) -> Tensor:
    features, sites = x._features, backend.snapshot(x)[1]
    if (
        not sites.is_traced
        and math.prod((*sites.shape, *features.shape[1:], sites.batch_size, features.itemsize)) >= 2**63
    ):
        raise ValueError(f"dense() of {x} would take 2^63 bytes or more")
    return backend.run(Densify(features, sites, channels_first))


open_to_tools(SparseConvTensor)
register_pytree(SparseConvTensor, "spconv.pytorch.SparseConvTensor")

# So that torch.load opens a sparse tensor with weights_only=True, its default from PyTorch 2.6. None of these runs
# anything until a layer reads it, and that checks it like any other input.
torch.serialization.add_safe_globals(
    [SparseConvTensor, Coordinates, IndiceData, ImplicitGemmIndiceData, Window, ConvAlgo]
)
if torch.__version__ >= (2, 6):  # type: ignore[operator]
    _STORED_NAMES = {
        Window: "_window._interned",
        IndiceData: "_entries.IndiceData",
        ImplicitGemmIndiceData: "_entries.ImplicitGemmIndiceData",
    }
    torch.serialization.add_safe_globals([(kind, f"spconv.pytorch.{name}") for kind, name in _STORED_NAMES.items()])
