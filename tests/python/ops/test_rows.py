"""The toolbox's kernels, at lengths where each level of their tree begins."""

import math

import pytest
import torch
from torch.autograd import forward_ad

from cases import DTYPES, assert_same_bits, draw, mismatch, sum_error
from spconv.pytorch._ops.rows import blend_rows, scale_rows, segments_of, take_rows, wide_dtype

ops = torch.ops.spconv
LENGTHS = [0, 1, 31, 32, 33, 0, 65, 1023, 1024, 1025, 2, 3000, 33_000, 5, 0]


def shuffled_ids(lengths, device):
    """With some rows that belong nowhere."""
    ids = torch.arange(-1, len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor([40, *lengths]))
    return ids[torch.randperm(len(ids))].to(device)


def argmax(segments, values):
    return ops.max_segments(values, segments.order, segments.starts, True)[1]


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions(dtype, channels, device):
    ids = shuffled_ids(LENGTHS, device)
    values, segments = draw((len(ids), channels), dtype, device) + 1, segments_of(ids, len(LENGTHS))
    results = [segments.sum(values), segments.sum(values, True), segments.max(values), *segments.moments(values)]
    chosen, firsts, wide, error = argmax(segments, values), segments.first_rows(), wide_dtype(values), sum_error(dtype)
    for id, length in enumerate(LENGTHS):
        total, mean, largest, wide_mean, variance = own = [result[id] for result in results]
        if length == 0:
            assert not any(result.any() for result in own)
            assert (firsts[id], chosen[id].tolist()) == (-1, [len(ids)] * channels)
            continue
        rows = (ids == id).nonzero()[:, 0]
        x = values[rows].double()
        assert not mismatch(total, x.sum(0), dtype, error * x.abs().sum(0) / 8)
        assert not mismatch(mean, x.mean(0), dtype, error * x.abs().mean(0) / 8)
        assert not mismatch(wide_mean, x.mean(0), wide, error * x.abs().mean(0) / 8)
        assert not mismatch(variance, (x - x.mean(0)).square().mean(0), wide, error * x.square().mean(0) / 8)
        assert (largest.tolist(), firsts[id]) == (x.amax(0).tolist(), rows[0])
        assert torch.equal(chosen[id], rows[(x == x.amax(0)).int().argmax(0)])


def test_every_term_counts_once_wherever_its_segment_lies(device):
    lengths = (2 ** (torch.rand(300) * 11)).int().tolist()
    ids = shuffled_ids(lengths, device)
    values = torch.randint(100, (len(ids), 4), device=device).float()
    exact = values.new_zeros(301, 4).index_add_(0, ids + 1, values)[1:]
    assert_same_bits(segments_of(ids, 300).sum(values), exact)


def test_a_segments_bits_depend_on_no_other(device):
    ids = shuffled_ids([70, 2500], device)
    values = torch.randn(len(ids), 8).to(device)
    both, alone = segments_of(ids, 2), segments_of(ids[ids == 1], 2)
    assert_same_bits(both.sum(values)[1], alone.sum(values[ids == 1])[1])
    assert_same_bits(both.moments(values)[1][1], alone.moments(values[ids == 1])[1][1])


def test_a_large_mean_costs_a_variance_no_digits(device):
    values = (10_000 + torch.randn(5000, 4)).to(device)
    values[0] = 10_050
    variance = segments_of(torch.zeros(5000, dtype=torch.int32, device=device), 1).moments(values)[1][0]
    torch.testing.assert_close(variance.double(), values.double().var(0, correction=0), rtol=1e-3, atol=0)


def test_the_first_nan_of_a_long_segment_is_its_maximum(device):
    values = torch.full((2000, 2), -math.inf, device=device)
    values[[100, 1500], 0], values[1200, 0] = math.nan, math.inf
    segments = segments_of(torch.zeros(2000, dtype=torch.int32, device=device), 1)
    assert argmax(segments, values).tolist() == [[100, 0]]


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3,), (16,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int32, torch.complex64])
def test_take_rows(dtype, shape, device):
    values = torch.randint(0, 9, (20, *shape)).to(device, dtype)
    rows = torch.randint(-1, 20, (37,), dtype=torch.int32).to(device)
    assert torch.equal(take_rows(values, rows), torch.cat([values, torch.zeros_like(values[:1])])[rows])


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("dtype", DTYPES)
def test_blend_and_scale(dtype, channels, device):
    values, table = draw((20, channels), dtype, device), torch.randint(-1, 20, (5, 37), dtype=torch.int32).to(device)
    weights = draw(table.shape, wide_dtype(values), device)
    terms = (values.double()[table] * weights[..., None]).where(table[..., None] >= 0, 0)
    assert not mismatch(blend_rows(values, table, weights), terms.sum(0), dtype, sum_error(dtype) * terms.abs().sum(0))

    ids, vectors = table[0, :20].clamp(max=2), draw((3, 3, channels), wide_dtype(values), device)
    centre, scale, shift = vectors.double()[:, ids]
    exact = ((values - centre) * scale + shift).where(ids[:, None] >= 0, 0)
    assert not mismatch(scale_rows(values, ids, *vectors), exact, dtype, sum_error(dtype) * (exact.abs() + shift.abs()))


def call(name, device):
    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    table = torch.tensor([[0, 2, -1, 2, 0], [2, -1, -1, 0, 3]], dtype=torch.int32, device=device)
    segments = segments_of(table[0], 4)
    return {
        "take_rows": (leaf(4, 2), table[0]),
        "blend_rows": (leaf(4, 2), table, leaf(2, 5)),
        "spread_rows": (leaf(5, 2), table, leaf(2, 5), 4),
        "scale_rows": (leaf(5, 2), table[0], leaf(4, 2), leaf(4, 2), leaf(4, 2)),
        "sum_segments": (leaf(5, 2), *segments, True),
        "segment_moments": (leaf(5, 2), *segments),
        "max_segments": (leaf(5, 2), *segments[1:], True),
    }[name]


@pytest.mark.parametrize(
    "name", ["take_rows", "blend_rows", "spread_rows", "scale_rows", "sum_segments", "segment_moments", "max_segments"]
)
def test_derivatives_and_fake_kernels(name, device):
    operator, arguments = getattr(ops, name).default, call(name, device)
    assert torch.autograd.gradcheck(operator, arguments)
    assert torch.autograd.gradgradcheck(operator, arguments, fast_mode=True)
    if torch.__version__ >= (2, 11):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_tangent_is_refused_and_not_lost():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        take_rows(forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2)), torch.zeros(1, dtype=torch.int32))
