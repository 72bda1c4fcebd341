"""to_int8: its arithmetic, what it takes and refuses, fine-tuning, and shipping. ops/ tests the kernels."""

import copy
import io
import pickle

import pytest
import torch
from exported import (
    LIMITS,
    Then,
    after_voxelizer,
    assert_equals_eager,
    assert_same_results,
    cloud,
    contents,
    int8_network,
    needs_program,
    trained,
    voxelize,
    write,
)
from torch import nn
from torch.nn import functional

import spconv.pytorch as sp
from cases import random_sites, sparse
from spconv import models

pytestmark = pytest.mark.slow

ROUNDING = 0.05  # of a result's norm, after a dozen layers with random weights


def scan(seed=0, device="cpu", channels=16, dtype=torch.float32, **sizes):
    torch.manual_seed(seed)
    return sparse(random_sites(**sizes, device=device, seed=seed), channels, dtype)


class Block(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = sp.SubMConv3d(16, 16, 3), sp.SubMConv3d(16, 16, 3, bias=False)
        self.norm, self.last = nn.BatchNorm1d(16).eval(), sp.SubMConv3d(32, 16, 3)
        for vector in self.norm.weight.data, self.norm.bias.data, self.norm.running_mean:
            vector.uniform_(-2, 2)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        a = self.first(x).features.relu()
        b = (self.norm(self.second(x.replace_feature(a)).features) + a).relu()
        return self.last(x.replace_feature(torch.cat([b, a], 1)))


def simulated(block, x, input_scale, scale):
    """The block on dense arrays in fp64, with the rounding that docs/int8.md describes, and gradients through it."""

    def rounded(values, step):
        values = torch.where(values.abs() > 127.0001 * step, (127 * step * values.sign()).detach(), values)
        return values + ((values / step).round() * step - values).detach()

    def convolve(features, weight, bias):
        weight = rounded(weight, weight.detach().abs().amax((1, 2, 3, 4), keepdim=True) / 127)
        array = functional.conv3d(sites.scatter(features), weight.movedim(-1, 1), bias, padding=1)
        return sites.gather(array)

    block, sites = copy.deepcopy(block).to("cpu", torch.float64), random_sites()
    norm = block.norm
    factor = norm.weight / (norm.running_var + norm.eps).sqrt()
    folded = block.second.weight * factor.view(-1, 1, 1, 1, 1), norm.bias - norm.running_mean * factor
    leaves = [x.features.cpu().double(), *block.first.parameters(), *folded, *block.last.parameters()]
    features, *weights = leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    a = rounded(convolve(rounded(features, input_scale), *weights[:2]).relu(), scale)
    b = rounded((convolve(a, *weights[2:4]) + a).relu(), scale)
    return convolve(torch.cat([b, a], 1), *weights[4:]), leaves


def steps_of(model, example, file):
    sp.export(model, example, file, **(LIMITS if isinstance(example, torch.Tensor) else {"max_voxels": 200}))
    return contents(file)[0]["steps"]


def test_values_and_gradients_are_those_of_the_stated_rounding(device, file):
    block, x = Block().to(device), scan(0, device)
    examples = [x.replace_feature(0.7 * x.features)]  # so that some values are clamped
    real, fake = sp.to_int8(block, examples), sp.to_int8(block, examples, fake=True)
    steps = steps_of(real, x, file)
    assert [step["op"] for step in steps] == ["quantize", *["int8_convolution"] * 2, "concatenate", "int8_convolution"]
    assert steps[1]["output_scale"] == steps[2]["output_scale"] and steps[2]["residual"] == 2
    expected, leaves = simulated(block, x, steps[0]["scale"], steps[1]["output_scale"])
    assert_same_results(real(x).features.cpu(), expected, 1e-3)  # a few ties may go the other way

    x.features.requires_grad_()
    assert not real(x).features.requires_grad
    actual, direction = fake(x).features, torch.randn(expected.shape)
    assert torch.equal(actual, real(x).features)
    gradients = torch.autograd.grad(actual, [x.features, *fake.parameters()], direction.to(device))
    expected = torch.autograd.grad(expected, leaves, direction.double())
    assert_same_results([g.cpu().flatten() for g in gradients], [g.flatten() for g in expected], 1e-3)


MODELS = {
    "residual": lambda: models.CenterPoint(4, (16, 32, 16, 16, 16))[:2].append(sp.ToDense()),
    "unet": lambda: sp.SparseSequential(models.MinkUNet(4, (16, 16, 32), (32, 16)), sp.SubMConv3d(16, 3, 3)),
    "pooled": lambda: models.DOPSUNet(4, (16, 16)),
    "spread": lambda: sp.SparseSequential(
        sp.SubMConv3d(4, 16, 1),
        nn.GELU(),
        sp.SparseConvTranspose3d(16, 32, 2, 2),
        nn.Linear(32, 16),
        sp.SubMConv3d(16, 16, 3, groups=2),
    ),
}


KEPT = {"residual": ["1.level0.1"]}  # a sum in 16 bits, which rounds otherwise unless it is folded


def fitted(name, device="cpu", dtype=torch.float32):
    return trained(after_voxelizer(MODELS[name]()), device, dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("residual", torch.float16), ("unet", torch.float32), ("pooled", torch.float32), ("spread", torch.bfloat16)],
)
def test_is_near_the_model_and_the_same_when_shipped(name, dtype, device, file, tmp_path):
    model, points = fitted(name, device, dtype), cloud(600, 0).to(device)
    before = copy.deepcopy(model.state_dict())
    int8 = sp.to_int8(model, (cloud(count, 0).to(device) for count in (0, 100, 600)), keep=KEPT.get(name, ()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not {tensor.data_ptr() for tensor in int8.state_dict().values()} & {p.data_ptr() for p in model.parameters()}
    assert_same_results(int8(points), model(points), 2 * ROUNDING)

    captured = sp.capture(int8, points, **LIMITS)
    sp.export(int8, points, file, **LIMITS)
    assert b'"spconv_version":"2"' in file.read_bytes()
    loaded = sp.load(file, device)
    for other in cloud(200, 1).to(device), points[:1], points[:0]:
        assert_same_results(captured(other), int8(other), share=0)
        assert_same_results(loaded(other), int8(other), share=0)


@needs_program
@pytest.mark.parametrize(("name", "dtype"), [("residual", torch.float16), ("unet", torch.float32)])
def test_equals_cpp(name, dtype, device, file, tmp_path):
    int8 = sp.to_int8(fitted(name, device, dtype), [cloud(200, 0).to(device)], keep=KEPT.get(name, ()))
    clouds = [cloud(200, 1), cloud(70, 2)]
    sp.export(int8, [points.to(device) for points in clouds], file, **LIMITS)
    assert_equals_eager(int8, file, clouds, device, tmp_path, dtype=dtype)


@needs_program
def test_equals_cpp_on_steps_that_no_model_gave(device, file, tmp_path):
    write(file, *int8_network())
    assert_equals_eager(sp.load(file, device), file, [cloud(200, 2)], device, tmp_path)


def test_a_unet_stays_int8_from_its_stem_to_its_head_unless_kept(file):
    model, points = fitted("unet"), cloud(100, 0)
    int8 = sp.to_int8(model, [points])
    ops = [step["op"] for step in steps_of(int8, points, file)]
    assert ops[:2] == ["convolution", "quantize"] and set(ops[2:-1]) == {"int8_convolution", "concatenate"}
    assert str(int8.int8_report()).splitlines() == [
        "24 of 26 convolutions are int8.",
        "  1.0.stem.0.conv: its 4 and 16 channels are not both multiples of 16",
        "  1.1: its 16 and 3 channels are not both multiples of 16",
    ]
    kept = sp.to_int8(sp.fuse(model), [points], keep=["1.0.merges.0.1", "1.0.ups.0.conv"])
    names = [name for name, reason in kept.int8_report().left if reason == "keep names it"]
    assert names == ["1.0.ups.0.conv", "1.0.merges.0.1.branch.0", "1.0.merges.0.1.branch.3"]
    assert [step["op"] for step in steps_of(kept, points, file)].count("convolution") == 5
    assert_same_results(kept(points), model(points), 2 * ROUNDING)


def test_the_scale_has_about_the_least_error_over_all_examples_but_for_outliers(file):
    def error(scale):
        return ((values / scale).round().clamp(-127, 127) * scale - values).square().sum()

    examples = [scan(seed, rows=600) for seed in range(3)]
    examples[1] = examples[1].replace_feature(examples[1].features ** 3)
    examples[2].features[0, 0] = 1000
    values = torch.cat([x.features for x in examples]).double().flatten()
    values = values.abs().sort().values[: -int(1e-4 * len(values))]
    scale = steps_of(sp.to_int8(sp.SubMConv3d(16, 16, 1), examples), scan(), file)[0]["scale"]
    assert 127 * scale < examples[1].features.abs().max()
    assert error(scale) < 1.03 * min(error(limit / 127) for limit in torch.linspace(1, values.abs().max(), 200))


def test_each_norm_of_a_16_bit_model_keeps_its_own_vectors():
    layers = [layer for _ in range(30) for layer in (sp.SubMConv3d(16, 16, 1), nn.BatchNorm1d(16))]
    model, x = sp.SparseSequential(*layers).half().eval(), scan(dtype=torch.half)
    for norm in layers[1::2]:
        nn.init.uniform_(norm.weight, 1, 2), nn.init.uniform_(norm.bias, -1, 1)
    int8 = sp.to_int8(model, [x], keep=[str(i) for i in range(2, 60, 2)])
    copies = [module for module in int8.modules() if isinstance(module, nn.BatchNorm1d)]
    for norm, copied in zip(layers[3::2], copies, strict=True):
        assert torch.equal(copied.weight, norm.weight) and torch.equal(copied.bias, norm.bias)


def test_training_mode_changes_no_norm_of_a_loaded_model(file):
    points = cloud(200, 0)
    sp.export(sp.to_int8(fitted("unet"), [points]), points, file, **LIMITS)
    loaded = sp.load(file)
    expected = loaded(points)
    assert_same_results(loaded.train()(points), expected, share=0)
    assert_same_results(loaded.eval()(points), expected, share=0)


def test_copies_move_and_keep_their_bits(device):
    block, x = Block(), scan()
    int8 = sp.to_int8(block, [x])
    expected, stored = int8(x).features, io.BytesIO()
    torch.save(int8.state_dict(), stored)
    other = sp.to_int8(Block(), [scan(1)])
    other.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    for twin in copy.deepcopy(int8), pickle.loads(pickle.dumps(int8)), other:
        assert torch.equal(twin.to(device)(x.to(device)).features.cpu(), expected)
        assert torch.equal(copy.deepcopy(twin).cpu()(x).features, expected)
    assert torch.equal(other.half()(x.to(device)).features.cpu(), expected.half())
    assert torch.equal(other.float()(x.to(device)).features.cpu(), expected)
    with pytest.raises(ValueError, match="other features are int8"):
        int8.steps[1].load_state_dict(int8.steps[2].state_dict())
    with pytest.raises(ValueError, match=r"weight must be int8 \[16, 27, 16\]"):
        int8.steps[1].weight.load_state_dict(int8.steps[4].weight.state_dict())


@pytest.mark.parametrize("autocast", [False, True])
def test_fine_tuning_learns_and_becomes_the_real_model(autocast, device, file):
    model, points = fitted("unet", device), cloud(100, 0).to(device)
    fake = sp.to_int8(model, [points], fake=True, keep=["1.0.downs.0.1.branch.0"])
    steps = steps_of(sp.to_int8(fake, ()), points, file)
    optimizer, losses = torch.optim.Adam(fake.train().parameters(), 1e-3), []
    for _ in range(6):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            losses.append(fake([points, points[::2]]).features.float().square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        assert all(parameter.grad.any() for parameter in fake.parameters())
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]

    real = sp.to_int8(pickle.loads(pickle.dumps(fake)), ())
    assert steps_of(real, points, file) == steps  # which hold the scales
    with torch.no_grad():
        assert_same_results(real(points), fake(points), share=0)
    with pytest.raises(ValueError, match="is for training"):
        sp.capture(fake, points, **LIMITS)


def then(function):
    return sp.SparseSequential(sp.SubMConv3d(16, 16, 3), Then(function))


@pytest.mark.parametrize(
    ("function", "any_batch", "any_grid"),
    [
        (lambda x: x, True, True),
        (lambda x: (x.dense(), x.dense(False), sp.SparseGlobalAvgPool()(x)), True, True),
        (lambda x: x.dense().permute(0, 1, 4, 2, 3).flatten(1, 2), True, False),
        (lambda x: x.features.relu() if x.spatial_shape[0] % 2 else x.features, True, False),
        (lambda x: x.features.relu() if min(x.spatial_shape) > 5 else x.features, True, False),
        (lambda x: x.dense().squeeze(0), False, False),
        (lambda x: x.features + x.batch_size, False, True),
        (lambda x: [x.features, x.spatial_shape[0]], True, False),
        (lambda x: sp.SparseConvTensor(x.features, x.indices, [6, 7, 8], x.batch_size), True, False),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_another_batch_or_grid_is_right_or_refused(function, any_batch, any_grid, batch_size):
    model = then(function)
    int8 = sp.to_int8(model, [scan(batch_size=batch_size)])
    for x, is_free in (scan(1, batch_size=5), any_batch), (scan(1, batch_size=batch_size, shape=(5, 7, 8)), any_grid):
        try:
            assert_same_results(int8(x), model(x), ROUNDING)
        except ValueError as error:
            assert not is_free and "the network takes" in str(error)


def test_the_result_has_the_models_form_and_the_inputs_keys():
    def results(x):
        y = x.replace_feature(x.features * 1 if x.stage == 2 else x.features)
        y.stride = [2]
        return {"y": y, "more": (x.features, 8, None)}

    x = sp.SparseConv3d(16, 16, 2, 2, indice_key="outer")(scan())
    x.stage = 1
    int8 = sp.to_int8(then(results), [x])
    result = int8(x)
    assert type(result["more"][0]) is torch.Tensor and result["more"][1:] == (8, None) and result["y"].stride == [2]
    assert len(sp.SparseInverseConv3d(16, 2, 2, "outer")(result["y"]).features) == 150
    x.stage = 2
    with pytest.raises(ValueError, match="attribute 'stage'"):
        int8(x)


def test_mistakes_are_named():
    block, x = Block(), scan()
    spoilt = Block()
    spoilt.last.weight.data[0] = torch.inf
    fake = sp.to_int8(block, [x], fake=True)
    for model, examples, options, kind, words in [
        (block.forward, [x], {}, TypeError, "takes a torch.nn.Module"),
        (block, x, {}, TypeError, r"write \[example\]"),
        (block, [{"x": x}], {}, TypeError, "an example is a dict"),
        (block, [x, x.features], {}, TypeError, "takes a SparseConvTensor"),
        (block, [x], {"keep": "first"}, TypeError, r"write \['first'\]"),
        (block, [scan(rows=0)], {}, ValueError, "at least one example that has rows"),
        (block, [x], {"keep": ["frist"]}, ValueError, "'frist', but the model has no module"),
        (block, [x], {"keep": ["norm"]}, ValueError, "'norm', but no convolution"),
        (block, [x], {"keep": [""]}, ValueError, "no layer of the model can be int8"),
        (block, [x, x.replace_feature(x.features / 0)], {}, ValueError, "features that are not finite"),
        (block, [x.replace_feature(0 * x.features)], {}, ValueError, "any feature but zero"),
        (spoilt, [x], {}, ValueError, "in module last, a weight or a bias.* is not finite"),
        (Block().train(), [x], {}, ValueError, r"norm normalizes by batch statistics.*eval\(\)"),
        (then(lambda x: x.features.tanh()), [x], {}, ValueError, "to_int8 takes .* in module 1, aten.tanh"),
        (sp.to_int8(block, [x]), [x], {}, ValueError, "steps.0 is int8 already"),
        (sp.SparseSequential(voxelize(), fake), [], {}, ValueError, "fake=True by itself"),
        (fake, [], {"keep": ["steps"]}, ValueError, "do not apply"),
    ]:
        with pytest.raises(kind, match=words):
            sp.to_int8(model, examples, **options)
