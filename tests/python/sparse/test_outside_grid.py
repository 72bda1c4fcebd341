"""Rows outside the grid: an error that names the switch, and under it rows without neighbours."""

import warnings

import pytest
import torch

import spconv.pytorch as sp
from cases import LAYERS, outcome, random_sites, sparse, values
from spconv import _outside_grid, constants

pytestmark = pytest.mark.filterwarnings("ignore:row . of indices")

# Each would wrap onto a cell of the grid, lies next to one, or overflows when a tap is added. One is there twice.
OUTSIDE = [[0, 1, 1, 8], [0, 1, 1, 8], [0, 1, -1, 2], [1, 6, 0, 0], [2, 0, 0, 0], [-1, 5, 6, 7], [0, 0, 0, 2**31 - 1]]
OUTSIDE += [[0, -(2**31), 0, 0]]


@pytest.fixture
def keep(monkeypatch):
    monkeypatch.setattr(constants, "SPCONV_OUTSIDE_GRID", "keep")


def with_rows_outside(x, dtype=torch.int32):
    """They come first, so that one which took a site would stand for it."""
    indices = torch.cat([torch.tensor(OUTSIDE).to(x.indices), x.indices]).to(dtype)
    features = torch.cat([torch.randn(len(OUTSIDE), 4).to(x.features), x.features])
    return sp.SparseConvTensor(features, indices, x.spatial_shape, x.batch_size)


@pytest.mark.parametrize("duplicates", [0, 9])
@pytest.mark.parametrize("name", LAYERS)
def test_other_rows_do_not_notice_them(keep, name, duplicates, device):
    layer = LAYERS[name](4).to(device, torch.float64)
    x = sparse(random_sites(300, duplicates=duplicates, device=device), dtype=torch.float64)
    wider, extra = with_rows_outside(x), len(OUTSIDE)
    expected = values(layer(x.replace_feature(x.features.requires_grad_())))
    y = layer(wider.replace_feature(wider.features.requires_grad_()))
    kept = len(values(y)) - len(expected)
    assert kept == (extra if name in ("subm", "inverse", "pointwise", "grouped", "gather-scatter") else 0)
    if kept:
        assert torch.equal(y.indices, wider.indices)

    upstream = torch.randn_like(expected)
    actual = torch.autograd.grad(values(y)[kept:], [wider.features, *layer.parameters()], upstream)
    torch.testing.assert_close(values(y)[kept:], expected)
    assert not actual[0][:extra].any()
    wanted = torch.autograd.grad(expected, [x.features, *layer.parameters()], upstream)
    torch.testing.assert_close((actual[0][extra:], *actual[1:]), wanted)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("kernel", [3, (2, 1, 5)])
def test_their_own_values(keep, kernel, dtype, device):
    x, extra = with_rows_outside(sparse(random_sites(300, device=device)), dtype), len(OUTSIDE)
    subm, pair = sp.SubMConv3d(4, 4, kernel).to(device), LAYERS["inverse"](4).to(device)
    y = subm(x.replace_feature(x.features.requires_grad_()))
    centre = subm.weight[(slice(None), *(size // 2 for size in subm.kernel_size))]
    torch.testing.assert_close(y.features[:extra], x.features[:extra] @ centre.T + subm.bias)
    (gradient,) = torch.autograd.grad(y.features.sum(), x.features)
    torch.testing.assert_close(gradient[:extra], centre.sum(0).expand(extra, -1))
    assert y.indices[:extra].tolist() == OUTSIDE
    torch.testing.assert_close(pair(x).features[:extra], pair[1].bias.expand(extra, -1))


def test_nothing_but_rows_outside(keep, device):
    x = with_rows_outside(sparse(random_sites(0, device=device)))
    assert len(LAYERS["regular"](4).to(device)(x).features) == 0
    assert not x.dense().any()


def test_the_error_names_the_switch_and_keeping_warns_once(monkeypatch, device):
    layer, x = LAYERS["subm"](4).to(device), sparse(random_sites(device=device))
    with pytest.raises(ValueError, match=r"row 0 .* coordinate 8 on axis 2.*SPCONV_OUTSIDE_GRID=keep"):
        layer(with_rows_outside(x))
    monkeypatch.setattr(constants, "SPCONV_OUTSIDE_GRID", "kepe")
    with pytest.raises(ValueError, match="not 'kepe'"):
        layer(with_rows_outside(x))

    monkeypatch.setattr(constants, "SPCONV_OUTSIDE_GRID", "keep")
    monkeypatch.setattr(_outside_grid, "_has_warned", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(with_rows_outside(x))
        outcome(sp.ToDense(), with_rows_outside(x), lambda _: setattr(constants, "SPCONV_OUTSIDE_GRID", "error"))
    assert sum("SPCONV_OUTSIDE_GRID=keep" in str(each.message) for each in caught) == 1


def test_a_coordinate_past_32_bits_is_never_kept(keep, device):
    x = with_rows_outside(sparse(random_sites(device=device)), torch.int64)
    x.indices[20, 1:] = torch.tensor([-1, 2**32 + 1, 0])
    with pytest.raises(ValueError, match=r"row 20 .* 4294967297 on axis 1.*int32"):
        x.dense()


def test_compiled_and_captured_models_follow_the_switch(keep, device):
    model = sp.SparseSequential(LAYERS["subm"](4), LAYERS["inverse"](4)).to(device).eval().requires_grad_(False)
    x = sparse(random_sites(device=device))
    wider = with_rows_outside(x)
    whole = torch.__version__ >= (2, 11)  # from which sparse layers enter graphs
    for run in torch.compile(model, fullgraph=whole, backend="eager"), sp.capture(model, x, 400):
        torch.testing.assert_close(run(wider).features, model(wider).features)


def pooled_and_back(unpool):
    return lambda x: unpool(2, "a")(sp.SparseMaxPool3d(2, indice_key="a")(x))


TOOLBOX = {
    "instance norm": sp.SparseInstanceNorm(4),
    "group norm": sp.SparseGroupNorm(2, 4, affine=False),
    "broadcast": lambda x: sp.broadcast_mul(x, x.features.new_tensor([[2], [3]])),
    "global sum": sp.SparseGlobalSumPool(),
    "sparse_add": lambda x: sp.functional.sparse_add(x, x),
    "remove duplicates": sp.spatial.RemoveDuplicate(),
    "split": lambda x: torch.cat([part.dense() for part in sp.split_batch(x)]),
    "max unpool": pooled_and_back(sp.SparseMaxUnpool3d),
    "average unpool": pooled_and_back(sp.SparseAvgUnpool3d),
}


@pytest.mark.parametrize("name", TOOLBOX)
def test_the_toolbox_gives_the_other_rows_what_it_would_without_them(keep, name, device):
    x = sparse(random_sites(300, duplicates=9, device=device))
    expected, actual = values(TOOLBOX[name](x)), values(TOOLBOX[name](with_rows_outside(x)))
    assert len(actual) - len(expected) in (0, len(OUTSIDE)) and actual.isfinite().all()
    torch.testing.assert_close(actual[-len(expected) :], expected)
