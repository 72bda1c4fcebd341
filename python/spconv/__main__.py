"""The command line: `python -m spconv demo [SCAN]`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from spconv._demo.run import run_demo


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m spconv", description="Sparse convolution for PyTorch.")
    summary = "voxelize a LiDAR scan and run a detection backbone on it, forward and backward"
    demo = parser.add_subparsers(dest="command", required=True).add_parser("demo", help=summary, description=summary)
    formats = "a .bin, .npy, .pcd, .ply, .las, .laz or text file of points in metres (default: a generated street)"
    demo.add_argument("scan", nargs="?", type=Path, metavar="SCAN", help=formats)
    demo.add_argument("--columns", type=int, metavar="N", help="of a .bin (default: 4, or 5 for a .pcd.bin)")
    demo.add_argument("--plot", type=Path, metavar="FILE", help="save a bird's-eye picture of each level's sites")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, where there is one")
    args = parser.parse_args(arguments)
    try:
        run_demo(args.scan, args.plot, args.device, args.columns)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ImportError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main()
