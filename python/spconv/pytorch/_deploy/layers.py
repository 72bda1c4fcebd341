"""A graph's steps as ordinary layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch import conv, pool
from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.assembly import sites_of
from spconv.pytorch._deploy.graph import Node
from spconv.pytorch._layers import int8
from spconv.pytorch._layers.folding import calls_may_be_skipped, epilogue_at, takes_epilogue
from spconv.pytorch._sparse.window import TRANSPOSED, Window
from spconv.pytorch._toolbox import levels, unpool
from spconv.pytorch._torch_compat import is_plain
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule, SparseSequential, ToDense

_POOLS = {"max_pool": "SparseMaxPool", "average_pool": "SparseAvgPool", "sum_pool": "SparseSumPool"}
_GLOBAL_POOLS = {"max": pool.SparseGlobalMaxPool, "mean": pool.SparseGlobalAvgPool, "sum": pool.SparseGlobalSumPool}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
}


class Bias(nn.Module):
    def __init__(self, bias: nn.Parameter) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, features: Tensor) -> Tensor:
        return features + self.bias


class Residual(SparseModule):
    def __init__(self, branch: SparseSequential, relu: bool) -> None:
        super().__init__()
        self.branch, self.relu = branch, relu

    def forward(self, x: SparseConvTensor, residual: SparseConvTensor) -> Any:
        """One kernel where the C++ runtime has one, so that both round alike."""
        modules: list[Any] = [*self.branch, None]
        first = modules[0]
        is_plain_call = first is not None and is_plain(first) and is_plain(self.branch) and calls_may_be_skipped()
        if is_plain_call and takes_epilogue(first):
            norm, relu, end = epilogue_at(modules, 1, is_plain)
            if not relu and modules[end] is None:
                return first._forward(x, None, norm, self.relu, residual.features)
        y = self.branch(x)
        features = y.features + residual.features
        return y.replace_feature(torch.relu(features) if self.relu else features)


class Concatenate(SparseModule):
    def forward(self, *parts: SparseConvTensor) -> SparseConvTensor:
        return parts[0].replace_feature(torch.cat([part.features for part in parts], 1))


class Join(SparseModule):
    def __init__(self, scales: list[int]) -> None:
        super().__init__()
        self.join = levels.JoinLevels(scales)

    def forward(self, *parts: SparseConvTensor) -> Any:
        return self.join(parts)


class MaxUnpool(SparseModule):
    """The file names the features that were pooled, but need not hold the pool, so this one has its own."""

    def __init__(self, pooling: nn.Module, unpooling: nn.Module) -> None:
        super().__init__()
        self.pool, self.unpool = pooling, unpooling

    def forward(self, x: SparseConvTensor, pooled: SparseConvTensor) -> Any:
        return self.unpool(self.pool(pooled).replace_feature(x.features))


class SumChannels(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, features: Tensor) -> Tensor:
        return features.reshape(len(features), self.channels, features.shape[1] // self.channels).sum(2)


class ChannelsLast(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense(channels_first=False)


class Reshape(nn.Module):
    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.shape = shape

    def extra_repr(self) -> str:
        return str(self.shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


class Permute(nn.Module):
    def __init__(self, axes: list[int]) -> None:
        super().__init__()
        self.axes = axes

    def extra_repr(self) -> str:
        return str(self.axes)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes).contiguous()


class OneTapConvolution(conv.SparseConvolution):
    """Sorts and merges its input's rows, as any layer that creates sites does. A pointwise layer would keep them."""

    def _keeps_sites(self) -> bool:
        return False


def _with_window(layer: Any, window: Window) -> Any:
    """No constructor takes every window that a file can give its kind of layer."""
    layer.subm, layer.transposed = window.is_submanifold, window.kind == TRANSPOSED
    layer.stride, layer.padding, layer.dilation, layer.output_padding = window[2:]
    return layer


def _pool(step: graph.Pool, key: str | None) -> nn.Module:
    window = step.rulebook.window
    options = {"floor_at_zero": step.floor_at_zero} if step.op == "max_pool" else {}
    kind = getattr(pool, f"{_POOLS[step.op]}{len(window.kernel)}d")
    layer: nn.Module = _with_window(kind(window.kernel, indice_key=key, **options), window)
    return layer


def _unpool(step: graph.Unpool, key: str | None) -> nn.Module:
    kernel, is_max = step.rulebook.window.kernel, step.op == "max_unpool"
    key = "pool" if is_max else key
    layer: nn.Module = getattr(unpool, f"Sparse{'Max' if is_max else 'Avg'}Unpool{len(kernel)}d")(kernel, key)
    return MaxUnpool(_pool(graph.Pool("max_pool", step.rulebook), key), layer) if is_max else layer


def keeps_axes(node: Node) -> bool:
    """True for the result of dense() in its own shape."""
    if not isinstance(node.step, graph.Dense):
        return False
    sites, channels = sites_of(node.inputs[0]), node.inputs[0].shape[1]
    axes = [*sites.shape, channels] if node.step.channels_last else [channels, *sites.shape]
    return node.shape == (sites.batch_size, *axes)


class Layers:
    """Steps that share a tensor share what is made of it, so a small file cannot ask for much memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._made: dict[Hashable, tuple[Tensor | None, Any]] = {}

    def of(self, node: Node, key: str | None) -> nn.Module:
        """A module that takes `node.reads()`. It stores its rulebook under the key, or undoes the one that did."""
        match step := node.step:
            case graph.Convolution():
                return self._with_epilogue([self._convolution(step, key)], step.epilogue, node.shape[1])
            case graph.Epilogue():
                first = [] if step.bias is None else [Bias(self._parameter(step.bias, self._dtype))]
                return self._with_epilogue(first, step, node.shape[1])
            case graph.Pool():
                return _pool(step, key)
            case graph.Unpool():
                return _unpool(step, key)
            case graph.Concatenate():
                return Concatenate() if node.scale is None else int8.Int8Concatenate()
            case graph.Dense():
                reshape = [] if keeps_axes(node) else [Reshape(step.shape)]
                return SparseSequential(ChannelsLast() if step.channels_last else ToDense(), *reshape)
            case graph.GlobalPool():
                return SparseSequential(_GLOBAL_POOLS[step.reduce](), Reshape(step.shape))
            case graph.Permute():
                return nn.Sequential(Reshape(step.view), Permute(step.axes), Reshape(step.shape))
            case graph.JoinLevels():
                return Join(step.rulebook.scales)
            case graph.Activation():
                return SparseSequential(
                    _ACTIVATIONS[step.function]() if step.slope is None else nn.LeakyReLU(step.slope)
                )
            case graph.LayerNorm():
                norm = nn.LayerNorm(node.shape[1], step.epsilon, elementwise_affine=False)
                for name, vector in ("weight", step.scale), ("bias", step.shift):
                    setattr(norm, name, None if vector is None else self._parameter(vector, self._dtype))
                return SparseSequential(norm)
            case graph.SumChannels():
                return SparseSequential(SumChannels(step.channels))
            case graph.Quantize():
                return int8.Quantize(step.scale)
            case graph.Dequantize():
                return int8.Dequantize(node.inputs[0].scale, self._dtype)
            case graph.Int8Convolution():
                weight = self._once(step.weight, "int8", lambda: int8.PackedWeight(step.weight))
                return int8.Int8Conv(self._settings(node, step, key), weight, step.weight_scale, step.bias)
        raise AssertionError(step)

    def _settings(self, node: Node, step: graph.Int8Convolution, key: str | None) -> int8.Settings:
        scales = node.inputs[0].scale, None if step.residual is None else step.residual.scale, step.output_scale
        return int8.Settings(step.rulebook.window, step.inverse, key, step.relu, scales, self._dtype)

    def _once(self, source: Tensor | None, form: Hashable, make: Callable[[], Any]) -> Any:
        """The source is kept, or a later tensor could get its id."""
        if (key := (id(source), form)) not in self._made:
            self._made[key] = source, make()
        return self._made[key][1]

    def _parameter(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        return self._once(tensor, dtype, lambda: nn.Parameter(tensor.to(dtype).contiguous()))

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
        layer.weight = self._once(weight, (as_matrix, shape), lambda: nn.Parameter(stored.reshape(shape).contiguous()))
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
                return vector.float()
            return self._once(None, (absent, channels), lambda: torch.full([channels], absent, dtype=torch.float32))

        variance, epsilon = given(e.variance, 1.0), e.epsilon or 0.0
        if epsilon < (least := torch.finfo(torch.float32).tiny):  # which PyTorch would refuse
            variance, epsilon = self._once(variance, epsilon, lambda: variance + epsilon), least
        affine = e.scale is not None or e.shift is not None
        norm = nn.BatchNorm1d(channels, epsilon, affine=affine, device="meta")
        norm.running_mean, norm.running_var = given(e.mean, 0.0), variance
        norm.num_batches_tracked = torch.tensor(0)
        if affine:
            norm.weight = self._parameter(given(e.scale, 1.0), torch.float32)
            norm.bias = self._parameter(given(e.shift, 0.0), torch.float32)
        return norm
