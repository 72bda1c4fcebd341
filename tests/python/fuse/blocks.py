"""Residual blocks in every style, and the comparison of a fused model with its original."""

import io

import torch
from torch import nn
from torch.nn import functional as F

import spconv
import spconv.pytorch as sp
from cases import random_sites, sparse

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


class Nothing(nn.Module):
    def forward(self, x):
        return None


def block_with(forward):
    block = type("Custom", (Block,), {"forward": forward})()
    block.nothing, block.sizes = Nothing(), [-1, 2]
    return block


def hooked(module):
    module.register_forward_hook(lambda _, inputs, output: output + output)
    return module


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)
