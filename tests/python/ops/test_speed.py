"""The host's work: none that only a first call does, and little in any call."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import spconv.pytorch as sp
from cases import log_calls, outcome, random_sites, sparse


def first_calls():
    """Fails if a first call, in the process or for a voxel count, starts a program or does more than a second call."""
    net = sp.SparseSequential(sp.SubMConv3d(16, 16, 3), sp.SparseConv3d(16, 16, 3, 2, 1))
    events = []
    sys.addaudithook(lambda event, _: events.append(event))
    outcome(net, sparse(random_sites(100), 16))
    assert not {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork"} & set(events)

    def operators(rows):
        x = sparse(random_sites(rows), 16)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            outcome(net, x)
        return sorted(event.name for event in trace.events() if event.name.startswith(("spconv::", "aten::")))

    for rows in 137, 500:
        first = operators(rows)
        assert "spconv::conv" in first
        assert first == operators(rows)


@pytest.mark.slow
def test_first_calls_neither_compile_nor_search():
    code = "import sys; sys.path[:0] = sys.argv[1:]; import test_speed; test_speed.first_calls()"
    folders = [*map(str, Path(__file__).parents[:2]), str(Path(sp.__file__).parents[2])]
    subprocess.run([sys.executable, "-c", code, *folders], check=True)


def test_a_few_sites_in_large_grids_take_one_native_call(device, monkeypatch):
    """The benchmark's `tiny` case times it."""
    x, layer = sparse(random_sites(10, (124, 124), 64, device=device), 16), sp.SubMConv2d(16, 16, 3).to(device)
    layer(x)
    calls = log_calls(monkeypatch, "Sites", "Rulebook", "RulebookBuilder", "conv")
    layer(x)
    assert calls == ["conv"]
