"""The demo: from a scan to a report."""

from __future__ import annotations

import importlib.util
import statistics
from pathlib import Path

import torch
from torch import Tensor

import spconv.pytorch as spconv
from spconv._demo.clock import device_name, milliseconds
from spconv._demo.scan import place_on_grid
from spconv._demo.street import street_scan
from spconv._demo.voxels import VOXELS, Voxelizer
from spconv._native import _C
from spconv.models import SECOND
from spconv.utils import read_points

DATAFLOWS = {
    "gather-scatter": "gather, GEMM, scatter-add",
    **dict.fromkeys(["narrow", "mma", "wgmma"], "fused implicit GEMM on tensor cores"),
}


def run_demo(scan: Path | None, plot: Path | None, device_type: str | None, columns: int | None = None) -> None:
    """Prints the report. Bad input raises OSError, ImportError or ValueError, with a message of one line."""
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: python -m pip install matplotlib")
    device, remark = _choose_device(device_type)
    on_gpu = device.type == "cuda"
    source = "a generated street scene" if scan is None else str(scan)
    voxelizer = Voxelizer(*VOXELS, device)
    points, origin = place_on_grid(street_scan() if scan is None else read_points(scan, columns), voxelizer.bounds)
    features, indices, rows = voxelizer(torch.from_numpy(points).to(device))
    if len(features) < 2:
        raise ValueError(f"{source} fills fewer than the 2 voxels that batch statistics need; is it in metres?")

    _show("Scan", f"{source}: {len(points):,} points" + (" (no SCAN was given)" if scan is None else ""))
    size = " x ".join(map(str, voxelizer.size))
    _show("Voxels", f"{len(features):,} of {size} m; the grid leaves out {int((rows < 0).sum()):,} of the points")
    low, high = voxelizer.bounds[:3], voxelizer.bounds[3:]
    spans = [f"{axis} {at + a:.1f} to {at + b:.1f}" for axis, at, a, b in zip("xyz", origin, low, high, strict=True)]
    _show("Grid", f"{', '.join(spans)}, taken to be metres")
    _show("Device", device_name(device) + remark)
    torch.manual_seed(0)
    model = SECOND().to(device)
    *stages, to_dense = model
    _show("Network", f"SECOND-style backbone, {'fp16 autocast' if on_gpu else 'fp32'}; the weights are random")

    def forward() -> tuple[list[spconv.SparseConvTensor], Tensor]:
        # The indices are copied so that every call builds its rulebooks, as it would for a new scan.
        levels = [spconv.SparseConvTensor(features, indices.clone(), voxelizer.shape, 1)]
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            for stage in stages:
                levels.append(stage(levels[-1]))
        return levels[1:], to_dense(levels[-1])

    def step() -> None:
        model.zero_grad()
        forward()[1].backward(gradient)

    levels, out = forward()
    gradient = torch.randn_like(out) / 128

    print("\nLevel     Voxels  Channels  Grid (z, y, x)")
    for number, level in enumerate(levels):
        print(f"{number:5}{len(level.features):11,}{level.features.shape[1]:10}  {tuple(level.spatial_shape)}")
    print(f"dense() gives {list(out.shape)}\n")

    repeats = 20 if on_gpu else 1
    times = {
        label: statistics.median(milliseconds(call, device) for _ in range(repeats))
        for label, call in (("forward", forward), ("forward and backward", step))
    }
    with spconv.profile(model) as report:  # last, so that the allocator is warm
        forward()
    print(f"{report}\n")

    kernels = {kernel for row in report.rows for kernel in row.kernels}
    _show("Dataflow", f"{'; '.join(sorted({DATAFLOWS[k] for k in kernels}))} (kernels: {', '.join(sorted(kernels))})")
    for label, time in times.items():
        _show("Time", f"{time:.2f} ms {label}, synchronized, with rulebooks and batch statistics")
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]).norm()
    _show("Gradient", f"norm {norm:.3g} over {sum(weight.numel() for weight in model.parameters()):,} weights")

    if plot is not None:
        from spconv._demo.plot import save_plot  # matplotlib is optional

        save_plot(levels, voxelizer.bounds, f"{source} around {origin}" if any(origin) else source, plot)
        _show("Picture", str(plot))


def _choose_device(wanted: str | None) -> tuple[torch.device, str]:
    """The device, and a remark on why it is not a GPU."""
    if wanted == "cpu":
        return torch.device("cpu"), ""
    if _C.has_cuda and torch.cuda.is_available():
        return torch.device("cuda"), ""
    reason = "PyTorch finds no GPU" if _C.has_cuda else "spconv was built without CUDA"
    if wanted == "cuda":
        raise ValueError(f"--device cuda was given, but {reason}")
    return torch.device("cpu"), f" ({reason})"


def _show(label: str, text: str) -> None:
    print(f"{label:10}{text}", flush=True)
