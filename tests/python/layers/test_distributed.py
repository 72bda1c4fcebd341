"""Two processes under DistributedDataParallel get the gradients that one process gets on their joined batch."""

import datetime

import pytest
import torch
from torch import distributed, multiprocessing, nn

import spconv.pytorch as sp
from cases import assert_same_bits, random_sites
from spconv.models import DOPSUNet, MinkUNet

pytestmark = pytest.mark.slow

SHAPE = [8, 12, 8]
MODELS = {"minkunet": lambda: MinkUNet(3, (4, 4, 6), (6, 4)), "dops": lambda: DOPSUNet(3, (4, 4, 6))}
ROWS = [(200, 120), (0, 160), (160, 0)]  # of each rank, in steps that follow one another


def network(name, device):
    """With norms on a GPU, and without on the CPU, which PyTorch's SyncBatchNorm refuses."""
    torch.manual_seed(0)
    model = MODELS[name]()
    if device == "cpu":
        for parent in list(model.modules()):
            for key, child in parent.named_children():
                if isinstance(child, nn.BatchNorm1d):
                    setattr(parent, key, nn.Identity())
        for weight in model.parameters():
            weight.data *= 3  # or the gradients of the deep layers would be too small to compare
    return model.to(device, torch.float64)


def gradients(model, samples, device, share):
    """For a batch with a sample of each of these numbers of rows."""
    indices = [random_sites(rows, SHAPE, 1, seed=rows).indices for rows in samples]
    for sample, part in enumerate(indices):
        part[:, 0] = sample
    features = [torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows)) for rows in samples]
    x = sp.SparseConvTensor(torch.cat(features).double(), torch.cat(indices), SHAPE, len(samples)).to(device)
    model.zero_grad()
    ((model(x).features - 1).square().sum() * share).backward()
    return [weight.grad.cpu().clone() for weight in model.parameters()]


def work(rank, device, folder):
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    results = {}
    for name in MODELS:
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(network(name, device)))
        results[name] = [gradients(model, [rows[rank]], device, 1) for rows in ROWS]
    torch.save(results, folder / str(rank))
    distributed.destroy_process_group()


def test_two_ranks_equal_one_process_on_the_joined_batch(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(work, (device, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / str(rank), weights_only=True) for rank in range(2))
    assert_same_bits(first, second)
    # SyncBatchNorm passes its counts and statistics through fp32.
    tolerance = 1e-12 if device == "cpu" else 1e-4
    for name in MODELS:
        model = network(name, device)
        for rows, found in zip(ROWS, first[name], strict=True):
            joined = gradients(model, rows, device, 1 / 2)  # ranks average their gradients
            for (key, _), actual, expected in zip(model.named_parameters(), found, joined, strict=True):
                assert (actual - expected).norm() < tolerance * expected.norm(), (name, rows, key)


def work_under_autocast(rank, folder):
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    model = sp.modules.SparseSyncBatchNorm.convert_sync_batchnorm(normed_network())
    torch.save(autocast_gradients(nn.parallel.DistributedDataParallel(model), 200 * rank, 1), folder / str(rank))
    distributed.destroy_process_group()


def normed_network():
    """The second norm has no `SparseSequential` to hand it the features."""
    torch.manual_seed(0)
    convs = [sp.SubMConv3d(channels, 8, 3, bias=False) for channels in (3, 8, 8)]
    first = sp.SparseSequential(convs[0], nn.BatchNorm1d(8), convs[1])
    return nn.Sequential(first, sp.SparseBatchNorm(8), convs[2]).cuda()


def autocast_gradients(model, rows, share):
    features = torch.randn(rows, 3, generator=torch.Generator().manual_seed(0))
    x = sp.SparseConvTensor(features, random_sites(rows, SHAPE, 1).indices, SHAPE, 1).to("cuda")
    with torch.autocast("cuda", torch.half):
        y = model(x).features
    ((y.float() - 1).square().sum() * share).backward()
    return [weight.grad.cpu() for weight in model.parameters()]


@pytest.mark.cuda
def test_a_rank_without_voxels_under_autocast(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(work_under_autocast, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / str(rank), weights_only=True) for rank in range(2))
    assert_same_bits(first, second)
    alone = autocast_gradients(normed_network(), 200, 1 / 2)
    for actual, expected in zip(first, alone, strict=True):
        assert (actual - expected).norm() < 1e-2 * expected.norm()  # some ten roundings to fp16
