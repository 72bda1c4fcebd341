"""Inputs and layers for tests, and the comparison of a layer with its reference."""

import contextlib
import math
import random

import pytest
import torch

import spconv.pytorch as sp
from reference import Geometry, Sites, indices_of
from spconv._native import _C

KINDS = ["subm", "regular", "transposed", "inverse"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KEY = "down"
WGMMA_TILES = [(128, n) for n in (32, 64, 96, 128, 192, 256)] + [(256, n) for n in (64, 96, 128)]

needs_tracing = pytest.mark.skipif(torch.__version__ < (2, 11), reason="sparse layers enter graphs from PyTorch 2.11")


def random_sites(rows=150, shape=(6, 7, 8), batch_size=2, duplicates=0, device="cpu", seed=0):
    """`rows` distinct sites, and `duplicates` more rows on the same sites, all shuffled."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randperm(batch_size * math.prod(shape), generator=generator)[:rows]
    if duplicates:
        cells = torch.cat([cells, cells[torch.randint(len(cells), (duplicates,), generator=generator)]])
        cells = cells[torch.randperm(len(cells), generator=generator)]
    return Sites(indices_of(cells, shape).to(device), list(shape), batch_size)


def usual_geometry(kind):
    return Geometry.of(kind) if kind == "subm" else Geometry.of(kind, 3, 2, 1)


def random_case(kind, ndim, seed, device="cpu", duplicates=0):
    """A geometry with more than one tap, and sites on a grid that has room for it."""
    rng = random.Random(f"{kind} {ndim} {seed}")
    while True:
        ranges = (1, 5 if ndim < 3 else 3), (1, 3), (0, 2), (1, 2), (0, 1)
        geometry = Geometry(kind, *([rng.randint(*limits) for _ in range(ndim)] for limits in ranges))
        shape = [rng.randint(1, (60, 14, 8, 5)[ndim - 1]) for _ in range(ndim)]
        if math.prod(geometry.kernel) > 1 and min(geometry.slid_shape(shape)) > 0:
            break
    batch_size = rng.randint(1, 3)
    rows = math.ceil(batch_size * math.prod(shape) * rng.choice([0.05, 0.3, 1.0]))
    return geometry, random_sites(rows, shape, batch_size, duplicates, device, seed)


def sparse(sites, features=4, dtype=torch.float32, api=sp):
    """A tensor on a copy of the sites. `features` is a tensor, or a count of random channels."""
    if isinstance(features, int):
        features = torch.randn(len(sites), features).to(sites.indices.device, dtype)
    return api.SparseConvTensor(features, sites.indices.clone(), sites.shape, sites.batch_size)


def listed(indices, features, shape, batch_size=1, device="cpu", api=sp):
    """A tensor from lists. Its features require a gradient."""
    features = torch.tensor(features, dtype=torch.float32, device=device).reshape(len(indices), -1).requires_grad_()
    return api.SparseConvTensor(features, torch.tensor(indices, dtype=torch.int32, device=device), shape, batch_size)


def conv_layer(g, in_channels, out_channels, **options):
    ndim, sizes = len(g.kernel), (g.kernel, g.stride, g.padding, g.dilation)
    if g.kind == "inverse" and "groups" not in options:
        return getattr(sp, f"SparseInverseConv{ndim}d")(in_channels, out_channels, g.kernel, KEY, **options)
    if g.kind == "inverse":
        options |= {"inverse": True, "indice_key": KEY}
        return sp.conv.SparseConvolution(ndim, in_channels, out_channels, g.kernel, **options)
    name = {"subm": "SubMConv", "regular": "SparseConv", "transposed": "SparseConvTranspose"}[g.kind]
    layer = getattr(sp, f"{name}{ndim}d")(in_channels, out_channels, *sizes, **options)
    layer.output_padding = g.output_padding
    return layer


def layer_input(reference, features):
    """The input that the reference describes. That of an inverse convolution comes through a keyed layer."""
    g = reference.geometry
    if g.kind != "inverse":
        return sparse(reference.input.to(features.device), features)
    down = getattr(sp, f"SparseConv{len(g.kernel)}d")(1, 1, g.kernel, g.stride, g.padding, g.dilation, indice_key=KEY)
    return down.to(features.device)(sparse(reference.output.to(features.device), 1)).replace_feature(features)


def assert_on_sites(x, sites):
    assert (x.spatial_shape, x.batch_size) == (sites.shape, sites.batch_size)
    assert x.indices.dtype == torch.int32
    assert torch.equal(x.indices.cpu(), sites.indices.cpu())


def assert_same(a, b):
    """The same sites in the same order, and the same bits."""
    assert_on_sites(a, Sites(b.indices, b.spatial_shape, b.batch_size))
    torch.testing.assert_close(a.features, b.features, rtol=0, atol=0)


def paths(device):
    """Every way to run a convolution: (algo, kernel, row order). A kernel that cannot do a job is not taken."""
    fused = sp.ConvAlgo.MaskImplicitGemm
    if device == "cpu":
        return [(sp.ConvAlgo.GatherScatter, "auto", "auto"), (fused, "auto", "auto")]
    forced = [(fused, kernel, order) for kernel in ("narrow", "mma", "wgmma") for order in ("natural", "sorted")]
    return [(sp.ConvAlgo.GatherScatter, "auto", "auto"), (fused, "auto", "auto"), *forced]


@contextlib.contextmanager
def taking(layer, path):
    layer.algo = path[0]
    _C.override_choice(*path[1:])
    try:
        yield
    finally:
        _C.override_choice("auto", "auto")


def rounding(dtype):
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


def sum_error(dtype):
    """The error allowed to a sum, as a share of the sum of its terms' magnitudes.

    Sums are kept in fp32 or better. Their errors mostly cancel, which leaves about one rounding; tensor cores truncate,
    which over ten thousand terms leaves a few dozen.
    """
    return 64 * rounding(torch.float64 if dtype == torch.float64 else torch.float32)


def mismatch(actual, exact, dtype, slack=0.0):
    """Says how `actual` is further from `exact` than one rounding to `dtype` plus `slack`; None if it is not."""
    if actual.shape != exact.shape:
        return f"shape {list(actual.shape)}, expected {list(exact.shape)}"
    bound = slack + rounding(dtype) * (exact.abs() + slack + torch.finfo(dtype).tiny)
    wrong = ~((actual.double() - exact).abs() <= bound)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {at}: {actual[at].item()} for {exact[at].item()}"


def draw(shape, dtype, device, integers=False):
    """Random values that `dtype` holds exactly."""
    values = torch.randint(-1, 2, shape, device=device) if integers else torch.randn(shape, device=device)
    return values.to(dtype)


def grouped(convolve, features, weight, groups):
    """Through a weight that is zero between the groups, so the features must be finite."""
    group_of_output = torch.arange(groups).repeat_interleave(len(weight) // groups)
    within = group_of_output[:, None] == torch.arange(groups).repeat_interleave(weight.shape[-1])
    return convolve(features, weight.tile(groups) * within.to(weight).view(len(weight), *[1] * (weight.dim() - 2), -1))


def check_conv(reference, channels, dtype, device, integers=False, autocast=False, tf32=False, **options):
    """Compares the output and every gradient with the reference's in fp64, on each of the device's paths.

    With `integers` every value is -1, 0 or 1. Sums are then exact however long, so one missing term shows.
    """
    stored = torch.float32 if autocast else dtype
    layer = conv_layer(reference.geometry, *channels, **options).to(device, stored)
    for parameter in layer.parameters():
        parameter.data = draw(parameter.shape, dtype, device, integers).to(stored)
    features = draw((len(reference.input), channels[0]), dtype, device, integers).to(stored).requires_grad_()
    upstream = draw((len(reference.output), channels[1]), dtype, device, integers)
    leaves = [features, *layer.parameters()]

    def expected(prepare):
        x, weight, *bias = inputs = [prepare(leaf.detach().double()).requires_grad_() for leaf in leaves]
        y = grouped(reference.convolve, x, weight, layer.groups) + sum(bias)
        return [y.detach(), *torch.autograd.grad(y, inputs, prepare(upstream.double()))]

    exact = expected(torch.clone)
    # TF32 keeps 10 bits of each factor, and may truncate.
    share = sum_error(dtype) + (2 * 2.0**-10 if tf32 else 0)
    slack = [0.0] * len(exact) if integers else [share * magnitude for magnitude in expected(torch.abs)]

    failures = []
    for path in paths(device):
        x = layer_input(reference, features)
        with taking(layer, path):
            with torch.autocast(device, dtype) if autocast else contextlib.nullcontext():
                y = layer(x)
            assert_on_sites(y, reference.output)
            assert y.features.dtype == dtype
            actual = [y.features.detach(), *torch.autograd.grad(y.features, leaves, upstream)]
        names = ["output", "feature gradient", "weight gradient", "bias gradient"]
        for name, a, e, s in zip(names, actual, exact, slack, strict=False):
            if problem := mismatch(a, e, dtype, s):
                failures.append(f"{path[0].name}, {path[1]} kernel, {path[2]} order, {name}: {problem}")
    assert not failures, "\n".join([str(reference.geometry), *failures])


def _down_and_up(channels):
    return sp.SparseSequential(
        sp.SparseConv3d(channels, channels, 3, 2, 1, indice_key=KEY), sp.SparseInverseConv3d(channels, channels, 3, KEY)
    )


# One of each kind of layer, by the number of channels, for rules that hold for all of them.
CONVS = {
    "subm": lambda c: sp.SubMConv3d(c, c, 3),
    "regular": lambda c: sp.SparseConv3d(c, c, 3, 2, 1),
    "transposed": lambda c: sp.SparseConvTranspose3d(c, c, 2, 2),
    "inverse": _down_and_up,
    "pointwise": lambda c: sp.SubMConv3d(c, c, 1),
    "grouped": lambda c: sp.SubMConv3d(c, c, 3, groups=2),
    "gather-scatter": lambda c: sp.SubMConv3d(c, c, 3, algo=sp.ConvAlgo.GatherScatter),
}
LAYERS = CONVS | {
    "max-pool": lambda _: sp.SparseMaxPool3d(3, 2, 1),
    "avg-pool": lambda _: sp.SparseAvgPool3d(3, 2, 1),
    "sum-pool": lambda _: sp.SparseSumPool3d(3, 2, 1),
    "global-max": lambda _: sp.SparseGlobalMaxPool(),
    "global-avg": lambda _: sp.SparseGlobalAvgPool(),
    "dense": lambda _: sp.ToDense(),
}


def values(out):
    return out if isinstance(out, torch.Tensor) else out.features


def outcome(layer, x, before_backward=lambda y: None):
    """The output's values and all gradients, for an upstream gradient that depends only on the output's shape."""
    features = x.features.detach().requires_grad_()
    y = layer(x.replace_feature(features))
    out = values(y)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    before_backward(y)
    return [out.detach(), *torch.autograd.grad(out, [features, *layer.parameters()], upstream)]


def log_calls(monkeypatch, *names):
    """A list to which each call of these members of the native module appends its name.

    A layer's shortcut counts as the "conv" or "conv_norm" that it stands for.
    """
    log, shortcut = [], _C.conv_shortcut

    def logged_shortcut(layer, plan, parameters, backend, x, epilogue, allow_tf32):
        out = shortcut(layer, plan, parameters, backend, x, epilogue, allow_tf32)
        name = "conv" if epilogue is None else "conv_norm"
        if out is not None and name in names:
            log.append(name)
        return out

    def logged(name, function):
        return lambda *arguments: (log.append(name), function(*arguments))[1]

    for name in names:
        monkeypatch.setattr(_C, name, logged(name, getattr(_C, name)))
    monkeypatch.setattr(_C, "conv_shortcut", logged_shortcut)
    return log


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
