"""Ships a whole detector as two files, runs them without PyTorch, and compares the result with PyTorch's.

The C++ runtime takes the points to the bird's-eye map, and ONNX Runtime takes that through the dense neck and head.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

import spconv.pytorch as sp
from spconv.models import SECOND
from spconv.utils import read_points

VOXEL = 0.05  # metres, on x and y
CELL = 8 * VOXEL  # of the bird's-eye map
CLASSES = "car", "pedestrian", "cyclist"


def block(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU())


class NeckAndHead(nn.Module):
    """From a map [1, 256, y, x] to a score for each class, and a box, in each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = block(nn.Conv2d(256, 64, 3, padding=1, bias=False))
        self.coarse = nn.Sequential(
            block(nn.Conv2d(64, 128, 3, 2, 1, bias=False)), block(nn.ConvTranspose2d(128, 64, 2, 2, bias=False))
        )
        self.shared = block(nn.Conv2d(128, 64, 3, padding=1, bias=False))
        self.scores = nn.Conv2d(64, len(CLASSES), 1)
        self.boxes = nn.Conv2d(64, 8, 1)  # offsets on x and y; z; logarithms of the sizes; sine and cosine of the yaw

    def forward(self, bird: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(bird)
        shared = self.shared(torch.cat([fine, self.coarse(fine)], 1))
        return self.scores(shared).sigmoid(), self.boxes(shared)


class Detector(nn.Module):
    """Sees `reach` metres ahead, and half as far to each side."""

    def __init__(self, reach: float) -> None:
        super().__init__()
        side = round(reach / VOXEL)
        bounds = [0, -reach / 2, -3, reach, reach / 2, 1]
        voxelize = sp.Voxelize([VOXEL, VOXEL, 0.1], bounds, 5, [41, side, side], max_num_voxels=40_000)
        self.sparse = sp.SparseSequential(voxelize=voxelize, backbone=SECOND(), flatten=nn.Flatten(1, 2))
        self.dense = NeckAndHead()

    def forward(self, points: Tensor) -> tuple[Tensor, ...]:
        bird = self.sparse(points)
        return bird, *self.dense(bird)


def fit_norms(detector: Detector, points: Tensor) -> None:
    """With random weights and no statistics, the scan would fade away before the head."""
    for module in detector.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.momentum = 1.0
    detector.train()(points)


def ship(detector: Detector, points: Tensor, folder: Path) -> None:
    sp.export(detector.sparse, points, folder / "sparse.safetensors", max_voxels=40_000, max_points=2 * len(points))
    names = {"input_names": ["bird"], "output_names": ["scores", "boxes"]}
    torch.onnx.export(detector.dense, (detector.sparse(points),), str(folder / "dense.onnx"), dynamo=False, **names)


def run_shipped(program: Path, scan: Path, folder: Path, on_cpu: bool) -> list[np.ndarray]:
    """Uses nothing of PyTorch."""
    command = [program, folder / "sparse.safetensors", scan, "--output", folder, *(["--cpu"] if on_cpu else [])]
    subprocess.run(command, check=True)
    bird = np.load(folder / "output.npy")
    session = onnxruntime.InferenceSession(folder / "dense.onnx", providers=["CPUExecutionProvider"])
    return [bird, *session.run(None, {"bird": bird})]


def print_best(scores: np.ndarray, boxes: np.ndarray, reach: float, count: int = 3) -> None:
    best = np.argsort(-scores, axis=None)[:count]
    for kind, row, column in zip(*np.unravel_index(best, scores.shape), strict=True):
        dx, dy, z, *sizes, sine, cosine = boxes[:, row, column]
        centre = np.array([(column + dx) * CELL, (row + dy) * CELL - reach / 2, z])
        print(
            f"{CLASSES[kind]:10} {scores[kind, row, column]:.2f}  at {centre.round(1)}, size {np.exp(sizes).round(1)}, "
            f"yaw {np.arctan2(sine, cosine):.2f}"
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, help="a KITTI .bin or a nuScenes .pcd.bin")
    parser.add_argument("program", type=Path, help="run_network, built from examples/cpp")
    parser.add_argument("folder", type=Path, help="where to write sparse.safetensors and dense.onnx")
    parser.add_argument("--weights", help="a Detector's state_dict; otherwise they are random, and so are the boxes")
    parser.add_argument("--reach", type=float, default=70.4, help="metres ahead, a multiple of 0.8 (default: 70.4)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if not options.reach > 0 or abs(np.sin(np.pi * options.reach / (2 * CELL))) > 1e-6:
        parser.error(f"--reach must be a positive multiple of {2 * CELL:.1f}")

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # ONNX Runtime's CPU has none
    points = torch.from_numpy(read_points(options.scan))[:, :4].to(options.device, torch.float32).contiguous()
    detector = Detector(options.reach).to(options.device)
    if options.weights:
        detector.load_state_dict(torch.load(options.weights, map_location="cpu", weights_only=True))
    else:
        fit_norms(detector, points)
    options.folder.mkdir(parents=True, exist_ok=True)
    ship(detector.eval(), points, options.folder)

    shipped = run_shipped(options.program.resolve(), options.scan, options.folder, options.device == "cpu")
    for name, actual, tensor in zip(("bird", "scores", "boxes"), shipped, detector(points), strict=True):
        expected = tensor.cpu().numpy()
        difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        print(f"{name} {list(actual.shape)}: relative difference from PyTorch {difference:.1e}")
    print_best(shipped[1][0], shipped[2][0], options.reach)


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
