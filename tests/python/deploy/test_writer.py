"""The bytes that `export` writes."""

import pytest
import torch
from torch import nn

import spconv.pytorch as sp
from cases import random_sites, sparse


class Shifted(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.conv = sp.SparseConv3d(4, 4, 3, 2)

    def forward(self, x):
        return self.conv(x).features + 0.1


def test_the_same_bytes_whatever_the_defaults_and_through_a_link(device, tmp_path):
    model, x = Shifted().to(device), sparse(random_sites(device=device))
    link, real, files = tmp_path / "link", tmp_path / "real", set()
    link.symlink_to(real)
    for dtype in [torch.float32, torch.float16, torch.float64] * 3:
        torch.set_default_dtype(dtype)
        try:
            with torch.device("cpu" if dtype is torch.float32 else "meta"):
                sp.export(model, x, link, max_voxels=200)
        finally:
            torch.set_default_dtype(torch.float32)
        files.add(real.read_bytes())
    assert link.is_symlink()
    assert len(files) == 1


def test_nothing_is_written_that_the_reader_refuses(tmp_path):
    x = sparse(random_sites(3))
    for model, example, words in [
        (sp.SubMConv3d(4, 4, 3), sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, 70_000), "65,536"),
        (sp.SparseSequential(nn.Linear(4, 40_000)), x, "32,768"),
        (sp.SparseSequential(nn.ReLU()), x.replace_feature(x.features[:, :0]), "channels is 0"),
        (sp.SparseSequential(nn.BatchNorm1d(4, eps=1e39)).eval(), x, "eps"),
    ]:
        with pytest.raises(ValueError, match=words):
            sp.export(model, example, tmp_path / "file", max_voxels=4)
    assert not list(tmp_path.iterdir())
