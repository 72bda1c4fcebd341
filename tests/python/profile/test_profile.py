"""`profile`, and the names that torch.profiler shows."""

import threading
import time

import pytest
import torch
from torch import nn

import spconv
import spconv.pytorch as sp
from cases import KEY, LAYERS, assert_same_bits, outcome, random_sites, sparse
from spconv._native import _C

DELAY_MS = 200


def network(device):
    return sp.SparseSequential(
        first=sp.SubMConv3d(4, 8, 3),
        norm=nn.BatchNorm1d(8),
        relu=nn.ReLU(),
        second=sp.SubMConv3d(8, 8, 3, algo=sp.ConvAlgo.GatherScatter),
        down=sp.SparseConv3d(8, 8, 3, 2, 1, indice_key=KEY),
        up=sp.SparseInverseConv3d(8, 8, 3, KEY),
        point=sp.SubMConv3d(8, 8, 1),
        pool=sp.SparseMaxPool3d(2),
    ).to(device)


def fresh(device):
    return sparse(random_sites(100, device=device))


def by_name(report):
    return {row.name: row for row in report.rows}


def delayed(function):
    def run(*args):
        time.sleep(DELAY_MS / 1e3)
        return function(*args)

    return run


def slow_cells(report):
    columns = ("rulebook_ms", "conv_ms", "dense_ms")
    return [(row.name, column) for row in report.rows for column in columns if getattr(row, column) > DELAY_MS * 0.9]


def test_sum_pools_and_unpools_have_rows(device):
    model = sp.SparseSequential(
        sp.SparseMaxPool3d(2, indice_key="max"),
        sp.SparseSumPool3d(2, indice_key="sum"),
        sp.SparseAvgUnpool3d(2, "sum"),
        sp.SparseMaxUnpool3d(2, "max"),
        sp.SparseGlobalSumPool(),
    )
    with sp.profile(model) as report:
        model(fresh(device))
    assert [row.kind for row in report.rows if row.conv_ms > 0] == [type(layer).__name__ for layer in model]


def test_the_table_of_a_convolution_onto_sites_is_its_rulebook(device, monkeypatch):
    layer, x = sp.SparseConvOnto3d(4, 8, 3, padding=1).to(device), fresh(device)
    layer(x, x)
    monkeypatch.setattr(_C, "rulebook_onto", delayed(_C.rulebook_onto))
    x = fresh(device)  # the first one keeps its rulebook
    with sp.profile(layer) as report:
        layer(x, x)
    (row,) = report.rows
    assert row.rulebook_ms > DELAY_MS * 0.9
    assert (row.calls, row.voxels_out, len(row.kernels)) == (1, 100, 1)
    assert "torch.mm" not in row.kernels


def test_table(device):
    model = network(device)
    with sp.profile(model) as report:
        for _ in range(2):
            y = model(fresh(device))
            y.dense()
    rows = by_name(report)
    coarse, pooled = len(model.down(sparse(random_sites(100, device=device), 8)).features), len(y.features)
    assert [(row.name, row.kind, row.calls, row.voxels_in, row.voxels_out) for row in report.rows] == [
        ("first", "SubMConv3d+BN+ReLU", 2, 200, 200),
        ("second", "SubMConv3d", 2, 200, 200),
        ("down", "SparseConv3d", 2, 200, 2 * coarse),
        ("up", "SparseInverseConv3d", 2, 2 * coarse, 200),
        ("point", "SubMConv3d", 2, 200, 200),
        ("pool", "SparseMaxPool3d", 2, 200, 2 * pooled),
        ("dense()", "", 2, 2 * pooled, None),
    ]
    assert [name for name, row in rows.items() if row.rulebook_ms > 0] == ["first", "down", "pool"]
    assert [name for name, row in rows.items() if row.conv_ms > 0] == list(rows)[:-1]
    assert [name for name, row in rows.items() if row.dense_ms > 0] == ["dense()"]
    assert sum(row.rulebook_ms + row.conv_ms + row.dense_ms for row in report.rows) < report.total_ms
    assert rows["first"].kernels & ({"narrow", "mma", "wgmma"} if device == "cuda" else {"gather-scatter"})
    assert [rows[name].kernels for name in ("second", "point", "pool")] == [{"gather-scatter"}, {"torch.mm"}, set()]

    header, first, *_, summary = str(report).splitlines()
    assert header.split()[:3] == ["Layer", "Kind", "Calls"]
    times = f"{rows['first'].rulebook_ms:.3f}", f"{rows['first'].conv_ms:.3f}", "-"
    assert first.split()[:8] == ["first", "SubMConv3d+BN+ReLU", "2", "200", "200", *times]
    assert f"{report.total_ms:.3f} ms" in summary


@pytest.mark.parametrize("kind", LAYERS)
def test_every_layer_has_a_row_and_its_usual_results(kind, device):
    layer = LAYERS[kind](4).to(device)
    x, twin = (sparse(random_sites(device=device), torch.ones(150, 4, device=device)) for _ in range(2))
    with sp.profile(layer) as report:
        actual = outcome(layer, x)
    assert_same_bits(actual, outcome(layer, twin))
    assert (report.rows[0].name, report.rows[0].voxels_in) == ("0" if kind == "inverse" else "(model)", 150)


@pytest.mark.parametrize(
    ("owner", "name", "cell"),
    [
        (_C, "conv_norm", ("first", "conv_ms")),  # so the profile has not undone the fusion
        (_C.Sites, "__init__", ("first", "rulebook_ms")),
        (_C, "max_pool", ("pool", "conv_ms")),
        (_C, "dense", ("dense()", "dense_ms")),
    ],
    ids=["fused", "sites", "pool", "dense"],
)
def test_delay_shows_in_its_own_cell(owner, name, cell, device, monkeypatch):
    model = network(device)
    model(fresh(device)).dense()
    monkeypatch.setattr(owner, name, delayed(getattr(owner, name)))
    with sp.profile(model) as report:
        model(fresh(device)).dense()
    assert slow_cells(report) == [cell]


@pytest.mark.parametrize("reached", [True, False])
def test_rulebook_started_ahead_is_charged_to_its_user(reached, device, monkeypatch):
    model = sp.SparseSequential(subm=sp.SubMConv3d(4, 4, 3), down=sp.SparseConv3d(4, 4, 2, 2)).to(device)
    model(fresh(device))  # from now on the first layer starts the second's search
    monkeypatch.setattr(_C.RulebookBuilder, "__init__", delayed(_C.RulebookBuilder.__init__))
    with sp.profile(model) as report:
        (model if reached else model.subm)(fresh(device))
    assert slow_cells(report) == [("down" if reached else "(started ahead, unused)", "rulebook_ms")]


@pytest.mark.cuda
def test_queued_work_is_not_blamed_on_the_layer_that_waits_for_it():
    layer = sp.SparseConv3d(4, 4, 2, 2).cuda()
    layer(fresh("cuda"))
    x = fresh("cuda")
    with sp.profile(layer) as report:
        torch.cuda._sleep(1_000_000_000)  # cycles
        layer(x)
    assert report.total_ms > DELAY_MS
    assert slow_cells(report) == []


def test_only_this_model_and_thread_are_counted():
    model, other = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3)), network("cpu")
    with sp.profile(model) as report:
        other(fresh("cpu"))
        thread = threading.Thread(target=model, args=[fresh("cpu")])
        thread.start()
        thread.join()
        model(fresh("cpu"))
    assert [(row.name, row.calls) for row in report.rows] == [("0", 1)]


def test_nothing_is_left_behind_after_an_error():
    def entry_points():
        owners = _C, _C.Sites, _C.Rulebook, _C.RulebookBuilder, sp.SparseConvTensor, sp.conv.SparseConvolution
        return [dict(vars(owner)) for owner in owners]

    model, before = network("cpu"), entry_points()
    with pytest.raises(ValueError, match="channels"), sp.profile(model) as report:
        assert entry_points() == before
        model(sparse(random_sites(), 3))
    assert entry_points() == before
    with pytest.raises(RuntimeError, match="filled when its profile block ends"):
        str(report)
    with sp.profile(model), pytest.raises(RuntimeError, match="only one"), sp.profile(model):
        pass
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"), sp.profile(model.forward):
        pass


def test_names_in_torch_profiler(device):
    model = network(device)
    model(fresh(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        model(fresh(device)).dense().sum().backward()
    counts = {event.key.removeprefix("spconv::"): event.count for event in profiler.key_averages()}
    expected = {"sites": 1, "rulebook": 3, "rulebook_ahead": 1, "conv": 4, "batch_norm": 1, "max_pool": 1, "dense": 1}
    expected |= {"conv_input_gradient": 3, "conv_weight_gradient": 4, "max_pool_derivative": 1, "dense_gradient": 1}
    assert {name: counts.get(name) for name in expected} == expected
