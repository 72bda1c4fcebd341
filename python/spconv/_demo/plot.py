"""A bird's-eye picture of the active sites at each level."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from spconv.pytorch import SparseConvTensor

SHOWN = 48.0  # metres to each side; farther out, a scan is nearly empty


def save_plot(levels: Sequence[SparseConvTensor], bounds: Sequence[float], title: str, path: Path) -> None:
    """`bounds` is the grid's lower corner, then its upper corner, in metres."""
    left, bottom, floor, right, top, ceiling = bounds
    figure = Figure(figsize=(16, 11.4), layout="constrained")
    figure.suptitle(f"Active sites of {title}, from above", fontsize=16)
    *panels, spare = figure.subplots(2, 3).flat
    for number, (level, axes) in enumerate(zip(levels, panels, strict=True)):
        layers, rows, columns = level.spatial_shape
        _, z, y, x = level.indices.cpu().numpy().T
        heights = np.full((rows, columns), np.nan)
        np.fmax.at(heights, (y, x), floor + (z + 0.5) / layers * (ceiling - floor))
        extent = (left, right, bottom, top)
        image = axes.imshow(
            heights, cmap="turbo", vmin=floor, vmax=ceiling, origin="lower", extent=extent, interpolation="nearest"
        )
        axes.set(xlim=(-SHOWN, SHOWN), ylim=(-SHOWN, SHOWN), xlabel="x (m)", ylabel="y (m)", facecolor="#101018")
        axes.set_title(f"level {number}: {len(z):,} voxels in {layers} x {rows} x {columns}")
    spare.set_axis_off()
    label = "z of the highest site (m)"
    figure.colorbar(image, spare.inset_axes((0.1, 0.5, 0.8, 0.04)), orientation="horizontal", label=label)
    figure.savefig(path, dpi=200)  # a pixel for each voxel of level 0
