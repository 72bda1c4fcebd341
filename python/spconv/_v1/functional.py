"""`spconv.pytorch.functional` with the weight layout of spconv 1.x: `filters` is [*kernel, in, out]."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from spconv._v1 import ops
from spconv.core import ConvAlgo
from spconv.pytorch.functional import indice_maxpool

__all__ = ["indice_conv", "indice_inverse_conv", "indice_maxpool", "indice_subm_conv"]


def _convolution(inverse: bool, subm: bool) -> Callable[..., Tensor]:
    def convolve(
        features: Tensor,
        filters: Tensor,
        indice_pairs: Tensor,
        indice_pair_num: Tensor,
        num_activate_out: int,
        algo: ConvAlgo | int = ConvAlgo.Native,
    ) -> Tensor:
        """[num_activate_out, out] from features [rows, in], filters [*kernel, in, out] and pairs [2, taps, rows]."""
        return ops.indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, inverse, subm)

    return convolve


indice_conv = _convolution(inverse=False, subm=False)
indice_subm_conv = _convolution(inverse=False, subm=True)
indice_inverse_conv = _convolution(inverse=True, subm=False)
