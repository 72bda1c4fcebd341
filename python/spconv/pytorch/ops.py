"""Output sizes, and convolution on explicit `indice_pairs`.

Layers do not go through these functions, which convert between pairs and rulebooks on every call.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from spconv import constants
from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch._sparse.pairs import pairs_of, rulebook_of
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Size, window_of
from spconv.pytorch.core import _check_indices, _integers, _tracing_error, _tracing_state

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
    return [int((n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, s, p, d in axes]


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
    return [int((n - 1) * s - 2 * p + k + extra) for n, k, s, p, extra in axes]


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
    if _tracing_state():
        raise _tracing_error()
    _check_indices(indices)
    sites = SiteSet.of(indices, _integers(spatial_shape), int(batch_size))
    window = window_of(len(sites.shape), ksize, stride, padding, dilation, out_padding, subm, transpose)
    rulebook, output = sites.rulebook(window)
    kept = num_out_act_bound if num_out_act_bound > 0 and not subm else output.rows
    return output.native.indices()[:kept], *pairs_of(rulebook.table()[:, :kept], sites.rows)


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
    if _tracing_state():
        raise _tracing_error()
    features, rulebook = rulebook_of(features, indice_pairs, indice_pair_num, int(num_activate_out), inverse, subm)
    gather = algo is ConvAlgo.Native
    return _C.conv(features, filters, None, rulebook, False, gather, constants.SPCONV_ALLOW_TF32, False)
