"""An exported program gives what eager mode gives on other inputs. Tracers that would freeze the example refuse."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import spconv
import spconv.pytorch as sp
from cases import KEY, LAYERS, assert_same, assert_same_bits, listed, needs_tracing, random_sites, sparse, values
from spconv.pytorch.spatial import RemoveDuplicate

pytestmark = pytest.mark.slow
both_modes = pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
SHAPE = [7, 7, 8]


class Net(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.down = sp.SparseSequential(sp.SparseConv3d(4, 4, 2, 2, indice_key=KEY), nn.BatchNorm1d(4), nn.ReLU())
        self.inner, self.norm = sp.SubMConv3d(4, 4, 3, indice_key="a"), nn.BatchNorm1d(4)
        self.up = sp.SparseSequential(sp.SparseInverseConv3d(4, 4, 2, KEY), sp.SparseMaxPool3d(3, 2, 1))
        for norm in (self.down[1], self.norm):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        x = self.down(x)
        y = self.inner(x)
        return self.up(y.replace_feature(torch.relu(self.norm(y.features))) + x)


class OnTensors(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features, indices):
        y = self.model(sp.SparseConvTensor(features, indices, SHAPE, 2))
        return y if isinstance(y, torch.Tensor) else (y.features, y.indices, y.dense())


def scan(rows, device="cpu", duplicates=0):
    return sparse(random_sites(rows, SHAPE, duplicates=duplicates, device=device, seed=rows), dtype=torch.float64)


def other_scans(device):
    """More rows, one, none, and one that no window of the first layer reaches."""
    unreached = listed([[0, 6, 6, 0]], [1, 2, 3, 4], SHAPE, 2, device).detach().to(torch.float64)
    return [scan(137, device, duplicates=9), scan(1, device), scan(0, device), unreached]


def tensors(x):
    return x.features, x.indices


def any_rows():
    rows = torch.export.Dim("rows")
    return [{0: rows}, {0: rows}]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@needs_tracing
@both_modes
@pytest.mark.parametrize("prepare", [nn.Module.eval, sp.fuse], ids=["plain", "fused"])
def test_program_runs_on_other_coordinates_and_counts(prepare, strict, device):
    model = OnTensors(Net()).to(device, torch.float64).eval()
    example = tensors(scan(100, device))
    program = torch.export.export(prepare(model), example, dynamic_shapes=any_rows(), strict=strict).module()
    for x in other_scans(device):
        assert_close(program(*tensors(x)), model(*tensors(x)))


class Reorders(sp.SparseModule):
    def forward(self, x):
        x = x.select_by_index(x.features[:, 0].argsort())
        x.spatial_shape = [9, 9, 9]
        return x


@needs_tracing
@both_modes
def test_program_follows_assignments(strict, device):
    model, example = OnTensors(Reorders()), tensors(scan(100, device))
    assert_close(torch.export.export(model, example, strict=strict).module()(*example), model(*example))


@needs_tracing
@both_modes
def test_sparse_tensors_go_in_and_come_out(strict, device):
    model = Net().to(device, torch.float64).eval()
    program = torch.export.export(model, (scan(100, device),), dynamic_shapes=[any_rows()], strict=strict).module()
    for x in other_scans(device):
        actual, expected = program(x), model(x)
        assert_close(tensors(actual), tensors(expected))
        assert (actual.spatial_shape, actual.batch_size, actual.indice_dict) == (expected.spatial_shape, 2, {})
    with pytest.raises(ValueError, match=r"\(6, 7, 8\)"):
        program(sparse(random_sites(device=device), dtype=torch.float64))


@needs_tracing
def test_keys_of_the_example_are_not_frozen_in(device):
    layer = sp.SubMConv3d(4, 4, 3, indice_key="a").to(device, torch.float64).eval()
    example, x = layer(scan(100, device)).detach(), scan(137, device)
    assert_same(torch.export.export(layer, (example,), dynamic_shapes=[any_rows()]).module()(x), layer(x))


@needs_tracing
def test_saved_program_runs_in_a_new_process(tmp_path):
    model = Net().double().eval().requires_grad_(False)
    program = torch.export.export(model, (scan(100),), dynamic_shapes=[any_rows()])
    torch.export.save(program, tmp_path / "net.pt2")
    torch.save([(tensors(x), tensors(model(x))) for x in other_scans("cpu")], tmp_path / "cases.pt")
    code = f"""
import torch, spconv.pytorch as sp
program = torch.export.load("{tmp_path}/net.pt2").module()
for inputs, expected in torch.load("{tmp_path}/cases.pt"):
    y = program(sp.SparseConvTensor(*inputs, {SHAPE}, 2))
    torch.testing.assert_close((y.features, y.indices), expected, rtol=1e-10, atol=1e-10)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "weights_only" not in result.stderr  # PyTorch's notice that it had to trust the file's pickle


@needs_tracing
def test_program_can_be_lowered(device):
    model = Net().to(device, torch.float64).eval()
    program = torch.export.export(model, (scan(100, device),), dynamic_shapes=[any_rows()])
    lowered = program.run_decompositions().module()
    for x in other_scans(device):
        assert_close(tensors(lowered(x)), tensors(model(x)))


@needs_tracing
@pytest.mark.parametrize("kind", [kind for kind in LAYERS if not kind.startswith("global")])
def test_layer_gives_the_same_bits(kind, device):
    model = OnTensors(LAYERS[kind](4)).to(device, torch.float64).eval()
    program = torch.export.export(model, tensors(scan(100, device)), dynamic_shapes=any_rows()).module()
    for x in other_scans(device):
        assert_same_bits(program(*tensors(x)), model(*tensors(x)))


@needs_tracing
@both_modes
def test_empty_input_passes_a_layer_that_loses_no_rows(strict):
    layer, x = LAYERS["regular"](4).double().eval(), scan(0)
    program = torch.export.export(layer, (scan(100),), dynamic_shapes=[any_rows()], strict=strict)
    assert_same(program.module()(x), layer(x))


EAGER_ONLY = {
    "1.x": lambda: spconv.SubMConv3d(4, 4, 3),
    "duplicates": RemoveDuplicate,
}


@pytest.mark.parametrize("kind", EAGER_ONLY)
def test_what_cannot_be_traced_is_refused(kind):
    with pytest.raises(RuntimeError, match="this part of spconv runs only in eager mode"):
        torch.export.export(OnTensors(EAGER_ONLY[kind]()).double(), tensors(scan(100)), strict=False)


@needs_tracing
def test_other_threads_stay_eager_during_an_export():
    layer, x = LAYERS["inverse"](4).double(), scan(100)
    results = []

    class Waits(nn.Module):
        def forward(self, features):
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(layer, x).result())
            return -features

    torch.export.export(Waits(), (torch.ones(3),))
    assert_same(results[0], layer(x))


@pytest.mark.parametrize("kind", LAYERS)
def test_make_fx_is_refused(kind):
    layer = LAYERS[kind](4).double()
    with pytest.raises(RuntimeError, match="would freeze the example's coordinates"):
        make_fx(lambda *tensors: values(layer(sp.SparseConvTensor(*tensors, SHAPE, 2))))(*tensors(scan(100)))


@pytest.mark.parametrize("prepare", [nn.Module.eval, sp.fuse], ids=["plain", "fused"])
def test_make_fx_is_refused_where_the_rulebook_exists_already(prepare):
    model = prepare(sp.SparseSequential(sp.SubMConv3d(4, 4, 3, indice_key="a"), nn.ReLU()).double())
    x = model(scan(100)).detach()
    with pytest.raises(RuntimeError, match="would freeze the example's coordinates"):
        make_fx(lambda features: model(x.replace_feature(features)).features)(x.features)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=needs_tracing)])
def test_onnx_export_is_refused(dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    model, file = OnTensors(Net()).double().eval(), io.BytesIO()
    with pytest.raises(Exception, match=r"sparse layers cannot be .* ONNX"):
        torch.onnx.export(
            model, tensors(scan(100)), file, **({"dynamo": dynamo} if torch.__version__ >= (2, 5) else {})
        )
    assert not file.getvalue()


def test_keys_survive_a_pytree_while_the_indices_stay(device):
    down, up = (layer.to(device, torch.float64) for layer in LAYERS["inverse"](4))
    x = down(scan(100, device))
    x.note = "kept"
    for change in (lambda leaf: leaf, torch.clone):
        rebuilt = pytree.tree_map(change, x)
        assert rebuilt.note == "kept"
        assert_same(up(rebuilt), up(x))
    assert_same(up(pytree.tree_map(lambda leaf: leaf.to(device), x.to("cpu"))), up(x))
    assert pytree.tree_map(lambda leaf: leaf.flip(0), x).indice_dict == {}
    assert copy.deepcopy(pytree.tree_structure(x)) == pytree.tree_structure(x)
    assert pytree.tree_leaves(pytree.tree_map(len, x)) == [len(x.features)] * 2


@needs_tracing
@both_modes
@pytest.mark.parametrize("table", [sp.JoinTable, sp.AddTable])
def test_tables_join_branches(table, strict):
    branches = sp.ConcatTable().add(sp.SubMConv3d(4, 4, 3)).add(sp.Identity())
    model = sp.SparseSequential(sp.SparseConv3d(4, 4, 2, 2), branches, table()).double().eval()
    program = torch.export.export(model, (scan(100),), dynamic_shapes=[any_rows()], strict=strict).module()
    for x in other_scans("cpu"):
        assert_same(program(x), model(x))


@needs_tracing
def test_an_aotinductor_package_runs(device, tmp_path):
    model = OnTensors(Net()).to(device, torch.float64).eval()
    with torch.no_grad():
        program = torch.export.export(model, tensors(scan(100, device)), dynamic_shapes=any_rows())
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "net.pt2"))
        package = torch._inductor.aoti_load_package(path)
        for x in scan(137, device, duplicates=9), scan(30, device):
            assert_close(package(*tensors(x)), model(*tensors(x)))


class Scaled(sp.SubMConv3d):
    def forward(self, x):
        y = super().forward(x)
        return y.replace_feature(y.features * getattr(y, "level", 1))


@needs_tracing
@both_modes
def test_an_attribute_of_the_input_is_not_taken_for_absent(strict, device):
    model, x = Scaled(4, 4, 3).to(device), sparse(random_sites(device=device))
    x.frame, x.force_algo = "unused", sp.ConvAlgo.Native
    assert_same(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
    x.level = 2
    with pytest.raises(Exception, match=r"attribute 'level'|_LeftBehind"):
        torch.export.export(model, (x,), strict=strict)


@needs_tracing
@pytest.mark.parametrize("comes_first", [False, True])
def test_an_assignment_to_data_is_refused(comes_first):
    """PyTorch would leave it out of the program."""

    class Rounds(sp.SparseSequential):
        def forward(self, x):
            y = x.replace_feature(x.features * 2) if comes_first else self[0](x)
            y.features.data = y.features.detach().round()
            return self[0](y).features if comes_first else y.features

    with pytest.raises(RuntimeError, match="assignment to a tensor's `data`"):
        torch.export.export(Rounds(sp.SubMConv3d(4, 4, 3).double()), (scan(20),), strict=False)
