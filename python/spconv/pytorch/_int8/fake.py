"""Layers for fine-tuning. Their values come from the int8 kernels, and their gradients pass straight through rounding.

Between them, int8 features travel as fp32 that holds the integers. Saved models name these classes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spconv import constants
from spconv._native import _C
from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.graph import Node
from spconv.pytorch._deploy.layers import Concatenate, Layers
from spconv.pytorch._layers import int8
from spconv.pytorch._ops.backend import Backend
from spconv.pytorch._ops.int8 import LARGEST, rounded_weight
from spconv.pytorch._ops.operations import Convolve
from spconv.pytorch._sparse.sites import Route
from spconv.pytorch.core import SparseConvTensor


class _StraightThrough(torch.autograd.Function):
    """Has the second argument's value, and the first one's gradient."""

    @staticmethod
    def forward(ctx: Any, smooth: Tensor, rounded: Tensor) -> Tensor:
        return rounded.to(smooth.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _through(smooth: Tensor, rounded: Tensor) -> Tensor:
    result: Tensor = _StraightThrough.apply(smooth, rounded)  # type: ignore[no-untyped-call]
    return result


def _in_steps(values: Tensor, scale: float) -> Tensor:
    """What is clamped gets no gradient."""
    return (values.float() / scale).clamp(-LARGEST, LARGEST)


class FakeQuantize(int8.Quantize):
    def _run(self, backend: Backend, x: SparseConvTensor) -> SparseConvTensor:
        if backend.snapshot(x)[1].is_padded:  # every path to the other fake layers leads through this one
            raise ValueError("a model from to_int8(fake=True) is for training. Call to_int8 on it to get the real one")
        rounded = super()._run(backend, x.detach()).features
        return x.replace_feature(_through(_in_steps(x.features, self.scales[0]), rounded))

    def real(self) -> nn.Module:
        return int8.Quantize(self.scales[0])


class FakeConcatenate(Concatenate):
    def real(self) -> nn.Module:
        return int8.Int8Concatenate()


class FakeInt8Conv(int8.Int8ConvBase):
    """`weight` [out, taps, in] and `bias` are fp32, and hold the norm. Each call rounds the weight anew."""

    bias: nn.Parameter

    def __init__(self, settings: int8.Settings, weight: Tensor, bias: Tensor) -> None:
        super().__init__(settings)
        self.weight, self.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)

    def real(self) -> nn.Module:
        window, dtype = self._current_plan().window, self._like.dtype
        settings = int8.Settings(window, self.inverse, self.indice_key, self.relu, self.scales, dtype)
        if not (self.weight.isfinite().all() and self.bias.isfinite().all()):
            raise ValueError("fine-tuning has left a weight or a bias that is not finite")
        weight, weight_scale = rounded_weight(self.weight.detach())
        return int8.Int8Conv(settings, int8.PackedWeight(weight), weight_scale, self.bias.detach()).to(weight.device)

    def _convolve(self, backend: Backend, route: Route, features: Tensor, residual: Tensor | None) -> Tensor:
        input_scale, residual_scale, output_scale = self.scales
        with torch.no_grad():
            weight, weight_scale = rounded_weight(self.weight)
            addend = residual if residual is None or residual_scale is None else residual.to(torch.int8)
            exact = backend.run(
                self._operation(route, features.to(torch.int8), addend, _C.int8_pack(weight), weight_scale)
            )
        if not torch.is_grad_enabled():
            return exact if output_scale is None else exact.float()

        weight = _through(self.weight, weight * weight_scale[:, None, None])
        flags = self.inverse, False, constants.SPCONV_ALLOW_TF32, False
        y = backend.run(Convolve(features * input_scale, weight, self.bias, route, *flags, 1, None))
        y = y if residual is None else y + residual * (residual_scale or 1)
        y = y.relu() if self.relu else y
        return _through(y.to(exact.dtype) if output_scale is None else _in_steps(y, output_scale), exact)


FAKES = FakeQuantize, FakeConcatenate, FakeInt8Conv


class FakeLayers(Layers):
    def __init__(self, dtype: torch.dtype, weights: Mapping[Node, Tensor]) -> None:
        """`weights` are those of the int8 convolutions before rounding."""
        super().__init__(dtype)
        self._weights = weights

    def of(self, node: Node, key: str | None) -> nn.Module:
        match step := node.step:
            case graph.Quantize():
                return FakeQuantize(step.scale)
            case graph.Concatenate() if node.scale is not None:
                return FakeConcatenate()
            case graph.Int8Convolution(bias=Tensor() as bias):
                return FakeInt8Conv(self._settings(node, step, key), self._weights[node], bias)
        return super().of(node, key)
