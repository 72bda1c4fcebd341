"""torch.compile gives what eager mode gives, or refuses."""

import copy
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import spconv
import spconv.pytorch as sp
from cases import (
    KEY,
    LAYERS,
    assert_on_sites,
    assert_same,
    assert_same_bits,
    listed,
    needs_tracing,
    outcome,
    random_sites,
    sparse,
)
from reference import Sites
from spconv.pytorch.spatial import RemoveDuplicate

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def sequential():
    return sp.SparseSequential(
        sp.SubMConv3d(4, 8, 3, indice_key="a"), sp.SparseConv3d(8, 8, 3, 2, 1, bias=False), nn.BatchNorm1d(8), nn.ReLU()
    )


class ByHand(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.subm, self.strided, self.norm, _ = sequential()

    def forward(self, x):
        x = self.strided(self.subm(x))
        return x.replace_feature(torch.relu(self.norm(x.features)))


class UNet(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.first = sp.SubMConv3d(4, 4, 3, indice_key="a")
        self.down = sp.SparseConv3d(4, 4, 3, 2, 1, indice_key=KEY)
        self.inner = sp.conv.SparseConvolution(3, 4, 4, subm=True, act_type=spconv.core.Activation.ReLU)
        self.up = sp.SparseInverseConv3d(4, 4, 3, KEY)
        self.last = sp.SubMConv3d(4, 4, 3, indice_key="a")

    def forward(self, x):
        skip = self.first(x)
        x = self.down(skip)
        x = self.up(self.inner(x, x) + x)
        return self.last(x + skip)


def assert_equals_eager(compiled, model, twin, x):
    """`compiled` runs `model`; `twin` is a copy for eager mode. In fp64 only the order of a norm's sums differs."""
    outputs = []
    actual, expected = (outcome(m, x, outputs.append) for m in (compiled, twin))
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-10)
    assert_on_sites(outputs[0], Sites(outputs[1].indices, outputs[1].spatial_shape, outputs[1].batch_size))


@needs_tracing
@pytest.mark.parametrize(
    ("network", "training", "backend"),
    [
        (sequential, True, "aot_eager"),
        (sequential, False, "aot_eager"),
        (ByHand, True, "aot_eager"),
        (ByHand, False, "aot_eager"),
        (ByHand, True, "inductor"),
        (UNet, True, "aot_eager"),
    ],
)
def test_network_compiles_whole(network, training, backend, device):
    model = network().to(device, torch.float64).train(training)
    twin, compiled = copy.deepcopy(model), whole(model, backend)

    def check(rows, duplicates):
        x = sparse(random_sites(rows, duplicates=duplicates, device=device, seed=rows), dtype=torch.float64)
        assert_equals_eager(compiled, model, twin, x)

    check(100, 0)
    if (backend, device) == ("inductor", "cuda"):
        return  # one round of Triton is slow enough, and the count of new sites is a symbol in it already
    check(137, 0)  # the second count makes it a symbol
    with torch.compiler.set_stance("fail_on_recompile"):
        check(300, 20)
        check(30, 0)


class Parallel(sp.SparseModule):
    """Each pair of layers builds the same rulebook twice."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(sp.SparseConv3d(4, 4, 4, 2, 1) for _ in range(2))
        self.ontos = nn.ModuleList(sp.SparseConvOnto3d(4, 4, 4, 2, 1) for _ in range(2))

    def forward(self, x):
        first, second = (conv(x) for conv in self.convs)
        return first.replace_feature(
            second.features + sum(onto(x, first).features for onto in self.ontos) + first.features
        )


@needs_tracing
def test_layers_with_one_window_may_share_an_input():
    model = Parallel().double()
    assert_equals_eager(whole(model, "inductor"), model, copy.deepcopy(model), sparse(random_sites(), 4, torch.float64))


EVERY_KIND = {kind: make for kind, make in LAYERS.items() if not kind.startswith("global")} | {
    "unpool": lambda c: sp.SparseSequential(
        sp.SparseMaxPool3d(2, indice_key=KEY, floor_at_zero=False),
        nn.ReLU(inplace=True),
        sp.SparseInverseConv3d(c, c, 2, KEY),
        sp.ToDense(),
    ),
    "depthwise-strided": lambda c: sp.SparseConv3d(c, c, 3, 2, 1, groups=c),
    "grouped-pointwise": lambda c: sp.SubMConv3d(c, 2 * c, 1, groups=2),
    "even": lambda c: sp.SubMConv3d(c, c, (2, 3, 1), dilation=2),
    "pointwise-inverse": lambda c: sp.SparseSequential(
        sp.SparseConv3d(c, c, 1, 2, indice_key=KEY), sp.SparseInverseConv3d(c, c, 1, KEY)
    ),
}


@needs_tracing
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_layer_gives_the_same_bits(kind, device):
    layer = EVERY_KIND[kind](4).to(device)
    x = sparse(random_sites(100, duplicates=9, device=device))
    x.indices = x.indices.long()
    outputs = []
    assert_same_bits(outcome(whole(layer), x, outputs.append), outcome(layer, x, outputs.append))
    if isinstance(outputs[0], sp.SparseConvTensor):
        assert_same(*outputs)


@needs_tracing
def test_autocast(device):
    model = sp.SparseSequential(sp.SubMConv3d(4, 8, 3), sp.SparseConv3d(8, 8, 3, 2, 1)).to(device)
    x = sparse(random_sites(100, device=device))
    with torch.autocast(device, torch.bfloat16):
        actual, expected = outcome(whole(model), x), outcome(model, x)
    assert actual[0].dtype == torch.bfloat16
    assert_same_bits(actual, expected)


@needs_tracing
def test_one_graph_serves_every_size_of_a_tensor_made_inside(device):
    model = UNet().to(device)

    def run(features, indices, shape, batch_size):
        return model(sp.SparseConvTensor(features, indices, shape, batch_size))

    compiled = whole(run, dynamic=True)
    for stance, rows, shape, batch_size in ("default", 100, (6, 7, 8), 2), ("fail_on_recompile", 137, (9, 5, 11), 3):
        sites = random_sites(rows, shape, batch_size, device=device)
        arguments = torch.randn(rows, 4, device=device), sites.indices, sites.shape, batch_size
        with torch.compiler.set_stance(stance), torch.inference_mode():
            assert_same(compiled(*arguments), run(*arguments))


@needs_tracing
def test_training_never_recompiles_for_a_tensor_made_inside(device):
    model = ByHand().to(device, torch.float64)

    def loss(features, indices):
        return model(sp.SparseConvTensor(features, indices, [6, 7, 8], 2)).dense().square().sum()

    compiled = whole(loss, dynamic=True)
    for rows in (100, 137, 256, 600, 8):
        x = sparse(random_sites(rows, device=device, seed=rows), dtype=torch.float64)
        leaves = x.features.requires_grad_(), *model.parameters()
        with torch.compiler.set_stance("default" if rows == 100 else "fail_on_recompile"):
            actual, expected = (torch.autograd.grad(f(x.features, x.indices), leaves) for f in (compiled, loss))
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@needs_tracing
def test_empty_input(device):
    model = ByHand().to(device, torch.float64)
    x = sparse(random_sites(0, device=device), dtype=torch.float64)
    assert_equals_eager(whole(model), model, copy.deepcopy(model), x)


@needs_tracing
def test_layer_may_lose_every_row_in_eval_mode(device):
    model = ByHand()
    model.strided = sp.SparseConv3d(8, 8, 2, 2)
    for tensor in (*model.norm.parameters(), model.norm.running_mean, model.norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    model.to(device, torch.float64).eval()
    twin, compiled = copy.deepcopy(model), whole(model, dynamic=True)
    assert_equals_eager(compiled, model, twin, sparse(random_sites(100, device=device), dtype=torch.float64))
    past_the_last_window = listed([[0, 0, 6, i] for i in range(5)], [1] * 20, [6, 7, 8], 2, device).to(torch.float64)
    assert not len(model(past_the_last_window).features)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_eager(compiled, model, twin, past_the_last_window)


@needs_tracing
def test_graph_may_ask_for_rows_after_a_layer_that_loses_none():
    layer, x = sp.SparseConv3d(4, 4, 3, 2, 1).eval(), sparse(random_sites())
    assert_same(whole(lambda x: y if (y := layer(x)).indices.shape[0] != 0 else x)(x), layer(x))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_window_said_to_reach_every_site_does(transposed):
    from spconv.pytorch._ops import symbolic

    claims = 0
    for size, *sizes in itertools.product(range(7, 10), range(1, 4), range(1, 4), range(3), (1, 2)):
        layer = (sp.SparseConvTranspose1d if transposed else sp.SparseConv1d)(1, 1, *sizes)
        if symbolic._reaches_every_site([size], layer._current_plan().window):
            claims += 1
            one_site_a_sample = listed([[i, i] for i in range(size)], [1] * size, [size], size)
            assert layer(one_site_a_sample).indices[:, 0].unique().tolist() == list(range(size))
    assert claims > 30


@needs_tracing
def test_too_few_rows_for_a_norm_are_refused(device):
    x = listed([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]], [1, 2, 3], [4, 4, 4], device=device)
    layer = sp.SparseConv3d(1, 1, 2, 2).to(device)
    with pytest.raises(ValueError, match="has 1 rows, but a compiled graph needs at least 2"):
        whole(layer)(x)
    assert_same(whole(layer.eval())(x), layer(x))


@needs_tracing
@pytest.mark.parametrize("compiled_half", ["encoder", "decoder", "both"])
def test_keys_cross_the_edge_of_a_graph(compiled_half, device):
    net = UNet().to(device)
    encoder, decoder = sp.SparseSequential(net.first, net.down), sp.SparseSequential(net.inner, net.up, net.last)
    encode = encoder if compiled_half == "decoder" else whole(encoder)
    decode = decoder if compiled_half == "encoder" else whole(decoder)
    for seed in range(2):
        x = sparse(random_sites(100, duplicates=5, device=device, seed=seed))
        with torch.no_grad():
            expected = decoder(encoder(x))
            middle = encode(x)
            x.indices.zero_()
            assert_same_bits(decode(middle).features, expected.features)


@needs_tracing
def test_entry_from_a_graph_has_its_attributes_and_pickles(device):
    layer = sp.SparseConv3d(4, 4, 3, 2, 1, indice_key=KEY, record_voxel_count=True).to(device)
    x = sparse(random_sites(100, device=device))
    y = whole(layer)(x).detach()
    assert layer.get_max_num_voxels().item() == len(y.features)
    expected = layer(x).indice_dict[KEY]
    for entry in (pickle.loads(pickle.dumps(y)).indice_dict[KEY], y.indice_dict[KEY]):
        assert (type(entry), entry.stride, entry.spatial_shape) == (type(expected), [2, 2, 2], x.spatial_shape)
        assert torch.equal(entry.pair_fwd, expected.pair_fwd)


@needs_tracing
def test_indices_edited_inside_a_graph(device):
    first, second = sp.SubMConv3d(4, 4, 3).to(device), sp.SubMConv3d(4, 4, 3).to(device)

    def run(x):
        x = first(x)
        x.indices[:, 1] //= 2
        return second(x)

    sites, features = random_sites(100, device=device), torch.randn(100, 4, device=device)
    x = sparse(sites, features)
    first(x)  # a snapshot that the edit makes stale
    expected = run(sparse(sites, features))
    assert_same(whole(run)(x), expected)
    assert_same(first(x), first(expected.replace_feature(features)))


def mirrored(x):
    x.indices = torch.cat([x.indices[:, :3], x.spatial_shape[2] - 1 - x.indices[:, 3:]], 1)
    return x


def widened(x):
    x.spatial_shape = [10, 16, 16]
    return x


ASSIGNMENTS = {"indices": mirrored, "shape": widened, "select": lambda x: x.select_by_index(x.features[:, 0].argsort())}
ORIGINS = {
    "input": lambda x: x,
    "copied": lambda x: x.shadow_copy(),
    "made": lambda x: sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size),
}


@needs_tracing
@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_sites_assigned_inside_a_graph(name, origin, device):
    layer, assign, make = sp.SubMConv3d(4, 4, 3).to(device), ASSIGNMENTS[name], ORIGINS[origin]

    def run(x):
        return layer(assign(make(x)))

    x = sparse(random_sites(100, device=device)).detach()
    twin = x.clone()
    with torch.no_grad():
        assert_same(whole(run)(x), run(twin))
    assert_same(x, twin)


@needs_tracing
def test_features_assigned_inside_a_graph(device):
    def run(x):
        x.features = x.features * 2
        return x.dense()

    x = sparse(random_sites(device=device), api=spconv).detach()
    expected = run(x.clone())
    assert_same_bits(whole(run)(x), expected)
    with pytest.raises(Exception, match="features cannot be assigned"):
        whole(run)(sparse(random_sites(device=device)))


@needs_tracing
@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
def test_a_graph_may_list_the_attributes_of_a_tensor(api, device):
    def run(x):
        assert "replace_feature" in x.__dir__()  # as OpenPCDet asks
        return x.features.relu(), {name for name in x.__dir__() if not name.startswith("_")}

    x = sparse(random_sites(device=device), api=api)
    assert whole(run)(x)[1] == run(x)[1]


class CountsSamples(nn.Module):
    def __init__(self, convert):
        super().__init__()
        self.layer, self.convert = sp.SubMConv3d(4, 4, 3), convert

    def forward(self, features, indices):
        batch_size = self.convert(indices[:, 0].max()) + 1
        return self.layer(sp.SparseConvTensor(features, indices, [6, 7, 8], batch_size)).dense()


@needs_tracing
@pytest.mark.parametrize("convert", [lambda n: n, lambda n: n.item()], ids=["tensor", "item"])
def test_a_batch_size_from_coordinates_is_named_where_a_graph_cannot_take_it(convert, device):
    model, x = CountsSamples(convert).to(device), sparse(random_sites(device=device)).detach()
    arguments, cause = (x.features, x.indices), "batch_size is computed from a tensor's values"
    with pytest.raises(Exception, match=cause):
        whole(model)(*arguments)
    for strict in False, True:
        with pytest.raises(Exception, match=cause):
            torch.export.export(model, arguments, strict=strict)
    assert_same_bits(torch.compile(model, backend="aot_eager")(*arguments), model(*arguments))


@needs_tracing
def test_bad_input_names_the_cause(device):
    layer = sp.SubMConv3d(1, 1, 3).to(device)
    with pytest.raises(ValueError, match=r"coordinate 50 on axis 0, outside \[0, 4\)"):
        whole(layer)(listed([[0, 50, 3, 1], [0, 1, 1, 1]], [1, 2], [4, 8, 8], device=device))
    x = listed([[0, 0, 3, 1], [0, 1, 1, 1]], [1, 2], [4, 8, 8], device=device)
    for features, cause in [
        (x.features.double(), "features are torch.float64, but the weight is torch.float32"),
        (x.features.repeat(1, 2), "features have 2 channels, but the layer expects 1"),
        (x.features.repeat(2, 1), "features have 4 rows, but indices have 2"),
    ]:
        torch.compiler.reset()
        with pytest.raises(Exception, match=cause):
            whole(layer)(x.replace_feature(features.detach()))
    clash = sp.SparseSequential(*(sp.SubMConv3d(1, 1, k, indice_key="a") for k in ((1, 3, 3), 3))).to(device)
    with pytest.raises(Exception, match=r"holds a rulebook for submanifold kernel \[1, 3, 3\]"):
        whole(clash)(x)


@needs_tracing
def test_sum_of_different_sites_is_refused(device):
    a, b = (sparse(random_sites(20, device=device, seed=seed)) for seed in range(2))
    add = whole(lambda a, b: a + b)
    assert_same(add(a, a.clone()), a + a)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        add(a, b)


def older_api():
    return spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), spconv.SparseConv3d(4, 4, 3, 2, 1))


def global_pool():
    return sp.SparseSequential(sp.SubMConv3d(4, 4, 3), sp.SparseGlobalAvgPool())


def with_duplicates_removed():
    return sp.SparseSequential(sp.SubMConv3d(4, 4, 3), RemoveDuplicate())


def unpooling():
    return sp.SparseSequential(sp.SparseMaxPool3d(2, indice_key=KEY), sp.SparseMaxUnpool3d(2, KEY))


@pytest.mark.parametrize("network", [sequential, ByHand, UNet, older_api, global_pool, unpooling])
def test_without_fullgraph_layers_run_in_eager_mode(network, device):
    model = network().to(device, torch.float64)
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="aot_eager")
    for rows in (100, 137):
        x = sparse(random_sites(rows, device=device), dtype=torch.float64)
        torch.testing.assert_close(outcome(compiled, x), outcome(twin, x), rtol=1e-10, atol=1e-10)


@needs_tracing
@pytest.mark.parametrize("network", [older_api, with_duplicates_removed])
def test_what_cannot_be_traced_is_refused_with_fullgraph(network):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="this part of spconv runs only in eager mode"):
        whole(network())(sparse(random_sites()))


def test_import_does_not_load_the_compiler():
    code = "import sys, spconv.pytorch; sys.exit('torch._dynamo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def add_in_place(x, t):
    alias = x
    x += t
    return alias


def add_onto_a_tensor(x, t):
    t += x
    return t


@needs_tracing
@pytest.mark.parametrize("add", [lambda x, t: x + t, lambda x, t: t + x, add_in_place, add_onto_a_tensor])
def test_a_plain_tensor_is_added_as_in_eager_mode(add, device):
    x, t = sparse(random_sites(device=device)), torch.randn(4, device=device)
    twin = x.clone()
    assert_same(whole(add)(x, t), add(twin, t))
    assert_same(x, twin)


class Detector(nn.Module):
    def __init__(self, shape_of):
        super().__init__()
        self.grid, self.shape_of = np.array([8, 7, 6]), shape_of
        self.conv, self.neck = sp.SparseConv3d(4, 2, 3, 2, 1), nn.Conv2d(8, 3, 1)

    def forward(self, features, indices):
        x = sp.SparseConvTensor(features, indices, self.shape_of(self.grid), 2)
        return self.neck(self.conv(x).dense().flatten(1, 2))


@needs_tracing
@pytest.mark.parametrize("shape_of", [lambda g: g[::-1] + np.array([1, 0, 0]), lambda g: [7, *g.tolist()[1::-1]]])
def test_a_shape_that_a_module_keeps_in_numpy_is_a_guarded_constant(shape_of, device):
    model, x = Detector(shape_of).to(device).eval(), sparse(random_sites(device=device))
    compiled = whole(model, dynamic=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(x.features, x.indices), model(x.features, x.indices))
        model.grid[0] += 4


@needs_tracing
def test_a_numpy_shape_that_is_an_argument_needs_one_graph(device):
    layer, x = sp.SparseConv3d(4, 2, 3, 2, 1).to(device).eval(), sparse(random_sites(device=device))

    def run(shape):
        return layer(sp.SparseConvTensor(x.features, x.indices, shape, 2)).features

    compiled = whole(run)
    for stance, size in ("default", 8), ("fail_on_recompile", 9):
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(np.array([size] * 3)), run(np.array([size] * 3)))


@needs_tracing
@pytest.mark.parametrize("training", [False, True])
def test_a_graph_indexes_sites_and_builds_rulebooks_no_more_often_than_eager_mode(training, device):
    layers = [sp.SparseConv3d(4, 4, 2, 2), sp.SubMConv3d(4, 4, 3), sp.SubMConv3d(4, 4, 3), sp.SparseConv3d(4, 4, 2, 1)]
    model = sp.SparseSequential(*layers, sp.ToDense()).to(device).train(training)
    compiled, x = whole(model), sparse(random_sites(device=device))

    def counts(function):
        with torch.set_grad_enabled(training), torch.profiler.profile() as profiler:
            y = function(sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size))
            if training:
                y.sum().backward()
        return [sum(event.name == f"spconv::{name}" for event in profiler.events()) for name in ("sites", "rulebook")]

    counts(compiled)
    assert counts(compiled) == counts(model) == [1, 3]


@needs_tracing
def test_attributes_of_a_tensor_are_handed_on(device):
    layer, graphs = sp.SubMConv3d(4, 4, 3).to(device), []

    def run(x):
        x.scale = 3
        y = layer(x)
        return y.replace_feature(y.features * getattr(y, "level", 1) * getattr(y, "scale", 1))

    compiled = whole(run, lambda graph, _: graphs.append(graph) or graph)
    for attributes in {}, {"level": 2, "frame": "a"}, {"level": 2, "frame": "b"}, {"level": 2, "frame": torch.ones(2)}:
        x = sparse(random_sites(device=device))
        vars(x).update(attributes)
        y = compiled(x)
        assert_same(y, run(x))
        assert (getattr(y, "frame", None), y.scale) == (attributes.get("frame"), 3)
    assert len(graphs) == 2  # the value of one that the model does not use is no reason to compile again
