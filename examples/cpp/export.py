"""Exports a backbone, with its voxelizer, for the C++ program beside this file."""

import argparse
import sys

import torch

import spconv.pytorch as sp
from spconv import models
from spconv.utils import read_points

# A backbone, the size of its voxels, their range, and the shape of its grid.
NETWORKS = {
    "second": (models.SECOND, [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], [41, 1600, 1408]),
    "centerpoint": (models.CenterPoint, [0.1, 0.1, 0.15], [-75.2, -75.2, -2, 75.2, 75.2, 4], [41, 1504, 1504]),
    "unet": (models.MinkUNet, [0.05, 0.05, 0.05], [-80, -80, -6.4, 80, 80, 6.4], [256, 3200, 3200]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("scan", help="a typical scan around the sensor, from which the capacities follow")
    parser.add_argument("file", help="the .safetensors file to write")
    parser.add_argument("--columns", type=int, help="of a .bin scan (default: 4, or 5 for a .pcd.bin)")
    parser.add_argument("--weights", help="the backbone's state_dict, from torch.save; otherwise they are random")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument(
        "--room", type=float, default=1.25, help="the most points and voxels, as multiples of the scan's"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    backbone_type, voxel_size, bounds, shape = NETWORKS[options.network]
    backbone = backbone_type()
    if options.weights:
        backbone.load_state_dict(torch.load(options.weights, map_location="cpu", weights_only=True))
    voxelize = sp.Voxelize(voxel_size, bounds, spatial_shape=shape)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = sp.SparseSequential(voxelize=voxelize, backbone=backbone).to(device, getattr(torch, options.dtype)).eval()

    scan = torch.from_numpy(read_points(options.scan, options.columns))[:, :4].to(device, torch.float32)
    points = torch.nn.functional.pad(scan, (0, 4 - scan.shape[1])).contiguous()  # a missing intensity is 0
    if len(voxelize(points).features) == 0:
        raise ValueError(f"{options.scan} has no point in the range of {options.network}, {bounds}")
    max_points, max_voxels = (round(options.room * len(rows)) for rows in (points, voxelize(points).features))
    capacities = sp.export(model, points, options.file, max_voxels=max_voxels, max_points=max_points)
    print(f"wrote {options.file}, with these capacities:")
    for name, rows in capacities.items():
        print(f"{rows:10,}  {name}")


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
