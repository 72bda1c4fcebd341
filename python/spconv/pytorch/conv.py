"""Sparse convolutions: submanifold, regular, transposed and inverse, in 1 to 4 dimensions."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from spconv import constants
from spconv._native import _C
from spconv.core import Activation, ConvAlgo
from spconv.pytorch._layers.checkpoint import convert_on_load, weight_shape
from spconv.pytorch._layers.gives_way import GivesWay
from spconv.pytorch._layers.norm import epilogue_of, normalize
from spconv.pytorch._layers.windowed import Plan, WindowedLayer, _default_voxel_count
from spconv.pytorch._ops.backend import EAGER, Backend, current, explain_func_transform
from spconv.pytorch._ops.operations import Convolve
from spconv.pytorch._sparse.checks import check_channels
from spconv.pytorch._sparse.window import Size, expand_nd
from spconv.pytorch._torch_compat import PARAMETERS, buffers_of, parameters_of
from spconv.pytorch.core import SparseConvTensor, _check_sparse

_GATHER_SCATTER = ConvAlgo.GatherScatter
_REPLACE_FEATURE = SparseConvTensor.replace_feature


def _runs_in_16_bits_on_cuda(features: Tensor) -> bool:
    return features.is_cuda and (features.element_size() == 2 or torch.is_autocast_enabled("cuda"))


class _Operands(NamedTuple):
    """What a caller of `_conv_forward` gives in the place of the layer's own."""

    weight: Tensor
    bias: Tensor | None
    act_type: Any
    act_alpha: float


def _activate(features: Tensor, act_type: Any, act_alpha: float) -> Tensor:
    name = getattr(act_type, "name", act_type)
    if name in (None, "None_"):
        return features
    if name == "ReLU":
        return torch.relu(features)
    if name == "Sigmoid":
        return torch.sigmoid(features)
    if name == "LeakyReLU":
        return nn.functional.leaky_relu(features, act_alpha)
    raise ValueError(f"act_type must be one of {', '.join(Activation.__members__)}; got {act_type!r}")


def _check_output_padding(layer: Any, output_padding: Size) -> None:
    if not layer._transposed and any(expand_nd(layer._ndim, output_padding)):
        raise TypeError(f"output_padding is for transposed convolutions, and not for {type(layer).__name__}")


class SparseConvolution(WindowedLayer):
    """Every kind of sparse convolution. The subclasses fix the kind and the number of axes.

    `weight` is [out_channels, *kernel_size, in_channels / groups], and no kind flips the kernel. A pointwise layer
    without groups reads that memory as an [in_channels, out_channels] matrix, as every spconv release does.

    Args:
        indice_key: names the rulebook, for an inverse convolution or another submanifold layer to use.
        algo: `ConvAlgo.GatherScatter` selects gather, GEMM, scatter-add. Any other is fused implicit GEMM.
        record_voxel_count: keeps the largest number of output rows in the int32 buffer
            `max_num_voxels_during_training`, which `get_max_num_voxels()` returns and a checkpoint may lack.
        act_type: an activation applied last. `act_alpha` is the slope of a leaky ReLU.

    `fp32_accum`, `act_beta` and `large_kernel_fast_algo` change nothing: sums are always in fp32 or better, and large
    kernels always take the fused path.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Any = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"in_channels {in_channels} and out_channels {out_channels} must be positive multiples of "
                f"groups {groups}"
            )
        if groups > 1 or max(expand_nd(ndim, kernel_size), default=1) > 1:  # a matrix product has no such limit
            check_channels(in_channels, out_channels)
        super().__init__(
            ndim,
            kernel_size,
            stride,
            padding,
            dilation,
            indice_key,
            algo,
            record_voxel_count,
            name,
            output_padding=output_padding,
            subm=subm,
            transposed=transposed,
            inverse=inverse,
            groups=groups,
            device=device,
        )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.conv1x1 = self._current_plan().is_pointwise
        self.fp32_accum = fp32_accum
        self.act_type = act_type
        self.act_alpha = act_alpha
        self.act_beta = act_beta
        self.large_kernel_fast_algo = large_kernel_fast_algo
        self.weight = nn.Parameter(torch.empty(weight_shape(self, self._layout), device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        try:
            inspect.signature(cls._conv_forward).bind_partial(*range(5))
        except TypeError:  # a helper of the subclass's own: it cannot take `training, input, weight, bias`
            cls._fusable_conv_forward = cls._conv_forward

    @GivesWay  # type: ignore[prop-decorator]
    @property
    def weight_shape(self) -> list[int]:
        return list(weight_shape(self, self._layout))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name == "weight_shape":  # PyTorch would refuse the property's name
            buffers_of(self).setdefault(name)
        super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight_shape":
            parameters_of(self).setdefault(name)
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"act_type": Activation.None_, "act_alpha": 0, "act_beta": 0} | state)
        if type(self.act_type).__module__.startswith("cumm."):
            self.act_type = Activation[self.act_type.name]

    def _load_weight_different_layout(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """The load hook of a layer that spconv 2.x pickled. Layouts are converted without it."""
        _default_voxel_count(self, state_dict, prefix)

    def is_inverseable(self) -> bool:
        """True if the layer stores a rulebook that an inverse convolution can use."""
        return self.indice_key is not None and not self.subm

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels // self.groups * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}" if self.groups != 1 else ""
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{groups}{bias}"

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """`add_input`'s features are added to the result, row by row, before the activation."""
        kind = type(self)  # `keeps_conv_forward`, without the cost of a call
        if kind._conv_forward is kind._fusable_conv_forward and "_conv_forward" not in self.__dict__:
            return self._forward(input, add_input, None, False)
        return self._conv_forward(
            self.training,
            input,
            self.weight,
            self.bias,
            add_input,
            name=self.name,
            sparse_unique_name=self._sparse_unique_name,
            act_type=self.act_type,
            act_alpha=self.act_alpha,
            act_beta=self.act_beta,
        )

    def _conv_forward(
        self,
        training: bool,
        input: SparseConvTensor,
        weight: Tensor,
        bias: Tensor | None,
        add_input: SparseConvTensor | None = None,
        channel_scale: Tensor | None = None,
        output_scale: float | None = None,
        name: str | None = None,
        sparse_unique_name: str = "",
        act_type: Any = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
    ) -> SparseConvTensor:
        """`forward` with the given weight, which has the shape of the layer's own, bias and activation.

        Quantizers call it, and override it. A layer that overrides it is folded with nothing.
        """
        if channel_scale is not None or output_scale is not None:
            raise ValueError(
                "channel_scale and output_scale belong to spconv 2.x's int8 layers, which are not provided"
            )
        if weight.shape != (shape := weight_shape(self, self._layout)):
            raise ValueError(f"the weight must be {list(shape)}, got {list(weight.shape)}")
        run = partial(self._run, given=_Operands(weight, bias, act_type, act_alpha))
        return current().layer(self, run, input, add_input, None, False, None)

    _fusable_forward, _fusable_conv_forward = forward, _conv_forward

    def _forward(
        self,
        x: SparseConvTensor,
        add_input: SparseConvTensor | None,
        norm: nn.BatchNorm1d | None,
        relu: bool,
        residual: Tensor | None = None,
    ) -> SparseConvTensor:
        """relu(norm(forward(x, add_input)) + residual), each step optional."""
        backend = current()
        if backend is not EAGER:
            return backend.layer(self, self._run, x, add_input, norm, relu, residual)
        try:  # as `EAGER.layer`, whose call would cost a thirtieth of the layer's time
            # A small network waits on the host, where Python takes half the time.
            plan = self._plan
            is_usual = type(x) is SparseConvTensor and SparseConvTensor.replace_feature is _REPLACE_FEATURE
            if is_usual and add_input is None and plan is not None and plan.has_shortcut:
                is_bare = norm is None and residual is None and not relu
                epilogue = None if is_bare else epilogue_of(norm, relu, residual, None)
                if is_bare or epilogue is not None:
                    parameters, tf32 = self.__dict__[PARAMETERS], constants.SPCONV_ALLOW_TF32
                    out = _C.conv_shortcut(self, plan, parameters, backend, x, epilogue, tf32)
                    if out is not None:
                        return out
            return self._run(backend, x, add_input, norm, relu, residual)
        except RuntimeError as error:
            explain_func_transform(error)
            raise

    def _run(
        self,
        backend: Backend,
        x: SparseConvTensor,
        add_input: SparseConvTensor | None,
        norm: nn.BatchNorm1d | None,
        relu: bool,
        residual: Tensor | None,
        given: _Operands | None = None,
    ) -> SparseConvTensor:
        plan = self._plan_for(x)
        features = x._features
        try:  # nn.Module's attribute lookup costs a microsecond
            parameters = self.__dict__[PARAMETERS]
            weight, bias = (parameters["weight"], parameters["bias"]) if given is None else (given.weight, given.bias)
        except KeyError:  # parametrized, or replicated
            weight, bias = self.weight, self.bias

        # A pointwise layer stores no rulebook, so the inverse of one finds none.
        if plan.is_pointwise and not (plan.inverse and x.find_indice_pair(plan.key) is not None):
            coordinates, sites = backend.snapshot(x)
            sites.validate()
            out = self._output_like(x)
            out._coordinates = coordinates
            # cuBLAS gets the 16-bit weight gradient wrong for some row counts, and cannot fold a norm.
            takes_kernel = plan.is_grouped or _runs_in_16_bits_on_cuda(features)
            route = backend.route(self, sites, plan.identity, None) if takes_kernel else None
        else:
            out, route = self._route(backend, x, plan)

        if route is None:
            features = self._pointwise(features, weight, bias)
        else:
            if not plan.weight_is_krsc:
                weight = self._krsc_weight(x, weight, plan)
            epilogue = None
            if (norm is not None or relu or residual is not None) and add_input is None and not plan.activates:
                epilogue = epilogue_of(norm, relu, residual, (route.input if plan.inverse else route.output).rows)
            gather = (x.force_algo or plan.algo) is _GATHER_SCATTER
            transposed = plan.reads_weight_as_matrix and plan.weight_is_krsc
            tf32 = constants.SPCONV_ALLOW_TF32
            operation = Convolve(
                features, weight, bias, route, plan.inverse, gather, tf32, transposed, plan.groups, epilogue
            )
            features = operation.eager() if backend is EAGER else backend.run(operation)
            if epilogue is not None:
                out._features = features
                return out

        if add_input is not None:
            _check_sparse("add_input", add_input)
            addend = add_input.features
            if addend.shape[1:] != features.shape[1:] or not backend.equal(addend.shape[0], features.shape[0]):
                raise ValueError(f"add_input is {list(addend.shape)}, the result {list(features.shape)}")
            features = features + addend
        if given is not None:
            features = _activate(features, given.act_type, given.act_alpha)
        elif plan.activates:
            features = _activate(features, self.act_type, self.act_alpha)
        if norm is not None:
            features = normalize(features, norm, relu and residual is None)
        if residual is not None:
            features = features + residual
        out._features = torch.relu(features) if relu and (norm is None or residual is not None) else features
        return out

    def _output_like(self, x: SparseConvTensor) -> SparseConvTensor:
        return x.replace_feature(x._features)

    def _krsc_weight(self, x: SparseConvTensor, weight: Tensor, plan: Plan) -> Tensor:
        """[out, taps, in], from a weight whose memory is [taps, in, out]."""
        return weight.reshape(-1, self.in_channels // self.groups, self.out_channels).permute(2, 0, 1)

    def _pointwise(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        try:
            matrix = weight.reshape(self.in_channels, self.out_channels)
            return torch.mm(features, matrix) if bias is None else torch.addmm(bias, features, matrix)
        except RuntimeError:
            self._check_channels(features)
            if features.device != weight.device:
                raise ValueError(f"features are on {features.device} but the weight is on {weight.device}") from None
            if features.dtype != weight.dtype and not torch.is_autocast_enabled(features.device.type):
                raise TypeError(f"features are {features.dtype} but the weight is {weight.dtype}") from None
            raise

    def _check_channels(self, features: Tensor) -> None:
        if features.dim() != 2 or features.shape[1] != self.in_channels:
            raise ValueError(f"expected features [rows, {self.in_channels}], got {list(features.shape)}") from None

    def _convert_on_load(self, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> None:
        convert_on_load(self, state_dict, prefix, errors)


class _SparseConv(SparseConvolution):
    """`out[o] += W[r] in[o * stride - padding + r * dilation]`, on every site that an input reaches.

    Output rows ascend. An axis of size n becomes
    `(n + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Features go from [rows, in_channels] to [output rows, out_channels]. `weight` is
    [out_channels, *kernel_size, in_channels / groups], and `bias` [out_channels]. A size is an int, or one for each
    axis. `SparseConvolution` describes the arguments from `indice_key` on.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        y = sp.SparseConv3d(4, 16, 2, stride=2)(x)
        assert y.features.shape == (1, 16) and y.spatial_shape == [4, 4, 4]
    """

    _ndim: ClassVar[int]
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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        *,
        output_padding: Size = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_output_padding(self, output_padding)
        super().__init__(
            self._ndim,
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            output_padding=output_padding,
            transposed=self._transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            large_kernel_fast_algo=large_kernel_fast_algo,
            name=name,
            device=device,
            dtype=dtype,
        )


class _SparseConvTranspose(_SparseConv):
    """`out[i * stride - padding + r * dilation] += W[r] in[i]`, on every site reached, in ascending order.

    An axis of size n becomes `(n - 1) * stride - 2 * padding + kernel_size + output_padding`. To return to the sites
    that a strided layer started from, use an inverse convolution instead.

    Features go from [rows, in_channels] to [output rows, out_channels]. `weight` is
    [out_channels, *kernel_size, in_channels / groups], and `bias` [out_channels]. A size is an int, or one for each
    axis. `SparseConvolution` describes the arguments from `indice_key` on.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        y = sp.SparseConvTranspose3d(4, 16, 2, stride=2)(x)
        assert y.features.shape == (16, 16) and y.spatial_shape == [16, 16, 16]
    """

    _transposed = True


class _SubMConv(SparseConvolution):
    """`out[o] += W[r] in[o + (r - kernel_size // 2) * dilation]`, on the input's rows. Ignores stride and padding.

    Features go from [rows, in_channels] to [output rows, out_channels]. `weight` is
    [out_channels, *kernel_size, in_channels / groups], and `bias` [out_channels]. A size is an int, or one for each
    axis. `SparseConvolution` describes the arguments from `indice_key` on.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        y = sp.SubMConv3d(4, 16, 3)(x)
        assert y.features.shape == (2, 16) and y.indices.tolist() == x.indices.tolist()
    """

    _ndim: ClassVar[int]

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options: dict[str, Any] = {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        options |= {"device": device, "dtype": dtype}
        sizes = kernel_size, stride, padding, dilation
        super().__init__(self._ndim, in_channels, out_channels, *sizes, groups, bias, subm=True, **options)
        self.large_kernel_fast_algo = large_kernel_fast_algo


class _SparseInverseConv(SparseConvolution):
    """The pairs of the layer that stored `indice_key`, reversed: the output lies on that layer's input rows.

    The two must have the same `kernel_size`, and this one's input must lie on that one's output rows.

    Features go from [rows, in_channels] to [output rows, out_channels]. `weight` is
    [out_channels, *kernel_size, in_channels / groups], and `bias` [out_channels]. A size is an int, or one for each
    axis. `SparseConvolution` describes the arguments from `indice_key` on.

    Example:
        x = sp.SparseConvTensor(torch.randn(2, 4), torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3]]), [8, 8, 8], 1)
        coarse = sp.SparseConv3d(4, 16, 2, stride=2, indice_key="down")(x)
        y = sp.SparseInverseConv3d(16, 8, 2, indice_key="down")(coarse)
        assert y.features.shape == (2, 8) and y.spatial_shape == [8, 8, 8]
    """

    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: Hashable,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options: dict[str, Any] = {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        options |= {"device": device, "dtype": dtype}
        super().__init__(self._ndim, in_channels, out_channels, kernel_size, bias=bias, inverse=True, **options)
        self.large_kernel_fast_algo = large_kernel_fast_algo


class SubMConv1d(_SubMConv):
    """A submanifold convolution on 1 spatial axis."""

    _ndim = 1


class SubMConv2d(_SubMConv):
    """A submanifold convolution on 2 spatial axes."""

    _ndim = 2


class SubMConv3d(_SubMConv):
    """A submanifold convolution on 3 spatial axes."""

    _ndim = 3


class SubMConv4d(_SubMConv):
    """A submanifold convolution on 4 spatial axes."""

    _ndim = 4


class SparseConv1d(_SparseConv):
    """A regular convolution on 1 spatial axis."""

    _ndim = 1


class SparseConv2d(_SparseConv):
    """A regular convolution on 2 spatial axes."""

    _ndim = 2


class SparseConv3d(_SparseConv):
    """A regular convolution on 3 spatial axes."""

    _ndim = 3


class SparseConv4d(_SparseConv):
    """A regular convolution on 4 spatial axes."""

    _ndim = 4


class SparseConvTranspose1d(_SparseConvTranspose):
    """A transposed convolution on 1 spatial axis."""

    _ndim = 1


class SparseConvTranspose2d(_SparseConvTranspose):
    """A transposed convolution on 2 spatial axes."""

    _ndim = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    """A transposed convolution on 3 spatial axes."""

    _ndim = 3


class SparseConvTranspose4d(_SparseConvTranspose):
    """A transposed convolution on 4 spatial axes."""

    _ndim = 4


class SparseInverseConv1d(_SparseInverseConv):
    """An inverse convolution on 1 spatial axis."""

    _ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    """An inverse convolution on 2 spatial axes."""

    _ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    """An inverse convolution on 3 spatial axes."""

    _ndim = 3


class SparseInverseConv4d(_SparseInverseConv):
    """An inverse convolution on 4 spatial axes."""

    _ndim = 4


SparseConvolutionBase = SparseConvolution
"""spconv 2.x keeps a convolution's settings and `_conv_forward` in a class of this name."""

DEFAULT_SPARSE_CONV_TYPES = {
    kind
    for base in (_SparseConv, _SparseConvTranspose, _SubMConv, _SparseInverseConv)
    for kind in base.__subclasses__()
    if kind is not _SparseConvTranspose
}
"""The sixteen classes above."""
