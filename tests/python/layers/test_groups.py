"""Grouped and depthwise convolutions."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import spconv.pytorch as sp
from cases import (
    DTYPES,
    KINDS,
    assert_same_bits,
    check_conv,
    conv_layer,
    layer_input,
    log_calls,
    needs_tracing,
    outcome,
    paths,
    random_sites,
    sparse,
    taking,
    usual_geometry,
)
from reference import DenseConv, Geometry, Pairs
from spconv._native import _C
from spconv.pytorch._sparse.window import window_of

HALF, BFLOAT, SINGLE, DOUBLE = DTYPES

# Input channels, output channels and groups.
SHAPES = {
    "depthwise": (64, 64, 64),
    "depthwise-one-pack": (8, 8, 8),
    "depthwise-three-packs": (24, 24, 24),
    "depthwise-past-a-slab": (136, 136, 136),
    "depthwise-odd": (5, 5, 5),
    "multiplier": (8, 24, 8),
    "divider": (24, 8, 8),
    "twos": (16, 16, 8),
    "fours": (136, 136, 34),
    "eights": (32, 32, 4),
    "uneven": (9, 15, 3),
    "wide": (32, 64, 2),
    "wide-unaligned": (34, 38, 2),
}
ONE_OF_EACH = ["depthwise", "multiplier", "fours", "wide-unaligned"]


def check(reference, shape, dtype, device, **options):
    check_conv(reference, SHAPES[shape][:2], dtype, device, groups=SHAPES[shape][2], **options)


def subm(shape, device, dtype, kernel=3):
    in_channels, out_channels, groups = SHAPES[shape]
    return sp.SubMConv3d(in_channels, out_channels, kernel, groups=groups).to(device, dtype)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("shape", ONE_OF_EACH)
def test_weights_mean_what_pytorch_means(shape, kernel, device):
    sites, layer = random_sites(), subm(shape, "cpu", DOUBLE, kernel)
    x, weight = sparse(sites, layer.in_channels, DOUBLE), layer.weight.movedim(-1, 1)
    dense = nn.functional.conv3d(sites.scatter(x.features), weight, layer.bias, 1, kernel // 2, 1, layer.groups)
    assert layer.weight.shape == (layer.out_channels, kernel, kernel, kernel, layer.in_channels // layer.groups)
    y = layer.to(device)(sparse(sites.to(device), x.features.to(device)))
    torch.testing.assert_close(y.features.cpu(), sites.gather(dense))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_dtype(shape, dtype, device):
    kind = KINDS[(list(SHAPES).index(shape) + DTYPES.index(dtype)) % 4]
    sites = random_sites(300 if device == "cuda" else 60, device=device)
    check(Pairs(usual_geometry(kind), sites), shape, dtype, device)


@pytest.mark.parametrize("kind", KINDS)
def test_against_the_dense_operation(kind, device):
    check(DenseConv(usual_geometry(kind), random_sites(60)), "depthwise-one-pack", SINGLE, device)


@pytest.mark.parametrize("shape", ONE_OF_EACH)
def test_duplicates(shape, device):
    sites = random_sites(60, duplicates=40, device=device)
    for geometry in Geometry.of("subm"), Geometry.of("subm", 1), usual_geometry("regular"):
        check(Pairs(geometry, sites), shape, HALF, device, integers=True)


@pytest.mark.parametrize("shape", ONE_OF_EACH)
def test_autocast(shape, device):
    check(Pairs(Geometry.of("subm"), random_sites(60, device=device)), shape, BFLOAT, device, autocast=True)


@pytest.mark.parametrize(
    ("kernel", "shape", "dtype"),
    [
        ((2, 4, 4), "depthwise-three-packs", HALF),
        ((1, 3, 11), "depthwise-three-packs", SINGLE),
        (5, "twos", BFLOAT),
        (5, "depthwise-three-packs", BFLOAT),
        (7, "depthwise", HALF),
    ],
    ids=str,
)
def test_large_kernels(kernel, shape, dtype, device):
    """The grid is full, so some rows use every tap."""
    sites = random_sites(7 * 7 * 11, (7, 7, 11), 1, device=device)
    check(Pairs(Geometry.of("subm", kernel), sites), shape, dtype, device, integers=True)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kernel", "shape", "dtype", "rows"),
    [(3, "depthwise", HALF, 200_003), (3, "fours", BFLOAT, 60_001), (5, "depthwise-three-packs", SINGLE, 30_001)],
    ids=str,
)
def test_more_tiles_than_the_gpu_has_warps(kernel, shape, dtype, rows):
    sites = random_sites(rows, (10, rows // 400, 100), 2, device="cuda")
    check(Pairs(Geometry.of("subm", kernel), sites), shape, dtype, "cuda", integers=True)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("kernel", [(1, 3, 3), (1, 5, 7)], ids=str)
def test_small_case_for_the_sanitizer(kernel):
    reference = Pairs(Geometry.of("subm", kernel), random_sites(270, device="cuda"))
    check(reference, "depthwise-past-a-slab", HALF, "cuda", integers=True)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("shape", ONE_OF_EACH)
def test_no_rows(shape, kernel, device):
    layer = subm(shape, device, SINGLE, kernel)
    y, x_grad, weight_grad, _ = outcome(layer, sparse(random_sites(0, device=device), layer.in_channels))
    assert (y.shape, x_grad.shape) == ((0, layer.out_channels), (0, layer.in_channels))
    assert_same_bits(weight_grad, torch.zeros_like(layer.weight))


@pytest.mark.parametrize("dtype", [HALF, SINGLE], ids=str)
@pytest.mark.parametrize("shape", [*ONE_OF_EACH, "twos", "eights", "uneven"])
def test_what_is_not_finite_stays_in_its_group(shape, dtype, device):
    """The second group is poisoned: its features, its weights and its gradient."""
    sites, layer = random_sites(60, device=device), subm(shape, device, dtype)
    features = sparse(sites, layer.in_channels, dtype).features
    upstream = sparse(sites, layer.out_channels, dtype).features

    def by_group():
        x = features.clone().requires_grad_()
        y = layer(sparse(sites, x)).features
        x_grad, weight_grad = torch.autograd.grad(y, [x, layer.weight], upstream)
        return [result.reshape(layer.groups, -1) for result in (y.detach().t(), x_grad.t(), weight_grad)]

    clean = by_group()
    features.chunk(layer.groups, 1)[1].fill_(float("nan"))
    upstream.chunk(layer.groups, 1)[1].fill_(float("inf"))
    layer.weight.data.chunk(layer.groups)[1].fill_(float("inf"))
    others = [0, *range(2, layer.groups)]
    for poisoned, expected in zip(by_group(), clean, strict=True):
        assert not poisoned[1].isfinite().any()
        assert_same_bits(poisoned[others], expected[others])


@pytest.mark.parametrize("dtype", [HALF, SINGLE], ids=str)
@pytest.mark.parametrize("shape", ONE_OF_EACH)
def test_bits_depend_on_neither_the_run_nor_the_row_order(shape, dtype, device):
    sites = random_sites(20_000 if device == "cuda" else 200, (8, 100, 50) if device == "cuda" else (6, 7, 8), 2)
    sites, layer, first = sites.to(device), subm(shape, device, dtype), {}
    features = sparse(sites, layer.in_channels, dtype).features
    for path in paths(device) * 2:
        with taking(layer, path):
            result = outcome(layer, sparse(sites, features))
        assert_same_bits(result, first.setdefault(path[:2], result))


@pytest.mark.parametrize("channels", [(4, 4, 4), (2, 6, 2), (32, 34, 2)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck_and_gradgradcheck(kind, channels, device):
    reference = Pairs(Geometry.of(kind, 3, 2, 1, ndim=2), random_sites(9, (4, 4), 1, 3, device))
    layer = conv_layer(reference.geometry, *channels[:2], groups=channels[2]).to(device).double()
    features = torch.randn(len(reference.input), channels[0], dtype=DOUBLE, device=device, requires_grad=True)
    x = layer_input(reference, features)

    def run(features, weight, bias):
        return functional_call(layer, {"weight": weight, "bias": bias}, (x.replace_feature(features),)).features

    inputs = features, layer.weight, layer.bias
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [HALF, SINGLE], ids=str)
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("shape", [*ONE_OF_EACH, "depthwise-past-a-slab"])
def test_norm_residual_and_relu_join_the_one_native_call(shape, kernel, dtype, device, monkeypatch):
    """Small integers, and a norm that halves or doubles them, leave nothing to round."""
    sites, layer = random_sites(60, device=device), subm(shape, device, dtype, kernel)
    norm = nn.BatchNorm1d(layer.out_channels, eps=1).to(device, dtype).eval()
    x, residual = sparse(sites, layer.in_channels, dtype), sparse(sites, layer.out_channels, dtype).features
    for tensor in x.features, residual, norm.running_mean, *layer.parameters(), norm.bias:
        tensor.data.random_(-1, 2)
    norm.weight.data.random_(-4, 5)
    norm.running_var.fill_(3)
    with torch.no_grad():
        plain = layer(x).features
        calls = log_calls(monkeypatch, "conv", "conv_norm", "batch_norm")
        fused = layer._forward(x, None, norm, True, residual).features
        assert_same_bits(fused, torch.relu((plain - norm.running_mean) / 2 * norm.weight + norm.bias + residual))
    assert calls == ["conv_norm"]


@needs_tracing
@pytest.mark.slow
def test_compiled(device):
    torch.compiler.reset()
    layers = sp.SubMConv3d(8, 8, 3, groups=8), sp.SubMConv3d(8, 16, 1, groups=2), sp.SparseConv3d(16, 8, 2, 2, groups=4)
    model, x = sp.SparseSequential(*layers).to(device, DOUBLE), sparse(random_sites(60, device=device), 8, DOUBLE)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, x), outcome(model, x), rtol=1e-10, atol=1e-10)


def test_profile_names_the_kernel(device):
    layer, x = subm("depthwise", device, SINGLE), sparse(random_sites(60, device=device), 64)
    with sp.profile(layer) as report:
        layer(x)
    assert "depthwise" in str(report)


@pytest.mark.parametrize("kernel", [1, 3])
def test_features_of_one_group_are_refused(kernel, device):
    with pytest.raises(ValueError, match="features have 2 channels, but the layer expects 16"):
        subm("twos", device, SINGLE, kernel)(sparse(random_sites(60, device=device), 2))


@pytest.mark.parametrize(("groups", "cause"), [(0, "groups must be positive"), (4, "groups 4 must divide")])
def test_the_native_call_checks_its_groups(groups, cause, device):
    x = sparse(random_sites(60, device=device), 8)
    rulebook, _ = x._sites()[1].rulebook(window_of(3, 3, subm=True))
    with pytest.raises(ValueError, match=cause):
        _C.conv_on(x.features, torch.ones(6, 27, 2, device=device), None, rulebook, False, False, False, False, groups)
