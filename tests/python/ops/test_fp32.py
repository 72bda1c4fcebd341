"""fp32 has fp32's accuracy and range, whichever instructions compute it."""

import functools
import math

import pytest
import torch

from cases import assert_same_bits, conv_layer, random_sites, sparse, taking
from reference import Geometry, Pairs

pytestmark = pytest.mark.cuda


@functools.cache
def reference_of(rows):
    side = int((rows / 6) ** 0.5) + 1
    return Pairs(Geometry.of("subm"), random_sites(rows, (8, side, side), 1, device="cuda"))


def operands(reference, channels, draw=torch.randn):
    rows = len(reference.input)
    shapes = (rows, channels[0]), (channels[1], 3, 3, 3, channels[0]), (rows, channels[1])
    return [draw(shape, device="cuda") for shape in shapes]


def products(reference, features, weight, upstream, kernel="auto"):
    """The output, and the gradients of the features and the weight."""
    layer = conv_layer(reference.geometry, weight.shape[-1], len(weight), bias=False)
    layer.weight = torch.nn.Parameter(weight)
    with taking(layer, (layer.algo, kernel, "auto")):
        y = layer(sparse(reference.input, features.requires_grad_())).features
        return [y.detach(), *torch.autograd.grad(y, [features, layer.weight], upstream)]


def errors(reference, features, weight, upstream):
    """Against fp64, as the norm of the difference over the norm."""
    leaves = [each.detach().double().requires_grad_() for each in (features, weight)]
    y = reference.convolve(*leaves)
    exact = [y.detach(), *torch.autograd.grad(y, leaves, upstream.double())]
    actual = products(reference, features, weight, upstream)
    return [float((a - e).norm() / e.norm()) for a, e in zip(actual, exact, strict=True)]


@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["signed", "positive"])
@pytest.mark.parametrize("channels", [(4, 16), (16, 32), (32, 32), (50, 70), (128, 96), (320, 320)], ids=str)
@pytest.mark.parametrize("rows", [500, 60_000])
def test_accuracy(rows, channels, draw):
    """Positive values never cancel, which would show any bias of the additions."""
    reference = reference_of(rows)
    output, feature_grad, weight_grad = errors(reference, *operands(reference, channels, draw))
    assert max(output, feature_grad) <= 1e-6
    assert weight_grad <= 3e-6


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12, 1e25])
@pytest.mark.parametrize("scaled", range(3), ids=["features", "weight", "upstream"])
def test_range(scaled, scale):
    reference = reference_of(3000)
    values = operands(reference, (96, 160))
    values[scaled] *= scale
    output, feature_grad, weight_grad = errors(reference, *values)
    assert max(output, feature_grad) <= 1e-6
    assert weight_grad <= 3e-6


@pytest.mark.parametrize("channels", [16, 72, 256])
def test_an_identity_weight_returns_its_input(channels):
    reference = reference_of(3000)
    features, weight, _ = operands(reference, (channels, channels))
    features = (features.sign() + features) * 2.0 ** torch.randint_like(features, -109, 124)
    features[0, :2] = features.new_tensor([1, -1]) * torch.finfo(torch.float32).max
    weight.zero_()[:, 1, 1, 1] = torch.eye(channels)
    assert_same_bits(products(reference, features, weight, features.clone())[:2], [features.detach()] * 2)


@pytest.mark.parametrize("values", ["random", "large", "integers"])
@pytest.mark.parametrize("channels", [(16, 16), (72, 128)], ids=str)
def test_infinities_and_nans_are_where_multiply_adds_put_them(channels, values):
    """Integers have parts that are zero, and large values have parts whose products would overflow."""
    reference = reference_of(3000)
    features, weight, upstream = (
        {"random": each, "large": each * 1e4, "integers": each.round()}[values]
        for each in operands(reference, channels)
    )
    for spoiled in features, upstream:
        for poison in [math.inf, -math.inf] * 4 + [math.nan]:
            spoiled.view(-1)[torch.randint(spoiled.numel(), ())] = poison
    features[7, 3], upstream[7, 5] = math.inf, -math.inf  # two that meet
    plain = products(reference, features, weight, upstream, "mma")
    for actual, expected in zip(products(reference, features, weight, upstream, "wgmma"), plain, strict=True):
        for kind in torch.isnan, torch.isposinf, torch.isneginf:
            assert kind(expected).any()
            assert torch.equal(kind(actual), kind(expected))
