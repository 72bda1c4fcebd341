"""The GPU kernels, each in both row orders, at sizes where tiles are many and persistent loops go round."""

from functools import partial

import pytest
import torch

import spconv
import spconv.pytorch as sp
from cases import KINDS, assert_same_bits, check_conv, outcome, paths, random_sites, sparse, taking, usual_geometry
from reference import Geometry, Pairs
from spconv import constants
from spconv._native import _C
from spconv.pytorch._sparse.window import window_of

pytestmark = pytest.mark.cuda
DEVICE = "cuda"
HALF, BFLOAT, SINGLE = torch.float16, torch.bfloat16, torch.float32


def scene(rows, duplicates=0):
    """Half the rows are crowded and half are lonely, so that some tiles use every tap and some use few."""
    side = int((rows / 8) ** 0.5) + 2
    crowded = random_sites(rows // 2, (8, side, side), 1, duplicates)
    lonely = random_sites(rows - rows // 2, (8, 4 * side, 4 * side), 2, seed=1)
    lonely.indices[:, 0] += 1
    lonely.indices, lonely.batch_size = torch.cat([crowded.indices, lonely.indices]), 3
    return lonely.to(DEVICE)


@pytest.fixture
def tf32(monkeypatch):
    monkeypatch.setattr(constants, "SPCONV_ALLOW_TF32", True)


@pytest.mark.parametrize(("kernel", "channels"), [("narrow", 16), ("mma", 64), ("wgmma", 128)])
def test_each_kernel_can_be_forced(kernel, channels):
    """Without this, the other tests could all be running one kernel."""
    if kernel == "wgmma" and not _C.gpu(0).has_wgmma:
        pytest.skip("this GPU has no wgmma")
    x, layer = sparse(scene(1000), channels, HALF), sp.SubMConv3d(channels, channels, 3).to(DEVICE, HALF)
    rulebook, _ = x._sites()[1].rulebook(window_of(3, 3, subm=True))
    with taking(layer, (layer.algo, kernel, "auto")):
        assert _C.chosen_kernel(x.features, layer.weight, rulebook, False, False) == kernel
    assert _C.chosen_kernel(x.features, layer.weight, rulebook, False, False) != "gather-scatter"
    assert _C.chosen_kernel(x.features, layer.weight, rulebook, False, True) == "gather-scatter"


@pytest.mark.parametrize("rows", [1, 15, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513])
@pytest.mark.parametrize("channels", [(16, 16), (64, 128)], ids=str)
def test_rows_around_tile_edges(rows, channels):
    check_conv(Pairs(usual_geometry("subm"), scene(rows)), channels, HALF, DEVICE, integers=True)


WIDTHS = [(3, 16), (16, 32), (32, 32), (18, 70), (48, 96), (64, 64), (128, 96), (160, 192), (224, 256), (384, 384)]


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, SINGLE], ids=str)
@pytest.mark.parametrize("channels", WIDTHS, ids=str)
def test_thousands_of_rows(channels, dtype):
    kind = KINDS[(WIDTHS.index(channels) + [HALF, BFLOAT, SINGLE].index(dtype)) % 4]
    check_conv(Pairs(usual_geometry(kind), scene(3001)), channels, dtype, DEVICE, integers=True)


@pytest.mark.parametrize(
    ("geometry", "channels", "dtype", "duplicates"),
    [
        (Geometry.of("subm"), (4, 16), HALF, 0),
        (Geometry.of("subm"), (16, 16), BFLOAT, 0),
        (Geometry.of("subm"), (32, 32), HALF, 5000),
        (Geometry.of("subm"), (64, 64), HALF, 0),
        (Geometry.of("subm"), (96, 128), BFLOAT, 0),
        (Geometry.of("subm"), (256, 256), HALF, 0),
        (Geometry.of("subm"), (32, 64), SINGLE, 0),
        (Geometry.of("subm", 5), (32, 48), HALF, 0),
        (Geometry.of("regular", 3, 2, 1), (16, 32), HALF, 0),
        (Geometry.of("regular", 3, 2, 1), (64, 128), HALF, 5000),
        (Geometry.of("transposed", 2, 2), (64, 32), BFLOAT, 0),
        (Geometry.of("inverse", 2, 2), (128, 96), HALF, 0),
    ],
    ids=lambda value: f"{value.kind}{value.kernel[0]}" if isinstance(value, Geometry) else str(value),
)
def test_a_hundred_thousand_rows(geometry, channels, dtype, duplicates):
    check_conv(Pairs(geometry, scene(100_003, duplicates)), channels, dtype, DEVICE, integers=True)


def test_the_sizes_that_are_benchmarked(monkeypatch):
    """One test, so that parallel workers do not each hold this much memory."""
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    plain = [(width, width, 1) for width in (16, 32, 48, 64, 96, 128, 192, 256, 384)]
    grouped = [(64, 64, groups) for groups in (64, 16, 8, 2)] + [(256, 256, 256), (256, 256, 32)]
    cases = [
        (Geometry.of("subm"), scene(460_001), plain + grouped),
        (Geometry.of("subm", 5), scene(460_001), [(16, 16, 1), (32, 32, 1), (64, 64, 1), (64, 64, 8), (64, 64, 64)]),
        (Geometry.of("subm", 7), random_sites(460_001, (16, 500, 500), 1, device=DEVICE), [(64, 64, 64)]),
        (Geometry.of("subm", 7), scene(115_001), [(32, 32, 1)]),
        (Geometry.of("subm"), scene(801), [(512, 512, 1)]),
        (Geometry.of("subm"), scene(3309), [(256, 256, 1), (1024, 1024, 1)]),
        (Geometry.of("subm"), scene(12_883), [(1024, 1024, 1)]),
        (Geometry.of("subm"), scene(1_760_001), [(4, 16, 1)]),
        (Geometry.of("regular", 3, 2, 1), scene(1_760_001), [(4, 16, 1)]),
    ]
    for geometry, sites, shapes in cases:
        reference = Pairs(geometry, sites)
        for *channels, groups in shapes:
            for dtype, allow_tf32 in (HALF, False), (BFLOAT, False), (SINGLE, False), (SINGLE, True):
                monkeypatch.setattr(constants, "SPCONV_ALLOW_TF32", allow_tf32)
                check_conv(reference, channels, dtype, DEVICE, integers=True, groups=groups)
                torch.cuda.empty_cache()


@pytest.mark.parametrize("channels", [(16, 16), (64, 64), (128, 128)], ids=str)
def test_five_by_five_by_five(channels):
    check_conv(Pairs(Geometry.of("subm", 5), scene(2000)), channels, HALF, DEVICE, integers=True, autocast=True)


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("channels", [(3, 5), (16, 32), (18, 70), (44, 52), (64, 64), (96, 160), (224, 384)], ids=str)
@pytest.mark.parametrize("kind", ["subm", "regular"])
def test_tf32(kind, channels):
    check_conv(Pairs(usual_geometry(kind), scene(200)), channels, SINGLE, DEVICE, tf32=True)
    check_conv(Pairs(usual_geometry(kind), scene(5000)), channels, SINGLE, DEVICE, integers=True)


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("spoiled", ["features", "weight"])
def test_tf32_rounds_to_nearest(spoiled):
    """Truncation would take these factors to 1, and bias every sum towards zero."""
    if _C.gpu(0).capability < 80:
        pytest.skip("this GPU has no TF32")
    sites, layer = scene(1000), sp.SubMConv3d(64, 64, 3, bias=False).to(DEVICE)
    x = sparse(sites, torch.ones(1000, 64, device=DEVICE))
    layer.weight.data.fill_(1)
    whole = layer(x).features
    (x.features if spoiled == "features" else layer.weight).data.fill_(1 + 0.75 * 2**-10)
    for path in paths(DEVICE):
        if path[0] is not sp.ConvAlgo.GatherScatter:
            with taking(layer, path):
                assert torch.equal(layer(x).features, whole * (1 + 2**-10)), path


@pytest.mark.parametrize("switch", ["spconv", "torch"])
def test_either_switch_turns_tf32_on(switch, request):
    if _C.gpu(0).capability < 80:
        pytest.skip("this GPU has no TF32")
    x, layer = sparse(scene(1000), 64), sp.SubMConv3d(64, 64, 3).to(DEVICE)
    exact = layer(x).features
    owner = (constants, "SPCONV_ALLOW_TF32") if switch == "spconv" else (torch.backends.cuda.matmul, "allow_tf32")
    # monkeypatch would delete PyTorch's switch, which is in no __dict__, rather than restore it.
    request.addfinalizer(partial(setattr, *owner, getattr(*owner)))
    setattr(*owner, True)
    assert 1e-5 < (layer(x).features - exact).abs().max() < 1e-2


@pytest.mark.parametrize("dtype", [HALF, SINGLE], ids=str)
@pytest.mark.parametrize("channels", [16, 64, 128])
def test_bits_depend_on_neither_the_run_nor_the_row_order(channels, dtype):
    sites, layer = scene(30_000), sp.SubMConv3d(channels, channels, 3).to(DEVICE, dtype)
    features, first = sparse(sites, channels, dtype).features, {}
    for path in paths(DEVICE) * 2:
        with taking(layer, path):
            result = outcome(layer, sparse(sites, features))
        assert_same_bits(result, first.setdefault(path[:2], result))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("kind", "channels", "dtype", "duplicates"),
    [
        ("subm", (5, 18), HALF, 20),
        ("subm", (64, 128), HALF, 0),
        ("regular", (16, 32), BFLOAT, 0),
        ("inverse", (96, 48), HALF, 0),
        ("transposed", (18, 40), SINGLE, 0),
        ("regular", (3, 5), torch.float64, 0),
    ],
    ids=str,
)
def test_small_case_on_every_kernel(kind, channels, dtype, duplicates):
    geometry = Geometry.of(kind, (1, 3, 3), (1, 2, 2), (0, 1, 1))
    check_conv(Pairs(geometry, scene(270, duplicates)), channels, dtype, DEVICE, integers=True)


@pytest.mark.sanitizer
@pytest.mark.usefixtures("tf32")
def test_small_case_in_tf32():
    check_conv(Pairs(Geometry.of("subm", (3, 1, 1)), scene(270)), (32, 64), SINGLE, DEVICE, integers=True)


def test_offsets_past_32_bits():
    """The features have more than 2^31 elements, and take more than 2^32 bytes."""
    rows, side = 12_000_000, 2000
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    cells = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    indices = torch.stack([cells * 0, cells // side**2, cells // side % side, cells % side], 1)
    features = torch.empty(rows, 192, dtype=HALF, device=DEVICE).random_(-1, 2).requires_grad_()
    layer = sp.SubMConv3d(192, 96, (1, 1, 3), bias=False).to(DEVICE, HALF)
    layer.weight.data.random_(-1, 2)
    y = layer(sp.SparseConvTensor(features, indices, [3, side, side], 1)).features
    upstream = torch.zeros_like(y)
    upstream[-side:].random_(-1, 2)
    feature_grad, weight_grad = torch.autograd.grad(y, [features, layer.weight], upstream)

    # The last line of the grid is a dense 1-D problem of its own.
    line, weight = (t.detach().cpu().double().requires_grad_() for t in (features[-side:], layer.weight))
    expected = torch.nn.functional.conv1d(line.t(), weight.view(96, 3, 192).transpose(1, 2), padding=1).t()
    expected.backward(upstream[-side:].cpu().double())
    actual = [t.detach().cpu().double() for t in (y[-side:], feature_grad[-side:], weight_grad)]
    assert_same_bits(actual, [expected.detach(), line.grad, weight.grad])
    assert feature_grad[:-side].amax() == 0 == feature_grad[:-side].amin()
    del features, y, upstream, feature_grad
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rows", [2561, 12_802, 140_000])
@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
@pytest.mark.parametrize("algo", [sp.ConvAlgo.GatherScatter, sp.ConvAlgo.MaskImplicitGemm], ids=str)
@pytest.mark.parametrize("channels", [(16, 16), (128, 96)], ids=str)
def test_pointwise_layers_at_row_counts_that_cublas_gets_wrong(channels, algo, api, rows):
    layer = api.SubMConv3d(*channels, 1, bias=False, algo=algo).to(DEVICE)
    layer.weight.data.random_(-1, 2)
    features, upstream = (torch.empty(rows, width, dtype=HALF, device=DEVICE).random_(-1, 2) for width in channels)
    with torch.autocast(DEVICE, HALF):
        y = layer(sparse(scene(rows), features.requires_grad_(), HALF, api)).features
    actual = [y, *torch.autograd.grad(y, [features, layer.weight], upstream)]
    x, matrix, upstream = features.double(), layer.weight.view(channels).double(), upstream.double()
    for result, expected in zip(actual, [x @ matrix, upstream @ matrix.t(), x.t() @ upstream], strict=True):
        assert torch.equal(result.double().reshape(expected.shape), expected)


@pytest.mark.parametrize("shuffled", [False, True], ids=["in zones", "in one zone"])
@pytest.mark.parametrize("mode", ["eager", "captured"])
def test_a_large_table_with_many_pairs(mode, shuffled):
    """Samples that follow one another are sorted in zones of their own."""
    occupied = torch.rand(5, 280, 300, device=DEVICE) < 0.85
    indices = occupied.nonzero()
    if shuffled:
        indices = indices[torch.randperm(len(indices))]
    features = torch.randint(-2, 3, (len(indices), 8), device=DEVICE).half()
    x = sp.SparseConvTensor(features, indices.int(), [280, 300], 5)
    layer = sp.SubMConv2d(8, 8, 3, bias=False).to(DEVICE, HALF).eval().requires_grad_(False)
    layer.weight.random_(-2, 3)
    expected = torch.conv2d(x.dense().double(), layer.weight.double().movedim(-1, 1), padding=1)
    with taking(layer, (layer.algo, "auto", "sorted")):
        run = layer if mode == "eager" else sp.capture(layer, x, max_voxels=500_000)
        assert torch.equal(run(x).features.double(), expected.movedim(1, -1)[tuple(indices.T)])
