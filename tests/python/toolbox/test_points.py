"""Features between sites and points at any position."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

import spconv.pytorch as sp
from cases import DTYPES, assert_on_sites, draw, listed, mismatch, random_sites, sparse, sum_error
from spconv.pytorch.utils import points_to_voxels, tensor_from_points, voxels_to_points

SHAPES = [(20,), (5, 6), (3, 4, 5), (2, 3, 3, 4)]


def case(shape, stride, count=120):
    """Sites with duplicates, the first row on each, and positions that reach a cell past the grid."""
    sites = random_sites(math.prod(shape), shape, duplicates=8)
    first = {site: row for row, site in reversed(list(enumerate(map(tuple, sites.indices.tolist()))))}
    places = (torch.rand(count, len(shape), dtype=torch.float64) * (torch.tensor(shape) + 2) - 1) * torch.tensor(stride)
    return sites, first, torch.cat([torch.randint(2, (count, 1)), places], 1)


def matrix(first, rows, positions, stride, mode, normalize=False):
    """[points, rows]: the weight of each row at each point, one point at a time."""
    weights = torch.zeros(len(positions), rows, dtype=torch.float64)
    for line, (sample, *place) in zip(weights, positions.tolist(), strict=True):
        place = [p / s for p, s in zip(place, stride, strict=True)]
        reach = [0] if mode == "nearest" else [-1, 0, 1]
        for cell in itertools.product(*([math.floor(p) + step for step in reach] for p in place)):
            if (row := first.get((sample, *cell))) is not None:
                tent = math.prod(max(0, 1 - abs(p - c - 0.5)) for p, c in zip(place, cell, strict=True))
                line[row] = 1 if mode == "nearest" else tent
    return F.normalize(weights, 1, eps=1e-300) if normalize else weights


def assert_is_product(out, values, weights):
    """`out` is weights @ values, and has that gradient."""
    upstream = draw(out.shape, values.dtype, out.device)
    (gradient,) = torch.autograd.grad(out, values, upstream)
    assert out.dtype == values.dtype
    for actual, left, right in ((out, weights, values), (gradient, weights.t(), upstream)):
        right = right.detach().cpu().double()
        slack = sum_error(values.dtype) * (left > 0).double() @ right.abs()
        assert not mismatch(actual.detach().cpu(), left @ right, values.dtype, slack)


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, DTYPES[::-1], strict=True)))
@pytest.mark.parametrize("strides", [(1, 1, 1, 1), (4, 2, 1, 8)])
@pytest.mark.parametrize(("mode", "normalize"), [("nearest", False), ("trilinear", False), ("trilinear", True)])
def test_features_at_points(mode, normalize, strides, shape, dtype, device):
    stride = strides[: len(shape)]
    sites, first, positions = case(shape, stride)
    features = draw((len(sites), 3), dtype, device).requires_grad_()
    x = sparse(sites.to(device), features)
    out = voxels_to_points(x, positions.to(device), stride=stride, mode=mode, normalize=normalize)
    assert_is_product(out, features, matrix(first, len(sites), positions, stride, mode, normalize))


def test_trilinear_matches_grid_sample_with_both_gradients(device):
    sites = random_sites(40, (3, 4, 5), batch_size=1)
    features = torch.randn(40, 2, dtype=torch.float64, requires_grad=True)
    grid = (torch.rand(90, 3, dtype=torch.float64) * 2.6 - 1.3).requires_grad_()
    expected = F.grid_sample(sites.scatter(features), grid.flip(1)[None, None, None], align_corners=False)[
        0, :, 0, 0
    ].t()
    positions = F.pad((grid + 1) / 2 * torch.tensor(sites.shape), (1, 0))
    out = voxels_to_points(sparse(sites.to(device), features.to(device)), positions.to(device), mode="trilinear").cpu()
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (features, grid), upstream)] for y in (out, expected)))


def test_second_derivatives_of_normalized_interpolation(device):
    sites = random_sites(6, (3, 4), batch_size=1, device=device)
    features = torch.randn(6, 2, dtype=torch.float64).to(device).requires_grad_()
    places = (torch.rand(5, 2, dtype=torch.float64) * 3).to(device).requires_grad_()

    def interpolate(features, places):
        return voxels_to_points(sparse(sites, features), F.pad(places, (1, 0)), mode="trilinear", normalize=True)

    assert torch.autograd.gradcheck(interpolate, (features, places))
    assert torch.autograd.gradgradcheck(interpolate, (features, places))


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, DTYPES, strict=True)))
@pytest.mark.parametrize("reduce", ["first", "mean", "max", "sum"])
def test_points_to_voxels(reduce, shape, dtype, device):
    stride = [2] * len(shape)
    sites, first, positions = case(shape, stride, 400)
    features = draw((400, 1 if reduce == "max" else 3), dtype, device).requires_grad_()
    x = (
        sp.SubMConv1d(4, 4, 3, indice_key="kept").to(device)(sparse(sites.to(device)))
        if len(shape) == 1
        else sparse(sites.to(device))
    )
    y = points_to_voxels(x, positions.to(device), features, stride=2, reduce=reduce)
    assert_on_sites(y, sites)
    assert y.indice_dict == x.indice_dict

    weights = matrix(first, len(sites), positions, stride, "nearest").t()
    if reduce == "mean":
        weights = F.normalize(weights, 1)
    elif reduce != "sum":
        scores = features.detach().cpu().double().t() if reduce == "max" else 0
        weights = weights * F.one_hot((weights.log() + scores).argmax(1), 400)
    assert_is_product(y.features, features, weights)


@pytest.mark.parametrize("sizes", [(2, 2, 0), (3, 2, 1)])
def test_every_point_finds_its_site_at_a_strided_level(sizes, device):
    clouds = [(torch.randn(150, 3) * 3).to(device) for _ in range(2)]
    x, placement = tensor_from_points(clouds, quantization_size=0.5)
    y = sp.SparseMaxPool3d(*sizes)(sp.SparseMaxPool3d(*sizes)(x))
    found = voxels_to_points(y.replace_feature(y.indices.float()), placement.positions, stride=4)
    assert torch.equal(found[:, 1:] * 4 + found.new_tensor(placement.origin), (torch.cat(clouds) / 2).floor() * 4)
    counts = points_to_voxels(y, placement.positions, torch.ones(300, 1, device=device), stride=4, reduce="sum")
    assert counts.features.sum() == 300


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_the_largest_grid_and_positions_beyond_it(mode, device):
    last = 2**31 - 4
    x = listed([[0, 0, 0], [1, last, last]], [math.inf, 5], [last + 1] * 2, 2, device)
    positions = [[1, last + 0.5, last + 0.5], [0, 1e300, 0.5], [0, -1e300, 0.5], [0, 2**32 + 0.5, 0.5], [1, 0.5, 0.5]]
    out = voxels_to_points(x, torch.tensor(positions, dtype=torch.float64, device=device), mode=mode)
    assert out[:, 0].tolist() == [5, 0, 0, 0, 0]


def test_no_positions(device):
    x, positions = listed([[0, 1]], [3], [4], device=device), torch.zeros(0, 2, device=device)
    for mode in ("nearest", "trilinear"):
        out = voxels_to_points(x, positions, mode=mode)
        assert (out.shape, torch.autograd.grad(out.sum(), x.features)[0].tolist()) == ((0, 1), [[0]])
    for reduce in ("first", "mean", "max", "sum"):
        assert points_to_voxels(x, positions, positions, reduce=reduce).features.tolist() == [[0, 0]]


@pytest.mark.parametrize("position", [[0, math.nan], [0, math.inf], [math.nan, 0], [2, 0], [-1, 0], [0.5, 0]])
def test_a_bad_position_is_named(position, device):
    x, positions = listed([[0, 1]], [3], [4], 2, device), torch.tensor([[1, 1], position], device=device)
    with pytest.raises(ValueError, match="position 1 is"):
        voxels_to_points(x, positions)
    with pytest.raises(ValueError, match="position 1 is"):
        points_to_voxels(x, positions, positions)


def test_bad_arguments():
    x, positions = listed([[0, 1]], [3], [4]), torch.zeros(3, 2)
    for call, error, message in [
        (lambda: voxels_to_points(x.features, positions), TypeError, "takes a SparseConvTensor"),
        (lambda: voxels_to_points(x, positions.numpy()), TypeError, "real tensor, got ndarray"),
        (lambda: voxels_to_points(x, positions[:, 1:]), ValueError, r"\[N, 2\]"),
        (lambda: voxels_to_points(x, positions.to("meta")), ValueError, "positions are on meta"),
        (lambda: voxels_to_points(x, positions, mode="cubic"), ValueError, "mode must be"),
        (lambda: voxels_to_points(x, positions, stride=0), ValueError, "stride must be"),
        (lambda: voxels_to_points(x.to(torch.int32), positions), TypeError, "floating point"),
        (lambda: points_to_voxels(x, positions, positions[:2]), ValueError, r"\[3, channels\]"),
        (lambda: points_to_voxels(x, positions, positions, reduce="min"), ValueError, "reduce must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
