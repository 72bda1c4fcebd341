"""Layers."""

from torchsparse import _interface
from torchsparse.nn import functional, utils
from torchsparse.nn.modules import BatchNorm, Conv3d, GlobalAvgPool, GlobalMaxPool, GroupNorm, LeakyReLU, ReLU

__all__ = ["BatchNorm", "Conv3d", "GlobalAvgPool", "GlobalMaxPool", "GroupNorm", "LeakyReLU", "ReLU"]
__all__ += ["functional", "utils"]
__getattr__ = _interface.names_of_2_1(__name__, "InstanceNorm", "SiLU")
