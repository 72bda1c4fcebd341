"""Running a plain `BatchNorm1d`, and the `ReLU` after it, in native code instead of calling the modules."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

from spconv._native import _C

# The arguments of _C.batch_norm after the features.
NormArguments = tuple[
    Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, bool, float, float, bool
]

_NORM_FORWARD = nn.BatchNorm1d.forward
_RELU_FORWARD = nn.ReLU.forward


def calls_may_be_skipped() -> bool:
    """False if something watches every module, or has replaced the code of those that are fused."""
    return (
        not (
            _module._global_forward_hooks
            or _module._global_forward_pre_hooks
            or _module._global_backward_hooks
            or _module._global_backward_pre_hooks
        )
        and nn.BatchNorm1d.forward is _NORM_FORWARD
        and nn.ReLU.forward is _RELU_FORWARD
    )


def is_plain(module: nn.Module) -> bool:
    """True if calling the module would do nothing but run its class's `forward`."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_compiled_call_impl" in state
    )


def native_arguments(norm: nn.BatchNorm1d, relu: bool, rows: int) -> NormArguments | None:
    """What `norm.forward` would ask of batch_norm, or None in the odd cases, which are left to PyTorch."""
    state = norm.__dict__
    parameters, buffers, momentum = state["_parameters"], state["_buffers"], state["momentum"]
    try:
        scale, shift = parameters["weight"], parameters["bias"]
        mean, variance, count = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    except KeyError:  # a wrapper such as DataParallel has turned them into attributes
        return None
    if rows < 2 or (mean is None) != (variance is None) or state["eps"] <= 0:
        return None
    if not state["training"]:
        return scale, shift, mean, variance, None, mean is None, 0.0, state["eps"], relu
    if not state["track_running_stats"]:
        return scale, shift, None, None, None, True, 0.0, state["eps"], relu
    if momentum is None:
        return None
    return scale, shift, mean, variance, count, True, momentum, state["eps"], relu


def normalize(features: Tensor, norm: nn.BatchNorm1d, relu: bool) -> Tensor:
    arguments = native_arguments(norm, relu, features.shape[0]) if features.dim() == 2 else None
    if arguments is not None:
        return _C.batch_norm(features, *arguments)
    features = norm(features)
    return torch.relu(features) if relu else features
