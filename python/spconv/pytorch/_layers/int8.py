"""The layers of an int8 network, which `to_int8` and `load` build. Saved models name these classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from spconv._native import _C
from spconv.pytorch._layers.windowed import WindowedLayer
from spconv.pytorch._ops import int8
from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._sparse.sites import Route
from spconv.pytorch._sparse.window import TRANSPOSED, Window
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule


class Scaled(SparseModule):
    """A layer with the scales of the features that it reads and writes. None stands for features that are not int8.

    The scales are numbers, since a launch takes them by value. `half()` and its like change `_like` alone, which has
    the dtype of the features that are not int8.
    """

    _compiles: ClassVar[bool] = False
    scales: tuple[Any, ...]
    _like: Tensor

    def _set(self, scales: tuple[float | None, ...], dtype: torch.dtype | None) -> None:
        self.scales = scales
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([scale or 0 for scale in self.scales], dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        scales = tuple(scale or None for scale in state.tolist())
        if [scale is None for scale in scales] != [scale is None for scale in self.scales]:
            raise ValueError("the state_dict is of an int8 model in which other features are int8")
        self.scales = scales

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if tensor is self._like or changed.dtype is tensor.dtype else tensor.to(changed.device)

        return super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]


class Quantize(Scaled):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self._set((scale,), None)

    def extra_repr(self) -> str:
        return f"scale={self.scales[0]:.4g}"

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return current().layer(self, self._run, x)

    def _run(self, backend: Backend, x: SparseConvTensor) -> SparseConvTensor:
        return x.replace_feature(backend.run(int8.Quantize(x._features, backend.snapshot(x)[1], self.scales[0])))


class Dequantize(Scaled):
    def __init__(self, scale: float | None, dtype: torch.dtype) -> None:
        super().__init__()
        self._set((scale,), dtype)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return current().layer(self, self._run, x)

    def _run(self, backend: Backend, x: SparseConvTensor) -> SparseConvTensor:
        sites = backend.snapshot(x)[1]
        return x.replace_feature(backend.run(int8.Dequantize(x._features, sites, self.scales[0], self._like)))


class Int8Concatenate(SparseModule):
    _compiles: ClassVar[bool] = False

    def forward(self, *parts: SparseConvTensor) -> SparseConvTensor:
        return current().layer(self, self._run, *parts)

    def _run(self, backend: Backend, x: SparseConvTensor, *others: SparseConvTensor) -> SparseConvTensor:
        operation = int8.Int8Concatenate(x._features, backend.snapshot(x)[1], [part._features for part in others])
        return x.replace_feature(backend.run(operation))


class PackedWeight(nn.Module):
    """An int8 weight in the kernels' layout. That may change, so whatever is stored has [out, taps, in]."""

    packed: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.shape = tuple(weight.shape)
        self.register_buffer("packed", _C.int8_pack(weight), persistent=False)

    def extra_repr(self) -> str:
        return str(list(self.shape))

    def get_extra_state(self) -> Tensor:
        return _C.int8_unpack(self.packed)

    def set_extra_state(self, state: Tensor) -> None:
        if state.shape != self.shape or state.dtype is not torch.int8:
            raise ValueError(f"the weight must be int8 {list(self.shape)}, not {state.dtype} {list(state.shape)}")
        self.packed = _C.int8_pack(state.to(self.packed.device))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedWeight, (self.get_extra_state(),)


class Settings(NamedTuple):
    """All of an int8 convolution but its tensors."""

    window: Window
    inverse: bool
    key: Any
    relu: bool
    scales: tuple[float | None, ...]  # of the input, the residual and the result
    dtype: torch.dtype


class Int8ConvBase(WindowedLayer, Scaled):
    """relu(convolution + bias + residual), of any kind. Even a pointwise one takes a rulebook."""

    _compiles: ClassVar[bool] = False
    weight: Any
    bias: Tensor | None

    def __init__(self, settings: Settings) -> None:
        kind, kernel, stride, padding, dilation, output_padding = window = settings.window
        sizes = len(kernel), kernel, stride, padding, dilation
        kinds: dict[str, Any] = {
            "subm": window.is_submanifold,
            "transposed": kind == TRANSPOSED,
            "inverse": settings.inverse,
        }
        super().__init__(*sizes, settings.key, None, False, None, output_padding=output_padding, **kinds)
        self.relu = settings.relu
        self._set(settings.scales, settings.dtype)

    def extra_repr(self) -> str:
        scales = ", ".join("None" if scale is None else f"{scale:.4g}" for scale in self.scales)
        return f"{super().extra_repr()}, relu={self.relu}, scales=({scales})"

    def forward(self, x: SparseConvTensor, residual: SparseConvTensor | None = None) -> SparseConvTensor:
        return current().layer(self, self._run, x, None if residual is None else residual._features)

    def _run(self, backend: Backend, x: SparseConvTensor, residual: Tensor | None) -> SparseConvTensor:
        out, route = self._route(backend, x, self._plan_for(x))
        out._features = self._convolve(backend, route, x._features, residual)
        return out

    def _convolve(self, backend: Backend, route: Route, features: Tensor, residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _operation(
        self, route: Route, features: Tensor, residual: Tensor | None, packed: Tensor, weight_scale: Tensor
    ) -> int8.Int8Convolve:
        (input_scale, residual_scale, output_scale), like = self.scales, self._like
        if residual is not None and residual_scale is None and residual.dtype is not like.dtype:  # under autocast
            residual = residual.to(like.dtype)
        epilogue = residual, residual_scale, self.relu, output_scale, like
        return int8.Int8Convolve(features, input_scale, packed, weight_scale, self.bias, route, self.inverse, *epilogue)


class Int8Conv(Int8ConvBase):
    weight_scale: Tensor

    def __init__(self, settings: Settings, weight: PackedWeight, weight_scale: Tensor, bias: Tensor | None) -> None:
        super().__init__(settings)
        self.weight = weight
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("bias", bias)

    def _convolve(self, backend: Backend, route: Route, features: Tensor, residual: Tensor | None) -> Tensor:
        return backend.run(self._operation(route, features, residual, self.weight.packed, self.weight_scale))
