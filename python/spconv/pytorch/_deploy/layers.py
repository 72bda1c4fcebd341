"""A graph's steps as ordinary layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch import conv, pool
from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.graph import Node
from spconv.pytorch._sparse.window import TRANSPOSED, Window
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule, SparseSequential

_POOLS = {"max_pool": "SparseMaxPool", "average_pool": "SparseAvgPool", "sum_pool": "SparseSumPool"}


class Bias(nn.Module):
    def __init__(self, bias: nn.Parameter) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, features: Tensor) -> Tensor:
        return features + self.bias


class Residual(SparseModule):
    def __init__(self, branch: nn.Module, relu: bool) -> None:
        super().__init__()
        self.branch, self.relu = branch, relu

    def forward(self, x: SparseConvTensor, residual: SparseConvTensor) -> SparseConvTensor:
        y: SparseConvTensor = self.branch(x)
        features = y.features + residual.features
        return y.replace_feature(torch.relu(features) if self.relu else features)


class Concatenate(SparseModule):
    def forward(self, *parts: SparseConvTensor) -> SparseConvTensor:
        return parts[0].replace_feature(torch.cat([part.features for part in parts], 1))


class Dense(SparseModule):
    def __init__(self, channels_last: bool, shape: list[int]) -> None:
        super().__init__()
        self.channels_last, self.shape = channels_last, shape

    def extra_repr(self) -> str:
        return f"channels_last={self.channels_last}, shape={self.shape}"

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense(not self.channels_last).view(self.shape)


class OneTapConvolution(conv.SparseConvolution):
    """Sorts and merges its input's rows, as any layer that creates sites does. A pointwise layer would keep them."""

    def _keeps_sites(self) -> bool:
        return False


def _with_window(layer: Any, window: Window) -> Any:
    """No constructor takes every window that a file can give its kind of layer."""
    layer.subm, layer.transposed = window.is_submanifold, window.kind == TRANSPOSED
    layer.stride, layer.padding, layer.dilation, layer.output_padding = window[2:]
    return layer


class Layers:
    """Steps that share a tensor share what is made of it, so a small file cannot ask for much memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._made: dict[Hashable, Any] = {}

    def of(self, node: Node, key: str | None) -> nn.Module:
        """A module that takes `node.reads()`. It stores its rulebook under the key, or undoes the one that did."""
        match step := node.step:
            case graph.Convolution():
                return self._with_epilogue([self._convolution(step, key)], step.epilogue, node.shape[1])
            case graph.Epilogue():
                first = [] if step.bias is None else [Bias(self._parameter(step.bias, self._dtype))]
                return self._with_epilogue(first, step, node.shape[1])
            case graph.Pool():
                window = step.rulebook.window
                options = {"floor_at_zero": step.floor_at_zero} if step.op == "max_pool" else {}
                kind = getattr(pool, f"{_POOLS[step.op]}{len(window.kernel)}d")
                layer: nn.Module = _with_window(kind(window.kernel, indice_key=key, **options), window)
                return layer
            case graph.Concatenate():
                return Concatenate()
            case graph.Dense():
                return Dense(step.channels_last, step.shape)
        raise AssertionError(step)

    def _once(self, key: Hashable, make: Callable[[], Tensor]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _parameter(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        return self._once((id(tensor), dtype), lambda: nn.Parameter(tensor.to(dtype)))

    def _convolution(self, step: graph.Convolution, key: str | None) -> nn.Module:
        window, weight = step.rulebook.window, step.weight
        ndim, has_bias = len(window.kernel), step.epilogue.bias is not None
        sizes = weight.shape[2] * step.groups, step.channels, window.kernel
        options: dict[str, Any] = {"groups": step.groups, "bias": has_bias, "indice_key": key}
        layer: Any
        with torch.device("meta"):
            if step.inverse:
                layer = conv.SparseConvolution(ndim, *sizes, inverse=True, **options)
            elif window.is_submanifold:
                layer = getattr(conv, f"SubMConv{ndim}d")(*sizes, dilation=window.dilation, **options)
            elif {*window.kernel, *window.stride} == {1} and not any(window.padding):
                layer = _with_window(OneTapConvolution(ndim, *sizes, **options), window)
            else:
                kind = getattr(conv, f"SparseConv{'Transpose' if window.kind == TRANSPOSED else ''}{ndim}d")
                layer = _with_window(kind(*sizes, window.stride, window.padding, **options), window)
        as_matrix, shape = layer._current_plan().reads_weight_as_matrix, layer.weight.shape
        stored = weight.permute(2, 1, 0) if as_matrix else weight
        layer.weight = self._once(
            (id(weight), as_matrix, shape), lambda: nn.Parameter(stored.reshape(shape).contiguous())
        )
        if step.epilogue.bias is not None:
            layer.bias = self._parameter(step.epilogue.bias, self._dtype)
        result: nn.Module = layer
        return result

    def _with_epilogue(self, first: list[Any], epilogue: graph.Epilogue, channels: int) -> nn.Module:
        """The bias is in `first`."""
        vectors = epilogue.mean, epilogue.variance, epilogue.scale, epilogue.shift
        layers = first if all(vector is None for vector in vectors) else [*first, self._norm(epilogue, channels)]
        if epilogue.residual is not None:
            return Residual(SparseSequential(*layers), epilogue.relu)
        return SparseSequential(*layers, *([nn.ReLU()] if epilogue.relu else []))

    def _norm(self, e: graph.Epilogue, channels: int) -> nn.Module:
        """It stays in fp32, as in the file."""

        def given(vector: Tensor | None, absent: float) -> Any:
            if vector is not None:
                return vector
            return self._once((absent, channels), lambda: torch.full([channels], absent, dtype=torch.float32))

        variance, epsilon = given(e.variance, 1.0), e.epsilon or 0.0
        if epsilon < (least := torch.finfo(torch.float32).tiny):  # which PyTorch would refuse
            variance, epsilon = self._once((id(variance), epsilon), lambda: variance + epsilon), least
        affine = e.scale is not None or e.shift is not None
        norm = nn.BatchNorm1d(channels, epsilon, affine=affine, device="meta")
        norm.running_mean, norm.running_var = given(e.mean, 0.0), variance
        norm.num_batches_tracked = torch.tensor(0)
        if affine:
            norm.weight = self._parameter(given(e.scale, 1.0), torch.float32)
            norm.bias = self._parameter(given(e.shift, 0.0), torch.float32)
        return norm
