"""What a run shows at its end: scores, and a picture."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from scans import CLASSES, UNLABELLED, Scan

SHOWN = 40.0  # metres to each side


def confusion(labels: Tensor, predicted: Tensor) -> Tensor:
    """The count of labelled points for each true class (a row) and predicted class (a column)."""
    pairs = (labels * len(CLASSES) + predicted)[labels != UNLABELLED]
    return torch.bincount(pairs, minlength=len(CLASSES) ** 2).view(len(CLASSES), -1)


def scores(counts: Tensor) -> str:
    """A class that no point truly has gets no IoU, and stays out of the mean."""
    right, true, predicted = counts.diagonal().double(), counts.sum(1), counts.sum(0)
    iou = right / (true + predicted - right)
    lines = [f"{'Class':14}{'Points':>13}{'IoU':>8}"]
    for name, points, share in zip(CLASSES, true.tolist(), iou.tolist(), strict=True):
        lines.append(f"{name:14}{points:13,}{f'{share:.1%}' if points else '-':>8}")
    lines.append(f"Mean IoU: {iou[true > 0].mean():.1%} over the {(true > 0).sum()} classes present")
    lines.append(f"Accuracy: {right.sum() / true.sum():.1%} of {int(true.sum()):,} labelled points")
    return "\n".join(lines)


def save_picture(scan: Scan, predicted: Tensor, path: Path) -> None:
    """The scan from above, twice. Higher points are drawn over lower ones."""
    order = scan.points[:, 2].argsort().numpy()
    x, y = scan.points.numpy()[order, :2].T
    colours = np.vstack([colormaps["tab20"](np.arange(len(CLASSES))), [0.2, 0.2, 0.2, 1]])  # UNLABELLED picks the last
    figure = Figure(figsize=(16, 8.8), layout="constrained")
    for axes, title, classes in zip(
        figure.subplots(1, 2), ["Prediction", "Truth"], [predicted, scan.labels], strict=True
    ):
        axes.scatter(x, y, s=1, c=colours[classes.numpy()[order]], linewidths=0)
        axes.set(title=title, xlabel="x (m)", ylabel="y (m)", aspect="equal", facecolor="black")
        axes.set(xlim=(-SHOWN, SHOWN), ylim=(-SHOWN, SHOWN))
    names = [*CLASSES, "unlabelled"]
    legend = [Patch(color=tuple(colour), label=name) for name, colour in zip(names, colours, strict=True)]
    figure.legend(handles=legend, loc="outside lower center", ncols=10)
    figure.savefig(path, dpi=120)
