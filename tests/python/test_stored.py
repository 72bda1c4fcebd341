"""What releases stored keeps opening. Pickles name module paths, private ones too, so a move shows here.

Each file `data/release-*.pt` was written by running this script on that release. Never write one again.
"""

import io
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import spconv
import spconv.models
import spconv.pytorch as sp

RELEASES = sorted(Path(__file__).with_name("data").glob("release-*.pt"))
INDICES = torch.cartesian_prod(*map(torch.arange, (2, 6, 6, 6)))[::11].int().contiguous()
FEATURES = torch.arange(len(INDICES) * 3.0).reshape(-1, 3).cos()


def tensor(api=sp):
    return api.SparseConvTensor(FEATURES.clone(), INDICES.clone(), [6, 6, 6], 2)


def row(*layers):
    return sp.SparseSequential(*layers)


MODELS = {
    "convolutions": lambda: row(
        sp.SubMConv3d(3, 2, 3, algo=sp.ConvAlgo.Native),
        sp.SparseBatchNorm(2),
        sp.SparseConv3d(2, 2, 2, 2, groups=2, indice_key="a", record_voxel_count=True),
        sp.SparseInverseConv3d(2, 2, 2, "a"),
        sp.SparseConvTranspose3d(2, 1, 2, 2),
    ),
    "pools": lambda: row(sp.SparseSumPool3d(2, 1), sp.SparseAvgPool3d(2), sp.SparseReLU(), sp.SparseGlobalSumPool()),
    "unpools": lambda: row(
        sp.SparseMaxPool3d(2, indice_key="a"),
        sp.SparseAvgPool3d(2, indice_key="b"),
        sp.SparseAvgUnpool3d(2, "b"),
        sp.SparseMaxUnpool3d(2, "a"),
        sp.SparseInstanceNorm(3, affine=True),
    ),
    "tables": lambda: row(
        sp.ConcatTable().add(sp.Identity()).add(sp.SubMConv3d(3, 2, 1)), sp.JoinTable(), sp.ToDense()
    ),
    "onto": lambda: sp.SparseConvOnto3d(3, 2, 3, padding=1),
    "voxelize": lambda: row(sp.Voxelize([0.5] * 3, [-1, -1, -1, 1, 1, 1]), sp.SparseGlobalMaxPool()),
    "1.x": lambda: spconv.SparseSequential(spconv.SubMConv3d(3, 2, 3), nn.ReLU(), spconv.SparseMaxPool3d(2, 2)),
    "fused": lambda: sp.fuse(spconv.models.MinkUNet(3, (2, 2), (2,))),
}
KEYED = {
    "2.x": lambda: sp.SparseConv3d(3, 3, 2, 2, indice_key="a")(tensor()),
    "Native": lambda: sp.SparseConv3d(3, 3, 2, 2, indice_key="a", algo=sp.ConvAlgo.Native)(tensor()),
    "1.x": lambda: spconv.SparseConv3d(3, 3, 2, 2, indice_key="a")(tensor(spconv)),
    "pooled": lambda: sp.SparseMaxPool3d(2, indice_key="a")(tensor()),
}
# A data loader's collate_fn, for one, is pickled by name.
FUNCTIONS = [
    *(sp.capture, sp.export, sp.fuse, sp.profile, sp.convert_state_dict, sp.split_batch, sp.prune),
    *(sp.utils.sparse_collate, sp.utils.voxels_to_points),
]


@torch.no_grad()
def result(name, model):
    arguments = {"onto": [tensor(), tensor()], "voxelize": [FEATURES], "1.x": [tensor(spconv)]}.get(name, [tensor()])
    out = model.eval()(*arguments)
    return out if isinstance(out, torch.Tensor) else out.features


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unpickled(data, weights_only=False):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


@torch.no_grad()
def record(path):
    torch.manual_seed(0)
    stored = {"functions": pickled(FUNCTIONS), "plain": pickled(tensor())}
    for name, make in MODELS.items():
        model = make()
        stored[name] = result(name, model), pickled(model), model.state_dict()
    stored |= {f"{name} tensor": pickled(make()) for name, make in KEYED.items()}
    with sp.profile(model) as report:
        model(tensor())
    placement = sp.utils.tensor_from_points([FEATURES], [FEATURES], quantization_size=0.5)[1]
    voxelizer = sp.utils.PointToVoxel([0.5] * 3, [-1, -1, -1, 1, 1, 1], 3, 20, 2)
    others = report, model.fusion_report(), placement, voxelizer
    stored["others"] = pickled(others), str(report), str(others[1]), placement.positions, voxelizer(FEATURES)
    torch.save(stored, path)


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def stored(request):
    return torch.load(request.param, weights_only=False)


def test_there_is_a_release():
    assert RELEASES


@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_state_dict(name, stored):
    expected, data, state = stored[name]
    fresh = MODELS[name]()
    fresh.load_state_dict(state)
    for model in unpickled(data), fresh:
        torch.testing.assert_close(result(name, model), expected)


@pytest.mark.parametrize("name", KEYED)
def test_a_tensor_keeps_its_keys(name, stored):
    x, fresh = unpickled(stored[f"{name} tensor"]), KEYED[name]()
    assert (type(x), type(x.indice_dict["a"])) == (type(fresh), type(fresh.indice_dict["a"]))
    assert torch.equal(x.indice_dict["a"].pair_fwd, fresh.indice_dict["a"].pair_fwd)
    if name == "pooled":
        assert torch.equal(*(sp.SparseMaxUnpool3d(2, "a")(y).features for y in (x, fresh)))


def test_a_plain_tensor_needs_no_trust(stored):
    x = unpickled(stored["plain"], weights_only=True)
    assert torch.equal(x.dense(), tensor().dense())


def test_functions_reports_and_helpers(stored):
    assert unpickled(stored["functions"]) == FUNCTIONS
    data, table, folded, positions, voxels = stored["others"]
    report, fusion, placement, voxelizer = unpickled(data)
    assert all(row.name in table and row.name in str(report) for row in report.rows)
    assert str(fusion) == folded
    torch.testing.assert_close((placement.positions, voxelizer(FEATURES)), (positions, voxels))


if __name__ == "__main__":
    record(sys.argv[1])
