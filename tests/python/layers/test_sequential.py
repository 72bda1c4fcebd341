"""`SparseSequential`, whose fused norms must behave exactly as the modules do when called one by one."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import spconv.pytorch as sp
from cases import CONVS, LAYERS, assert_same, assert_same_bits, log_calls, outcome, random_sites, rounding, sparse
from spconv.pytorch._ops.backend import EAGER
from spconv.pytorch._ops.operations import Convolve, Epilogue
from spconv.pytorch._sparse.window import window_of


class OneByOne(sp.SparseSequential):
    def forward(self, x):
        for module in self:
            x = module(x) if sp.modules.is_spconv_module(module) else x.replace_feature(module(x.features))
        return x


def twins(*modules, device="cpu", dtype=torch.float64):
    for module in modules:
        if isinstance(module, nn.BatchNorm1d):
            for tensor in module.state_dict().values():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5)
    return sp.SparseSequential(*modules).to(device, dtype), OneByOne(*copy.deepcopy(modules)).to(device, dtype)


@pytest.fixture
def native_calls(monkeypatch):
    return log_calls(monkeypatch, "conv", "conv_norm", "batch_norm")


def test_container():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    net = sp.SparseSequential(a, name=b)
    net.add(c)
    assert (len(net), net[0], net[-2], net.name, list(net)) == (3, a, b, b, [a, b, c])
    assert list(net._modules) == ["0", "name", "2"]
    assert sp.SparseSequential(OrderedDict(first=a)).first is a
    assert net(torch.tensor(-1.0)) == 0.5
    with pytest.raises(IndexError):
        net[3]
    with pytest.raises(ValueError, match="'2' already"):
        net.add(a, "2")
    sp.assign_name_for_sparse_modules(sp.SparseSequential(inner=net))
    assert net._sparse_unique_name == "inner"


def test_the_input_is_left_alone():
    x = sparse(random_sites())
    features = x.features.clone()
    y = sp.SparseSequential(nn.BatchNorm1d(4), nn.ReLU(), sp.Identity())(x)
    assert y is not x
    assert torch.equal(x.features, features)


def test_sparse_wrappers_take_the_sparse_tensor():
    x = sparse(random_sites())
    expected = sp.SparseSequential(nn.BatchNorm1d(4), nn.ReLU())(x).features
    modules = sp.SparseBatchNorm(4), sp.SparseReLU(), sp.SparseIdentity()
    torch.testing.assert_close(modules[2](modules[1](modules[0](x))).features, expected)
    torch.testing.assert_close(sp.SparseSequential(*modules)(x).features, expected)
    assert all(map(sp.modules.is_spconv_module, modules))
    assert [sp.modules.is_sparse_conv(m) for m in (CONVS["subm"](1), sp.SparseMaxPool3d(2), nn.ReLU())] == [1, 0, 0]


def assert_twins_agree(fused, plain, x):
    for training in True, True, False:
        torch.testing.assert_close(outcome(fused.train(training), x), outcome(plain.train(training), x))
        torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(fused(x).features, plain(x).features)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("name", CONVS)
def test_fusion_changes_nothing(name, relu, device):
    conv = CONVS[name](6)
    modules = [*(conv if name == "inverse" else [conv]), nn.BatchNorm1d(6, eps=1e-2), *[nn.ReLU(inplace=True)] * relu]
    assert_twins_agree(*twins(*modules, device=device), sparse(random_sites(device=device), 6, torch.float64))


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"momentum": 1.0}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_fusion_with_unusual_norms(options, device):
    modules = sp.SubMConv3d(4, 6, 3), nn.BatchNorm1d(6, **options), nn.ReLU(), nn.BatchNorm1d(6, **options)
    assert_twins_agree(*twins(*modules, device=device), sparse(random_sites(device=device), 4, torch.float64))


@pytest.mark.parametrize("name", [*LAYERS, "norm"])
def test_an_in_place_activation_may_follow_any_layer(name, device):
    layer = nn.BatchNorm1d(4) if name == "norm" else LAYERS[name](4)
    x = sparse(random_sites(device=device))
    nets = (sp.SparseSequential(layer, nn.Hardswish(inplace=inplace)).to(device) for inplace in (True, False))
    assert_same_bits(*(outcome(net, x) for net in nets))  # Hardswish moves positive maxima too


def test_statistics_can_be_frozen_by_the_flag():
    nets = twins(sp.SubMConv3d(4, 6, 3), nn.BatchNorm1d(6))
    for net in nets:
        net[1].track_running_stats = False
    assert_twins_agree(*nets, sparse(random_sites(), 4, torch.float64))


@pytest.mark.sanitizer
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("channels", "dtype"), [(5, torch.float16), (32, torch.bfloat16), (128, torch.float16)])
def test_fusion_in_16_bits(channels, dtype, training, autocast, device):
    modules = sp.SubMConv3d(channels, channels, 3), nn.BatchNorm1d(channels), nn.ReLU()
    fused, plain = twins(*modules, device=device, dtype=dtype)
    x = sparse(random_sites(device=device), channels, dtype)
    with torch.no_grad():
        with torch.autocast(device, dtype, enabled=autocast):
            y = (fused.float() if autocast else fused).train(training)(x).features
        x, plain = x.to(torch.float64), plain.double().train(training)
        exact, sums = plain(x).features, plain[0](x).features
    # The convolution's result may be rounded before the norm magnifies it, and moves the statistics a little too.
    gain = plain[1].weight / (sums.var(0) if training else plain[1].running_var).sqrt()
    assert y.dtype == dtype
    assert ((y - exact).abs() <= 2 * rounding(dtype) * (exact + gain * sums.abs().amax(0))).all()


def test_second_derivatives_through_fusion(device):
    x = sparse(random_sites(40, device=device), 4, torch.float64)

    def penalty_gradients(net):
        leaves = [x.features.requires_grad_(), *net.parameters()]
        first = torch.autograd.grad(net(x).features.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    nets = twins(sp.SparseConv3d(4, 3, 3, 2), nn.BatchNorm1d(3), nn.ReLU(), device=device)
    for training in True, False:
        torch.testing.assert_close(*(penalty_gradients(net.train(training)) for net in nets))


def test_no_rows_and_one_row(device):
    nets = twins(sp.SubMConv3d(4, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), device=device)
    assert_twins_agree(*nets, sparse(random_sites(0, device=device), 4, torch.float64))
    one = sparse(random_sites(1, device=device), 4, torch.float64)
    torch.testing.assert_close(*(net.eval()(one).features for net in nets))
    with pytest.raises(ValueError, match="more than 1 value"):
        nets[0].train()(one)


def test_a_norm_without_a_positive_eps_is_left_to_pytorch(monkeypatch):
    """Which refuses it in recent releases."""
    calls = []
    monkeypatch.setattr(nn.functional, "batch_norm", lambda features, *_: calls.append(1) or features)
    for eps in 1e-5, 0:
        sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4, eps=eps))(sparse(random_sites()))
        assert len(calls) == (eps == 0)


def test_one_native_call_for_each_block(native_calls):
    block = sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU())
    sp.SparseSequential(block, sp.SubMConv3d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), block)(sparse(random_sites()))
    assert native_calls == ["conv_norm", "batch_norm", "conv_norm"]


def subclass(module, seen):
    class Watched(type(module)):
        def forward(self, x):
            seen()
            return super().forward(x)

    module.__class__ = Watched


def replace_forward(module, seen):
    forward = module.forward
    module.forward = lambda x: (seen(), forward(x))[1]


def watch_globally(module, seen):
    return nn.modules.module.register_module_forward_hook(lambda m, *_: seen() if m is module else None)


WATCHERS = {
    "hook": lambda module, seen: module.register_forward_hook(seen),
    "pre-hook": lambda module, seen: module.register_forward_pre_hook(seen),
    "subclass": subclass,
    "forward": replace_forward,
    "global": watch_globally,
}


@pytest.mark.parametrize("target", ["", "0", "1", "2"], ids=["block", "conv", "norm", "relu"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_watched_module_is_called_as_usual(watcher, target):
    fused, plain = twins(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU())
    x, calls = sparse(random_sites(), 4, torch.float64), []
    with WATCHERS[watcher](fused.get_submodule(target), lambda *_: calls.append(1)) or torch.enable_grad():
        torch.testing.assert_close(sp.SparseSequential(fused)(x).features, plain(x).features)
    assert len(calls) == 1


@pytest.mark.parametrize("target", [1, 2])
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_backward_hooks_run(register, target):
    net, calls = sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU()), []
    getattr(net[target], register)(lambda *_: calls.append(1))
    outcome(net, sparse(random_sites()))
    assert len(calls) == 1


def test_a_patched_class_is_called_as_usual(monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x * 0 - 1)
    y = sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU())(sparse(random_sites()))
    assert (y.features == -1).all()


def test_parametrized_weights_are_used():
    net = sp.SparseSequential(sp.SubMConv3d(4, 4, 3, bias=False), nn.BatchNorm1d(4, affine=False).eval())
    x = sparse(random_sites())
    expected = net(x)
    parametrizations.weight_norm(net[0])
    net.load_state_dict(net.state_dict())
    net[0].parametrizations.weight.original0.data *= 2
    torch.testing.assert_close(net(x).features, 2 * expected.features)


def test_an_activation_comes_before_the_norm():
    conv = sp.conv.SparseConvolution(3, 4, 4, subm=True, act_type="ReLU")
    assert_twins_agree(*twins(conv, nn.BatchNorm1d(4)), sparse(random_sites(), 4, torch.float64))


def test_plain_modules_are_called_even_with_no_rows():
    x = sparse(random_sites(0))
    assert_same(sp.SparseSequential(nn.Linear(4, 7))(x), x.replace_feature(torch.ones(0, 7)))


@pytest.mark.parametrize("channels", [(5, 18), (32, 16), (96, 160)], ids=str)
def test_a_pointwise_layer_and_its_norm_in_16_bit_inference(channels, device, native_calls):
    modules = sp.SubMConv3d(*channels, 1), nn.BatchNorm1d(channels[1]), nn.ReLU()
    fused, plain = twins(*modules, device=device, dtype=torch.float16)
    x = sparse(random_sites(device=device, duplicates=5), channels[0], torch.float16)
    with torch.no_grad():
        y = fused.eval()(x).features
        assert native_calls == ["conv_norm" if device == "cuda" else "batch_norm"]
        x, plain = x.to(torch.float64), plain.double().eval()
        exact, sums = plain(x).features, plain[0](x).features
    gain = plain[1].weight / plain[1].running_var.sqrt()
    assert ((y - exact).abs() <= 2 * rounding(torch.float16) * (exact + gain * sums.abs().amax(0))).all()


def test_a_weight_stored_transposed_has_the_same_gradients(device):
    x = sparse(random_sites(device=device), 5, torch.float64)
    route = EAGER.route(None, x._sites()[1], window_of(3, 3, 2, 1), None)
    features = x.features.detach().requires_grad_()
    weight = torch.randn(7, 27, 5, dtype=torch.float64, device=device, requires_grad=True)
    results = []
    for transposed in False, True:
        stored = weight.permute(2, 1, 0).reshape(weight.shape) if transposed else weight
        epilogue = Epilogue(relu=True, epsilon=1e-5, use_batch_statistics=True)
        y = Convolve(features, stored, None, route, False, False, False, transposed, 1, epilogue).eager()
        results.append([y, *torch.autograd.grad(y.square().sum(), [features, weight])])
    torch.testing.assert_close(*results)
