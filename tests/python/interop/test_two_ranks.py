"""Under DistributedDataParallel two processes, each of which leaves other layers unused, average their gradients."""

from datetime import timedelta

import pytest
import torch
from by_site import cells
from torch import distributed, multiprocessing, nn

import MinkowskiEngine as ME
import torchsparse

STEPS = [(0, 90), (120, 80)]  # the rows of each rank; DDP refuses a step after one that missed a gradient


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.minkowski = nn.ModuleList(ME.MinkowskiConvolution(4, 2, 3, 2, dimension=3) for _ in range(3))
        self.torchsparse = nn.ModuleList(torchsparse.nn.Conv3d(4, 2, 3, 2) for _ in range(3))

    def forward(self, rows, head):
        features, sites = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows)), cells(rows)
        first = self.minkowski[head](ME.SparseTensor(features, sites))
        return {"outputs": [first, self.torchsparse[head](torchsparse.SparseTensor(features, sites.roll(-1, 1)))]}


def loss(model, rank, rows):
    return sum(y.F.square().sum() for y in model(rows[rank], rank)["outputs"])


def work(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank)
    model = nn.parallel.DistributedDataParallel(Heads(), find_unused_parameters=True)
    for rows in STEPS:
        model.zero_grad()
        loss(model, rank, rows).backward()
    torch.save([weight.grad for weight in model.parameters()], folder / str(rank))
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    model = Heads()
    (sum(loss(model, rank, STEPS[-1]) for rank in range(2)) / 2).backward()
    for rank in range(2):
        found = torch.load(tmp_path / str(rank), weights_only=True)
        torch.testing.assert_close(found, [weight.grad for weight in model.parameters()])
