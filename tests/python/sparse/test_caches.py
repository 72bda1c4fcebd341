"""Rulebooks are reused where that is safe, never go stale, and are freed at once."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

import spconv.pytorch as sp
from cases import (
    CONVS,
    LAYERS,
    assert_on_sites,
    assert_same,
    assert_same_bits,
    log_calls,
    outcome,
    random_sites,
    sparse,
    values,
)
from spconv.pytorch._sparse.sites import SiteSet


@pytest.fixture
def built(monkeypatch):
    """The names of the native objects made, in order."""
    return log_calls(monkeypatch, "Sites", "Rulebook", "RulebookBuilder")


def rebuilt(x):
    return sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def mirror(x):
    x.indices[:, 1] = x.spatial_shape[0] - 1 - x.indices[:, 1]


def widen(x):
    x.spatial_shape[2] += 3


EDITS = {
    "in-place": mirror,
    "reassigned": lambda x: setattr(x, "indices", x.indices.flip(0)),
    "shape": widen,
    "batch-size": lambda x: setattr(x, "batch_size", 3),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", LAYERS)
def test_edits_are_seen(name, edit, mode, device):
    layer = LAYERS[name](4).to(device)
    with mode():
        given = sparse(random_sites(device=device))
        for x in given, sp.SubMConv3d(4, 4, 3).to(device)(rebuilt(given)), CONVS["transposed"](4).to(device)(given):
            before = layer(x)  # which keeps its rulebook alive
            EDITS[edit](x)
            actual, expected = layer(x), layer(rebuilt(x))
            assert_same_bits(values(actual), values(expected))
            if not isinstance(before, torch.Tensor):
                assert_same(actual, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_backward_does_not_read_the_indices(name, device):
    layer, x = LAYERS[name](4).to(device), sparse(random_sites(device=device))
    expected = outcome(layer, rebuilt(x))

    def scribble(y):
        for tensor in x, y:
            if not isinstance(tensor, torch.Tensor):
                tensor.indices.mul_(1000)

    assert_same_bits(outcome(layer, x, scribble), expected)


def test_reassigning_reveals_an_edit_that_moved_no_version_counter():
    x = sparse(random_sites())
    x.dense()
    x.indices.numpy()[:, 0] = 0
    x.indices = x.indices
    assert not x.dense()[1].any()


def test_an_inverse_restores_the_sites_as_they_were(device):
    sites = random_sites(device=device)
    x = sparse(sites)
    y = sp.SparseConv3d(4, 4, 2, 2, indice_key="a").to(device)(x)
    mirror(x)
    assert_on_sites(sp.SparseInverseConv3d(4, 4, 2, "a").to(device)(y), sites)


def test_outputs_that_share_a_rulebook_do_not_share_indices(built):
    x = sparse(random_sites())
    a, b = sp.SparseConv3d(4, 4, 2, 2)(x), sp.SparseMaxPool3d(2)(x)
    assert built == ["Sites", "Rulebook"]
    expected = b.indices.clone()
    a.indices.zero_()
    assert torch.equal(b.indices, expected)


@pytest.mark.parametrize("name", CONVS)
def test_a_write_through_data_is_seen(name, device):
    layer, other = (CONVS[name](16).to(device).half().eval() for _ in range(2))
    x = sparse(random_sites(device=device), 16, torch.float16)
    with torch.no_grad():
        layer(x)
        for mine, theirs in zip(layer.parameters(), other.parameters(), strict=True):
            mine.data.copy_(theirs)
        assert_same(layer(x), other(x))


def test_settings_may_change_between_calls():
    x, layer = sparse(random_sites()), sp.SparseMaxPool3d(3, 1)
    layer(x)
    layer.stride = 2
    assert_same(layer(x), sp.SparseMaxPool3d(3, 2)(x))
    layer.padding[1] = 1
    assert_same(layer(x), sp.SparseMaxPool3d(3, 2, (0, 1, 0))(x))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_layers_without_keys_share_rulebooks(mode, built):
    layers = [sp.SubMConv3d(4, 4, 3), nn.ReLU(), sp.SubMConv3d(4, 4, 1), sp.SubMConv3d(4, 4, 3, padding=1)]
    net = sp.SparseSequential(*layers, sp.SparseConv3d(4, 4, 2, 2), *layers, sp.ToDense())
    with mode():
        net(sparse(random_sites()))
    assert built == ["Sites"] + ["Rulebook"] * 3


def test_nothing_is_kept_between_inputs(built):
    x, layer = sparse(random_sites()), sp.SubMConv3d(4, 4, 3, indice_key="a")
    for _ in range(2):
        layer(sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size))
    assert built == ["Sites", "Rulebook"] * 2


def test_the_search_for_new_sites_starts_early(built, device):
    first, down, pool = (
        sp.SubMConv3d(4, 4, 3).to(device),
        sp.SparseConv3d(4, 4, 3, 2, 1).to(device),
        sp.SparseMaxPool3d(2),
    )
    x = sparse(random_sites(device=device))
    expected = pool(down(first(rebuilt(x))))
    built.clear()
    y = first(rebuilt(x))
    assert built == ["Sites", "RulebookBuilder", "Rulebook"]
    assert_same(pool(down(y)), expected)
    assert built[3:] == ["RulebookBuilder"]

    # Once the pooling no longer follows, its search is started only once more.
    for searches in 2, 1:
        built.clear()
        down(first(rebuilt(x)))
        assert built.count("RulebookBuilder") == searches


def test_a_wrong_forecast_is_harmless(device):
    first = sp.SubMConv3d(4, 4, 3).to(device)
    for shape in (6, 7, 8), (2, 2, 2):  # the second has no room for the forecast window
        sp.SparseMaxPool3d(5)(first(sparse(random_sites(device=device))))
        y = first(sparse(random_sites(10, shape, device=device)))
        assert_same(sp.SparseMaxPool3d(2)(y), sp.SparseMaxPool3d(2)(rebuilt(y)))


def small_unet():
    return sp.SparseSequential(
        sp.SubMConv3d(4, 8, 3, indice_key="a"),
        sp.SparseConv3d(8, 8, 3, 2, 1, indice_key="b"),
        nn.BatchNorm1d(8),
        sp.SubMConv3d(8, 8, 3),
        sp.SparseInverseConv3d(8, 8, 3, "b"),
        sp.SparseMaxPool3d(2),
    )


def test_sites_are_freed_without_the_garbage_collector(monkeypatch):
    alive, construct = weakref.WeakSet(), SiteSet.__init__
    monkeypatch.setattr(SiteSet, "__init__", lambda self, *args: (construct(self, *args), alive.add(self))[0])
    net, x = small_unet(), sparse(random_sites())
    gc.disable()
    try:
        y = net(x)
        y.features.sum().backward()
        assert len(alive) == 3
        del y
        assert len(alive) == 1
        del x
        assert not alive
    finally:
        gc.enable()


def train_step(net, rows):
    net(sparse(random_sites(rows, (12, 12, 12), device="cuda"))).features.sum().backward()
    net.zero_grad()


@pytest.mark.cuda
def test_memory_stays_flat():
    net = small_unet().cuda()
    train_step(net, 100)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for step in range(1000):
        train_step(net, 100 + step * 37 % 900)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.cuda
def test_running_out_of_memory_leaks_nothing():
    net, x = small_unet().cuda(), sparse(random_sites(200_000, (40, 100, 100), device="cuda"))
    expected = outcome(net, rebuilt(x))
    gc.collect()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    failures = 0
    for room in 0, 16, 32, 48, 64, 96, 128:  # MiB, so that a different allocation fails each time
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room * 2**20) / total)
        try:
            outcome(net, rebuilt(x))
        except torch.cuda.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        gc.collect()
        assert torch.cuda.memory_allocated() == before
    assert failures
    assert_same_bits(outcome(net, rebuilt(x)), expected)
