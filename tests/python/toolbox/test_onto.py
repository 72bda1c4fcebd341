"""Convolution onto given output sites."""

import math

import pytest
import torch

import spconv.pytorch as sp
from cases import (
    DTYPES,
    KEY,
    assert_on_sites,
    draw,
    grouped,
    listed,
    mismatch,
    random_case,
    random_sites,
    sparse,
    sum_error,
)
from reference import DenseConv
from spconv._native import _C
from spconv.pytorch._toolbox import onto


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["regular", "transposed"])
def test_matches_the_dense_convolution_on_the_targets_rows(kind, ndim, seed, device):
    g, sites = random_case(kind, ndim, seed)
    reference, dtype, groups = DenseConv(g, sites), DTYPES[(seed + ndim) % 4], 1 + (seed == 3)
    shape = reference.output.shape
    target = reference.output = random_sites(min(60, math.prod(shape)), shape, sites.batch_size, 5 * (seed % 2), seed=9)
    sizes = g.kernel, g.stride, g.padding, g.dilation
    layer = getattr(sp, f"SparseConvOnto{ndim}d")(4, 6, *sizes, groups, transposed=kind == "transposed").to(
        device, dtype
    )
    features = draw((len(sites), 4), dtype, device).requires_grad_()
    leaves = [features, layer.weight, layer.bias]
    y = layer(sparse(sites.to(device), features), sparse(target.to(device), 1))
    assert_on_sites(y, target)
    assert y.features.dtype == dtype
    upstream = draw(y.features.shape, dtype, device, integers=True)  # whose sums over duplicates are exact
    actual = [y.features.detach(), *torch.autograd.grad(y.features, leaves, upstream)]

    def expected(prepare):
        x, weight, bias = inputs = [prepare(leaf.detach().cpu().double()).requires_grad_() for leaf in leaves]
        out = grouped(reference.convolve, x, weight, groups) + bias
        return [out.detach(), *torch.autograd.grad(out, inputs, prepare(upstream.cpu().double()))]

    for a, exact, magnitude in zip(actual, expected(torch.clone), expected(torch.abs), strict=True):
        assert not mismatch(a.cpu(), exact, dtype, sum_error(dtype) * magnitude)


def test_indices_as_target_give_what_the_usual_layer_gives(device):
    x = sparse(random_sites(duplicates=20, device=device), 4, torch.float64)
    usual, given = (kind(4, 5, 3, 2, 1).to(device, torch.float64) for kind in (sp.SparseConv3d, sp.SparseConvOnto3d))
    given.load_state_dict(usual.state_dict())
    expected = usual(x)
    y = given(x, expected.indices.long())
    assert (y.spatial_shape, y.indice_dict) == (expected.spatial_shape, {})
    torch.testing.assert_close((y.indices, y.features), (expected.indices, expected.features))


def test_one_tap_reads_the_weight_as_its_shape_says(device):
    layer = sp.SparseConvOnto1d(2, 3, 1).to(device)
    x = listed([[0, 1], [0, 2]], [[1, 2], [3, 4]], [4], device=device)
    y = layer(x, torch.tensor([[0, 2], [0, 3]], device=device))
    torch.testing.assert_close(y.features, torch.stack([layer.weight[:, 0] @ x.features[1] + layer.bias, layer.bias]))


def test_the_result_continues_the_target(device):
    x = sparse(random_sites(device=device))
    target = sp.SparseMaxPool3d(2, indice_key=KEY)(x)
    other = sp.SubMConv3d(4, 4, 3, indice_key="other").to(device)(sparse(random_sites(device=device, seed=1)))
    y = sp.SparseConvOnto3d(4, 4, 2, 2).to(device)(other, target)
    assert list(y.indice_dict) == [KEY]
    assert torch.equal(sp.SparseAvgUnpool3d(2, KEY)(y).indices, x.indices)


def test_an_empty_input_gives_the_bias_and_an_empty_target_nothing(device):
    layer = sp.SparseConvOnto3d(4, 2, 3, padding=1).to(device)
    full, empty = (sparse(random_sites(rows, device=device)) for rows in (5, 0))
    assert torch.equal(layer(empty, full).features, layer.bias.expand(5, 2))
    assert layer(full, empty).features.shape == (0, 2)


def test_the_far_corner_of_a_huge_grid(device):
    last = 2**31 - 10
    layer = sp.SparseConvOnto2d(1, 1, 2, 2, bias=False, transposed=True).to(device)
    x = listed([[0, last // 2, last // 2]], [3], [last // 2 + 1] * 2, device=device)
    y = layer(x, torch.tensor([[0, last + 1, last], [0, 1, 0]], device=device))
    torch.testing.assert_close(y.features[:, 0], layer.weight[0, 1, 0] * torch.tensor([3, 0], device=device))


def test_bad_targets(device):
    layer, x = sp.SparseConvOnto1d(1, 1, 2, 2).to(device), listed([[0, 1]], [3], [4], device=device)
    for target, error, message in [
        (torch.tensor([[0, 2]], device=device), ValueError, "outside|range"),
        (torch.tensor([[0, 1, 1]], device=device), ValueError, r"\[rows, 2\]"),
        (torch.tensor([[0, 1.0]], device=device), TypeError, "int32 or int64"),
        (listed([[0, 1]], [3], [4], 2, device), ValueError, "batch_size"),
        (listed([[0, 1, 1]], [3], [4, 4], device=device), ValueError, "axes"),
    ]:
        with pytest.raises(error, match=message):
            layer(x, target)


def test_the_rulebook_is_kept_while_both_sides_live_and_are_unedited(device, monkeypatch):
    built, build = [], _C.rulebook_onto
    monkeypatch.setattr(_C, "rulebook_onto", lambda *arguments: built.append(None) or build(*arguments))
    first, second = (sp.SparseConvOnto3d(4, 4, 3, padding=1).to(device) for _ in range(2))
    x, target = (sparse(random_sites(device=device, seed=seed)) for seed in (0, 1))
    y = first(x, target)
    second(x.replace_feature(x.features * 2), y)
    assert len(built) == 1
    target.indices.copy_(target.indices.flip(0))
    torch.testing.assert_close(first(x, target).features, y.features.flip(0))
    assert len(built) == 2
    del target, y
    assert len(onto._rulebooks[x._sites()[1]]) == 0
