"""What is timed. Every case but the single layers builds all its rulebooks in every call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn

import networks
from networks import Network
from scenes import COARSE, CUBIC, KITTI, SEMANTIC_KITTI, WAYMO, Batch, Grid, Sphere
from spconv._demo.voxels import Voxelizer
from spconv.pytorch.utils import gather_features_by_pc_voxel_id

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
BACKBONES = {
    "second": (networks.second, KITTI),
    "centerpoint": (networks.centerpoint, WAYMO),
    "unet": (networks.unet, SEMANTIC_KITTI),
}
# Width, kernel and groups.
LAYERS = [(width, 3, 1) for width in (16, 32, 64, 96, 128, 256, 384)] + [(16, 5, 1), (32, 5, 1), (64, 5, 1), (32, 7, 1)]
DEPTHWISE_LAYERS = [(64, 3, 64), (256, 3, 256), (64, 5, 64), (64, 7, 64)]
GROUPED_LAYERS = [(64, 3, 16), (64, 3, 8), (64, 3, 2), (64, 5, 8), (256, 3, 32)]
GATHER_SCATTER_WIDTHS = [32, 128]
SPHERES = [(16, 512), (32, 256), (32, 1024), (64, 1024)]  # side and width
TOOLBOX = ["tensor_from_points", "nearest", "trilinear", "points_to_voxels", "prune", "union", "max_unpool"]
TOOLBOX += ["instance_norm", "global_avg", "global_max"]
DOPS_VOXELS = (0.1, 0.1, 128)
TRAINING_BATCH = 4
ROOM = 1.2  # a captured model's max_voxels and max_points, over the scan's own

Form = Literal["eager", "fused", "compiled"]


@dataclass(frozen=True)
class Job:
    call: Callable[[], object]
    voxels: int
    # The time of a synchronized call; that of calls back to back; or on a GPU the sum of a call's kernels.
    clock: Literal["wall", "queued", "kernels"] = "wall"


def _calibrated(api: ModuleType, network: Network, batch: Batch) -> nn.Module:
    """In eval(), with the batch's statistics: the initial ones let activations fade to zeros, which cost less power."""
    with batch.features.device:
        model = network(api).to(batch.features.dtype)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.momentum = 1
    model.requires_grad_(False)(batch.tensor(api))
    return model.eval()


def _in_form(api: ModuleType, model: nn.Module, form: Form) -> Callable[..., Any]:
    if form == "compiled":
        torch.compiler.reset()  # earlier cases would count towards its limit of recompilations
        return torch.compile(model, fullgraph=True, dynamic=True)
    return api.fuse(model, training=model.training) if form == "fused" else model


def _training(api: ModuleType, network: Network, batch: Batch, dtype: torch.dtype, form: Form = "eager") -> Job:
    """Forward and backward, with fp32 weights and autocast for the 16-bit types."""
    with batch.features.device:
        model = network(api)
    run = _in_form(api, model, form)

    def forward() -> Tensor:
        with torch.autocast(batch.features.device.type, dtype, enabled=dtype != torch.float32):
            out = run(batch.tensor(api))
        return out if isinstance(out, Tensor) else out.features

    gradient, weights = torch.randn_like(forward()) / 128, list(model.parameters())
    return Job(lambda: torch.autograd.grad(forward(), weights, gradient), len(batch.indices))


def infer(
    network: Network, grid: Grid, api: ModuleType, points: Tensor, dtype: torch.dtype, form: Form = "eager"
) -> Job:
    batch = grid.batch(points, 1, 4, dtype)
    model = _in_form(api, _calibrated(api, network, batch), form)
    return Job(torch.no_grad()(lambda: model(batch.tensor(api))), len(batch.indices))


def train(
    network: Network, grid: Grid, api: ModuleType, points: Tensor, dtype: torch.dtype, form: Form = "eager"
) -> Job:
    return _training(api, network, grid.batch(points, TRAINING_BATCH, 4, torch.float32), dtype, form)


def captured(
    network: Network, grid: Grid, api: ModuleType, points: Tensor, dtype: torch.dtype, from_points: bool = False
) -> Job:
    """Fused and captured. The copies into and out of the graph are included."""
    batch = grid.batch(points, 1, 4, dtype)
    model, room = api.fuse(_calibrated(api, network, batch)), math.ceil(ROOM * len(batch.indices))
    if not from_points:
        x = batch.tensor(api)
        return Job(partial(api.capture(model, x, room), x), len(batch.indices))
    voxelize = api.Voxelize(grid.voxel, grid.bounds, max_num_points_per_voxel=5).to(points.device, dtype)
    shuffled = points[torch.randperm(len(points))]
    whole = api.capture(api.SparseSequential(voxelize, model), shuffled, room, max_points=math.ceil(ROOM * len(points)))
    return Job(partial(whole, shuffled), len(batch.indices))


def captured_int8(network: Network, grid: Grid, api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """Calibrated on the scan itself. The input, the result and the layers that are not int8 have `dtype`."""
    batch = grid.batch(points, 1, 4, dtype)
    x = batch.tensor(api)
    model = api.to_int8(_calibrated(api, network, batch), [x])
    return Job(partial(api.capture(model, x, math.ceil(ROOM * len(batch.indices))), x), len(batch.indices))


def points_to_features(api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """From points on the device to 32 features for each point. A peer gets this library's voxelizer."""
    voxelizer = Voxelizer(*DOPS_VOXELS, points.device)
    example, sites, _ = voxelizer(points)
    model = _calibrated(api, networks.dops, Batch(example.to(dtype), sites, voxelizer.shape, 1))

    @torch.no_grad()
    def call() -> Tensor:
        features, indices, rows = voxelizer(points)
        out = model(api.SparseConvTensor(features.to(dtype), indices, voxelizer.shape, 1))
        return gather_features_by_pc_voxel_id(out.features, rows)

    return Job(call, len(sites))


def dense(api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    batch = COARSE.batch(points, TRAINING_BATCH, 64, dtype)
    x = batch.tensor(api)
    return Job(lambda: x.dense().contiguous(), len(batch.indices))


def layer(
    scene: Grid | Sphere,
    sizes: tuple[int, int, int],
    backward: bool,
    api: ModuleType,
    points: Tensor,
    dtype: torch.dtype,
    gather_scatter: bool = False,
) -> Job:
    """One submanifold layer with its rulebook ready, on a training batch of scans or on one sphere."""
    width, kernel, groups = sizes
    batch = scene.batch(points, TRAINING_BATCH if isinstance(scene, Grid) else 1, width, dtype)
    options = {"algo": api.ConvAlgo.GatherScatter} if gather_scatter else {}
    with points.device:
        conv = api.SubMConv3d(width, width, kernel, groups=groups, bias=False, indice_key="ready", **options).to(dtype)
    features, gradient = batch.features.requires_grad_(backward), torch.randn_like(batch.features)
    conv.requires_grad_(backward)
    x = conv(batch.tensor(api)).replace_feature(features)

    def call() -> object:
        out = conv(x).features
        return torch.autograd.grad(out, [features, conv.weight], gradient) if backward else out

    return Job(call, len(features), "kernels")


def scaling(voxels: int, api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """A training step on one sample, made of copies of the scan side by side."""
    tile = WAYMO.batch(points, 1, 4, torch.float32)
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
    return Job(lambda: conv(x), len(indices), "queued")


def toolbox(name: str, api: ModuleType, points: Tensor, dtype: torch.dtype) -> Job:
    """One operation on a training batch: copies of the scan a metre apart, with 64 channels, in cells of 0.1 m."""
    utils, clouds = api.utils, [points[:, :3] + sample for sample in range(TRAINING_BATCH)]
    features = [torch.randn(len(points), 64, device=points.device).to(dtype)] * TRAINING_BATCH
    from_points = partial(utils.tensor_from_points, clouds, features, quantization_size=0.1)
    x, placement = from_points()
    mask = torch.rand(len(x.features), device=points.device) < 0.5
    pooled = api.SparseMaxPool3d(2, indice_key="pool")(x)
    calls = {
        "tensor_from_points": from_points,
        "nearest": partial(utils.voxels_to_points, x, placement.positions),
        "trilinear": partial(utils.voxels_to_points, x, placement.positions, mode="trilinear"),
        "points_to_voxels": partial(utils.points_to_voxels, x, placement.positions, torch.cat(features)),
        "prune": partial(api.prune, x, mask),
        "union": partial(api.union, api.prune(x, mask), x),
        "max_unpool": partial(api.SparseMaxUnpool3d(2, "pool"), pooled),
        "instance_norm": partial(api.SparseInstanceNorm(64), x),
        "global_avg": partial(api.SparseGlobalAvgPool(), x),
        "global_max": partial(api.SparseGlobalMaxPool(), x),
    }
    return Job(calls[name], len(x.features))


Maker = Callable[[ModuleType, Tensor, torch.dtype], Job]


def _makers() -> Iterator[tuple[str, Maker]]:
    for name, backbone in BACKBONES.items():
        yield f"{name}/infer", partial(infer, *backbone)
        yield f"{name}/train", partial(train, *backbone)
        yield f"{name}/infer-fused", partial(infer, *backbone, form="fused")
        yield f"{name}/train-fused", partial(train, *backbone, form="fused")
        yield f"{name}/captured", partial(captured, *backbone)
        yield f"{name}/captured-from-points", partial(captured, *backbone, from_points=True)
        yield f"{name}/captured-int8", partial(captured_int8, *backbone)
    yield "centerpoint/infer-compiled", partial(infer, *BACKBONES["centerpoint"], form="compiled")
    yield "centerpoint/train-compiled", partial(train, *BACKBONES["centerpoint"], form="compiled")
    yield "encoder/infer", partial(infer, networks.encoder, CUBIC)
    yield "encoder/train", partial(train, networks.encoder, CUBIC)
    yield "dops/infer", points_to_features
    yield "stem/infer", partial(infer, networks.stem, CUBIC)
    yield "strided-stem/infer", partial(infer, networks.strided_stem, CUBIC)
    yield "dense/forward", dense
    yield "tiny/forward", tiny
    for millions in 1, 2, 5, 10:
        yield f"hourglass-{millions}M/train", partial(scaling, millions * 10**6)
    for name in TOOLBOX:
        yield f"toolbox/{name}", partial(toolbox, name)

    # Last, since the profiler that times their kernels slows every later launch.
    layers: dict[str, tuple[Grid | Sphere, tuple[int, int, int]]] = {}
    for width, kernel, groups in LAYERS + DEPTHWISE_LAYERS + GROUPED_LAYERS:
        layers[f"subm{width}-k{kernel}" + (f"-g{groups}" if groups > 1 else "")] = WAYMO, (width, kernel, groups)
    for side, width in SPHERES:
        layers[f"sphere{side}-{width}"] = Sphere(side), (width, 3, 1)
    for name, arguments in layers.items():
        yield f"{name}/forward", partial(layer, *arguments, False)
        yield f"{name}/forward+backward", partial(layer, *arguments, True)
    for width in GATHER_SCATTER_WIDTHS:
        for mode, backward in ("forward", False), ("forward+backward", True):
            yield f"subm{width}-k3-cublas/{mode}", partial(layer, WAYMO, (width, 3, 1), backward, gather_scatter=True)


def all_cases() -> list[tuple[str, str, Maker]]:
    """The name, the precision, and what makes the job."""
    return [(name, precision, maker) for name, maker in _makers() for precision in DTYPES]
