"""The MinkowskiEngine distribution against dense operations and lookups in a dict."""

import copy
import importlib
import math
import pickle
import random

import numpy as np
import pytest
import torch
from by_site import (
    assert_same_with_gradients,
    cells,
    convolved,
    first_axis_fastest,
    floored,
    moved,
    sites,
    windows,
)
from torch.nn import functional

import MinkowskiEngine as ME

Mode = ME.SparseTensorQuantizationMode


def tensor(coordinates, device, channels=3, **options):
    features = torch.randn(len(coordinates), channels, dtype=torch.float64, device=device, requires_grad=True)
    return ME.SparseTensor(features, coordinates, **options)


def offsets(size, dilation, tensor_stride):
    axes = zip(size, dilation, tensor_stride, strict=True)
    return first_axis_fastest([[(r - (k // 2 if k % 2 else 0)) * d * t for r in range(k)] for k, d, t in axes])


def random_case(seed, device):
    """Every fourth lies off its stride's multiples, and every fifth spans all of int32."""
    draw, axes = random.Random(seed), 1 + seed % 4
    size, stride, dilation, level = ([draw.randint(1, top) for _ in range(axes)] for top in (5 - axes // 2, 3, 2, 3))
    coordinates = cells(40, axes, -3, 3, seed=seed).long()
    coordinates[:, 1:] *= 1 if seed % 4 == seed // 4 % 4 else torch.tensor(level)
    if seed % 5 == 0:
        coordinates[:, 1:] += (coordinates[:, 1:2] < 0) * 4_200_000_000 - 2_100_000_000
    return tensor(coordinates, device, tensor_stride=level), size, stride, dilation


def test_a_strided_layer_and_its_transpose_equal_the_dense_ones(device):
    x = tensor(cells(150), device)
    down = ME.MinkowskiConvolution(3, 4, 3, 2, bias=True, dimension=3).to(device, torch.float64)
    up = ME.MinkowskiConvolutionTranspose(4, 2, 2, 2, dimension=3).to(device, torch.float64)
    y = down(x)
    z = up(y)

    def at(array, coordinates, stride):
        return array.movedim(1, -1)[(coordinates[:, 0].long(), *((coordinates[:, 1:].long() + 4) // stride).t())]

    dense = functional.conv3d(
        x.dense(torch.Size([2, 3, 8, 8, 8]), -4)[0],
        down.kernel.view(3, 3, 3, 3, 4).permute(4, 3, 2, 1, 0),
        down.bias[0],
        2,
        1,
    )
    assert_same_with_gradients(y.F, at(dense, y.C, 2), x.F, down.kernel, down.bias)
    dense = functional.conv_transpose3d(dense, up.kernel.view(2, 2, 2, 4, 2).permute(3, 4, 2, 1, 0), stride=2)
    assert z.coordinate_map_key == x.coordinate_map_key
    assert_same_with_gradients(z.F, at(dense, x.C, 1), x.F, down.kernel, up.kernel)


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_of_any_sizes(seed, device):
    x, size, stride, dilation = random_case(seed, device)
    taps, coarse = offsets(size, dilation, x.tensor_stride), np.multiply(x.tensor_stride, stride).tolist()
    fine = sites(x.C)

    def check(kind, source, expected_sites, sign, own_stride=stride, **options):
        layer = kind(3, 3, size, own_stride, dilation, dimension=x.D, **options).to(device, torch.float64)
        y = layer(source)
        assert sites(y.C) == (sites(source.C) if layer.use_mm else expected_sites)
        expected = convolved(sites(source.C), source.F, sites(y.C), taps, layer.kernel, sign)
        assert_same_with_gradients(y.F, expected, x.F, layer.kernel)
        with torch.no_grad():
            torch.testing.assert_close(layer(source).F, expected)
        return y

    check(ME.MinkowskiConvolution, x, fine, 1, 1)
    check(ME.MinkowskiConvolutionTranspose, x, fine, -1, 1)
    parents = sorted({floored(site, coarse) for site in fine}) if max(stride) > 1 else fine
    y = check(ME.MinkowskiConvolution, x, parents, 1)
    assert y.tensor_stride == coarse
    check(ME.MinkowskiConvolutionTranspose, y, fine, -1)
    check(ME.MinkowskiGenerativeConvolutionTranspose, y, sorted({moved(c, tap) for c in parents for tap in taps}), -1)
    reached = sorted({moved(c, tap) for c in fine for tap in taps})
    check(ME.MinkowskiConvolution, x, reached, 1, 1, expand_coordinates=True)


@pytest.mark.parametrize("seed", range(12))
def test_pools_of_any_sizes(seed, device):
    x, size, stride, dilation = random_case(seed, device)
    size = stride if seed % 3 == 0 else size
    kinds = ME.MinkowskiSumPooling, ME.MinkowskiAvgPooling, ME.MinkowskiMaxPooling
    results = [kind(size, stride, dilation, dimension=x.D)(x) for kind in kinds]
    y = results[0]
    fine, coarse = sites(x.C), sites(y.C)
    taps = offsets(size, dilation, x.tensor_stride)
    if size == stride:
        taps = first_axis_fastest([range(step) for step in y.tensor_stride])
    values, active = windows(fine, x.F, coarse, taps)
    counts = active.sum(1, keepdim=True)
    maxima = values.where(active[..., None], -math.inf).amax(1).where(counts > 0, 0)
    for result, expected in zip(results, (values.sum(1), values.sum(1) / counts.clamp(min=1), maxima), strict=True):
        assert_same_with_gradients(result.F, expected, x.F)
    with torch.no_grad():
        torch.testing.assert_close(kinds[2](size, stride, dilation, dimension=x.D)(x).F, maxima)
    back = ME.MinkowskiPoolingTranspose(size, stride, dilation, dimension=x.D)(y)
    assert_same_with_gradients(back.F, windows(coarse, y.F, fine, taps, -1)[0].sum(1), x.F)


def test_a_cross_and_a_channelwise_layer(device):
    x = tensor(cells(40, 2), device)
    cross = ME.KernelGenerator([5, 3], region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    taps = [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)]
    layer = ME.MinkowskiConvolution(3, 2, kernel_generator=cross, dimension=2).to(device, torch.float64)
    assert_same_with_gradients(
        layer(x).F, convolved(sites(x.C), x.F, sites(x.C), taps, layer.kernel), x.F, layer.kernel
    )
    layer = ME.MinkowskiChannelwiseConvolution(3, [3, 2], dimension=2).to(device, torch.float64)
    values = windows(sites(x.C), x.F, sites(x.C), offsets([3, 2], [1, 1], [1, 1]))[0]
    assert_same_with_gradients(layer(x).F, (values * layer.kernel).sum(1), x.F, layer.kernel)


@pytest.mark.parametrize("size", [2, 3])
def test_one_of_equal_maxima_gets_the_gradient(size, device):
    x = ME.SparseTensor(torch.ones(2, 1, device=device, requires_grad=True), torch.tensor([[0, 0], [0, 1]]))
    ME.MinkowskiMaxPooling(size, 2, dimension=1)(x).F.sum().backward()
    assert x.F.grad.flatten().tolist() == [1, 0]


def test_samples_come_in_order_and_keep_their_place_when_pruned_away(device):
    x = tensor(cells(200, samples=8), device)
    x = ME.MinkowskiPruning()(x, x.C[:, 0] != 7)
    parts = [x.F[x.C[:, 0] == sample] for sample in range(8)]
    torch.testing.assert_close(x.decomposed_features, parts)
    means, maxima = ME.MinkowskiGlobalAvgPooling()(x), ME.MinkowskiGlobalMaxPooling()(x)
    assert sites(means.C) == [(sample, 0, 0, 0) for sample in range(8)]
    assert not means.F[7].any()
    assert_same_with_gradients(maxima.F[:7], torch.stack([part.amax(0) for part in parts[:7]]), x.F)
    centred = ME.MinkowskiBroadcastAddition()(x, -means)
    torch.testing.assert_close(centred.decomposed_features, [part - part.mean(0) for part in parts])
    normalized = ME.MinkowskiInstanceNorm(3).to(device, torch.float64)(x).features_at(2)
    assert_same_with_gradients(normalized, functional.instance_norm(parts[2].t()[None], eps=1e-8)[0].t(), x.F)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_field_to_sites_and_back(stride, device):
    points = torch.cat([torch.randint(2, (80, 1)), torch.rand(80, 2) * 6 - 3], 1)
    features = torch.randn(80, 3, dtype=torch.float64, device=device).sub(2).requires_grad_()
    field, homes = (
        ME.TensorField(features, points),
        [floored(site, [stride] * 2) for site in sites(points.floor().int())],
    )
    distinct = list(dict.fromkeys(homes))
    groups = [features[[home == site for home in homes]] for site in distinct]
    for mode, reduce in [(None, torch.mean), (Mode.UNWEIGHTED_SUM, torch.sum), (Mode.MAX_POOL, torch.amax)]:
        x = field.sparse(stride, quantization_mode=mode)
        assert sites(x.C) == distinct
        assert_same_with_gradients(x.F, torch.stack([reduce(group, 0) for group in groups]), features)
    pooled = ME.MinkowskiSumPooling(2, 2, dimension=2)(x)
    expected = windows(sites(pooled.C), pooled.F, [floored(home, [2 * stride] * 2) for home in homes], [(0, 0)])[0]
    assert_same_with_gradients(pooled.cat_slice(field).F, torch.cat([expected[:, 0], features], 1), features)


def test_interpolation_equals_grid_sample_and_splat_is_its_transpose(device):
    x = tensor(cells(25, 2, samples=1) * 2, device, tensor_stride=2)
    points = functional.pad(torch.rand(50, 2, dtype=torch.float64, device=device) * 18 - 10, (1, 0))
    grid = (points[:, 1:].flip(1) + 8) / 7 - 1
    expected = functional.grid_sample(x.dense([1, 3, 8, 8], -8)[0], grid[None, None], align_corners=True)[0, :, 0].t()
    assert_same_with_gradients(x.features_at_coordinates(points), expected, x.F)

    field = ME.TensorField(expected.detach(), points)
    spread = field.splat()
    probe = spread * torch.randn_like(spread.F)
    torch.testing.assert_close((probe.interpolate(field).F * field.F).sum(), (probe.F * spread.F).sum())


def test_the_targets_of_a_completion_network(device):
    x = tensor(torch.tensor([[0, 0, 0], [0, 128, -128]]), device, tensor_stride=128)
    manager, wanted = x.coordinate_manager, cells(30, 2, -100, 100, 1)
    target = manager.insert_and_map(wanted.to(device), string_id="target")[0]
    y = ME.MinkowskiGenerativeConvolutionTranspose(3, 3, 4, 2, dimension=2).to(device, torch.float64)(x * 1)
    strided = manager.stride(target, y.tensor_stride[0])
    assert strided.get_key() == ([64, 64], "target")
    (pairs,) = manager.kernel_map(y.coordinate_map_key, strided, kernel_size=1, region_type=1).values()
    assert (
        set(sites(y.C[pairs[0].long()]))
        == set(sites(y.C)) & {floored(site, [64, 64]) for site in sites(wanted)}
        != set()
    )


def test_edits_to_coordinates_change_no_result(device):
    coordinates = cells().to(device)
    x, layer = tensor(coordinates, device), ME.MinkowskiConvolution(3, 3, 3, dimension=3).to(device, torch.float64)
    expected = layer(ME.SparseTensor(x.F, coordinates.clone()))
    coordinates.zero_()
    x.C.zero_()
    torch.testing.assert_close((layer(x).C, layer(x).F), (expected.C, expected.F))


def test_tensors_and_layers_can_be_copied(device):
    layer = ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3).to(device, torch.float64)
    x = tensor(cells(), device).detach()
    expected = layer(x).F
    assert torch.equal(copy.deepcopy(layer)(pickle.loads(pickle.dumps(x))).F, expected)


def test_no_rows(device):
    x = tensor(cells(0), device)
    layers = [
        ME.MinkowskiConvolution(3, 3, 3, 2, dimension=3),
        ME.MinkowskiBatchNorm(3),
        ME.MinkowskiMaxPooling(3, 2, dimension=3),
        ME.MinkowskiAvgPooling(2, 2, dimension=3),
        ME.MinkowskiInstanceNorm(3),
        ME.MinkowskiGenerativeConvolutionTranspose(3, 3, 2, 2, dimension=3),
        ME.MinkowskiPoolingTranspose(2, 2, dimension=3),
        ME.MinkowskiConvolution(3, 3, 1, dimension=3),
    ]
    net = torch.nn.Sequential(*layers).to(device, torch.float64)
    y = net(x)
    y = ME.MinkowskiUnion()(y, y)
    assert (y.F.shape, y.C.shape, y.decomposed_features) == ((0, 3), (0, 4), [])
    assert ME.MinkowskiGlobalMaxPooling()(y).F.shape == (0, 3)
    assert y.dense()[0].numel() == 0
    assert not y.features_at_coordinates(torch.zeros(2, 4, device=device)).any()
    y.F.sum().backward()
    assert not any(weight.grad.any() for weight in net.parameters())
    field = ME.TensorField(x.F, x.C)
    assert field.sparse().slice(field).F.shape == (0, 3)


@pytest.mark.parametrize("axes", [3, 6])
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_quantizing_with_labels(kind, axes):
    points, labels = np.random.default_rng(0).uniform(-1, 1, (200, axes)), np.arange(200, dtype=np.uint8) // 150
    found = ME.utils.sparse_quantize(kind(points), None, kind(labels), -1, True, True, quantization_size=0.8)
    homes = sites(np.floor(points / 0.8).astype(int))
    distinct = list(dict.fromkeys(homes))
    seen = [{int(label) for label, home in zip(labels, homes, strict=True) if home == site} for site in distinct]
    assert sites(found[0]) == distinct
    assert found[1].tolist() == [own.pop() if len(own) == 1 else -1 for own in seen]
    assert (found[2].tolist(), found[3].tolist()) == (
        list(map(homes.index, distinct)),
        list(map(distinct.index, homes)),
    )


def test_refusals_name_their_cause(device):
    x, other = (tensor(cells(seed=seed), device) for seed in (0, 1))
    conv, up = (
        kind(3, 3, 2, 2, dimension=3).to(device, torch.float64)
        for kind in (ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose)
    )
    one = torch.ones(1, 1, device=device)
    for message, action in [
        ("dimension=6", lambda: ME.MinkowskiConvolution(1, 1, 3, dimension=6)),
        ("dimension=5", lambda: tensor(cells(3, 5), device)),
        ("dimension", lambda: ME.MinkowskiMaxPooling(2)),
        ("dimension=3", lambda: conv(tensor(cells(3, 2), device))),
        ("kernel_size", lambda: ME.MinkowskiConvolution(1, 1, dimension=3)),
        ("region_type", lambda: ME.KernelGenerator(3, region_type=ME.RegionType.CUSTOM, dimension=3)),
        ("region_offsets", lambda: ME.KernelGenerator(3, region_offsets=torch.ones(1, 3), dimension=3)),
        ("axis_types", lambda: ME.KernelGenerator(3, axis_types=[0, 0, 1], dimension=3)),
        ("allocator_type", lambda: tensor(cells(), device, allocator_type=ME.GPUMemoryAllocatorType.CUDA)),
        ("NO_QUANTIZATION", lambda: tensor(cells(2).repeat(2, 1), device, quantization_mode=Mode.NO_QUANTIZATION)),
        ("finite", lambda: ME.SparseTensor(one, torch.tensor([[0, math.nan]]))),
        ("int32", lambda: ME.SparseTensor(one, torch.tensor([[0, 2**31]]))),
        ("negative", lambda: ME.SparseTensor(one, torch.tensor([[-1, 0]]))),
        ("1 rows", lambda: ME.SparseTensor(one, None, 1, x.coordinate_map_key, x.coordinate_manager)),
        ("coordinate managers", lambda: x + other),
        ("coordinate map key", lambda: ME.cat(x, conv(x))),
        ("must divide", lambda: up(x)),
        ("takes a SparseTensor", lambda: conv(x.F)),
        ("channels", lambda: conv(ME.cat(x, x))),
        ("min_coordinate", x.dense),
        ("shape", lambda: x.dense([2, 3, 2, 2, 2], -4)),
        ("mask", lambda: ME.MinkowskiPruning()(x, one > 0)),
    ]:
        with torch.no_grad(), pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            action()


def test_a_tensor_trains_after_it_has_been_through_inference_mode(device):
    x = tensor(cells(40, 3, -3, 4), device)
    net = torch.nn.Sequential(ME.MinkowskiInstanceNorm(3), ME.MinkowskiGlobalAvgPooling()).to(device, torch.float64)
    with torch.inference_mode():
        net(x)
    (gradient,) = torch.autograd.grad(net(x).F.sum(), net[0].bias)
    torch.testing.assert_close(gradient, torch.full_like(gradient, len(x.C[:, 0].unique())))


def test_a_field_keeps_integers_that_fp32_cannot_hold(device):
    points = torch.tensor([[0, 2**24 + 1, 0], [0, 2**24, 0]], device=device)
    assert ME.TensorField(torch.ones(2, 1, device=device), points).sparse().C.tolist() == points.tolist()


def test_as_a_sparse_tensor_of_pytorch(device):
    x = tensor(cells(20) * torch.tensor([1, 2, 2, 2]), device, tensor_stride=2)
    array, first, stride = x.sparse()
    assert (first.tolist(), stride.tolist()) == (x.C[:, 1:].amin(0).tolist(), [2] * 3)
    assert_same_with_gradients(array.to_dense().movedim(-1, 1), x.dense(min_coordinate=first)[0], x.F)
    array = x.sparse(torch.IntTensor([-10] * 3), torch.IntTensor([8, 8, 10]), contract_coords=False)[0]
    assert torch.equal(array.to_dense().movedim(-1, 1), x.dense((2, 3, 19, 19, 21), -10, False)[0])
    for name, bounds in ("min_coords", (0, 8)), ("max_coords", (-8, 0)):
        with pytest.raises(ValueError, match=name):
            x.sparse(*bounds)


@pytest.mark.parametrize(("kind", "reduce"), [("Avg", torch.mean), ("Max", torch.amax)])
def test_a_pool_of_more_taps_than_a_rulebook_takes(kind, reduce, device):
    """As in pyramid pooling."""
    x = tensor(cells(50, 3, -20, 20), device)
    y = getattr(ME, f"Minkowski{kind}Pooling")(33, 16, dimension=3)(x)
    inside = ((x.C - y.C[:, None]).abs() <= x.C.new_tensor([0, 16, 16, 16])).all(2)
    assert_same_with_gradients(y.F, torch.stack([reduce(x.F[rows], 0) for rows in inside]), x.F)


def test_the_files_of_the_original_can_be_imported():
    for file, name in [
        ("MinkowskiPruning", "MinkowskiPruning"),
        ("MinkowskiNetwork", "MinkowskiNetwork"),
        ("MinkowskiTensorField", "TensorField"),
        ("MinkowskiOps", "to_sparse"),
    ]:
        for path in file, f"MinkowskiEngine.{file}":
            assert getattr(importlib.import_module(path), name) is getattr(ME, name)
