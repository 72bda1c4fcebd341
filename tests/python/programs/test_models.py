"""spconv.models: the layers that each has, and its results against the same network in dense PyTorch."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import spconv.pytorch as sp
from cases import assert_on_sites, assert_same_bits, random_sites, sparse
from spconv.models import SECOND, CenterPoint, DOPSUNet, MinkUNet

SMALL = {
    "second": partial(SECOND, 3, (2, 3, 4, 4, 5)),
    "centerpoint": partial(CenterPoint, 3, (2, 3, 4, 5, 5)),
    "minkunet": partial(MinkUNet, 3, (2, 3, 4), (5, 3)),
    "dops": partial(DOPSUNet, 3, (2, 3, 4)),
    "unpooling": partial(DOPSUNet, 3, (2, 3, 4), unpool=True),
}


def small(name, device, dtype=torch.float64, rows=150):
    """A model whose norms all differ, and an input for it."""
    model = SMALL[name]()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.rand_like(weight) / 2
    shape = (41, 12, 10) if isinstance(model, sp.SparseSequential) else (8, 12, 8)
    return model.to(device, dtype), sparse(random_sites(rows, shape, device=device), 3, dtype)


def as_dense(y):
    return y if isinstance(y, torch.Tensor) else y.dense()


class Dense:
    """Layers on pairs of a dense tensor and its mask. Each takes the next of the weights that it is given."""

    def __init__(self, *modules):
        self.weights = (weight.cpu() for module in modules for weight in module.parameters())

    def norm(self, x, active, relu=True):
        rows = x.movedim(1, -1)[active[:, 0]]
        rows = F.batch_norm(rows, None, None, next(self.weights), next(self.weights), True, eps=1e-3)
        x = torch.zeros_like(x.movedim(1, -1)).index_put((active[:, 0],), rows).movedim(-1, 1)
        return x.relu() if relu else x, active

    def subm(self, x, active, relu=True):
        return self.norm(F.conv3d(x, next(self.weights).movedim(-1, 1), padding=1), active, relu)

    def pointwise(self, x, active):
        return self.norm(torch.einsum("bizyx,io->bozyx", x, next(self.weights).view(x.shape[1], -1)), active)

    def residual(self, x, active):
        y = self.subm(*self.subm(x, active), relu=False)[0]
        return (y + (x if x.shape == y.shape else self.pointwise(x, active)[0])).relu(), active

    def down(self, x, active, stride, padding):
        weight = next(self.weights).movedim(-1, 1)
        reached = F.max_pool3d(active.float(), weight.shape[2:], stride, padding) > 0
        return self.norm(F.conv3d(x, weight, None, stride, padding), reached)

    def pool(self, x, active):
        return F.max_pool3d(x, 2), F.max_pool3d(active.float(), 2) > 0

    def inverse(self, x, active):
        return self.norm(F.conv_transpose3d(x, next(self.weights).movedim(-1, 0), stride=2), active)

    def unpool(self, x, coarse, pooled, active):
        winners = F.max_pool3d(pooled.masked_fill(~active, -1), 2, return_indices=True)[1]
        return F.max_unpool3d(self.pointwise(x, coarse)[0], winners, 2), active


def dense_detector(model, x):
    layers = Dense(model)
    block = layers.subm if isinstance(model, SECOND) else layers.residual
    x = layers.subm(*x)
    x = block(*x) if isinstance(model, SECOND) else block(*block(*x))
    for padding in 1, 1, (0, 1, 1):
        x = block(*block(*layers.down(*x, 2, padding)))
    return layers.down(*x, (2, 1, 1), 0)[0]


def dense_unet(model, x):
    way_up = [module for pair in zip(model.ups, model.merges, strict=True) for module in pair]
    layers = Dense(model.stem, model.downs, *way_up)
    block = layers.residual if isinstance(model, MinkUNet) else layers.subm
    down = partial(layers.down, stride=2, padding=0) if isinstance(model, MinkUNet) else layers.pool

    def below(x, active, levels):
        if levels == 0:
            return x
        y, coarse = block(*block(*down(x, active)))
        y = below(y, coarse, levels - 1)
        y = (layers.unpool(y, coarse, x, active) if len(model.ups[0]) == 2 else layers.inverse(y, active))[0]
        return block(*block(torch.cat([y, x], 1), active))[0]

    return below(*layers.subm(*layers.subm(*x)), 2)


@pytest.mark.parametrize("name", SMALL)
def test_equals_the_dense_network(name, device):
    model, x = small(name, device)
    inputs = [x.features.requires_grad_(), *model.parameters()]
    active = x.replace_feature(torch.ones_like(x.features[:, :1])).dense().cpu() > 0
    reference = dense_detector if isinstance(model, sp.SparseSequential) else dense_unet
    actual, expected = as_dense(model(x)).cpu(), reference(model, (x.dense().cpu(), active))
    assert actual.shape[1] == model.out_channels
    torch.testing.assert_close(actual, expected)
    gradient = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, gradient) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("build", "layers", "weights"),
    [
        (SECOND, {"SubMConv3d": 8, "SparseConv3d": 4}, 711_872),
        (CenterPoint, {"SubMConv3d": 17, "SparseConv3d": 4}, 2_693_920),
        (MinkUNet, {"SubMConv3d": 41, "SparseConv3d": 4, "SparseInverseConv3d": 4}, 21_721_472),
        (DOPSUNet, {"SubMConv3d": 30, "SparseMaxPool3d": 7, "SparseInverseConv3d": 7}, 23_286_912),
    ],
)
def test_default_layers(build, layers, weights):
    with torch.device("meta"):
        model = build()
    assert Counter(type(module).__name__ for module in model.modules() if hasattr(module, "kernel_size")) == layers
    assert sum(weight.numel() for weight in model.parameters()) == weights


@pytest.mark.parametrize("name", ["minkunet", "dops", "unpooling"])
@pytest.mark.parametrize("rows", [0, 150])
def test_a_unet_returns_to_the_rows_of_its_input(name, rows, device):
    model, x = small(name, device, rows=rows)
    assert_on_sites(model(x), random_sites(rows, x.spatial_shape))


@pytest.mark.parametrize(
    "build", [partial(SECOND, 4, (8, 8)), partial(MinkUNet, 4, (8, 8), (8, 8)), partial(DOPSUNet, 4, (8,))]
)
def test_wrong_count_of_widths(build):
    with pytest.raises(ValueError, match=r"widths .* levels"):
        build()


@pytest.mark.parametrize("name", SMALL)
def test_converts_to_sync_batch_norm(name, device):
    model, x = small(name, device)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert not any(isinstance(module, nn.BatchNorm1d) for module in converted.modules())
    torch.testing.assert_close(as_dense(converted.eval()(x)), as_dense(model.eval()(x)))


def test_fx_traces_the_forwards_between_the_sequences():
    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, _):
            return isinstance(module, sp.SparseSequential)

    model, x = small("minkunet", "cpu")
    for module, input in (model, x), (model.downs[0][1], sparse(random_sites(), 2, torch.float64)):
        traced = fx.GraphModule(module, Tracer().trace(module))
        assert_same_bits([traced(input).features], [module(input).features])


class Checkpointed(sp.SparseModule):
    """Reentrant checkpointing follows only plain tensors, so the features go in and out by themselves."""

    def __init__(self, module, reentrant):
        super().__init__()
        self.module, self.reentrant = module, reentrant

    def forward(self, x):
        if not self.reentrant:
            return checkpoint(self.module, x, use_reentrant=False)
        outputs = []

        def run(features):
            outputs.append(self.module(x.replace_feature(features)))
            return outputs[-1].features

        features = checkpoint(run, x.features, use_reentrant=True)
        return outputs.pop().replace_feature(features)


@pytest.mark.parametrize("name", ["minkunet", "dops", "unpooling"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_each_stage_changes_no_bit(name, reentrant, autocast, device):
    """Rulebooks cross the checkpoints: an inverse convolution is recomputed before the layer that stored its key."""
    plain, x = small(name, device, torch.float32)
    wrapped = copy.deepcopy(plain)
    for stages in wrapped.downs, wrapped.ups, wrapped.merges:
        for at, stage in enumerate(stages):
            stages[at] = Checkpointed(stage, reentrant)
    gradient, results = torch.randn(150, plain.out_channels), []
    for model in plain, wrapped:
        features = x.features.clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = model(x.replace_feature(features)).features
        y.backward(gradient.to(y))
        results.append([y, features.grad, *(weight.grad for weight in model.parameters())])
    assert_same_bits(*results)
    norms = [module for module in wrapped.merges.modules() if isinstance(module, nn.BatchNorm1d)]
    assert {int(norm.num_batches_tracked) for norm in norms} == {2}  # so they were recomputed


def test_one_u_net_follows_another_and_leaves_the_callers_keys(device):
    model, x = small("minkunet", device)
    x = sp.SubMConv3d(3, 3, 5, indice_key="own").to(device, torch.float64)(x)
    y = model(model(x))
    assert list(y.indice_dict) == ["own"]
    assert y.indice_dict["own"] is x.indice_dict["own"]
