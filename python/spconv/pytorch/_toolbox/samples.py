"""Operations that treat each sample of a batch apart."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._toolbox.reduce import group_sizes, sum_rows, take_rows, widened
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse
from spconv.pytorch.modules import SparseModule


def _checked_indices(x: SparseConvTensor) -> Tensor:
    """An int32 copy, known to lie in the grid."""
    return x._sites()[1].native.indices()


@eager_only
def split_batch(x: SparseConvTensor) -> list[SparseConvTensor]:
    """A tensor with a batch of one for each sample, empty ones included. Rows keep their order; rulebooks are left."""
    _check_sparse("split_batch", x)
    indices = _checked_indices(x)
    samples, order = indices[:, 0].sort(stable=True)
    counts = torch.bincount(samples, minlength=x.batch_size).tolist()
    indices[:, 0] = 0
    parts = []
    for features, own in zip(
        x.features.index_select(0, order).split(counts), indices[order].split(counts), strict=True
    ):
        part = x.replace_feature(features.clone())  # autograd lets no one edit a piece of a split in place
        part.indices, part.batch_size, part.indice_dict = own, 1, {}
        parts.append(part)
    return parts


def _for_each_row(taker: str, x: SparseConvTensor, vectors: Tensor) -> Tensor:
    _check_features(taker, x)
    if not isinstance(vectors, Tensor):
        raise TypeError(f"{taker} takes the vectors as a plain tensor, got {type(vectors).__name__}")
    channels = x.features.shape[1]
    if vectors.shape not in ((x.batch_size, channels), (x.batch_size, 1)):
        raise ValueError(
            f"{taker} needs vectors [{x.batch_size}, {channels}] or [{x.batch_size}, 1], got {list(vectors.shape)}"
        )
    if vectors.device != x.features.device:
        raise ValueError(f"features are on {x.features.device} but the vectors are on {vectors.device}")
    # Sites with a capacity have spare rows, whose indices may be anything.
    return take_rows(vectors, _checked_indices(x)[:, 0].long().clamp_(0, x.batch_size - 1))


@eager_only
def broadcast_add(x: SparseConvTensor, vectors: Tensor) -> SparseConvTensor:
    """Adds to each row its sample's line of `vectors`, which is [batch, channels] or [batch, 1]."""
    addends = _for_each_row("broadcast_add", x, vectors)
    return x.replace_feature(x.features + addends)


@eager_only
def broadcast_mul(x: SparseConvTensor, vectors: Tensor) -> SparseConvTensor:
    """Multiplies each row by its sample's line of `vectors`, which is [batch, channels] or [batch, 1]."""
    factors = _for_each_row("broadcast_mul", x, vectors)
    return x.replace_feature(x.features * factors)


class SparseInstanceNorm(SparseModule):
    """Gives each channel mean 0 and variance 1 over each sample's sites, in training and in evaluation alike.

    With `affine`, a learned `weight` and `bias` follow. The result has the features' dtype.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        if num_features < 1 or not eps >= 0:
            raise ValueError(f"num_features must be positive and eps not negative, got {num_features} and {eps}")
        self.num_features = num_features
        self.eps = eps
        for parameter in "weight", "bias":
            self.register_parameter(parameter, nn.Parameter(torch.empty(num_features)) if affine else None)
        self.reset_parameters()

    @property
    def affine(self) -> bool:
        return self.weight is not None

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"

    @eager_only
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        _check_features("SparseInstanceNorm", input)
        features, weight, bias = input.features, self.weight, self.bias
        if features.shape[1] != self.num_features:
            raise ValueError(f"expected features [rows, {self.num_features}], got {list(features.shape)}")
        if weight is not None and weight.device != features.device:
            raise ValueError(f"features are on {features.device} but the weight is on {weight.device}")
        sites = input._sites()[1]
        rows, indices = sites.distinct()
        groups, samples = indices[:, 0].contiguous(), sites.native.indices()[:, 0].long()
        sizes = group_sizes(groups, sites.batch_size)

        def mean(values: Tensor) -> Tensor:
            return sum_rows(values, rows, groups, sites.batch_size, ascending=True) / sizes

        values = widened(features)
        values = values - take_rows(mean(values), samples)
        scale = (mean(values * values) + self.eps).rsqrt()
        values = values * take_rows(scale, samples)
        if weight is not None and bias is not None:
            values = torch.addcmul(bias, values, weight)
        return input.replace_feature(values.to(features.dtype))
