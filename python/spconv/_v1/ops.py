"""`spconv.pytorch.ops` with the signatures and weight layout of spconv 1.x."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from spconv.core import ConvAlgo
from spconv.pytorch import ops
from spconv.pytorch._sparse.window import Size
from spconv.pytorch.ops import get_conv_output_size, get_deconv_output_size, indice_maxpool
from spconv.utils._boxes import nms

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_maxpool",
    "nms",
]


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    ksize: Size = 3,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    out_padding: Size = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Tensor | None = None,
    use_hash: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output indices, the pairs [2, taps, input rows] and their counts [taps]."""
    sizes = ksize, stride, padding, dilation, out_padding
    return ops.get_indice_pairs(indices, batch_size, spatial_shape, ConvAlgo.Native, *sizes, subm, transpose)


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo | int = ConvAlgo.Native,
) -> Tensor:
    """Convolves along the pairs, or against them if `inverse`. `filters` is [*kernel, in, out]. Differentiable."""
    weight = filters.movedim(-1, 0)
    return ops.indice_conv(features, weight, indice_pairs, indice_pair_num, num_activate_out, inverse, subm)
