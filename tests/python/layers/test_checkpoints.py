"""Checkpoints of every spconv release load, and give the outputs that they gave there."""

import runpy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import spconv
import spconv.pytorch as sp
from cases import assert_same, assert_same_bits, random_sites, sparse

# Layers as (in, out, kernel).
DECIDER, SQUARE, POINTWISE, CUBE = (4, 16, 3), (16, 16, 3), (16, 16, 1), (3, 3, 3)


def model(*layers, api=sp):
    """A plain container, so that no module of ours sees the whole checkpoint."""
    return nn.ModuleList(nn.ModuleDict({"conv": api.SubMConv3d(*layer)}) for layer in layers)


def saved_by(layout, net):
    """The checkpoint that a release with this layout would hold for a `spconv.pytorch` network."""
    state = {key: value.clone() for key, value in net.state_dict().items()}
    for name, layer in net.named_modules(remove_duplicate=False):
        if isinstance(layer, sp.conv.SparseConvolution):
            weight = state[f"{name}.weight"]
            moved = {"KRSC": weight, "RSKC": weight.movedim(0, -2), "RSCK": weight.movedim(0, -1)}[layout]
            state[f"{name}.weight"] = weight.view(moved.shape) if layer.conv1x1 else moved.contiguous()
    return state


def assert_equivalent(loaded, original):
    for a, b in zip(loaded, original, strict=True):
        x = sparse(random_sites(30, (4, 4, 4)), b.conv.in_channels)
        assert a.conv.weight.is_contiguous()
        assert_same(a.conv(x), b.conv(x))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
@pytest.mark.parametrize("layout", ["RSCK", "RSKC", "KRSC"])
@pytest.mark.parametrize(
    "layers",
    [[DECIDER, SQUARE, POINTWISE, CUBE], [CUBE, SQUARE, POINTWISE, DECIDER], [SQUARE, (16, 5, 1)], [(3, 16, 3), CUBE]],
    ids=["decided-first", "decided-last", "decided-by-pointwise", "three-channels"],
)
def test_the_layout_is_told_from_the_layers_that_show_it(layers, layout, api, assign):
    original, loaded = model(*layers), model(*layers, api=api)
    checkpoint = saved_by(layout, original)
    loaded.load_state_dict(checkpoint, assign=assign)
    assert_equivalent(loaded, original)
    assert_same_bits(checkpoint, saved_by(layout, original))

    again = model(*layers, api=api)
    again.load_state_dict(loaded.state_dict())
    assert_same_bits(again.state_dict(), loaded.state_dict())
    assert_same_bits(dict(sp.convert_state_dict(again, checkpoint)), dict(loaded.state_dict()))


def test_worked_1x_weights(device):
    net = sp.SparseSequential(sp.SubMConv1d(2, 3, 3, bias=False), sp.SubMConv1d(3, 2, 1, bias=False)).to(device)
    net.load_state_dict({"0.weight": torch.arange(18.0).view(3, 2, 3), "1.weight": torch.arange(6.0).view(1, 3, 2)})
    x = sparse(random_sites(1, (4,), device=device), torch.tensor([[0.0, 1.0]], device=device))
    assert net[0](x).features.tolist() == [[9, 10, 11]]
    assert net(x).features.tolist() == [[0 * 9 + 2 * 10 + 4 * 11, 1 * 9 + 3 * 10 + 5 * 11]]


@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_every_kind_of_layer_converts(layout):
    def network():
        return sp.SparseSequential(
            sp.SparseConv3d(4, 5, (3, 1, 2), 2, indice_key="a"),
            sp.SparseInverseConv3d(5, 6, (3, 1, 2), "a"),
            sp.SparseConvTranspose3d(6, 6, 2, 2),
            sp.SparseConv3d(6, 3, 1, 2),
        )

    original, loaded, x = network(), network(), sparse(random_sites())
    loaded.load_state_dict(saved_by(layout, original))
    assert_same(loaded(x), original(x))


@pytest.mark.parametrize("stem", [(4, 16, 5), (16, 16, 5)])
def test_release_2_1_stored_large_kernels_in_another_layout(stem):
    original, loaded = model(stem, SQUARE), model(stem, SQUARE)
    loaded.load_state_dict(saved_by("KRSC", original) | {"0.conv.weight": saved_by("RSKC", original)["0.conv.weight"]})
    assert_equivalent(loaded, original)


def test_release_2_1_stored_native_layers_in_another_layout():
    """SphereFormer asks for the Native algorithm in its strided layers only."""
    original, loaded = (model(SQUARE, (*SQUARE, 1, 0, 1, 1, True, None, sp.ConvAlgo.Native)) for _ in range(2))
    loaded.load_state_dict(saved_by("KRSC", original) | {"1.conv.weight": saved_by("RSKC", original)["1.conv.weight"]})
    assert_equivalent(loaded, original)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("shared", ["layer", "weight"])
@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_a_weight_with_two_names_is_converted_once(layout, shared, assign):
    original, loaded = (model(SQUARE, SQUARE, DECIDER) for _ in range(2))
    for net in original, loaded:
        if shared == "layer":
            net[1] = net[0]
        else:
            net[1].conv.weight = net[0].conv.weight
    loaded.load_state_dict(saved_by(layout, original), assign=assign)
    assert_equivalent(loaded, original)


def test_converting_a_checkpoint_with_other_keys_is_refused():
    net = model(SQUARE)
    wrapped = {f"module.{key}": value for key, value in saved_by("RSCK", net).items()}
    with pytest.raises(ValueError, match=r"'0\.conv\.weight'.*'module\.0\.conv\.weight'"):
        sp.convert_state_dict(net, wrapped, "RSCK")


def test_the_environment_names_the_layout(monkeypatch):
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", "RSKC")
    assert runpy.run_path(spconv.constants.__file__)["SAVED_WEIGHT_LAYOUT"] == "RSKC"


@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_an_undecided_layout_must_be_named(layout, monkeypatch):
    original = model(SQUARE, POINTWISE)
    checkpoint = saved_by(layout, original)
    model(DECIDER).load_state_dict(saved_by(layout, model(DECIDER)))  # says nothing about the next checkpoint
    how = r"0\.conv\.weight.*convert_state_dict.*SPCONV_SAVED_WEIGHT_LAYOUT"
    with pytest.raises(RuntimeError, match=how):
        model(SQUARE, POINTWISE).load_state_dict(checkpoint, strict=False)
    with pytest.raises(ValueError, match=how):
        sp.convert_state_dict(original, checkpoint)

    loaded = model(SQUARE, POINTWISE)
    loaded.load_state_dict(sp.convert_state_dict(loaded, checkpoint, layout))
    assert_equivalent(loaded, original)

    monkeypatch.setattr(spconv.constants, "SAVED_WEIGHT_LAYOUT", layout)
    for state in checkpoint, original.state_dict():
        loaded = model(SQUARE, POINTWISE)
        loaded.load_state_dict(state)
        assert_equivalent(loaded, original)


def test_layers_that_need_no_layout_load_without_one():
    layers = POINTWISE, (1, 1, 3)
    original, loaded = model(*layers), model(*layers)
    loaded.load_state_dict(saved_by("RSCK", original))
    assert_equivalent(loaded, original)


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
@pytest.mark.parametrize("layer", [CUBE, SQUARE])
def test_a_layers_own_layout_needs_no_naming(layer, api):
    original, loaded = model(layer, api=api), model(layer, api=api)
    loaded.load_state_dict(original.state_dict())
    assert_equivalent(loaded, original)


def test_a_model_with_layers_of_both_apis_reloads():
    original, loaded = (model(DECIDER).extend(model(DECIDER, SQUARE, api=spconv)) for _ in range(2))
    loaded.load_state_dict(original.state_dict())
    assert_equivalent(loaded, original)


@pytest.mark.parametrize("other", ["RSKC", "KRSC"])
def test_layers_that_disagree(other):
    net = model(DECIDER, DECIDER)
    checkpoint = saved_by("RSCK", net) | {"1.conv.weight": saved_by(other, net)["1.conv.weight"]}
    with pytest.raises(RuntimeError, match=rf"0\.conv\.weight.*RSCK.*1\.conv\.weight.*{other}"):
        net.load_state_dict(checkpoint)


def test_wrong_shapes_and_names():
    net = model(DECIDER)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.conv\.weight"):
        net.load_state_dict(saved_by("RSCK", model((5, 16, 3))))
    with pytest.raises(ValueError, match="not RSKC"):
        sp.convert_state_dict(net, saved_by("RSCK", net), "RSKC")
    with pytest.raises(ValueError, match=r"'1\.x'"):
        sp.convert_state_dict(net, net.state_dict(), "1.x")


@pytest.mark.parametrize("layout", ["RSCK", "KRSC"])
def test_openpcdet_and_centerpoint_convert_weights_themselves(layout, monkeypatch):
    monkeypatch.setattr(spconv.constants, "SAVED_WEIGHT_LAYOUT", "RSCK")
    original, loaded = model(DECIDER, SQUARE), model(DECIDER, SQUARE)
    keys = {f"{n}.weight" for n, m in loaded.named_modules() if isinstance(m, sp.conv.SparseConvolution)}
    state = loaded.state_dict()
    for key, value in saved_by(layout, original).items():
        if key in keys and value.shape != state[key].shape:
            tries = value.transpose(-1, -2), value.permute(4, 0, 1, 2, 3)
            value = next(t for t in tries if t.shape == state[key].shape)
        state[key] = value
    loaded.load_state_dict(state)
    assert_equivalent(loaded, original)


def test_mmdetection3d_replaces_the_loader(monkeypatch):
    def load(self, state, prefix, metadata, strict, missing, unexpected, errors):
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state, prefix, metadata, strict, missing, unexpected, errors)
        for name, tensor in (self._parameters | self._buffers).items():
            if tensor is not None:
                value = state[prefix + name]
                tensor.data.copy_(value if metadata.get("version") == 2 else value.movedim(-1, 0))

    monkeypatch.setattr(sp.SparseModule, "_version", 2, raising=False)
    monkeypatch.setattr(sp.SparseModule, "_load_from_state_dict", load)
    original = model(DECIDER, SQUARE, CUBE)
    for checkpoint in saved_by("RSCK", original), original.state_dict():
        for api in sp, spconv:
            loaded = model(DECIDER, SQUARE, CUBE, api=api)
            loaded.load_state_dict(checkpoint)
            assert_equivalent(loaded, original)


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
def test_assign_takes_parameters_that_need_no_conversion(api):
    layers = CUBE, SQUARE, POINTWISE, DECIDER
    source = model(*layers, api=api)
    with torch.device("meta"):
        loaded = model(*layers, api=api)
    loaded.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    assert all(a is b for a, b in zip(loaded.parameters(), source.parameters(), strict=True))


@pytest.mark.parametrize("route", ["load", "assign", "convert"])
@pytest.mark.parametrize(("saver", "loader"), [(spconv, sp), (sp, spconv)], ids=["from-1.x", "into-1.x"])
def test_pruned_weights_are_converted_with_their_masks(saver, loader, route):
    original, loaded = (model(CUBE, SQUARE, POINTWISE, DECIDER, api=api) for api in (saver, loader))
    for block in (*original, *loaded):
        prune.random_unstructured(block.conv, "weight", 0.5)
    checkpoint = original.state_dict()
    if route == "convert":
        checkpoint = sp.convert_state_dict(loaded, checkpoint)
    loaded.load_state_dict(checkpoint, assign=route == "assign")
    for a, b in zip(loaded, original, strict=True):
        x = sparse(random_sites(30, (4, 4, 4)), b.conv.in_channels)
        torch.testing.assert_close(a.conv(x).features, b.conv(x).features)


@pytest.mark.parametrize("layers", [(CUBE, DECIDER), (DECIDER, CUBE)])
def test_a_computed_weight_in_another_layout_is_refused(layers):
    old, new = (model(*layers, api=api) for api in (spconv, sp))
    for net in old, new:
        nn.utils.parametrize.register_parametrization(net[layers.index(CUBE)].conv, "weight", nn.Tanh())
    new.load_state_dict(new.state_dict())
    with pytest.raises(RuntimeError, match="weight is computed"):
        new.load_state_dict(old.state_dict())
