"""What is timed. Every case but the single layers builds all its rulebooks in every call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import networks
from networks import Network
from spconv._demo.voxels import VOXELS, Voxelizer
from spconv.pytorch.utils import gather_features_by_pc_voxel_id

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
NETWORKS = {
    "second": (networks.second, VOXELS),
    "centerpoint": (networks.centerpoint, VOXELS),
    "unet": (networks.unet, (0.05, 0.05, 256)),
}
LAYERS = [(3, width) for width in (16, 32, 48, 64, 96, 128, 256, 384)] + [(5, width) for width in (16, 32, 64)]
DEPTHWISE_LAYERS = [(3, 64, 64), (3, 256, 256), (5, 64, 64), (7, 64, 64)]
GROUPED_LAYERS = [*DEPTHWISE_LAYERS, (3, 64, 16), (3, 64, 8), (3, 64, 2), (5, 64, 8), (3, 256, 32)]
DOPS_VOXELS = (0.1, 0.1, 128)
TRAINING_BATCH = 4


@dataclass(frozen=True)
class Job:
    call: Callable[[], object]
    voxels: int
    queued: bool = False  # timed back to back, so that the host's share is hidden


@dataclass(frozen=True)
class Batch:
    features: Tensor
    indices: Tensor
    shape: list[int]
    size: int

    def tensor(self, api: ModuleType) -> Any:
        """With a copy of the indices, so that no library can recognise them from an earlier call."""
        return api.SparseConvTensor(self.features, self.indices.clone(), self.shape, self.size)


def _batch(points: Tensor, voxels: tuple[float, float, int], size: int, dtype: torch.dtype) -> Batch:
    """Up to four mirror images of the scan, with their points shuffled as a training loader does."""
    voxelizer = Voxelizer(*voxels, points.device)
    features, indices = [], []
    for sample, (x, y) in enumerate([(1, 1), (1, -1), (-1, 1), (-1, -1)][:size]):
        shuffled = points[torch.randperm(len(points))]
        sample_features, sample_indices, _ = voxelizer(shuffled * points.new_tensor([x, y, 1, 1]))
        sample_indices[:, 0] = sample
        features.append(sample_features)
        indices.append(sample_indices)
    return Batch(torch.cat(features).to(dtype), torch.cat(indices), voxelizer.shape, size)


def _calibrated(api: ModuleType, network: Network, batch: Batch) -> nn.Module:
    """In eval(), with the batch's statistics: the initial ones let activations fade to zeros, which cost less power."""
    with batch.features.device:
        model = network(api).to(batch.features.dtype)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.momentum = 1
    model.requires_grad_(False)(batch.tensor(api))
    return model.eval()


def _training(api: ModuleType, network: Network, batch: Batch, dtype: torch.dtype) -> Job:
    """Forward and backward, with fp32 weights and autocast for the 16-bit types."""
    with batch.features.device:
        model = network(api)

    def forward() -> Tensor:
        with torch.autocast(batch.features.device.type, dtype, enabled=dtype != torch.float32):
            out = model(batch.tensor(api))
        return out if isinstance(out, Tensor) else out.features

    gradient, weights = torch.randn_like(forward()) / 128, list(model.parameters())
    return Job(lambda: torch.autograd.grad(forward(), weights, gradient), len(batch.indices))


def infer(
    network: Network, voxels: tuple[float, float, int], api: ModuleType, points: Tensor, dtype: torch.dtype
) -> Job:
    batch = _batch(points, voxels, 1, dtype)
    model = _calibrated(api, network, batch)
    return Job(torch.no_grad()(lambda: model(batch.tensor(api))), len(batch.indices))


def train(
    network: Network, voxels: tuple[float, float, int], api: ModuleType, points: Tensor, dtype: torch.dtype
) -> Job:
    return _training(api, network, _batch(points, voxels, TRAINING_BATCH, torch.float32), dtype)


def points_to_features(api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """From points on the device to 32 features for each point. A peer gets this library's voxelizer."""
    voxelizer, batch = Voxelizer(*DOPS_VOXELS, points.device), _batch(points, DOPS_VOXELS, 1, dtype)
    model = _calibrated(api, networks.dops, batch)

    @torch.no_grad()
    def call() -> Tensor:
        features, indices, rows = voxelizer(points)
        out = model(api.SparseConvTensor(features.to(dtype), indices, voxelizer.shape, 1))
        return gather_features_by_pc_voxel_id(out.features, rows)

    return Job(call, len(batch.indices))


def layer(
    kernel: int, width: int, groups: int, backward: bool, api: ModuleType, points: Tensor, dtype: torch.dtype
) -> Job:
    """One submanifold layer on the training batch, with its rulebook ready."""
    batch = _batch(points, VOXELS, TRAINING_BATCH, dtype)
    with points.device:
        conv = api.SubMConv3d(width, width, kernel, groups=groups, bias=False, indice_key="ready").to(dtype)
        features, gradient = torch.randn(2, len(batch.indices), width, dtype=dtype)
    features = features.detach().requires_grad_(backward)
    conv.requires_grad_(backward)
    x = conv(batch.tensor(api).replace_feature(features)).replace_feature(features)

    def call() -> object:
        out = conv(x).features
        return torch.autograd.grad(out, [features, conv.weight], gradient) if backward else out

    return Job(call, len(features), queued=True)


def scaling(voxels: int, api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """A training step on one sample, made of copies of the scan side by side."""
    tile = _batch(points, VOXELS, 1, torch.float32)
    position = torch.arange(voxels, device=points.device)
    copy, row = position // len(tile.indices), position % len(tile.indices)
    indices = tile.indices[row]
    indices[:, 3] += copy * tile.shape[2]
    shape = [*tile.shape[:2], tile.shape[2] * (int(copy[-1]) + 1)]
    return _training(api, networks.hourglass, Batch(tile.features[row], indices, shape, 1), dtype)


def tiny(api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """The host's cost of a layer with its rulebook ready: 10 sites in a batch of 64 grids of 124 x 124."""
    with points.device:
        conv = api.SubMConv2d(16, 16, 3, indice_key="ready").to(dtype).requires_grad_(False)
        indices = torch.arange(10, dtype=torch.int32)[:, None].repeat(1, 3)
        x = conv(api.SparseConvTensor(torch.randn(10, 16, dtype=dtype), indices, [124, 124], 64))
    return Job(lambda: conv(x), len(indices), queued=True)


def all_cases() -> Iterator[tuple[str, str, Callable[[ModuleType, Tensor, torch.dtype], Job]]]:
    """The name, the precision, and what makes the job."""
    makers = {}
    for name, (network, voxels) in NETWORKS.items():
        makers[f"{name}/infer"] = partial(infer, network, voxels)
        makers[f"{name}/train"] = partial(train, network, voxels)
    makers["dops/infer"] = partial(points_to_features)
    for kernel, width, groups in [(*sizes, 1) for sizes in LAYERS] + GROUPED_LAYERS:
        name = f"subm{width}-k{kernel}" + (f"-g{groups}" if groups > 1 else "")
        makers[f"{name}/forward"] = partial(layer, kernel, width, groups, False)
        makers[f"{name}/forward+backward"] = partial(layer, kernel, width, groups, True)
    for name, maker in makers.items():
        for precision in DTYPES:
            yield name, precision, maker
    for millions in (1, 2, 5, 10):
        yield f"scaling/{millions}M", "fp16", partial(scaling, millions * 10**6)
    yield "tiny/forward", "fp16", tiny
