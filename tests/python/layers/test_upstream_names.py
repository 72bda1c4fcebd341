"""What programs written for spconv 1.x and 2.x import, subclass and unpickle."""

import copy
import copyreg
import io
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import fx, nn

import spconv
import spconv.pytorch as sp
from cases import assert_same, random_sites, sparse
from cumm.core_cc.tensorview_bind import Activation as StoredActivation
from spconv.core import Activation
from spconv.pytorch.core import IndiceData

close = torch.testing.assert_close


def doubling(self, training, x, weight, *rest, **options):
    return ORIGINAL(self, training, x, 2 * weight, *rest, **options)


ORIGINAL = sp.conv.SparseConvolution._conv_forward


class Doubled(sp.SubMConv3d):
    _conv_forward = doubling


RUNNERS = {
    "layer by layer": lambda model, x: lambda x: model[1:](model[0](x)),
    "sequential": lambda model, x: model,
    "fuse": lambda model, x: sp.fuse(model),
    "capture": lambda model, x: sp.capture(model, x, 200),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("how", ["subclass", "instance", "patch"])
def test_an_override_of_conv_forward_is_honoured(how, runner, device, monkeypatch):
    if runner == "compile" and torch.__version__ < (2, 11):
        pytest.skip("sparse layers enter graphs from PyTorch 2.11")
    layer = (Doubled if how == "subclass" else sp.SubMConv3d)(4, 4, 3)
    model = sp.SparseSequential(layer, nn.BatchNorm1d(4), nn.ReLU()).to(device).eval().requires_grad_(False)
    plain, x = sp.SubMConv3d(4, 4, 3).to(device), sparse(random_sites(device=device))
    plain.load_state_dict({"weight": 2 * layer.weight, "bias": layer.bias})
    expected = model[1:](plain(x)).features
    if how == "instance":
        layer._conv_forward = doubling.__get__(layer)
    elif how == "patch":
        monkeypatch.setattr(sp.conv.SparseConvolutionBase, "_conv_forward", doubling)
    torch.compiler.reset()
    with torch.no_grad():
        close(RUNNERS[runner](model, x)(x).features, expected)


def test_a_layer_with_a_target_refuses_an_override():
    layer, x = sp.SparseConvOnto3d(4, 4, 3), sparse(random_sites())
    layer._conv_forward = doubling.__get__(layer)
    with pytest.raises(TypeError, match="_conv_forward"):
        layer(x, x)


def test_an_override_that_comes_after_fuse():
    model, x = sp.SparseSequential(sp.SubMConv3d(4, 4, 3, bias=False), nn.ReLU()).eval(), sparse(random_sites())
    fused = sp.fuse(model)
    before = fused(x).features
    fused[0]._conv_forward = doubling.__get__(fused[0])
    close(fused(x).features, 2 * before)


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
@pytest.mark.parametrize("kernel", [1, 3])
def test_conv_forward_takes_the_callers_operands(kernel, api, device):
    layer, other = (api.SubMConv3d(4, 6, kernel, device=device) for _ in range(2))
    x = sparse(random_sites(device=device), api=api)
    added = x.replace_feature(torch.randn(150, 6, device=device))
    y = layer._conv_forward(True, x, other.weight, other.bias, added, act_type=Activation.LeakyReLU, act_alpha=0.25)
    close(y.features, nn.functional.leaky_relu(other(x).features + added.features, 0.25))
    y.features.sum().backward()
    assert layer.weight.grad is None and other.weight.grad.any()
    with pytest.raises(ValueError, match="int8"):
        layer._conv_forward(False, x, layer.weight, None, output_scale=1.0)
    with pytest.raises(ValueError, match="the weight must be"):
        layer._conv_forward(False, x, layer.weight.flatten(1), None)


class AsUpstreamPickles:
    """Reduces to `kind`, with the given state."""

    def __init__(self, kind, state):
        self.kind, self.state = kind, state

    def __reduce__(self):
        return copyreg._reconstructor, (self.kind, object, None), self.state


def test_layers_as_upstream_pickles_them(device):
    conv = sp.conv.SparseConvolution(3, 4, 4, act_type=Activation.ReLU, record_voxel_count=True)
    layers = [conv, sp.SparseMaxPool3d(2), sp.SparseAvgPool3d(2), sp.SparseGlobalAvgPool()]
    absent = {"_plan", "output_padding", "transposed", "inverse", "groups", "floor_at_zero"}
    states = [{name: value for name, value in vars(layer).items() if name not in absent} for layer in layers]
    states[0] |= {"act_type": AsUpstreamPickles(StoredActivation, 1), "_load_state_dict_pre_hooks": OrderedDict()}
    stored = [AsUpstreamPickles(type(layer), state) for layer, state in zip(layers, states, strict=True)]
    loaded = sp.SparseSequential(*pickle.loads(pickle.dumps(stored))).to(device)
    assert loaded[0].act_type is Activation.ReLU
    x = sparse(random_sites(device=device))
    close(loaded(x), sp.SparseSequential(*layers).to(device)(x))
    loaded[0]._register_load_state_dict_pre_hook(loaded[0]._load_weight_different_layout)
    loaded[0].load_state_dict(dict(conv.named_parameters()))


class Traced(nn.Module):
    def __init__(self, api):
        super().__init__()
        self.tensor = api.SparseConvTensor
        self.body = api.SparseSequential(api.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), sp.SparseReLU(), nn.Tanh())

    def forward(self, features, indices, batch_size):
        x = self.tensor(features, indices=indices, spatial_shape=[6, 7, 8], batch_size=batch_size)
        y = self.body(x) + x
        return y.replace_feature(y.features * 2).dense()


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
@pytest.mark.parametrize("leaf", [sp.SparseModule, sp.conv.SparseConvolution])
def test_fx_traces_a_model_whose_sparse_layers_are_leaves(leaf, api, device):
    class Leaves(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, leaf) or super().is_leaf_module(module, name)

    model, x = Traced(api).to(device).eval(), sparse(random_sites(device=device))
    traced = fx.GraphModule(model, Leaves().trace(model))
    close(traced(x.features, x.indices, 2), model(x.features, x.indices, 2))
    with pytest.raises(TypeError, match="is_leaf_module"):
        fx.symbolic_trace(model)


@pytest.mark.parametrize("duplicates", [0, 12])
@pytest.mark.parametrize("kind", [sp.pool.SparseMaxPool, sp.pool.SparseAvgPool, spconv.pool.SparseMaxPool])
def test_pooling_onto_the_inputs_rows(kind, duplicates, device):
    x = sparse(random_sites(40, (4, 4, 4), duplicates=duplicates, device=device), dtype=torch.float64)
    distance = (x.indices[:, None] - x.indices).abs()
    same, own = (distance == 0).all(2), torch.eye(len(distance), dtype=torch.bool, device=device)
    is_first = ~same.tril(-1).any(1)
    reads = (own | ((distance <= 1).all(2) & (distance[..., 0] == 0) & ~same & is_first))[..., None]
    layer = kind(3, 3, subm=True)
    without_gradient = layer(x)
    windows = x.features.requires_grad_() * reads
    expected = windows.sum(1) / reads.sum(1) if kind is sp.pool.SparseAvgPool else windows.amax(1).relu()
    actual = layer(x).features
    assert torch.equal(without_gradient.indices, x.indices)
    close((actual, without_gradient.features), (expected, expected))
    close(*(torch.autograd.grad(y.square().sum(), x.features) for y in (actual, expected)))


def test_an_entry_made_by_hand_runs_on_its_pairs(device):
    down, up = sp.SparseConv3d(4, 4, 2, 2, indice_key="a").to(device), sp.SparseInverseConv3d(4, 4, 2, "a").to(device)
    y = down(sparse(random_sites(device=device)))
    e = y.indice_dict["a"]
    counts = e.indice_pair_num * (torch.arange(8, device=device) > 0)
    shapes = e.spatial_shape, e.out_spatial_shape
    sizes = {"ksize": e.ksize, "stride": e.stride, "dilation": e.dilation, "padding": e.padding}
    made = y.shadow_copy()
    made.indice_dict = {
        "a": IndiceData(e.out_indices, e.indices, e.indice_pairs, counts, *shapes, False, e.algo, **sizes)
    }
    torch.save(made.detach(), file := io.BytesIO())
    results = [up(x) for x in (made, copy.deepcopy(made), torch.load(io.BytesIO(file.getvalue()), weights_only=True))]
    up.weight.data[:, 0, 0, 0] = 0
    for result in (*results, up(made.cpu().to(device))):
        assert torch.equal(result.indices, e.indices)
        close(result.features, up(y).features)


def test_functions_on_pairs_and_sizes(device):
    x, conv = sparse(random_sites(device=device)), sp.SparseConv3d(4, 4, 2, 2).to(device)
    out, *pairs = sp.ops.get_indice_pairs(x.indices, 2, x.spatial_shape, None, 2, 2, 0, 1, 0)
    options = {"timer": None, "bias": conv.bias, "act_type": Activation.ReLU, "act_alpha": 0, "act_beta": 0}
    close(sp.ops.indice_conv(x.features, conv.weight, *pairs, len(out), **options), conv(x).features.relu())
    for ops in sp.ops, spconv.ops:
        close(ops.indice_maxpool(x.features, *pairs, len(out)), sp.SparseMaxPool3d(2)(x).features)
    assert sp.ops.get_conv_output_size([9, 13], [3, -1, 3], [2] * 3, [1] * 3, [1] * 3) == [5, 1]
    assert sp.ops.get_deconv_output_size([5], [3] * 2, [2] * 2, [1] * 2, [1] * 2, [0] * 2) == [9]
    with pytest.raises(ValueError, match="fewer"):
        sp.ops.get_conv_output_size([9, 9], [3], [1], [1], [1])


def test_1x_sequential_fused_and_sparity(device):
    model = spconv.SparseSequential(spconv.SparseConv3d(4, 6, 2, 2, bias=False), nn.BatchNorm1d(6), nn.ReLU())
    model.extend([spconv.SubMConv3d(6, 5, 1), nn.BatchNorm1d(5)]).to(device)
    x = sparse(random_sites(device=device), api=spconv)
    y = model(x)
    assert model.sparity_dict == {"0": x.sparity, "3": y.sparity}
    model[1].weight.data.normal_()
    fused = model.eval().fused()
    assert len(fused) == 3 and model[0].bias is None
    close(fused(x).features, model(x).features)


def test_the_smaller_names():
    layer, x = sp.SparseConv3d(4, 8, 3, indice_key="a"), sparse(random_sites())
    assert layer.weight_shape == [8, 3, 3, 3, 4] and layer.is_inverseable()
    assert not sp.SubMConv3d(4, 8, 3, indice_key="a").is_inverseable()
    assert len(sp.conv.DEFAULT_SPARSE_CONV_TYPES) == 16 and type(layer) in sp.conv.DEFAULT_SPARSE_CONV_TYPES
    assert all(issubclass(kind, (sp.pool.SparseMaxPool, sp.pool.SparseAvgPool)) for kind in sp.pool.ALL_POOL_LAYERS)
    assert isinstance(spconv.SparseMaxPool3d(2), spconv.pool.SparseMaxPool)
    assert_same(sp.pool.SparseMaxPool(3, 2, 2)(x), sp.SparseMaxPool3d(2)(x))
    close(sp.pool.SparseGlobalMaxOrAvgPool(is_mean=True)(x), sp.SparseGlobalAvgPool()(x))
    assert sp.ConcatTable().add(sp.JoinTable()).input_spatial_size([5]) == [5]
    assert torch.__version__.startswith(".".join(map(str, sp.constants.PYTORCH_VERSION)))
    assert x.is_quantized is False
