"""From points to cells, batches and sparse tensors."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch

import spconv.pytorch as sp
from cases import DTYPES, assert_same_bits, draw, mismatch, sum_error
from spconv.pytorch.utils import (
    batched_coordinates,
    sparse_collate,
    sparse_quantize,
    tensor_from_cells,
    tensor_from_points,
)

REDUCTIONS = ["first", "mean", "max", "sum"]


def cells_of(points, size):
    """By NumPy, in the points' precision."""
    array = points.detach().cpu().numpy()
    return [tuple(cell) for cell in np.floor(array / np.asarray(size, array.dtype)).astype(np.int64).tolist()]


def members(cells):
    """The points of each distinct cell, in ascending order of cell."""
    points = defaultdict(list)
    for point, cell in enumerate(cells):
        points[cell].append(point)
    return dict(sorted(points.items()))


def reduced(rows, reduce):
    if reduce == "max":
        return rows.gather(0, rows.argmax(0, keepdim=True))[0]  # the first of equals
    return rows[0] if reduce == "first" else getattr(rows, reduce)(0)


@pytest.mark.parametrize(("ndim", "dtype"), list(enumerate(DTYPES, 1)))
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_cells_features_and_gradient(reduce, ndim, dtype, device):
    points, size = torch.randn(300, ndim).to(device), [0.7, 1.0, 1.3, 2.0][:ndim]
    features = draw((300, 5), dtype, device, integers=reduce == "max").requires_grad_()
    cells, out, index, inverse = sparse_quantize(
        points, features, quantization_size=size, reduce=reduce, return_index=True, return_inverse=True
    )
    groups = members(cells_of(points, size))
    assert (cells.dtype, out.dtype, index.dtype, inverse.dtype) == (torch.int32, dtype, torch.int64, torch.int64)
    assert list(map(tuple, cells.tolist())) == list(groups)
    assert list(map(tuple, cells[inverse].tolist())) == cells_of(points, size)
    assert index.tolist() == [group[0] for group in groups.values()]

    x = features.detach().cpu().double().requires_grad_()
    exact, magnitude = (torch.stack([reduced(v[g], reduce) for g in groups.values()]) for v in (x, x.detach().abs()))
    assert not mismatch(out.detach().cpu(), exact.detach(), dtype, sum_error(dtype) * magnitude)
    upstream = draw(out.shape, dtype, device)
    (gradient,), (expected,) = (
        torch.autograd.grad(out, features, upstream),
        torch.autograd.grad(exact, x, upstream.cpu().double()),
    )
    assert not mismatch(gradient.cpu(), expected, dtype, sum_error(dtype) * expected.abs())


def test_points_on_cell_borders_are_divided_and_not_multiplied_by_a_reciprocal(device):
    points = (torch.arange(-3000, 3000)[:, None] * 0.15).to(device)
    cells, _, inverse = sparse_quantize(points, quantization_size=0.15, return_inverse=True)
    assert list(map(tuple, cells[inverse].tolist())) == cells_of(points, 0.15)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_arrays_labels_and_integer_points(dtype):
    points, labels = np.array([[5, -1], [-1, 0], [4, -2]]), np.array([7, 8, 9], dtype=dtype)
    cells, none = sparse_quantize(points, quantization_size=2)
    assert (cells.tolist(), none) == ([[-1, 0], [2, -1]], None)
    for reduce, expected in {"first": [8, 7], "max": [8, 9], "sum": [8, 16]}.items():
        out = sparse_quantize(points, labels, quantization_size=2, reduce=reduce)[1].numpy()
        assert (out.tolist(), out.dtype) == (expected, np.int64 if reduce == "sum" else dtype)
    with pytest.raises(TypeError, match="floating point"):
        sparse_quantize(points, labels, quantization_size=2, reduce="mean")


def test_sixteen_bit_points_are_divided_in_fp32(device):
    points = torch.tensor([[100.0], [100.5]], dtype=torch.float16, device=device)
    assert sparse_quantize(points, quantization_size=2**-10)[0].tolist() == [[102400], [102912]]


def test_long_groups_keep_their_digits_and_their_bits(device):
    points = torch.randint(3, (60_000, 1)).to(device)
    features = (100 + torch.randn(60_000, 2)).to(device)
    first, second = (sparse_quantize(points, features, quantization_size=1, reduce="sum")[1] for _ in range(2))
    exact = torch.stack([features[points[:, 0] == cell].double().sum(0) for cell in range(3)])
    assert not mismatch(first, exact, torch.float32, sum_error(torch.float32) / 4 * exact)
    assert_same_bits(first, second)


def test_a_maximum_keeps_nan_and_infinity(device):
    points = torch.tensor([[0], [0], [1], [1], [2]], device=device)
    features = torch.tensor([1, math.nan, -2, -3, -math.inf], device=device)
    out = sparse_quantize(points, features, quantization_size=1, reduce="max")[1]
    torch.testing.assert_close(out.cpu(), torch.tensor([math.nan, -2, -math.inf]), equal_nan=True)


def test_cells_at_the_ends_of_int32(device):
    low, high = -(2**31), 2**31 - 1
    points = torch.tensor([[high, low, high], [low, high, low], [high, low, high], [low, low, 0]], device=device)
    cells, _, inverse = sparse_quantize(points, quantization_size=1, return_inverse=True)
    assert cells.tolist() == [[low, low, 0], [low, high, low], [high, low, high]]
    assert inverse.tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
def test_a_point_without_a_cell_is_named(value, device):
    points = torch.tensor([[0, 0], [1, value]], device=device)
    with pytest.raises(ValueError, match="row 1 is in cell"):
        sparse_quantize(points, quantization_size=1)
    with pytest.raises(ValueError, match="row 3 is in cell"):
        tensor_from_points([torch.zeros_like(points), points], quantization_size=1)
    with pytest.raises(ValueError, match="row 1 is in cell"):
        tensor_from_points([points[:1]], quantization_size=1)[1].locate([points])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_points(reduce, device):
    points, features = torch.zeros(0, 3, device=device), torch.zeros(0, 4, device=device, requires_grad=True)
    out = sparse_quantize(points, features, quantization_size=1, reduce=reduce, return_index=True, return_inverse=True)
    assert [part.shape for part in out] == [(0, 3), (0, 4), (0,), (0,)]
    assert torch.autograd.grad(out[1].sum(), features)[0].shape == (0, 4)
    x, placement = tensor_from_points([points] * 2, [features] * 2, quantization_size=1, reduce=reduce)
    assert (x.batch_size, placement.positions.shape) == (2, (0, 4))
    assert sp.SparseConv3d(4, 2, 3, 2).to(device)(x).features.shape == (0, 2)


POINTS = torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse_quantize(POINTS, quantization_size=0), ValueError, "positive"),
        (lambda: sparse_quantize(POINTS, quantization_size=math.nan), ValueError, "positive"),
        (lambda: sparse_quantize(POINTS, quantization_size=[1, 1, 1]), ValueError, "or 2 of them"),
        (lambda: sparse_quantize(POINTS, quantization_size=1, reduce="min"), ValueError, "reduce must be"),
        (lambda: sparse_quantize(POINTS, quantization_size=None), TypeError, "quantization_size must be a number"),
        (lambda: sparse_quantize(POINTS, POINTS * 1j, quantization_size=1, reduce="sum"), TypeError, "complex64"),
        (lambda: sparse_quantize(POINTS, POINTS[:2], quantization_size=1), ValueError, "3 points"),
        (lambda: sparse_quantize(POINTS[0], quantization_size=1), ValueError, "1 to 4 axes"),
        (lambda: sparse_quantize(POINTS.bool(), quantization_size=1), TypeError, "real numbers"),
        (lambda: sparse_quantize([[0, 0]], quantization_size=1), TypeError, "must be a tensor"),
        (lambda: batched_coordinates([]), ValueError, "at least one sample"),
        (lambda: batched_coordinates(POINTS), TypeError, "must be a list"),
        (lambda: batched_coordinates([POINTS, POINTS[:, :1]]), ValueError, "same columns"),
        (lambda: batched_coordinates([torch.tensor([[2**31]])]), ValueError, "fit 32 bits"),
        (lambda: sparse_collate([(POINTS, POINTS[:2])]), ValueError, "3 cells but 2 rows"),
        (lambda: sparse_collate([(POINTS, POINTS), (POINTS, POINTS, 1)]), ValueError, "of one length"),
        (lambda: sparse_collate([(POINTS, POINTS), (POINTS, None)]), TypeError, "features of every sample"),
        (lambda: tensor_from_points([POINTS], [POINTS[:, 0]], quantization_size=1), ValueError, r"are \[3\]"),
        (lambda: sparse_collate([{"cells": POINTS}]), TypeError, "must be a tuple"),
        (lambda: tensor_from_points([POINTS], [], quantization_size=1), ValueError, "each of the 1 clouds"),
        (lambda: tensor_from_points([POINTS, POINTS[:, :1]], quantization_size=1), ValueError, r"\[N, 2\]"),
        (lambda: tensor_from_points([POINTS], quantization_size=1, align=0), ValueError, "align"),
        (lambda: tensor_from_points([POINTS, POINTS + 3e9], quantization_size=1), ValueError, "too far"),
        (lambda: tensor_from_cells(POINTS, POINTS), TypeError, "int32 or int64"),
        (lambda: tensor_from_cells(POINTS, POINTS.int() + 2, 2), ValueError, "outside a batch of 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_batched_coordinates(device):
    parts = [torch.tensor(part, device=device).reshape(-1, 2) for part in ([[1, -2]], [[3, 4], [5, 6]])]
    batch = batched_coordinates([parts[0], parts[0][:0], parts[1]])
    assert (batch.dtype, batch.tolist()) == (torch.int32, [[0, 1, -2], [2, 3, 4], [2, 5, 6]])
    batch = batched_coordinates([part / 2 for part in parts])
    assert (batch.dtype, batch.tolist()) == (torch.float64, [[0, 0.5, -1], [1, 1.5, 2], [1, 2.5, 3]])


def test_a_data_loader_makes_batches_that_become_tensors(device):
    samples = [
        (np.array([[-70, 3], [2, 1]]), np.float32([[1], [2]]), torch.tensor([7, 8]), "a", None),
        (np.array([[5, 64]]), np.float32([[3]]), torch.tensor([9]), "b", None),
    ]
    ((indices, features, labels, names, none),) = torch.utils.data.DataLoader(samples, 2, collate_fn=sparse_collate)
    assert (features.tolist(), labels.tolist(), names, none) == ([[1], [2], [3]], [7, 8, 9], ["a", "b"], None)
    x, origin = tensor_from_cells(features.to(device), indices.to(device))
    assert (origin, x.spatial_shape, x.batch_size) == ([-192, -64], [320, 256], 2)
    assert x.indices.tolist() == [[0, 122, 67], [0, 194, 65], [1, 197, 128]]
    assert x.dense()[1, 0, 197, 128] == 3


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_clouds_become_a_tensor_and_points_find_their_rows(reduce, device):
    clouds = [(torch.randn(n, 3) * 2 + shift).to(device) for n, shift in ((200, -30), (0, 0), (100, 9))]
    features = [torch.randn(len(cloud), 2, dtype=torch.float64).to(device) for cloud in clouds]
    x, placement = tensor_from_points(clouds, features, quantization_size=1.5, reduce=reduce, align=(8, 16, 4))
    cells = [(sample, *cell) for sample, cloud in enumerate(clouds) for cell in cells_of(cloud, 1.5)]
    groups, shift = members(cells), torch.tensor([0, *placement.origin], device=device)
    assert list(map(tuple, (x.indices + shift).tolist())) == list(groups)
    assert placement.index.tolist() == [group[0] for group in groups.values()]
    assert torch.equal(x.indices[placement.inverse], placement.positions.floor().int())
    assert list(map(tuple, (placement.positions + shift).floor().tolist())) == cells
    assert_same_bits(placement.locate(clouds), placement.positions)
    torch.testing.assert_close(
        x.features, torch.stack([reduced(torch.cat(features)[g], reduce) for g in groups.values()])
    )
    assert all(
        a % step == b % step == 0 for a, b, step in zip(placement.origin, x.spatial_shape, (8, 16, 4), strict=True)
    )


def test_a_sample_gives_the_same_at_strided_levels_whatever_shares_its_batch(device):
    cloud = torch.randint(-16, 16, (200, 2)).to(device)
    layers = sp.SparseSequential(*(sp.SparseConv2d(1, 1, *sizes) for sizes in ((3, 2, 1), (3, 2, 1), (2, 2))))
    layers.to(device, torch.float64)
    results = []
    for clouds in ([cloud], [cloud, cloud - 37, cloud + 101]):
        x, placement = tensor_from_points(clouds, quantization_size=1, align=8)
        y = layers(x.to(torch.float64))
        own = y.indices[:, 0] == 0
        results.append((y.indices[own, 1:] + torch.tensor(placement.origin, device=device) // 8, y.features[own]))
    torch.testing.assert_close(*results)


def test_far_clouds_and_points_just_below_a_border(device):
    far = torch.tensor([[5e9 + 0.5], [5e9 + 3.25]], dtype=torch.float64, device=device)
    x, placement = tensor_from_points([far], quantization_size=1)
    assert [cell + placement.origin[0] for cell in x.indices[:, 1].tolist()] == [5_000_000_000, 5_000_000_003]
    x, placement = tensor_from_points([torch.tensor([[-1e-30], [0]], device=device)], quantization_size=1)
    assert (x.indices[:, 1] + placement.origin[0]).tolist() == [-1, 0]
    assert placement.positions[:, 1].floor().tolist() == x.indices[:, 1].tolist()
