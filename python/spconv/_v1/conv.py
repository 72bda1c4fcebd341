"""The convolutions of spconv 1.x."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import ClassVar

import torch
from torch import Tensor, nn

from spconv._v1.tensor import SharedKeys, assignable_copy
from spconv.core import ConvAlgo
from spconv.pytorch import conv
from spconv.pytorch._layers.windowed import Plan
from spconv.pytorch._sparse.window import Size
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule


class SparseConvolution(SharedKeys, conv.SparseConvolution):
    """`weight` is [*kernel_size, in_channels / groups, out_channels]. `fused_bn` and `use_hash` change nothing."""

    _layout = "RSCK"

    # Bound here, so that a framework which replaces the 2.x loader with its own converter leaves these layers alone.
    _load_from_state_dict = SparseModule._load_from_state_dict

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Size = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        fused_bn: bool = False,
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shared = kernel_size, stride, padding, dilation, groups, bias, subm, output_padding, transposed, inverse
        conv.SparseConvolution.__init__(
            self, ndim, in_channels, out_channels, *shared, indice_key, algo, device=device, dtype=dtype
        )
        self.fused_bn = fused_bn
        self.use_hash = use_hash

    def reset_parameters(self) -> None:
        # 1.x lets PyTorch infer the fan-in, which takes the first axis for the output channels.
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight.numel() // self.out_channels)
            nn.init.uniform_(self.bias, -bound, bound)

    def _keeps_sites(self) -> bool:
        return set(self.stride) == {1}  # a pointwise 1.x layer ignores its padding

    def _output_like(self, x: SparseConvTensor) -> SparseConvTensor:
        return assignable_copy(x)

    def _krsc_weight(self, x: SparseConvTensor, weight: Tensor, plan: Plan) -> Tensor:
        weight = super()._krsc_weight(x, weight, plan)
        entry = x.find_indice_pair(self.indice_key)
        if entry is None or entry._window == plan.window:
            return weight
        return weight[:, : math.prod(entry._window.kernel)]


class _SparseConv(SparseConvolution):
    """As in `spconv.pytorch`, from features [rows, in_channels] to [output rows, out_channels].

    `weight` is [*kernel_size, in_channels / groups, out_channels]. `use_hash` changes nothing.
    """

    _ndim: ClassVar[int]
    _subm: ClassVar[bool] = False
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
        *,
        output_padding: Size = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        conv._check_output_padding(self, output_padding)
        shared = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        kind = self._subm, output_padding, self._transposed, False
        super().__init__(self._ndim, *shared, *kind, indice_key, False, use_hash, algo, device=device, dtype=dtype)


class _SubMConv(_SparseConv):
    __doc__ = _SparseConv.__doc__
    _subm = True


class _SparseConvTranspose(_SparseConv):
    __doc__ = _SparseConv.__doc__
    _transposed = True


class _SparseInverseConv(SparseConvolution):
    """As in `spconv.pytorch`, from features [rows, in_channels] to [output rows, out_channels].

    `weight` is [*kernel_size, in_channels / groups, out_channels]. `use_hash` changes nothing.
    """

    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: Hashable,
        bias: bool = True,
        algo: ConvAlgo = ConvAlgo.Native,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            self._ndim,
            in_channels,
            out_channels,
            kernel_size,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            device=device,
            dtype=dtype,
        )


class SubMConv2d(_SubMConv):
    """A submanifold convolution on 2 spatial axes."""

    _ndim = 2


class SubMConv3d(_SubMConv):
    """A submanifold convolution on 3 spatial axes."""

    _ndim = 3


class SubMConv4d(_SubMConv):
    """A submanifold convolution on 4 spatial axes."""

    _ndim = 4


class SparseConv2d(_SparseConv):
    """A regular convolution on 2 spatial axes."""

    _ndim = 2


class SparseConv3d(_SparseConv):
    """A regular convolution on 3 spatial axes."""

    _ndim = 3


class SparseConv4d(_SparseConv):
    """A regular convolution on 4 spatial axes."""

    _ndim = 4


class SparseConvTranspose2d(_SparseConvTranspose):
    """A transposed convolution on 2 spatial axes."""

    _ndim = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    """A transposed convolution on 3 spatial axes."""

    _ndim = 3


class SparseInverseConv2d(_SparseInverseConv):
    """An inverse convolution on 2 spatial axes."""

    _ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    """An inverse convolution on 3 spatial axes."""

    _ndim = 3
