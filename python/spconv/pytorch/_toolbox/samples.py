"""Operations that treat each sample of a batch apart."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from spconv.pytorch._ops.backend import Backend, current
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._ops.operations import Composed
from spconv.pytorch._ops.rows import needs_gradient, scale_rows, take_rows, wide_dtype, widened
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._toolbox.lookup import samples_of
from spconv.pytorch._toolbox.reduce import reduce_rows
from spconv.pytorch.core import SparseConvTensor, _check_features, _check_sparse
from spconv.pytorch.modules import SparseModule


@dataclass(slots=True)
class _BySample(Composed):
    sites: SiteSet

    @property
    def source(self) -> SiteSet:
        return self.sites

    @property
    def target(self) -> SiteSet | None:
        return self.sites


@dataclass(slots=True)
class PoolSamples(_BySample):
    reduce: str

    @property
    def target(self) -> None:
        return None

    def eager(self) -> Tensor:
        features = self.features
        if self.reduce == "sum":
            dtype = wide_dtype(features)
            features = features.to(dtype) if torch.is_autocast_enabled(features.device.type) else features
        return reduce_rows(features, samples_of(self.sites, features).segments, self.reduce)


@dataclass(slots=True)
class Broadcast(_BySample):
    vectors: Tensor
    multiplies: bool

    def eager(self) -> Tensor:
        lines = take_rows(self.vectors, samples_of(self.sites, self.features).of_rows)
        return self.features * lines if self.multiplies else self.features + lines


@dataclass(slots=True)
class NormalizeSamples(_BySample):
    epsilon: float
    weight: Tensor | None
    bias: Tensor | None
    group_size: int = 1  # adjacent channels that share their statistics

    def eager(self) -> Tensor:
        features, weight, bias = self.features, self.weight, self.bias
        of_rows, segments = samples_of(self.sites, features)
        dtype = wide_dtype(features)
        is_training = needs_gradient(features, weight, bias)
        values = widened(features) if is_training else features  # or the gradient's two parts would each be rounded
        means, variances = segments.moments(values)
        if self.group_size > 1:
            shared = self._over_group(means)
            means, variances = shared, self._over_group(variances + (means - shared).square())
        if is_training:  # without epsilon, an empty sample would spoil the weight's gradient
            variances = variances.where(segments.starts.diff()[:, None] > 0, 1)
        scales = (variances + self.epsilon).rsqrt()
        scales = scales if weight is None else scales * weight.to(dtype)
        shifts = None if bias is None else bias.to(dtype).expand(scales.shape)
        return scale_rows(values, of_rows, means, scales, shifts).to(features.dtype)

    def _over_group(self, values: Tensor) -> Tensor:
        by_group: Tensor = values.unflatten(1, (-1, self.group_size))
        return by_group.mean(2, keepdim=True).expand_as(by_group).flatten(1).contiguous()


@eager_only
def split_batch(x: SparseConvTensor) -> list[SparseConvTensor]:
    """A tensor with a batch of one for each sample, empty ones included. Rows keep their order; rulebooks are left."""
    _check_sparse("split_batch", x)
    indices = x._sites()[1].indices()
    samples, order = indices[:, 0].sort(stable=True)
    has_sample = (samples >= 0) & (samples < x.batch_size)  # not so for some rows that SPCONV_OUTSIDE_GRID keeps
    samples, order = samples[has_sample], order[has_sample]
    counts = torch.bincount(samples, minlength=x.batch_size).tolist()
    indices[:, 0] = 0
    parts = []
    for features, own in zip(
        x.features.index_select(0, order).split(counts), indices[order].split(counts), strict=True
    ):
        part = x.replace_feature(features.clone())  # autograd lets no one edit a piece of a split in place
        part.indices, part.batch_size, part.indice_dict = own.clone(), 1, {}  # a piece holds all rows' memory
        parts.append(part)
    return parts


def _broadcast(backend: Backend, x: SparseConvTensor, vectors: Tensor, multiplies: bool) -> SparseConvTensor:
    taker = "broadcast_mul" if multiplies else "broadcast_add"
    _check_features(taker, x)
    if not isinstance(vectors, Tensor):
        raise TypeError(f"{taker} takes the vectors as a plain tensor, got {type(vectors).__name__}")
    channels = x.features.shape[1]
    # The compiler takes `in` for false where the sizes are symbols.
    fits = vectors.dim() == 2 and (vectors.shape[1] == channels or vectors.shape[1] == 1)
    if not fits or vectors.shape[0] != x.batch_size:
        raise ValueError(
            f"{taker} needs vectors [{x.batch_size}, {channels}] or [{x.batch_size}, 1], got {list(vectors.shape)}"
        )
    if vectors.device != x.features.device:
        raise ValueError(f"features are on {x.features.device} but the vectors are on {vectors.device}")
    return x.replace_feature(backend.run(Broadcast(x._features, backend.snapshot(x)[1], vectors, multiplies)))


def broadcast_add(x: SparseConvTensor, vectors: Tensor) -> SparseConvTensor:
    """Adds to each row its sample's line of `vectors`, which is [batch, channels] or [batch, 1]."""
    return current().function(_broadcast, x, vectors, False)


def broadcast_mul(x: SparseConvTensor, vectors: Tensor) -> SparseConvTensor:
    """Multiplies each row by its sample's line of `vectors`, which is [batch, channels] or [batch, 1]."""
    return current().function(_broadcast, x, vectors, True)


class SparseInstanceNorm(SparseModule):
    """Gives each channel mean 0 and variance 1 over each sample's sites, in training and in evaluation alike.

    With `affine`, a learned `weight` and `bias` follow. The result has the features' dtype.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name=name)
        if num_features < 1 or not eps >= 0:
            raise ValueError(f"num_features must be positive and eps not negative, got {num_features} and {eps}")
        self.num_features = num_features
        self.eps = eps
        for parameter in "weight", "bias":
            values = nn.Parameter(torch.empty(num_features, device=device, dtype=dtype)) if affine else None
            self.register_parameter(parameter, values)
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

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        return current().layer(self, self._run, input)

    def _run(self, backend: Backend, input: SparseConvTensor) -> SparseConvTensor:
        _check_features("SparseInstanceNorm", input)
        features, weight, bias = input.features, self.weight, self.bias
        if features.shape[1] != self.num_features:
            raise ValueError(f"expected features [rows, {self.num_features}], got {list(features.shape)}")
        if weight is not None and weight.device != features.device:
            raise ValueError(f"features are on {features.device} but the weight is on {weight.device}")
        sites = backend.snapshot(input)[1]
        return input.replace_feature(backend.run(NormalizeSamples(features, sites, self.eps, weight, bias)))
