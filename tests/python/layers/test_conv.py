"""Convolutions and their gradients against the dense operation."""

import pytest
import torch
from torch.func import functional_call

import spconv.pytorch as sp
from cases import (
    DTYPES,
    KINDS,
    assert_on_sites,
    check_conv,
    conv_layer,
    grouped,
    layer_input,
    listed,
    paths,
    random_case,
    random_sites,
    sparse,
    taking,
    usual_geometry,
)
from reference import DenseConv, Geometry, Pairs
from spconv.core import Activation


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_random_geometry_matches_dense(kind, ndim, seed, device):
    channels = [(3, 5), (8, 16), (18, 1)][seed % 3]
    check_conv(DenseConv(*random_case(kind, ndim, seed)), channels, DTYPES[seed % 4], device, bias=seed < 6)


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_the_two_references_agree(kind, ndim):
    for seed in range(4):
        geometry, sites = random_case(kind, ndim, seed)
        dense, pairs = DenseConv(geometry, sites), Pairs(geometry, sites)
        assert torch.equal(dense.output.indices, pairs.output.indices)
        features, weight = torch.randn(len(dense.input), 2).double(), torch.randn(3, *geometry.kernel, 2).double()
        torch.testing.assert_close(pairs.convolve(features, weight), dense.convolve(features, weight))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [(1, 1), (1, 18), (3, 5), (5, 3), (18, 1), (18, 18), (4, 16)], ids=str)
@pytest.mark.parametrize("kind", ["subm", "inverse"])
def test_odd_channel_counts(kind, channels, dtype, device):
    check_conv(DenseConv(usual_geometry(kind), random_sites()), channels, dtype, device)


WIDTHS = [(16, 16), (16, 32), (32, 48), (48, 64), (64, 64), (96, 128), (128, 160), (160, 96), (256, 256), (384, 256)]


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("channels", WIDTHS, ids=str)
def test_wide_layers(channels, dtype, device):
    kind = KINDS[(WIDTHS.index(channels) + DTYPES.index(dtype)) % 4]
    sites = random_sites(300 if device == "cuda" else 40, device=device)
    check_conv(Pairs(usual_geometry(kind), sites), channels, dtype, device)


SHAPES = [
    Geometry.of("regular", 4),
    Geometry.of("regular", 5, 2, 2),
    Geometry.of("regular", 7, 1, 3),
    Geometry.of("regular", (1, 3, 3)),
    Geometry.of("regular", 3, dilation=2),
    Geometry.of("regular", (3, 1, 1), (2, 1, 1)),
    Geometry.of("regular", 1, 2),
    Geometry.of("regular", 1, 1, 1),
    Geometry.of("subm", 5, padding=1),
    Geometry.of("subm", 7),
    Geometry.of("subm", 2),
    Geometry.of("subm", 3, 2, 0, 2),
    Geometry.of("transposed", 1, 2),
    Geometry.of("transposed", 4, 2, 1),
    Geometry.of("inverse", 2, 2),
    Geometry.of("inverse", 5, 2, 2),
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("geometry", SHAPES, ids=lambda g: f"{g.kind}-{g.kernel}-{g.stride}-{g.padding}-{g.dilation}")
def test_kernel_shapes(geometry, dtype, device):
    check_conv(DenseConv(geometry, random_sites(80)), (8, 16) if device == "cuda" else (2, 3), dtype, device)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("channels", [(4, 16), (32, 64)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind, channels, dtype, device):
    check_conv(Pairs(usual_geometry(kind), random_sites(device=device)), channels, dtype, device, autocast=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_duplicates(kind, dtype, device):
    sites = random_sites(duplicates=120, device=device)
    for channels in (3, 5), (32, 64):
        check_conv(Pairs(usual_geometry(kind), sites), channels, dtype, device, integers=True)


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_duplicates_in_random_geometry(kind, ndim, device):
    for seed in range(2):
        check_conv(Pairs(*random_case(kind, ndim, seed, device, duplicates=30)), (3, 2), torch.float32, device)


def test_duplicates_worked_example(device):
    x = listed([[0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 1, 2]], [1, 2, 4], [3, 3, 3], device=device)
    layer = sp.SubMConv3d(1, 1, 3, bias=False).to(device)
    torch.nn.init.ones_(layer.weight)
    y = layer(x).features
    y.sum().backward()
    assert y.flatten().tolist() == [5, 6, 5]
    assert x.features.grad.flatten().tolist() == [2, 1, 3]


@pytest.mark.parametrize("duplicates", [0, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck_and_gradgradcheck(kind, duplicates, device):
    sites = random_sites(9, (4, 4), 1, duplicates, device)
    reference = Pairs(Geometry.of(kind, 3, 2, 1, ndim=2), sites)
    layer = conv_layer(reference.geometry, 2, 3).to(device).double()
    features = torch.randn(len(reference.input), 2, dtype=torch.float64, device=device, requires_grad=True)
    x = layer_input(reference, features)

    def run(features, weight, bias):
        return functional_call(layer, {"weight": weight, "bias": bias}, (x.replace_feature(features),)).features

    inputs = features, layer.weight, layer.bias
    assert torch.autograd.gradcheck(run, inputs, fast_mode=device == "cuda")
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_gradient_penalty_matches_dense(kind, groups, device):
    reference = DenseConv(usual_geometry(kind), random_sites(40))
    layer = conv_layer(reference.geometry, 4, 6, groups=groups).to(device).double()
    features = torch.randn(len(reference.input), 4, dtype=torch.float64, device=device, requires_grad=True)
    leaves = [features, layer.weight, layer.bias]

    def penalty_gradients(y):
        first = torch.autograd.grad(y.tanh().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    expected = penalty_gradients(grouped(reference.convolve, features, layer.weight, groups) + layer.bias)
    actual = penalty_gradients(layer(layer_input(reference, features)).features)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [5, 16, 64])
@pytest.mark.parametrize("kind", ["subm", "regular"])
def test_a_non_finite_row_reaches_only_its_windows(kind, channels, dtype, poison, device):
    """Row 0 is the poisoned one, since that is the row a kernel might read, and multiply by 0, in place of none."""
    reference = Pairs(usual_geometry(kind), random_sites(device=device))
    layer = conv_layer(reference.geometry, channels, channels).to(device, dtype)
    table = reference.table()
    features = torch.randn(len(reference.input), channels, device=device).to(dtype)
    upstream = torch.randn(len(reference.output), channels, device=device).to(dtype)
    features[0] = upstream[0] = poison
    fed_output_0 = torch.zeros(len(features), dtype=torch.bool, device=device)
    fed_output_0[table[:, 0][table[:, 0] >= 0].long()] = True
    expected = [(table == 0).any(0), fed_output_0, (table == 0).any(1) | (table[:, 0] >= 0)]

    for path in paths(device):
        with taking(layer, path):
            y = layer(layer_input(reference, features.requires_grad_())).features
            feature_grad, weight_grad = torch.autograd.grad(y, [features, layer.weight], upstream)
        by_tap = weight_grad.flatten(1, -2).transpose(0, 1).flatten(1)
        for actual, poisoned in zip([y, feature_grad, by_tap], expected, strict=True):
            assert torch.equal(~actual.isfinite().all(1), poisoned), path


@pytest.mark.parametrize("make", [sp.SubMConv3d, sp.SparseConv3d, sp.SparseConvTranspose3d])
def test_pointwise_weight_memory_is_in_by_out(make, device):
    layer = make(3, 2, 1, bias=False, indice_key="a").to(device)
    layer.load_state_dict({"weight": torch.arange(6.0).view(2, 1, 1, 1, 3)})
    x = listed([[0, 1, 0, 0], [0, 0, 0, 0]], [[1, 0, 0], [0, 0, 1]], [2, 2, 2], device=device)
    y = layer(x)
    y.features[0].sum().backward()
    assert y.features.tolist() == [[0, 1], [4, 5]]
    assert layer.weight.grad.flatten().tolist() == [1, 1, 0, 0, 0, 0]
    assert y.indices is x.indices
    assert not y.indice_dict


def test_pointwise_inverse_restores_rows(device):
    x = listed([[0, 2], [0, 1], [0, 0]], [1, 2, 3], [4], device=device)
    middle = sp.SparseConv1d(1, 3, 1, 2, indice_key="a").to(device)(x)
    up = sp.SparseInverseConv1d(3, 2, 1, "a").to(device)
    up.load_state_dict({"weight": torch.arange(6.0).view(2, 1, 3), "bias": torch.tensor([10.0, 20.0])})
    y = up(middle.replace_feature(torch.eye(3, device=device)[:2]))
    assert torch.equal(y.indices, x.indices)
    assert y.features.tolist() == [[12, 23], [10, 20], [10, 21]]


@pytest.mark.parametrize(
    ("make", "places", "expected"),
    [
        (lambda: sp.SparseConv1d(1, 1, 3, padding=1, bias=False), [1, 2, 3], [100, 10, 1]),
        (lambda: sp.SparseConvTranspose1d(1, 1, 3, padding=1, bias=False), [1, 2, 3], [1, 10, 100]),
        # Dilation does not enter the size, (5 - 1) + 3 = 7, so nothing is lost here but the shape is not PyTorch's 9.
        (lambda: sp.SparseConvTranspose1d(1, 1, 3, dilation=2, bias=False), [2, 4, 6], [1, 10, 100]),
    ],
)
def test_taps_are_not_flipped(make, places, expected, device):
    layer = make().to(device)
    layer.weight.data.view(-1).copy_(torch.tensor([1.0, 10.0, 100.0]))
    y = layer(listed([[0, 2]], [1], [5], device=device))
    assert y.indices[:, 1].tolist() == places
    assert y.features.flatten().tolist() == expected
    assert y.spatial_shape == [7 if layer.dilation == [2] else 5]


def test_submanifold_ignores_stride_and_padding(device):
    layer = sp.SubMConv1d(1, 1, 3, stride=2, padding=5, bias=False).to(device)
    layer.weight.data.view(-1).copy_(torch.tensor([1.0, 10.0, 100.0]))
    y = layer(listed([[0, 2], [0, 1]], [1, 2], [5], device=device))
    assert (y.indices.tolist(), y.spatial_shape) == ([[0, 2], [0, 1]], [5])
    assert y.features.flatten().tolist() == [12, 120]


@pytest.mark.parametrize(
    ("act_type", "activate"),
    [
        ("None_", torch.clone),
        ("ReLU", torch.relu),
        ("Sigmoid", torch.sigmoid),
        ("LeakyReLU", lambda v: torch.where(v > 0, v, v / 4)),
    ],
)
def test_add_input_comes_before_the_activation(act_type, activate, device):
    sites = random_sites(device=device)
    x, other, layer = sparse(sites), sparse(sites, 6), sp.SubMConv3d(4, 6, 3).to(device)
    expected = activate(layer(x).features + other.features)
    layer.act_type, layer.act_alpha = Activation[act_type], 0.25
    y = layer(x, other)
    assert_on_sites(y, sites)
    torch.testing.assert_close(y.features, expected)
    with pytest.raises(ValueError, match="add_input"):
        layer(x, sparse(sites, 1))


def test_initial_weights_fill_their_range():
    layer, bound = sp.SparseConv3d(8, 256, (3, 1, 3)), (8 * 9) ** -0.5
    assert layer.weight.shape == (256, 3, 1, 3, 8)
    assert layer.weight.is_contiguous()
    for parameter in layer.parameters():
        assert -bound <= parameter.min() < -0.9 * bound
        assert 0.9 * bound < parameter.max() <= bound


def test_a_dilated_transposed_result_is_cropped(device):
    layer = sp.SparseConvTranspose1d(1, 1, 3, stride=2, padding=1, dilation=2, bias=False).to(device)
    layer.weight.data.copy_(torch.tensor([1, 2, 3]).view(1, 3, 1))
    y = layer(listed([[0, 1], [0, 2]], [1, 10], [3], device=device))
    assert y.dense().flatten().tolist() == [0, 1, 0, 2 + 10, 0]  # PyTorch goes on with 3 + 20 and 0
