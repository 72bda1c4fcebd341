"""Sparse convolution for PyTorch, with the API of spconv 2.x."""

from spconv._native import _C
from spconv.core import ConvAlgo
from spconv.pytorch import (
    _moved,  # noqa: F401 (importing it lets old pickles load)
    constants,
    conv,
    core,
    functional,
    hash,
    identity,
    modules,
    ops,
    pool,
    spatial,
    tables,
    utils,
)
from spconv.pytorch._deploy.capture import capture
from spconv.pytorch._deploy.export import export, export_onnx
from spconv.pytorch._deploy.load import load
from spconv.pytorch._fuse import fuse
from spconv.pytorch._int8 import to_int8
from spconv.pytorch._layers.checkpoint import convert_state_dict
from spconv.pytorch._layers.voxelize import Voxelize
from spconv.pytorch._profile import profile
from spconv.pytorch._toolbox.group_norm import SparseGroupNorm
from spconv.pytorch._toolbox.levels import JoinLevels
from spconv.pytorch._toolbox.onto import SparseConvOnto1d, SparseConvOnto2d, SparseConvOnto3d, SparseConvOnto4d
from spconv.pytorch._toolbox.samples import SparseInstanceNorm, broadcast_add, broadcast_mul, split_batch
from spconv.pytorch._toolbox.unpool import (
    SparseAvgUnpool1d,
    SparseAvgUnpool2d,
    SparseAvgUnpool3d,
    SparseAvgUnpool4d,
    SparseMaxUnpool1d,
    SparseMaxUnpool2d,
    SparseMaxUnpool3d,
    SparseMaxUnpool4d,
)
from spconv.pytorch.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.identity import Identity
from spconv.pytorch.modules import (
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseLayerNorm,
    SparseModule,
    SparseReLU,
    SparseSequential,
    ToDense,
    assign_name_for_sparse_modules,
)
from spconv.pytorch.pool import (
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseAvgPool4d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseGlobalSumPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
    SparseSumPool1d,
    SparseSumPool2d,
    SparseSumPool3d,
    SparseSumPool4d,
)
from spconv.pytorch.spatial import prune, union
from spconv.pytorch.tables import AddTable, ConcatTable, JoinTable

CapacityError = _C.CapacityError
CapacityError.__doc__ = "An input or a layer has more rows than its capacity. The message names it and the rows needed."

__all__ = [
    "AddTable",
    "CapacityError",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinLevels",
    "JoinTable",
    "RemoveGrid",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseAvgPool4d",
    "SparseAvgUnpool1d",
    "SparseAvgUnpool2d",
    "SparseAvgUnpool3d",
    "SparseAvgUnpool4d",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvOnto1d",
    "SparseConvOnto2d",
    "SparseConvOnto3d",
    "SparseConvOnto4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseGlobalSumPool",
    "SparseGroupNorm",
    "SparseIdentity",
    "SparseInstanceNorm",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseLayerNorm",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseMaxUnpool1d",
    "SparseMaxUnpool2d",
    "SparseMaxUnpool3d",
    "SparseMaxUnpool4d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSumPool1d",
    "SparseSumPool2d",
    "SparseSumPool3d",
    "SparseSumPool4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "Voxelize",
    "assign_name_for_sparse_modules",
    "broadcast_add",
    "broadcast_mul",
    "capture",
    "constants",
    "conv",
    "convert_state_dict",
    "core",
    "export",
    "export_onnx",
    "functional",
    "fuse",
    "hash",
    "identity",
    "load",
    "modules",
    "ops",
    "pool",
    "profile",
    "prune",
    "spatial",
    "split_batch",
    "tables",
    "to_int8",
    "union",
    "utils",
]
