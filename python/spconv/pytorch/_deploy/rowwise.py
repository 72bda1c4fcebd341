"""Which PyTorch operations treat each row alone, so that padding rows cannot reach real ones.

A padded tensor has its rows on axis 0. An operation that is not known here is taken to mix rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._deploy.aten import Call, tensors_in

# Beside those that PyTorch tags as pointwise.
_ELEMENTWISE = frozenset(
    """
    _prelu_kernel _to_copy alias celu clone copy detach elu empty_like fill full_like gelu hardshrink hardsigmoid
    hardswish hardtanh leaky_relu log_sigmoid_forward masked_fill mish ones_like silu softplus softshrink threshold
    zero zeros_like floor_divide rsub
    """.split()  # noqa: SIM905
)
_ALONG_AXES = frozenset(
    """
    _log_softmax _softmax all amax amin any argmax argmin cat cumsum flip glu index_select linalg_vector_norm logsumexp
    max mean min norm permute prod select slice sort split split_with_sizes squeeze stack std sum topk transpose unbind
    unsqueeze var var_mean
    """.split()  # noqa: SIM905
)
_RESHAPES = frozenset(("_unsafe_view", "expand", "view"))
_BATCH_NORMS = frozenset(
    ("_batch_norm_no_update", "_native_batch_norm_legit_no_training", "cudnn_batch_norm", "native_batch_norm")
)


def is_rowwise(call: Call, is_padded: Callable[[Tensor], bool]) -> bool:
    """The caller has still to check that the results keep their rows."""
    operator, name, arguments = call.operator, call.name, call.arguments
    tensors = list(tensors_in(arguments))
    first, others = tensors[0], tensors[1:]
    if operator.namespace != "aten" or arguments.get("device") not in (None, first.device):
        return False
    if torch.Tag.pointwise in operator.tags or name in _ELEMENTWISE:
        return _broadcast_by_row(tensors, is_padded) and (is_padded(first) or not call.written())
    if name in ("mm", "addmm"):
        *rest, matrix = tensors
        return is_padded(rest[-1]) and not is_padded(matrix) and _broadcast_by_row(rest, is_padded)
    if name in ("cat", "stack"):
        return all(map(is_padded, tensors)) and arguments["dim"] % (first.dim() + (name == "stack")) != 0
    if not is_padded(first) or any(map(is_padded, others)):
        return False
    if name in _ALONG_AXES:
        return _spares_rows(name, arguments, first.dim())
    if name in _BATCH_NORMS:
        return not arguments.get("training", False)
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return len(arguments["normalized_shape"]) < first.dim()
    if name == "constant_pad_nd":
        return len(arguments["pad"]) < 2 * first.dim()
    if name == "index":  # one list of columns
        picks = arguments["indices"]
        return picks[0] is None and len(others) == 1 and others[0].device == first.device
    return name in _RESHAPES or name == "native_group_norm"


def rows_of_result(call: Call, result: Any) -> list[Tensor]:
    """The results that have a row for each row of the input."""
    return [result[0]] if call.name in _BATCH_NORMS else [t for t in tensors_in(result) if t.shape != (0,)]


def _broadcast_by_row(tensors: list[Tensor], is_padded: Callable[[Tensor], bool]) -> bool:
    axes = max(tensor.dim() for tensor in tensors)
    return all(t.dim() == axes if is_padded(t) else t.dim() < axes or len(t) == 1 for t in tensors)


def _spares_rows(name: str, arguments: dict[str, Any], axes: int) -> bool:
    if name == "slice":  # of the rows too, if it keeps them all
        return True
    if name == "permute":
        return bool(arguments["dims"][0] % axes == 0)
    named = [arguments[key] for key in ("dim", "dims", "dim0", "dim1") if arguments.get(key) is not None]
    chosen = [axis for value in named for axis in (value if isinstance(value, (list, tuple)) else [value])]
    if not chosen:  # all of them
        return name == "squeeze"
    return all(axis % (axes + (name == "unsqueeze")) != 0 for axis in chosen)
