"""Both distributions in whole networks: checkpoints, the library's promises, and convolutions that wait."""

import contextlib
import copy
import gc
import importlib
import operator
import os
import runpy
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from by_site import cells
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import spconv.pytorch as sp
from spconv._demo.street import street_scan
from spconv.models import MinkUNet

ROOT = Path(__file__).parents[3]
WIDTHS = (8, 8, 16), (16, 8)


@pytest.fixture(scope="module")
def script():
    """The names in the benchmark. The benchmarks have a module `cases`, as the tests do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        patch.setitem(sys.modules, "cases", None)  # so that whatever is imported under that name is undone
        del sys.modules["cases"]
        return runpy.run_path(str(ROOT / "benchmarks/other_libraries.py"))


@pytest.fixture(params=["Minkowski", "TorchSparse"])
def api(request, script):
    return script[request.param]


@pytest.fixture
def make(api, script):
    def tensor(features, coordinates):
        return api.input(script["Batch"](features, coordinates.to(features.device), [], 0))()

    return tensor


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            for vector in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                nn.init.uniform_(vector, 0.5, 1.5)
            norm.running_mean -= 1
    return model


@pytest.fixture
def net(api, script):
    return with_statistics(script["UNet"](api, *WIDTHS))


def inputs(device, dtype=torch.float32, rows=500):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(0)).to(device, dtype), cells(rows, 3, 0, 12)


def results(model, x):
    y = model(x).F
    return [y, *(torch.autograd.grad(y.float().square().mean(), list(model.parameters())) if y.requires_grad else ())]


@pytest.mark.parametrize("training", [False, True])
def test_a_checkpoint_gives_what_the_same_network_gives_here(api, net, make, training, device):
    ours = with_statistics(MinkUNet(4, *WIDTHS)).to(device, torch.float64).train(training)
    saved = {}
    for (name, own), value in zip(net.state_dict().items(), ours.state_dict().values(), strict=True):
        if own.dim() == 3:
            first_fastest = api.__name__ == "Minkowski" or len(own) % 2
            value = value.permute(3, 2, 1, 4, 0) if first_fastest else value.permute(1, 2, 3, 4, 0)
        saved[name] = value.reshape(own.shape).clone()
    net.to(device, torch.float64).train(training).load_state_dict(saved)
    torch.testing.assert_close(dict(net.state_dict()), saved, rtol=0, atol=0)
    assert all(value.is_contiguous() for value in net.state_dict().values())

    features, coordinates = inputs(device, torch.float64)
    with torch.set_grad_enabled(training):
        expected = ours(sp.SparseConvTensor(features, coordinates.to(device), [12] * 3, 2)).features
        torch.testing.assert_close(net(make(features, coordinates)).F, expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("dtype", "autocast", "tolerance"),
    [(torch.float32, False, 1e-4), (torch.float16, False, 1e-2), (torch.bfloat16, True, 5e-2)],
)
def test_each_precision_repeats_its_bits_and_is_near_fp64_on_the_cpu(
    net, make, dtype, autocast, tolerance, training, device
):
    net.train(training)
    with torch.set_grad_enabled(training):
        exact = results(copy.deepcopy(net).double(), make(*inputs("cpu", torch.float64)))
        own = torch.float32 if autocast else dtype
        with torch.autocast(device, dtype, enabled=autocast) if autocast else torch.autocast(device, enabled=False):
            first, second = (results(net.to(device, own), make(*inputs(device, own))) for _ in range(2))
    assert first[0].dtype is dtype
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # In 16 bits the gradients differ by more than rounding, wherever a ReLU falls the other way.
    for actual, expected in list(zip(first, exact, strict=True))[: None if dtype is torch.float32 else 1]:
        assert (actual.cpu() - expected).norm() < tolerance * expected.norm()


def with_ddp(model, device):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def with_fsdp1(model, device):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.zeros(0, device=device).device, "use_orig_params": True}
    block = model.downs[0][1]
    block.branch = FullyShardedDataParallel(block.branch, **options)
    return FullyShardedDataParallel(model, **options)


def with_fsdp2(model, device):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this PyTorch has no public FSDP2")
    mesh = distributed.device_mesh.init_device_mesh(device, (1,))
    for module in model.downs[0][1].branch, model.stem[0][1], model:  # a sum follows the first, a ReLU the second
        fsdp.fully_shard(module, mesh=mesh)
    return model


def evaluated_and_trained(model, x):
    """Twice each, since layers learn from their first call, and DDP refuses a step after one that missed a gradient."""
    with torch.no_grad():
        evaluated = [model.eval()(x()).F for _ in range(2)][-1]
    for _ in range(2):
        model.train().zero_grad()
        model(x()).F.square().sum().backward()
    gradients = [weight.grad for weight in model.parameters()]
    return evaluated, [(g.full_tensor() if hasattr(g, "full_tensor") else g).flatten() for g in gradients]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp1, with_fsdp2])
def test_distributed_wrappers_see_the_features(net, make, wrap, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    x = partial(make, *inputs(device, torch.float64, 200))
    backend = "gloo" if device == "cpu" else "nccl"
    distributed.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        found = evaluated_and_trained(wrap(copy.deepcopy(net.to(device, torch.float64)), device), x)
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(found, evaluated_and_trained(net, x))


def test_sites_are_freed_without_the_garbage_collector(net, make):
    gc.disable()
    try:
        x = make(*inputs("cpu"))
        y = net(x)
        known = x._manager._lattices.values() if hasattr(x, "_manager") else [x.kmaps[s].lattice for s in x.cmaps]
        lattices = [weakref.ref(lattice) for lattice in known]
        del x, y, known
        assert [lattice() for lattice in lattices] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_trace_is_refused(net, make):
    features, coordinates = inputs("cpu")
    with pytest.raises(RuntimeError, match="freeze"):
        torch.jit.trace(lambda values: net(make(values, coordinates)).F, features)


class Steps:
    """A program that calls its layers one by one."""

    def __init__(self, api, make, device):
        self.conv, self.norm = (layer.to(device).eval() for layer in map(with_statistics, api.layers(4, 4, 3)))
        self.relu, self.relu_ = api.relu(), api.relu(True)
        self.vectors = next(layer for layer in self.norm.modules() if isinstance(layer, nn.BatchNorm1d))
        self.input = lambda: self.relu(make(*inputs(device)))  # whose features the program has not held

    def kernel_edited(self, x):
        y = self.conv(x)
        self.conv.kernel.data.mul_(2)
        return y

    def norm_edited(self, x):
        y = self.norm(self.conv(x))
        self.vectors.running_mean.data.add_(1)
        return y

    def input_edited(self, x):
        y = self.norm(self.conv(x))
        x.F.data.zero_()
        return y

    def held_input_edited(self, x):
        features = x.F
        y = self.conv(x)
        features.data.zero_()
        return y

    def input_rectified(self, x):
        x = self.conv(x)
        y = self.conv(x)
        self.relu_(x)
        return y + x

    def residual_edited(self, x):
        shortcut = self.conv(self.conv(x))
        y = self.norm(self.conv(x)) + shortcut
        shortcut.F.data.zero_()
        return self.relu(y)

    def every_step_kept(self, x):
        a = self.conv(x)
        b = self.norm(a)
        c = x + b
        d = self.relu(c)
        return self.norm(d + c + b + a)

    def rectified_through_an_alias(self, x):
        y = self.norm(self.conv(x))
        self.relu_(y)
        return y

    def added_to_itself(self, x):
        y = self.conv(x)
        y += y
        return self.norm(self.norm(y))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("program", [name for name in vars(Steps) if not name.startswith("_")])
def test_a_convolution_that_waits_gives_what_it_would_have_given_at_once(program, mode, api, make, device):
    found = []
    for context in torch.enable_grad, mode:  # with gradients nothing waits
        torch.manual_seed(0)
        steps = Steps(api, make, device)
        with context():
            y = getattr(steps, program)(steps.input())
        found.append(y.F)
    assert not found[1].requires_grad
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("reads", [False, True])
def test_a_norm_that_expects_a_relu_in_training(reads, api, make, device):
    """The second call applies the ReLU at once. It may turn out that the norm's own result is wanted too."""
    steps, found = Steps(api, make, device), []
    steps.norm.train()
    for _ in range(2):
        y = steps.norm(steps.conv(steps.input()))
        features = steps.relu(y).F * (y.F if reads else 1)
        found.append([features, *torch.autograd.grad(features.sum(), [steps.conv.kernel, *steps.norm.parameters()])])
    torch.testing.assert_close(*found, **({} if reads else {"rtol": 0, "atol": 0}))
    assert found[1][0].grad_fn is not None and steps.vectors.num_batches_tracked == 2


def test_a_norms_result_can_be_read_after_its_weights_have_changed(api, make, device):
    steps = Steps(api, make, device)
    steps.norm.train()
    results = [steps.norm(steps.conv(steps.input()))]
    steps.relu(results[0])
    results.append(steps.norm(steps.conv(steps.input())))
    steps.relu(results[1]).F.sum().backward()
    torch.optim.SGD(steps.norm.parameters(), 0.1).step()
    steps.vectors.bias.data.add_(1)
    torch.testing.assert_close(results[1].F, results[0].F)


def test_activation_checkpointing(net, make, device):
    features, coordinates = inputs(device)
    for _ in range(2):  # the first call learns which norms a ReLU follows
        y = checkpoint(lambda values: net.to(device)(make(values, coordinates)).F, features, use_reentrant=False)
        found = torch.autograd.grad(y.square().mean(), list(net.parameters()))
    torch.testing.assert_close(list(found), results(net, make(features, coordinates))[1:], rtol=0, atol=0)


def assign_features(steps, x, y):
    setattr(x, "_F" if hasattr(x, "_manager") else "F", x.F + y.F)
    return x


def add_to_the_features(steps, x, y):
    x.F.add_(y.F)
    return x


@pytest.mark.parametrize("change", [lambda steps, x, y: steps.relu_(x) + y, assign_features, add_to_the_features])
def test_a_checkpointed_block_whose_input_changes_is_refused(change, api, make, device):
    steps = Steps(api, make, device)
    x = steps.conv(steps.input())
    y = change(steps, x, checkpoint(lambda x: steps.conv(steps.relu(x)), x, use_reentrant=False))
    with pytest.raises(RuntimeError, match=r"activation checkpointing .* the features of its sparse input changed"):
        y.F.sum().backward()


def test_a_checkpointed_residual_is_right_or_refused(api, make, device):
    steps = Steps(api, make, device)
    steps.norm.train()

    def block(x):
        y = steps.norm(steps.conv(x))
        nn.functional.dropout(y.F, 0.5, inplace=True)  # for which `checkpoint` must find the device
        return y

    def gradients(call, add):
        torch.manual_seed(0)
        x = steps.norm(steps.conv(steps.input()))
        return torch.autograd.grad(add(x, call(block, x)).F.square().sum(), steps.conv.kernel)

    checkpointed, expected = partial(checkpoint, use_reentrant=False), gradients(lambda f, x: f(x), operator.add)
    torch.testing.assert_close(gradients(checkpointed, operator.add), expected)
    if api.__name__ == "Minkowski":
        with pytest.raises(RuntimeError, match="activation checkpointing"):
            gradients(checkpointed, operator.iadd)
    else:  # whose `+=` makes a new tensor
        torch.testing.assert_close(gradients(checkpointed, operator.iadd), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.__version__ < (2, 11), reason="an older compiler misses a guard on these tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_compiling_changes_nothing(mode, api, make):
    steps = Steps(api, make, "cpu")
    with mode():
        found = torch.compile(steps.every_step_kept, backend="eager")(steps.input())
        torch.testing.assert_close(found.F, steps.every_step_kept(steps.input()).F)


def test_a_block_runs_as_one_convolution(api, make, device):
    steps = Steps(api, make, device)
    with torch.no_grad():
        x = steps.input()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = steps.norm(steps.conv(x))
            y += x
            assert steps.relu_(y).F.min() == 0
    names = [event.name for event in profile.events()]
    assert names.count("spconv::conv") == 1
    assert not {"spconv::batch_norm", "aten::add_", "aten::add", "aten::relu_"} & set(names)


def wrapped(function, note):
    return lambda *args: note() or function(*args)


WATCHERS = {
    "hook": lambda layer, note, patch: layer.register_forward_hook(lambda *_: note()),
    "pre-hook": lambda layer, note, patch: layer.register_forward_pre_hook(lambda *_: note()),
    "global hook": lambda layer, note, patch: nn.modules.module.register_module_forward_hook(
        lambda module, *_: note() if module is layer else None
    ),
    "own forward": lambda layer, note, patch: setattr(layer, "forward", wrapped(layer.forward, note)),
    "class's forward": lambda layer, note, patch: patch.setattr(
        type(layer), "forward", wrapped(type(layer).forward, note)
    ),
    "every call": lambda layer, note, patch, call=nn.Module.__call__: patch.setattr(
        nn.Module, "__call__", lambda module, x: (module is layer and note()) or call(module, x)
    ),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_whatever_watches_a_layer_sees_its_call(watcher, api, make):
    steps = Steps(api, make, "cpu")
    x, net, calls = steps.input(), nn.Sequential(steps.conv, steps.norm, steps.relu), []
    layers, expected = list(net.modules())[1:], net(x).F
    for layer in layers:
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            with WATCHERS[watcher](layer, partial(calls.append, layer), patch) or contextlib.nullcontext():
                torch.testing.assert_close(net(x).F, expected)
            vars(layer).pop("forward", None)
    assert calls == layers


def test_a_result_is_read_as_it_was_made(api, make, device):
    steps = Steps(api, make, device)
    with torch.no_grad():
        plain = steps.conv(steps.input())
        with torch.autocast(device, torch.bfloat16):
            assert plain.F.dtype is torch.float32
            cast = steps.norm(steps.conv(steps.conv(steps.input())))
        assert cast.F.dtype is torch.bfloat16

        steps.relu(steps.norm(steps.conv(steps.input())))  # from here on the norm's vectors are not copied
        y = steps.norm(steps.conv(steps.input()))
        steps.vectors.weight.add_(1)
        with pytest.raises(RuntimeError, match="changed before its result was read"):
            y.F.sum()


@pytest.mark.cuda
def test_a_result_from_another_stream(api, make):
    steps, stream = Steps(api, make, "cuda"), torch.cuda.Stream()
    with torch.no_grad():
        expected = steps.norm(steps.conv(steps.input())).F
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            y = steps.norm(steps.conv(steps.input()))
        stream.synchronize()
        assert torch.equal(y.F, expected)


def test_the_benchmark_runs(script, device, tmp_path, capsys, monkeypatch):
    street_scan()[::2000].tofile(tmp_path / "scan.bin")
    names = script["main"].__globals__
    monkeypatch.setitem(names, "MinkUNet", lambda *_: MinkUNet(4, *WIDTHS))
    monkeypatch.setitem(names, "UNet", partial(names["UNet"], widths=WIDTHS[0], up_widths=WIDTHS[1]))
    script["main"]([str(tmp_path / "scan.bin"), "--calls=1", "--device", device])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == [f"unet/{mode}/fp{bits}" for mode in ("infer", "train") for bits in (16, 32)]
    assert all(float(row[column]) > 0 for row in rows for column in (2, 3, 5))


@pytest.mark.parametrize("library", ["minkowski", "torchsparse"])
def test_results_recorded_from_the_originals(library, monkeypatch):
    if "SPCONV_RECORDED" not in os.environ:
        pytest.skip("SPCONV_RECORDED names no folder of recordings")
    folder = Path(os.environ["SPCONV_RECORDED"])
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    cases = importlib.import_module(f"{library}_cases").CASES
    assert importlib.import_module("compare").compare(cases, folder / f"{library}.npz") == 0
