"""Lets a batch norm in eval mode be traced on a count of rows that the graph computes, and that may be 0.

PyTorch's operator branches on having no rows, which stops the tracing. Models call it on `.features` themselves, so the
one place to step in is the operator's table of Python kernels, which only tracing reads. Importing this module does so.
Every call that PyTorch could trace goes to its own kernel, as before.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_OPERATOR = torch.ops.aten.batch_norm.default
_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


def _may_be_empty(x: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

    return has_free_unbacked_symbols(x.shape[0]) and not statically_known_true(x.shape[0] > 0)


def _batch_norm(x: Tensor, *arguments: Any) -> Any:
    scale, shift, mean, variance, training, _, eps, _ = arguments
    if training or mean is None or variance is None or x.dim() != 2 or not _may_be_empty(x):
        return _OPERATOR._op_dk(_KEY, x, *arguments)
    exact = torch.promote_types(x.dtype, torch.float32)
    y = (x.to(exact) - mean) * torch.rsqrt(variance.to(exact) + eps)
    y = y if scale is None else y * scale
    return (y if shift is None else y + shift).to(x.dtype)


if torch.__version__ >= (2, 11) and _KEY not in _OPERATOR.py_kernels:  # type: ignore[operator]
    _OPERATOR.py_impl(_KEY)(_batch_norm)
