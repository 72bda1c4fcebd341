"""The CPU's kernel and gather, GEMM, scatter-add, at sizes where their work is cut into pieces."""

import pytest
import torch

import spconv.pytorch as sp
from cases import DTYPES, assert_same_bits, check_conv, outcome, random_sites, sparse, usual_geometry
from reference import Geometry, Pairs


@pytest.mark.parametrize(
    ("channels", "dtype"),
    list(zip([(1, 9), (17, 40), (33, 119), (71, 5), (24, 16)], DTYPES * 2, strict=False)),
    ids=str,
)
@pytest.mark.parametrize("kind", ["subm", "inverse"])
def test_widths_around_vectors_and_panels(kind, channels, dtype, device):
    check_conv(Pairs(usual_geometry(kind), random_sites(300, device=device)), channels, dtype, device, integers=True)


@pytest.mark.parametrize(
    ("kernel", "rows", "side"),
    [(3, 9000, 17), (5, 300, 6), (3, 512, 40), (2, 700, 8), (3, 1, 2)],
    ids=["long-taps", "many-taps", "no-padding", "even", "centre-alone"],
)
def test_rounds_of_taps_and_shares_of_pairs(kernel, rows, side, device):
    sites = random_sites(rows, (side,) * 3, device=device)
    check_conv(Pairs(Geometry.of("subm", kernel), sites), (8, 4), torch.float32, device, integers=True)


def test_whole_vectors_are_read_and_summed_where_they_lie():
    check_conv(
        Pairs(usual_geometry("subm"), random_sites(600, (7, 7, 7))), (80, 16), torch.float32, "cpu", integers=True
    )


@pytest.mark.parametrize("channels", [(20, 36), (32, 16)], ids=["padded", "in place"])
def test_the_number_of_threads_changes_no_bit(channels):
    layer, x = sp.SubMConv3d(*channels, 3), sparse(random_sites(9000, (17, 17, 17)), channels[0])
    layer.bias = None  # whose gradient is PyTorch's own sum
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(outcome(layer, x))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)
