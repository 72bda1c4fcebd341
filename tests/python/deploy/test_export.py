"""Exported networks, run by the C++ example, against eager mode."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import spconv.pytorch as sp
from spconv import models

PROGRAM = os.environ.get("SPCONV_EXAMPLE")
needs_program = pytest.mark.skipif(
    not PROGRAM, reason="SPCONV_EXAMPLE does not name the C++ example; make test sets it"
)

# Written by the first release of the format, from with_fixed_weights(Assorted()). Never write it again.
VERSION_1 = Path(__file__).parents[1] / "data" / "version1.safetensors"
LIMITS = {"max_voxels": 900, "max_points": 1000}


def voxelize():
    return sp.Voxelize([0.25, 0.25, 0.25], [-4, -4, -6, 4, 4, 6], max_num_points_per_voxel=2)


def cloud(points, seed):
    """Clumps, so that voxels have neighbours and some hold several points. A few points are out of range."""
    generator = torch.Generator().manual_seed(seed)
    centres = (torch.rand(12, 4, generator=generator) - 0.5) * torch.tensor([8, 8, 12, 1])
    return centres[torch.arange(points) % 12] + 0.3 * torch.randn(points, 4, generator=generator)


class Assorted(nn.Module):
    """Every kind of step, and every way to write one."""

    def __init__(self):
        super().__init__()
        self.voxelize = voxelize()
        self.first = sp.SubMConv3d(4, 3, (1, 3, 3), dilation=(1, 1, 2))
        self.pointwise = sp.SubMConv3d(3, 5, 1)
        self.norm, self.late_norm = nn.BatchNorm1d(5), nn.BatchNorm1d(8, affine=False)
        self.down = sp.SparseConv3d(8, 2, 2, 2, indice_key="down")
        self.up = sp.SparseInverseConv3d(2, 5, 2, "down", bias=False)
        self.spread = sp.SparseConvTranspose3d(2, 2, (3, 1, 1), (2, 1, 1), (1, 0, 0))
        self.average, self.largest = sp.SparseAvgPool3d(3, 2, 1), sp.SparseMaxPool3d(2, floor_at_zero=False)
        self.floored = sp.SparseMaxPool3d(4)
        self.head = nn.Linear(5, 2)

    def forward(self, points):
        x = self.first(self.voxelize(points))
        wide = self.norm(self.pointwise(x).features).relu_()
        joined = torch.relu(self.late_norm(torch.cat([x.features, wide], 1)))
        coarse = self.down(x.replace_feature(joined))
        fine = self.up(coarse).features
        before = fine.clone()
        fine += wide
        pooled = self.largest(self.average(self.spread(coarse))).dense()
        return {
            "fine": x.replace_feature(fine),
            "rows": [before, self.head(fine + fine) + 1],
            "map": pooled.view(len(pooled), -1, *pooled.shape[3:]),
            "last": self.floored(coarse).dense(channels_first=False),
            "stride": 8,
        }


def with_fixed_weights(model):
    for i, (name, tensor) in enumerate(sorted(model.state_dict().items())):
        values = (torch.arange(tensor.numel()) * 7 + i) % 11 / 8
        tensor.copy_((values + 0.5 if name.endswith("running_var") else values - 0.625).view(tensor.shape))
    return model.eval()


def after_voxelizer(*layers):
    return sp.SparseSequential(voxelize(), *layers)


MODELS = {
    "sequential": lambda: after_voxelizer(models.SECOND(4, (8, 8, 16, 8, 8))),
    "residual": lambda: after_voxelizer(models.CenterPoint(4, (8, 8, 16, 8, 8))),
    "unet": lambda: after_voxelizer(models.MinkUNet(4, (8, 8, 16), (16, 8))),
    "pooled": lambda: after_voxelizer(models.DOPSUNet(4, (8, 16))),
    "assorted": Assorted,
    "summed": lambda: after_voxelizer(sp.SubMConv3d(4, 8, 3), sp.SparseSumPool3d(3, 2, 1), sp.SubMConv3d(8, 8, 3)),
}


def trained(model, device="cpu", dtype=torch.float32):
    """Its norms fit the data, so that the input still shows in the last layer."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.momentum = 1.0
            if norm.affine:
                nn.init.uniform_(norm.weight, 0.5, 1.5)
                nn.init.uniform_(norm.bias, -0.5, 0.5)
    with torch.no_grad():
        model(cloud(600, 0))
    return model.eval().to(device, dtype)


def run_program(file, clouds, device, folder, *options):
    scans = [folder / f"{i}.bin" for i in range(len(clouds))]
    for scan, points in zip(scans, clouds, strict=True):
        points.numpy().tofile(scan)
    command = [PROGRAM, file, *scans, "--output", folder / "out", *options, *(["--cpu"] if device == "cpu" else [])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 or result.stdout.startswith("CPU") == (device == "cpu"), result
    return result


def by_name(result):
    if not isinstance(result, dict):
        return {"output": result}
    return {key: result[key] for key in ("fine", "map", "last")} | {f"rows.{i}": result["rows"][i] for i in (0, 1)}


def assert_saved(folder, result, dtype):
    for name, expected in by_name(result).items():
        if isinstance(expected, sp.SparseConvTensor):
            assert np.array_equal(np.load(folder / "out" / f"{name}.indices.npy"), expected.indices.cpu().numpy())
            expected = expected.features
        actual, expected = torch.from_numpy(np.load(folder / "out" / f"{name}.npy")).double(), expected.cpu().double()
        assert actual.shape == expected.shape, name
        # The two round at different places, through up to 21 layers.
        share = 2e-5 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps
        assert (actual - expected).norm() <= share * expected.norm(), name


def assert_equals_eager(model, file, clouds, device, folder, *options, dtype=torch.float32):
    result = run_program(file, clouds, device, folder, *options)
    assert result.returncode == 0, result.stderr
    with torch.no_grad():
        assert_saved(folder, model([points.to(device) for points in clouds]), dtype)
    return result.stdout


def contents(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["network"]), {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118


@pytest.fixture
def file(tmp_path):
    return tmp_path / "network.safetensors"


@needs_program
@pytest.mark.parametrize("name", MODELS)
def test_cpp_equals_eager_on_other_scans(name, device, file, tmp_path):
    model = trained(MODELS[name](), device)
    sp.export(model, cloud(500, 0).to(device), file, **LIMITS)
    for points in 700, 0:
        assert_equals_eager(model, file, [cloud(points, 1)], device, tmp_path)


@needs_program
@pytest.mark.parametrize(("name", "dtype"), [("unet", torch.float16), ("assorted", torch.bfloat16)])
def test_16_bits_and_a_batch(name, dtype, device, file, tmp_path):
    model = trained(MODELS[name](), device, dtype)
    sp.export(sp.fuse(model), [cloud(150, seed).to(device) for seed in range(3)], file, **LIMITS)
    assert_equals_eager(model, file, [cloud(500, 4), cloud(0, 5), cloud(77, 6)], device, tmp_path, dtype=dtype)


@needs_program
def test_groups(device, file, tmp_path):
    layers = (
        sp.SubMConv3d(4, 16, 3, groups=2),
        sp.SparseConv3d(16, 16, 3, 2, groups=16),
        sp.SubMConv3d(16, 8, 1, groups=4),
    )
    model = trained(after_voxelizer(*layers, nn.BatchNorm1d(8)), device)
    sp.export(model, cloud(500, 0).to(device), file, **LIMITS)
    assert_equals_eager(model, file, [cloud(300, 1)], device, tmp_path)


@needs_program
def test_overflow_is_reported_and_a_larger_capacity_mends_it(device, file, tmp_path):
    model, points = trained(after_voxelizer(sp.SparseConv3d(4, 8, 3, 2, 1)), device), cloud(400, 1)
    capacities = sp.export(model, cloud(9, 0).to(device), file, max_voxels=50, max_points=400, capacities={"1": 99})
    assert capacities == {"input.points": 400, "input": 50, "1": 99}
    voxels, rows = len(model[0](points.to(device)).features), len(model(points.to(device)).features)

    options = []
    for name, needed in ("input", voxels), ("1", rows):
        result = run_program(file, [points], device, tmp_path, *options)
        assert f"{name} needs a capacity of {needed} rows" in result.stderr
        assert not (tmp_path / "out").exists()
        options += ["--capacity", f"{name}={needed}"]
    assert_equals_eager(model, file, [points], device, tmp_path, *options)
    assert "input.points needs a capacity of 401" in run_program(file, [cloud(401, 1)], device, tmp_path).stderr


@needs_program
def test_version_1_still_opens(device, tmp_path):
    model = with_fixed_weights(Assorted()).to(device)
    printed = assert_equals_eager(model, VERSION_1, [cloud(300, 2)], device, tmp_path, "--frames", "3")
    assert "3 frames: median" in printed


def test_version_1_is_written_as_it_was(file):
    network, tensors = contents(VERSION_1)
    parts = [network["voxelizer"], network["input"], *network["rulebooks"]]
    capacities = {part["name"]: part["capacity"] for part in parts if "capacity" in part}
    limits = {"max_voxels": capacities["input"], "max_points": capacities["input.points"]}
    sp.export(with_fixed_weights(Assorted()), cloud(50, 0), file, **limits, capacities=capacities)
    assert contents(file)[0] == network
    torch.testing.assert_close(contents(file)[1], tensors, rtol=0, atol=0)


@needs_program
def test_the_examples_script_and_a_nuscenes_scan(file, tmp_path, monkeypatch):
    scan = tmp_path / "scan.pcd.bin"
    points = cloud(60, 0) / 10 + torch.tensor([10, 0, -1, 0])
    torch.cat([points, torch.ones(60, 1)], 1).numpy().tofile(scan)
    monkeypatch.setattr(sys, "argv", ["export.py", "second", str(scan), str(file), "--dtype", "float32"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/cpp/export.py"), run_name="__main__")
    subprocess.run([PROGRAM, file, scan, "--output", tmp_path / "out"], check=True, timeout=120)

    torch.manual_seed(0)
    first = sp.Voxelize([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], spatial_shape=[41, 1600, 1408])
    with torch.no_grad():
        expected = models.SECOND().eval()(first(points))
    assert expected.count_nonzero() > 0
    assert_saved(tmp_path, expected, torch.float32)


@pytest.mark.parametrize(
    ("name", "convolutions", "others"), [("residual", 21, ["dense"]), ("unet", 25, ["concatenate"] * 2)]
)
def test_norms_adds_and_relus_are_folded(name, convolutions, others, device, file):
    sp.export(trained(MODELS[name](), device, torch.float16), cloud(200, 0).to(device), file, **LIMITS)
    ops = [step["op"] for step in contents(file)[0]["steps"]]
    assert (ops.count("convolution"), [op for op in ops if op != "convolution"]) == (convolutions, others)


def test_a_model_on_voxels_has_the_same_steps(device, file):
    model, points = trained(MODELS["unet"](), device), cloud(200, 0).to(device)
    sp.export(model, points, file, **LIMITS)
    from_points, weights = contents(file)
    weights = {name: weight.clone() for name, weight in weights.items()}
    sp.export(sp.SparseSequential(sp.SparseIdentity(), model[1]), model[0](points), file, max_voxels=900)
    del from_points["voxelizer"]
    assert contents(file)[0] == from_points
    torch.testing.assert_close(contents(file)[1], weights, rtol=0, atol=0)


class Then(sp.SparseModule):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.features.sigmoid(), "in module 2, aten.sigmoid"),
        (lambda x: x.features.unsqueeze(1), "aten.unsqueeze"),
        (lambda x: x.indices.clone(), "not made from the input's features"),
        (lambda x: x.features.mean(0), "aten.mean"),
        (lambda x: x.features[:, :2], "aten.slice"),
        (lambda x: x.features.half(), "aten._to_copy"),
        (lambda x: torch.add(x.features, x.features, alpha=2), "aten.add"),
        (lambda x: x.dense().relu(), "aten.relu.default on a dense tensor"),
        (lambda x: x.dense().transpose(1, 2), "aten.transpose"),
        (lambda x: x.indices + 1, "on indices"),
        (lambda x: sp.SparseConvTensor(x.features, x.indices, [99, 99, 99], 1), "indices that the model has changed"),
        (lambda x: torch.ones(3), "not made from the input's features"),
        (lambda x: {"a.b": x, "a": {"b": x}}, "names differ"),
    ],
)
def test_refuses_by_name_and_leaves_the_old_file(function, words, file):
    file.write_text("old")
    with pytest.raises(ValueError, match=words):
        sp.export(after_voxelizer(sp.SubMConv3d(4, 4, 3), Then(function)), cloud(50, 0), file, **LIMITS)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]


def test_a_constant_is_written_as_each_step_saw_it(device, file):
    ones = torch.ones(4, device=device)

    def add_twice(x):
        bias = ones.clone()
        y = x.features + bias
        return y + bias.mul_(2)

    sp.export(after_voxelizer(Then(add_twice)).to(device), cloud(50, 0).to(device), file, **LIMITS)
    assert [bias.tolist() for _, bias in sorted(contents(file)[1].items())] == [[1] * 4, [2] * 4]


def test_capacities_may_be_passed_back(device, file):
    model, points = after_voxelizer(sp.SparseConv3d(4, 4, 3, 2)).to(device), cloud(50, 0).to(device)
    written = sp.export(model, points, file, **LIMITS, capacities={"1": 777})
    captured = sp.capture(model, points, **LIMITS, capacities=written)
    assert sp.export(model, points, file, **LIMITS, capacities=captured.capacities) == written
    for argument, limit in LIMITS.items():
        with pytest.raises(ValueError, match=f"{limit} rows, but {argument} is 2000"):
            sp.export(model, points, file, **LIMITS | {argument: 2000}, capacities=written)


@needs_program
def test_cloned_indices_and_a_squeezed_result(device, file, tmp_path):
    model = after_voxelizer(
        Then(lambda x: sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)),
        sp.SparseConv3d(4, 4, (4, 1, 1), (4, 1, 1)),
        sp.SparseConv3d(4, 4, (12, 1, 1)),
        Then(lambda x: x.dense().squeeze(2)),
    ).to(device)
    sp.export(model, cloud(500, 0).to(device), file, **LIMITS)
    assert_equals_eager(model, file, [cloud(300, 1)], device, tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*absent$"):
        sp.export(after_voxelizer(), cloud(50, 0), tmp_path / "absent" / "network.safetensors", **LIMITS)


def test_refuses_other_dtypes(file):
    model, points = after_voxelizer(sp.SubMConv3d(4, 4, 3)), cloud(50, 0)
    with pytest.raises(TypeError, match="leave autocast off"), torch.autocast("cpu"):
        sp.export(model, points, file, **LIMITS)
    with pytest.raises(TypeError, match="fp32 points"):
        sp.export(model, points.double(), file, **LIMITS)
    with pytest.raises(TypeError, match="fp16, bf16 or fp32 features"):
        sp.export(model.double(), points, file, **LIMITS)
