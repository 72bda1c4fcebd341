"""What detectors' encoders do besides convolving: in eager mode, captured, and exported."""

import pickle
import random

import pytest
import torch
from exported import (
    LIMITS,
    Later,
    Then,
    after_voxelizer,
    assert_equals_eager,
    assert_same_results,
    cloud,
    contents,
    needs_program,
    run_program,
    trained,
    voxelize,
)
from safetensors import safe_open
from torch import nn

import spconv.pytorch as sp
from cases import needs_tracing
from spconv import models


def version_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()["spconv_version"]


def level(shape, rows, device, dtype=torch.float64):
    """With duplicates, in no order."""
    indices = torch.stack([torch.randint(size, [rows]) for size in (2, *shape)], 1).int()
    return sp.SparseConvTensor(
        torch.randn(rows, 3, dtype=dtype).to(device).requires_grad_(), indices.to(device), shape, 2
    )


@pytest.mark.parametrize(
    ("shapes", "scales", "rows"),
    [
        ([[5, 9, 8], [3, 5, 4], [2, 3, 2]], [1, 2, 4], [70, 40, 20]),
        ([[5, 9, 8], [3, 5, 4]], [2, 4], [0, 40]),
        ([[5, 9, 8], [3, 5, 4]], [1, 2], [0, 0]),
        ([[4, 30]], [1], [25]),
        ([[2, 3, 4, 5], [1, 1, 2, 2]], [1, 3], [30, 5]),
    ],
)
def test_join_levels_sums_each_row_into_its_cell(shapes, scales, rows, device):
    levels = [level(shape, count, device) for shape, count in zip(shapes, rows, strict=True)]
    joined = sp.JoinLevels(scales)(levels)

    cells = {}
    for x, scale in zip(levels, scales, strict=True):
        for (sample, _, *site), row in zip(x.indices.tolist(), x.features, strict=True):
            cells.setdefault((sample, *(scale * at for at in site)), []).append(row)
    assert joined.spatial_shape == [size * scales[0] for size in shapes[0][1:]]
    assert [*map(tuple, joined.indices.tolist())] == sorted(cells)
    if cells:
        expected = torch.stack([sum(cells[cell]) for cell in sorted(cells)])
        leaves, weights = [x.features for x in levels if len(x.features)], torch.randn_like(expected)
        torch.testing.assert_close(joined.features, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, weights) for y in (joined.features, expected)))


@needs_tracing
def test_join_levels_runs_between_a_compilers_graphs(device):
    torch.compiler.reset()
    join, levels = sp.JoinLevels([1, 2]), [level([4, 8, 8], 30, device), level([2, 4, 4], 9, device)]
    assert_same_results(torch.compile(join, backend="eager")(levels), join(levels), share=0)


def test_join_levels_names_what_does_not_fit():
    fine, coarse = level([4, 8, 8], 9, "cpu"), level([2, 4, 4], 9, "cpu")
    for scales, levels, words in [
        ([1, 3], [fine, coarse], r"\[2, 4, 4\], scaled by 3, does not fit in the joined grid \[8, 8\]"),
        ([1], [fine, coarse], "2 levels, but 1 scales"),
        ([1, 2], [fine, level([4, 4], 9, "cpu")], "same number of axes"),
        ([1], [level([4], 9, "cpu")], "at least 2"),
        ([1, 2], [fine, coarse.to(torch.float32)], "needs equal"),
        ([1, 0], [fine, coarse], "a scale must be from 1"),
        ([1], [sp.SparseConvTensor(fine.features, fine.indices, [1, 8, 8], 2)], "outside"),
    ]:
        with pytest.raises(ValueError, match=words):
            sp.JoinLevels(scales)(levels)
    with pytest.raises(TypeError, match="takes a list"):
        sp.JoinLevels([1])(fine)


def test_joining_by_hand_is_told_of_join_levels():
    pool = sp.SparseMaxPool3d(2)
    model = after_voxelizer(Then(lambda x: torch.cat([x.features, pool(x).features])))
    with pytest.raises(ValueError, match=r"aten.cat.default of several levels, which JoinLevels can replace"):
        sp.capture(model, cloud(50, 0), **LIMITS)


@pytest.mark.parametrize("make", [Later, lambda: after_voxelizer(models.DOPSUNet(4, (8, 16), unpool=True))])
def test_captured_equals_eager(make, device):
    model = trained(make(), device)
    captured = sp.capture(sp.fuse(model), [cloud(200, 0).to(device)] * 2, **LIMITS)
    for sizes in (500, 100), (0, 0), (0, 30):
        clouds = [cloud(size, size).to(device) for size in sizes]
        assert_same_results(captured(clouds), model(clouds))


@needs_program
def test_a_join_has_a_capacity(device, file, tmp_path):
    model, example, points = trained(Later(), device), cloud(20, 0).to(device), cloud(300, 1)
    capacities = sp.export(model, example, file, **LIMITS, capacities={"join": 130})
    words = f"join needs a capacity of {len(model(points.to(device))['joined'].features)} rows, but has 130"
    assert words in run_program(file, [points], device, tmp_path).stderr
    with pytest.raises(sp.CapacityError, match=words):
        sp.capture(model, example, **LIMITS, capacities=capacities)(points.to(device))


@needs_program
def test_max_unpooling_breaks_ties_alike(device, file, tmp_path):
    """After the ReLU, many windows hold only zeros."""
    layers = sp.SparseMaxPool3d(3, 2, 1, indice_key="a"), nn.Linear(8, 8), sp.SparseMaxUnpool3d(3, "a")
    model = after_voxelizer(nn.Linear(4, 8), nn.ReLU(), *layers).to(device)
    sp.export(model, cloud(300, 0).to(device), file, **LIMITS)
    assert_equals_eager(model, file, [cloud(500, 1)], device, tmp_path)


def rearranged(array, generator):
    for _ in range(generator.randint(1, 4)):
        axes = generator.sample(range(array.dim()), array.dim())
        array = generator.choice(
            [
                array.permute(axes),
                array.permute(axes).contiguous(),
                array.permute(axes).clone(),
                array.movedim(axes[0], axes[-1]).flatten(min(axes[0], axes[-1]), max(axes[0], axes[-1])),
                array.unsqueeze(axes[0]),
                array.reshape(2, -1, 3).mT,
            ]
        )
    return array


@needs_program
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_any_rearrangement_of_a_dense_result(dtype, device, file, tmp_path):
    def finish(x):
        generator, array = random.Random(0), x.dense()
        return [array, *(rearranged(array, generator) for _ in range(25))]

    model = after_voxelizer(sp.SparseMaxPool3d((16, 4, 6)), Then(finish)).to(device, dtype)
    sp.export(model, [cloud(100, 0).to(device)] * 2, file, **LIMITS)
    assert_equals_eager(model, file, [cloud(300, 1), cloud(300, 2)], device, tmp_path)
    clouds = [cloud(300, seed).to(device) for seed in (1, 2)]
    assert_same_results(sp.load(file, device)(clouds), model(clouds), share=0)


def test_what_moves_no_element_stays_version_1(file):
    finish = Then(lambda x: x.dense().transpose(0, 1).transpose(2, 3).transpose(2, 3).reshape(4, -1))
    sp.export(after_voxelizer(finish), cloud(50, 0), file, **LIMITS)
    assert ([step["op"] for step in contents(file)[0]["steps"]], version_of(file)) == (["dense"], "1")


@pytest.mark.parametrize("limit", [1, 60, 10**6])
def test_each_cloud_keeps_its_first_voxels(limit, device):
    clouds = [cloud(size, size).to(device) for size in (0, 300, 40, 0, 200)]
    layer = pickle.loads(pickle.dumps(voxelize(max_num_voxels=limit))).to(device)
    every, kept = voxelize().to(device)(clouds), layer(clouds)
    rows = torch.cat([(every.indices[:, 0] == sample).nonzero()[:limit, 0] for sample in range(5)])
    assert torch.equal(kept.indices, every.indices[rows]) and torch.equal(kept.features, every.features[rows])


@needs_program
def test_a_crowded_frame_gives_a_result(device, file, tmp_path):
    model, crowded = sp.SparseSequential(voxelize(max_num_voxels=50), sp.SubMConv3d(4, 4, 3)).to(device), cloud(900, 1)
    options = {"max_voxels": 50, "max_points": 900}
    captured = sp.capture(model, cloud(9, 0).to(device), **options)
    assert_same_results(captured(crowded.to(device)), model(crowded.to(device)))
    sp.export(model, cloud(9, 0).to(device), file, **options)
    assert version_of(file) == "2"
    assert_equals_eager(model, file, [crowded], device, tmp_path)
