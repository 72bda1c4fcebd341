"""Output sizes, and convolution on explicit `indice_pairs`.

Layers do not go through these functions, which convert between pairs and rulebooks on every call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from spconv import constants
from spconv._native import _C
from spconv.core import Activation, ConvAlgo
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.checks import check_channels, check_indices
from spconv.pytorch._sparse.pairs import pairs_of, rulebook_of
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Size, regular_size, transposed_size, window_of
from spconv.pytorch.conv import _activate
from spconv.pytorch.core import _integers

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_maxpool",
]


def _axes(input_size: Sequence[int], *sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Those of `input_size`. The other sizes may have more."""
    if any(len(size) < len(input_size) for size in sizes):
        raise ValueError(f"input_size has {len(input_size)} axes, but some of {sizes} have fewer")
    return list(zip(input_size, *sizes, strict=False))


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The spatial shape after a regular convolution or a pooling, with 1 for a kernel size of -1."""
    axes = _axes(input_size, kernel_size, stride, padding, dilation)
    return [1 if axis[1] == -1 else int(regular_size(*axis)) for axis in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """The spatial shape after a transposed convolution. As in every spconv release, dilation does not enter it."""
    axes = _axes(input_size, kernel_size, stride, padding, output_padding)
    if any(axis[1] == -1 for axis in axes):
        raise ValueError("a transposed convolution has no kernel size of -1")
    return [int(transposed_size(*axis)) for axis in axes]


@eager_only
def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    algo: ConvAlgo,
    ksize: Size,
    stride: Size,
    padding: Size,
    dilation: Size,
    out_padding: Size,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output indices, the pairs [2, taps, input rows] and their counts [taps].

    A positive `num_out_act_bound` keeps only that many new sites, the lowest.
    """
    check_indices(indices)
    sites = SiteSet.of(indices, _integers(spatial_shape), int(batch_size))
    window = window_of(len(sites.shape), ksize, stride, padding, dilation, out_padding, subm, transpose)
    rulebook, output = sites.rulebook(window)
    kept = num_out_act_bound if num_out_act_bound > 0 and not subm else output.rows
    out_indices = output.indices() if kept >= output.rows else output.indices()[:kept].clone()
    return out_indices, *pairs_of(rulebook.table()[:, :kept], sites.rows)


@eager_only
def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Any = Activation.None_,
) -> Tensor:
    """Convolves along the pairs, or against them if `inverse`. `filters` is [out, *kernel, in]. Differentiable.

    `bias` [out] and the activation follow. `timer` and `act_beta` change nothing.
    """
    check_channels(0, *filters.shape[:1], *filters.shape[-1:])
    features, rulebook = rulebook_of(features, indice_pairs, indice_pair_num, int(num_activate_out), inverse, subm)
    gather = algo is ConvAlgo.GatherScatter
    out = _C.conv_on(features, filters, bias, rulebook, False, gather, constants.SPCONV_ALLOW_TF32, False)
    return _activate(out, act_type, act_alpha)


@eager_only
def indice_maxpool(features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int) -> Tensor:
    """Max pooling along the pairs, starting from 0: [rows, channels] to [num_activate_out, channels]."""
    features, rulebook = rulebook_of(features, indice_pairs, indice_pair_num, int(num_activate_out), False, False)
    return _C.max_pool(features, rulebook, True)
