"""What differs on other GPUs. `pytest -m cuda --gpu NAME` runs every other test as one of them."""

import pytest
import torch

import spconv.pytorch as sp
from cases import assert_same, check_conv, random_sites, sparse
from gpus import GPUS, described_as
from reference import Geometry, Pairs
from spconv import constants
from spconv._native import _C
from spconv.pytorch._sparse.window import window_of

pytestmark = pytest.mark.cuda
HALF, BFLOAT, SINGLE = torch.float16, torch.bfloat16, torch.float32


def sites(rows):
    return random_sites(rows, (4, 40, rows // 50), 1, device="cuda")


@pytest.mark.parametrize(
    ("name", "channels", "dtype", "kernel"),
    [
        ("t4", (32, 32), HALF, "narrow"),
        ("t4", (32, 32), BFLOAT, "mma"),
        ("t4", (24, 64), HALF, "mma"),  # 84 KiB of weights
        ("rtx3090", (24, 64), HALF, "narrow"),
        ("rtx3090", (32, 64), HALF, "mma"),  # 108 KiB
        ("a100", (32, 64), BFLOAT, "narrow"),
        ("rtx5090", (128, 128), HALF, "mma"),
    ],
    ids=str,
)
def test_the_description_chooses_the_kernel(name, channels, dtype, kernel):
    x, layer = sparse(sites(1000), channels[0], dtype), sp.SubMConv3d(*channels, 3).to("cuda", dtype)
    rulebook, _ = x._sites()[1].rulebook(window_of(3, 3, subm=True))
    with described_as(name):
        if (_C.gpu(0).capability >= 80, _C.gpu(0).shared_bytes) != (name != "t4", GPUS[name][2] * 1024):
            pytest.skip(f"this GPU cannot stand in for a {name}")
        assert _C.chosen_kernel(x.features, layer.weight, rulebook, False, False) == kernel


@pytest.mark.parametrize(("dtype", "tf32"), [(HALF, False), (BFLOAT, False), (SINGLE, False), (SINGLE, True)], ids=str)
@pytest.mark.parametrize("channels", [(72, 16), (40, 32), (8, 64), (56, 96), (136, 120)], ids=str)
def test_every_tile_of_mma(channels, dtype, tf32, monkeypatch):
    """These rows fill eight multiprocessors, so the tiles are not narrowed."""
    monkeypatch.setattr(constants, "SPCONV_ALLOW_TF32", tf32)
    with described_as("orin-nano"):
        check_conv(Pairs(Geometry.of("subm"), sites(700)), channels, dtype, "cuda", integers=True)


@pytest.mark.parametrize("name", GPUS)
def test_a_captured_model_has_the_bits_of_an_eager_one(name):
    layers = sp.SubMConv3d(4, 32, 3), sp.SparseConv3d(32, 96, 3, 2, 1), sp.SubMConv3d(96, 128, 3)
    net = sp.SparseSequential(*layers).to("cuda", HALF).eval()
    first, second = (sparse(sites(4000), 4, HALF) for _ in range(2))
    with described_as(name), torch.no_grad():
        assert_same(sp.capture(net, first, max_voxels=20_000)(second), net(second))


def test_a_t4_ignores_the_tf32_switch(monkeypatch):
    x, layer = sparse(sites(1000), 64), sp.SubMConv3d(64, 64, 3).cuda()
    with described_as("t4"):
        exact = layer(x)
        monkeypatch.setattr(constants, "SPCONV_ALLOW_TF32", True)
        assert_same(layer(x), exact)


def test_a_t4_refuses_int8():
    x = sparse(sites(100), 16)
    int8 = sp.to_int8(sp.SubMConv3d(16, 16, 3).cuda(), [x])
    with described_as("t4"), pytest.raises(ValueError, match=r"int8 needs compute capability 8\.0"):
        int8(x)


def test_a_description_must_be_of_a_supported_gpu():
    with pytest.raises(ValueError, match=r"compute capability 7\.5"):
        _C.describe_gpus(_C.Gpu(70, False, 80, 96 * 1024))
