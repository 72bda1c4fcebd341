"""An ordinary convolution takes a native shortcut, which changes only the time."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import spconv.pytorch as sp
from cases import assert_same_bits, outcome, random_sites, sparse
from spconv._native import _C

CHANNELS = 8


def subm(kernel=3, **options):
    return sp.SubMConv3d(CHANNELS, CHANNELS, kernel, indice_key="k", **options)


def strided(key="down", **options):
    return sp.SparseConv3d(CHANNELS, CHANNELS, 3, 2, 1, indice_key=key, **options)


def normed(conv, **options):
    return sp.SparseSequential(conv, nn.BatchNorm1d(CHANNELS, **options), nn.ReLU())


@pytest.fixture
def x(device):
    with torch.no_grad():
        return subm().to(device)(sparse(random_sites(device=device), CHANNELS))


@pytest.fixture
def taken(monkeypatch):
    """The results that came by the shortcut."""
    results, shortcut = [], _C.conv_shortcut

    def logged(*arguments):
        out = shortcut(*arguments)
        results.extend([] if out is None else [out])
        return out

    monkeypatch.setattr(_C, "conv_shortcut", logged)
    return results


def activating():
    layer = subm()
    layer.act_type = "ReLU"
    return layer


def parametrized():
    return parametrize.register_parametrization(subm(), "weight", nn.Tanh())


LAYERS = {
    "plain": (subm, True),
    "without a bias": (lambda: subm(bias=False), True),
    "native": (lambda: subm(algo=sp.ConvAlgo.Native), True),
    "relu": (lambda: sp.SparseSequential(subm(), nn.ReLU()), True),
    "norm": (lambda: sp.SparseSequential(subm(), nn.BatchNorm1d(CHANNELS)), True),
    "norm and relu": (lambda: normed(subm()), True),
    "norm in eval": (lambda: normed(subm()).eval(), True),
    "cumulative norm": (lambda: normed(subm(), momentum=None), False),
    "without a key": (lambda: sp.SubMConv3d(CHANNELS, CHANNELS, 3, dilation=2), True),
    "new key": (lambda: normed(sp.SubMConv3d(CHANNELS, CHANNELS, 5, indice_key="new")), True),
    "strided": (lambda: normed(strided(record_voxel_count=True)), True),
    "transposed": (lambda: sp.SparseConvTranspose3d(CHANNELS, CHANNELS, 2, 2), True),
    "strided and back": (lambda: sp.SparseSequential(strided(), sp.SparseInverseConv3d(CHANNELS, 4, 3, "down")), True),
    "gather and scatter": (lambda: subm(algo=sp.ConvAlgo.GatherScatter), False),
    "groups": (lambda: subm(groups=2), False),
    "pointwise": (lambda: subm(1), False),
    "activation": (activating, False),
    "parametrized": (parametrized, False),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("autocast", [False, True])
def test_it_gives_the_bits_of_the_long_way(name, autocast, x, device, taken, monkeypatch):
    make, has_shortcut = LAYERS[name]
    layer = make().to(device)
    twin = copy.deepcopy(layer)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual = [outcome(layer, x) for _ in range(2)]
        assert bool(taken) == has_shortcut
        monkeypatch.setattr(_C, "conv_shortcut", lambda *_: None)
        assert_same_bits(actual, [outcome(twin, x) for _ in range(2)])
    assert_same_bits(layer.state_dict(), twin.state_dict())


def test_the_output_has_keys_and_a_shape_of_its_own(x, device, taken):
    layer = subm().to(device)
    layer(x)  # which makes its plan
    x.note = "kept"
    y = layer(x)
    assert taken[-1] is y
    assert y.note == "kept" and y.indices is x.indices and y.indice_dict == x.indice_dict
    y.indice_dict.clear()
    y.spatial_shape[0] += 1
    assert list(x.indice_dict) == ["k"] and x.spatial_shape == [6, 7, 8]


def test_a_new_rulebook_is_stored_in_the_output_alone(x, device, taken):
    layer = strided().to(device)
    expected, y = layer(x), layer(x)
    assert taken[-1] is y
    assert list(y.indice_dict) == ["k", "down"] and list(x.indice_dict) == ["k"]
    assert y.spatial_shape == [3, 4, 4] and x.spatial_shape == [6, 7, 8]
    assert_same_bits(y.indices, expected.indices)


def test_what_the_long_way_refuses_is_refused(x, device):
    coarse = strided().to(device)(x)
    on_the_same_input = x.shadow_copy()
    on_the_same_input.indice_dict = coarse.indice_dict
    flat = sp.SubMConv2d(CHANNELS, CHANNELS, 3)
    one_site = sp.SparseConv3d(CHANNELS, CHANNELS, (6, 7, 8))
    first_sample = x.select_by_index(x.indices[:, 0] == 0)
    for layer, given, message in [
        (strided(), on_the_same_input, "in use already"),
        (flat, x, "takes 2 spatial axes"),
        (strided(), x.replace_feature(x.features[1:]), "features have 149 rows"),
        (normed(one_site), first_sample, "more than 1 value per channel"),
    ]:
        layer.to(device)
        for _ in range(2):  # the first call makes its plan
            with pytest.raises(ValueError, match=message):
                layer(given)


def test_a_key_without_a_hash_is_refused_before_anything_is_built(x, device):
    layer = strided(["down"], record_voxel_count=True).to(device)
    for _ in range(2):
        with pytest.raises(TypeError, match="unhashable"):
            layer(x)
    assert layer.get_max_num_voxels() == 0


def test_edits_that_break_the_key_are_refused(x, device):
    layer = subm().to(device)
    layer(x)
    with pytest.raises(ValueError, match="rows"):
        layer(x.replace_feature(x.features[1:]))
    wider = x.shadow_copy()
    wider.spatial_shape[0] += 1
    with pytest.raises(ValueError, match="holds a rulebook for 150 rows"):
        layer(wider)
    fewer = x.shadow_copy()
    fewer.indices = x.indices[1:]
    with pytest.raises(ValueError, match="indices have 149"):
        layer(fewer)
    dilated = subm(dilation=2).to(device)
    for _ in range(2):  # the first call makes its plan
        with pytest.raises(ValueError, match="but this layer has"):
            dilated(x)
    layer.dilation[0] = 2
    with pytest.raises(ValueError, match="but this layer has"):
        layer(x)


def test_a_key_that_holds_none_is_free(x, device):
    layer = subm().to(device)
    expected = layer(x).features
    x.indice_dict["k"] = None
    assert_same_bits(layer(x).features, expected)


def test_parameters_may_be_fetched_as_they_are_read(x, device):
    class Doubling(dict):
        def __getitem__(self, name):
            return 2 * super().__getitem__(name)

    layer = subm().to(device)
    expected = 2 * layer(x).features
    layer._parameters = Doubling(layer._parameters)
    assert_same_bits(layer(x).features, expected)


def test_a_tensor_that_asks_for_more_goes_the_long_way(x, device, taken, monkeypatch):
    class Marking(sp.SparseConvTensor):
        def replace_feature(self, feature):
            out = super().replace_feature(feature)
            out.is_marked = True
            return out

    layer = subm().to(device)
    expected = layer(x).features
    taken.clear()
    assert layer(Marking(x.features, x.indices, x.spatial_shape, 2, indice_dict=x.indice_dict)).is_marked
    assert_same_bits(layer(pickle.loads(pickle.dumps(x))).features, expected)
    forced = x.shadow_copy()
    forced.force_algo = sp.ConvAlgo.GatherScatter
    torch.testing.assert_close(layer(forced).features, expected)
    replaced = []
    original = sp.SparseConvTensor.replace_feature
    monkeypatch.setattr(sp.SparseConvTensor, "replace_feature", lambda *given: replaced.append(1) or original(*given))
    layer(x)
    assert replaced and not taken
