"""A fused model gives what the model gives, folds what is safe to fold, and says what it left."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import spconv
import spconv.pytorch as sp
from cases import assert_same, random_sites, sparse

C = 4


def conv(kernel=3, api=sp, **options):
    return api.SubMConv3d(C, C, kernel, **options)


def prepared(model, device="cpu", dtype=torch.float64):
    """In eval mode, with norms that are far from doing nothing."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return model.to(device, dtype).eval()


def scan(device="cpu", rows=60, api=sp, dtype=torch.float64):
    sites = random_sites(rows, device=device, seed=rows)
    return sparse(sites, torch.randn(rows, C, generator=torch.Generator().manual_seed(rows)).to(device, dtype), api=api)


def contents(value):
    if isinstance(value, sp.SparseConvTensor):
        return value.features, value.indices, value.spatial_shape, dict.fromkeys(value.indice_dict, 0)
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    return [contents(item) for item in value] if isinstance(value, list | tuple) else value


def assert_agree(fused, model, device="cpu", api=sp, rows=60):
    """In their results, and in what they do to their input."""
    x, y = scan(device, rows, api), scan(device, rows, api)
    with torch.no_grad():
        torch.testing.assert_close(contents([fused(x), x]), contents([model(y), y]), rtol=1e-10, atol=1e-10)


def separate_steps(model, x):
    """The norms, adds and ReLUs that Python runs by themselves."""
    names = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__.strip("_") in ("batch_norm", "add", "iadd", "relu"):
                names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Watch():
        model(x)
    return names


def replace_feature(out, features):
    if "replace_feature" in out.__dir__():
        return out.replace_feature(features)
    out.features = features
    return out


class Block(sp.SparseModule):
    def __init__(self, shortcut=False, api=sp):
        super().__init__()
        self.conv1, self.conv2 = conv(api=api, indice_key="a"), conv(api=api, indice_key="a", bias=False)
        self.bn1, self.bn2, self.relu = nn.BatchNorm1d(C), nn.BatchNorm1d(C), nn.ReLU(inplace=True)
        self.shortcut = api.SparseSequential(conv(api=api), nn.BatchNorm1d(C), self.relu) if shortcut else None

    def first_half(self, x):
        y = self.conv1(x)
        return y.replace_feature(torch.relu(self.bn1(y.features)))

    def forward(self, x):
        y = self.conv2(self.first_half(x))
        skip = x if self.shortcut is None else self.shortcut(x)
        return y.replace_feature(torch.relu(self.bn2(y.features) + skip.features))


class WithHelper(Block):
    def forward(self, x):
        identity = x
        out = self.conv1(x)
        out = replace_feature(out, self.bn1(out.features))
        out = replace_feature(out, self.relu(out.features))
        out = self.conv2(out)
        out = replace_feature(out, self.bn2(out.features))
        if self.shortcut is not None:
            identity = self.shortcut(x)
        out = replace_feature(out, out.features + identity.features)
        return replace_feature(out, self.relu(out.features))


class WithAssertion(Block):
    norm_name = "bn1"

    @property
    def norm1(self):
        return getattr(self, self.norm_name)

    def forward(self, x):
        identity = x.features
        assert x.features.dim() == 2, f"x.features.dim()={x.features.dim()}"
        out = self.conv1(x)
        out = self.conv2(replace_feature(out, F.relu(self.norm1(out.features), inplace=True)))
        features = self.bn2(out.features)
        if self.shortcut:
            identity = self.shortcut(x).features
        features += identity
        return replace_feature(out, features.relu_())


class AddsSparseTensors(Block):
    def __init__(self, shortcut=False, api=sp):
        super().__init__(shortcut, api)
        self.bn1, self.bn2, self.act = nn.SyncBatchNorm(C), sp.SparseBatchNorm(C), sp.SparseReLU()

    def forward(self, x):
        skip = self.shortcut(x) if isinstance(self.shortcut, nn.Module) and not isinstance(x, torch.Tensor) else x
        return self.act(skip + self.bn2(self.conv2(self.first_half(x))))


class AroundASequence(Block):
    def __init__(self, shortcut=False, api=sp):
        super().__init__(shortcut, api)
        first = api.SparseSequential(self.conv1, self.bn1)
        self.body = api.SparseSequential(first, nn.Dropout(), self.relu, self.conv2, nn.Sequential(self.bn2))

    def forward(self, x, scale=None):
        out = self.body(x)
        out += x if self.shortcut is None else self.shortcut(x)
        return out.replace_feature(F.relu(out.features if scale is None else out.features * scale))


class AssignsFeatures(Block):
    def forward(self, x):
        out = self.conv1(x)
        out.features = self.relu(self.bn1(out.features))
        out = self.conv2(out)
        out.features = self.bn2(out.features)
        out.features += (x if self.shortcut is None else self.shortcut(x)).features
        out.features = self.relu(out.features)
        return out


STYLES = [(style, sp) for style in (Block, WithHelper, WithAssertion, AddsSparseTensors, AroundASequence)]
STYLES += [(AssignsFeatures, spconv), (AroundASequence, spconv)]


@pytest.mark.parametrize("shortcut", [False, True])
@pytest.mark.parametrize(("style", "api"), STYLES)
def test_block_folds_whole(style, api, shortcut, device):
    model = prepared(style(shortcut, api), device)
    fused = sp.fuse(model)
    report = fused.fusion_report()
    assert report.left == []
    assert sorted((bool(f.norm), f.relu) for f in report.folded) == [(True, True)] * (2 + shortcut)
    assert sum(f.add for f in report.folded) == 1
    assert separate_steps(model, scan(device, api=api))
    assert not separate_steps(fused, scan(device, api=api))
    for rows in (60, 1, 0):
        assert_agree(fused, model, device, api, rows)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        down = sp.SparseSequential(sp.SparseConv3d(C, C, 3, 2, 1, indice_key="down"), nn.BatchNorm1d(C), nn.ReLU())
        up = sp.SparseSequential(sp.SparseInverseConv3d(C, C, 3, "down"), nn.BatchNorm1d(C))
        self.stages = nn.ModuleList([sp.SparseSequential(Block(), nn.BatchNorm1d(C), nn.ReLU(), down), up])
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for stage in self.stages:
            x = stage(x)
        return {"features": x, "calls": self.calls}

    def describe(self):
        return f"{self.calls} calls"


def test_children_of_a_forward_that_is_left_are_fused(device):
    model = prepared(Detector(), device)
    fused = sp.fuse(model)
    assert_agree(fused, model, device)
    assert isinstance(fused, Detector) and fused.describe() == "1 calls"
    assert str(fused.fusion_report()).splitlines() == [
        "Folded into 4 convolutions:",
        "  stages.0.3.0: stages.0.3.1, relu",
        "  stages.0.0.conv1: stages.0.0.bn1, relu",
        "  stages.0.0.conv2: stages.0.0.bn2, add, relu",
        "  stages.1.0: stages.1.1",
        "Left:",
        "  forward: it assigns the attribute calls",
        "  stages.0.1, 2: it does not follow a convolution",
    ]


class MakesItsTensor(Block):
    def forward(self, x):
        return self.first_half(sp.SparseConvTensor(x.features, x.indices, spatial_shape=self.shape, batch_size=2))


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_shape_kept_as_a_list_or_an_array_folds_and_may_be_edited(kind, device):
    model = prepared(MakesItsTensor(), device)
    model.shape = kind([9, 9, 9])
    fused = sp.fuse(model)
    assert fused.fusion_report().folded == [("conv1", "bn1", False, True)]
    model.shape[0] = fused.shape[0] = 11
    assert_agree(fused, model, device)
    model.shape = fused.shape = kind([12, 9, 9])
    assert_agree(fused, model, device)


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


LOG = []
COUNT = 0


def used_twice(self, x):
    y = self.conv1(x)
    normed = self.bn1(y.features)
    return y.replace_feature(F.relu(normed) - normed)


def returned_too(self, x):
    y = self.conv1(x)
    return y, y.replace_feature(self.bn1(y.features))


def overwritten_and_returned(self, x):
    y = self.conv1(x)
    self.relu(y.features)
    return y


def added_to_itself(self, x):
    y = self.conv1(x)
    return y + y


def overwrites_the_residual(self, x):
    skip = x.features
    skip += self.conv1(x).features
    return x


def overwrites_the_input_meanwhile(self, x):
    y = self.conv1(x)
    return y.features + self.relu(x.features)


def edits_the_input_meanwhile(self, x):
    y = self.conv1(x)
    x.features.mul_(2)
    return y.features + x.features


def reads_the_sites_meanwhile(self, x):
    y = self.conv1(x)
    return y.features + self.conv2(y.replace_feature(x.features)).features * 2


def in_another_order(self, x):
    return self.bn1(self.relu(self.conv1(x).features))


def adds_a_parameter(self, x):
    return self.conv1(x).features + self.bn1.bias


def uses_add_input(self, x):
    return self.bn1(self.conv1(x, x).features)


def appends(self, x):
    LOG.append(1)
    return self.first_half(x)


def counts(self, x):
    global COUNT
    COUNT += 1
    return self.first_half(x)


def prints(self, x):
    print("called")
    return self.first_half(x)


def branches_on_rows(self, x):
    return self.first_half(x) if x.features.shape[0] > 10 else x


def branches_on_a_mode(self, x):
    return x if torch.is_grad_enabled() else self.first_half(x)


def branches_on_a_result(self, x):
    extra = self.nothing(x)
    return self.first_half(x) if extra is None else self.first_half(self.first_half(x))


def branches_on_a_type(self, x):
    return self.first_half(x) if isinstance(self.nothing(x), sp.SparseConvTensor) else x


def branches_on_an_attribute(self, x):
    return self.first_half(x) if x.grid is None else x


def branches_on_identity(self, x):
    return self.first_half(x) if x.features is x.features else x


def changes_precision(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.first_half(x)


def passes_on_a_list(self, x):
    return self.conv1(x).features.view(self.sizes)


class Nothing(nn.Module):
    def forward(self, x):
        return None


LEFT = {
    used_twice: "relu: its input is used elsewhere too",
    returned_too: "bn1: its input is used elsewhere too",
    overwritten_and_returned: "relu: its input is used elsewhere too",
    added_to_itself: "add: its input is used elsewhere too",
    overwrites_the_residual: "add: it overwrites its other operand",
    overwrites_the_input_meanwhile: "add: relu runs between it and conv1",
    edits_the_input_meanwhile: "add: mul_ runs between it and conv1",
    reads_the_sites_meanwhile: "add: another step runs between it and conv1",
    in_another_order: "bn1: a convolution applies one norm, one add and one ReLU, in that order",
    adds_a_parameter: "add: it adds a parameter or buffer",
    uses_add_input: "conv1: it is not called with just one tensor",
    appends: "forward: it uses LOG",
    counts: "forward: it assigns a global variable",
    passes_on_a_list: "forward: it passes on sizes, which is not a constant",
    prints: "forward: it calls print",
    branches_on_rows: "forward: it needs a value that depends on its input",
    branches_on_a_mode: "forward: it needs a value that depends on its input",
    branches_on_a_result: "forward: it asks whether a value is None",
    branches_on_a_type: "forward: it asks for the type",
    branches_on_an_attribute: "forward: it reads the attribute grid",
    branches_on_identity: "forward: it compares objects with `is`",
    changes_precision: "forward: it has a try or with statement",
}


def block_with(forward):
    block = type("Custom", (Block,), {"forward": forward})()
    block.nothing, block.sizes = Nothing(), [-1, 2]
    return block


@pytest.mark.parametrize("forward", LEFT, ids=lambda forward: forward.__name__)
def test_what_is_not_proved_safe_is_left(forward, capsys):
    model = prepared(block_with(forward))
    effects = len(LOG), COUNT
    fused = sp.fuse(model)
    assert LEFT[forward] in str(fused.fusion_report())
    assert (len(LOG), COUNT, capsys.readouterr().out) == (*effects, "")
    assert_agree(fused, model)


class Doubles(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(module):
    module.register_forward_hook(lambda _, inputs, output: output + output)
    return module


@pytest.mark.parametrize(
    ("members", "left"),
    [
        (lambda: (conv(), Doubles(C)), ("1", "its class has a forward of its own")),
        (lambda: (conv(), hooked(nn.BatchNorm1d(C))), ("1", "it has hooks, or its forward was replaced")),
        (lambda: (hooked(conv()), nn.BatchNorm1d(C)), ("0", "it has hooks, or its forward was replaced")),
        (lambda: (conv(), nn.BatchNorm1d(C, track_running_stats=False)), ("1", "it has no running statistics")),
        (lambda: (nn.BatchNorm1d(C), nn.ReLU()), ("0", "it does not follow a convolution")),
        (lambda: (sp.SparseAvgPool3d(2), nn.BatchNorm1d(C)), ("1", "it does not follow a convolution")),
        (
            lambda: (sp.conv.SparseConvolution(3, C, C, act_type=spconv.core.Activation.Sigmoid), nn.BatchNorm1d(C)),
            ("1", "0 has an activation of its own"),
        ),
    ],
)
def test_layers_that_are_left(members, left, device):
    model = prepared(sp.SparseSequential(*members(), conv(), nn.ReLU()), device)
    fused = sp.fuse(model)
    report = fused.fusion_report()
    assert report.left[0] == left and report.folded == [("2", None, False, True)]
    assert_agree(fused, model, device)


@pytest.mark.parametrize(
    "options",
    [{"kernel": 1}, {"groups": 2}, {"groups": C}, {"kernel": 1, "groups": 2}, {"algo": sp.ConvAlgo.Native}],
    ids=["pointwise", "grouped", "depthwise", "grouped-pointwise", "native"],
)
def test_every_kind_of_convolution_takes_an_epilogue(options, device):
    model = Block()
    model.conv2 = conv(**options)
    fused = sp.fuse(prepared(model, device))
    assert fused.fusion_report().folded[-1] == ("conv2", "bn2", True, True)
    assert_agree(fused, model, device)


class WithToolbox(Block):
    def __init__(self):
        super().__init__()
        self.onto = sp.SparseConvOnto3d(C, C, 2, 2, transposed=True)
        self.down = sp.SparseSequential(sp.SparseSumPool3d(2), sp.SparseInstanceNorm(C), conv(), nn.ReLU())
        self.pooled = sp.SparseSequential(
            conv(), self.relu, sp.SparseMaxPool3d(2, indice_key="max"), sp.SparseMaxUnpool3d(2, "max")
        )
        self.total = sp.SparseGlobalSumPool()

    def forward(self, x):
        y = self.onto(self.down(x), self.pooled(self.first_half(x)))
        y = y.replace_feature(torch.relu(self.bn2(y.features) + x.features))
        return sp.broadcast_mul(y, self.total(x))


def test_toolbox_layers_run_as_they_are(device):
    model = prepared(WithToolbox(), device)
    fused = sp.fuse(model)
    report = fused.fusion_report()
    assert [folded.conv for folded in report.folded] == ["down.2", "conv1", "pooled.0"]
    assert [left.name for left in report.left] == ["onto", "bn2", "add", "relu"]
    for rows in (60, 0):
        assert_agree(fused, model, device, rows=rows)


def test_shared_modules(device):
    first, second, norm = conv(), conv(), nn.BatchNorm1d(C)
    model = prepared(sp.SparseSequential(first, norm, first, nn.ReLU(), second, norm, first), device)
    fused = sp.fuse(model)
    assert len(fused.fusion_report().folded) == 3
    assert_agree(fused, model, device)


def test_residual_that_broadcasts(device):
    model = prepared(block_with(lambda self, x: F.relu(self.bn1(self.conv1(x).features) + x.features[:1])), device)
    assert_agree(sp.fuse(model), model, device)


def test_sum_of_different_sites_is_still_refused(device):
    fused = sp.fuse(prepared(block_with(lambda self, a, b: self.conv1(a) + self.conv2(b)), device))
    assert fused.fusion_report().folded == [("conv1", None, True, False)]
    a, b = (sparse(random_sites(20, device=device, seed=seed), C, torch.float64) for seed in range(2))
    with pytest.raises(ValueError, match="needs the same sites"):
        fused(a, b)


def test_1x_layers_with_one_key_keep_their_order():
    model = AssignsFeatures(True, spconv)
    model.conv1.indice_key, model.shortcut[0].indice_key, model.shortcut[0].dilation = None, "a", 2
    prepared(model)
    with pytest.warns(UserWarning, match="runs on the stored rulebook"):
        assert_agree(sp.fuse(model), model, api=spconv)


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


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, sp.fuse])
def test_copy_is_fused_and_has_its_own_weights(duplicate, device):
    model = prepared(sp.SparseSequential(Block(True), WithHelper()), device)
    fused = sp.fuse(model)
    twin = duplicate(fused)
    fused[0].conv1.weight.zero_()
    assert not separate_steps(twin, scan(device))
    assert_agree(twin, model, device)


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


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="sparse layers enter graphs from PyTorch 2.11")
def test_fused_model_compiles_whole(device):
    torch.compiler.reset()
    model = prepared(sp.SparseSequential(Block(True), sp.SparseConv3d(C, C, 3, 2), nn.BatchNorm1d(C)), device)
    assert_agree(torch.compile(sp.fuse(model), fullgraph=True, backend="aot_eager"), model, device)
