"""The benchmark scripts run, and time the networks that they say they do."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import spconv.pytorch
from gpus import has_int8
from spconv._demo.street import street_scan

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.parametrize("network", ["second", "centerpoint", "unet", "dops", "encoder"])
def test_a_peer_gets_the_same_model_from_its_own_layers(network):
    build = runpy.run_path(str(BENCHMARKS / "networks.py"))[network]
    theirs, ours = build(spconv), build(spconv.pytorch)
    assert list(theirs.state_dict()) == list(ours.state_dict())
    for model, api in (theirs, spconv), (ours, spconv.pytorch):
        layers = {type(module) for module in model.modules() if hasattr(module, "kernel_size")}
        assert layers == {getattr(api, layer.__name__) for layer in layers} != set()


def test_each_kind_of_case_runs_beside_a_peer(tmp_path, device):
    street_scan()[::2000].tofile(tmp_path / "scan.bin")
    names = [
        "second/infer/fp32",
        "second/captured/fp32",
        "second/captured-from-points/fp32",
        "centerpoint/train/bf16",
        "centerpoint/infer-fused/fp32",
        "unet/infer/tf32",
        "dops/infer/fp32",
        "toolbox/union/fp16",
        "subm16-k5/forward/fp16",
    ]
    if has_int8(device):
        names.insert(3, "second/captured-int8/fp16")
    # The 1.x API, whose layers have the same names, stands in for a peer.
    options = ["--peer", "spconv", "--only", "|".join(names), "--seconds", "0", "--json", tmp_path / "out.json"]
    subprocess.run(
        [sys.executable, BENCHMARKS / "run.py", tmp_path / "scan.bin", "--device", device, *options], check=True
    )
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert list(cases) == names
    assert all(case["spconv.pytorch"]["ms"] > 0 for case in cases.values())
    plain = [case for name, case in cases.items() if not re.search("captured|fused|toolbox", name)]
    assert all(case["spconv"]["voxels"] == case["spconv.pytorch"]["voxels"] for case in plain)


def test_chart_reads_the_table_that_has_its_columns():
    pytest.importorskip("matplotlib")
    chart = runpy.run_path(str(BENCHMARKS / "chart.py"))
    page = "| Case | Ours |\n|---|---|\n| a | 9 |\n\n| Case | Peer | Ours |\n|---|---|---|\n| `b` | - | **1.5** |\n"
    figures = chart["read_table"](page, ["Ours", "Peer"])
    assert figures == {"b": {"Ours": 1.5}}
    assert [bar.get_width() for bar in chart["draw"](figures, "Ours", "").axes[0].patches] == [1.5]
    with pytest.raises(ValueError, match="no table has the columns"):
        chart["read_table"](page, ["Other"])


def test_the_cpu_is_timed_beside_another_release(tmp_path):
    street_scan()[::2000].tofile(tmp_path / "scan.bin")
    options = ["--peer", Path(spconv.__file__).parents[1], "--only", "second", "--rounds", "1", "--threads", "1"]
    report = subprocess.check_output(
        [sys.executable, BENCHMARKS / "cpu.py", tmp_path / "scan.bin", *options], text=True
    )
    assert re.search(r"second/forward\+backward +\d+( +\d+\.\d+){3}x", report)
