"""Pruning, union, sum pooling and the operations on samples; then rules that hold for the whole toolbox."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import spconv.pytorch as sp
from cases import (
    DTYPES,
    KEY,
    assert_on_sites,
    assert_same_bits,
    draw,
    listed,
    mismatch,
    outcome,
    random_case,
    random_sites,
    rounding,
    sparse,
    sum_error,
    values,
)
from reference import Pairs, Sites
from spconv import constants
from spconv.pytorch import utils


def first_rows(sites):
    """Whether each row is the first on its site."""
    rows = list(map(tuple, sites.indices.tolist()))
    return torch.tensor([rows.index(site) == row for row, site in enumerate(rows)])


def uneven_batch():
    """Shuffled rows with duplicates. Sample 1 has none, and sample 3 has one."""
    indices = random_sites(700, (8, 8, 8), duplicates=30).indices * torch.tensor([2, 1, 1, 1], dtype=torch.int32)
    return Sites(torch.cat([indices, indices.new_tensor([[3, 1, 2, 3]])]), [8, 8, 8], 4)


def assert_matches(out, leaves, reference):
    """Compares the values and the gradients with the reference's in fp64. It must only add and multiply."""
    upstream = draw(out.shape, out.dtype, out.device, integers=True)
    actual = [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    def expected(prepare):
        inputs = [prepare(leaf.detach().cpu().double()).requires_grad_() for leaf in leaves]
        y = reference(*inputs)
        return [y.detach(), *torch.autograd.grad(y, inputs, prepare(upstream.cpu().double()))]

    for a, exact, magnitude in zip(actual, expected(torch.clone), expected(torch.abs), strict=True):
        assert a.dtype == leaves[0].dtype
        assert not mismatch(a.cpu(), exact, a.dtype, sum_error(a.dtype) * magnitude)


def test_prune(device):
    x = listed([[0, 3], [1, 0], [0, 3], [0, 1]], [1, 2, 3, 4], [4], 2, device)
    keyed = sp.SubMConv1d(1, 1, 3, indice_key=KEY).to(device)(x).replace_feature(x.features)
    y = sp.prune(keyed, torch.tensor([False, True, True, True], device=device))
    assert (y.indices.tolist(), y.features.tolist()) == ([[1, 0], [0, 3], [0, 1]], [[2], [3], [4]])
    assert (y.indice_dict, list(keyed.indice_dict), y.spatial_shape, y.batch_size) == ({}, [KEY], [4], 2)
    assert torch.autograd.grad(y.dense().sum(), x.features)[0].tolist() == [[0], [1], [1], [1]]
    nothing = sp.prune(keyed, torch.zeros(4, dtype=torch.bool))
    assert sp.SubMConv1d(1, 2, 3, indice_key=KEY).to(device)(nothing).features.shape == (0, 2)


@pytest.mark.parametrize("concatenate", [False, True])
def test_union(concatenate, device):
    both = [random_sites(duplicates=10, seed=seed) for seed in range(2)]
    leaves = [draw((160, c), torch.float32, device).requires_grad_() for c in (3, 2 if concatenate else 3)]
    y = sp.union(*(sparse(s.to(device), f) for s, f in zip(both, leaves, strict=True)), concatenate=concatenate)
    sites = Sites(torch.cat([s.indices for s in both]).unique(dim=0), both[0].shape, 2)
    assert_on_sites(y, sites)

    def reference(*features):
        kept = [(s, f, first_rows(s)) for s, f in zip(both, features, strict=True)]
        dense = [Sites(s.indices[first], s.shape, 2).scatter(f[first]) for s, f, first in kept]
        return sites.gather(torch.cat(dense, 1) if concatenate else sum(dense))

    assert_matches(y.features, leaves, reference)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_sum_pooling(ndim, seed, device):
    g, sites = random_case("regular", ndim, seed, duplicates=10 * (seed % 2))
    pairs = Pairs(g, sites)
    features = draw((len(sites), 3), DTYPES[(seed + ndim) % 4], device).requires_grad_()
    y = getattr(sp, f"SparseSumPool{ndim}d")(g.kernel, g.stride, g.padding, g.dilation)(
        sparse(sites.to(device), features)
    )
    assert_on_sites(y, pairs.output)
    identities = torch.eye(3, dtype=torch.float64)[:, None].expand(3, len(pairs.taps), 3)
    assert_matches(y.features, [features], lambda x: pairs.convolve(x, identities))


@pytest.mark.parametrize("dtype", DTYPES)
def test_global_sum_pooling(dtype, device):
    sites = uneven_batch()
    features = draw((len(sites), 3), dtype, device).requires_grad_()
    members = F.one_hot(sites.indices[:, 0].long()).t().double() * first_rows(sites)
    assert_matches(sp.SparseGlobalSumPool()(sparse(sites.to(device), features)), [features], lambda x: members @ x)


def test_a_global_sum_under_autocast_exceeds_fp16(device):
    x = listed([[0, 0], [0, 1]], [60000, 60000], [2], device=device).to(torch.float16)
    with torch.autocast(device, torch.float16):
        assert sp.SparseGlobalSumPool()(x).tolist() == [[120000]]


@pytest.mark.parametrize(("dtype", "width"), list(zip(DTYPES, (3, 3, 1, 3), strict=True)))
@pytest.mark.parametrize(("broadcast", "operator"), [(sp.broadcast_add, torch.add), (sp.broadcast_mul, torch.mul)])
def test_broadcast(broadcast, operator, dtype, width, device):
    sites = uneven_batch()
    leaves = [draw(shape, dtype, device).requires_grad_() for shape in ((len(sites), 3), (4, width))]
    y = broadcast(sparse(sites.to(device), leaves[0]), leaves[1])
    assert_on_sites(y, sites)
    assert_matches(y.features, leaves, lambda x, vectors: operator(x, vectors[sites.indices[:, 0].long()]))


def test_split_batch(device):
    sites = uneven_batch()
    features = torch.randn(len(sites), 2).to(device).requires_grad_()
    x = sp.SubMConv3d(2, 2, 3, indice_key=KEY).to(device)(sparse(sites.to(device), features)).replace_feature(features)
    parts = sp.split_batch(x)
    assert len(parts) == 4
    for sample, part in enumerate(parts):
        own = sites.indices[:, 0] == sample
        assert_on_sites(part, Sites(F.pad(sites.indices[own, 1:], (1, 0)), sites.shape, 1))
        assert (part.indice_dict, part.features.tolist()) == ({}, features.cpu()[own].tolist())
    assert_on_sites(x, sites)
    total = sum(part.features.mul_(sample).sum() for sample, part in enumerate(parts))
    assert torch.autograd.grad(total, features)[0][:, 0].tolist() == sites.indices[:, 0].tolist()


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_instance_norm_matches_pytorchs_on_each_sample(dtype, affine, device):
    sites = random_sites(700, (8, 8, 8))
    norm = sp.SparseInstanceNorm(3, 1e-3, affine=affine).to(device, dtype)
    for parameter in norm.parameters():
        parameter.data.normal_()
    features = (draw((700, 3), dtype, device) * 2 + 3).requires_grad_()
    leaves, upstream = [features, *norm.parameters()], draw((700, 3), dtype, device)
    out = norm(sparse(sites.to(device), features)).features
    assert out.dtype == dtype

    x, *parameters = inputs = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    exact = torch.zeros_like(x)
    for own in (sites.indices[:, 0] == sample for sample in range(2)):
        exact[own] = F.instance_norm(x[own].t()[None], None, None, *parameters, eps=1e-3)[0].t()
    actual = [out, *torch.autograd.grad(out, leaves, upstream)]
    expected = [exact, *torch.autograd.grad(exact, inputs, upstream.cpu().double())]
    # A value is made of terms below 8, and a parameter's gradient of 700 terms of about 1.
    for a, e, magnitude in zip(actual, expected, (8, 8, 700, 700), strict=False):
        assert not mismatch(a.detach().cpu(), e.detach(), dtype, sum_error(dtype) * magnitude)


def test_instance_norm_counts_a_site_once_and_takes_tiny_samples(device):
    x = listed([[0, 1], [3, 0], [0, 0], [0, 1]], [1001, 7, 999, 1005], [2], 4, device)
    out = sp.SparseInstanceNorm(1, 1e-12)(x).features
    torch.testing.assert_close(out[:, 0].cpu(), torch.tensor([1.0, 0, -1, 5]))
    assert torch.autograd.grad(out[:3].sum(), x.features)[0].abs().max() < 1e-5


@pytest.mark.filterwarnings("ignore:row . of indices")
def test_rows_kept_outside_the_grid_count_nowhere(monkeypatch, device):
    monkeypatch.setattr(constants, "SPCONV_OUTSIDE_GRID", "keep")
    x = listed([[0, 4], [0, 1], [2, 0], [0, 2], [1, -1]], [100, 1, 100, 3, 100], [4], 2, device)
    assert sp.SparseGlobalMaxPool()(x).tolist() == [[3], [0]]
    assert sp.SparseInstanceNorm(1, 0)(x).features[:4, 0].tolist() == [98, -1, 0, 1]
    assert sp.broadcast_add(x, torch.ones(2, 1, device=device)).features[:, 0].tolist() == [101, 2, 100, 4, 101]
    assert sp.union(x, x).features.tolist() == [[2], [6]]
    assert utils.voxels_to_points(x, torch.tensor([[0, 4.5], [1, 0.5]], device=device)).tolist() == [[0], [0]]


def test_global_pools_see_an_edit_of_the_indices(device):
    x, pool = listed([[0, 1], [0, 2]], [1, 3], [4], 2, device), sp.SparseGlobalAvgPool()
    with torch.inference_mode():
        assert pool(x).tolist() == [[2], [0]]
    assert torch.autograd.grad(pool(x).sum(), x.features)[0].tolist() == [[0.5], [0.5]]
    x.indices[0, 0] = 1
    assert pool(x).tolist() == [[3], [1]]


def test_bad_arguments(device):
    x = listed([[0, 1], [1, 2]], [[1, 2], [3, 4]], [4], 2, device)
    outside, ones = listed([[0, 1], [2, 2]], [[1, 2], [3, 4]], [4], 2, device), torch.ones(2, 2, device=device)
    for call, error, message in [
        (lambda: sp.prune(x, ones[0]), TypeError, "bool tensor"),
        (lambda: sp.prune(x, ones > 0), ValueError, r"mask must be \[2\]"),
        (lambda: sp.prune(ones, ones[0] > 0), TypeError, "prune takes a SparseConvTensor"),
        (lambda: sp.union(), ValueError, "at least one"),
        (lambda: sp.union(x, listed([[0, 1]], [1], [5], 2, device), concatenate=True), ValueError, "spatial_shape"),
        (lambda: sp.broadcast_add(x, ones[0]), ValueError, r"vectors \[2, 2\] or \[2, 1\]"),
        (lambda: sp.broadcast_mul(x, x), TypeError, "plain tensor"),
        (lambda: sp.broadcast_mul(x, ones.to("meta")), ValueError, "vectors are on meta"),
        (lambda: sp.broadcast_add(outside, ones), ValueError, "batch"),
        (lambda: sp.split_batch(outside), ValueError, "batch"),
        (lambda: sp.SparseInstanceNorm(2)(outside), ValueError, "batch"),
        (lambda: sp.SparseInstanceNorm(3)(x), ValueError, r"\[rows, 3\]"),
        (lambda: sp.SparseInstanceNorm(2, -1), ValueError, "eps"),
        (lambda: sp.SparseSumPool1d(2)(x.to(torch.int32)), TypeError, "float32 or float64, not torch.int32"),
    ]:
        with pytest.raises(error, match=message):
            call()


class Operation(sp.SparseModule):
    """A function of a tensor and of some layers, as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def positions(x):
    return x.indices + torch.tensor([0, 0.25, 0.625, 0.875], device=x.indices.device)


halved = sp.SparseAvgPool3d(2)


def quantized(x, reduce):
    return utils.sparse_quantize(x.indices, x.features, quantization_size=3, reduce=reduce)[1]


def there_and_back(kind):
    return sp.SparseSequential(
        getattr(sp, f"Sparse{kind}Pool3d")(3, 2, 1, indice_key=KEY), getattr(sp, f"Sparse{kind}Unpool3d")(3, KEY)
    )


OPERATIONS = {
    "quantize-mean": lambda: Operation(lambda x: quantized(x, "mean")),
    "quantize-max": lambda: Operation(lambda x: quantized(x, "max")),
    "from-points": lambda: Operation(
        lambda x: utils.tensor_from_points([x.indices[:, 1:]], [x.features], quantization_size=2)[0]
    ),
    "nearest": lambda: Operation(lambda x: utils.voxels_to_points(halved(x), positions(x), stride=2)),
    "trilinear": lambda: Operation(lambda x: utils.voxels_to_points(x, positions(x), mode="trilinear")),
    "to-voxels": lambda: Operation(lambda x: utils.points_to_voxels(halved(x), positions(x), x.features, stride=2)),
    "split": lambda: Operation(lambda x: sp.split_batch(x)[1]),
    "prune": lambda: Operation(lambda x: sp.prune(x, x.indices[:, 1] != 2)),
    "union": lambda: Operation(lambda x: sp.union(x, sp.prune(x, x.indices[:, 1] != 2), concatenate=True)),
    "onto": lambda: Operation(lambda x, conv: conv(x, x.indices.flip(0)), sp.SparseConvOnto3d(4, 4, 3, padding=1)),
    "global-sum": lambda: sp.SparseGlobalSumPool(),
    "max-unpool": lambda: there_and_back("Max"),
    "avg-unpool": lambda: there_and_back("Avg"),
    "add": lambda: Operation(lambda x, pool: sp.broadcast_add(x, pool(x)), sp.SparseGlobalAvgPool()),
    "mul": lambda: Operation(lambda x, pool: sp.broadcast_mul(x, pool(x)), sp.SparseGlobalAvgPool()),
    "instance-norm": lambda: sp.SparseInstanceNorm(4, affine=True),
}


@pytest.fixture(params=OPERATIONS)
def operation(request, device):
    return OPERATIONS[request.param]().to(device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_stays_within_a_few_roundings_of_fp32(operation, dtype, device):
    x = sparse(random_sites(duplicates=10, device=device), 4, dtype)
    expected = outcome(operation, x.to(torch.float32))
    autocast = torch.autocast(device, dtype)
    actual = outcome(Operation(autocast(lambda x, inner: inner(x)), operation), x)
    assert actual[0].dtype == (torch.float32 if isinstance(operation, sp.SparseGlobalSumPool) else dtype)
    for a, e in zip(actual, expected, strict=True):
        assert (a.float() - e).norm() <= 4 * rounding(dtype) * e.norm()


def test_the_same_bits_on_every_run(operation, device):
    rows, shape = (20_000, (24, 24, 24)) if device == "cuda" else (1000, (9, 9, 9))
    x = sparse(random_sites(rows, shape, duplicates=100, device=device))
    assert_same_bits(outcome(operation, x), outcome(operation, x.clone()))


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_gpu_agrees_with_the_cpu(name, dtype):
    """More rows than two levels of a segment's tree hold, and both lengths of pack."""
    operation, x = OPERATIONS[name]().to(dtype), sparse(random_sites(2500, (11, 12, 13), duplicates=30), 4, dtype)
    expected = outcome(operation, x)
    for a, e in zip(outcome(operation.cuda(), x.detach().cuda()), expected, strict=True):
        assert (a.cpu().double() - e.double()).norm() <= (4 * rounding(dtype) + sum_error(dtype)) * e.double().norm()


def test_no_rows(operation, device):
    out, gradient, *of_parameters = outcome(operation, sparse(random_sites(0, device=device)))
    assert gradient.shape == (0, 4)
    assert not any(result.any() for result in (out, *of_parameters))


def test_second_derivatives(operation, device):
    sites = random_sites(12, (3, 4, 3), duplicates=2, device=device)
    features = torch.randn(14, 4, dtype=torch.float64).to(device).requires_grad_()
    operation.double()
    assert torch.autograd.gradgradcheck(lambda f: values(operation(sparse(sites, f))) ** 2, features, fast_mode=True)


def test_checkpointing_and_inference_mode_change_nothing(operation, device):
    sites = random_sites(duplicates=10, device=device)
    x = sparse(sites)
    expected = outcome(operation, x)
    assert_same_bits(
        outcome(Operation(lambda x, inner: checkpoint(inner, x, use_reentrant=False), operation), x), expected
    )
    with torch.inference_mode():
        assert_same_bits(values(operation(sparse(sites, x.features.clone()))), expected[0])


def test_the_result_may_be_edited_in_place_and_the_indices_before_backward(operation, device):
    x = sparse(random_sites(duplicates=10, device=device))
    expected = outcome(operation, x)
    assert_same_bits(outcome(operation, x, lambda y: (values(y).mul_(1), x.indices.zero_())), expected)


# These read a count back.
EAGER_ONLY = ["quantize-mean", "quantize-max", "from-points", "split", "prune", "union"]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.slow
def test_compiling_without_fullgraph_changes_no_bit(name):
    operation, x = OPERATIONS[name](), sparse(random_sites())
    torch.compiler.reset()
    assert_same_bits(outcome(torch.compile(operation, backend="eager"), x), outcome(operation, x))


@pytest.mark.parametrize("name", EAGER_ONLY)
def test_a_whole_graph_refuses_what_runs_only_in_eager_mode(name):
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(OPERATIONS[name](), backend="eager", fullgraph=True)(sparse(random_sites()))


@pytest.mark.parametrize("channels", [(), (2, 2)])
def test_features_without_one_channel_axis_are_refused(channels):
    pooled = sp.SparseMaxPool3d(2, indice_key=KEY)(sparse(random_sites(50), 2))
    x = pooled.replace_feature(torch.randn(len(pooled.features), *channels))
    for operation in (
        lambda x: utils.voxels_to_points(x, torch.zeros(1, 4)),
        lambda x: sp.broadcast_add(x, torch.ones(x.batch_size, 1)),
        lambda x: sp.union(x, x, concatenate=True),
        lambda x: sp.functional.sparse_add(x, x),
        sp.SparseSumPool3d(1),
        sp.SparseGlobalSumPool(),
        sp.SparseInstanceNorm(2),
        sp.SparseMaxUnpool3d(2, KEY),
        sp.SparseAvgUnpool3d(2, KEY),
    ):
        with pytest.raises(ValueError, match=r"must be \[rows, channels\]"):
            operation(x)


def test_instance_norm_resets_as_pytorchs_does():
    norm, expected = sp.SparseInstanceNorm(3, affine=True), torch.nn.InstanceNorm1d(3, affine=True)
    for parameter in norm.parameters():
        parameter.data.normal_()
    norm.reset_parameters()
    assert norm.affine
    assert_same_bits(list(norm.parameters()), list(expected.parameters()))
