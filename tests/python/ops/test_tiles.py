"""Every tile of the Hopper kernels, with more tiles than blocks, and sums that are split over the taps."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch import nn

import spconv.pytorch as sp
from cases import WGMMA_TILES, assert_same_bits, conv_layer, draw, outcome, random_sites, sparse, taking
from reference import Geometry, Pairs
from spconv import constants
from spconv._native import _C

pytestmark = pytest.mark.cuda
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
FP32_TILES = [(128, n) for n in (16, 32, 64, 96, 128)]
MANY_TAPS_TILES = [(256, 32), (256, 64)]
FEW_TAPS, MANY_TAPS = (1, 1, 5), (1, 5, 7)


@pytest.fixture(autouse=True)
def _needs_wgmma(described_gpu):
    if not _C.gpu(0).has_wgmma:
        pytest.skip("this GPU has no wgmma")


@contextlib.contextmanager
def tiled(layer, order, tile=(0, 0), splits=0, multiprocessors=0):
    _C.override_tiling(*tile, splits, multiprocessors)
    try:
        with taking(layer, (layer.algo, "wgmma", order)):
            yield
    finally:
        _C.override_tiling(0, 0, 0, 0)


@pytest.fixture
def dtype(precision, monkeypatch):
    monkeypatch.setattr(constants, "SPCONV_ALLOW_TF32", precision == "tf32")
    return DTYPES[precision]


@functools.cache
def reference_of(kernel, rows):
    """One sample is crowded and the other nearly empty, so that sorted tiles differ in their taps."""
    side = int(rows**0.5)
    sites, lonely = random_sites(rows // 2, (1, side, side), 1), random_sites(rows // 2, (1, 30 * side, 30 * side), 1)
    lonely.indices[:, 0] = 1
    lonely.indices, lonely.batch_size = torch.cat([sites.indices, lonely.indices]), 2
    return Pairs(Geometry.of("subm", kernel), lonely)


def check_exactly(reference, channels, dtype, **tiling):
    """The output and the gradients, in both row orders, on small integers."""
    layer = conv_layer(reference.geometry, *channels)
    features, upstream = (draw((len(reference.input), width), torch.float32, "cpu", True) for width in channels)
    for parameter in layer.parameters():
        parameter.data.random_(-1, 2)
    y = reference.convolve(features.requires_grad_(), layer.weight) + layer.bias
    expected = [each.to(dtype) for each in (y, *torch.autograd.grad(y, [features, layer.weight], upstream))]

    layer.to("cuda", dtype)
    for order in "natural", "sorted":
        x = sparse(reference.input.to("cuda"), features.detach().to("cuda", dtype).requires_grad_())
        with tiled(layer, order, **tiling):
            y = layer(x).features
            actual = [y, *torch.autograd.grad(y, [x.features, layer.weight], upstream.to(y))]
        assert_same_bits([each.cpu() for each in actual], expected)


@pytest.mark.parametrize(
    ("precision", "kernel", "tiles"),
    [("fp16", FEW_TAPS, WGMMA_TILES), ("fp32", FEW_TAPS, FP32_TILES), ("fp16", MANY_TAPS, MANY_TAPS_TILES)],
)
def test_these_are_all_the_tiles(dtype, kernel, tiles):
    layer, found = sp.SubMConv3d(16, 16, kernel).to("cuda", dtype), []
    x = sparse(random_sites(device="cuda"), 16, dtype)
    for tile in itertools.product((64, 128, 192, 256), range(8, 264, 8)):
        with tiled(layer, "natural", tile), contextlib.suppress(ValueError):
            layer(x)
            found.append(tile)
    assert found == tiles


@pytest.mark.sanitizer
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    ("precision", "tile"),
    [*itertools.product(["fp16", "bf16", "tf32"], WGMMA_TILES), *itertools.product(["fp32"], FP32_TILES)],
    ids=str,
)
def test_each_tile(dtype, tile, splits):
    """Four blocks share two tiles of columns, and five or more of rows."""
    check_exactly(reference_of(FEW_TAPS, 1100), (72, tile[1] + 8), dtype, tile=tile, splits=splits, multiprocessors=4)


@pytest.mark.sanitizer
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("tile", MANY_TAPS_TILES, ids=str)
@pytest.mark.parametrize("channels", [(24, 40), (64, 5)], ids=str)
def test_each_tile_for_many_taps(dtype, tile, channels):
    check_exactly(reference_of(MANY_TAPS, 1100), channels, dtype, tile=tile, multiprocessors=2)


@pytest.mark.sanitizer
@pytest.mark.parametrize("rows", [700, 8400], ids=["whole taps", "split taps"])
@pytest.mark.parametrize(
    ("precision", "channels"),
    [
        *itertools.product(["fp16", "bf16"], [(56, 72), (128, 40), (184, 128), (256, 72)]),
        *itertools.product(["fp32"], itertools.product([60, 96, 128], [36, 100])),
    ],
    ids=str,
)
def test_each_tile_of_the_weight_gradient(dtype, channels, rows):
    check_exactly(reference_of((1, 1, 3), rows), channels, dtype, multiprocessors=5)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_a_tap_without_pairs_has_no_gradient(dtype, kernel):
    layer = sp.SubMConv3d(64, 64, 3).to("cuda", dtype)
    x = sparse(random_sites(200, (1, 20, 20), device="cuda"), 64, dtype)
    for _ in range(8):  # leaves no zeros in the memory that the gradient may get
        torch.full_like(layer.weight, torch.nan)
    with taking(layer, (layer.algo, kernel, "auto")):
        weight_grad = outcome(layer, x)[2]
    assert not weight_grad[:, ::2].any()
    assert weight_grad[:, 1].isfinite().all()
    assert weight_grad[:, 1].any()


@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_split_sums_depend_on_neither_the_tile_nor_the_row_order(dtype, precision):
    layer = sp.SubMConv3d(512, 256, 3).to("cuda", dtype)
    sites = random_sites(900, (8, 20, 20), device="cuda")
    features, results = sparse(sites, 512, dtype).features, []
    for order, tile in itertools.product(["natural", "sorted"], FP32_TILES if precision == "fp32" else WGMMA_TILES):
        with tiled(layer, order, tile):
            results.append(outcome(layer, sparse(sites, features)))
        assert_same_bits(results[-1], results[0])
    with tiled(layer, "natural", splits=1):
        whole = layer(sparse(sites, features)).features
    assert not torch.equal(whole, results[0][0]), "this layer is no longer split"


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_split_sums_with_an_epilogue_and_a_capacity(dtype):
    """The number of splits follows the rows in use, so a captured model keeps its bits at every count."""
    model = sp.SparseSequential(sp.SubMConv3d(512, 250, 3), nn.BatchNorm1d(250), nn.ReLU()).to("cuda", dtype).eval()
    for values in model[1].running_mean, model[1].running_var, model[1].weight.data, model[1].bias.data:
        values.uniform_(0.1, 0.5)
    inputs = [sparse(random_sites(rows, (8, 60, 60), device="cuda"), 512, dtype) for rows in (3000, 2, 9000, 30_000)]
    captured = sp.capture(model, inputs[0], max_voxels=30_000)
    with torch.no_grad():
        for x in inputs:
            y = model(x).features
            assert_same_bits(captured(x).features, y)
            with tiled(model[0], "auto", splits=1):
                torch.testing.assert_close(y, model(x).features)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_split_sums_with_a_residual(dtype):
    layer = sp.SubMConv3d(512, 72, 3).to("cuda", dtype).eval()
    for parameter in layer.parameters():
        parameter.data.random_(-1, 2)
    sites = random_sites(300, device="cuda")
    x, residual = (sparse(sites, draw((300, width), dtype, "cuda", True)) for width in (512, 72))
    with torch.no_grad():
        assert_same_bits(layer(x, residual).features, layer(x).features + residual.features)
