"""The voxelizers of both APIs, against a loop over the points."""

from __future__ import annotations

import multiprocessing
import pickle
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

from spconv import utils
from spconv.pytorch import Voxelize
from spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id

SIZE, RANGE = [0.5, 0.25, 1.0], [0, -1, -2, 4, 1, 1]


def cloud(rows: int, columns: int = 4, seed: int = 0, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(seed).normal(0.5, 1.2, (rows, columns)).astype(dtype)


def by_loop(points: np.ndarray, size: list, bounds: list, max_voxels: int, slots: int, mean: bool = False) -> list:
    ndim = len(size)
    step, low, high = np.float32(size), np.float32(bounds[:ndim]), np.float32(bounds[ndim:])
    cells = np.floor((points[:, :ndim] - low) / step)
    inside = ((cells >= 0) & (cells < np.round((high - low) / step))).all(1)
    numbers: dict[tuple, int] = {}
    voxels, counts = np.zeros((max_voxels, slots, points.shape[1]), points.dtype), np.zeros(max_voxels, np.int32)
    ids = np.full(len(points), -1)
    for point in np.flatnonzero(inside):
        cell = tuple(cells[point, ::-1])
        if cell in numbers or len(numbers) < max_voxels:
            voxel = ids[point] = numbers.setdefault(cell, len(numbers))
            if counts[voxel] < slots:
                voxels[voxel, counts[voxel]] = points[point]
                counts[voxel] += 1
    for voxel, count in enumerate(counts[: len(numbers) if mean else 0].tolist()):
        voxels[voxel, count:] = voxels[voxel, :count].cumsum(0)[-1] / count
    return [voxels[: len(numbers)], np.int32(list(numbers)).reshape(-1, ndim), counts[: len(numbers)], ids]


def assert_same(actual: Any, expected: Any) -> None:
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(a).cpu(), torch.as_tensor(b).cpu(), rtol=0, atol=0)


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_earliest_voxels_and_points_are_kept(device: str, ndim: int, dtype: Any) -> None:
    size, bounds = [0.3, 0.7, 0.45, 1.1][:ndim], [-1.0] * ndim + [2.5] * ndim
    points = cloud(2000, 5, ndim, dtype)
    for max_voxels, slots, mean in [(5000, 300, False), (7, 3, False), (5000, 1, False), (100, 9, True)]:
        voxelizer = PointToVoxel(size, bounds, 5, max_voxels, slots, device)
        result = voxelizer.generate_voxel_with_id(torch.from_numpy(points).to(device), empty_mean=mean)
        assert all(tensor.device.type == device for tensor in result)
        assert_same(result, by_loop(points, size, bounds, max_voxels, slots, mean))


@pytest.mark.sanitizer
def test_worked_example(device: str) -> None:
    points = torch.tensor([[2.5, 0.5], [0.5, 1.5], [2.25, 0.25], [9, 9], [1.5, 0.5], [2.75, 0.75]], device=device)
    voxelizer = PointToVoxel([1, 1], [0, 0, 3, 2], 2, 2, 2, device)
    voxels, coordinates, counts, ids = voxelizer.generate_voxel_with_id(points, empty_mean=True)
    assert voxelizer.grid_size == [2, 3]
    assert voxels.tolist() == [[[2.5, 0.5], [2.25, 0.25]], [[0.5, 1.5], [0.5, 1.5]]]
    assert (coordinates.tolist(), counts.tolist(), ids.tolist()) == ([[0, 2], [1, 0]], [2, 1], [0, 1, 0, -1, -1, 0])


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_large_cloud_gives_the_same_bits_on_both_devices(dtype: torch.dtype) -> None:
    points = (torch.from_numpy(cloud(200_000)) * torch.tensor([4, 4, 0.3, 1])).to(dtype)
    arguments = [0.1, 0.1, 0.15], [-75.2, -75.2, -2, 75.2, 75.2, 4], 4, 60_000, 5
    expected = PointToVoxel(*arguments).generate_voxel_with_id(points, empty_mean=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(PointToVoxel(*arguments, "cuda").generate_voxel_with_id(points.cuda(), empty_mean=True), expected)


def test_memory_does_not_follow_the_grid(device: str) -> None:
    size, bounds, points = [2.0**-18] * 3, [-3, -3, -3, 3, 3, 3], cloud(500)  # 2^61 cells
    result = PointToVoxel(size, bounds, 4, 500, 2, device).generate_voxel_with_id(points)
    assert_same(result, by_loop(points, size, bounds, 500, 2))


def test_a_later_call_leaves_earlier_results_alone(device: str) -> None:
    voxelizer = PointToVoxel(SIZE, RANGE, 4, 100, 3, device)
    first = voxelizer(cloud(300))
    voxelizer(cloud(300, seed=1))
    assert_same(first, by_loop(cloud(300), SIZE, RANGE, 100, 3)[:3])


def test_coordinates_stay_below_a_rounded_grid_size(device: str) -> None:
    voxelizer = PointToVoxel([0.16], [-10, 40], 1, 9, 1, device)  # 312.5 voxels
    _, coordinates, _, ids = voxelizer.generate_voxel_with_id(np.float32([[39.99], [39.9]]))
    assert (voxelizer.grid_size, coordinates.tolist(), ids.tolist()) == ([312], [[311]], [-1, 0])


@pytest.mark.parametrize("xs", [[], [-0.001, 4, 1e30], [np.nan, np.inf, -np.inf]])
def test_nothing_inside(device: str, xs: list[float]) -> None:
    points = np.zeros((len(xs), 4), np.float32)
    points[:, 0] = xs
    voxels, coordinates, counts, ids = PointToVoxel(SIZE, RANGE, 4, 9, 5, device).generate_voxel_with_id(points)
    assert (voxels.shape, coordinates.shape, counts.shape, ids.tolist()) == ((0, 5, 4), (0, 3), (0,), [-1] * len(xs))


def test_every_form_of_points_gives_the_same_voxels() -> None:
    points, voxelizer = cloud(200), PointToVoxel(SIZE, RANGE, 4, 50, 3)
    for form in (
        torch.from_numpy(points.T.copy()).requires_grad_().t(),
        points[::-1].copy()[::-1],
        points.astype(">f4"),
        np.frombuffer(points.tobytes(), np.float32).reshape(-1, 4),
        SimpleNamespace(numpy=lambda: points),
    ):
        assert_same(voxelizer(form), by_loop(points, SIZE, RANGE, 50, 3)[:3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 0, 1], RANGE, 4, 9, 5), "positive, but is 0 on axis 1"),
        ((SIZE, RANGE[:4], 4, 9, 5), "range of 6 values, but it has 4"),
        (([1], [3, 2], 4, 9, 5), r"range \[3, 2\] on axis 0"),
        (([1], [0, np.nan], 4, 9, 5), "on axis 0"),
        (([1] * 5, [0] * 5 + [1] * 5, 5, 9, 5), "1 to 4 axes"),
        (([1e-9] * 3, [0, 0, 0, 1, 1, 1], 4, 9, 5), r"fewer than 2\^63"),
        ((SIZE, RANGE, 2, 9, 5), "num_point_features is 2"),
        ((SIZE, RANGE, 4, -1, 5), "max_num_voxels"),
        ((SIZE, RANGE, 4, 9, 0), "max_num_points_per_voxel"),
    ],
)
def test_bad_settings(arguments: tuple, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        PointToVoxel(*arguments)


def test_bad_points() -> None:
    voxelizer = PointToVoxel(SIZE, RANGE, 4, 9, 5)
    with pytest.raises(ValueError, match=r"\[N, 4\], but have shape \[7, 3\]"):
        voxelizer(cloud(7, 3))
    with pytest.raises(TypeError, match="points"):
        voxelizer(cloud(7, dtype=np.int32))
    with pytest.raises(TypeError, match="list"):
        voxelizer([[0, 0, 0, 0]])
    with pytest.raises(ValueError, match="on cpu, but the voxelizer is on cuda"):
        PointToVoxel(SIZE, RANGE, 4, 9, 5, "cuda")(torch.zeros(1, 4))


def test_features_return_to_their_points(device: str) -> None:
    features = torch.tensor([[1.0, 2], [3, 4]], device=device, requires_grad=True)
    result = gather_features_by_pc_voxel_id(features, torch.tensor([1, -1, 1, 0]), invalid_value=9)
    assert result.tolist() == [[3, 4], [9, 9], [3, 4], [1, 2]]
    assert torch.autograd.grad(result.sum(), features)[0].tolist() == [[1, 1], [2, 2]]
    assert gather_features_by_pc_voxel_id(features[:0], torch.tensor([-1])).tolist() == [[0, 0]]
    with pytest.raises(ValueError, match="voxel id 2 is out of range for 2 voxels"):
        gather_features_by_pc_voxel_id(features, torch.tensor([2]))


FORKED = """
import multiprocessing, numpy, torch
from spconv.pytorch.utils import PointToVoxel

def voxelize(seed):
    points = numpy.random.default_rng(seed).random((50_000, 3), numpy.float32)
    result = PointToVoxel([0.1] * 3, [0, 0, 0, 1, 1, 1], 3, 999, 4)(points)
    assert not torch.cuda.is_initialized()
    return [tensor.tolist() for tensor in result]

torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # starts the OpenMP threads, which a child lacks
expected = voxelize(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(voxelize, [0]).get(60) == expected
"""


@pytest.mark.slow
def test_forked_workers() -> None:
    subprocess.run([sys.executable, "-c", FORKED], check=True)


@pytest.mark.slow
def test_pickles_and_spawned_workers() -> None:
    points, generator = cloud(300), utils.VoxelGenerator(SIZE, RANGE, 3, 50)
    expected = by_loop(points, SIZE, RANGE, 50, 3)[:3]
    assert_same(pickle.loads(pickle.dumps(PointToVoxel(SIZE, RANGE, 4, 50, 3)))(points), expected)
    copy = pickle.loads(pickle.dumps(utils.Point2VoxelCPU3d(SIZE, RANGE, 4, 50, 3)))
    assert_same([result.numpy() for result in copy.point_to_voxel(points)], expected)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply_async(generator.generate, [points]).get(120), expected)


@pytest.mark.parametrize("kind", ["CPU", pytest.param("GPU", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_point2voxel(kind: str, ndim: int) -> None:
    size, bounds, points = [0.5] * ndim, [-1] * ndim + [2] * ndim, cloud(300)
    voxelizer = getattr(utils, f"Point2Voxel{kind}{ndim}d")(size, bounds, 4, 50, 3)
    results = voxelizer.point_to_voxel(SimpleNamespace(numpy=lambda: points))
    results[0].numpy().fill(7)  # a copy
    assert_same([result.cpu().numpy_view() for result in results], by_loop(points, size, bounds, 50, 3)[:3])
    results = voxelizer.point_to_voxel_empty_mean(points)
    assert_same([result.numpy() for result in results], by_loop(points, size, bounds, 50, 3, mean=True)[:3])
    with pytest.raises(ValueError, match=f"{ndim} axes, not 5"):
        type(voxelizer)([1] * 5, bounds, 4, 50, 3)


def test_1x_generators() -> None:
    points = cloud(300)
    expected = by_loop(points, SIZE, RANGE, 500, 3)[:3]
    count = len(expected[0])
    arguments = {"voxel_size": SIZE, "point_cloud_range": RANGE, "max_num_points": 3, "max_voxels": 500}
    first, second = utils.VoxelGenerator(**arguments), utils.VoxelGeneratorV2(**arguments)
    assert (first.grid_size.tolist(), first.voxel_size.tolist(), first.max_num_points_per_voxel) == ([8, 8, 3], SIZE, 3)
    assert_same(first.generate(points), expected)
    assert_same(first.generate(points, max_voxels=5), by_loop(points, SIZE, RANGE, 5, 3)[:3])

    result, padded = second.generate(points), second.generate_multi_gpu(points)
    names = "voxels", "coordinates", "num_points_per_voxel"
    assert_same([result[name] for name in names], expected)
    assert_same([result["voxel_point_mask"]], [np.float32(expected[0].any(2, keepdims=True))])
    assert result["voxel_num"] == padded["voxel_num"] == count
    for name in (*names, "voxel_point_mask"):
        assert len(padded[name]) == 500
        assert np.array_equal(padded[name][:count], result[name])
        assert not padded[name][count:].any()
    assert_same(first.generate_multi_gpu(points), [padded[name] for name in names])


@pytest.mark.parametrize(("factor", "window"), [(1, 1), (1, 3), (2, 2), (1, 4)])
def test_block_filtering(factor: int, window: int) -> None:
    points = cloud(150)
    voxels, coordinates, counts, _ = by_loop(points, SIZE, RANGE, 500, 2)
    columns, kept = coordinates[:, 1:] // factor, []
    for column in columns:
        offsets = columns - column + window // 2
        near = np.flatnonzero(((offsets >= 0) & (offsets < window)).all(1))
        kept.append(0.3 < np.ptp(np.concatenate([voxels[v, : counts[v], 2] for v in near])) < 1.8)
    assert 0 < sum(kept) < len(kept)
    generator = utils.VoxelGeneratorV2(SIZE, RANGE, 2, 500, False, True, factor, window, 0.3, 1.8)
    result = generator.generate(points)
    assert_same([result["voxels"], result["coordinates"]], [voxels[kept], coordinates[kept]])
    assert generator.generate(points[:0])["voxel_num"] == 0


@pytest.mark.parametrize("window", [2, 7, 16, 37, 90, 10**30])
def test_block_filtering_with_wide_windows(window: int) -> None:
    points = np.random.default_rng(window % 100).random((150, 3), np.float32) * np.float32([60, 45, 1])
    arguments = points, [1, 1, 1], [0, 0, 0, 60, 45, 1]
    cells = utils.points_to_voxel(*arguments)["coordinates"][:, 1:]
    offsets = points[None, :, 1::-1].astype(int) - cells[:, None] + min(window, 999) // 2
    ranges = np.array([np.ptp(points[near, 2]) for near in ((offsets >= 0) & (offsets < min(window, 999))).all(2)])
    for low in np.quantile(ranges, [0.2, 0.5, 0.8], method="lower") - np.float32([0, 0, 0.001]):
        result = utils.points_to_voxel(*arguments, block_filtering=True, block_size=window, height_threshold=low)
        assert np.array_equal(result["coordinates"][:, 1:], cells[ranges > low])


def test_strided_points_and_batches_work_after_a_fork() -> None:
    """A child hangs if it enters OpenMP after its parent has."""
    wide = torch.rand(60_000, 6)
    clouds = wide[:, :3], wide[:, ::2], wide.T.contiguous().T[:, 3:], wide.bfloat16()[::2, 1:4]
    voxelizer = PointToVoxel([0.02] * 3, [0, 0, 0, 1, 1, 1], 3, 99_999, 2)
    layer = Voxelize([0.02] * 3, [0, 0, 0, 1, 1, 1])

    def run() -> None:
        for points in clouds:
            voxelizer.generate_voxel_with_id(points, empty_mean=True)
            layer([points, points])

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for points in clouds:
            torch.testing.assert_close(voxelizer(points), voxelizer(points.contiguous()), rtol=0, atol=0)
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join(60)
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0


def test_many_clouds_give_their_own_voxels_and_no_spare_memory(device: str) -> None:
    layer = Voxelize([0.5] * 3, [0, 0, 0, 1, 1, 1]).to(device)
    clouds = [torch.rand(rows, 4, device=device) for rows in [0, 0, 30, 1, 0, 200, 7] * 5 + [0]]
    x, alone = layer(clouds), [layer(points) for points in clouds]
    assert torch.equal(x.features, torch.cat([each.features for each in alone]))
    assert x.indices[:, 0].tolist() == [sample for sample, each in enumerate(alone) for _ in each.features]
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in (x.features, x.indices))
