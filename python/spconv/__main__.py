"""The command line: `python -m spconv demo [SCAN]` and `python -m spconv convert SOURCE TARGET`."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from spconv._demo.run import run_demo
from spconv.pytorch._deploy.export import convert


def _convert(source: Path, target: Path, axes: str, int8: bool) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        capacities = convert(source, target, axes, int8)
    print(f"wrote {target}, with these capacities:")
    for name, rows in capacities.items():
        print(f"{rows:10,}  {name}")


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m spconv", description="Sparse convolution for PyTorch.")
    summary = "voxelize a LiDAR scan and run a detection backbone on it, forward and backward"
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help=summary, description=summary)
    formats = "a .bin, .npy, .pcd, .ply, .las, .laz or text file of points in metres (default: a generated street)"
    demo.add_argument("scan", nargs="?", type=Path, metavar="SCAN", help=formats)
    demo.add_argument("--columns", type=int, metavar="N", help="of a .bin (default: 4, or 5 for a .pcd.bin)")
    demo.add_argument("--plot", type=Path, metavar="FILE", help="save a bird's-eye picture of each level's sites")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, where there is one")
    summary = "turn a sparse network in NVIDIA's ONNX dialect into a file for spconv's C++ runtime, or the reverse"
    converter = commands.add_parser("convert", help=summary, description=summary)
    converter.add_argument("source", type=Path, metavar="SOURCE", help="a .onnx or a .safetensors file")
    converter.add_argument("target", type=Path, metavar="TARGET", help="the file to write, of either kind")
    order = "the order of the coordinates, which a .onnx TARGET records (default: zyx)"
    converter.add_argument("--axes", choices=["zyx", "xyz"], default="zyx", help=order)
    converter.add_argument("--fp16", action="store_true", help="leave out the int8 ranges of a .onnx SOURCE")
    args = parser.parse_args(arguments)
    try:
        if args.command == "convert":
            _convert(args.source, args.target, args.axes, not args.fp16)
        else:
            run_demo(args.scan, args.plot, args.device, args.columns)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ImportError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main()
