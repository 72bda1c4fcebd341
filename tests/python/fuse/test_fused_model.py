"""A fused model is a module like any other: it can be changed, copied, saved, moved and compiled."""

import copy
import subprocess
import sys

import pytest
import torch
from blocks import (
    AroundASequence,
    Block,
    C,
    Detector,
    WithAssertion,
    WithHelper,
    assert_agree,
    block_with,
    conv,
    hooked,
    prepared,
    saved_and_loaded,
    scan,
    separate_steps,
)
from torch import nn

import spconv.pytorch as sp
from cases import assert_same, needs_tracing


def test_original_is_untouched():
    model = prepared(Detector()).train()
    state, classes = copy.deepcopy(model.state_dict()), [type(m) for m in model.modules()]
    fused = sp.fuse(model)
    assert_agree(fused, copy.deepcopy(model).eval())
    torch.testing.assert_close(fused.state_dict(), state, rtol=0, atol=0)
    for tensor in fused.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [type(m) for m in model.modules()] == classes and model.calls == 0
    assert all(m.training for m in model.modules()) and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    "change",
    [
        lambda m: hooked(m.bn2),
        lambda m: m.bn2.train(),
        lambda m: setattr(m, "bn1", nn.Identity()),
        lambda m: setattr(m, "norm_name", "bn2"),
        lambda m: setattr(m, "shortcut", None),
        lambda m: m.shortcut.add(nn.Sigmoid()),
        lambda m: m.bn2.running_mean.data.add_(1),
    ],
)
def test_later_changes_take_effect(change):
    model = prepared(WithAssertion(True))
    fused = sp.fuse(model)
    change(model), change(fused)
    assert_agree(fused, model)


def test_other_arguments_run_the_forward_as_written():
    model = prepared(AroundASequence())
    fused = sp.fuse(model)
    assert_agree(lambda x: fused(x, -1.0), lambda x: model(x, -1.0))
    assert_agree(lambda x: fused(x=x), model)
    flexible = block_with(lambda self, x: self.first_half(x) if isinstance(x, sp.SparseConvTensor) else -x)
    assert sp.fuse(flexible)(torch.ones(1)).item() == -1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, sp.fuse])
def test_copy_is_fused_and_has_its_own_weights(duplicate, device):
    model = prepared(sp.SparseSequential(Block(True), WithHelper()), device)
    fused = sp.fuse(model)
    twin = duplicate(fused)
    fused[0].conv1.weight.zero_()
    assert not separate_steps(twin, scan(device))
    assert_agree(twin, model, device)


@pytest.mark.slow
def test_saved_model_opens_in_a_new_process(tmp_path):
    fused, x = sp.fuse(prepared(sp.SparseSequential(conv(), nn.SyncBatchNorm(C), sp.SparseReLU()))), scan()
    torch.save((fused, x, fused(x).features), tmp_path / "model.pt")
    code = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert m(x).features.equal(y)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fused_model_moves_to_another_device_and_dtype(dtype, device):
    model = prepared(Block(True))
    x = scan(device, dtype=dtype)
    actual = sp.fuse(model).to(device, dtype)(x).features
    exact = model.to(dtype).double()(x.to("cpu", torch.float64)).features
    # A few roundings of values as large as the largest, through two layers.
    torch.testing.assert_close(
        actual.double().cpu(), exact, rtol=0, atol=16 * torch.finfo(dtype).eps * exact.max().item()
    )
    assert actual.dtype == dtype


@pytest.mark.parametrize("style", [Block, WithAssertion])
def test_autocast_gives_the_same_dtype(style, device):
    model, x = prepared(style(), device, torch.float32), scan(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        actual, expected = sp.fuse(model)(x).features, model(x).features
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-4 * expected.max().item())


def test_training_is_refused_and_input_gradients_are_right(device):
    model = prepared(Block(True), device)
    fused, x = sp.fuse(model), scan(device)
    with pytest.raises(RuntimeError, match="a fused model is for inference"):
        nn.Sequential(fused).train()
    assert not fused.eval()(x).features.requires_grad
    x.features.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).features.square().sum(), x.features) for m in (fused, model)))


def test_a_tensor_kept_from_training_is_named(device):
    model = prepared(sp.SparseSequential(Block()), device)
    model[0].kept = {"features": model(scan(device)).features}
    with pytest.raises(RuntimeError, match=r"0\.kept holds a tensor that autograd recorded"):
        sp.fuse(model)


def test_bare_layer_and_bad_argument():
    layer, x = prepared(conv()), scan()
    assert_same(sp.fuse(layer)(x), layer(x))
    with pytest.raises(TypeError, match=r"fuse takes a torch\.nn\.Module, got function"):
        sp.fuse(lambda x: x)


@needs_tracing
@pytest.mark.slow
def test_fused_model_compiles_whole(device):
    torch.compiler.reset()
    model = prepared(sp.SparseSequential(Block(True), sp.SparseConv3d(C, C, 3, 2), nn.BatchNorm1d(C)), device)
    assert_agree(torch.compile(sp.fuse(model), fullgraph=True, backend="aot_eager"), model, device)
