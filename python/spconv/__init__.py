"""Sparse convolution for PyTorch. `spconv.pytorch` has the API of spconv 2.x, and this module that of 1.x."""

import sys

from spconv import constants, utils
from spconv._v1 import conv, functional, modules, ops, pool, tables
from spconv._v1.conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from spconv._v1.modules import RemoveGrid, SparseModule, SparseSequential, ToDense
from spconv._v1.pool import SparseMaxPool2d, SparseMaxPool3d
from spconv._v1.tables import AddTable, ConcatTable, JoinTable
from spconv._v1.tensor import SparseConvTensor
from spconv.core import AlgoHint, ConvAlgo
from spconv.pytorch import identity
from spconv.pytorch.core import scatter_nd
from spconv.pytorch.identity import Identity

__version__ = "2.4.0"  # never with a suffix: frameworks parse it as numbers
SPCONV_VERSION_NUMBERS = [int(number) for number in __version__.split(".")]

# So that `import spconv.conv` and `from spconv.modules import ...` work.
for _module in (conv, functional, identity, modules, ops, pool, tables):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module

__all__ = [
    "SPCONV_VERSION_NUMBERS",
    "AddTable",
    "AlgoHint",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "constants",
    "conv",
    "functional",
    "identity",
    "modules",
    "ops",
    "pool",
    "scatter_nd",
    "tables",
    "utils",
]
