"""Times MinkUNet-18 written with this library's API, with MinkowskiEngine's and with TorchSparse's.

The last two are the distributions under compat/. All three get the same voxels and build every rulebook in every call.
They take turns, and each figure is the median of synchronized calls.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import MinkowskiEngine as ME
import spconv.pytorch
import torchsparse
import torchsparse.nn as spnn
from cases import DTYPES, TRAINING_BATCH
from scenes import SEMANTIC_KITTI, Batch
from spconv._demo.clock import device_name, milliseconds
from spconv._demo.scan import read_scan
from spconv._demo.street import street_scan
from spconv.models import MinkUNet

WIDTHS, UP_WIDTHS = (32, 32, 64, 128, 256), (256, 128, 96, 96)


class Minkowski:
    @staticmethod
    def layers(c_in: int, c_out: int, size: int, stride: int = 1, transposed: bool = False) -> list[nn.Module]:
        kind = ME.MinkowskiConvolutionTranspose if transposed else ME.MinkowskiConvolution
        return [kind(c_in, c_out, size, stride, dimension=3), ME.MinkowskiBatchNorm(c_out, eps=1e-3)]

    @staticmethod
    def input(batch: Batch) -> Callable[[], Any]:
        return lambda: ME.SparseTensor(batch.features, batch.indices.clone())

    relu, cat = ME.MinkowskiReLU, staticmethod(ME.cat)


class TorchSparse:
    @staticmethod
    def layers(c_in: int, c_out: int, size: int, stride: int = 1, transposed: bool = False) -> list[nn.Module]:
        return [spnn.Conv3d(c_in, c_out, size, stride, transposed=transposed), spnn.BatchNorm(c_out, eps=1e-3)]

    @staticmethod
    def input(batch: Batch) -> Callable[[], Any]:
        coords = batch.indices.roll(-1, 1)
        return lambda: torchsparse.SparseTensor(batch.features, coords.clone())

    relu, cat = spnn.ReLU, staticmethod(torchsparse.cat)


def plain(api: Any, *sizes: Any) -> nn.Module:
    return nn.Sequential(*api.layers(*sizes), api.relu(True))


class Residual(nn.Module):
    def __init__(self, api: Any, c_in: int, c_out: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*api.layers(c_in, c_out, 3), api.relu(True), *api.layers(c_out, c_out, 3))
        self.shortcut = None if c_in == c_out else plain(api, c_in, c_out, 1)
        self.relu = api.relu(True)

    def forward(self, x: Any) -> Any:
        y = self.branch(x)
        y += x if self.shortcut is None else self.shortcut(x)
        return self.relu(y)


class UNet(nn.Module):
    """`spconv.models.MinkUNet`, layer for layer."""

    def __init__(self, api: Any, widths: tuple[int, ...] = WIDTHS, up_widths: tuple[int, ...] = UP_WIDTHS) -> None:
        super().__init__()

        def two(c_in: int, c_out: int) -> list[nn.Module]:
            return [Residual(api, c_in, c_out), Residual(api, c_out, c_out)]

        self.cat = api.cat
        self.stem = nn.Sequential(plain(api, 4, widths[0], 3), plain(api, widths[0], widths[0], 3))
        self.downs = nn.ModuleList(nn.Sequential(plain(api, a, a, 2, 2), *two(a, b)) for a, b in pairwise(widths))
        self.ups = nn.ModuleList(plain(api, a, b, 2, 2, True) for a, b in pairwise([widths[-1], *up_widths]))
        skips = zip(up_widths, widths[-2::-1], strict=True)
        self.merges = nn.ModuleList(nn.Sequential(*two(width + skip, width)) for width, skip in skips)

    def forward(self, x: Any) -> Any:
        y, skips = self.stem(x), []
        for down in self.downs:
            skips.append(y)
            y = down(y)
        for up, merge in zip(self.ups, self.merges, strict=True):
            y = merge(self.cat([up(y), skips.pop()]))
        return y


def forward_of(api: Any, batch: Batch) -> tuple[nn.Module, Callable[[], Tensor]]:
    """With None for this library's API."""
    with batch.features.device:
        model = MinkUNet(4, WIDTHS, UP_WIDTHS) if api is None else UNet(api)
    if api is None:
        return model, lambda: model(batch.tensor(spconv.pytorch)).features
    make_input = api.input(batch)
    return model, lambda: model(make_input()).F


def infer(api: Any, batch: Batch, dtype: torch.dtype) -> Callable[[], object]:
    model, forward = forward_of(api, batch)
    for norm in model.to(dtype).modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.momentum = 1  # the initial statistics let activations fade to zeros, which cost less power
    call = torch.no_grad()(forward)
    call()
    model.eval()
    return call


def train(api: Any, batch: Batch, dtype: torch.dtype) -> Callable[[], object]:
    model, forward = forward_of(api, batch)
    cast = torch.autocast(batch.features.device.type, dtype, enabled=dtype != torch.float32)(forward)
    gradient, weights = torch.randn_like(cast()) / 128, list(model.parameters())
    return lambda: torch.autograd.grad(cast(), weights, gradient)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a file of points; by default a generated street")
    parser.add_argument("--calls", type=int, default=30, help="of each network, in each case (default: 30)")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    args = parser.parse_args(argv)
    device = torch.device(args.device)
    points = torch.from_numpy(read_scan(args.scan) if args.scan else street_scan()).to(device)
    print(f"{device_name(device)}, PyTorch {torch.__version__}, {len(points):,} points; times in ms")
    print(f"{'case':18}{'voxels':>9}{'spconv':>9}{'MinkowskiEngine':>18}{'torchsparse':>18}")
    for mode, samples in (infer, 1), (train, TRAINING_BATCH):
        for precision in "fp16", "fp32":
            torch.manual_seed(0)
            dtype = DTYPES[precision]
            batch = SEMANTIC_KITTI.batch(points, samples, 4, dtype if mode is infer else torch.float32)
            calls = [mode(api, batch, dtype) for api in (None, Minkowski, TorchSparse)]
            turns = [[milliseconds(call, device) for call in calls] for _ in range(args.calls)]
            ours, *others = (statistics.median(times) for times in zip(*turns, strict=True))
            columns = "".join(f"{time:11.2f} {time / ours - 1:+6.1%}" for time in others)
            print(f"{f'unet/{mode.__name__}/{precision}':18}{len(batch.indices):9,}{ours:9.2f}{columns}", flush=True)


if __name__ == "__main__":
    main()
