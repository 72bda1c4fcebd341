"""A program's subclass keeps its own names, and its own registration as a pytree."""

import dataclasses
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import spconv.pytorch as sp
from cases import assert_same, random_sites, sparse


def made_as(kind):
    x = sparse(random_sites())
    return kind(x.features, x.indices, x.spatial_shape, x.batch_size)


def test_a_program_registers_its_subclass_as_a_pytree():
    class Own(sp.SparseConvTensor):
        pass

    pytree.register_pytree_node(Own, lambda x: ([x.features], x), lambda leaves, x: x.replace_feature(*leaves))
    assert len(pytree.tree_leaves(made_as(Own))) == 1


class Stored(sp.SparseConvTensor):
    __slots__ = ("tag",)


def test_a_subclass_is_a_pytree_once_it_is_unpickled():
    x = sparse(random_sites())
    stored = object.__new__(Stored)  # as if another process had made it
    vars(stored).update(vars(x))
    stored.tag = 3
    loaded = pickle.loads(pickle.dumps(stored))
    assert loaded.tag == 3 and len(pytree.tree_leaves(loaded)) == 2


def test_a_subclass_is_a_pytree_once_a_compiled_function_makes_one():
    class Own(sp.SparseConvTensor):
        pass

    x = sparse(random_sites())
    make = torch.compile(lambda f: Own(2 * f, x.indices, [8, 8, 8], 2), fullgraph=True, backend="eager")
    assert torch.equal(pytree.tree_leaves(make(x.features))[0], 2 * x.features)


@pytest.mark.parametrize("name", ["dim", "device", "dtype", "_rest"])
def test_a_subclass_of_the_tensor_keeps_its_names(name):
    mixin = type("Mixin", (), {name: lambda self: 3})
    assert getattr(made_as(type("Mixed", (sp.SparseConvTensor, mixin), {})), name)() == 3
    x = made_as(type("Plain", (sp.SparseConvTensor,), {}))
    setattr(x, name, 3)
    assert getattr(sp.SubMConv3d(4, 4, 3)(x), name) == 3
    record = dataclasses.make_dataclass("Record", [name, "other"], bases=(sp.SparseConvTensor,))
    assert getattr(record(3, 4), name) == 3


@pytest.mark.parametrize("name", ["append", "extend"])
def test_a_child_may_have_the_name_of_a_list_method(name):
    conv, relu, x = sp.SubMConv3d(4, 4, 3), nn.ReLU(), sparse(random_sites())
    assigned = sp.SparseSequential(conv)
    setattr(assigned, name, relu)
    for model in assigned, sp.SparseSequential(OrderedDict([("0", conv), (name, relu)])):
        assert getattr(model, name) is relu
        assert_same(model(x), sp.SparseSequential(conv, relu)(x))


@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_a_convolution_may_hold_a_weight_shape(kind):
    layer, own = sp.SubMConv3d(4, 4, 3), torch.nn.Parameter(torch.ones(2))
    getattr(layer, f"register_{kind}")("weight_shape", own)
    assert layer.weight_shape is own and "weight_shape" in layer.state_dict()


def test_a_subclass_of_a_convolution_keeps_its_names():
    class Own(sp.SubMConv3d):
        @property
        def weight_shape(self):
            return "own"

        def _conv_forward(self, x):
            return super().forward(x)

        def forward(self, x):
            return self._conv_forward(x).minus()

    layer, plain, x = Own(4, 4, 3), sp.SubMConv3d(4, 4, 3), sparse(random_sites())
    plain.load_state_dict(layer.state_dict())
    assert layer.weight_shape == "own"
    assert_same(sp.SparseSequential(layer)(x), plain(x).minus())
