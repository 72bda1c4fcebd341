"""Every declared operation goes through every back end, and no back end leaves anything behind."""

import contextlib
import json
import sys

import pytest
import torch
from safetensors import safe_open
from torch import nn

import spconv.pytorch as sp
from cases import assert_same_bits, needs_tracing, random_sites, sparse, values
from spconv.pytorch._layers import int8
from spconv.pytorch._ops import backend, operations


def norm():
    layer = nn.BatchNorm1d(4)
    for tensor in layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data:
        tensor.uniform_(0.5, 1.5)
    return layer


class Calling(sp.SparseModule):
    """function(x, two positions)"""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("positions", torch.tensor([[0, 0.5, 1.5, 2.25], [1, 1, 2, 0.75]]))

    def forward(self, x):
        return self.function(x, self.positions)


class OntoInput(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.down, self.up = sp.SparseAvgPool3d(2), sp.SparseConvOnto3d(4, 4, 2, 2, transposed=True)

    def forward(self, x):
        return self.up(self.down(x), x)


def calling(function):
    return lambda: [sp.SparseAvgPool3d(2), Calling(function)]


def in_int8(*layers):
    return sp.to_int8(sp.SparseSequential(sp.SubMConv3d(4, 16, 1), *layers), [scan("cpu")])


def int8_branches():
    twice = Calling(lambda x, _: x.replace_feature(torch.cat([x.features] * 2, 1)))
    return [in_int8(twice, sp.SparseConv3d(32, 16, 3, 2))]


def int8_and_back():
    """Only a file asks for this."""
    return [sp.SparseAvgPool3d(1), int8.Quantize(0.02), int8.Dequantize(0.02, torch.float32)]


# For each operation, layers that run it, and their steps in a network file: None if `export` must refuse it by name.
CASES = {
    "Convolve": (lambda: [sp.SparseConv3d(4, 4, 3, 2), norm(), nn.ReLU()], ["convolution"]),
    "Normalize": (lambda: [sp.SparseAvgPool3d(1), norm(), nn.ReLU()], ["average_pool", "epilogue"]),
    "MaxPool": (lambda: [sp.SparseMaxPool3d(3, 2)], ["max_pool"]),
    "AveragePool": (lambda: [sp.SparseAvgPool3d(3, 2)], ["average_pool"]),
    "SumPool": (lambda: [sp.SparseSumPool3d(3, 2)], ["sum_pool"]),
    "Densify": (lambda: [sp.ToDense()], ["dense"]),
    "AverageUnpool": (
        lambda: [sp.SparseAvgPool3d(3, 2, indice_key="a"), sp.SparseAvgUnpool3d(3, "a")],
        ["average_pool", "average_unpool"],
    ),
    "MaxUnpool": (
        lambda: [sp.SparseMaxPool3d(3, 2, indice_key="a"), sp.SparseMaxUnpool3d(3, "a")],
        ["max_pool", "max_unpool"],
    ),
    "FinishConvOnto": (lambda: [OntoInput()], None),
    "PoolSamples": (lambda: [sp.SparseGlobalMaxPool()], ["global_pool"]),
    "NormalizeSamples": (lambda: [sp.SparseInstanceNorm(4, affine=True)], None),
    "Broadcast": (calling(sp.broadcast_mul), None),
    "ReadAtPoints": (calling(sp.utils.voxels_to_points), None),
    "GatherPoints": (calling(lambda x, positions: sp.utils.points_to_voxels(x, positions, positions)), None),
    "Quantize": (int8_and_back, ["average_pool", "quantize", "dequantize"]),
    "Dequantize": (int8_and_back, ["average_pool", "quantize", "dequantize"]),
    "Int8Concatenate": (int8_branches, ["convolution", "quantize", "concatenate", "int8_convolution"]),
    "Int8Convolve": (lambda: [in_int8(nn.Linear(16, 16))], ["convolution", "quantize", "int8_convolution"]),
}
BETWEEN_GRAPHS = {"Quantize", "Dequantize", "Int8Concatenate", "Int8Convolve"}  # they have no registered operators
every_operation = pytest.mark.parametrize("name", CASES)


def declared(kind=operations.Operation):
    """By name, since `dataclass(slots=True)` leaves a second class of each name behind."""
    found = {child.__name__: child for child in kind.__subclasses__() if "__slots__" in vars(child)}
    for child in list(found.values()):
        found |= declared(child)
    return {name: child for name, child in found.items() if child.eager is not operations.Operation.eager}


def model_of(name, device):
    return sp.SparseSequential(*CASES[name][0]()).to(device).eval().requires_grad_(False)


def scan(device, rows=100):
    return sparse(random_sites(rows, duplicates=3, device=device, seed=rows))


def test_every_operation_has_a_case():
    assert declared().keys() == CASES.keys()


@every_operation
def test_eager(name, device, monkeypatch):
    kind, calls = declared()[name], []
    monkeypatch.setattr(kind, "eager", lambda self, eager=kind.eager: (calls.append(self), eager(self))[1])
    model_of(name, device)(scan(device))
    assert calls


@needs_tracing
@every_operation
@pytest.mark.slow
def test_symbolic(name, device):
    torch.compiler.reset()
    model, x = model_of(name, device), scan(device)
    with torch.no_grad():
        actual = torch.compile(model, fullgraph=name not in BETWEEN_GRAPHS, backend="aot_eager")(x)
    torch.testing.assert_close(values(actual), values(model(x)))


@every_operation
def test_recording(name, device, tmp_path):
    model, x, steps = model_of(name, device), scan(device, 60), CASES[name][1]
    assert_same_bits(values(sp.capture(model, scan(device), 200)(x)), values(model(x)))
    if steps is None:
        with pytest.raises(ValueError, match=f"{name} cannot be exported"):
            sp.export(model, x, tmp_path / "file", max_voxels=200)
        return
    sp.export(model, x, tmp_path / "file", max_voxels=200)
    with safe_open(tmp_path / "file", "pt") as file:
        metadata = file.metadata()
    assert [step["op"] for step in json.loads(metadata["network"])["steps"]] == steps
    version_1 = {"convolution", "epilogue", "max_pool", "average_pool", "concatenate", "dense"}
    assert metadata["spconv_version"] == ("1" if version_1.issuperset(steps) else "2")


@every_operation
def test_timing(name, device):
    model, x = model_of(name, device), scan(device)
    with sp.profile(model) as report:
        actual = model(x)
    assert_same_bits(values(actual), values(model(x)))
    assert report.rows[0].name.split(".")[0] == "0"
    assert ("int8" in report.rows[-1].kernels) == name.startswith("Int8")
    assert report.rows[0].conv_ms + report.rows[0].dense_ms > 0


@contextlib.contextmanager
def interrupted_at(call):
    """As Ctrl-C does, which Python delivers when a function starts. The list counts the library's calls."""
    calls = []

    def trace(frame, event, _):
        if sys.version_info < (3, 11) and frame.f_lasti >= 0:
            return  # a generator resumes; there an error from a tracer, unlike a signal's, skips its `finally`
        if frame.f_globals.get("__name__", "").startswith("spconv."):
            calls.append(None)
            if len(calls) == call:
                raise KeyboardInterrupt

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        yield calls
    finally:
        sys.settrace(outer)


def profiled(model, x):
    with sp.profile(model):
        model(x)


@pytest.mark.parametrize("mode", [profiled, lambda model, x: sp.capture(model, x, 200)], ids=["profile", "capture"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator that is being freed
def test_an_interrupt_leaves_the_library_whole(mode):
    model, x = model_of("Convolve", "cpu"), scan("cpu")
    expected = model(x).features
    with interrupted_at(None) as calls:
        mode(model, x.clone())
    for call in range(1, len(calls), len(calls) // 40 + 1):
        fresh = x.clone()
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(call):
            mode(model, fresh)
        assert backend.current() is backend.EAGER
        assert torch.is_grad_enabled()
        assert_same_bits(model(scan("cpu").replace_feature(x.features)).features, expected)
