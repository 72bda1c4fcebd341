"""Draws tutorial.svg from what the layers give."""

from pathlib import Path

import torch

import spconv.pytorch as sp

SIDE, GAP, TOP = 160, 30, 30


def panel(position: int, title: str, x: sp.SparseConvTensor, inputs: list[list[int]]) -> list[str]:
    left, cells = GAP // 2 + position * (SIDE + GAP), x.spatial_shape[0]
    size, active = SIDE // cells, x.indices[:, 1:].tolist()
    parts = [f'<text x="{left + SIDE // 2}" y="{TOP - 10}">{title}</text>']
    for row in range(cells):
        for column in range(cells):
            fill = "#7db3e0" if [row, column] in active else "#fff"
            place = f'x="{left + column * size}" y="{TOP + row * size}" width="{size}" height="{size}"'
            parts.append(f'<rect {place} fill="{fill}" stroke="#bbb"/>')
    parts += [f'<circle cx="{left + 20 * column + 10}" cy="{TOP + 20 * row + 10}" r="4"/>' for row, column in inputs]
    return [*parts, f'<text x="{left + SIDE // 2}" y="{TOP + SIDE + 20}">{len(active)} sites</text>']


def figure() -> str:
    inputs = [[1, 1], [2, 2], [2, 3], [3, 4], [6, 6]]
    x = sp.SparseConvTensor(torch.ones(5, 1), torch.tensor([[0, *site] for site in inputs]), [8, 8], 1)
    panels = {
        "Input": x,
        "SubMConv, kernel 3": sp.SubMConv2d(1, 1, 3)(x),
        "SparseConv, kernel 3": sp.SparseConv2d(1, 1, 3, padding=1)(x),
        "Kernel 2, stride 2": sp.SparseConv2d(1, 1, 2, 2)(x),
    }
    box = f'width="{len(panels) * (SIDE + GAP)}" height="{TOP + SIDE + GAP}"'
    style = 'font-family="sans-serif" font-size="14" text-anchor="middle"'
    parts = [part for i, (title, y) in enumerate(panels.items()) for part in panel(i, title, y, inputs)]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {box} {style}><rect {box} fill="#fff"/>'
    return head + "".join(parts) + "</svg>\n"


if __name__ == "__main__":
    Path(__file__).with_name("tutorial.svg").write_text(figure())
