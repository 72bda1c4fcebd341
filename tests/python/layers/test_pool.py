"""Pooling layers and `dense()`."""

import math

import pytest
import torch
from torch.nn import functional as F

import spconv.pytorch as sp
from cases import (
    DTYPES,
    assert_on_sites,
    draw,
    listed,
    mismatch,
    random_case,
    random_sites,
    rounding,
    sparse,
    sum_error,
)
from reference import Geometry, Pairs


def pool_layer(mode, g):
    sizes = g.kernel, g.stride, g.padding, g.dilation
    if mode == "avg":
        return getattr(sp, f"SparseAvgPool{len(g.kernel)}d")(*sizes)
    return getattr(sp, f"SparseMaxPool{len(g.kernel)}d")(*sizes, floor_at_zero=mode == "max")


def check_pool(mode, reference, channels, dtype, integers=False):
    device = reference.input.indices.device
    features = draw((len(reference.input), channels), dtype, device, integers).requires_grad_()
    upstream = draw((len(reference.output), channels), dtype, device)
    y = pool_layer(mode, reference.geometry)(sparse(reference.input, features))
    assert_on_sites(y, reference.output)
    assert y.features.dtype == dtype
    (gradient,) = torch.autograd.grad(y.features, features, upstream)

    x = features.detach().double().requires_grad_()
    exact = reference.average(x) if mode == "avg" else reference.maximum(x, mode == "max")
    exact_gradient, magnitude = (
        torch.autograd.grad(exact, x, g, retain_graph=True)[0] for g in (upstream.double(), upstream.double().abs())
    )
    slack = sum_error(dtype) * reference.average(x.detach().abs()) if mode == "avg" else 0.0
    assert not mismatch(y.features.detach(), exact.detach(), dtype, slack)
    # The mean's gradient may round each output's share before the shares are summed.
    share = sum_error(dtype) + (rounding(dtype) if mode == "avg" else 0)
    assert not mismatch(gradient, exact_gradient, dtype, share * (magnitude + torch.finfo(dtype).tiny))


MODES = ["max", "true-max", "avg"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", MODES)
def test_random_geometry(mode, ndim, seed, device):
    reference = Pairs(*random_case("regular", ndim, seed, device, duplicates=10 * (seed % 2)))
    check_pool(mode, reference, [1, 3, 5, 18, 16, 64][(seed + ndim) % 6], DTYPES[seed])


@pytest.mark.sanitizer
@pytest.mark.parametrize("channels", [5, 32])
@pytest.mark.parametrize("mode", MODES)
def test_ties(mode, channels, device):
    reference = Pairs(Geometry.of("regular", 3, 2, 1), random_sites(device=device))
    check_pool(mode, reference, channels, torch.float16, integers=True)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
def test_a_hundred_thousand_rows(mode):
    sites = random_sites(100_003, (20, 100, 100), device="cuda")
    check_pool(mode, Pairs(Geometry.of("regular", 2, 2), sites), 96, torch.float16)


@pytest.mark.parametrize("mode", MODES)
def test_matches_dense_pooling(mode, device):
    sites = random_sites(device=device)
    features = torch.randn(len(sites), 3, dtype=torch.float64, device=device, requires_grad=True)
    reference = Pairs(Geometry.of("regular", 3, 2, 1), sites)
    if mode == "avg":
        sums, counts = (F.avg_pool3d(sites.scatter(v), 3, 2, 1) for v in (features, torch.ones_like(features)))
        expected = reference.output.gather(sums) / reference.output.gather(counts)
    else:
        expected = reference.output.gather(F.max_pool3d(sites.scatter(features, -math.inf), 3, 2, 1))
        expected = expected.relu() if mode == "max" else expected
    actual, upstream = (
        pool_layer(mode, reference.geometry)(sparse(sites, features)).features,
        torch.randn_like(expected),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, features, upstream) for y in (actual, expected)))


@pytest.mark.parametrize(
    "layer",
    [
        sp.SparseMaxPool2d(3, 2, 1),
        sp.SparseAvgPool2d(3, 2, 1),
        sp.SparseGlobalMaxPool(),
        sp.SparseGlobalAvgPool(),
        sp.ToDense(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_gradcheck_and_gradgradcheck(layer, device):
    x = sparse(random_sites(12, (4, 4), 2, 3, device), 2, torch.float64)

    def run(features):
        y = layer(x.replace_feature(features))
        return getattr(y, "features", y)

    assert torch.autograd.gradcheck(run, x.features.requires_grad_(), fast_mode=device == "cuda")
    assert torch.autograd.gradgradcheck(run, x.features, fast_mode=True)


def test_the_maximum_starts_from_zero(device):
    x = listed([[0, 0, 0, 0], [0, 0, 0, 1]], [-3, -1], [2, 2, 2], device=device)
    assert sp.SparseMaxPool3d(2)(x).features.tolist() == [[0]]
    assert sp.SparseMaxPool3d(2, floor_at_zero=False)(x).features.tolist() == [[-1]]


@pytest.mark.parametrize(
    ("layer", "output", "gradient"), [(sp.SparseMaxPool1d(4), 5, [1, 0, 1]), (sp.SparseAvgPool1d(4), 4, [1 / 3] * 3)]
)
def test_worked_gradients(layer, output, gradient, device):
    x = listed([[0, 0], [0, 1], [0, 3]], [5, 2, 5], [4], device=device)
    y = layer(x).features
    y.backward()
    assert y.item() == pytest.approx(output)
    assert x.features.grad.flatten().tolist() == pytest.approx(gradient)


@pytest.mark.parametrize("mode", MODES)
def test_nan_reaches_only_its_windows(mode, device):
    reference = Pairs(Geometry.of("regular", 3, 2, 1), random_sites(device=device))
    x = sparse(reference.input, 8)
    x.features[0] = math.nan
    y = pool_layer(mode, reference.geometry)(x).features
    assert torch.equal(y.isnan(), (reference.table() == 0).any(0)[:, None].expand_as(y))


def test_a_grid_with_more_than_2_to_the_32_cells(device):
    y = sp.SparseMaxPool2d(2)(listed([[31, 65535, 65535]], [7], [65536, 65536], 32, device))
    assert (y.indices.tolist(), y.features.tolist(), y.spatial_shape) == ([[31, 32767, 32767]], [[7]], [32768, 32768])


@pytest.mark.parametrize(
    ("layer", "expected"),
    [(sp.SparseGlobalMaxPool(), [[-1, 4], [0, 0], [5, 6]]), (sp.SparseGlobalAvgPool(), [[-2, 3], [0, 0], [5, 6]])],
)
def test_global_pools(layer, expected, device):
    """Sample 1 is empty, and the last row is a duplicate, for which the first stands."""
    x = listed([[2, 0], [0, 1], [0, 0], [0, 1]], [[5, 6], [-1, 2], [-3, 4], [99, 99]], [2], 3, device)
    assert layer(x).tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(50,), (9, 11), (5, 6, 7), (3, 4, 5, 3)], ids=str)
def test_dense(shape, dtype, device):
    sites = random_sites(60, shape, 3, device=device)
    for channels in 1, 5, 16, 70:
        x = sparse(sites, channels, dtype)
        expected = sites.scatter(x.features.requires_grad_())
        for actual, wanted in (x.dense(), expected), (x.dense(channels_first=False), expected.movedim(1, -1)):
            assert actual.is_contiguous()
            assert torch.equal(actual, wanted)
            upstream = torch.randn_like(wanted)
            gradients = (torch.autograd.grad(y, x.features, upstream, retain_graph=True)[0] for y in (actual, wanted))
            assert torch.equal(*gradients)


@pytest.mark.sanitizer
@pytest.mark.parametrize("channels_first", [True, False])
def test_dense_keeps_the_first_duplicate_and_empty_samples(channels_first, device):
    x = listed([[2, 1], [0, 0], [2, 1]], [1, 2, 4], [2], 3, device)
    dense = x.dense(channels_first)
    dense.sum().backward()
    assert dense.view(3, 2).tolist() == [[2, 0], [0, 0], [0, 1]]
    assert x.features.grad.flatten().tolist() == [1, 1, 0]


@pytest.mark.cuda
def test_dense_allocates_only_its_output():
    x = sparse(random_sites(20_000, (41, 400, 352), 1, device="cuda"), 16)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    dense = x.dense()
    assert torch.cuda.max_memory_allocated() - before < 1.05 * dense.nbytes
