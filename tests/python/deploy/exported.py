"""Models to export, and ways to run their files."""

import json
import os
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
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


def voxelize(**options):
    return sp.Voxelize([0.25, 0.25, 0.25], [-4, -4, -6, 4, 4, 6], max_num_points_per_voxel=2, **options)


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


class Later(nn.Module):
    """Every step of version 2. With 8 or 16 channels a kernel moves several at once."""

    def __init__(self, width=6):
        super().__init__()
        self.voxelize = voxelize(max_num_voxels=200)
        self.first = sp.SparseSequential(sp.SubMConv3d(4, 2 * width, 3), nn.LayerNorm(2 * width), nn.GELU())
        self.down = sp.SparseSequential(
            sp.SparseConv3d(width, width, 3, 2, 1, indice_key="down"), nn.SiLU(inplace=True), nn.GELU("tanh")
        )
        self.pool, self.unpool = sp.SparseMaxPool3d(3, 2, 1, indice_key="pool"), sp.SparseMaxUnpool3d(3, "pool")
        self.spread, self.join = sp.SparseAvgUnpool3d(3, "down"), sp.JoinLevels([1, 2, 4])
        self.flat = sp.SparseSequential(sp.SparseConv2d(width, width, 3, 2, 1), nn.LeakyReLU(0.2))
        self.pools = nn.ModuleList([sp.SparseGlobalMaxPool(), sp.SparseGlobalAvgPool(), sp.SparseGlobalSumPool()])
        for parameter in self.first[1].parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, points):
        voxels = self.voxelize(points)
        # Rounding could change a window's winner, so max unpooling gets features that nothing has rounded.
        peaks = self.pool(voxels.replace_feature(torch.cat([voxels.features] * 2, 1)))
        wide = self.first(voxels)
        rows, channels = wide.features.shape
        fine = wide.replace_feature(wide.features.view(rows, channels // 2, 2).sum(2))
        middle = self.down(fine)
        coarse = self.pool(middle)
        joined = self.join([fine, middle, coarse])
        array = coarse.dense()
        return {
            "wide": wide.replace_feature(nn.functional.layer_norm(wide.features, [channels], eps=0.1).sigmoid()),
            "back": [self.spread(middle), self.unpool(peaks.replace_feature(peaks.features.sigmoid()))],
            "joined": joined,
            "flat": self.flat(joined).dense().transpose(2, 3),
            "map": array.permute(0, 1, 4, 2, 3).reshape(len(array), -1, *array.shape[2:4]),
            "samples": [pool(middle) for pool in self.pools],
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
    "later": Later,
    "later, wide": lambda: Later(8),
    "summed": lambda: after_voxelizer(
        sp.SubMConv3d(4, 8, 3), sp.SparseSumPool3d(3, 2, 1), sp.SubMConv3d(8, 8, 3), sp.pool.SparseMaxPool(3, subm=True)
    ),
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


def by_name(result, path=""):
    if isinstance(result, (torch.Tensor, sp.SparseConvTensor)):
        return {path[1:] or "output": result}
    items = (
        result.items() if isinstance(result, dict) else enumerate(result) if isinstance(result, (list, tuple)) else ()
    )
    return {name: value for key, item in items for name, value in by_name(item, f"{path}.{key}").items()}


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
    with torch.no_grad():
        expected = model([points.to(device) for points in clouds])
    result = run_program(file, clouds, device, folder, *options)
    assert result.returncode == 0, result.stderr
    assert_saved(folder, expected, dtype)
    return result.stdout


def contents(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["network"]), {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118


class Then(sp.SparseModule):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def write(file, network, tensors, version=2):
    """A file with a true checksum, whatever it says."""
    structure = network if isinstance(network, str) else json.dumps(network)
    data = b"".join(tensors[name].view(torch.uint8).numpy().tobytes() for name in sorted(tensors))
    crc = zlib.crc32(structure.encode() + data)
    save_file(tensors, file, {"spconv_version": str(version), "network": structure, "crc32": str(crc)})


def assert_same_results(actual, expected, share=2e-5):
    actual, expected = by_name(actual), by_name(expected)
    assert list(actual) == list(expected)
    for name, (a, b) in zip(actual, zip(actual.values(), expected.values(), strict=True), strict=True):
        if isinstance(b, sp.SparseConvTensor):
            assert torch.equal(a.indices, b.indices) and a.spatial_shape == b.spatial_shape, name
        a, b = (getattr(x, "features", x).detach().double() for x in (a, b))
        assert a.shape == b.shape and (a - b).norm() <= share * b.norm(), name


def damaged(data, generator):
    """With a few bytes replaced, removed or put in."""
    start = generator.randrange(len(data))
    return data[:start] + generator.randbytes(generator.randrange(4)) + data[start + generator.randrange(1, 4) :]


def rulebook(sites, kind, kernel, stride=1, padding=0, dilation=1, output_padding=0, name=None):
    sizes = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    entry = {key: [size] * 2 for key, size in (sizes | {"output_padding": output_padding}).items()}
    return {"sites": sites, "kind": kind, **entry} | ({"name": name, "capacity": 3000} if name else {})


def flat_network(rulebooks, steps, outputs):
    """A structure that begins with 2-D voxels of 4 channels, on the sites "in"."""
    return {
        "dtype": "F32",
        "input": {"name": "in", "capacity": 900, "batch_size": 1, "shape": [16, 17], "channels": 4},
        "voxelizer": {
            "name": "points",
            "capacity": 900,
            "voxel_size": [0.5, 0.5],
            "low": [-4, -4],
            "high": [4, 4],
            "points_per_voxel": 0,
        },
        "rulebooks": rulebooks,
        "steps": steps,
        "outputs": outputs,
    }


def int8_network():
    """What the format allows of int8, but `to_int8` does not give."""

    def conv(x, rulebook, **more):
        tensors = {"weight": "nine", "weight_scale": "scale"}
        return {"op": "int8_convolution", "inputs": [x], "rulebook": rulebook, "channels": 16, **tensors, **more}

    steps = [
        {"op": "quantize", "inputs": [0], "scale": 0.03},
        {"op": "concatenate", "inputs": [1] * 4},
        conv(2, 0, output_scale=0.03),
        conv(3, 1, bias="scale", relu=True, output_scale=0.05),
        {"op": "dequantize", "inputs": [3]},
        conv(4, 1, inverse=True, residual=5, output_scale=0.03 + 1e-12),
        conv(6, 0, residual=2),
        {"op": "concatenate", "inputs": [6, 1]},
        {"op": "dequantize", "inputs": [8]},
    ]
    rulebooks = [rulebook("in", "submanifold", 3), rulebook("in", "regular", 3, 2, name="coarse")]
    outputs = [{"name": "a", "value": 7}, {"name": "b", "value": 9}]
    tensors = {"nine": torch.randint(-127, 128, (16, 9, 16), dtype=torch.int8), "scale": torch.randn(16) / 2000}
    return flat_network(rulebooks, steps, outputs), tensors
