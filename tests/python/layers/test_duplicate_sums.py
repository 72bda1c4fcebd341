"""Sums over the rows of one site stay in fp32, however the features are stored."""

import pytest
import torch

import spconv.pytorch as sp
from cases import paths, taking

HALVES = [torch.float16, torch.bfloat16]


def crowd(rows, channels, dtype, device):
    """`rows` rows on each of sites 0 and 2, and then one on the site between them."""
    indices = torch.tensor([[0, 0]] * rows + [[0, 2]] * rows + [[0, 1]], dtype=torch.int32, device=device)
    features = torch.ones(len(indices), channels, dtype=dtype, device=device, requires_grad=True)
    return sp.SparseConvTensor(features, indices, [3], 1)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("channels", "groups", "autocast"), [(1, 1, False), (32, 1, True), (8, 8, False), (32, 2, True)]
)
def test_gradients_that_overflow_and_cancel(channels, groups, autocast, dtype, device):
    """The two crowds' sums are 64 * 2049 and -64 * 2048."""
    layer = sp.SubMConv1d(channels, channels, 3, groups=groups, bias=False).to(device, None if autocast else dtype)
    torch.nn.init.constant_(layer.weight, groups / channels)
    upstream = torch.tensor([64] * 2049 + [-64] * 2048 + [0, 0], dtype=dtype, device=device)[:, None].repeat(
        1, channels
    )
    for path in paths(device):
        x = crowd(2049, channels, dtype, device)
        with taking(layer, path):
            with torch.autocast(device, dtype, enabled=autocast):
                y = layer(x).features
            assert torch.autograd.grad(y, x.features, upstream)[0][-1].tolist() == [64] * channels


@pytest.mark.parametrize("dtype", HALVES)
def test_gradient_on_explicit_pairs(dtype, device):
    x = crowd(4096, 1, dtype, device)
    _, pairs, counts = sp.ops.get_indice_pairs(x.indices, 1, [3], None, 3, 1, 0, 1, 0, subm=True)
    y = sp.functional.indice_subm_conv(x.features, x.features.new_ones(1, 3, 1), pairs, counts, len(x.features))
    assert torch.autograd.grad(y[:-1], x.features, torch.ones_like(y[:-1]))[0][-1] == 8192


@pytest.mark.parametrize("dtype", HALVES)
def test_gradient_of_a_voxel_with_many_points(dtype, device):
    features = torch.ones(1, 2, dtype=dtype, device=device, requires_grad=True)
    points = sp.utils.gather_features_by_pc_voxel_id(features, torch.zeros(4096, dtype=torch.int64, device=device))
    assert points.dtype == dtype
    assert torch.autograd.grad(points, features, torch.ones_like(points))[0].tolist() == [[4096, 4096]]
