"""The engine's operations on features, as the other libraries' layers need them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from spconv import constants
from spconv._native import _C
from spconv.pytorch._interop.lattice import Lattice
from spconv.pytorch._interop.taps import Axes, Taps
from spconv.pytorch._ops.rows import Segments, blend_rows, scale_rows, segments_of, take_rows, wide_dtype, widened
from spconv.pytorch._toolbox.reduce import reduce_rows
from spconv.pytorch._torch_compat import CALL_CHANGERS, GLOBAL_HOOKS, MODULE_GLOBALS, PARAMETERS, version_of
from spconv.pytorch.conv import _runs_in_16_bits_on_cuda as prefers_rulebook
from spconv.pytorch.modules import _synchronized as synchronized

__all__ = ["prefers_rulebook", "synchronized", "widened"]

_MAX_TAPS = 2**15  # of a rulebook
_FORWARDS: dict[type, object] = {kind: kind.forward for kind in (nn.BatchNorm1d, nn.ReLU)}  # before any patch
_PLAIN_CALL = _C.PlainCall(nn.Module, nn.Module.__call__, CALL_CHANGERS, GLOBAL_HOOKS, MODULE_GLOBALS)


class Layer(nn.Module):
    """Their programs call each convolution, norm and ReLU by itself, and PyTorch's `__call__` would take longest."""

    __call__: Any = _PLAIN_CALL


def may_skip(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether doing the work of PyTorch's layer `kind` is the same as calling the module."""
    return type(module) is kind and not is_dynamo_compiling() and _PLAIN_CALL.runs_only(module, _FORWARDS[kind])


def convolve(
    features: Tensor,
    kernel: Tensor,
    sizes: Axes,
    bias: Tensor | None,
    rulebook: _C.Rulebook,
    inverse: bool = False,
    groups: int = 1,
) -> Tensor:
    """`kernel` is [taps, in / groups, out], and its taps fill a box of `sizes` with the first axis fastest."""
    weight = _C.weight_from_kernel(kernel, sizes)
    return _C.conv_on(features, weight, bias, rulebook, inverse, False, constants.SPCONV_ALLOW_TF32, False, groups)


def kernel_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    parameters = layer.__dict__[PARAMETERS]
    try:  # nn.Module's attribute lookup costs a microsecond
        return parameters["kernel"], parameters["bias"]
    except KeyError:  # parametrized, or replicated
        return layer.kernel, layer.bias


def version(tensor: Tensor) -> int | None:
    """A number that grows when the tensor is edited, or None if that cannot be seen."""
    return None if tensor.is_inference() else version_of(tensor)


def pool(features: Tensor, source: Lattice, target: Lattice, taps: Taps, reduce: str) -> Tensor:
    """The "sum", "mean" or "max" of each window, or 0 if it is empty."""
    if taps.count > _MAX_TAPS:
        places = target.coordinates()
        tables: Iterable[Tensor] = (source.find(places, part) for part in taps.parts(_MAX_TAPS))
    elif reduce != "max":
        return (_C.sum_pool if reduce == "sum" else _C.avg_pool)(features, source.rulebook(target, taps))
    elif not (features.requires_grad and torch.is_grad_enabled()):
        return _C.max_pool(features, source.rulebook(target, taps), False)
    else:  # the engine's gradient goes to every one of equal inputs, and theirs to one
        tables = [source.rulebook(target, taps).table()]
    rows, windows = map(torch.cat, zip(*map(_pairs, tables), strict=True))
    return Groups(windows, target.rows).reduce(take_rows(features, rows), reduce)


def _pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    taps, windows = (table >= 0).nonzero().unbind(1)
    return table[taps, windows], windows


class Groups:
    """For each row, one of `count` groups, or -1 for none. Sums have the same bits on every run, gradients included."""

    def __init__(self, ids: Tensor, count: int) -> None:
        self.ids, self.count = ids.int().contiguous(), count

    @cached_property
    def _segments(self) -> Segments:
        with torch.inference_mode(False):  # a later step, with gradients, may save them
            return segments_of(self.ids, self.count)

    def reduce(self, values: Tensor, reduce: str) -> Tensor:
        """[count, channels]: the "first", "sum", "mean" or "max" of each group's rows, or 0 if it has none."""
        return reduce_rows(values, self._segments, reduce)

    def spread(self, values: Tensor) -> Tensor:
        """[rows, channels]: the value of each row's group, or 0."""
        return take_rows(values, self.ids)

    def standardize(self, values: Tensor, eps: float, channels_together: int = 1) -> Tensor:
        """In fp32 or better: mean 0 and variance 1 over each group's rows, and that many adjacent channels."""

        def pooled(statistics: Tensor) -> Tensor:
            together = statistics.reshape(self.count, values.shape[1] // channels_together, channels_together)
            return together.mean(2).repeat_interleave(channels_together, 1)

        means, variances = self._segments.moments(values)
        if channels_together > 1:
            means, variances = pooled(means), pooled(variances + (means - pooled(means)).square())
        return scale_rows(widened(values), self.ids, means, (variances + eps).rsqrt(), None)


def weighted_sums(values: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """out[n] = the sum over k of weights[n, k] * values[rows[n, k]], where the row -1 counts as 0."""
    return blend_rows(values, rows.t().int().contiguous(), weights.t().to(wide_dtype(values)).contiguous())
