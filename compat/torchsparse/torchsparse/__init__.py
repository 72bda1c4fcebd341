"""The API of TorchSparse 1.4 and 2.0, or with a switch of 2.1, on spconv's engine. An independent implementation."""

import sys

from torchsparse import _interface, backend, backends
from torchsparse import nn as nn  # not in __all__, where it would take the place of torch.nn
from torchsparse.operators import cat
from torchsparse.tensor import PointTensor, SparseTensor

__all__ = ["PointTensor", "SparseTensor", "backend", "backends", "cat"]
__version__ = "2.1.0" if _interface.IS_2_1 else "1.4.0"
__getattr__ = _interface.names_of_2_1(__name__, "generative_add")

# The original has these modules as packages, and programs import from their files.
_FILES = {
    "nn.functional": "activation conv count devoxelize downsample hash pooling query voxelize",
    "nn.modules": "activation conv norm pooling",
    "nn.utils": "apply kernel",
    "utils": "utils",
}
sys.modules.update(
    (f"{__name__}.{module}.{file}", sys.modules[f"{__name__}.{module}"])
    for module, files in _FILES.items()
    for file in files.split()
)
