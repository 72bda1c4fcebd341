"""The native int8 calls give the bits that their arithmetic defines, on either device and with every kernel."""

import contextlib
import functools
import itertools
import math
from dataclasses import astuple

import pytest
import torch

from cases import WGMMA_TILES, paths, random_sites
from reference import Geometry, Pairs
from spconv._native import _C

FLOATS = [torch.float16, torch.bfloat16, torch.float32]
KINDS = {"subm": _C.SUBMANIFOLD, "regular": _C.REGULAR, "inverse": _C.REGULAR, "transposed": _C.TRANSPOSED}
LAYERS = {
    "subm": Geometry.of("subm"),
    "pointwise": Geometry.of("subm", 1),
    "many taps": Geometry.of("subm", (3, 3, 5)),
    "strided": Geometry.of("regular", 3, 2, 1),
    "inverse": Geometry.of("inverse", 2, 2),
    "transposed": Geometry.of("transposed", (1, 2, 2), (1, 2, 2)),
}
IMPLIED = {"implied": Geometry.of("transposed", 8, 8)}


def fp32(value):
    return torch.tensor(value, dtype=torch.float32)


def fma(a, b, c):
    return (a.double() * b.double() + c.double()).float()


def quantized(values, scale):
    return (values.float() * (1 / fp32(scale))).round().clamp(-127, 127).nan_to_num().to(torch.int8)


def integers(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@functools.cache
def reference_of(layer, rows=300):
    side = math.ceil(rows ** (1 / 3)) + 1
    sites = random_sites(rows, (side, side, side), duplicates=5)
    return sites, Pairs((LAYERS | IMPLIED)[layer], sites)


@contextlib.contextmanager
def choosing(kernel, order, tile=(0, 0), multiprocessors=0):
    _C.override_choice(kernel, order)
    _C.override_tiling(*tile, 0, multiprocessors)
    try:
        yield
    finally:
        _C.override_choice("auto", "auto")
        _C.override_tiling(0, 0, 0, 0)


class Case:
    """A layer's arguments and its result. `residual` is None, "int8" or "float", and so is `output`."""

    def __init__(self, layer, channels, residual="int8", output="int8", relu=True, dtype=torch.float16, rows=300):
        self.sites, reference = reference_of(layer, rows)
        self.geometry = reference.geometry
        x, weight = integers(len(reference.input), channels[0]), integers(channels[1], len(reference.taps), channels[0])
        sums = reference.convolve(x.double(), weight.double())
        weight_scale, bias = torch.randn(channels[1]) / float(0.03 * sums.std()), torch.randn(channels[1])
        addend = {None: None, "int8": integers(*sums.shape), "float": torch.randn(sums.shape).to(dtype)}[residual]
        self.arguments = {
            "features": x,
            "input_scale": 0.03,
            "packed": _C.int8_pack(weight),
            "weight_scale": weight_scale,
            "bias": bias if relu else None,
            "inverse": layer == "inverse",
            "residual": addend,
            "residual_scale": 0.011 if residual == "int8" else None,
            "relu": relu,
            "output_scale": 0.023 if output == "int8" else None,
            "like": torch.empty(0, dtype=dtype),
        }
        y = fma(sums.float(), fp32(0.03) * weight_scale, bias * relu)
        if residual:
            y = fma(addend, fp32(0.011 if residual == "int8" else 1), y)
        y = y.relu() if relu else y
        self.expected = quantized(y, 0.023) if output == "int8" else y.to(dtype)

    def run(self, device, rulebook=None, **changes):
        if rulebook is None:
            sites = _C.Sites(self.sites.indices.to(device), self.sites.shape, self.sites.batch_size)
            rulebook = _C.Rulebook(sites, self.native_geometry())
        arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in (self.arguments | changes).items()}
        return _C.int8_conv(rulebook=rulebook, **arguments).cpu()

    def native_geometry(self):
        return _C.Geometry(KINDS[self.geometry.kind], *astuple(self.geometry)[1:])

    def check(self, device):
        for choice in dict.fromkeys(path[1:] for path in paths(device)):
            with choosing(*choice):
                torch.testing.assert_close(self.run(device), self.expected, rtol=0, atol=0, msg=f"{choice} differs")


@pytest.mark.sanitizer
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("channels", [(16, 16), (32, 64), (48, 48), (64, 32), (96, 96), (272, 144)], ids=str)
def test_layers(device, layer, channels):
    Case(layer, channels).check(device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [16, 32, 48, 144])
def test_epilogues(device, dtype, width):
    for residual, output, relu in itertools.product([None, "int8", "float"], ["int8", "float"], [False, True]):
        Case("inverse", (32, width), residual, output, relu, dtype).check(device)


@pytest.mark.parametrize(("residual", "output"), [("int8", "float"), ("float", "int8")])
def test_the_slabs_of_an_implied_table_meet_their_own_rows(device, residual, output):
    Case("implied", (16, 16), residual, output, rows=70).check(device)


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [(16, 32), (32, 32), (64, 64), (160, 272)], ids=str)
def test_blocks_that_take_many_tiles(channels):
    case = Case("subm", channels, rows=3000)
    tiles = [(0, 0), *(WGMMA_TILES if _C.gpu(0).has_wgmma else [])]
    for tile, order in itertools.product(tiles, ["natural", "sorted"]):
        with choosing("auto" if tile == (0, 0) else "wgmma", order, tile, multiprocessors=3):
            assert torch.equal(case.run("cuda"), case.expected), (tile, order)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layer", ["subm", "strided"])
@pytest.mark.parametrize("channels", [(32, 32), (128, 128)], ids=str)
def test_capacities(device, layer, channels):
    case, status = Case(layer, channels, residual=None), _C.Status()
    x, indices = case.arguments["features"], case.sites.indices.to(device)
    count = indices.new_tensor([len(x)])
    for choice in dict.fromkeys(path[1:] for path in paths(device)):
        sites = _C.sites_with_capacity(indices.repeat(3, 1), case.sites.shape, 2, count, "input", status)
        rulebook = _C.rulebook_with_capacity(sites, case.native_geometry(), 700, "output", status)
        with choosing(*choice):
            y = case.run(device, rulebook, features=torch.cat([x, integers(2 * len(x), channels[0])]))
        assert torch.equal(y[: len(case.expected)], case.expected)
    floats = _C.int8_dequantize(x.repeat(3, 1).to(device), 0.5, torch.empty(0), sites)
    assert torch.equal(_C.int8_quantize(floats, 0.5, sites)[: len(x)].cpu(), x.clamp(min=-127))
    status.check(indices.device)


def test_the_largest_sum_does_not_overflow(device):
    rulebook = _C.Rulebook.from_table(torch.zeros(15, 1, dtype=torch.int32, device=device), 1)

    def run(channels):
        x, ones = torch.full((1, channels), -128, dtype=torch.int8, device=device), torch.ones(16, device=device)
        weight = _C.int8_pack(x.expand(16, 15, -1))
        return _C.int8_conv(x, 1, weight, ones, None, rulebook, False, None, None, False, None, ones)

    assert run(8736).tolist() == [[15 * 8736 * 128**2] * 16]
    with pytest.raises(ValueError, match="could overflow"):
        run(8752)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_quantize_and_dequantize(device, dtype):
    odd = fp32([math.nan, math.inf, -math.inf, 1e30, -0.0])
    x = torch.cat([odd, torch.arange(-520, 520) / 8, torch.randn(100) * 30]).to(dtype).view(-1, 5)
    for scale, rows in itertools.product([0.5, 0.3], [len(x), 1, 0]):
        q = _C.int8_quantize(x[:rows].to(device), scale)
        assert torch.equal(q.cpu(), quantized(x[:rows], scale))
        assert torch.equal(_C.int8_dequantize(q, scale, x).cpu(), (q.cpu() * fp32(scale)).to(dtype))


def test_unpack_undoes_pack():
    weight = integers(48, 5, 96)
    assert torch.equal(_C.int8_unpack(_C.int8_pack(weight)), weight)
    with pytest.raises(ValueError, match="multiples of 16"):
        _C.int8_pack(weight[:40])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"features": torch.zeros(305, 16)}, TypeError, "features must be torch.int8"),
        ({"features": integers(305, 32)}, ValueError, "32 channels, but the layer expects 16"),
        ({"features": integers(304, 16)}, ValueError, "304 rows"),
        ({"packed": integers(16, 27, 16)}, ValueError, "must come from int8_pack"),
        ({"packed": _C.int8_pack(integers(16, 9, 16))}, ValueError, "the weight must be"),
        ({"weight_scale": torch.ones(16).half()}, TypeError, "weight_scale must be torch.float32"),
        ({"bias": torch.ones(15)}, ValueError, r"the bias must be \[16\]"),
        ({"residual_scale": None}, TypeError, "the residual must be torch.float16"),
        ({"residual": None}, ValueError, "no residual"),
        ({"residual": integers(305, 32)}, ValueError, r"the residual must be \[305, 16\]"),
        ({"input_scale": 0}, ValueError, "input_scale is 0"),
        ({"output_scale": math.nan}, ValueError, "output_scale is nan"),
        ({"residual_scale": 1e38}, ValueError, "residual_scale is 1e.38"),
        ({"inverse": True}, ValueError, "inverse of a submanifold"),
        ({"like": torch.empty(0).double()}, ValueError, "fp64"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        Case("subm", (16, 16)).run("cpu", **changes)
