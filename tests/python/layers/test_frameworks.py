"""What the frameworks built on spconv do with it. Their checkpoint loaders are in test_checkpoints.py."""

import datetime
import inspect

import numpy as np
import pytest
import torch
from torch import distributed, multiprocessing, nn

import spconv
import spconv.pytorch as sp
from cases import assert_on_sites, assert_same, assert_same_bits, outcome, random_sites, sparse, usual_geometry
from reference import DenseConv, Pairs, Sites

POINTS = np.array([[0.5, 1.5, 2.5, 9], [0.6, 1.6, 2.6, 8], [3.5, 0.5, 0.5, 7]], np.float32)
GRID = {"voxel_size": [1, 1, 1], "point_cloud_range": [0, 0, 0, 4, 4, 4], "max_num_points": 5, "max_voxels": 10}


def test_openpcdet(monkeypatch):
    assert float(spconv.__version__[2:]) == 4.0
    assert spconv.SPCONV_VERSION_NUMBERS == [2, 4, 0]
    monkeypatch.setattr(spconv.constants, "SPCONV_USE_DIRECT_TABLE", False)
    voxels = spconv.utils.VoxelGeneratorV2(**GRID).generate(POINTS)
    indices = torch.from_numpy(np.pad(voxels["coordinates"], ((0, 0), (1, 0)))).int()
    x = sp.SparseConvTensor(
        features=torch.from_numpy(voxels["voxels"]).sum(1),
        indices=indices,
        spatial_shape=np.array([5, 4, 4]),
        batch_size=1,
    )
    assert "replace_feature" in x.__dir__()
    assert sp.SubMConv3d(4, 2, 3, padding=1)(x).dense()[0].any(0).nonzero().tolist() == [[0, 0, 3], [2, 1, 0]]


def test_voxelnext_merges_levels_in_place(device):
    def gradients(in_place):
        torch.manual_seed(0)
        net = nn.ModuleList(
            [sp.SubMConv3d(4, 4, 3, indice_key="a"), sp.SparseConv3d(4, 4, 3, 2, 1), sp.SparseConv2d(4, 4, 3, 1, 1)]
        ).to(device, torch.float64)
        fine = net[0](sparse(random_sites(device=device), 4, torch.float64))
        coarse = net[1](fine)
        if not in_place:
            coarse.indices = coarse.indices.clone()
        coarse.indices[:, 1:] *= 2
        fine = fine.replace_feature(torch.cat([fine.features, coarse.features]))
        fine.indices = torch.cat([fine.indices, coarse.indices])
        columns, inverse = fine.indices[:, [0, 2, 3]].unique(dim=0, return_inverse=True)
        features = fine.features.new_zeros(len(columns), 4).index_add(0, inverse, fine.features)
        y = net[2](sp.SparseConvTensor(features, columns, fine.spatial_shape[1:], fine.batch_size))
        return torch.autograd.grad(y.features.square().sum(), list(net.parameters()))

    torch.testing.assert_close(gradients(True), gradients(False))


def test_mmdetection3d(device):
    assert spconv.__version__ >= "2.0.0"
    for kind, dims in (
        ("SparseConv", "234"),
        ("SubMConv", "234"),
        ("SparseConvTranspose", "23"),
        ("SparseInverseConv", "23"),
    ):
        assert [getattr(sp, f"{kind}{n}d")(1, 1, 3, indice_key="a").ndim for n in dims] == list(map(int, dims))

    class BasicBlock(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.conv = sp.SubMConv3d(channels, channels, 3, stride=1, padding=1, bias=False)

    class SparseBasicBlock(BasicBlock, sp.SparseModule):
        def __init__(self, channels):
            sp.SparseModule.__init__(self)
            BasicBlock.__init__(self, channels)

        def forward(self, x):
            out = self.conv(x)
            return out.replace_feature(out.features + x.features)

    sites, net = random_sites(10, duplicates=500, device=device), sp.SparseSequential()
    net.add_module("block", SparseBasicBlock(4).to(device).double())
    net.load_state_dict(net.state_dict())
    features = sparse(sites, 4, torch.float64).features
    y = net(
        sp.SparseConvTensor(
            features, sites.indices, torch.tensor(sites.shape, device=device), sites.indices[:, 0].max() + 1
        )
    )
    expected = Pairs(usual_geometry("subm"), sites).convolve(features, net.block.conv.weight) + features
    torch.testing.assert_close(y.features, expected)


def test_pointcept_and_sonata(device):
    sites = random_sites(duplicates=40, device=device)
    modules = [
        sp.SubMConv3d(4, 8, kernel_size=5, padding=1, bias=False, indice_key="stem"),
        nn.GELU(),
        sp.SparseSequential(sp.SparseConv3d(8, 8, kernel_size=2, stride=2, indice_key="down"), sp.Identity()),
        sp.SparseInverseConv3d(8, 8, kernel_size=2, indice_key="down"),
        sp.SubMConv3d(8, 3, kernel_size=1, padding=1),
    ]
    x = sparse(sites)
    for module in modules:
        module.to(device)
        x = module(x) if sp.modules.is_spconv_module(module) else x.replace_feature(module(x.features))
    assert_on_sites(x, sites)
    assert x.replace_feature(x.features[:7]).features.shape == (7, 3)


def test_centerpoint(device):
    from spconv.pytorch import SparseConv3d, ops

    sites = random_sites(device=device)
    x = sparse(Sites(sites.indices, np.array([5, 7, 8]) + np.array([1, 0, 0]), 2))
    dense = SparseConv3d(4, 5, (3, 1, 1), (2, 1, 1)).to(device)(x).dense()
    depth, *plane = ops.get_conv_output_size(x.spatial_shape, [3, 1, 1], [2, 1, 1], [0] * 3, [1] * 3)
    assert dense.view(2, 5 * depth, *plane).shape == (2, 10, 7, 8)
    assert spconv.utils.VoxelGenerator(**GRID).generate(POINTS)[2].tolist() == [2, 1]


def test_trellis(device):
    sites, layer = (
        random_sites(device=device),
        sp.SubMConv3d(4, 4, 3, dilation=1, indice_key="res", algo=None).to(device),
    )
    first = layer(sparse(Sites(sites.indices, list(sites.indices.max(0)[0] + 1)[1:], 2)))
    features = torch.randn(len(sites), 2, 2, device=device)
    x = sp.SparseConvTensor(
        first.features,
        first.indices,
        first.spatial_shape,
        first.batch_size,
        first.grid,
        first.voxel_num,
        first.indice_dict,
    )
    x._features = features
    for name in "benchmark", "benchmark_record", "thrust_allocator", "_timer", "force_algo", "int8_scale":
        setattr(x, name, getattr(first, name))
    assert x.features is features
    x._features = features.flatten(1)
    assert_same(layer(x), layer(sparse(sites, x.features)))


def test_softgroup(device):
    class Custom1x1Subm3d(sp.SparseConv3d):
        def forward(self, input):
            features = input.features @ self.weight.view(self.out_channels, self.in_channels).t()
            out = sp.SparseConvTensor(features, input.indices, input.spatial_shape, input.batch_size)
            out.indice_dict, out.grid = input.indice_dict, input.grid
            return out

    sites, custom = random_sites(device=device), Custom1x1Subm3d(4, 6, kernel_size=1, bias=False).to(device)
    x = sp.SparseConv3d(4, 4, 2, 2, indice_key="a").to(device)(sparse(sites))
    y = sp.SparseSequential(custom, nn.BatchNorm1d(6, eps=1e-12).to(device).eval())(x)
    torch.testing.assert_close(y.features, x.features @ custom.weight.flatten(1).t())
    assert_on_sites(sp.SparseInverseConv3d(6, 4, 2, "a").to(device)(y), sites)


def test_sphereformer_averages_positions_along_the_pairs(device):
    x = sparse(random_sites(shape=(6, 8, 8), device=device))
    y = sp.SparseConv3d(4, 4, 2, 2, indice_key="a", algo=spconv.core.ConvAlgo.Native).to(device)(x)
    sources, rows = y.indice_dict["a"].indice_pairs
    valid = sources != -1
    assert sorted(sources[valid].tolist()) == list(range(150))
    assert torch.equal(x.indices[sources[valid].long(), 1:] // 2, y.indices[rows[valid].long(), 1:])


def test_second_pytorch(device):
    from spconv.utils import (  # noqa: F401
        non_max_suppression,
        non_max_suppression_cpu,
        rbbox_intersection,
        rbbox_iou,
        rotate_non_max_suppression_cpu,
    )

    def without_bias(layer_class):
        class Layer(layer_class):
            def __init__(self, *args, **kwargs):
                parameters = inspect.signature(layer_class.__init__).parameters
                assert parameters["bias"].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
                super().__init__(*args, **{"bias": False} | kwargs)

        return Layer

    sites = random_sites(device=device)
    net = spconv.SparseSequential(without_bias(spconv.SparseConv3d)(4, 5, 3, 2, 1), nn.ReLU()).to(device).double()
    x = sparse(sites, 1, api=spconv)
    x.features = sparse(sites, 4, torch.float64).features
    expected = DenseConv(usual_geometry("regular"), sites).convolve(x.features, net[0].weight.movedim(-1, 0)).relu()
    torch.testing.assert_close(net(x).features, expected)
    assert without_bias(spconv.SubMConv3d)(4, 4, 3).bias is None

    boxes = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    assert spconv.ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 10, 10, 0.5, 0.0).tolist() == [1, 2]
    assert spconv.utils.VoxelGeneratorV2(**GRID).generate_multi_gpu(POINTS)["voxels"].shape == (10, 5, 4)


def distributed_network(device):
    torch.manual_seed(0)
    net = sp.SparseSequential(
        sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), sp.SparseConv3d(4, 4, 2, 2), sp.ToDense()
    )
    return net.to(device, torch.float64)


def distributed_input(rows, device):
    return sparse(
        random_sites(rows, device=device), torch.arange(rows * 4.0, device=device).double().sin().view(rows, 4)
    )


def distributed_step(rank, device, folder):
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    net = distributed_network(device)
    if device == "cuda":  # PyTorch's SyncBatchNorm refuses the CPU
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    wrapped = nn.parallel.DistributedDataParallel(net)
    wrapped(distributed_input(100 * rank, device)).square().sum().backward()
    torch.save([p.grad for p in net.parameters()], folder / str(rank))
    distributed.destroy_process_group()


@pytest.mark.slow
def test_a_rank_without_voxels(device, tmp_path):
    multiprocessing.spawn(distributed_step, (device, tmp_path), nprocs=2)
    gradients = [torch.load(tmp_path / str(rank), weights_only=True) for rank in range(2)]
    net = distributed_network(device)
    alone = torch.autograd.grad(net(distributed_input(100, device)).square().sum() / 2, list(net.parameters()))
    assert_same_bits(*gradients)
    # SyncBatchNorm passes its counts and statistics through fp32.
    torch.testing.assert_close(gradients[0], alone, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    from torch.utils.checkpoint import checkpoint

    net, x = distributed_network(device), distributed_input(100, device)
    expected = outcome(net, x)
    features = x.features.requires_grad_()
    y = checkpoint(lambda f: net(x.replace_feature(f)), features, use_reentrant=reentrant)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    assert_same_bits([y, features.grad, *(p.grad for p in net.parameters())], expected)
