"""The API of TorchSparse 1.4 and 2.0, or with a switch of 2.1, on spconv's engine. An independent implementation."""

from torchsparse import _interface, backends
from torchsparse import nn as nn  # not in __all__, where it would take the place of torch.nn
from torchsparse.operators import cat
from torchsparse.tensor import PointTensor, SparseTensor

__all__ = ["PointTensor", "SparseTensor", "backends", "cat"]
__version__ = "2.1.0" if _interface.IS_2_1 else "1.4.0"
__getattr__ = _interface.names_of_2_1(__name__, "generative_add")
