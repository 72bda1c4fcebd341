"""The operations whose output has a known size, compiled and captured."""

import math

import pytest
import torch
from torch import nn

import spconv.pytorch as sp
from cases import KEY, assert_same_bits, needs_tracing, outcome, random_sites, sparse
from spconv.pytorch import utils

pytestmark = pytest.mark.slow


class Everything(nn.Module):
    """Each of them, on the input's sites and on those that a layer made."""

    def __init__(self):
        super().__init__()
        self.down, self.up = sp.SparseConv3d(4, 8, 3, 2, 1, indice_key=KEY), sp.SparseAvgUnpool3d(3, KEY)
        self.first, self.second = sp.SparseInstanceNorm(4), sp.SparseInstanceNorm(8, affine=True)
        self.pools = nn.ModuleList([sp.SparseGlobalAvgPool(), sp.SparseGlobalMaxPool(), sp.SparseGlobalSumPool()])
        self.max_pool, self.max_unpool = sp.SparseMaxPool3d(3, 2, 1, indice_key="max"), sp.SparseMaxUnpool3d(3, "max")
        self.onto_fine = sp.SparseConvOnto3d(8, 8, 3, 2, 1, transposed=True)
        self.onto_indices = sp.SparseConvOnto3d(8, 8, 3, padding=1)
        self.groups = sp.SparseGroupNorm(2, 8)
        self.places = nn.Parameter(torch.rand(50, 3) * 7)
        self.register_buffer("samples", torch.randint(2, (50, 1)).float())

    def forward(self, x):
        positions = torch.cat([self.samples, self.places], 1)
        y = self.second(self.down(self.first(x)))
        y = sp.broadcast_mul(y, self.pools[1](y).sigmoid())
        smooth = utils.voxels_to_points(y, positions, stride=2, mode="trilinear", normalize=True)
        z = sp.broadcast_add(self.up(y), self.pools[0](y))
        z = self.groups(z + self.max_unpool(self.max_pool(z)) + self.onto_fine(y, x))
        z = z + self.onto_indices(z, x.indices)
        at_points = utils.voxels_to_points(z, positions) + smooth
        means, maxima = (utils.points_to_voxels(z, positions, at_points, reduce=how) for how in ("mean", "max"))
        z = z.replace_feature(z.features + means.features + maxima.features)
        return sp.broadcast_add(z, self.pools[2](z) / 100)


@needs_tracing
def test_one_graph_serves_any_rows(device):
    torch.compiler.reset()
    model = Everything().to(device, torch.float64)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (100, 237):
        x = sparse(random_sites(rows, duplicates=5, device=device), dtype=torch.float64)
        with torch.compiler.set_stance("default" if rows == 100 else "fail_on_recompile"):
            torch.testing.assert_close(outcome(compiled, x), outcome(model, x), rtol=1e-10, atol=1e-10)
    model.places.data[7, 1] = math.inf
    with pytest.raises(ValueError, match="position 7 is"):
        compiled(x.replace_feature(x.features.requires_grad_()))


@needs_tracing
@pytest.mark.parametrize("width", [1, 4])
def test_broadcasting_takes_an_input_whose_channels_are_a_symbol(width):
    torch.compiler.reset()
    x, gate, pool = sparse(random_sites()), nn.Linear(4, width), sp.SparseGlobalAvgPool()

    def excite(x):
        return sp.broadcast_mul(x, gate(pool(x))).features

    torch.testing.assert_close(torch.compile(excite, backend="aot_eager", fullgraph=True, dynamic=True)(x), excite(x))


@needs_tracing
def test_an_exported_program_has_the_values_and_the_gradients():
    model = Everything().double().eval()
    x, other = (sparse(random_sites(rows), dtype=torch.float64) for rows in (100, 237))
    rows = torch.export.Dim("rows", min=2)
    program = torch.export.export(model, (x,), dynamic_shapes=[[{0: rows}, {0: rows}]], strict=False).module()
    torch.testing.assert_close(outcome(program, other)[:2], outcome(model, other)[:2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_capture_has_the_bits_of_eager_mode(dtype, device):
    model = Everything().to(device, dtype).eval().requires_grad_(False)
    captured = sp.capture(model, sparse(random_sites(300, device=device), dtype=dtype), max_voxels=1100)
    for rows, duplicates in (600, 20), (40, 0), (0, 0):
        x = sparse(random_sites(rows, duplicates=duplicates, device=device, seed=rows), dtype=dtype)
        assert_same_bits(captured(x).features, model(x).features)


def test_a_capture_does_not_hide_a_bad_position(device):
    model, x = Everything().to(device).eval().requires_grad_(False), sparse(random_sites(device=device))
    captured = sp.capture(model, x, max_voxels=200)
    model.samples[3] = 2
    if device == "cuda":
        assert captured(x).features.isnan().all()
    with pytest.raises(ValueError, match="position 3 is"):
        sp.capture(model, x, max_voxels=200)


@needs_tracing
def test_max_unpooling_in_a_graph_has_the_winners_of_the_time_of_the_pool():
    torch.compiler.reset()
    pool, unpool = sp.SparseMaxPool3d(2, indice_key=KEY), sp.SparseMaxUnpool3d(2, KEY)
    x = sparse(random_sites())
    expected = unpool(pool(x)).features

    @torch.compile(backend="aot_eager", fullgraph=True)
    def pool_and_edit(x):
        pooled = pool(x)
        x.features.neg_()
        return pooled, unpool(pooled)

    compiled_unpool = torch.compile(unpool, backend="aot_eager", fullgraph=True)
    pooled, inside = pool_and_edit(x)
    for actual in inside, unpool(pooled), compiled_unpool(pooled):
        assert_same_bits(actual.features, expected)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="only if the pool was compiled too"):
        compiled_unpool(pool(x))


@needs_tracing
def test_a_graph_refuses_the_targets_that_eager_mode_does():
    torch.compiler.reset()
    layer = torch.compile(sp.SparseConvOnto1d(1, 1, 3), backend="aot_eager", fullgraph=True)
    for size, target, message in (4, 2, "outside"), (2, 0, "kernel"):
        x = sp.SparseConvTensor(torch.ones(1, 1), torch.zeros(1, 2, dtype=torch.int32), [size], 1)
        with pytest.raises(ValueError, match=message):
            layer(x, torch.tensor([[0, target]], dtype=torch.int32))
