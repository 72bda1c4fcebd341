"""What folds, and that it gives what the model gives."""

import numpy as np
import pytest
import torch
from blocks import STYLES, AssignsFeatures, Block, C, assert_agree, block_with, conv, prepared, scan, separate_steps
from torch import nn
from torch.nn import functional as F

import spconv
import spconv.pytorch as sp
from cases import random_sites, sparse


@pytest.mark.parametrize("shortcut", [False, True])
@pytest.mark.parametrize(("style", "api"), STYLES)
def test_block_folds_whole(style, api, shortcut, device):
    model = prepared(style(shortcut, api), device)
    fused = sp.fuse(model)
    report = fused.fusion_report()
    assert report.left == []
    assert sorted((bool(f.norm), f.relu) for f in report.folded) == [(True, True)] * (2 + shortcut)
    assert sum(f.add for f in report.folded) == 1
    assert separate_steps(model, scan(device, api=api))
    assert not separate_steps(fused, scan(device, api=api))
    for rows in (60, 1, 0):
        assert_agree(fused, model, device, api, rows)


class MakesItsTensor(Block):
    def forward(self, x):
        return self.first_half(sp.SparseConvTensor(x.features, x.indices, spatial_shape=self.shape, batch_size=2))


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_shape_kept_as_a_list_or_an_array_folds_and_may_be_edited(kind, device):
    model = prepared(MakesItsTensor(), device)
    model.shape = kind([9, 9, 9])
    fused = sp.fuse(model)
    assert fused.fusion_report().folded == [("conv1", "bn1", False, True)]
    model.shape[0] = fused.shape[0] = 11
    assert_agree(fused, model, device)
    model.shape = fused.shape = kind([12, 9, 9])
    assert_agree(fused, model, device)


@pytest.mark.parametrize(
    "options",
    [{"kernel": 1}, {"groups": 2}, {"groups": C}, {"kernel": 1, "groups": 2}, {"algo": sp.ConvAlgo.Native}],
    ids=["pointwise", "grouped", "depthwise", "grouped-pointwise", "native"],
)
def test_every_kind_of_convolution_takes_an_epilogue(options, device):
    model = Block()
    model.conv2 = conv(**options)
    fused = sp.fuse(prepared(model, device))
    assert fused.fusion_report().folded[-1] == ("conv2", "bn2", True, True)
    assert_agree(fused, model, device)


def test_shared_modules(device):
    first, second, norm = conv(), conv(), nn.BatchNorm1d(C)
    model = prepared(sp.SparseSequential(first, norm, first, nn.ReLU(), second, norm, first), device)
    fused = sp.fuse(model)
    assert len(fused.fusion_report().folded) == 3
    assert_agree(fused, model, device)


def test_residual_that_broadcasts(device):
    model = prepared(block_with(lambda self, x: F.relu(self.bn1(self.conv1(x).features) + x.features[:1])), device)
    assert_agree(sp.fuse(model), model, device)


def test_sum_of_different_sites_is_still_refused(device):
    fused = sp.fuse(prepared(block_with(lambda self, a, b: self.conv1(a) + self.conv2(b)), device))
    assert fused.fusion_report().folded == [("conv1", None, True, False)]
    a, b = (sparse(random_sites(20, device=device, seed=seed), C, torch.float64) for seed in range(2))
    with pytest.raises(ValueError, match="needs the same sites"):
        fused(a, b)


def test_a_1x_container_still_knows_its_inputs():
    inner = spconv.SparseSequential(conv(api=spconv), nn.ReLU())
    model = prepared(
        spconv.SparseSequential(spconv.SparseConv3d(C, C, 2, 2), nn.BatchNorm1d(C), inner, nn.Tanh(), conv())
    )
    fused = sp.fuse(model)
    assert_agree(fused, model, api=spconv)
    assert len(fused.fusion_report().folded) == 2 and len(model.sparity_dict) == 3
    assert (fused.sparity_dict, fused[2].sparity_dict) == (model.sparity_dict, inner.sparity_dict)


def test_1x_layers_with_one_key_keep_their_order():
    model = AssignsFeatures(True, spconv)
    model.conv1.indice_key, model.shortcut[0].indice_key, model.shortcut[0].dilation = None, "a", 2
    prepared(model)
    with pytest.warns(UserWarning, match="runs on the stored rulebook"):
        assert_agree(sp.fuse(model), model, api=spconv)
