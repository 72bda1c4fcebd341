"""The backbones, fused and captured from points, against the models that they were made from."""

import copy

import pytest
import torch
from torch import nn

import spconv.pytorch as sp
from cases import assert_same_bits
from spconv import models
from spconv._demo.street import street_scan

pytestmark = pytest.mark.slow

NETWORKS = {
    "second": (models.SECOND, 41),
    "centerpoint": (models.CenterPoint, 41),
    "minkunet": (models.MinkUNet, 48),
}


def features(result):
    return result if isinstance(result, torch.Tensor) else result.features


def error(result, exact):
    return (features(result).float() - features(exact)).norm()


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_fused_and_captured_on_other_scans(name, device):
    network, height = NETWORKS[name]
    thinning = 1 if device == "cuda" else 400
    example, *others = (torch.from_numpy(street_scan(seed)[::thinning]).to(device) for seed in range(3))
    voxelize = sp.Voxelize([0.25, 0.25, 0.15], [-32, -32, -3, 32, 32, 3], spatial_shape=[height, 256, 256])
    exact = sp.SparseSequential(voxelize, network()).to(device)
    for norm in exact.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.momentum = 1
    exact(example)  # with the scan's own statistics the features keep their size
    model = copy.deepcopy(exact.eval()).half()
    fused = sp.fuse(model)
    assert not fused.fusion_report().left

    most = 2 * len(voxelize(example).features)
    captured = sp.capture(fused, example, most, max_points=2 * len(example))
    for points in others[0], example[:0], others[1][::3]:
        result, expected = captured(points), exact(points)
        assert_same_bits(features(result), features(fused(points)))
        if name == "minkunet":
            assert torch.equal(result.indices, expected.indices)
        # Fusing only leaves roundings out.
        assert error(result, expected) <= 1.25 * error(model(points), expected) <= 0.05 * features(expected).norm()
