"""`fuse(model, training=True)` trains as the model does, on the model's own parameters and buffers."""

import contextlib
import copy

import pytest
import torch
from blocks import STYLES, Block, C, WithHelper, block_with, prepared, saved_and_loaded, scan, separate_steps
from torch import nn
from torch.utils.checkpoint import checkpoint

import spconv
import spconv.pytorch as sp
from cases import random_sites, sparse, taking

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Bottleneck(sp.SparseModule):
    def __init__(self, channels, kernels, relu=True, **options):
        super().__init__()
        self.convs = nn.ModuleList(sp.SubMConv3d(channels, channels, kernel, **options) for kernel in kernels)
        self.norms, self.relu = nn.ModuleList(nn.BatchNorm1d(channels) for _ in kernels), relu

    def forward(self, x):
        y = x
        for conv, norm in zip(self.convs[:-1], self.norms[:-1], strict=True):
            y = conv(y)
            y = y.replace_feature(norm(y.features).relu())
        y = self.convs[-1](y)
        total = self.norms[-1](y.features) + x.features
        return y.replace_feature(total.relu() if self.relu else total)


def both(model, device):
    """A fused model in fp32, which the GPU's kernels take, and an unfused one in fp64."""
    model = prepared(model, device, F32).train()
    return sp.fuse(model, training=True), copy.deepcopy(model).double()


def step(model, x, run=None):
    """The output, every gradient, and the state afterwards."""
    dtype = next(model.parameters()).dtype
    features = x.features.detach().to(dtype).requires_grad_()
    y = (run or model)(x.replace_feature(features * 1)).features
    inputs = [features, *(p for p in model.parameters() if p.requires_grad)]
    upstream = torch.arange(y.numel(), device=y.device).view_as(y).sin().to(y.dtype)
    grads = torch.autograd.grad(y, inputs, upstream, materialize_grads=True)
    return [y, *grads, *(tensor.clone() for tensor in model.state_dict().values())]


def assert_near(actual, expected, tolerance=1e-4):
    """The floor is for the gradient of a bias before a norm, which is zero but for rounding."""
    for a, b in zip(actual, expected, strict=True):
        assert (a.double() - b).norm() <= tolerance * max(b.double().norm(), 10)


@pytest.mark.parametrize("shortcut", [False, True])
@pytest.mark.parametrize(("style", "api"), STYLES)
def test_results_gradients_and_statistics(style, api, shortcut, device):
    model = style(shortcut, api)
    for module in model.modules():
        module.p = 0  # of a dropout, whose draws depend on the dtype
    fused, exact = both(model, device)
    for rows in (60, 2, 0):
        x = scan(device, rows, api)
        assert_near(step(fused, x), step(exact, x), 1e-4 if rows != 2 else 1e-2)
    assert any(folded.add for folded in fused.fusion_report().folded)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("channels", "kernels", "options"),
    [
        (8, (3,), {}),
        (5, (3, 3), {"relu": False}),
        (70, (1, 3, 1), {"bias": False}),
        (24, (3, 3), {"groups": 2}),
        (8, (3, 3), {"groups": 8}),
        (12, (2, 3), {"algo": sp.ConvAlgo.GatherScatter}),
    ],
)
@pytest.mark.parametrize("duplicates", [0, 9])
def test_every_kind_of_branch(channels, kernels, options, duplicates, device):
    fused, exact = both(sp.SparseSequential(*(Bottleneck(channels, kernels, **options) for _ in range(2))), device)
    x = sparse(random_sites(150, duplicates=duplicates, device=device), channels)
    assert_near(step(fused, x), step(exact, x))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.bn2.eval(),
        lambda m: m.eval(),
        lambda m: m.conv1.requires_grad_(False),
        lambda m: m.conv2.requires_grad_(False),
        lambda m: m.bn2.requires_grad_(False).eval(),
        lambda m: m.requires_grad_(False).eval(),
        lambda m: setattr(m.bn2, "momentum", None),
        lambda m: setattr(m.bn2, "track_running_stats", False),
    ],
)
def test_frozen_parts_and_other_settings(change, device):
    fused, exact = both(Block(), device)
    step(fused, scan(device)), step(exact, scan(device))
    change(fused), change(exact)
    assert_near(step(fused, scan(device)), step(exact, scan(device)))


def test_parameters_and_buffers_are_the_models(device):
    model = prepared(Block(True), dtype=F32).train()
    exact = copy.deepcopy(model).to(device, F64)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, exact)]
    fused = sp.fuse(model, training=True).to(device)
    for module, optimizer, dtype in zip((fused, exact), optimizers, (F32, F64), strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            module(scan(device, dtype=dtype)).features.square().mean().backward()
            optimizer.step()
    own, shared = model.state_dict(keep_vars=True), fused.state_dict(keep_vars=True)
    assert list(own) == list(shared) and all(own[name] is shared[name] for name in own)
    assert_near(own.values(), exact.state_dict().values())
    assert type(model) is Block and not fused.eval().training and model.training


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, saved_and_loaded])
def test_no_step_runs_by_itself_in_either_mode(duplicate, device):
    fused = duplicate(both(Block(), device)[0])
    for mode in (True, False, True):
        assert not separate_steps(fused.train(mode), scan(device, dtype=F32))


def test_gradients_of_values_inside_a_block(device):
    """On a GPU the residual's gradient reaches the input by way of the first convolution's node."""

    def forward(self, x):
        middle = self.first_half(x)
        return middle.features, torch.relu(self.bn2(self.conv2(middle).features) + x.features)

    def gradients(model, dtype):
        x = scan(device, dtype=dtype)
        seen = []
        x.features.requires_grad_().register_hook(seen.append)
        middle, y = model(x)
        found = [torch.autograd.grad(y.sin().sum(), wanted, retain_graph=True)[0] for wanted in (middle, x.features)]
        return [*found, *torch.autograd.grad(middle.sin().sum(), x.features), *seen]

    fused, exact = both(block_with(forward), device)
    assert_near(gradients(fused, F32), gradients(exact, F64))


def test_second_derivatives(device):
    def derivatives(model, dtype):
        x = scan(device, dtype=dtype)
        inputs = [x.features.requires_grad_(), *model.parameters()]
        first = torch.autograd.grad(model(x).features.sin().sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    fused, exact = both(Bottleneck(C, (3, 3), bias=False), device)
    assert_near(derivatives(fused, F32), derivatives(exact, F64), 1e-3)


@pytest.mark.parametrize("dtype", [None, BF16])
def test_autocast_and_checkpointing(dtype, device):
    fused, _ = both(sp.SparseSequential(Bottleneck(16, (3, 3), bias=False), Bottleneck(16, (3, 3), bias=False)), device)
    stem = sp.SubMConv3d(16, 16, 3).to(device)
    plain, x = sp.SparseSequential(*map(copy.deepcopy, fused)), sparse(random_sites(400, device=device), 16)
    for block in plain:
        block.__class__ = Bottleneck

    def run(model, call):
        with torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
            return step(model, x, lambda x: call(model, stem(x)))[: 2 + len(list(model.parameters()))]

    actual, expected = run(fused, lambda m, x: m(x)), run(plain, lambda m, x: m(x))
    assert [a.dtype for a in actual] == [b.dtype for b in expected]
    # Values within a rounding of zero fall on either side of a ReLU, and each takes a whole gradient with it.
    assert_near(actual, expected, 0.15 if dtype else 1e-4)
    assert all(map(torch.equal, actual, run(fused, lambda m, x: checkpoint(m, x, use_reentrant=False))))


def test_checkpointing_a_block_that_changes_its_input_is_still_refused():
    model = prepared(spconv.SparseSequential(nn.BatchNorm1d(C), spconv.SubMConv3d(C, C, 3), nn.ReLU())).train()
    with pytest.raises(RuntimeError, match="checkpoint"):
        checkpoint(sp.fuse(model, training=True), scan(api=spconv), use_reentrant=False).features.sum().backward()


def test_distributed_data_parallel(device, tmp_path, monkeypatch):
    fused, exact = both(block_with(lambda self, x: Block.forward(self, x).features), device)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fused, find_unused_parameters=True)
        for _ in range(2):
            wrapped(scan(device, dtype=F32)).sin().sum().backward()
            exact(scan(device)).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_near(*([p.grad for p in m.parameters()] for m in (fused, exact)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad(set_to_none):
    model = prepared(sp.SparseSequential(Block(True), WithHelper())).train()
    fused = sp.fuse(model, training=True)
    fused(scan()).features.sum().backward()
    fused.zero_grad(set_to_none)
    assert all(p.grad is None if set_to_none else not p.grad.any() for p in model.parameters())


def test_parameters_that_cannot_be_shared_are_refused():
    class Private(nn.Linear):
        def __deepcopy__(self, memo):
            return nn.Linear(C, C)

    with pytest.raises(ValueError, match=r"cannot share 1\.weight"):
        sp.fuse(sp.SparseSequential(Block(), Private(C, C)), training=True)


def test_a_synchronized_norm_is_left_while_it_trains():
    fused = sp.fuse(nn.SyncBatchNorm.convert_sync_batchnorm(Bottleneck(C, (3,))), training=True)
    assert fused.fusion_report().left[0] == ("norms.0", "it is in training mode")
    assert fused.eval().fusion_report().folded == [("convs.0", "norms.0", True, True)]


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "channels", "dtype"), [(480_001, 16, F16), (350_000, 96, F16), (9001, 256, BF16)])
def test_sizes_that_fill_the_gpu(rows, channels, dtype):
    """Against fp64 on the convolution's own rounded result, with the ReLU's own mask."""
    model = prepared(Bottleneck(channels, (3,), bias=False), "cuda", F32).train()
    conv, norm = model.convs[0], copy.deepcopy(model.norms[0]).double()
    x = sparse(random_sites(rows, (40, 128, 128), device="cuda"), channels, dtype)
    x.features.requires_grad_()
    with torch.autocast("cuda", dtype):
        y, z = sp.fuse(model, training=True)(x).features, conv(x).features
    exact, upstream = norm(z.double()) + x.features.double(), torch.randn_like(y)
    actual = [y, *torch.autograd.grad(y, [x.features, *model.parameters()], upstream), *model.buffers()]
    grads = torch.autograd.grad(exact, [x.features, conv.weight, *norm.parameters()], upstream.double() * (y > 0))
    assert_near(actual, [exact.relu(), *grads, *norm.buffers()], torch.finfo(dtype).eps)


@pytest.mark.cuda
def test_same_bits_in_either_row_order_on_any_stream_and_beside_collectives(monkeypatch):
    model = prepared(sp.SparseSequential(Bottleneck(32, (3, 3)), Bottleneck(32, (3, 3))), "cuda", F32).train()
    sites, features, runs = random_sites(300_000, (40, 128, 128), device="cuda"), torch.randn(300_000, 32).cuda(), []
    for order, has_group in (("natural", False), ("sorted", False), ("sorted", False), ("sorted", True)):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda has_group=has_group: has_group)
        fused = sp.fuse(copy.deepcopy(model), training=True)
        with taking(fused[0].convs[0], (sp.ConvAlgo.MaskImplicitGemm, "auto", order)), torch.autocast("cuda", F16):
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream() if len(runs) == 2 else None):
                runs.append(step(fused, sparse(sites, features), lambda x, fused=fused: fused(x.to(F16))))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])
