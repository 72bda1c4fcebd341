"""Layers whose sources each feed hundreds of rows. Their tables are never stored whole."""

import os
import subprocess
import sys

import pytest
import torch

import spconv.pytorch as sp
from cases import assert_same_bits, check_conv, random_sites, sparse
from reference import Geometry, Pairs


@pytest.mark.parametrize(
    ("geometry", "sites", "options"),
    [
        (Geometry.of("transposed", 8, 8), (70, (5, 5, 5), 2, 5), {}),
        (Geometry.of("transposed", (9, 8, 8), 8, 1), (70, (5, 5, 5), 2), {"groups": 2}),
        (Geometry.of("inverse", 8, 8), (34_000, (24, 32, 32), 2), {}),
    ],
    ids=["duplicates", "overlapping windows", "inverse"],
)
def test_values_and_gradients(geometry, sites, options, device):
    reference = Pairs(geometry, random_sites(*sites, device=device))
    check_conv(reference, (2, 2), torch.float32, device, integers=True, **options)


def test_a_residual_meets_its_own_rows(device):
    layer, x = sp.SparseConvTranspose3d(2, 3, 8, 8).to(device).eval(), sparse(random_sites(70, device=device), 2)
    with torch.no_grad():
        y = layer(x)
        residual = y.replace_feature(torch.randn_like(y.features))
        assert_same_bits(layer(x, residual).features, y.features + residual.features)


@pytest.mark.slow
def test_memory_follows_the_pairs_and_choices_are_printed(device):
    """The whole table would take 512 MiB. In a process of its own, which has its own peak and its own environment."""
    program = f"""
import resource, torch, spconv.pytorch as sp
peak = torch.cuda.max_memory_allocated if "{device}" == "cuda" else lambda: resource.getrusage(0).ru_maxrss * 1024
indices = torch.cartesian_prod(*map(torch.arange, (1, 8, 8, 8))).int().to("{device}")
x = sp.SparseConvTensor(torch.ones(512, 1, device="{device}", requires_grad=True), indices, [8] * 3, 1)
layer, before = sp.SparseConvTranspose3d(1, 1, 8, 8).to("{device}"), peak()
layer(x).features.sum().backward()
print(peak() - before)
"""
    environment = os.environ | {"SPCONV_PRINT_CHOICES": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert int(run.stdout) < 150 * 2**20
    assert run.stderr.count("spconv: product, 16384 rows, 512 taps, 1 to 1 channels: ") == 16
