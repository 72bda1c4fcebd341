"""Output sizes, and convolution on explicit `indice_pairs`.

Layers do not go through these functions, which convert between pairs and rulebooks on every call.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from spconv import constants
from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._ops.eager_only import eager_only
from spconv.pytorch._sparse.checks import check_indices
from spconv.pytorch._sparse.pairs import pairs_of, rulebook_of
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Size, regular_size, transposed_size, window_of
from spconv.pytorch.core import _integers

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size", "get_indice_pairs", "indice_conv"]


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The spatial shape after a regular convolution or a pooling."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [int(regular_size(*axis)) for axis in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """The spatial shape after a transposed convolution. As in every spconv release, dilation does not enter it."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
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
    return output.indices()[:kept], *pairs_of(rulebook.table()[:, :kept], sites.rows)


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
) -> Tensor:
    """Convolves along the pairs, or against them if `inverse`. `filters` is [out, *kernel, in]. Differentiable."""
    features, rulebook = rulebook_of(features, indice_pairs, indice_pair_num, int(num_activate_out), inverse, subm)
    gather = algo is ConvAlgo.GatherScatter
    return _C.conv(features, filters, None, rulebook, False, gather, constants.SPCONV_ALLOW_TF32, False)
