"""The latency of the backbones in fp16 on one scan: eager, fused, captured, and captured from points.

Each time is that of one synchronized call on an input that is on the device, with every rulebook built in the call and
the copies into and out of the graph included.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import spconv.pytorch as sp
from spconv import models
from spconv._demo.clock import device_name, milliseconds
from spconv._demo.scan import read_scan
from spconv._demo.street import street_scan

# Each with the data set that its grid is usual for, and the arguments of its Voxelize.
NETWORKS = {
    "second": (models.SECOND, "KITTI", ([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1.1])),
    "centerpoint": (models.CenterPoint, "Waymo", ([0.1, 0.1, 0.15], [-75.2, -75.2, -2, 75.2, 75.2, 4.15])),
    "unet": (models.MinkUNet, "SemanticKITTI", ([0.05, 0.05, 0.05], [-80, -80, -6.4, 80, 80, 6.4])),
}
ROOM = 1.2  # max_voxels and max_points, over the scan's own


def calibrated(model: nn.Module, x: sp.SparseConvTensor) -> nn.Module:
    """In eval(), with the scan's statistics: the initial ones let activations fade to zeros, which cost less power."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.momentum = 1
    model(x)
    return model.eval()


def calls(name: str, points: Tensor) -> Iterator[tuple[str, int, Callable[[], object]]]:
    """The mode, the scan's voxels, and the call."""
    network, _, grid = NETWORKS[name]
    voxelize = sp.Voxelize(*grid, max_num_points_per_voxel=5).to(points.device, torch.half)
    x = voxelize(points)
    voxels = len(x.features)

    def fresh() -> sp.SparseConvTensor:
        return sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, 1)

    with points.device:
        model = calibrated(network().half(), fresh())
    fused, room = sp.fuse(model), math.ceil(ROOM * voxels)
    captured = sp.capture(fused, x, room)
    whole = sp.capture(sp.SparseSequential(voxelize, fused), points, room, max_points=math.ceil(ROOM * len(points)))
    yield "eager", voxels, lambda: model(fresh())
    yield "fused", voxels, lambda: fused(fresh())
    yield "captured", voxels, lambda: captured(x)
    yield "captured from points", voxels, lambda: whole(points)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, (_, data_set, _) in NETWORKS.items():
        parser.add_argument(f"--{name}", metavar="SCAN", type=Path, help=f"of {data_set}; default: a generated street")
    parser.add_argument("--calls", type=int, default=300, help="to time in each mode (default: 300)")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    args = parser.parse_args()
    try:
        scans = {name: read_scan(path) if (path := getattr(args, name)) else street_scan() for name in NETWORKS}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.calls < 1:
        parser.error("--calls must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device cpu times the CPU")

    device = torch.device(args.device)
    torch.manual_seed(0)
    print(f"{device_name(device)}, PyTorch {torch.__version__}, milliseconds over {args.calls} calls")
    print(f"{'network':14}{'mode':22}{'voxels':>9}{'median':>9}{'p99':>9}")
    for name, scan in scans.items():
        shuffled = torch.from_numpy(scan)[torch.randperm(len(scan))].to(device)  # the harder order for gathers
        for mode, voxels, call in calls(name, shuffled):
            call()
            median, p99 = np.percentile([milliseconds(call, device) for _ in range(args.calls)], [50, 99])
            print(f"{name:14}{mode:22}{voxels:9,}{median:9.3f}{p99:9.3f}", flush=True)


if __name__ == "__main__":
    main()
