"""Labelled scans: those of a SemanticKITTI folder, or generated streets."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from spconv._demo.street import labelled_street_scan
from spconv.utils import read_points

# The benchmark's 19 classes, and the raw ids that each stands for. Those from 252 are objects in motion.
CLASSES = {
    "car": [10, 252],
    "bicycle": [11],
    "motorcycle": [15],
    "truck": [18, 258],
    "other-vehicle": [13, 16, 20, 256, 257, 259],
    "person": [30, 254],
    "bicyclist": [31, 253],
    "motorcyclist": [32, 255],
    "road": [40, 60],
    "parking": [44],
    "sidewalk": [48],
    "other-ground": [49],
    "building": [50],
    "fence": [51],
    "vegetation": [70],
    "trunk": [71],
    "terrain": [72],
    "pole": [80],
    "traffic-sign": [81],
}
UNLABELLED, UNKNOWN = -1, -2
CLASS_OF_ID = np.full(2**16, UNKNOWN)
CLASS_OF_ID[[0, 1, 52, 99]] = UNLABELLED
for number, ids in enumerate(CLASSES.values()):
    CLASS_OF_ID[ids] = number

TRAINING_SEQUENCES = ["00", "01", "02", "03", "04", "05", "06", "07", "09", "10"]
VALIDATION_SEQUENCES = ["08"]
POINT_BYTES, LABEL_BYTES = 16, 4


class Scan(NamedTuple):
    points: Tensor  # [N, 4]: x, y and z in metres, and remission
    labels: Tensor  # [N]: a position in CLASSES, or UNLABELLED

    def to(self, device: torch.device) -> Scan:
        return Scan(*(tensor.to(device, non_blocking=True) for tensor in self))


class Streets(Dataset[Scan]):
    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Scan:
        return _street(self.seeds[index])


class SemanticKitti(Dataset[Scan]):
    """Checks the size of every file at once, so that a bad download does not end a run hours later."""

    def __init__(self, folder: Path, sequences: list[str]) -> None:
        scans = [path for name in sequences for path in sorted(folder.glob(f"sequences/{name}/velodyne/*.bin"))]
        if not scans:
            raise ValueError(f"{folder} has no sequences/NN/velodyne/*.bin for NN in {', '.join(sequences)}")
        self.files = [(scan, scan.parents[1] / "labels" / f"{scan.stem}.label") for scan in scans]
        for scan, labels in self.files:
            size, label_size = scan.stat().st_size, labels.stat().st_size
            points, rest = divmod(size, POINT_BYTES)
            if rest or not points:
                raise ValueError(f"{scan} is truncated: it has {size:,} bytes, and a point takes {POINT_BYTES}")
            if label_size != points * LABEL_BYTES:
                raise ValueError(
                    f"{labels} does not match its scan: it has {label_size:,} bytes, "
                    f"and {points:,} points need {points * LABEL_BYTES:,}"
                )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Scan:
        scan, labels = self.files[index]
        points = read_points(scan, columns=4)
        if not np.isfinite(points).all():
            raise ValueError(f"{scan} holds a value that is not finite")
        return Scan(torch.from_numpy(points), _classes(np.fromfile(labels, "<u4"), labels))


def splits(folder: Path | None) -> tuple[SemanticKitti, SemanticKitti] | tuple[Streets, Streets]:
    """The scans to train on, and those to validate on."""
    if folder is None:
        return Streets(range(2, 18)), Streets(range(2))
    return SemanticKitti(folder, TRAINING_SEQUENCES), SemanticKitti(folder, VALIDATION_SEQUENCES)


@cache
def _street(seed: int) -> Scan:
    points, labels = labelled_street_scan(seed)
    return Scan(torch.from_numpy(points), _classes(labels, "a generated street"))


def _classes(labels: NDArray[np.uint32], source: object) -> Tensor:
    ids = labels & 0xFFFF  # the high bits number the instances
    classes = CLASS_OF_ID[ids]
    if classes.min() == UNKNOWN:
        raise ValueError(f"{source} holds the id {ids[classes.argmin()]}, which SemanticKITTI does not have")
    return torch.from_numpy(classes)
