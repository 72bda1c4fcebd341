"""Layers whose sources each feed hundreds of rows. Their tables are never stored whole."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import spconv.pytorch as sp
from cases import KEY, assert_same_bits, check_conv, needs_tracing, outcome, random_sites, sparse, taking
from reference import Geometry, Pairs


def fine_sites(rows=34_000, duplicates=0, device="cpu"):
    """With 512 taps, enough for two slabs."""
    return random_sites(rows, (24, 32, 32), 2, duplicates, device, seed=rows)


@pytest.mark.parametrize(
    ("geometry", "sites", "options"),
    [
        (Geometry.of("transposed", 8, 8), (70, (5, 5, 5), 2, 5), {}),
        (Geometry.of("transposed", (9, 8, 8), 8, 1), (70, (5, 5, 5), 2), {"groups": 2}),
        (Geometry.of("inverse", 8, 8), (34_000, (24, 32, 32), 2), {}),
    ],
    ids=["duplicates", "overlapping windows", "inverse"],
)
def test_values_and_gradients(geometry, sites, options, device):
    reference = Pairs(geometry, random_sites(*sites, device=device))
    check_conv(reference, (2, 2), torch.float32, device, integers=True, **options)


def test_a_residual_meets_its_own_rows(device):
    layer, x = sp.SparseConvTranspose3d(2, 3, 8, 8).to(device).eval(), sparse(random_sites(70, device=device), 2)
    with torch.no_grad():
        y = layer(x)
        residual = y.replace_feature(torch.randn_like(y.features))
        assert_same_bits(layer(x, residual).features, y.features + residual.features)


def assert_equals_dense(layer, dense_layer, sites, output, device):
    """`dense_layer` takes the features, and gives a dense tensor."""
    x = sparse(sites.to(device), 2, torch.float64)
    y, gradient = outcome(layer.to(device, torch.float64), x)[:2]
    features = x.features.cpu().requires_grad_()
    expected = output.gather(dense_layer(features))
    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).double()
    torch.testing.assert_close(
        (y.cpu(), gradient.cpu()), (expected, *torch.autograd.grad(expected, features, upstream))
    )


@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_pooling_and_unpooling(kind, device):
    sites = fine_sites()

    def dense(features):
        if kind == "Max":
            return F.max_unpool3d(*F.max_pool3d(sites.scatter(features, -100.0), 8, return_indices=True), 8)
        means = F.avg_pool3d(sites.scatter(features), 8) / F.avg_pool3d(sites.scatter(torch.ones_like(features)), 8)
        return F.interpolate(means, scale_factor=8)

    pool, unpool = getattr(sp, f"Sparse{kind}Pool3d"), getattr(sp, f"Sparse{kind}Unpool3d")
    assert_equals_dense(sp.SparseSequential(pool(8, 8, indice_key=KEY), unpool(8, KEY)), dense, sites, sites, device)


@pytest.mark.parametrize(
    "geometry", [Geometry.of("transposed", (9, 8, 8), 8, (1, 0, 0)), Geometry.of("regular", 8, 1, 7, 2)], ids=str
)
def test_convolution_onto_many_rows(geometry, device):
    is_transposed = geometry.kind == "transposed"
    sites = random_sites(60, (4, 4, 4) if is_transposed else (31, 32, 32), 2, duplicates=5)
    pairs = Pairs(geometry, sites)
    target = random_sites(34_000, pairs.output.shape, 2, duplicates=50)
    sizes = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation
    layer = sp.SparseConvOnto3d(2, 2, *sizes, bias=False, transposed=is_transposed).double()
    weight = layer.weight.detach().clone()

    class Onto(nn.Sequential):
        def forward(self, x):
            return self[0](x, target.indices.to(device))

    assert_equals_dense(Onto(layer), lambda x: pairs.output.scatter(pairs.convolve(x, weight)), sites, target, device)


class DownAndUp(nn.Module):
    """Every way from few rows to many."""

    def __init__(self, channels=2):
        super().__init__()
        self.pool = sp.SparseMaxPool3d(8, 8, indice_key=KEY)
        self.unpools = nn.ModuleList([sp.SparseMaxUnpool3d(8, KEY), sp.SparseAvgUnpool3d(8, KEY)])
        self.inverse = sp.SparseInverseConv3d(channels, channels, 8, KEY)
        self.onto = sp.SparseConvOnto3d(channels, channels, 8, 8, transposed=True)
        self.up = sp.SparseConvTranspose3d(channels, channels, 8, 8, indice_key="up")
        self.back = sp.SparseInverseConv3d(channels, channels, 8, "up")
        self.mean = sp.SparseAvgUnpool3d(8, "up")

    def forward(self, x):
        coarse = self.pool(x)
        whole = self.up(coarse)
        coarse = coarse.replace_feature(self.back(whole).features + self.mean(whole).features)
        ways = [*(layer(coarse) for layer in (*self.unpools, self.inverse)), self.onto(coarse, x)]
        return x.replace_feature(sum(y.features for y in ways))


@needs_tracing
@pytest.mark.slow
def test_one_graph_serves_tables_that_are_stored_and_implied(device):
    torch.compiler.reset()
    model = DownAndUp().to(device, torch.float64)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (30, 34_000):
        x = sparse(fine_sites(rows, 3, device), 2, torch.float64)
        with torch.compiler.set_stance("default" if rows == 30 else "fail_on_recompile"):
            torch.testing.assert_close(outcome(compiled, x), outcome(model, x), rtol=1e-10, atol=1e-10)


@needs_tracing
def test_a_copy_of_an_implied_table_gives_the_same_bits(device):
    sites = random_sites(70, device=device)
    window = 2, [8] * 3, [8] * 3, [0] * 3, [1] * 3, [0] * 3
    table, indices, _ = torch.ops.spconv.rulebook(sites.indices, sites.shape, 2, *window, 0)
    assert table.shape == (512, 256)
    x = torch.randn(70, 2, device=device)
    assert_same_bits(*(torch.ops.spconv.sum_pool(x, t, 70, len(indices), False) for t in (table, table.clone())))


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "dtype"), [(2, torch.float32), (64, torch.float16)], ids=str)
def test_a_capture_has_the_bits_of_eager_mode(channels, dtype, device):
    model = DownAndUp(channels).to(device, dtype).eval().requires_grad_(False)
    example = sparse(fine_sites(device=device), channels, dtype)
    captured = sp.capture(model, example, max_voxels=40_000)
    for rows, duplicates in (36_000, 20), (40, 0), (0, 0):
        x = sparse(fine_sites(rows, duplicates, device), channels, dtype)
        assert_same_bits(captured(x).features, model(x).features)


@pytest.mark.cuda
@pytest.mark.parametrize(("channels", "dtype"), [(32, torch.float32), (128, torch.float16)], ids=str)
@pytest.mark.parametrize("order", ["auto", "sorted"])
def test_captured_slabs_split_their_sums_as_eager_mode_does(channels, dtype, order):
    """Two voxels give so few rows that sums are split. 34 leave as few in the second slab, where they must not be."""
    layer = sp.SparseSequential(sp.SparseConvTranspose3d(channels, channels, 8, 8))
    layer.to("cuda", dtype).eval().requires_grad_(False)
    inputs = [sparse(random_sites(rows, device="cuda"), channels, dtype) for rows in (100, 34, 2)]
    with taking(layer[0], (layer[0].algo, "auto", order)):
        captured = sp.capture(layer, inputs[0], max_voxels=100, capacities={"0": 100 * 512})
    for x in inputs:
        assert_same_bits(captured(x).features, layer(x).features)


@pytest.mark.cuda
def test_a_capture_refuses_gather_and_scatter_on_slabs():
    layer = sp.SparseSequential(sp.SparseConvTranspose3d(2, 2, 8, 8, algo=sp.ConvAlgo.GatherScatter)).cuda().eval()
    with pytest.raises(ValueError, match="GatherScatter"):
        sp.capture(layer, sparse(random_sites(70, device="cuda"), 2), max_voxels=100)


def test_a_capture_names_the_layer_whose_implied_rows_do_not_fit(device):
    layer = sp.SparseSequential(sp.SparseConvTranspose3d(2, 2, 8, 8)).to(device).eval().requires_grad_(False)
    small, large = (sparse(random_sites(rows, device=device), 2) for rows in (70, 100))
    captured = sp.capture(layer, small, max_voxels=100, capacities={"0": 80 * 512})
    with pytest.raises(sp.CapacityError, match=r"51,?200"):
        captured(large)
    assert_same_bits(captured(small).features, layer(small).features)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=needs_tracing), "captured"])
def test_memory_follows_the_pairs(mode, device):
    """Any one table, held whole, would take 256 MiB. In a process of its own, which has its own peak."""
    program = f"""
import resource, torch, spconv.pytorch as sp
from ops.test_large_strides import DownAndUp
peak = torch.cuda.max_memory_allocated if "{device}" == "cuda" else lambda: resource.getrusage(0).ru_maxrss * 1024
def full(*shape):
    x = sp.SparseConvTensor.from_dense(torch.rand(1, *shape, 1, device="{device}") + 1)
    return x.replace_feature(x.features.requires_grad_("{mode}" != "captured"))
model = DownAndUp(1).to("{device}")
if "{mode}" == "compiled":
    model = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
def run(x):
    if "{mode}" == "captured":
        sp.capture(model.eval().requires_grad_(False), x, len(x.features))(x)
    else:
        model(x).features.sum().backward()
run(full(16, 24, 32))
x, before = full(32, 56, 72), peak()
run(x)
print(peak() - before)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert int(run.stdout) < 150 * 2**20


@pytest.mark.slow
def test_the_choice_of_each_slab_is_printed(device):
    program = f"""
import torch, spconv.pytorch as sp
x = sp.SparseConvTensor.from_dense(torch.ones(1, 8, 8, 8, 1, device="{device}"))
sp.SparseConvTranspose3d(1, 1, 8, 8).to("{device}")(x)
"""
    environment = os.environ | {"SPCONV_PRINT_CHOICES": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert run.stderr.count("spconv: product, 16384 rows, 512 taps, 1 to 1 channels: ") == 16
