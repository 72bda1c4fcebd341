"""`indice_key` in the 2.x API, its entries, and the functions on explicit pairs."""

import pytest
import torch

import spconv.pytorch as sp
from cases import KEY, assert_on_sites, assert_same, conv_layer, layer_input, random_sites, sparse, usual_geometry
from reference import Geometry, Pairs
from spconv.pytorch import functional, ops


def test_new_keys_appear_on_the_output_only():
    x = sparse(random_sites())
    y = sp.SubMConv3d(4, 4, 3, indice_key="a")(x)
    z = sp.SparseMaxPool3d(2, indice_key="b")(y)
    assert [list(t.indice_dict) for t in (x, y, z)] == [[], ["a"], ["a", "b"]]
    assert z.find_indice_pair("a") is y.indice_dict["a"]
    assert z.find_indice_pair("c") is None
    assert z.find_indice_pair(None) is None


def test_sharing_a_key_ignores_algo_stride_and_padding(device):
    y = sp.SubMConv3d(4, 4, 3, indice_key="a").to(device)(sparse(random_sites(device=device)))
    layer = sp.SubMConv3d(4, 4, 3, 2, 1, indice_key="a", algo=sp.ConvAlgo.Native).to(device)
    assert_same(layer(y), layer(sparse(random_sites(device=device), y.features)))


def test_a_key_is_trusted_without_comparing_coordinates():
    layer = sp.SubMConv3d(4, 4, 3, indice_key="a")
    y = layer(sparse(random_sites()))
    other = sparse(random_sites(seed=1), y.features)
    other.indice_dict = y.indice_dict
    assert torch.equal(layer(other).features, layer(y).features)
    assert layer(other).indices is other.indices


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (sp.SubMConv3d(4, 4, (1, 3, 3)), sp.SubMConv3d(4, 4, 3), r"'a'.*\[1, 3, 3\].*\[3, 3, 3\]"),
        (sp.SubMConv3d(4, 4, 3), sp.SubMConv3d(4, 4, 3, dilation=2), r"'a'.*\[1, 1, 1\].*\[2, 2, 2\]"),
        (sp.SparseConv3d(4, 4, 3, 1, 1), sp.SubMConv3d(4, 4, 3), "'a'.*submanifold"),
        (sp.SparseConv3d(4, 4, 3, 1, 1), sp.SparseConv3d(4, 4, 3, 1, 1), "'a' is in use"),
        (sp.SubMConv3d(4, 4, 3), sp.SparseConvTranspose3d(4, 4, 3), "'a' is in use"),
        (sp.SubMConv3d(4, 4, 3), sp.SparseMaxPool3d(3), "'a' is in use"),
        (sp.SubMConv3d(4, 4, 3), sp.SparseInverseConv3d(4, 4, 3, "a"), "'a'.*not submanifold"),
        (sp.SparseConv3d(4, 4, 2, 2), sp.SparseInverseConv3d(4, 4, 3, "a"), r"'a'.*\[2, 2, 2\].*\[3, 3, 3\]"),
        (sp.SubMConv3d(4, 4, 1), sp.SparseInverseConv3d(4, 4, 3, "a"), r"'a'.*keys \[\]"),
    ],
)
def test_clashes_name_the_key(first, second, message):
    first.indice_key = second.indice_key = "a"
    with pytest.raises(ValueError, match=message):
        second(first(sparse(random_sites())))


@pytest.mark.parametrize("layer", [sp.SubMConv3d(4, 4, 3, indice_key="a"), sp.SparseInverseConv3d(4, 4, 2, "b")])
def test_a_key_from_other_sites_is_refused(layer):
    y = sp.SparseSequential(sp.SparseConv3d(4, 4, 2, 2, indice_key="b"), sp.SubMConv3d(4, 4, 3, indice_key="a"))(
        sparse(random_sites())
    )
    fewer, wider = y.select_by_index(torch.arange(5)), y.shadow_copy()
    fewer.indice_dict, wider.spatial_shape = y.indice_dict, [9, 9, 9]
    for x in fewer, wider:
        with pytest.raises(ValueError, match=f"'{layer.indice_key}' holds a rulebook for {len(y.features)} rows"):
            layer(x)


@pytest.mark.parametrize(
    "down",
    [
        sp.SparseConv3d(4, 4, 3, 2, 1),
        sp.SparseMaxPool3d(3, 2, 1),
        sp.SparseAvgPool3d(3),
        sp.SparseConvTranspose3d(4, 4, 3),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_inverse_restores_rows_order_and_shape(down, device):
    sites, down.indice_key = random_sites(shape=(7, 7, 7), device=device), "a"
    encoder, decoder = (sp.SubMConv3d(4, 4, 3, indice_key="outer") for _ in range(2))
    net = sp.SparseSequential(encoder, down, sp.SubMConv3d(4, 4, 3), sp.SparseInverseConv3d(4, 4, 3, "a"), decoder)
    assert_on_sites(net.to(device)(sparse(sites)), sites)


def assert_pairs(pairs, counts, reference):
    assert (pairs.dtype, counts.dtype) == (torch.int32, torch.int32)
    assert pairs.shape == (2, len(reference.taps), len(reference.input))
    for tap, (sources, rows) in enumerate(reference.taps):
        assert sorted(pairs[:, tap, : len(rows)].t().tolist()) == sorted(torch.stack([sources, rows], 1).tolist())
        assert (pairs[:, tap, len(rows) :] == -1).all()
    assert counts.tolist() == [len(rows) for _, rows in reference.taps]


@pytest.mark.parametrize("algo", [sp.ConvAlgo.Native, sp.ConvAlgo.MaskImplicitGemm])
@pytest.mark.parametrize("kind", ["subm", "regular", "transposed"])
def test_entries(kind, algo, device):
    reference = Pairs(usual_geometry(kind), random_sites(device=device))
    g, layer = reference.geometry, conv_layer(reference.geometry, 4, 4, indice_key="a", algo=algo).to(device)
    entry = layer(sparse(reference.input)).indice_dict["a"]
    assert type(entry) is (sp.core.IndiceData if algo is sp.ConvAlgo.Native else sp.core.ImplicitGemmIndiceData)
    assert (entry.ksize, entry.stride, entry.padding, entry.dilation) == (g.kernel, g.stride, g.padding, g.dilation)
    assert (entry.is_subm, entry.algo) == (kind == "subm", algo)
    assert (entry.spatial_shape, entry.out_spatial_shape) == (reference.input.shape, reference.output.shape)
    assert torch.equal(entry.indices, reference.input.indices)
    assert torch.equal(entry.out_indices, reference.output.indices)
    assert_pairs(entry.indice_pairs, entry.indice_pair_num, reference)
    assert torch.equal(entry.pair_fwd, reference.table())
    reference.taps, reference.output = [pair[::-1] for pair in reference.taps], reference.input
    assert torch.equal(entry.pair_bwd, reference.table())


def test_force_algo_overrides_every_later_layer():
    x = sparse(random_sites())
    x.force_algo = sp.ConvAlgo.Native
    y = sp.SparseSequential(sp.SubMConv3d(4, 4, 3), sp.SparseConv3d(4, 4, 3, indice_key="a"))(x)
    assert y.indice_dict["a"].algo is sp.ConvAlgo.Native


def pairs_for(g, sites, **options):
    sizes = g.kernel, g.stride, g.padding, g.dilation, g.output_padding
    options |= {"subm": g.kind == "subm", "transpose": g.kind == "transposed"}
    return ops.get_indice_pairs(sites.indices, sites.batch_size, sites.shape, sp.ConvAlgo.Native, *sizes, **options)


@pytest.mark.parametrize("duplicates", [0, 30])
@pytest.mark.parametrize("kind", ["subm", "regular", "transposed", "inverse"])
def test_functions_on_pairs(kind, duplicates, device):
    sites = random_sites(duplicates=duplicates, device=device)
    reference = Pairs(usual_geometry(kind), sites)
    indices, pairs, counts = pairs_for(reference.geometry, sites)
    if kind != "inverse":
        assert torch.equal(indices, reference.output.indices)
        assert_pairs(pairs, counts, reference)
    features = torch.randn(len(reference.input), 3, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.randn(5, 3, 3, 3, 3, dtype=torch.float64, device=device, requires_grad=True)
    function = {"subm": functional.indice_subm_conv, "inverse": functional.indice_inverse_conv}
    y = function.get(kind, functional.indice_conv)(
        features, weight, pairs, counts, len(reference.output), sp.ConvAlgo.Native
    )
    expected = reference.convolve(features, weight)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), [features, weight]) for t in (y, expected)))


def test_maxpool_on_pairs(device):
    reference = Pairs(usual_geometry("regular"), random_sites(device=device))
    indices, pairs, counts = pairs_for(reference.geometry, reference.input)
    features = torch.randn(len(reference.input), 3, device=device)
    assert torch.equal(functional.indice_maxpool(features, pairs, counts, len(indices)), reference.maximum(features))


def test_a_bound_keeps_the_lowest_sites():
    reference = Pairs(usual_geometry("regular"), random_sites())
    indices, pairs, counts = pairs_for(reference.geometry, reference.input, num_out_act_bound=7)
    assert torch.equal(indices, reference.output.indices[:7])
    reference.taps = [(sources[rows < 7], rows[rows < 7]) for sources, rows in reference.taps]
    assert_pairs(pairs, counts, reference)


@pytest.mark.parametrize(
    ("sources", "rows", "message"),
    [([0, 2], [0, 1], "input row 2"), ([0, 1], [0, 3], "output row 3"), ([0, 1], [1, 1], "twice")],
)
def test_bad_pairs(sources, rows, message):
    pairs = torch.tensor([[sources], [rows]], dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        ops.indice_conv(torch.ones(2, 1), torch.ones(1, 1, 1), pairs, torch.tensor([2]), 3)


def test_output_sizes():
    assert ops.get_conv_output_size([41, 10], [3, 3], [2, 1], [1, 0], [1, 2]) == [21, 6]
    assert ops.get_deconv_output_size([21, 6], [3, 3], [2, 1], [1, 0], [1, 2], [1, 0]) == [42, 8]


def test_record_voxel_count(device):
    layer = sp.SparseConv3d(4, 4, 3, 2, record_voxel_count=True).to(device)
    rows = [len(layer(sparse(random_sites(n, device=device))).features) for n in (3, 100, 5)]
    recorded = layer.state_dict()["max_num_voxels_during_training"]
    assert (recorded.tolist(), recorded.dtype) == ([rows[1]], torch.int32)
    layer.load_state_dict(sp.SparseConv3d(4, 4, 3, 2).state_dict())
    assert layer.get_max_num_voxels().item() == rows[1]


def test_inverse_rows_that_were_dropped_get_the_bias(device):
    reference = Pairs(Geometry.of("inverse", 2, 2), random_sites(shape=(5, 5, 5), device=device))
    layer = sp.SparseInverseConv3d(4, 3, 2, KEY).to(device)
    y = layer(layer_input(reference, torch.randn(len(reference.input), 4, device=device)))
    assert torch.equal((y.features == layer.bias).all(1), (y.indices[:, 1:] == 4).any(1))
