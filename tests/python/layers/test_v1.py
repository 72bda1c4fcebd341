"""The API of spconv 1.x."""

import copy
import importlib
import pickle
import warnings

import pytest
import torch
from torch import nn

import spconv
import spconv.pytorch as sp
from cases import KINDS, assert_on_sites, assert_same, listed, outcome, random_sites, sparse, usual_geometry
from reference import DenseConv, Geometry, Pairs


@pytest.mark.parametrize("name", ["conv", "modules", "pool", "ops", "functional", "tables", "identity", "utils"])
def test_submodules_import(name):
    assert importlib.import_module(f"spconv.{name}") is getattr(spconv, name)


def test_tensor():
    x = sparse(random_sites(84), api=spconv)
    assert x.sparity == 1 / 8
    for layer in spconv.SubMConv3d(4, 4, 3), spconv.SubMConv3d(4, 4, 1), spconv.SparseMaxPool3d(2):
        for y in layer(x), layer(sparse(random_sites())):
            y.features = torch.ones(len(y.indices), 2)
            assert y.dense().sum() == 2 * len(y.indices)


@pytest.mark.parametrize("kind", KINDS)
def test_layers_match_dense(kind, device):
    sites = random_sites(device=device)
    reference, x = DenseConv(usual_geometry(kind), sites), sparse(sites, 4, torch.float64, spconv)
    if kind == "inverse":
        x = spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="a").to(device).double()(x).detach()
        layer = spconv.SparseInverseConv3d(4, 5, 3, "a")
    else:
        make = {"subm": spconv.SubMConv3d, "regular": spconv.SparseConv3d, "transposed": spconv.SparseConvTranspose3d}
        layer = make[kind](4, 5, 3, 2, 1, use_hash=True, algo=spconv.ConvAlgo.Batch)
    leaves = [x.features.requires_grad_(), *layer.to(device).double().parameters()]
    assert layer.weight.shape == (3, 3, 3, 4, 5)
    y, expected = layer(x), reference.convolve(x.features, layer.weight.permute(4, 0, 1, 2, 3)) + layer.bias
    assert_on_sites(y, reference.output)
    torch.testing.assert_close(y.features, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), leaves) for t in (y.features, expected)))


@pytest.mark.parametrize("kernel", [1, 3])
def test_groups(kernel):
    old, new, x = (
        spconv.SubMConv3d(4, 6, kernel, groups=2),
        sp.SubMConv3d(4, 6, kernel, groups=2),
        sparse(random_sites()),
    )
    new.load_state_dict({"weight": old.weight.movedim(-1, 0), "bias": old.bias})
    torch.testing.assert_close(old(x).features, new(x).features)


def test_pointwise_layers_ignore_padding_but_not_stride():
    x = listed([[0, 0, 1], [0, 2, 0]], [[1, 0], [0, 1]], [4, 4], api=spconv)
    padded, strided = spconv.SparseConv2d(2, 3, 1, 1, 1, bias=False), spconv.SparseConv2d(2, 3, 1, 2, bias=False)
    padded.weight.data = strided.weight.data = torch.arange(6.0).view(1, 1, 2, 3)
    assert (padded(x).features.tolist(), padded(x).spatial_shape) == ([[0, 1, 2], [3, 4, 5]], [4, 4])
    assert (strided(x).features.tolist(), strided(x).indices.tolist()) == ([[3, 4, 5]], [[0, 1, 0]])


def test_initial_weights():
    layer = spconv.SubMConv3d(8, 256, (5, 3, 1))
    for parameter, bound in (layer.weight, (3 * 1 * 8 * 256) ** -0.5), (layer.bias, (8 * 15) ** -0.5):
        assert 0.9 * bound < parameter.abs().max() <= bound * (1 + 1e-6)


def test_one_dict_is_shared():
    sites = random_sites()
    x, down = sparse(sites, api=spconv), spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="a")
    y = down(x)
    assert y.indice_dict is x.indice_dict
    assert_same(down(x), y)  # which 2.x refuses
    sibling = spconv.SparseMaxPool3d(3, 2, 1)(x)
    assert_on_sites(spconv.SparseInverseConv3d(4, 4, 3, "a")(sibling), sites)

    reference = Pairs(usual_geometry("regular"), sites)
    out_indices, indices, pairs, counts, shape = x.indice_dict["a"]
    assert torch.equal(out_indices, reference.output.indices)
    assert torch.equal(indices, sites.indices)
    assert (pairs.shape, counts.tolist()) == ((2, 27, 150), [len(rows) for _, rows in reference.taps])
    assert shape == x.indice_dict["a"][-1] == sites.shape


@pytest.mark.parametrize(
    ("first", "second"),
    [((1, 3, 3), (3, 1, 3)), ((3, 1, 1), (1, 3, 1)), ((3, 1, 1), (1, 1, 3)), ((1, 3, 3), (3, 3, 3))],
)
def test_cylinder3d_runs_on_the_first_geometry(first, second, device):
    sites = random_sites(device=device)
    x = sparse(sites, 4, torch.float64, spconv)
    spconv.SubMConv3d(4, 4, first, indice_key="a").to(device).double()(x)
    layer = spconv.SubMConv3d(4, 5, second, bias=False, indice_key="a").to(device).double()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y, _ = layer(x), layer(x)
    assert ["'a'" in str(warning.message) for warning in caught] == [True]

    reference = Pairs(Geometry.of("subm", first), sites)
    expected = reference.convolve(x.features, layer.weight.view(-1, 4, 5)[: len(reference.taps)].permute(2, 0, 1))
    torch.testing.assert_close(y.features, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), layer.weight) for t in (y.features, expected)))


@pytest.mark.filterwarnings("ignore:indice_key")
def test_first_geometry_worked_example():
    x = listed([[0, 0, 0], [0, 0, 1], [0, 1, 0]], [1, 2, 4], [2, 2], api=spconv)
    spconv.SubMConv2d(1, 1, (1, 3), indice_key="a")(x)
    layer = spconv.SubMConv2d(1, 1, (3, 1), bias=False, indice_key="a")
    layer.weight.data.view(-1).copy_(torch.tensor([1.0, 10.0, 100.0]))
    assert layer(x).features.flatten().tolist() == [210, 21, 40]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (spconv.SubMConv3d(4, 4, (1, 3, 3), indice_key="a"), "9 taps for 27"),
        (spconv.SparseInverseConv3d(4, 4, 4, "a"), "64 taps for 27"),
        (spconv.SparseInverseConv3d(4, 4, 3, "b"), "'b'"),
    ],
)
def test_keys_that_cannot_work(layer, message):
    with pytest.raises(ValueError, match=message):
        layer(spconv.SubMConv3d(4, 4, 3, indice_key="a")(sparse(random_sites(), api=spconv)))


def test_an_entry_written_by_hand_is_refused():
    y = spconv.SparseConv3d(4, 4, 2, 2, indice_key="a")(sparse(random_sites(), api=spconv))
    y.indice_dict["b"] = tuple(y.indice_dict["a"])
    with pytest.raises(TypeError, match="'b' holds a tuple"):
        spconv.SparseInverseConv3d(4, 4, 2, "b")(y)


@pytest.mark.parametrize("module", [nn.Tanh(), nn.BatchNorm1d(4)], ids=["plain", "fused"])
def test_sequential_stores_into_the_callers_tensor(module):
    x = sparse(random_sites(), api=spconv)
    expected = module(x.features)
    assert spconv.SparseSequential(module)(x) is x
    torch.testing.assert_close(x.features, expected)


def test_tables_take_their_second_input():
    a, b = listed([[0, 0]], [1], [2], api=spconv), listed([[0, 1]], [2], [2], api=spconv)
    for table, expected in (spconv.JoinTable(), [[1, 2]]), (spconv.AddTable(), [[3]]):
        y = table([a, b])
        assert y.features.tolist() == expected
        assert y.indices is b.indices
        assert y.indice_dict is b.indice_dict


def test_ops_and_functional():
    x = sparse(random_sites(), api=spconv)
    layers = spconv.SubMConv3d(4, 5, 3, bias=False), spconv.SparseConv3d(4, 5, 3, bias=False, indice_key="a")
    for layer, function in zip(
        layers, (spconv.functional.indice_subm_conv, spconv.functional.indice_conv), strict=True
    ):
        indices, *pairs = spconv.ops.get_indice_pairs(x.indices, x.batch_size, x.spatial_shape, subm=layer.subm)
        y = layer(x)
        torch.testing.assert_close(function(x.features, layer.weight, *pairs, len(indices), layer.algo), y.features)
    up = spconv.SparseInverseConv3d(5, 2, 3, "a", bias=False)
    back = spconv.functional.indice_inverse_conv(y.features, up.weight, *pairs, len(x.indices), up.algo)
    torch.testing.assert_close(back, up(y).features)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies(duplicate):
    x = spconv.SparseConv3d(4, 4, 2, 2, indice_key="a")(sparse(random_sites(), api=spconv))
    net = spconv.SparseSequential(spconv.SparseInverseConv3d(4, 4, 2, "a"), nn.BatchNorm1d(4))
    twin = duplicate(x)
    twin.features = twin.features + 0
    torch.testing.assert_close(outcome(duplicate(net), twin), outcome(net, x), rtol=0, atol=0)
