"""`torch.nn.functional` on the features of a sparse tensor or a field. Losses give plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from MinkowskiEngine.MinkowskiTensor import Tensor, check_tensor


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    check_tensor("relu", input)
    return input._with(input._values.rectified(inplace))


def _rowwise(function: Callable[..., torch.Tensor]) -> Callable[..., Tensor]:
    def on_features(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        check_tensor(function.__name__, input)
        return input._map(function, *args, **kwargs)

    return on_features


def _loss(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def on_features(input: Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        check_tensor(function.__name__, input)
        return function(input.F, *args, **kwargs)

    return on_features


alpha_dropout = _rowwise(functional.alpha_dropout)
batch_norm = _rowwise(functional.batch_norm)
celu = _rowwise(functional.celu)
dropout = _rowwise(functional.dropout)
elu = _rowwise(functional.elu)
gelu = _rowwise(functional.gelu)
glu = _rowwise(functional.glu)
gumbel_softmax = _rowwise(functional.gumbel_softmax)
hardshrink = _rowwise(functional.hardshrink)
hardsigmoid = _rowwise(functional.hardsigmoid)
hardswish = _rowwise(functional.hardswish)
hardtanh = _rowwise(functional.hardtanh)
leaky_relu = _rowwise(functional.leaky_relu)
linear = _rowwise(functional.linear)
log_softmax = _rowwise(functional.log_softmax)
logsigmoid = _rowwise(functional.logsigmoid)
normalize = _rowwise(functional.normalize)
prelu = _rowwise(functional.prelu)
relu6 = _rowwise(functional.relu6)
rrelu = _rowwise(functional.rrelu)
selu = _rowwise(functional.selu)
sigmoid = _rowwise(functional.sigmoid)
silu = _rowwise(functional.silu)
softmax = _rowwise(functional.softmax)
softmin = _rowwise(functional.softmin)
softplus = _rowwise(functional.softplus)
softshrink = _rowwise(functional.softshrink)
softsign = _rowwise(functional.softsign)
tanh = _rowwise(functional.tanh)
tanhshrink = _rowwise(functional.tanhshrink)
threshold = _rowwise(functional.threshold)

binary_cross_entropy = _loss(functional.binary_cross_entropy)
binary_cross_entropy_with_logits = _loss(functional.binary_cross_entropy_with_logits)
cross_entropy = _loss(functional.cross_entropy)
hinge_embedding_loss = _loss(functional.hinge_embedding_loss)
kl_div = _loss(functional.kl_div)
l1_loss = _loss(functional.l1_loss)
mse_loss = _loss(functional.mse_loss)
multi_margin_loss = _loss(functional.multi_margin_loss)
multilabel_margin_loss = _loss(functional.multilabel_margin_loss)
multilabel_soft_margin_loss = _loss(functional.multilabel_soft_margin_loss)
nll_loss = _loss(functional.nll_loss)
poisson_nll_loss = _loss(functional.poisson_nll_loss)
smooth_l1_loss = _loss(functional.smooth_l1_loss)
soft_margin_loss = _loss(functional.soft_margin_loss)
