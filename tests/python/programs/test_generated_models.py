"""Random models in every mode: each gives what eager mode gives, or refuses.

SPCONV_TEST_MODELS multiplies their number.
"""

import contextlib
import os
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import generated
import spconv.pytorch as sp
from cases import needs_tracing, random_sites, sparse

pytestmark = pytest.mark.slow

PROGRAM = os.environ.get("SPCONV_EXAMPLE")
FACTOR = int(os.environ.get("SPCONV_TEST_MODELS", "1"))


def scan(seed, api, device, rows=60, dtype=torch.float64):
    """Some have an attribute of their own."""
    features = torch.randn(rows, generated.C, generator=torch.Generator().manual_seed(rows))
    x = sparse(random_sites(rows, (6, 6, 8), device=device, seed=rows), features.to(device, dtype), api=api)
    vars(x).update({"level": 3} if seed % 4 == 0 else {})
    return x


def leaves(value, path="output"):
    if isinstance(value, sp.SparseConvTensor):
        return {path: value.features, f"{path}.indices": value.indices}
    if isinstance(value, torch.Tensor):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    prefix = "" if path == "output" else f"{path}."
    return {name: leaf for key, item in items for name, leaf in leaves(item, f"{prefix}{key}").items()}


def assert_close(actual, expected, tolerance):
    actual, expected = leaves(actual), leaves(expected)
    assert actual.keys() == expected.keys()
    for name, leaf in expected.items():
        scale = max(1, leaf.abs().max().item()) if leaf.numel() else 1
        torch.testing.assert_close(actual[name], leaf, rtol=0, atol=tolerance * scale * leaf.is_floating_point())


def pairs(count, device, dtype, api=None):
    """Two equal models for each seed, less those that eager mode refuses, as it does a key that is used twice."""
    for seed in range(count * FACTOR):
        trial, used = generated.model(seed, api)
        with contextlib.suppress(ValueError), torch.no_grad():
            trial.double()(scan(seed, used, "cpu"))
            trial = None
        if trial is None:
            yield seed, used, *(generated.model(seed, api)[0].to(device, dtype) for _ in range(2))


@contextlib.contextmanager
def shown(seed, model):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"seed {seed}:\n{generated.source_of(model)}") from error


@torch.no_grad()
def test_fuse(device):
    folded = 0
    for seed, api, model, twin in pairs(120, device, torch.float64):
        with shown(seed, model):
            fused = sp.fuse(twin)
            folded += bool(fused.fusion_report().folded)
            for rows in (60, 80):
                x, y = scan(seed, api, device, rows), scan(seed, api, device, rows)
                assert_close([fused(x), x], [model(y), y], 1e-10)
    assert folded > 30 * FACTOR


def test_fuse_for_training(device):
    def step(model, x):
        x.features.requires_grad_()
        out = model(x.replace_feature(x.features * 1))
        loss = sum(leaf.sin().sum() for leaf in leaves(out).values() if leaf.is_floating_point())
        grads = torch.autograd.grad(loss, [x.features, *model.parameters()], materialize_grads=True)
        return out, grads, model.state_dict()

    compared = 0
    for seed, api, model, twin in pairs(80, device, torch.float64):
        with shown(seed, model):
            try:
                expected = step(model.train(), scan(seed, api, device))
            except RuntimeError as error:
                assert "inplace" in str(error) or "in-place" in str(error)
                continue
            assert_close(step(sp.fuse(twin.train(), training=True), scan(seed, api, device)), expected, 1e-8)
            compared += 1
    assert compared > 40 * FACTOR


@torch.no_grad()
def test_capture(device):
    accepted = 0
    for seed, api, model, twin in pairs(40, device, torch.float32):
        with shown(seed, model):
            try:
                captured = sp.capture(
                    sp.fuse(twin) if seed % 2 else twin, scan(seed, api, device, 60, torch.float32), 99
                )
            except ValueError:
                continue
            accepted += 1
            for rows in (40, 80):
                x, y = (scan(seed, api, device, rows, torch.float32) for _ in range(2))
                assert_close(captured(x), model(y), 1e-4)
    assert accepted > 15 * FACTOR


@pytest.mark.skipif(not PROGRAM, reason="SPCONV_EXAMPLE does not name the C++ example; make test sets it")
@torch.no_grad()
def test_export(tmp_path):
    def from_points(model):
        return nn.Sequential(sp.Voxelize([1, 1, 1], [0, 0, 0, 8, 6, 6]), model).eval()

    accepted, file, points = 0, tmp_path / "network", torch.rand(100, 4) * 6
    points.numpy().tofile(tmp_path / "scan.bin")
    for seed, _, model, twin in pairs(20, "cpu", torch.float32, sp):
        with shown(seed, model):
            try:
                sp.export(from_points(twin), points[:40], file, max_voxels=200, max_points=200)
            except ValueError:
                continue
            accepted += 1
            out = tmp_path / str(seed)
            subprocess.run([PROGRAM, file, tmp_path / "scan.bin", "--cpu", "--output", out], check=True, timeout=60)
            expected = leaves(from_points(model)(points))
            assert_close({name: torch.from_numpy(np.load(out / f"{name}.npy")) for name in expected}, expected, 1e-4)
    assert accepted > 3 * FACTOR


@torch.no_grad()
def test_int8(device, monkeypatch):
    monkeypatch.setattr(generated, "C", 16)
    accepted = 0
    for seed, api, model, twin in pairs(30, device, torch.float32):
        with shown(seed, model):
            x, y, example = (scan(seed, api, device, dtype=torch.float32) for _ in range(3))
            try:
                int8 = sp.to_int8(twin, [example])
            except ValueError:
                continue
            accepted += 1
            assert_close(int8(x), model(y), 0.05)
    assert accepted > 3 * FACTOR


@needs_tracing
@torch.no_grad()
def test_compile(device):
    for seed, api, model, twin in pairs(3, device, torch.float32):
        torch.compiler.reset()
        with shown(seed, model):
            x, y = (scan(seed, api, device, dtype=torch.float32) for _ in range(2))
            assert_close([torch.compile(twin, backend="aot_eager")(x), x], [model(y), y], 1e-4)


@torch.no_grad()
def test_profile(device):
    for seed, api, model, twin in pairs(20, device, torch.float32):
        with shown(seed, model):
            with sp.profile(twin):
                actual = twin(scan(seed, api, device, dtype=torch.float32))
            assert_close(actual, model(scan(seed, api, device, dtype=torch.float32)), 1e-4)
