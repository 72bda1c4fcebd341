"""Times the backbones on the CPU, in fp32 and on one scan, beside another release of spconv.

Both are called `spconv`, so each gets a process of its own, and they take turns. A time is the median of the rounds.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from scenes import KITTI, SEMANTIC_KITTI, WAYMO, Batch

NETWORKS = {"second": KITTI, "centerpoint": WAYMO, "unet": SEMANTIC_KITTI}

_call: Callable[[], None]  # in a worker


def start(folder: Path | None, own_package: str, threads: int) -> None:
    torch.set_num_threads(threads)
    if folder is not None:
        sys.path.insert(0, str(folder))
        importlib.import_module("spconv").__path__.append(own_package)  # for the networks, which are in spconv.models
        # spconv 2.3.8 asks for the stream in backward, even on the CPU.
        torch.cuda.current_stream = lambda *_: SimpleNamespace(cuda_stream=0)


def step(api: Any, model: torch.nn.Module, batch: Batch) -> None:
    with torch.set_grad_enabled(model.training):
        out = model(batch.tensor(api))
    if model.training:
        (out if isinstance(out, torch.Tensor) else out.features).square().sum().backward()


def prepare(network: str, batch: Batch, backward: bool) -> None:
    global _call
    torch.manual_seed(0)
    api = importlib.import_module("spconv.pytorch")
    _call = partial(step, api, getattr(importlib.import_module("networks"), network)(api).train(backward), batch)
    _call()


def seconds() -> float:
    before = time.perf_counter()
    _call()
    return time.perf_counter() - before


def main() -> None:
    import spconv  # not at the top, which the workers run too
    from spconv._demo.scan import read_scan
    from spconv._demo.street import street_scan

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a file that spconv.utils.read_points reads")
    parser.add_argument("--peer", metavar="FOLDER", type=Path, help="where `pip install --target` put another spconv")
    parser.add_argument("--only", choices=NETWORKS, nargs="+", default=list(NETWORKS))
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="after one that is not timed (default: 3)")
    args = parser.parse_args()
    if args.peer and not (args.peer / "spconv/__init__.py").is_file():
        parser.error(f"{args.peer} holds no package spconv")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be positive")
    try:
        points = torch.from_numpy(read_scan(args.scan) if args.scan else street_scan())
    except (OSError, ValueError) as error:
        parser.error(str(error))

    context = multiprocessing.get_context("spawn")
    workers = [
        ProcessPoolExecutor(1, context, start, (folder, spconv.__path__[0], args.threads))
        for folder in ([None, args.peer] if args.peer else [None])
    ]
    print(f"{args.threads} threads, PyTorch {torch.__version__}, {args.scan or 'a generated street'}")
    print(f"{'case':30}{'voxels':>9}{'seconds':>9}" + f"{'peer':>9}{'lead':>7}" * bool(args.peer))
    for name in args.only:
        torch.manual_seed(0)
        batch = NETWORKS[name].batch(points, 1, 4, torch.float32)
        for mode in "forward", "forward+backward":
            for worker in workers:
                worker.submit(prepare, name, batch, mode != "forward").result()
            rounds = [[worker.submit(seconds).result() for worker in workers] for _ in range(args.rounds)]
            own, *peers = map(statistics.median, zip(*rounds, strict=True))
            beside = "".join(f"{peer:9.3f}{peer / own:6.2f}x" for peer in peers)
            print(f"{name + '/' + mode:30}{len(batch.indices):9,}{own:9.3f}{beside}", flush=True)


if __name__ == "__main__":
    main()
