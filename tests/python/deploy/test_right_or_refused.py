"""Ordinary Python that a graph would freeze: `capture` and `export` give the model's result, or name the cause."""

import copy
import functools
import itertools
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import spconv as v1
import spconv.pytorch as sp
from cases import assert_same, assert_same_bits, random_sites, sparse

GRID = [0.5] * 3, [0, 0, 0, 4, 4, 4]


class Then(sp.SparseModule):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = sp.SubMConv3d(4, 4, 3, indice_key="a"), function
        self.register_buffer("state", torch.zeros(4))

    def forward(self, x):
        y = self.conv(x)
        return self.function(y.features, y, self)


class Levelled(sp.SparseConvTensor):
    level = 3


def scan(device, rows=60, kind=sp.SparseConvTensor, **attributes):
    x = sparse(random_sites(rows, device=device, seed=rows))
    x = kind(x.features, x.indices, x.spatial_shape, x.batch_size)
    vars(x).update(attributes)
    return x


def model_of(function, device):
    return Then(function).to(device).eval().requires_grad_(False)


def test_a_row_count_that_picks_a_tensor_or_a_size_is_refused(device):
    few, many = (torch.full((), value, device=device) for value in (3.0, 2.0))
    table = torch.arange(8.0, device=device)
    for function in [
        lambda f, y, m: f * (many if len(f) > 70 else few),
        lambda f, y, m: f * table.view(2, 4).unbind()[len(f) % 2],
        lambda f, y, m: f.view(len(f), -1, 2 if len(f) > 70 else 4).softmax(2).flatten(1),
        lambda f, y, m: nn.functional.group_norm(f, 1 if len(f) > 70 else 2),
        lambda f, y, m: f.relu() if 50 < len(f) < 70 else f,  # only the example's own count shows it
        lambda f, y, m: sp.SparseConvTensor(f, y.indices, [9 if len(f) > 70 else 10] * 3, 2),
        lambda f, y, m: {"many" if len(f) > 70 else "few": f},
    ]:
        with pytest.raises(ValueError, match="using the number of rows"):
            sp.capture(model_of(function, device), scan(device), 100)


USES = {
    "default": lambda f, y, m: f * getattr(y, "level", 1),
    "test": lambda f, y, m: f * 2 if hasattr(y, "level") and y.level == 4 else f,
    "class": lambda f, y, m: f * getattr(y, "level", 1) if type(y) is sp.SparseConvTensor else f,
    "vars": lambda f, y, m: f * vars(y).get("level", 1),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("prepare", [lambda model: model, sp.fuse], ids=["plain", "fused"])
@pytest.mark.parametrize("own", [{}, {"level": 4}], ids=["absent", "present"])
def test_an_attribute_that_the_model_uses_must_stay(use, prepare, own, device):
    model = prepare(model_of(USES[use], device))
    captured, x = sp.capture(model, scan(device, **own), 100), scan(device, 40, **own)
    assert_same_bits(captured(x), model(x))
    for other in ({"level": 5}, {"level": 4.0}, {} if own else {"level": 4}):
        with pytest.raises(ValueError, match="attribute 'level'"):
            captured(scan(device, **other))


def test_an_attribute_that_only_dir_shows(device):
    model = model_of(lambda f, y, m: f * y.level if "level" in dir(y) else f, device)
    captured, x = sp.capture(model, scan(device), 100), scan(device, frame=1)
    assert_same_bits(captured(x), model(x))
    with pytest.raises(ValueError, match=r"attributes \['level'\] otherwise"):
        captured(scan(device, level=4))


def test_an_attribute_is_compared_at_any_depth_or_refused(device):
    model = model_of(lambda f, y, m: f * float(y.meta["scales"][0][1]), device)
    x = scan(device, meta={"scales": [np.array([1, 2])]})
    captured = sp.capture(model, x, 100)
    assert_same_bits(captured(x), model(x))
    x.meta["scales"][0][1] = 3
    with pytest.raises(ValueError, match="attribute 'meta'"):
        captured(x)
    with pytest.raises(ValueError, match="attribute 'weights', a Tensor"):
        sp.capture(model_of(lambda f, y, m: f * y.weights, device), scan(device, weights=torch.ones(4).to(device)), 100)


def test_other_attributes_are_handed_on_and_those_that_the_model_sets_kept(device):
    def tag(f, y, m):
        y.stride = [2, 2]
        return y

    captured = sp.capture(model_of(tag, device), scan(device, frame=1, labels=torch.ones(60)), 100)
    y = captured(scan(device, 40, frame=2, note=object))
    assert (y.frame, y.note, y.stride, hasattr(y, "labels")) == (2, object, [2, 2], False)
    with pytest.raises(ValueError, match="result's attribute 'skip', a Tensor"):
        sp.capture(model_of(lambda f, y, m: (setattr(y, "skip", f), y)[1], device), scan(device), 100)


def test_the_class_of_the_input_is_kept_and_another_is_tried_first(device):
    model = model_of(lambda f, y, m: y.replace_feature(f * getattr(y, "level", 1)), device)
    captured, x = sp.capture(model, scan(device, kind=Levelled), 100), scan(device, 40, Levelled)
    assert type(captured(x)) is Levelled
    assert_same(captured(x), model(x))
    with pytest.raises(ValueError, match=r"captured on a .*Levelled, and treats a .*SparseConvTensor otherwise"):
        captured(scan(device))
    captured, x = sp.capture(model, scan(device), 100), scan(device, 40, v1.SparseConvTensor)
    assert_same(captured(x), model(x))


def test_a_1x_input_may_be_assigned_to(device):
    def assign(f, y, m):
        y.features = f.relu()
        return y

    model, x = model_of(assign, device), scan(device, 40, v1.SparseConvTensor)
    assert_same(sp.capture(model, scan(device, kind=v1.SparseConvTensor), 100)(x), model(x))


def test_keys_of_the_input_that_would_matter_are_refused(device):
    x = scan(device)
    same, other = (sp.SubMConv3d(4, 4, k, indice_key="a").to(device)(x).detach() for k in (3, 5))
    model = model_of(lambda f, y, m: f, device)
    captured = sp.capture(model, x, 100)
    assert_same_bits(captured(same), model(same))
    with pytest.raises(ValueError, match="has the indice_key 'a'"):
        captured(other)
    captured = sp.capture(model_of(lambda f, y, m: f * len(y.indice_dict), device), x, 100)
    with pytest.raises(ValueError, match="has the indice_key 'b'"):
        captured(sp.SubMConv3d(4, 4, 3, indice_key="b").to(device)(x))


def test_state_between_calls_is_refused(device, tmp_path):
    def remember(f, y, m):
        earlier, m.earlier = getattr(m, "earlier", m.state), y.dense().sum((0, 2, 3, 4))
        return f + earlier

    with pytest.raises(ValueError, match="keeps state cannot be captured"):
        sp.capture(model_of(remember, device), scan(device), 100)
    for function, words in [
        (lambda f, y, m: (f + m.state, m.state.add_(1))[0], "keeps between calls"),
        (lambda f, y, m: f + torch.rand(4, device=device), "aten.rand"),
        (lambda f, y, m: f + y.dense().mean((0, 2, 3, 4)), "aten.mean"),
    ]:
        with pytest.raises(ValueError, match=words):
            sp.export(model_of(function, device), scan(device), tmp_path / "file", max_voxels=100)


CALLS = 0


def in_an_attribute(m):
    m.calls = getattr(m, "calls", 0) + 1
    return m.calls


def in_a_global(m):
    global CALLS
    CALLS += 1
    return CALLS


def in_a_default(m, seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


def in_a_class(m):
    Levelled.calls = getattr(Levelled, "calls", 0) + 1
    return Levelled.calls


def in_a_function(m):
    in_a_function.calls = getattr(in_a_function, "calls", 0) + 1
    return in_a_function.calls


def in_a_new_object(m):
    m.record = types.SimpleNamespace(counts={"calls": m.record.counts["calls"] + 1 if hasattr(m, "record") else 1})
    return m.record.counts["calls"]


def in_an_array(m, steps=np.zeros(1)):  # noqa: B008
    steps[0] += 1
    return steps[0]


def under_two_names(m, written=(shared := [0]), read=shared):
    written[0] += 1
    return read[0]


COUNTERS = [
    ("(written|read)", under_two_names),
    ("0.calls", in_an_attribute),
    ("CALLS", in_a_global),
    ("seen", in_a_default),
    ("calls", in_a_class),
    ("calls", in_a_function),
    ("counts", in_a_new_object),
    ("steps", in_an_array),
    ("count", functools.partial(lambda counter, m: next(counter), itertools.count(1))),
    ("numbers", lambda m, numbers=(n for n in range(1, 10**6)): next(numbers)),
    ("random", lambda m: random.randrange(1, 10**6)),
    ("numpy.random", lambda m: np.random.randint(1, 10**6)),
]


@pytest.mark.parametrize(("name", "count"), COUNTERS)
def test_a_counter_that_rarely_matters_is_refused(name, count, device):
    model = sp.SparseSequential(model_of(lambda f, y, m: f * 2 if count(m) % 10**6 == 0 else f, device))
    with pytest.raises(ValueError, match=f"each call changes the Python value {name},"):
        sp.capture(model, scan(device), 100)


def test_logs_and_what_the_first_call_sets_up_are_accepted(device):
    log, counts = [], {"frames": 0}

    def function(f, y, m):
        m.calls += 1
        counts["frames"] += 1
        m.began = counts["clock"] = time.perf_counter()
        m.last, m.scale = {"output": y, "rows": len(f)}, getattr(m, "scale", np.float32(2))
        return f * m.scale

    model, x = model_of(function, device), scan(device, 40)
    model.calls = 0
    model.conv.register_forward_hook(lambda module, inputs, y: log.append((module, y)))
    assert_same_bits(sp.capture(model, scan(device), 100)(x), model(x))


@pytest.mark.cuda
def test_state_in_a_tensor_on_the_host_is_refused():
    calls = torch.zeros(())
    for count in lambda: calls.add_(1), lambda: torch.rand(()) + 1:
        with pytest.raises(ValueError, match="on the host, which a graph would do only once"):
            sp.capture(model_of(lambda f, y, m, n=count: f * 2 if n() > 99 else f, "cuda"), scan("cuda"), 100)


def test_capture_leaves_a_memory_to_the_calls(device):
    model = model_of(lambda f, y, m: f + m.state.mul_(0.5).add_(y.dense().amax((0, 2, 3, 4)) + 1), device)
    twin, captured = copy.deepcopy(model), sp.capture(model, scan(device), 100)
    for x in scan(device, 40), scan(device, 50):
        torch.testing.assert_close(captured(x), twin(x))


def test_int64_indices_stay_so(device, tmp_path):
    x = scan(device)
    x.indices = x.indices.long()
    model = sp.SparseSequential(Then(None)).to(device)
    model[0].forward = lambda x: (x.indices, x.indices[:, 1] * 2**32, model[0].conv(x).features)
    torch.testing.assert_close(sp.capture(model, x, 100)(x), model(x))
    model[0].forward = lambda x: model[0].conv(sp.SparseConvTensor(x.features, x.indices.int(), x.spatial_shape, 2))
    sp.export(model, x, tmp_path / "file", max_voxels=100)
    assert_same(sp.load(tmp_path / "file", device)(x), model(x))


def test_what_passes_the_dispatcher_by_is_refused(device):
    hidden = sp.SparseSequential(nn.BatchNorm1d(4)).to(device)  # in training mode, and no child of the model
    for function, words in [
        (lambda f, y, m: f + f.data_ptr() % 2, "data_ptr"),
        (lambda f, y, m: f.__dlpack__(), "DLPack"),
        (lambda f, y, m: f + f.new_tensor([y.dense().sum() > 1e3]), "list of tensors"),
        (lambda f, y, m: (f, torch.Tensor([y.dense().sum() > 1e3])), "item"),
        (lambda f, y, m: hidden(y), "batch statistics"),
        (lambda f, y, m: (y.indices.data.zero_(), y.dense())[1], "through `data`"),
    ]:
        with pytest.raises(ValueError, match=words):
            sp.capture(model_of(function, device), scan(device), 100)


class FromPoints(sp.SparseModule):
    def __init__(self, function):
        super().__init__()
        self.voxelize, self.function = sp.Voxelize(*GRID), function

    def forward(self, points):
        return self.function(self.voxelize(points).features, points)


def test_a_model_sees_its_points_as_what_they_are(device):
    points = torch.rand(50, 4, device=device) * 4
    model = FromPoints(lambda f, points: f * (2 if isinstance(points, list) else 3)).to(device)
    for example, other in ([points], points), (points, [points]):
        captured = sp.capture(model, example, 100, max_points=100)
        assert_same_bits(captured(example), model(example))
        with pytest.raises(ValueError, match="otherwise"):
            captured(other)
    for function, words in (lambda f, p: f / len(p), "number of rows"), (lambda f, p: (f, p), "uses its points"):
        with pytest.raises(ValueError, match=words):
            sp.capture(FromPoints(function).to(device), points, 100, max_points=100)
