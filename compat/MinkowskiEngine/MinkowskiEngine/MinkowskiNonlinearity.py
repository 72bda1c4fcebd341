"""Layers that take each row alone."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn

from MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from MinkowskiEngine.MinkowskiTensor import Tensor, check_tensor
from spconv.pytorch._interop import engine
from spconv.pytorch._torch_compat import CHILDREN


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """The PyTorch layer `MODULE`, with its arguments and held as `module`, on the features."""

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        check_tensor(self, input)
        module = self.__dict__[CHILDREN]["module"]
        if engine.may_skip(module, nn.ReLU):
            return input._with(input._values.rectified(module.inplace))
        return input._map(module)


def _layer(module: type[nn.Module]) -> type[MinkowskiNonlinearityBase]:
    members = {"MODULE": module, "__doc__": f"`nn.{module.__name__}` on the features.", "__module__": __name__}
    return type(f"Minkowski{module.__name__}", (MinkowskiNonlinearityBase,), members)


MinkowskiAlphaDropout = _layer(nn.AlphaDropout)
MinkowskiCELU = _layer(nn.CELU)
MinkowskiDropout = _layer(nn.Dropout)
MinkowskiELU = _layer(nn.ELU)
MinkowskiGELU = _layer(nn.GELU)
MinkowskiHardshrink = _layer(nn.Hardshrink)
MinkowskiHardsigmoid = _layer(nn.Hardsigmoid)
MinkowskiHardswish = _layer(nn.Hardswish)
MinkowskiHardtanh = _layer(nn.Hardtanh)
MinkowskiLeakyReLU = _layer(nn.LeakyReLU)
MinkowskiLogSigmoid = _layer(nn.LogSigmoid)
MinkowskiLogSoftmax = _layer(nn.LogSoftmax)
MinkowskiMish = _layer(nn.Mish)
MinkowskiPReLU = _layer(nn.PReLU)
MinkowskiRReLU = _layer(nn.RReLU)
MinkowskiReLU = _layer(nn.ReLU)
MinkowskiReLU6 = _layer(nn.ReLU6)
MinkowskiSELU = _layer(nn.SELU)
MinkowskiSiLU = _layer(nn.SiLU)
MinkowskiSigmoid = _layer(nn.Sigmoid)
MinkowskiSoftmax = _layer(nn.Softmax)
MinkowskiSoftmin = _layer(nn.Softmin)
MinkowskiSoftplus = _layer(nn.Softplus)
MinkowskiSoftshrink = _layer(nn.Softshrink)
MinkowskiSoftsign = _layer(nn.Softsign)
MinkowskiTanh = _layer(nn.Tanh)
MinkowskiTanhshrink = _layer(nn.Tanhshrink)
MinkowskiThreshold = _layer(nn.Threshold)


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """coef * sin(features @ kernel + bias)."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Tensor) -> Tensor:
        check_tensor(self, input)
        return input._map(lambda features: self.coef * torch.sin(features.mm(self.kernel) + self.bias))
