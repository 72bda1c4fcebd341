"""Times networks, single layers and growth with size, on a scan or on a generated street.

Case names are NAME/MODE/PRECISION, as in second/infer/fp16 and subm96-k3/forward+backward/bf16; cases.py and
networks.py define them. A network's time is the median of synchronized calls, and a single layer's is the sum of its
kernels. Memory is the peak above what was held before.
"""

from __future__ import annotations

import argparse
import importlib
import json
import re
import statistics
import time
from pathlib import Path

import torch

from cases import DTYPES, Job, all_cases
from spconv._demo.clock import device_name, milliseconds
from spconv._demo.scan import read_scan
from spconv._demo.street import street_scan

OURS = "spconv.pytorch"


def kernel_milliseconds(job: Job, calls: int = 5) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            job.call()
            torch.cuda.synchronize()
    on_gpu = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in on_gpu) / 1e3 / calls


def measure(job: Job, device: torch.device, seconds: float) -> dict[str, float]:
    job.call()  # a peer may compile or tune here
    result: dict[str, float] = {"voxels": job.voxels}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    once = milliseconds(job.call, device)
    if device.type == "cuda":
        result["peak_mib"] = (torch.cuda.max_memory_allocated() - held) / 2**20

    calls = max(1, int(5 / once)) if job.clock != "wall" else 1

    def sample() -> None:
        for _ in range(calls):
            job.call()

    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(milliseconds(sample, device) / calls)
    if job.clock == "kernels" and device.type == "cuda":
        return {**result, "ms": kernel_milliseconds(job)}
    return {**result, "ms": statistics.median(times)}


def describe(result: dict[str, float]) -> str:
    memory = f"{result['peak_mib']:7.0f} MiB" if "peak_mib" in result else ""
    return f"{result['ms']:10.3f} ms{memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scan", nargs="?", type=Path, help="a file that spconv.utils.read_points reads, in metres around the sensor"
    )
    parser.add_argument("--peer", metavar="MODULE", help="also time a library with the 2.x API: spconv_triton.pytorch")
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases whose names match")
    parser.add_argument("--json", metavar="FILE", type=Path, help="save the figures")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--seconds", type=float, default=0.1, help="to spend timing each case (default: 0.1)")
    args = parser.parse_args()
    try:
        points = read_scan(args.scan) if args.scan else street_scan()
        apis = [importlib.import_module(name) for name in (OURS, args.peer) if name]
        chosen = [case for case in all_cases() if re.search(args.only, f"{case[0]}/{case[1]}")]
    except (OSError, ValueError, ImportError, re.error) as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f"no case matches {args.only!r}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device cpu times the CPU")

    device = torch.device(args.device)
    on_device = torch.from_numpy(points).to(device)
    source = args.scan.name if args.scan else "a generated street"
    report = {"device": device_name(device), "torch": torch.__version__, "scan": source, "cases": {}}
    print(f"{report['device']}, PyTorch {torch.__version__}, {source} ({len(points):,} points)")
    print(f"{'case':40}{'voxels':>11}" + "".join(f"{api.__name__:>24}" for api in apis))

    for name, precision, make_job in chosen:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        results = report["cases"][f"{name}/{precision}"] = {}
        columns = ""
        for api in apis:
            torch.manual_seed(0)
            try:
                result = measure(make_job(api, on_device, DTYPES[precision]), device, args.seconds)
            except Exception as error:  # a peer may lack a layer or a dtype
                if api.__name__ == OURS:
                    raise
                columns += f"  {error!r:.100}"
            else:
                results[api.__name__] = result
                columns += f"{describe(result):>24}"
        print(f"{name + '/' + precision:40}{results[OURS]['voxels']:11,}{columns}", flush=True)
        if args.json:  # after every case, since a peer can take minutes over each
            args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
