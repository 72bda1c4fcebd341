"""Exported networks, run by the C++ example, against eager mode."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exported import (
    LIMITS,
    MODELS,
    PROGRAM,
    VERSION_1,
    Assorted,
    Then,
    after_voxelizer,
    assert_equals_eager,
    assert_saved,
    cloud,
    contents,
    needs_program,
    run_program,
    trained,
    with_fixed_weights,
)
from torch import nn

import spconv.pytorch as sp
from spconv import models


@needs_program
@pytest.mark.parametrize("name", MODELS)
def test_cpp_equals_eager_on_other_scans(name, device, file, tmp_path):
    model = trained(MODELS[name](), device)
    sp.export(model, cloud(500, 0).to(device), file, **LIMITS)
    for points in 700, 0:
        assert_equals_eager(model, file, [cloud(points, 1)], device, tmp_path)


@needs_program
@pytest.mark.parametrize(
    ("name", "dtype"), [("unet", torch.float16), ("assorted", torch.bfloat16), ("later, wide", torch.float16)]
)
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


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.features.tanh(), "in module 2, aten.tanh"),
        (lambda x: x.features.unsqueeze(1), "aten.unsqueeze"),
        (lambda x: x.indices.clone(), "not made from the input's features"),
        (lambda x: x.features.mean(0), "aten.mean"),
        (lambda x: x.features[:, :2], "aten.slice"),
        (lambda x: x.features.half(), "aten._to_copy"),
        (lambda x: torch.add(x.features, x.features, alpha=2), "aten.add"),
        (lambda x: x.dense().relu(), "aten.relu.default on a dense tensor"),
        (lambda x: x.dense().transpose(1, 2)[:, 1:], "aten.slice"),
        (lambda x: x.dense().sum(2), "on a dense tensor"),
        (lambda x: x.dense().view(2, 2, 2, 2, 2, 2, 2, 2, -1).transpose(0, 1), "axes that are permuted is 9"),
        (lambda x: x.features.unflatten(1, (2, 2)).sum(1), "aten.sum"),
        (lambda x: x.features.unflatten(1, (2, 2)).transpose(1, 2).sum(2), "aten.transpose"),
        (lambda x: x.features.unflatten(1, (2, 2)).relu().sum(2), r"relu.default on features of the shape .rows, 2, 2"),
        (lambda x: nn.functional.layer_norm(x.features.unflatten(1, (2, 2)), [2]).flatten(1), "layer_norm"),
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
