"""The sparse tensor: construction, copies and sums."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import spconv.pytorch as sp
from cases import assert_on_sites, assert_same, listed, random_sites, sparse
from spconv.pytorch import functional


@pytest.mark.parametrize(
    "shape",
    [(6, 7, 8), np.array([6, 7, 8]), torch.tensor([6, 7, 8]), list(torch.tensor([6, 7, 8])), torch.Size([6, 7, 8])],
    ids=["tuple", "array", "tensor", "scalars", "size"],
)
def test_spatial_shape_becomes_a_list_of_ints(shape):
    x = sp.SparseConvTensor(torch.ones(1, 1), torch.zeros(1, 4).int(), shape, torch.tensor(2))
    assert [(n, type(n)) for n in (*x.spatial_shape, x.batch_size)] == [(6, int), (7, int), (8, int), (2, int)]
    assert x.spatial_size == 336


def test_replace_feature_shares_the_rest():
    x = sparse(random_sites())
    x.grid, x.benchmark = torch.zeros(1), True
    y = x.replace_feature(torch.zeros(3, 1))
    assert (x.features.shape, y.features.shape) == ((150, 4), (3, 1))
    assert all(getattr(y, name) is getattr(x, name) for name in ("indices", "indice_dict", "grid", "benchmark"))
    y.spatial_shape[0], y.indices = 99, torch.zeros(3, 4).int()
    assert_on_sites(x, random_sites())
    with pytest.raises(ValueError, match="replace_feature"):
        x.features = y.features


def test_from_dense(device):
    dense = torch.zeros(3, 2, 2, 2, device=device)
    dense[2, 0, 1], dense[0, 1, 1, 1] = 5, -1
    x = sp.SparseConvTensor.from_dense(dense.requires_grad_())
    assert (x.indices.tolist(), x.indices.dtype) == ([[0, 1, 1], [2, 0, 1]], torch.int32)
    assert (x.features.tolist(), x.spatial_shape, x.batch_size) == ([[0, -1], [5, 5]], [2, 2], 3)
    assert torch.equal(x.dense(channels_first=False), dense)
    x.features.sum().backward()
    assert dense.grad.sum() == 4


def test_scatter_nd():
    out = sp.core.scatter_nd(torch.tensor([[1, 0], [0, 1]]), torch.tensor([[1, 2], [3, 4]]), [2, 2, 2])
    assert out.tolist() == [[[0, 0], [3, 4]], [[1, 2], [0, 0]]]


@pytest.mark.parametrize("index", [-1, 3])
def test_scatter_nd_does_not_wrap(index, device):
    with pytest.raises(ValueError, match=rf"axis 1 is {index}, outside \[0, 3\)"):
        sp.core.scatter_nd(torch.tensor([[0, index]], device=device), torch.ones(1, 4, device=device), [2, 3, 4])


def saved_and_loaded(x, **options):
    file = io.BytesIO()
    torch.save(x, file, **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "replace_feature": lambda x: x.replace_feature(x.features + 0),
    "shadow_copy": lambda x: x.shadow_copy(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "to-dtype": lambda x: x.to(torch.float64).to(torch.float32),
    "to-device": lambda x: x.to("cpu").to(x.features.device),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "pickle-twice": lambda x: copy.deepcopy(saved_and_loaded(saved_and_loaded(x))),
    "old-format": lambda x: saved_and_loaded(x, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_keep_their_rulebooks(how, device):
    sites = random_sites(shape=(7, 7, 7), batch_size=3, duplicates=5, device=device)
    encoder = sp.SparseSequential(sp.SubMConv3d(4, 4, 3, indice_key="a"), sp.SparseConv3d(4, 4, 3, 2, indice_key="b"))
    decoder = sp.SparseSequential(sp.SparseInverseConv3d(4, 4, 3, "b"), sp.SubMConv3d(4, 4, 3, indice_key="a"))
    x = encoder.to(device)(sparse(sites))
    twin = COPIES[how](x)
    assert twin is not x
    assert twin.features.requires_grad == (how != "detach")
    assert_same(twin, x)
    assert_same(decoder.to(device)(twin), decoder(x))
    assert_on_sites(decoder(twin), sites)


@pytest.mark.parametrize("how", ["deepcopy", "clone", "pickle"])
@pytest.mark.parametrize("used", [False, True])
def test_deep_copies_are_independent(how, used):
    x = sparse(random_sites(), torch.ones(150, 4))
    if used:
        x.dense()
    twin = COPIES[how](x)
    twin.features.zero_()
    twin.indices.zero_()
    twin.indice_dict["a"] = None
    assert_on_sites(x, random_sites())
    assert (x.dense().sum(), x.indice_dict) == (600, {})


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
@pytest.mark.parametrize("used", [False, True])
def test_models_copy_before_and_after_a_forward(how, used, device):
    net = sp.SparseSequential(
        sp.SubMConv3d(4, 4, 3), sp.SparseConv3d(4, 4, 3, record_voxel_count=True), sp.SparseMaxPool3d(2)
    ).to(device)
    x = sparse(random_sites(device=device))
    if used:
        net(x)
    twin = COPIES[how](net)
    expected = net(x)
    net[0].weight.data.zero_()
    assert_same(twin(x), expected)
    twin.load_state_dict({k: v for k, v in net.state_dict().items() if "voxels" not in k})


def test_sums_on_the_same_sites(device):
    a, b = (listed([[0, 2], [0, 0]], values, [3], device=device) for values in ([1, 2], [10, 20]))
    sums = a + b, a + b.features, b.features + a, sum([a, b]), b + a.minus() + a + a
    assert [x.features.flatten().tolist() for x in sums] == [[11, 22]] * 5
    alias, features = a, a.features
    a += b
    assert a is alias
    assert (a.features.flatten().tolist(), features.flatten().tolist()) == ([11, 22], [1, 2])


@pytest.mark.parametrize(("indices", "shape"), [([[0, 0], [0, 2]], [3]), ([[0, 2]], [3]), ([[0, 2], [0, 0]], [4])])
def test_plus_refuses_other_sites(indices, shape):
    with pytest.raises(ValueError, match="sparse_add"):
        listed([[0, 2], [0, 0]], [1, 2], [3]) + listed(indices, [1] * len(indices), shape)


def test_select_by_index():
    x = sp.SparseMaxPool1d(1, indice_key="a")(listed([[0, 0], [0, 1], [0, 2]], [1, 2, 3], [3]))
    for chosen in torch.tensor([0, 2]), torch.tensor([True, False, True]):
        y = x.select_by_index(chosen)
        assert (y.dense().flatten().tolist(), y.indice_dict) == ([1, 0, 3], {})


def test_selecting_a_row_that_does_not_exist(device):
    x = listed([[0, 0], [0, 1]], [1, 2], [3], device=device)
    with pytest.raises(ValueError, match="row is 2"):
        x.select_by_index(torch.tensor([0, 2], device=device))
    assert x.select_by_index(torch.tensor([-1], device=device)).features.tolist() == [[2]]


def test_remove_duplicate_keeps_first_rows_in_their_order(device):
    x = listed([[0, 2], [0, 2], [1, 2], [0, 0], [1, 2]], [1, 2, 3, 4, 5], [3], 2, device)
    y = sp.spatial.RemoveDuplicate()(x)
    assert (y.indices.tolist(), y.features.flatten().tolist()) == ([[0, 2], [1, 2], [0, 0]], [1, 3, 4])
    y.features.sum().backward()
    assert x.features.grad.flatten().tolist() == [1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.sparse_add(x, x.features),
        lambda x: sp.JoinTable()([x, x.features]),
        lambda x: sp.AddTable()([x, x.features]),
        lambda x: sp.ToDense()(x.features),
        lambda x: sp.spatial.RemoveDuplicate()(x.features),
        lambda x: sp.SubMConv3d(4, 4, 3)(x, x.features),
    ],
    ids=["sparse_add", "JoinTable", "AddTable", "ToDense", "RemoveDuplicate", "add_input"],
)
def test_a_plain_tensor_in_place_of_a_sparse_one(call, request):
    with pytest.raises(TypeError, match=f"{request.node.callspec.id} takes a SparseConvTensor, got Tensor"):
        call(sparse(random_sites()))


@pytest.mark.parametrize(
    "add", [functional.sparse_add, functional.sparse_add_hash_based, lambda *xs: sp.tables.AddTableMisaligned()(xs)]
)
def test_sparse_add(add, device):
    a = listed([[0, 5], [0, 1]], [2, 1], [9], 2, device)
    b = listed([[1, 0], [0, 5]], [20, 10], [9], 2, device)
    total = add(a, b)
    assert (total.indices.tolist(), total.features.flatten().tolist()) == ([[0, 1], [0, 5], [1, 0]], [1, 12, 20])
    total.features.backward(torch.tensor([[1.0], [2.0], [3.0]], device=device))
    assert (a.features.grad.flatten().tolist(), b.features.grad.flatten().tolist()) == ([2, 1], [3, 2])


def test_sparse_add_equals_the_dense_sum(device):
    operands = [sparse(random_sites(n, duplicates=n // 5, device=device, seed=n)) for n in (100, 0, 300)]
    assert torch.equal(functional.sparse_add(*operands).dense(), sum(x.dense() for x in operands))
    with pytest.raises(ValueError, match=r"\[6, 7, 8\].*\[6, 7, 9\]"):
        functional.sparse_add(operands[0], sparse(random_sites(shape=(6, 7, 9), device=device)))


def test_sparse_add_keeps_rulebooks_only_where_they_apply():
    x = sparse(random_sites())
    wide, narrow = sp.SparseConv3d(4, 4, 3, 2, 1, indice_key="a")(x), sp.SparseConv3d(4, 4, 1, 2, indice_key="b")(x)
    assert list(functional.sparse_add(narrow, wide).indice_dict) == ["a"]
    shuffled = sp.SubMConv3d(4, 4, 3, indice_key="c")(x)
    assert not functional.sparse_add(shuffled, shuffled).indice_dict


def test_tables():
    a, b = listed([[0, 1]], [[1, 2]], [2]), listed([[0, 1]], [[10]], [2])
    joined = sp.JoinTable()([a, b])
    assert joined.features.tolist() == [[1, 2, 10]]
    assert joined.indices is a.indices
    branches = sp.ConcatTable().add(sp.Identity()).add(sp.SparseSequential(torch.nn.Hardtanh()))
    assert sp.SparseSequential(branches, sp.AddTable())(a).features.tolist() == [[2, 3]]
    with pytest.raises(ValueError, match=r"channel counts, got \[2, 1\]"):
        sp.AddTable()([a, b])
    with pytest.raises(ValueError, match="row by row"):
        sp.AddTable()([b, listed([[0, 0], [0, 1]], [1, 2], [2])])
