"""What the layers should compute, in plain PyTorch and twice over. Nothing here uses spconv.

`DenseConv` is PyTorch's dense convolution, read at the active sites. `Pairs` lists who feeds whom by sorting
coordinates; it scales to large inputs, and states the rule for duplicates.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch.nn import functional as F


@dataclass
class Sites:
    indices: torch.Tensor  # int32 [rows, 1 + ndim]
    shape: list[int]
    batch_size: int

    def __len__(self):
        return len(self.indices)

    def to(self, device):
        return Sites(self.indices.to(device), self.shape, self.batch_size)

    def scatter(self, features, fill=0.0):
        """[batch, channels, *shape]. The sites must be distinct."""
        dense = features.new_full((self.batch_size, *self.shape, features.shape[1]), fill)
        return dense.index_put(self.indices.long().unbind(1), features).movedim(-1, 1)

    def gather(self, dense):
        return dense.movedim(1, -1)[self.indices.long().unbind(1)]


@dataclass
class Geometry:
    kind: str  # subm, regular, transposed or inverse; an inverse has the sizes of the regular layer that it undoes
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]

    @staticmethod
    def of(kind, kernel=3, stride=1, padding=0, dilation=1, output_padding=0, ndim=3):
        sizes = kernel, stride, padding, dilation, output_padding
        return Geometry(kind, *([size] * ndim if isinstance(size, int) else list(size) for size in sizes))

    def slid_shape(self, shape):
        """The shape on the far side of the window."""
        axes = zip(shape, self.kernel, self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        if self.kind == "subm":
            return shape
        if self.kind == "transposed":
            return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, _, extra in axes]
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes]


def _dense(x, weight, stride, dilation, transposed):
    """An unpadded convolution with a [out, *kernel, in] weight. PyTorch lacks 4-D, which is a sum of 3-D ones."""
    ndim = len(stride)
    if ndim < 4 and transposed:
        return getattr(F, f"conv_transpose{ndim}d")(x, weight.movedim(-1, 0), stride=stride, dilation=dilation)
    if ndim < 4:
        return getattr(F, f"conv{ndim}d")(x, weight.movedim(-1, 1), stride=stride, dilation=dilation)
    reach = dilation[0] * (weight.shape[1] - 1) + 1
    size = (x.shape[2] - 1) * stride[0] + reach if transposed else (x.shape[2] - reach) // stride[0] + 1
    total = 0
    for tap, part in enumerate(weight.unbind(1)):
        y = _dense(x.transpose(1, 2).flatten(0, 1), part, stride[1:], dilation[1:], transposed)
        y = y.unflatten(0, (len(x), -1)).transpose(1, 2)
        places = torch.arange(x.shape[2] if transposed else size) * stride[0] + tap * dilation[0]
        if transposed:
            total = total + y.new_zeros(*y.shape[:2], size, *y.shape[3:]).index_add(2, places, y)
        else:
            total = total + y.index_select(2, places)
    return total


def _window(x, starts, sizes):
    """x[..., start : start + size] on each spatial axis, with zeros where that is outside x."""
    margin = max(*map(abs, starts), *(a + b - n for a, b, n in zip(starts, sizes, x.shape[2:], strict=True)))
    x = F.pad(x, [margin] * 2 * len(sizes))
    return x[(..., *(slice(margin + a, margin + a + b) for a, b in zip(starts, sizes, strict=True)))]


def _dense_layer(x, weight, g, transposed, shape):
    if transposed:
        return _window(_dense(x, weight, g.stride, g.dilation, True), g.padding, shape)
    stride, padding = g.stride, g.padding
    if g.kind == "subm":
        stride, padding = [1] * len(shape), [d * (k // 2) for k, d in zip(g.kernel, g.dilation, strict=True)]
    x = F.pad(x, [p for p in reversed(padding) for _ in range(2)])
    return _window(_dense(x, weight, stride, g.dilation, False), [0] * len(shape), shape)


class DenseConv:
    """On the CPU, for distinct sites. An inverse convolution ends on the given sites; the other kinds start there."""

    def __init__(self, geometry, sites):
        self.geometry = geometry
        self.input = self.output = sites = sites.to("cpu")
        if geometry.kind != "subm":
            shape = geometry.slid_shape(sites.shape)
            # In fp64, like the values: PyTorch's fp32 convolution misses outputs of odd geometries on some CPUs.
            active = sites.scatter(torch.ones(len(sites), 1, dtype=torch.float64))
            ones = active.new_ones(1, *geometry.kernel, 1)
            reached = _dense_layer(active, ones, geometry, geometry.kind == "transposed", shape)
            self.output = Sites((reached[:, 0] > 0.5).nonzero().int(), shape, sites.batch_size)
        if geometry.kind == "inverse":
            self.input, self.output = self.output, self.input

    def convolve(self, features, weight):
        transposed = self.geometry.kind in ("transposed", "inverse")
        x = self.input.scatter(features.cpu())
        y = _dense_layer(x, weight.cpu(), self.geometry, transposed, self.output.shape)
        return self.output.gather(y).to(features.device)


def _cells(indices, shape):
    cells = indices[:, 0].long()
    for axis, size in enumerate(shape, 1):
        cells = cells * size + indices[:, axis]
    return cells


def indices_of(cells, shape):
    columns = []
    for size in reversed(shape):
        columns.append(cells % size)
        cells = cells // size
    return torch.stack([cells, *reversed(columns)], 1).int()


class Pairs:
    """Like DenseConv, on the sites' device. `taps` holds (input rows, output rows) for each tap."""

    def __init__(self, geometry, sites):
        self.geometry = geometry
        self.input = self.output = sites
        cells, order = _cells(sites.indices, sites.shape).sort(stable=True)
        is_first = torch.ones_like(cells, dtype=torch.bool)
        is_first[1:] = cells[1:] != cells[:-1]
        self._cells, self._first_rows = cells[is_first], order[is_first]
        positions = list(itertools.product(*map(range, geometry.kernel)))
        if geometry.kind == "subm":
            self.taps = [self._neighbours(position) for position in positions]
            return
        shape = geometry.slid_shape(sites.shape)
        reached = [self._reached(position, shape) for position in positions]
        new = torch.cat([cells for _, cells in reached]).unique()
        self.taps = [(rows, torch.searchsorted(new, cells)) for rows, cells in reached]
        self.output = Sites(indices_of(new, shape), shape, sites.batch_size)
        if geometry.kind == "inverse":
            self.input, self.output, self.taps = self.output, self.input, [pair[::-1] for pair in self.taps]

    def _neighbours(self, position):
        g, indices = self.geometry, self.input.indices.long()
        offset = [(r - k // 2) * d for r, k, d in zip(position, g.kernel, g.dilation, strict=True)]
        rows = torch.arange(len(indices), device=indices.device)
        if not any(offset) or not len(rows):
            return rows, rows
        wanted = indices + indices.new_tensor([0, *offset])
        inside = ((wanted[:, 1:] >= 0) & (wanted[:, 1:] < indices.new_tensor(self.input.shape))).all(1)
        cells = _cells(wanted, self.input.shape)
        at = torch.searchsorted(self._cells, cells).clamp(max=len(self._cells) - 1)
        rows = rows[inside & (self._cells[at] == cells)]
        return self._first_rows[at[rows]], rows

    def _reached(self, position, shape):
        g, indices = self.geometry, self.input.indices.long()[self._first_rows]
        offset = indices.new_tensor([r * d - p for r, d, p in zip(position, g.dilation, g.padding, strict=True)])
        stride, place = indices.new_tensor(g.stride), indices[:, 1:]
        if g.kind == "transposed":
            target, on_grid = place * stride + offset, True
        else:
            target, on_grid = (place - offset) // stride, (place - offset) % stride == 0
        kept = ((target >= 0) & (target < indices.new_tensor(shape)) & on_grid).all(1).nonzero()[:, 0]
        return self._first_rows[kept], _cells(torch.cat([indices[:, :1], target], 1)[kept], shape)

    def convolve(self, features, weight):
        out = features.new_zeros(len(self.output), len(weight))
        for (sources, rows), matrix in zip(self.taps, weight.flatten(1, -2).unbind(1), strict=True):
            out = out.index_add(0, rows, features.index_select(0, sources) @ matrix.t())
        return out

    def table(self):
        table = self.output.indices.new_full((len(self.taps), len(self.output)), -1)
        for line, (sources, rows) in zip(table, self.taps, strict=True):
            line[rows] = sources.int()
        return table

    def _windows(self, features, fill):
        """[taps, output rows, channels]."""
        return torch.cat([features, features.new_full((1, features.shape[1]), fill)])[self.table().long()]

    def average(self, features):
        return self._windows(features, 0).sum(0) / (self.table() >= 0).sum(0)[:, None]

    def maximum(self, features, floor_at_zero=True):
        """Every input that equals the maximum gets the whole gradient."""
        top = self._windows(features.detach(), -math.inf).amax(0)
        top = top.clamp(min=0) if floor_at_zero else top
        winners = self._windows(features.detach(), math.nan) == top
        return top + (self._windows(features - features.detach(), 0) * winners).sum(0)
