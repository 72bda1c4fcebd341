"""Whole networks, written as the frameworks write them, against dense PyTorch on the same 1.x checkpoint."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import spconv
import spconv.pytorch as sp
from cases import random_sites, sparse


def with_features(x, features):
    if isinstance(x, spconv.SparseConvTensor):
        x.features = features
        return x
    return x.replace_feature(features)


class UNet(nn.Module):
    """Pre-activation residual blocks with shared keys, a pointwise shortcut, and an inverse back to each level."""

    def __init__(self, api, widths, level=0):
        super().__init__()
        self.api, self.is_last, width = api, len(widths) == 1, widths[0]

        def unit(conv):
            return api.SparseSequential(nn.BatchNorm1d(conv.in_channels), nn.ReLU(), conv)

        self.block = unit(api.SubMConv3d(width, width, 3, padding=1, bias=False, indice_key=f"subm{level}"))
        if not self.is_last:
            self.down = unit(api.SparseConv3d(width, widths[1], 2, 2, bias=False, indice_key=f"down{level}"))
            self.inner = UNet(api, widths[1:], level + 1)
            self.up = unit(api.SparseInverseConv3d(widths[1], width, 2, f"down{level}", bias=False))
            self.tail = unit(api.SubMConv3d(2 * width, width, 3, padding=1, bias=False, indice_key=f"subm{level}"))
            self.shortcut = api.SubMConv3d(2 * width, width, 1, bias=False)

    def forward(self, x):
        skip = x.features
        x = self.block(x)
        x = with_features(x, x.features + skip)
        if self.is_last:
            return x
        skip = x.features
        x = self.up(self.inner(self.down(x)))
        x = with_features(x, torch.cat([skip, x.features], 1))
        shortcut = self.shortcut(self.api.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size))
        x = self.tail(x)
        return with_features(x, x.features + shortcut.features)


def dense_unet(state, prefix, x, active):
    def unit(name, x, active):
        rows = x.movedim(1, -1)[active[:, 0]]
        rows = F.batch_norm(rows, None, None, state[f"{prefix}{name}.0.weight"], state[f"{prefix}{name}.0.bias"], True)
        return torch.zeros_like(x.movedim(1, -1)).index_put((active[:, 0],), rows.relu()).movedim(-1, 1)

    def weight(name):
        return state[f"{prefix}{name}.weight"].permute(4, 3, 0, 1, 2)

    x = x + F.conv3d(unit("block", x, active), weight("block.2"), padding=1) * active
    if f"{prefix}shortcut.weight" not in state:
        return x
    coarse = F.max_pool3d(active.float(), 2) > 0
    y = dense_unet(state, f"{prefix}inner.", F.conv3d(unit("down", x, active), weight("down.2"), stride=2), coarse)
    y = F.conv_transpose3d(unit("up", y, coarse), weight("up.2").transpose(0, 1), stride=2) * active
    x = torch.cat([x, y], 1)
    return (F.conv3d(unit("tail", x, active), weight("tail.2"), padding=1) + F.conv3d(x, weight("shortcut"))) * active


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
def test_a_unet_with_a_1x_checkpoint(api, device):
    widths = [4, 6, 6]
    checkpoint = UNet(spconv, widths).double().state_dict()
    for value in checkpoint.values():
        if value.is_floating_point():
            value.uniform_(-0.5, 0.5)
    net = UNet(api, widths).to(device, torch.float64)
    net.load_state_dict(checkpoint)

    sites = random_sites(120, (8, 12, 8))
    features = torch.randn(120, 4, dtype=torch.float64, requires_grad=True)
    active = sparse(sites, torch.ones(120, 1)).dense() > 0
    expected = dense_unet(checkpoint, "", sparse(sites, features).dense(), active)
    actual = net(sparse(sites.to(device), features.to(device), api=api)).dense().cpu()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), features) for y in (actual, expected)))
