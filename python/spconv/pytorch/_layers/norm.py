"""Running a plain `BatchNorm1d`, and the `ReLU` after it, as an operation instead of calling the modules."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from spconv.pytorch._ops.backend import current
from spconv.pytorch._ops.operations import Epilogue, Normalize
from spconv.pytorch._torch_compat import BUFFERS, PARAMETERS


def epilogue_of(norm: nn.BatchNorm1d | None, relu: bool, residual: Tensor | None, rows: int | None) -> Epilogue | None:
    """With what `norm.forward` would ask of batch_norm; or None in the odd cases, which are left to PyTorch.

    A caller that does not know the rows yet must itself leave batch statistics of fewer than two to PyTorch.
    """
    if norm is None:
        return Epilogue(relu, residual)
    state = norm.__dict__
    parameters, buffers = state[PARAMETERS], state[BUFFERS]
    try:
        scale, shift = parameters["weight"], parameters["bias"]
        mean, variance, count = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    except KeyError:  # a wrapper such as DataParallel has turned them into attributes
        return None
    epsilon, training = state["eps"], state["training"]
    if (mean is None) != (variance is None) or epsilon <= 0:
        return None
    if not training and mean is not None:
        return Epilogue(relu, residual, scale, shift, mean, variance, epsilon)
    if is_dynamo_compiling() or (rows is not None and rows < 2):
        return None
    if not (training and state["track_running_stats"]):
        return Epilogue(relu, residual, scale, shift, None, None, epsilon, True)
    momentum = state["momentum"]
    if momentum is None:
        return None
    return Epilogue(relu, residual, scale, shift, mean, variance, epsilon, True, momentum, count)


def normalize(features: Tensor, norm: nn.BatchNorm1d, relu: bool) -> Tensor:
    epilogue = epilogue_of(norm, relu, None, features.shape[0]) if features.dim() == 2 else None
    if epilogue is not None:
        return current().run(Normalize(features, epilogue))
    features = norm(features)
    return torch.relu(features) if relu else features
