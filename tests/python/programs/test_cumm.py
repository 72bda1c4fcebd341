"""The bundled `cumm.tensorview`, and what spconv takes from a real one."""

import enum

import numpy as np
import pytest
import torch

import spconv.pytorch as sp
from cases import random_sites, sparse
from cumm import tensorview as tv
from cumm.tensorview.gemm import Activation
from spconv import utils


def test_arrays_go_in_and_out():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = tv.from_numpy(array)
    copy, view = tensor.numpy(), tensor.numpy_view()
    array[0, 0] = 9
    assert (tensor.shape, tensor.dim(1), tensor.ndim, tensor.size) == ([2, 3], 3, 2, 6)
    assert (copy[0, 0], view[0, 0]) == (0, 9)
    with pytest.raises(TypeError, match="array"):
        tv.from_numpy([1, 2])


def test_voxelizers_take_and_give_its_tensors(device):
    kind = utils.Point2VoxelCPU3d if device == "cpu" else utils.Point2VoxelGPU3d
    points = getattr(tv.from_numpy(np.float32([[2.5, 1.5, 0.5, 7]])), device)()
    voxels, coordinates, _ = kind([1, 1, 1], [0, 0, 0, 4, 4, 4], 4, 10, 2).point_to_voxel(points)
    assert isinstance(voxels, tv.Tensor)
    assert coordinates.cpu().numpy().tolist() == [[0, 1, 2]]


def test_activation_is_the_type_of_act_type():
    assert sp.SubMConv3d(1, 1, 3).act_type is tv.gemm.Activation.None_
    assert [int(each) for each in Activation] == [0, 1, 2, 3]


def test_a_real_cumms_activation_works():
    real = enum.Enum("Activation", "None_ ReLU Sigmoid LeakyReLU", start=0)
    layer, x = sp.SubMConv3d(4, 4, 3), sparse(random_sites())
    assert layer.act_type == real.None_ and layer.act_type != real.ReLU
    plain, layer.act_type = layer(x).features, real.ReLU
    assert torch.equal(layer(x).features, plain.relu())
