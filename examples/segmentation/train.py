"""Trains a MinkUNet to label the points of LiDAR scans, then scores it. Run it with python, or with torchrun.

The same command, run again, resumes from the checkpoint in --out.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.amp.grad_scaler import GradScaler
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from tqdm import tqdm

import spconv.pytorch as sp
from checkpoints import is_finite, load_checkpoint, save_checkpoint
from report import confusion, save_picture, scores
from scans import CLASSES, UNLABELLED, Scan, SemanticKitti, Streets, splits
from spconv.models import MinkUNet
from voxels import augment, voxelize

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
RECIPE = ["steps", "batch_size", "width", "voxel_size", "learning_rate", "precision", "seed"]
LAST_STEPS = 50  # whose losses are averaged for the report
CALIBRATION_SCANS = 16

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets them


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="of SemanticKITTI, with sequences/ in it; without one, generated streets")
    add("--out", type=Path, default=Path("build/segmentation"), help="for checkpoint.pt and prediction.png")
    add("--steps", type=int, default=400, help="of the optimizer")
    add("--batch-size", type=int, default=4, help="scans in a step, for each process")
    add("--width", type=int, default=16, help="channels of the first level; 32 makes MinkUNet-18")
    add("--voxel-size", type=float, default=0.1, help="in metres")
    add("--learning-rate", type=float, default=5e-3, help="at its peak")
    add("--precision", choices=DTYPES, default="fp32", help="fp16 and bf16 use autocast")
    add("--int8", action="store_true", help="also score the model in int8, calibrated on training scans")
    add("--seed", type=int, default=0, help="of the weights, the order of scans and their augmentation")
    add("--save-every", type=int, default=200, help="steps between checkpoints")
    add("--workers", type=int, default=0, help="processes that read scans")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu", help="to run on")
    add("--backend", help="of torch.distributed, if not nccl on GPUs and gloo on the CPU; gloo can share a GPU")
    args = parser.parse_args()
    for name in "steps", "batch_size", "width", "voxel_size", "learning_rate", "save_every":
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive and finite")
    if min(args.seed, args.workers) < 0:
        parser.error("--seed and --workers must not be negative")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return args


def segmenter(width: int) -> nn.Module:
    unet = MinkUNet(4, [width * n for n in (1, 1, 2, 4, 8)], [width * n for n in (8, 4, 3, 3)])
    return sp.SparseSequential(unet, sp.SubMConv3d(unet.out_channels, len(CLASSES), 1))


def autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(args.device, DTYPES[args.precision], enabled=args.precision != "fp32")


def batches(scans: Dataset[Scan], start: int, args: argparse.Namespace) -> DataLoader[Scan]:
    """This process's scans from step `start` on. All epochs are one pass, so that workers start only once."""

    def order() -> Iterator[int]:
        sampler: DistributedSampler[int] = DistributedSampler(scans, WORLD_SIZE, RANK, seed=args.seed)
        for epoch in count():
            sampler.set_epoch(epoch)
            yield from sampler

    rest = islice(order(), start * args.batch_size, args.steps * args.batch_size)
    pin = args.device == "cuda"
    return DataLoader(scans, args.batch_size, sampler=rest, num_workers=args.workers, collate_fn=list, pin_memory=pin)


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Rises over the first tenth of the steps, and falls along a cosine."""
    done = (step + 0.5) / args.steps
    return float(args.learning_rate * min(10 * done, (1 + math.cos(math.pi * done)) / 2))


def point_loss(logits: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy of the labelled points, each judged by its row of `logits`; 0 if there are none."""
    # Counting each voxel's labels is cheaper than gathering logits for each point, and exact in any order.
    counts = torch.zeros(logits.shape, device=logits.device)
    counts.view(-1).index_add_(0, rows * len(CLASSES) + labels.clamp(min=0), (labels != UNLABELLED).float())
    return nn.functional.cross_entropy(logits.float(), counts, reduction="sum") / counts.sum().clamp(min=1)


def has_diverged(state: dict[str, Any], losses: Tensor) -> bool:
    """True if a weight or a statistic is not finite, or the latest losses are far above that of a blind guess."""
    return not (is_finite(state) and losses[-3:].mean() < 20 * math.log(len(CLASSES)))


def train(model: nn.Module, scans: SemanticKitti | Streets, device: torch.device, args: argparse.Namespace) -> Tensor:
    """Returns the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    recipe = {name: getattr(args, name) for name in RECIPE}
    recipe |= {"processes": WORLD_SIZE, "data": type(scans).__name__, "scans": len(scans)}
    path, start, losses = args.out / "checkpoint.pt", 0, torch.zeros(args.steps, device=device)
    if path.exists():
        start, losses = load_checkpoint(path, recipe, parts)
        losses = losses.to(device)
        show(f"Resuming from {path} after step {start}")
    wrapped = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model

    progress = tqdm(batches(scans, start, args), total=args.steps, initial=start, unit="step", disable=RANK > 0)
    for step, batch in enumerate(progress, start):
        rng = np.random.default_rng([args.seed, step, RANK])  # so a resumed run draws what an unbroken one would
        batch = [scan.to(device) for scan in batch]
        x, rows = voxelize([augment(scan.points, rng) for scan in batch], args.voxel_size)
        with autocast(args):
            logits = wrapped(x).features
        loss = point_loss(logits, rows, torch.cat([scan.labels for scan in batch]))

        optimizer.param_groups[0]["lr"] = learning_rate(step, args)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

        losses[step], done = loss.detach(), step + 1
        if done % 10 == 0:  # reading a loss waits for the device
            progress.set_postfix(loss=float(losses[done - 10 : done].mean()), refresh=False)
        if RANK == 0 and (done % args.save_every == 0 or done == args.steps):
            state = {name: part.state_dict() for name, part in parts.items()}
            if has_diverged(state, losses[:done]):
                kept = f"; {path} is left as it was" if path.exists() else ""
                raise ValueError(f"training has diverged by step {done}{kept}. Try a lower --learning-rate")
            save_checkpoint(state | {"recipe": recipe, "step": done, "losses": losses}, path)
    return losses


@torch.no_grad()
def predict(model: nn.Module, scan: Scan, args: argparse.Namespace) -> Tensor:
    """The class of each point: that of its voxel."""
    x, rows = voxelize([scan.points], args.voxel_size)
    with autocast(args):
        logits: Tensor = model(x).features
    return logits.argmax(1)[rows]


def evaluate(
    model: nn.Module, scans: SemanticKitti | Streets, device: torch.device, args: argparse.Namespace
) -> Tensor:
    """The confusion matrix of all the scans, which the processes share out."""
    counts = torch.zeros(len(CLASSES), len(CLASSES), dtype=torch.int64, device=device)
    for index in tqdm(range(RANK, len(scans), WORLD_SIZE), unit="scan", disable=RANK > 0):
        scan = scans[index].to(device)
        counts += confusion(scan.labels, predict(model, scan, args))
    if distributed.is_initialized():
        distributed.all_reduce(counts)
    return counts.cpu()


def in_int8(model: nn.Module, scans: SemanticKitti | Streets, device: torch.device, args: argparse.Namespace) -> Any:
    """Calibrated on scans from all over the set."""
    chosen = range(0, len(scans), math.ceil(len(scans) / CALIBRATION_SCANS))
    return sp.to_int8(model, (voxelize([scans[i].points.to(device)], args.voxel_size)[0] for i in chosen))


def show(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def run(args: argparse.Namespace) -> None:
    training, validation = splits(args.folder)
    args.out.mkdir(parents=True, exist_ok=True)
    device = torch.device(args.device)
    torch.manual_seed(args.seed)
    model = segmenter(args.width)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if distributed.is_torchelastic_launched():
        distributed.init_process_group(args.backend or {"cuda": "nccl", "cpu": "gloo"}[device.type])
        if device.type == "cuda":  # PyTorch's SyncBatchNorm refuses the CPU
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.to(device)

    source = args.folder or "generated streets"
    show(f"{source}: {len(training):,} scans to train on, {len(validation):,} to validate on")
    show(f"{sum(weight.numel() for weight in model.parameters()):,} weights, {args.precision}, {WORLD_SIZE} x {device}")
    losses = train(model, training, device, args)[-LAST_STEPS:]
    show(f"Loss: {losses.mean():.4f}, the mean of the last {len(losses)} steps")
    show(scores(evaluate(model.eval(), validation, device, args)))
    if args.int8:
        int8 = in_int8(model, training, device, args)
        show(f"\n{int8.int8_report()}")
        show(scores(evaluate(int8, validation, device, args)))
    if RANK == 0:
        scan, path = validation[0], args.out / "prediction.png"
        save_picture(scan, predict(model, scan.to(device), args).cpu(), path)
        show(f"Picture: {path}")
    if distributed.is_initialized():
        distributed.barrier()  # PyTorch 2.4 can hang if the group ends while it still holds a tensor
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {str(error).splitlines()[-1]}")  # one from a worker has its traceback in front
