"""The containers of spconv 1.x."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from spconv._v1.conv import SparseConvolution
from spconv.pytorch import modules
from spconv.pytorch._layers.folding import takes_epilogue
from spconv.pytorch._torch_compat import children_of, is_plain, parameters_of
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import RemoveGrid, SparseModule, ToDense, is_sparse_conv, is_spconv_module

__all__ = ["RemoveGrid", "SparseModule", "SparseSequential", "ToDense", "is_sparse_conv", "is_spconv_module"]


class SparseSequential(modules.SparseSequential):
    """Stores a plain module's result into the sparse tensor that it came from, even if that is the caller's."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__(*args, **kwargs)
        self._inputs = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_inputs": {}})

    @property
    def sparity_dict(self) -> dict[str, float]:
        """For each sparse module that has run, by name: the share of its last input's cells that were active."""
        inputs = self._inputs or {}
        named = ((name, inputs.get(id(child))) for name, child in children_of(self).items())
        return {name: size[0][0] / (math.prod(size[1]) * size[2]) for name, size in named if size is not None}

    def fused(self) -> SparseSequential:
        """For inference: each `BatchNorm1d` after a convolution is folded into a copy of that convolution."""
        members: list[Any] = []
        for module in self:
            is_norm = type(module) is nn.BatchNorm1d and module.running_var is not None and is_plain(module)
            if is_norm and members and _takes_norm(members[-1]):
                members[-1] = _with_norm(members[-1], module)
            else:
                members.append(module)
        return SparseSequential(*members)

    def _of(self, members: OrderedDict[str, Any]) -> SparseSequential:
        return SparseSequential(members)

    def _with_features(self, x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        x._features = features
        return x


def _takes_norm(module: Any) -> bool:
    is_own = isinstance(module, SparseConvolution) and takes_epilogue(module) and is_plain(module)
    return is_own and not module._current_plan().activates and "weight" in parameters_of(module)


@torch.no_grad()
def _with_norm(conv: SparseConvolution, norm: Any) -> SparseConvolution:
    out = copy.deepcopy(conv)
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * scale + (norm.bias if norm.affine else 0)
    out.weight.mul_(scale)  # its last axis is the outputs
    out.bias, out.fused_bn = nn.Parameter(shift.to(out.weight)), True
    return out
