"""How a batch norm is traced on a count of rows that the graph computes.

PyTorch's operator branches on having no rows, which stops the tracing, and the compiler's own kernels for batch
statistics need to know roughly how many rows there are. Models call the norm on `.features` themselves, so the one
place to step in is the operator's table of Python kernels, which only tracing reads. That is done when a graph first
holds a rulebook, and never in a process that compiles no sparse layer. Every other call goes to PyTorch's kernel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._torch_compat import call_composite_kernel, trace_through

_OPERATOR = torch.ops.aten.batch_norm.default


def step_in() -> None:
    trace_through(_OPERATOR, _batch_norm)


def _batch_norm(x: Tensor, *arguments: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

    scale, shift, mean, variance, training, momentum, eps, _ = arguments
    if x.dim() == 2 and has_free_unbacked_symbols(x.shape[0]):
        if training and statically_known_true(x.shape[0] > 1):
            return _by_batch_statistics(x, scale, shift, mean, variance, momentum, eps)
        if not (training or mean is None or variance is None or statically_known_true(x.shape[0] > 0)):
            exact = torch.promote_types(x.dtype, torch.float32)
            y = (x.to(exact) - mean) * torch.rsqrt(variance.to(exact) + eps)
            y = y if scale is None else y * scale
            return (y if shift is None else y + shift).to(x.dtype)
    return call_composite_kernel(_OPERATOR, x, *arguments)


def _by_batch_statistics(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    momentum: float,
    eps: float,
) -> Any:
    exact = torch.promote_types(x.dtype, torch.float32)
    scale = x.new_ones(x.shape[1], dtype=exact) if scale is None else scale.to(exact)
    shift = x.new_zeros(x.shape[1], dtype=exact) if shift is None else shift.to(exact)
    y, _, moments = torch.ops.spconv.normalize(x, scale, shift, eps)
    for running, moment in zip((mean, variance), moments.detach(), strict=True):
        if running is not None:
            running.copy_(running * (1 - momentum) + moment * momentum)
    return y
