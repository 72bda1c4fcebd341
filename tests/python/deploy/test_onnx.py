"""NVIDIA's ONNX dialect, against an interpreter on dense arrays that reads only what their parser reads."""

import random
import runpy
import sys
from pathlib import Path

import pytest
import torch
from exported import (
    LIMITS,
    PROGRAM,
    Then,
    assert_equals_eager,
    assert_same_results,
    cloud,
    contents,
    damaged,
    needs_program,
    trained,
)
from torch import nn
from torch.nn import functional

import spconv.pytorch as sp
from spconv import models
from spconv.__main__ import _main

pytestmark = pytest.mark.slow

onnx = pytest.importorskip("onnx")
GRID = [48, 16, 18]
SHARE = 4 * torch.finfo(torch.float16).eps  # the file's weights are rounded, with their norms folded in
INT8_SHARE = 0.01  # the interpreter has no fp16, so a few features round the other way


def voxelize():
    return sp.Voxelize([0.5, 0.5, 0.25], [-4, -4, -6, 5, 4, 6])


def scan(seed, device="cpu", dtype=torch.float32):
    return voxelize().to(device, dtype)(cloud(400, seed).to(device))


def rounded(values, limit):
    step = torch.tensor(limit) / 127
    step = step.view(-1, 1, 1, 1, 1) if step.dim() else step
    return (values / step).round().clamp(-127, 127) * step


def interpret(path, x, rounds=True):
    """A sparse value is a dense array and a mask. So is a sparse output. int8 layers round what they read."""
    graph, rulebooks = onnx.load(path).graph, {}
    values = {t.name: torch.from_numpy(onnx.numpy_helper.to_array(t).copy()).float() for t in graph.initializer}
    x = x.to("cpu", torch.float32)
    values["0"] = x.dense(), x.replace_feature(torch.ones(len(x.features), 1)).dense()
    for node in graph.node:
        a = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        first, *others = (values[name] for name in node.input)
        if node.op_type == "SparseConvolution":
            (array, mask), weight, bias = first, others[0].permute(0, 4, 1, 2, 3), [*others, None][1]
            if rounds and a.get("precision") == b"int8":
                array, weight = rounded(array, a["input_dynamic_range"]), rounded(weight, a["weight_dynamic_ranges"])
            if a.get("inverse"):
                mask, stride, padding, dilation = rulebooks[a["rulebook"]]
                full = functional.conv_transpose3d(array, weight.transpose(0, 1), None, stride, dilation=dilation)
                crop = [
                    n
                    for p, has, wants in zip(padding, full.shape[2:], mask.shape[2:], strict=True)
                    for n in (wants + p - has, -p)
                ]
                array = functional.pad(full, crop[::-1])
            elif a.get("subm"):
                array = functional.conv3d(array, weight, padding="same", dilation=a["dilation"])
            else:
                rulebooks[a.get("rulebook")] = mask, *(window := (a["stride"], a["padding"], a["dilation"]))
                array = functional.conv3d(array, weight, None, *window)
                mask = functional.conv3d(mask, torch.ones_like(weight[:1, :1]), None, *window).sign()
            array = array if bias is None else array + bias[:, None, None, None]
            activation = {b"None": torch.clone, b"ReLU": torch.relu, b"Sigmoid": torch.sigmoid}[a["activation"]]
            result = activation(array) * mask, mask
        else:
            result = {
                "Add": lambda x, y: (x[0] + y[0], x[1]),
                "Relu": lambda x: (x[0].relu(), x[1]),
                "ScatterDense": lambda x, a=a: x[0].view(a["output_shape"]),
                "Reshape": lambda x, a=a: x.reshape(a["dims"]),
                "Transpose": lambda x, a=a: x.permute(a["dims"]),
            }[node.op_type.removeprefix("Quant")](first, *others)
        values[node.output[0]] = result
    return [y[0] if isinstance(y := values[output.name], tuple) else y for output in graph.output]


def arrays(result):
    results = result if isinstance(result, list) else [result]
    return [(y.dense() if isinstance(y, sp.SparseConvTensor) else y).cpu() for y in results]


class Assorted(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.first = sp.SparseSequential(sp.SubMConv3d(4, 6, (3, 1, 3), dilation=2), nn.BatchNorm1d(6), nn.ReLU())
        self.pointwise, self.linear = sp.SubMConv3d(6, 5, 1), nn.Linear(6, 5)
        self.down = sp.SparseConv3d(5, 3, (3, 2, 3), 2, (1, 0, 0), bias=False, indice_key="down")
        self.up = sp.SparseInverseConv3d(3, 5, (3, 2, 3), "down")

    def forward(self, x):
        x = self.first(x)
        wide = self.pointwise(x)
        coarse = self.down(wide.replace_feature(wide.features + self.linear(x.features)))
        fine = self.up(coarse)
        array = coarse.dense()
        return [
            fine.replace_feature((fine.features.relu() + wide.features).relu()),
            array.permute(0, 1, 4, 2, 3).reshape(1, -1, *array.shape[2:4]),
            array.flatten(1, 2).mT,
            coarse.dense(channels_first=False),
        ]


def centerpoint():
    return sp.SparseSequential(models.CenterPoint(4, (8, 8, 16, 8, 8)), nn.Flatten(1, 2))


def fitted(make, device="cpu"):
    return trained(sp.SparseSequential(voxelize(), make()), device)[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.scn.onnx"


@pytest.mark.parametrize("make", [Assorted, centerpoint])
def test_the_file_means_the_model_and_loads_as_it(make, device, path):
    model, x = fitted(make, device), scan(1, device, torch.float16)
    capacities = sp.export_onnx(model, scan(0, device), path, max_voxels=500)
    expected = arrays(model(x.to(torch.float32)))
    assert_same_results(interpret(path, x), expected, SHARE)
    loaded = sp.load(path, device)
    assert_same_results(arrays(loaded(x)), expected, 2 * SHARE)
    assert sorted(loaded.capacities.values()) == sorted(capacities.values())


def test_the_container_is_the_dialects(path):
    sp.export_onnx(fitted(Assorted), scan(0), path, max_voxels=500, capacities={"down": 777}, axes="xyz")
    model = onnx.load(path)
    graph = model.graph
    assert (graph.name, [(opset.domain, opset.version) for opset in model.opset_import]) == ("scn", [("ai.onnx", 11)])
    assert [(x.name, x.type.tensor_type.elem_type) for x in graph.input] == [("0", onnx.TensorProto.FLOAT16)]
    assert all(t.data_type == onnx.TensorProto.FLOAT16 and t.raw_data for t in graph.initializer)
    assert all(node.output[0].isdecimal() and not node.domain for node in graph.node)

    def each(kind, name):
        return [onnx.helper.get_node_attr_value(node, name) for node in graph.node if node.op_type == kind]

    assert {len(node.input) for node in graph.node if node.op_type == "SparseConvolution"} == {3}
    assert each("SparseConvolution", "output_bound") == [500, 500, 500, 777, 500]
    assert set(each("ScatterDense", "format")) == {b"xyz"}
    assert each("Transpose", "dims")[0] == [0, 1, 4, 2, 3]


class Twins(sp.SparseModule):
    def __init__(self):
        super().__init__()
        self.a, self.b = sp.SparseConv3d(4, 4, 2, 2), sp.SparseConv3d(4, 4, 2, 2)

    def forward(self, x):
        y = self.a(x)
        return y.replace_feature(y.features + self.b(x).features)


def overflowing():
    norm = nn.BatchNorm1d(4, eps=1e-20)
    norm.running_var.zero_()
    return sp.SparseSequential(sp.SubMConv3d(4, 4, 3), norm)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sp.SubMConv3d(4, 4, 3, groups=2), "in module 1, a convolution with groups"),
        (lambda: sp.SparseConvTranspose3d(4, 4, 2, 2), "in module 1, a transposed convolution"),
        (lambda: sp.SparseMaxPool3d(2), "in module 1, max_pool"),
        (nn.Sigmoid, "in module 1, sigmoid"),
        (nn.LeakyReLU, "leaky_relu"),
        (nn.Tanh, "in module 1, aten.tanh"),
        (lambda: sp.SparseSequential(nn.ReLU(), nn.BatchNorm1d(4)), "norm or a bias that cannot be folded"),
        (lambda: Then(lambda x: torch.cat([x.features] * 2, 1)), "concatenate"),
        (Twins, "two layers that each create their sites"),
        (overflowing, "in module 1.0, .* not finite in fp16"),
    ],
)
def test_what_would_be_misread_is_refused(make, words, path):
    with pytest.raises(ValueError, match=words):
        sp.export_onnx(sp.SparseSequential(sp.SubMConv3d(4, 4, 3), make()).eval(), scan(0), path, max_voxels=500)
    assert not path.exists()


def test_other_inputs_are_refused(path):
    x, layer = scan(0), sp.SubMConv3d(4, 4, 3)
    for model, example, words in [
        (layer, sp.SparseConvTensor(x.features, x.indices, GRID, 2), "a batch of 2"),
        (sp.SubMConv2d(4, 4, 3), sp.SparseConvTensor(x.features, x.indices[:, :3], GRID[:2], 1), "2 axes"),
        (sp.ToDense(), x, "without convolutions"),
    ]:
        with pytest.raises(ValueError, match=words):
            sp.export_onnx(model, example, path, max_voxels=500)
    with pytest.raises(TypeError, match="has no Voxelize"):
        sp.export_onnx(sp.SparseSequential(voxelize(), layer), cloud(9, 0), path, max_voxels=500)


def theirs(widths=(8, 6), **changes):
    """As NVIDIA's exporters write one, with the liberties that their parser allows. `changes` go by node."""
    (fine, coarse), tensors, nodes = widths, [], []

    def add(name, kind, inputs, **attributes):
        attributes |= changes.get(name, {})
        kind, inputs = attributes.pop("op_type", kind), attributes.pop("inputs", inputs)
        nodes.append(onnx.helper.make_node(kind, inputs, [str(len(nodes) + 1)], name, **attributes))

    def conv(name, x, sizes, kernel, has_bias=True, **attributes):
        shapes = {f"{name}.w": (sizes[1], *kernel, sizes[0])} | ({f"{name}.b": (sizes[1],)} if has_bias else {})
        for key, shape in shapes.items():
            tensors.append(onnx.numpy_helper.from_array((torch.randn(shape) / 4).half().numpy(), key))
        usual = {"stride": [1] * 3, "padding": [0] * 3, "dilation": [1] * 3, "activation": "None", "groups": 1}
        add(name, "SparseConvolution", [x, *shapes], kernel_size=kernel, **usual | attributes)

    conv(
        "first",
        "0",
        (4, fine),
        [3] * 3,
        subm=1,
        rulebook="a",
        activation="ReLU",
        input_spatial_shape=GRID,
        output_bound=600,
    )
    conv("second", "1", (fine, fine), [3] * 3, False, subm=1, rulebook="a", padding=[5] * 3, precision="fp16")
    add("sum", "QuantAdd", ["2", "1"], input0_dynamic_range=0.0)
    add("relu", "Relu", ["3"])
    conv("down", "4", widths, [3] * 3, stride=[2] * 3, padding=[0, 1, 1], rulebook="down", output_bound=2000)
    conv("pointwise", "5", (coarse, 3), [1] * 3, activation="Sigmoid", rulebook="")
    conv("up", "6", (3, 2), [3] * 3, inverse=1, rulebook="down")
    add("dense", "ScatterDense", ["6"], format="zyx", input_spatial_shape=[23, 8, 9], output_shape=[1, 3, 23, 8, 9])
    add("transpose", "Transpose", ["8"], dims=[0, 1, 2, 4, 3])
    add("reshape", "Reshape", ["9"], dims=[1, -1, 9, 8])
    first, *outputs = (
        onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT16, [1, 4]) for x in ("0", "10", "7")
    )
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "scn", [first], outputs, tensors))


@pytest.mark.filterwarnings("error")
def test_a_file_like_theirs_loads_and_converts_both_ways(device, path, file, capsys):
    onnx.save(theirs(), path)
    x, back = scan(1, device, torch.float16), path.with_name("back.onnx")
    expected = interpret(path, x)
    _main(["convert", str(path), str(file)])
    assert capsys.readouterr().out.split()[-4:] == ["600", "input", "2,000", "down"]
    for source in path, file:
        assert_same_results(arrays(sp.load(source, device)(x)), expected, SHARE)
    assert [step["op"] for step in contents(file)[0]["steps"]].count("epilogue") == 0

    with pytest.raises(SystemExit, match="error: sigmoid cannot be written"):
        _main(["convert", str(file), str(back)])
    onnx.save(theirs(pointwise={"activation": "ReLU"}), path)
    _main(["convert", str(path), str(file)])
    _main(["convert", str(file), str(back)])
    assert_same_results(interpret(back, x), interpret(path, x), share=0)


@needs_program
def test_from_their_file_to_the_cpp_runtime(device, path, file, tmp_path):
    onnx.save(theirs(), path)
    model = sp.SparseSequential(voxelize().half(), sp.load(path)).to(device)
    sp.export(model, cloud(400, 0).to(device), file, **LIMITS)
    assert_equals_eager(model, file, [cloud(500, 1)], device, tmp_path, dtype=torch.float16)


def test_converting_is_exporting_what_was_loaded(path, file):
    sp.export_onnx(fitted(centerpoint), scan(0), path, max_voxels=500)
    loaded, other = sp.load(path), file.with_name("other.safetensors")
    _main(["convert", str(path), str(file)])
    sp.export(loaded, scan(0, dtype=torch.float16), other, max_voxels=500, capacities=loaded.capacities)
    assert contents(file)[0]["steps"] == contents(other)[0]["steps"]
    torch.testing.assert_close(contents(file)[1], contents(other)[1], rtol=0, atol=0)
    assert b'"spconv_version":"1"' in file.read_bytes()


def their_int8(**changes):
    """The ranges clamp some features and weights."""

    def layer(limit, output):
        ranges = {"input_dynamic_range": limit, "weight_dynamic_ranges": [0.4 + channel / 20 for channel in range(16)]}
        return {"precision": "int8", "output_precision": output, **ranges}

    both = {"precision": "int8", "output_precision": "int8", "input0_dynamic_range": 99.0, "input1_dynamic_range": 4.0}
    nodes = {"second": layer(4.0, "int8"), "sum": both, "down": layer(9.0, "fp16"), "pointwise": {"activation": "None"}}
    return theirs((16, 16), **{name: nodes.get(name, {}) | changes.get(name, {}) for name in nodes | changes})


@pytest.mark.filterwarnings("error")
def test_their_int8_layers_load_as_int8_and_convert_both_ways(device, path, file):
    onnx.save(their_int8(), path)
    x, back = scan(1, device, torch.float16), path.with_name("back.onnx")
    _main(["convert", str(path), str(file)])
    _main(["convert", str(file), str(back)])
    steps = contents(file)[0]["steps"]
    assert [step["op"] for step in steps[:4]] == ["convolution", "quantize", "int8_convolution", "int8_convolution"]
    assert [steps[1]["scale"], steps[2]["output_scale"]] == pytest.approx([4 / 127, 9 / 127])
    expected = interpret(path, x)
    for source in path, file, back:
        assert_same_results(arrays(sp.load(source, device)(x)), expected, INT8_SHARE)
    assert_same_results(interpret(back, x), expected, INT8_SHARE)
    with pytest.raises(AssertionError):
        assert_same_results(interpret(path, x, rounds=False), expected, 10 * INT8_SHARE)


@pytest.mark.filterwarnings("error")
def test_their_ranges_can_be_left_out(device, path, file):
    onnx.save(their_int8(up={"precision": "int8"}), path)
    x = scan(1, device, torch.float16)
    _main(["convert", str(path), str(file), "--fp16"])
    for source in path, file:
        assert_same_results(arrays(sp.load(source, device, int8=False)(x)), interpret(path, x, rounds=False), SHARE)
    onnx.save(their_int8(), path)
    _main(["convert", str(path), str(file)])
    with pytest.raises(ValueError, match="int8 steps cannot be left out"):
        sp.load(file, int8=False)


def test_an_int8_model_keeps_its_integers_and_scales(device, path, file):
    def stored(model):
        sp.export(model, x, file, max_voxels=500)
        network, tensors = contents(file)
        scales = [step.pop(key, 0) for step in network["steps"] for key in ("scale", "output_scale")]
        integers = {name: tensor.clone() for name, tensor in tensors.items() if tensor.dtype is torch.int8}
        return [(step["op"], step["inputs"], step.get("residual")) for step in network["steps"]], scales, integers

    x = scan(0, device, torch.float16)
    model = fitted(lambda: models.CenterPoint(4, (16, 32, 16, 16, 16))[:2].append(sp.ToDense()), device)
    int8 = sp.to_int8(model.half(), [x])
    sp.export_onnx(int8, x, path, max_voxels=500)
    loaded = sp.load(path, device)
    (steps, scales, integers), (own_steps, own_scales, own_integers) = stored(loaded), stored(int8)
    assert steps == own_steps and len(integers) == 9
    assert [s for s in scales if isinstance(s, float)] == pytest.approx([s for s in own_scales if isinstance(s, float)])
    torch.testing.assert_close(integers, own_integers, rtol=0, atol=0)
    # The biases are now fp16, and the interpreter adds before it rounds, so features differ by a step here and there.
    for result in loaded(x).cpu(), interpret(path, x)[0]:
        assert_same_results(result, int8(x).cpu(), 0.08)


def test_int8_layers_that_cannot_be_so_here_are_named(path):
    layer = {"precision": "int8", "input_dynamic_range": 3.5, "weight_dynamic_ranges": [1.0] * 8}
    onnx.save(theirs(second=layer, up={"precision": "int8"}), path)
    with pytest.warns(UserWarning, match="fp16: 'second', as its 8 and 8 .*; 'up', as it lacks a range$") as caught:
        loaded = sp.load(path)
    assert caught[0].filename == __file__
    x = scan(1, dtype=torch.float16)
    assert_same_results(arrays(loaded(x)), interpret(path, x, rounds=False), SHARE)


def test_readers_with_different_ranges_each_get_their_own(path):
    model = their_int8(first={"output_precision": "int8"}, sum={"inputs": ["2", "2"]}, down={"inputs": ["4", "down.w"]})
    other = model.graph.node.add()
    other.CopyFrom(model.graph.node[1])
    other.input[0], other.output[0], model.graph.output[1].name = "4", "other", "other"
    other.attribute.remove(next(each for each in other.attribute if each.name == "output_precision"))
    onnx.save(model, path)
    x = scan(1, dtype=torch.float16)
    assert_same_results(arrays(sp.load(path)(x)), interpret(path, x), INT8_SHARE)


def test_a_false_range_is_named(path):
    for node, change in [
        ("second", {"input_dynamic_range": -1.0}),
        ("second", {"input_dynamic_range": 1e-40}),
        ("second", {"input_dynamic_range": 1}),
        ("down", {"weight_dynamic_ranges": [1.0]}),
        ("down", {"weight_dynamic_ranges": [float("nan")] * 16}),
        ("sum", {"input1_dynamic_range": float("inf")}),
    ]:
        onnx.save(their_int8(**{node: change}), path)
        with pytest.raises(ValueError, match=f"node '{node}': .*{next(iter(change))}"):
            sp.load(path)


@pytest.mark.parametrize(
    ("node", "change", "words"),
    [
        ("first", {"input_spatial_shape": None}, "input_spatial_shape has 0 values"),
        ("first", {"output_bound": 2**40}, "capacity of 'input' is 1,099"),
        ("second", {"groups": 2}, "groups or is transposed"),
        ("second", {"activation": "LeakyReLU"}, "no slope"),
        ("second", {"dilation": [2, 2, 2]}, "rulebook 'a' is for submanifold kernel"),
        ("second", {"subm": 1.0}, "subm must have the type INT"),
        ("second", {"inputs": ["1", "first.w"]}, "weight must have the shape"),
        ("second", {"inputs": ["1", "second.w", "up.b"]}, "bias must have the shape"),
        ("sum", {"inputs": ["2", "9"]}, "no earlier node makes the value '9'"),
        ("sum", {"inputs": ["2", "0"]}, "must have 8 channels, not 4"),
        ("relu", {"op_type": "Gelu"}, "the dialect has only"),
        ("down", {"transposed": 1}, "groups or is transposed"),
        ("down", {"stride": [0, 1, 1]}, "stride is 0 on axis 0"),
        ("up", {"rulebook": "absent"}, "no earlier layer has the rulebook 'absent'"),
        ("up", {"rulebook": "a"}, "inverse of a submanifold"),
        ("dense", {"output_layout": "NCHW32"}, "NCHW32 is not supported"),
        ("dense", {"input_spatial_shape": [9, 8, 23]}, r"the layers before it give \[23, 8, 9\]"),
        ("transpose", {"dims": None, "perm": [0, 1, 2, 4, 3]}, "must name each of 5 axes once"),
        ("reshape", {"dims": [2**62] * 3}, "does not hold"),
        ("reshape", {"inputs": ["7"]}, "sparse, but must be dense"),
    ],
)
def test_a_node_that_makes_no_sense_is_named(node, change, words, path):
    onnx.save(theirs(**{node: change}), path)
    with pytest.raises(ValueError, match=f"scn.onnx: .* node '{node}': .*{words}"):
        sp.load(path)


def test_a_file_that_is_not_the_dialect_is_named(path, monkeypatch):
    standard, huge, outside = theirs(), theirs(), theirs()
    del standard.graph.node[:]
    huge.graph.initializer[0].dims[0] = 2**50
    onnx.external_data_helper.set_external_data(outside.graph.initializer[0], "weights.bin")
    outside.graph.initializer[0].ClearField("raw_data")
    for data, words in [
        (standard.SerializeToString(), "not a sparse network in NVIDIA's dialect"),
        (huge.SerializeToString(), "with all its values in raw_data"),
        (outside.SerializeToString(), "with all its values in raw_data"),
        (theirs().SerializeToString()[:-9], "truncated or damaged"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=words):
            sp.load(path)
    with path.open("wb") as opened:
        opened.truncate(2**31)  # a hole, which takes no room
    with pytest.raises(ValueError, match="under 2 GiB"):
        sp.load(path)
    path.write_bytes(b"")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        sp.load(path)


@pytest.mark.filterwarnings("ignore:.*int8")
@pytest.mark.parametrize("make", [theirs, their_int8])
def test_a_damaged_file_is_refused_or_runs(make, path, file):
    """ONNX has no checksum. Most damage goes to the nodes, which come first."""
    generator, model, ran = random.Random(0), make(), 0
    whole, nodes = model.SerializeToString(), sum(node.ByteSize() for node in model.graph.node) + 100
    for attempt in range(200):
        data = bytearray(whole)
        data[generator.randrange(nodes)] = generator.choice([0, 1, 2, 3, 127, 255, generator.randrange(256)])
        path.write_bytes(data if attempt % 4 else damaged(whole, generator))
        try:
            loaded = sp.load(path)
        except ValueError as error:
            assert len(str(error)) < 600
            continue
        shape, _, channels = loaded._input
        loaded(sp.SparseConvTensor(torch.ones(1, channels).half(), torch.zeros(1, 4).int(), shape, 1))
        _main(["convert", str(path), str(file)])
        sp.load(file)
        ran += 1
    assert 10 < ran < 100


@needs_program
def test_the_whole_detector(device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    points = cloud(3000, 0) * torch.tensor([0.7, 0.7, 0.3, 1]) + torch.tensor([3.2, 0, -1, 0])
    points.numpy().tofile(tmp_path / "scan.bin")
    script = Path(__file__).parents[3] / "examples/detector/detect.py"
    arguments = [script, tmp_path / "scan.bin", PROGRAM, tmp_path, "--reach", "6.4", "--device", device]
    monkeypatch.setattr(sys, "argv", [*map(str, arguments)])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # as the script will; this puts it back
    runpy.run_path(str(script), run_name="__main__")
    differences = [
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "relative difference" in line
    ]
    assert len(differences) == 3 and max(differences) < 1e-4


def test_the_input_keeps_its_capacity_before_a_strided_layer(path):
    model = sp.SparseSequential(sp.SparseConv3d(4, 8, 2, 2), sp.ToDense()).eval()
    sp.export_onnx(model, scan(0), path, max_voxels=5000, capacities={"0": 400})
    assert sp.load(path).capacities["input"] == 5000
