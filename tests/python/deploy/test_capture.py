"""Captured models against eager ones. The CPU runs on the same padded arrays, without a graph."""

import copy
import gc
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spconv as v1
import spconv.pytorch as sp
from cases import LAYERS, assert_same, assert_same_bits, paths, random_sites, sparse, taking
from spconv.pytorch.utils import PointToVoxel

SHAPE = (12, 14, 16)


def scan(rows, device, channels=4, dtype=torch.float32, duplicates=0, api=sp):
    return sparse(random_sites(rows, SHAPE, 2, duplicates, device, seed=rows), channels, dtype, api)


def assert_equal(actual, expected):
    (assert_same if isinstance(expected, sp.SparseConvTensor) else assert_same_bits)(actual, expected)


def normed(conv):
    norm = nn.BatchNorm1d(conv.out_channels)
    for tensor in norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data:
        tensor.uniform_(0.5, 1.5)
    return sp.SparseSequential(conv, norm, nn.ReLU())


class Apply(sp.SparseModule):
    """A strided layer, and then a function of its output and of this module."""

    def __init__(self, function):
        super().__init__()
        self.down, self.other = sp.SparseConv3d(4, 8, 3, 2, 1, indice_key="down"), sp.SparseConv3d(4, 8, 2, 2)
        self.subm, self.linear, self.norm = sp.SubMConv3d(8, 8, 3), nn.Linear(8, 5), nn.BatchNorm1d(8)
        self.function = function

    def forward(self, x):
        self.input = x
        return self.function(self.down(x), self)


class UNet(sp.SparseModule):
    def __init__(self, width):
        super().__init__()
        self.stem = normed(sp.SubMConv3d(4, width, 3, indice_key="fine"))
        self.down = normed(sp.SparseConv3d(width, 2 * width, 3, 2, 1, indice_key="down"))
        self.coarse = sp.SparseSequential(*(normed(sp.SubMConv3d(2 * width, 2 * width, 3)) for _ in range(3)))
        self.pool = sp.SparseMaxPool3d(2, 2)
        self.up = normed(sp.SparseInverseConv3d(2 * width, width, 3, "down"))
        self.merge = sp.SubMConv3d(2 * width, width, 3, indice_key="fine")

    def forward(self, x):
        fine = self.stem(x)
        coarse = self.down(fine)
        coarse = self.coarse(coarse) + coarse
        up = self.up(coarse)
        merged = self.merge(up.replace_feature(torch.cat([up.features, fine.features], 1)))
        return {"voxels": merged, "maps": [self.pool(coarse).dense(), coarse.features], "stride": 4}


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "name", ["subm", "regular", "transposed", "inverse", "grouped", "max-pool", "avg-pool", "sum-pool", "dense"]
)
def test_every_layer_on_other_counts(name, device):
    layer = LAYERS[name](4).to(device)
    captured = sp.capture(layer, scan(300, device), max_voxels=700)
    for x in (*(scan(rows, device) for rows in (700, 0, 1, 257)), scan(200, device, duplicates=50)):
        assert_equal(captured(x), layer(x))


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 16), (torch.bfloat16, 48), (torch.float32, 12)])
def test_a_network_on_every_kernel(dtype, width, device):
    net = UNet(width).to(device, dtype).eval()
    scans = [scan(rows, device, dtype=dtype) for rows in (2500, 0, 37, 1200)]
    with torch.no_grad():
        for path in paths(device):
            if path[0] is sp.ConvAlgo.GatherScatter:
                continue
            with taking(net.merge, path):
                captured = sp.capture(net, scan(2000, device, dtype=dtype), max_voxels=2600)
                expected = [net(x) for x in scans]
            results = [captured(x) for x in scans]  # each survives the next
            for result, eager in zip(results, expected, strict=True):
                assert_same(result["voxels"], eager["voxels"])
                assert_same_bits(result["maps"], eager["maps"])
                assert result["stride"] == 4


def test_nan_left_in_the_padding_reaches_no_later_call(device):
    net = UNet(8).to(device).eval()
    captured = sp.capture(net, scan(500, device), max_voxels=600)
    large, small = scan(600, device), scan(90, device)
    assert captured(large.replace_feature(large.features * torch.nan))["voxels"].features.isnan().all()
    with torch.no_grad():
        assert_same(captured(small)["voxels"], net(small)["voxels"])


def test_autocast_is_that_of_the_capture(device):
    net = UNet(8).to(device).eval()
    x = scan(150, device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        captured, expected = sp.capture(net, scan(500, device), max_voxels=600), net(x)
    assert expected["voxels"].features.dtype is torch.bfloat16
    assert_same(captured(x)["voxels"], expected["voxels"])


def test_inference_mode_and_wide_indices(device):
    net = UNet(8).to(device).eval()
    with torch.inference_mode():
        captured = sp.capture(net, scan(500, device), max_voxels=600)
        x = scan(150, device)
        x.indices = x.indices.long()
        expected = net(x)
        assert_same(captured(x)["voxels"], expected["voxels"])
    assert_same(captured(x)["voxels"], expected["voxels"])


def test_the_1x_layers(device):
    net = v1.SparseSequential(v1.SubMConv3d(4, 8, 3, indice_key="a"), nn.ReLU(), v1.SparseConv3d(8, 8, 3, 2)).to(device)
    x = scan(150, device, api=v1)
    assert_same(sp.capture(net, scan(500, device, api=v1), max_voxels=600)(x), net(x))


ROWWISE = {
    "linear": lambda y, m: m.linear(y.features).softmax(1),
    "norm": lambda y, m: F.gelu(m.norm(y.features)).mul_(2) + 1,
    "layer-norm": lambda y, m: F.layer_norm(y.features, [8]),
    "group-norm": lambda y, m: F.group_norm(y.features, 2),
    "normalize": lambda y, m: F.normalize(F.leaky_relu(y.features), dim=1),
    "columns": lambda y, m: torch.stack([y.features[:, 1], y.features[:, 2:5].sum(-1), y.features.max(1).values], 1),
    "views": lambda y, m: y.features.view(len(y.features), 2, 4).transpose(1, 2).reshape(-1, 8).chunk(2, 1)[1],
    "padded-columns": lambda y, m: F.pad(y.features, (1, 2)).double(),
    "coordinates": lambda y, m: torch.cat([y.features, y.indices[:, 1:] * 0.5], 1),
    "rebuilt": lambda y, m: m.subm(sp.SparseConvTensor(y.features, y.indices, y.spatial_shape, 2)).features,
    "moved": lambda y, m: m.subm(sp.SparseConvTensor(y.features, y.indices.clamp(max=4), [5, 5, 5], 2)).dense(),
    "dense-head": lambda y, m: y.dense().mean(0).flatten(),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_operations_on_each_row_alone(name, device):
    net = Apply(ROWWISE[name]).to(device).eval()
    captured = sp.capture(net, scan(300, device), max_voxels=400)
    for rows in 400, 20:
        x = scan(rows, device)
        torch.testing.assert_close(captured(x), net(x))


MIXING = {
    "mean": lambda y, m: y.features - y.features.mean(0),
    "sum": lambda y, m: y.features.sum(),
    "softmax": lambda y, m: y.features.softmax(-2),
    "gram": lambda y, m: y.features @ y.features.t(),
    "flip": lambda y, m: y.features.flip(0),
    "first-rows": lambda y, m: y.features[:5],
    "later-rows": lambda y, m: y.features[1:],
    "flatten": lambda y, m: y.features.flatten(),
    "outer": lambda y, m: y.features[:, :1] + y.features[:, 0],
    "cat": lambda y, m: torch.cat([y.features, y.features]),
    "through-data": lambda y, m: y.features.data.cumsum(0),
    "mask": lambda y, m: y.features[y.features[:, 0] > 0],
    "item": lambda y, m: y.features * y.dense().max().item(),
    "row-count": lambda y, m: y.features / len(y.features) ** 0.5,
    "row-count-in-a-tensor": lambda y, m: torch.tensor(len(y.features)),
    "row-count-returned": lambda y, m: (y, len(y.features)),
    "row-numbers": lambda y, m: y.features + torch.arange(len(y.features), device=y.features.device)[:, None],
    "batch-statistics": lambda y, m: F.batch_norm(y.features, None, None, training=True),
    "prune": lambda y, m: sp.prune(y, y.features[:, 0] > 0),
    "split": lambda y, m: sp.split_batch(y),
    "union": lambda y, m: sp.union(y, y),
    "padded-positions": lambda y, m: sp.utils.voxels_to_points(y, y.indices),
    "padded-points": lambda y, m: sp.utils.points_to_voxels(y, y.indices, y.features),
    "sparse-add": lambda y, m: sp.functional.sparse_add(y, y),
    "other-sites": lambda y, m: y.features + m.other(m.input).features,
    "other-features": lambda y, m: m.subm(y.replace_feature(m.other(m.input).features)),
    "pairs": lambda y, m: y.indice_dict["down"].pair_fwd,
}


@pytest.mark.parametrize("name", MIXING)
def test_what_would_mix_rows_is_refused(name, device):
    net = Apply(MIXING[name]).to(device).eval()
    capacities = {"down": 700, "other": 700} if name.startswith("other") else None
    with pytest.raises(ValueError, match="cannot be captured"):
        sp.capture(net, scan(300, device), max_voxels=400, capacities=capacities)


def many(y):
    return len(y.features) > 100


COUNTING = {
    "skipped-layer": lambda y, m: m.subm(y) if many(y) else y,
    "other-layer": lambda y, m: y if many(y) else m.other(m.input),
    "other-weight": lambda y, m: y.features * (m.norm.weight if many(y) else m.norm.bias),
    "other-result": lambda y, m: (y.features.relu(), y.features.tanh())[many(y)],
    "input": lambda y, m: y.dense() if many(m.input) else y.dense(False),
    "clamped": lambda y, m: y.features / min(len(y.features), 256),
    "rounded": lambda y, m: y.features / (len(y.features) // 64 + 1),
}


@pytest.mark.parametrize("name", COUNTING)
def test_a_threshold_on_the_number_of_rows_is_refused(name, device):
    net = Apply(COUNTING[name]).to(device).eval()
    with pytest.raises(ValueError, match="using the number of rows"):
        sp.capture(net, scan(300, device), max_voxels=400, capacities={"down": 650})


@pytest.mark.sanitizer
@pytest.mark.parametrize("least", [0, 1])
def test_a_guard_for_empty_input_takes_the_branch_with_rows(least, device):
    net = Apply(lambda y, m: m.subm(y).dense() + 1 if len(y.indices) > least else y.dense()).to(device).eval()
    captured, x = sp.capture(net, scan(300, device), max_voxels=400), scan(50, device)
    assert_same_bits(captured(x), net(x))
    assert (captured(scan(0, device)) == 1).all()


READING = {
    "numpy": lambda y, m: y.features - float(y.features.numpy().max()),
    "array": lambda y, m: y.features - float(np.asarray(y.features).max()),
    "tolist": lambda y, m: y.features + max(y.indices[:, 1].tolist()),
    "dense": lambda y, m: y.features + max(y.dense().flatten().tolist()),
}


@pytest.mark.parametrize("name", READING)
def test_reading_values_on_the_host_is_refused(name, device):
    with pytest.raises(ValueError, match=r"(numpy|tolist)\(\) cannot be captured"):
        sp.capture(Apply(READING[name]).to(device).eval(), scan(300, device), max_voxels=400)
    assert "tolist" not in vars(torch.Tensor)


def test_a_constant_on_the_host_may_be_read(device):
    shape = torch.tensor([9, 9, 9])
    net = Apply(lambda y, m: sp.SparseConvTensor(y.features, y.indices, shape, 2).dense()).to(device).eval()
    x = scan(50, device)
    assert_same_bits(sp.capture(net, scan(300, device), max_voxels=400)(x), net(x))


@pytest.mark.parametrize("prepare", [lambda net: net, sp.fuse], ids=["plain", "fused"])
def test_a_refusal_names_the_module(prepare, device):
    net = sp.SparseSequential(normed(sp.SubMConv3d(4, 4, 3)), nn.Sequential(nn.Softmax(0))).to(device).eval()
    with pytest.raises(ValueError, match=r"in module 1\.0, aten\._softmax"):
        sp.capture(prepare(net), scan(30, device), max_voxels=40)


def test_dropout_in_training_mode_asks_for_eval(device):
    net = sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.Dropout()).to(device)
    with pytest.raises(ValueError, match=r"in module 1, .* Call eval\(\)"):
        sp.capture(net, scan(30, device), max_voxels=40)


@pytest.mark.parametrize("alias", [lambda t: t, lambda t: t.data], ids=["itself", "data"])
def test_an_edited_clone_of_indices_gives_other_sites(alias, device):
    def moved(y, m):
        indices = y.indices.clone()
        alias(indices)[:, 1] += 1
        return sp.SparseConvTensor(y.features, indices, y.spatial_shape, 2).dense()

    net, x = Apply(moved).to(device).eval(), scan(90, device)
    x.indices[:, 1] //= 2  # which leaves room to move
    assert_same_bits(sp.capture(net, x, max_voxels=100)(x), net(x))


def test_a_norm_in_training_mode_is_refused():
    with pytest.raises(ValueError, match=r"stem\.1 normalizes by batch statistics"):
        sp.capture(UNet(4), scan(30, "cpu"), max_voxels=40)


@pytest.mark.sanitizer
def test_an_overflow_names_the_layer_and_the_next_call_is_right(device):
    net = UNet(8).to(device).eval()
    small, large = scan(20, device), scan(600, device)
    with torch.no_grad():
        needed = len(net(large)["maps"][1])
        captured = sp.capture(net, small, max_voxels=600, capacities={"down.0": needed - 1})
        assert list(captured.capacities) == ["input", "down.0", "pool"]
        message = f"down.0 needs a capacity of {needed} rows, but has {needed - 1}"
        with pytest.raises(sp.CapacityError, match=re.escape(message)):
            captured(large)
        with pytest.raises(sp.CapacityError, match="601 rows, but max_voxels is 600"):
            captured(scan(601, device))
        assert_same(captured(small)["voxels"], net(small)["voxels"])

        captured = sp.capture(net, small, max_voxels=600, capacities={"down.0": needed})
        assert_same(captured(large)["voxels"], net(large)["voxels"])


def test_bad_input_is_named_and_the_next_call_is_right(device):
    layer = LAYERS["inverse"](4).to(device)
    x = scan(100, device)
    captured = sp.capture(layer, x, max_voxels=100)
    outside, wide = x.clone(), x.clone()
    outside.indices[7, 2] = 14
    wide.indices = x.indices.long() + torch.tensor([0, 2**32, 0, 0], device=device)
    for bad, error, message in [
        (outside, ValueError, "row 7 of indices has coordinate 14 on axis 1"),
        (wide, ValueError, "row 0 of indices has coordinate"),
        (x.replace_feature(x.features.half()), TypeError, "float16"),
        (x.replace_feature(x.features[:, :3]), ValueError, "4 columns"),
        (x.replace_feature(x.features[:50]), ValueError, "50 rows"),
        (sp.SparseConvTensor(x.features, x.indices, SHAPE, 3), ValueError, "batch_size 3"),
        (x.features, TypeError, "SparseConvTensor"),
    ]:
        with pytest.raises(error, match=message):
            captured(bad)
        assert_same(captured(x), layer(x))
    with pytest.raises(ValueError, match="row 7"):
        sp.capture(layer, outside, max_voxels=100)
    with pytest.raises(ValueError, match=r"\['up'\], but the layers that create sites are \['0'\]"):
        sp.capture(layer, x, max_voxels=100, capacities={"up": 5})
    with pytest.raises(ValueError, match="no voxels"):
        sp.capture(layer, scan(0, device), max_voxels=100)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(captured)


def test_a_frameworks_arguments_are_pointed_to_a_wrapper(device):
    x = scan(30, device)
    for example in {"voxel_features": x.features}, (x.features, x.indices, 2), (x.features, x.indices), [x]:
        with pytest.raises(TypeError, match="Wrap the model in a module that takes a SparseConvTensor"):
            sp.capture(LAYERS["subm"](4).to(device), example, max_voxels=30)


def test_a_recorded_voxel_count_does_not_take_the_capacity(device):
    layer = sp.SparseConv3d(4, 4, 3, 2, record_voxel_count=True).to(device)
    sp.capture(layer, scan(100, device), max_voxels=1000)
    assert layer.get_max_num_voxels() == 0


@pytest.mark.cuda
@pytest.mark.parametrize(
    "function",
    [
        lambda y, m: y.features * torch.tensor([2.0], device="cuda"),
        lambda y, m: y.features * torch.ones(8).cuda(),
        lambda y, m: y.dense().cpu(),
    ],
    ids=["new", "to-device", "to-host"],
)
def test_copies_between_host_and_device_are_refused(function):
    with pytest.raises(ValueError, match="between the host and the device"):
        sp.capture(Apply(function).cuda().eval(), scan(100, "cuda"), max_voxels=100)


@pytest.mark.cuda
def test_gather_scatter_is_refused():
    with pytest.raises(ValueError, match=r"ConvAlgo\.GatherScatter"):
        sp.capture(LAYERS["gather-scatter"](4).cuda(), scan(100, "cuda"), max_voxels=100)


@pytest.mark.cuda
def test_a_graph_outlives_the_weights_of_its_model_and_serves_any_stream():
    net, x = UNet(16).cuda().eval(), scan(300, "cuda")
    with torch.no_grad():
        captured, expected = sp.capture(net, scan(500, "cuda"), max_voxels=600), net(x)
    net.cpu()
    gc.collect()
    clutter = [torch.full_like(weight, torch.nan, device="cuda") for weight in net.parameters()]
    torch.cuda.synchronize()
    for stream in torch.cuda.Stream(), torch.cuda.current_stream():
        with torch.cuda.stream(stream):
            assert_same(captured(x)["voxels"], expected["voxels"])
    del clutter


def test_threads_share_a_captured_model_beside_an_eager_one(device):
    net = UNet(8).to(device).eval()
    captured = sp.capture(net, scan(200, device), max_voxels=300)
    scans = [scan(rows, device) for rows in (300, 40, 170)]
    results = {}

    @torch.no_grad()
    def work(model, x):
        results[x] = [model(x)["voxels"] for _ in range(4)]

    threads = [threading.Thread(target=work, args=pair) for pair in zip((captured, captured, net), scans, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with torch.no_grad():
        for x in scans:
            for result in results[x]:
                assert_same(result, net(x)["voxels"])


GRID = [0.5, 0.5, 0.5], [0, -3.5, -3, 8, 3.5, 3]


def clouds(counts, device):
    """Some of the points lie outside the grid, and one of each cloud is not finite."""
    scale, shift = torch.tensor([9, 8, 3, 1]), torch.tensor([-0.5, -4, -1, 0])
    made = [torch.rand(count, 4) * scale + shift for count in counts]
    for cloud in made:
        cloud[:1, 1] = torch.nan
    return [cloud.to(device) for cloud in made]


@pytest.mark.sanitizer
@pytest.mark.parametrize("limit", [None, 2])
def test_voxelize_gives_the_means_of_point_to_voxel(limit, device):
    batch = clouds([3000, 0, 700], device)
    x = sp.Voxelize(*GRID, limit, spatial_shape=[13, 14, 16]).to(device)(batch)
    parts = [PointToVoxel(*GRID, 4, 10_000, limit or 64, device)(cloud) for cloud in batch]
    indices = torch.cat([F.pad(cells, (1, 0), value=sample) for sample, (_, cells, _) in enumerate(parts)])
    means = torch.cat([voxels.double().sum(1) / counts[:, None] for voxels, _, counts in parts])
    assert (x.spatial_shape, x.batch_size) == ([13, 14, 16], 3)
    assert torch.equal(x.indices, indices)
    torch.testing.assert_close(x.features, means.float())


def test_voxelize_follows_the_dtype_of_its_model_and_checks_its_input(device):
    layer, (cloud,) = sp.Voxelize(*GRID).to(device), clouds([500], device)
    expected = layer(cloud).features.half()
    assert_same_bits(layer.half()(cloud).features, expected)
    assert len(layer(cloud[:0]).features) == 0
    assert not layer.state_dict()
    for bad, message in [([], "at least one"), (cloud[:, :2], "3 columns"), ([cloud, cloud[:, :3]], "agree")]:
        with pytest.raises(ValueError, match=message):
            layer(bad)
    with pytest.raises(ValueError, match="does not hold"):
        sp.Voxelize(*GRID, spatial_shape=[11, 14, 16])


class Prepares(sp.SparseModule):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.voxelize = prepare, sp.Voxelize(*GRID)

    def forward(self, points):
        return self.voxelize(self.prepare(points))


@pytest.mark.parametrize(
    "prepare",
    [lambda p: p[:, :4], lambda p: [p, p], lambda p: p.double(), lambda p: p * 2, torch.clone],
    ids=["slice", "list", "method", "operator", "function"],
)
def test_points_must_reach_voxelize_as_they_are(prepare, device):
    with pytest.raises(ValueError, match="uses its points before Voxelize"):
        sp.capture(Prepares(prepare).to(device), clouds([50], device)[0], max_voxels=50, max_points=50)


def test_from_points(device):
    net = sp.SparseSequential(sp.Voxelize(*GRID, 5), UNet(16)).to(device).half().eval()
    captured = sp.capture(net, clouds([400, 300], device), max_voxels=900, max_points=9000)
    with torch.no_grad():
        for counts in [500, 450], [0, 0], [0, 30]:
            batch = clouds(counts, device)
            assert_same(captured(batch)["voxels"], net(batch)["voxels"])
        batch = clouds([4000, 5000], device)
        with pytest.raises(sp.CapacityError, match=f"input needs a capacity of {len(net[0](batch).features)} rows"):
            captured(batch)
    with pytest.raises(sp.CapacityError, match="9001 points, but max_points is 9000"):
        captured(clouds([9000, 1], device))
    with pytest.raises(ValueError, match="1 clouds, but the example had 2"):
        captured(batch[0])
    with pytest.raises(ValueError, match="needs max_points"):
        sp.capture(net, batch, max_voxels=900)
