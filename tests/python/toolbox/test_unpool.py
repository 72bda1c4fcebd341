"""Max and average unpooling."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

import spconv.pytorch as sp
from cases import (
    DTYPES,
    KEY,
    assert_on_sites,
    assert_same,
    draw,
    listed,
    mismatch,
    random_case,
    random_sites,
    sparse,
    sum_error,
)
from reference import Pairs


def unpooled(pairs, values, pooled):
    """Tap by tap, on the CPU. Without the pool's input, every row of a window wins it."""
    table = pairs.table().long()
    if pooled is not None:
        best_tap = torch.cat([pooled, torch.full_like(pooled[:1], -torch.inf)])[table].argmax(0)
    sums = wins = values.new_zeros(len(pairs.input), values.shape[1])
    for tap, (rows, windows) in enumerate(pairs.taps):
        won = torch.ones_like(values[windows]) if pooled is None else (best_tap[windows] == tap).double()
        sums, wins = sums.index_add(0, rows, values[windows] * won), wins.index_add(0, rows, won)
    return sums / wins.clamp(min=1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_random_geometry(kind, ndim, seed, device):
    g, sites = random_case("regular", ndim, seed, duplicates=10 * (seed % 2))
    pairs, dtype = Pairs(g, sites), DTYPES[(seed + ndim) % 4]
    x = sparse(sites.to(device), draw((len(sites), 3), dtype, device, integers=seed < 2))
    pool = getattr(sp, f"Sparse{kind}Pool{ndim}d")(g.kernel, g.stride, g.padding, g.dilation, KEY)
    values = draw((len(pairs.output), 3), dtype, device).requires_grad_()
    y = getattr(sp, f"Sparse{kind}Unpool{ndim}d")(g.kernel, KEY)(pool(x).replace_feature(values))
    assert_on_sites(y, sites)
    assert y.features.dtype == dtype
    upstream = draw(y.features.shape, dtype, device)
    actual = y.features.detach(), *torch.autograd.grad(y.features, values, upstream)

    def expected(prepare):
        leaf = prepare(values.detach().cpu().double()).requires_grad_()
        out = unpooled(pairs, leaf, x.features.cpu().double() if kind == "Max" else None)
        return out.detach(), *torch.autograd.grad(out, leaf, prepare(upstream.cpu().double()))

    for a, exact, magnitude in zip(actual, expected(torch.clone), expected(torch.abs), strict=True):
        assert not mismatch(a.cpu(), exact, dtype, sum_error(dtype) * magnitude)


@pytest.mark.parametrize("sizes", [(2, 2, 0), (3, 2, 1)])
def test_max_unpooling_matches_the_dense_operation(sizes, device):
    sites = random_sites(shape=(6, 8, 8))
    features = torch.randn(len(sites), 3)
    pooled = sp.SparseMaxPool3d(*sizes, indice_key=KEY, floor_at_zero=False)(
        sparse(sites.to(device), features.to(device))
    )
    dense = F.max_pool3d(sites.scatter(features, -100.0), *sizes, return_indices=True)
    expected = sites.gather(F.max_unpool3d(*dense, *sizes, output_size=sites.shape))
    torch.testing.assert_close(sp.SparseMaxUnpool3d(sizes[0], KEY)(pooled).features.cpu(), expected)


def test_average_unpooling_copies_after_any_strided_layer(device):
    x = listed([[0, 3], [0, 0], [0, 2], [0, 4]], [1, 2, 3, 4], [5], device=device)
    down = sp.SparseConv1d(1, 2, 2, 2, indice_key=KEY).to(device)(x)
    y = sp.SparseAvgUnpool1d(2, KEY)(down)
    assert torch.equal(y.features[:3], down.features[[1, 0, 1]])
    assert y.features[3].tolist() == [0, 0]  # no window holds the last site


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.to("cpu")])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_copies_remember_the_winners(mode, duplicate, device):
    with mode():
        x = sparse(random_sites(device=device))
        x.features.add_(1)
        pooled, unpool = sp.SparseMaxPool3d(2, indice_key=KEY)(x), sp.SparseMaxUnpool3d(2, KEY)
        assert_same(unpool(duplicate(pooled)).to("cpu"), unpool(pooled).to("cpu"))


def test_edits_after_the_pool_never_change_the_winners(device):
    pool, unpool = sp.SparseMaxPool3d(2, indice_key=KEY), sp.SparseMaxUnpool3d(2, KEY)
    with torch.inference_mode():
        x = sparse(random_sites(device=device))
        pooled = pool(x)
        before = unpool(pooled)
        x.features.neg_()
        assert_same(unpool(pooled), before)
    x = sparse(random_sites(device=device))
    pooled = pool(x)
    x.features.neg_()
    with pytest.raises(ValueError, match="edited in place"):
        unpool(pooled)


def test_keys_that_do_not_fit():
    x = sparse(random_sites())
    pooled = sp.SparseMaxPool3d(2, indice_key=KEY)(x)
    with pytest.raises(ValueError, match="SparseAvgUnpool3d needs an earlier layer"):
        sp.SparseAvgUnpool3d(2, "other")(pooled)
    with pytest.raises(ValueError, match=r"kernel \[3, 3, 3\]"):
        sp.SparseAvgUnpool3d(3, KEY)(pooled)
    with pytest.raises(ValueError, match="took 4 channels"):
        sp.SparseMaxUnpool3d(2, KEY)(pooled.replace_feature(pooled.features[:, :2]))
    with pytest.raises(ValueError, match="come from a SparseMaxPool"):
        sp.SparseMaxUnpool3d(2, KEY)(sp.SparseAvgPool3d(2, indice_key=KEY)(x))
