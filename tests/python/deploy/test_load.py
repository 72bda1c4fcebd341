"""Loaded networks, against their models and the C++ runtime; and files that are damaged."""

import copy
import pickle
import random

import pytest
import torch
from exported import (
    LIMITS,
    MODELS,
    VERSION_1,
    Assorted,
    Later,
    assert_equals_eager,
    assert_same_results,
    by_name,
    cloud,
    contents,
    damaged,
    flat_network,
    int8_network,
    needs_program,
    rulebook,
    run_program,
    trained,
    voxelize,
    with_fixed_weights,
    write,
)
from safetensors.torch import save_file
from torch import nn

import spconv.pytorch as sp

pytestmark = pytest.mark.slow


def odd_network():
    """What the format allows, but no usual model gives."""

    def conv(x, rulebook, weight, groups=1, **more):
        return {
            "op": "convolution",
            "inputs": [x],
            "rulebook": rulebook,
            "channels": 4,
            "groups": groups,
            "weight": weight,
            **more,
        }

    steps = [
        conv(0, 0, "one", bias="a", residual=0),
        conv(1, 1, "one", mean="a"),
        conv(2, 1, "one", inverse=True, shift="b", relu=True),
        {"op": "max_pool", "inputs": [3], "rulebook": 2},
        {"op": "sum_pool", "inputs": [4], "rulebook": 3},
        conv(4, 3, "nine", variance="b", epsilon=-0.25, residual=5),
        conv(6, 3, "halves", groups=2, inverse=True, variance="b", epsilon=0, scale="a"),
        {"op": "epilogue", "inputs": [7], "bias": "b", "scale": "a", "residual": 7, "relu": True},
        {"op": "epilogue", "inputs": [8]},
        {"op": "concatenate", "inputs": [9]},
        {"op": "average_pool", "inputs": [0], "rulebook": 2},
    ]
    rulebooks = [
        rulebook("in", "submanifold", 1),
        rulebook("in", "regular", 1, name="sorted"),
        rulebook("in", "submanifold", 2, dilation=2),
        rulebook("in", "transposed", 3, 2, 1, output_padding=1, name="fine"),
    ]
    outputs = [{"name": name, "value": i} for name, i in {"a": 2, "a.b": 6, "c.1": 10, "c.0": 11, "d": 0}.items()]
    tensors = {"one": torch.randn(4, 1, 4), "nine": torch.randn(4, 9, 4), "halves": torch.randn(4, 9, 2)}
    return flat_network(rulebooks, steps, outputs), tensors | {"a": torch.randn(4), "b": torch.rand(4) + 1}


@pytest.mark.parametrize("name", MODELS)
def test_equals_the_model_and_exports_the_same_steps(name, device, file):
    model, points = trained(MODELS[name](), device), cloud(200, 0).to(device)
    written = sp.export(model, points, file, **LIMITS)
    network, tensors = contents(file)
    loaded = sp.load(file, device)
    for scan in cloud(300, 1).to(device), points[:0]:
        assert_same_results(loaded(scan), model(scan))

    assert sorted(loaded.capacities.values()) == sorted(written.values())
    assert sp.export(loaded, points[:0], file, **LIMITS, capacities=loaded.capacities) == loaded.capacities
    assert contents(file)[0]["steps"] == network["steps"]
    torch.testing.assert_close(contents(file)[1], tensors, rtol=0, atol=0)


@needs_program
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(Assorted, torch.float32), (Assorted, torch.bfloat16), (Later, torch.float32), (Later, torch.float16)],
)
def test_equals_cpp_on_a_batch(kind, dtype, device, file, tmp_path):
    sp.export(trained(kind(), dtype=dtype), [cloud(150, 0), cloud(150, 1)], file, **LIMITS)
    assert_equals_eager(sp.load(file, device), file, [cloud(300, 2), cloud(77, 3)], device, tmp_path, dtype=dtype)


@needs_program
def test_equals_cpp_on_steps_that_no_model_gave(device, file, tmp_path):
    write(file, *odd_network())
    assert_equals_eager(sp.load(file, device), file, [cloud(200, 2)], device, tmp_path)


def test_version_1_gives_ordinary_layers_that_copy_fuse_capture_and_learn(device):
    loaded, points = sp.load(VERSION_1, device=device), cloud(300, 2).to(device)
    expected = with_fixed_weights(Assorted()).to(device)(points)
    kinds = {type(module) for module in loaded.modules()}
    assert kinds >= {sp.Voxelize, sp.SubMConv3d, sp.SparseConvTranspose3d, sp.SparseMaxPool3d, nn.BatchNorm1d}
    captured = sp.capture(loaded, points, **LIMITS, capacities=loaded.capacities)
    for twin in loaded, pickle.loads(pickle.dumps(loaded)), sp.fuse(loaded), captured:
        assert_same_results(twin(points), expected)
    sum(getattr(x, "features", x).sum() for x in by_name(loaded(points)).values()).backward()
    assert all(parameter.grad is not None for parameter in loaded.parameters())


def test_a_network_on_voxels_checks_its_input(file):
    x, layer = voxelize()(cloud(50, 0)), sp.SubMConv3d(4, 2, 3, indice_key="key")
    sp.export(layer, x, file, max_voxels=100)
    state = torch.get_rng_state()
    loaded = sp.load(str(file))
    assert torch.equal(state, torch.get_rng_state())
    assert_same_results(loaded(x), layer(x))
    with pytest.raises(ValueError, match=r"takes .*\[48, 32, 32\], 1, 4\), not \(\[48, 32, 32\], 2, 4"):
        loaded(sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2))
    with pytest.raises(TypeError, match="takes a SparseConvTensor"):
        loaded(x.features)


def test_steps_that_share_a_tensor_share_its_memory(file):
    network, tensors = odd_network()
    network["steps"] = [network["steps"][0] | {"inputs": [i]} for i in range(20)]
    write(file, network | {"outputs": [{"name": "output", "value": 20}]}, tensors)
    assert sum(parameter.numel() for parameter in sp.load(file).parameters()) == 16 + 4


def edited(network, path, value):
    """None removes the entry."""
    network = part = copy.deepcopy(network)
    for key in path[:-1]:
        part = part[key]
    if value is None:
        del part[path[-1]]
    else:
        part[path[-1]] = value
    return network


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("dtype",), "F16", r"steps\[0\].weight must be torch.float16"),
        (("input", "capacity"), 2**31, "input.capacity is 2147483648; it must be from 1"),
        (("input", "batch_size"), True, "batch_size must be an integer"),
        (("input", "shape"), [2**31, 1], "input: the spatial shape is 2147483648 on axis 0"),
        (("input", "shape"), [15, 17], "voxelizer: spatial_shape .* does not hold the grid"),
        (("voxelizer", "low"), [0], "axes of network.voxelizer"),
        (("voxelizer", "name"), "fine", "two capacities are named 'fine'"),
        (("rulebooks", 1, "sites"), "fine", r"rulebooks\[1\].sites is 'fine', which is unknown"),
        (("rulebooks", 3, "kernel"), [10**6] * 2, "kernel's volume is over the limit"),
        (("steps", 0, "inputs"), [1], r"steps\[0\].inputs\[0\] refers to nothing"),
        (("steps", 0, "inputs"), [0, 0], "there are 2 inputs"),
        (("steps", 0, "op"), "x" * 10**5, r"op is 'x{99}\.\.\., which is unknown"),
        (("steps", 0, "inverse"), True, "inverse of a submanifold"),
        (("steps", 0, "weight"), "nine", r"weight must have the shape \[4, 1, 4\]"),
        (("steps", 0, "bias"), "one", r"bias must have the shape \[4\]"),
        (("steps", 0, "groups"), 3, "3 groups do not divide"),
        (("steps", 5, "epsilon"), float("nan"), "within the range of fp32"),
        (("steps", 5, "epsilon"), None, 'has no "epsilon"'),
        (("steps", 5, "residual"), 0, "must lie on the sites of 'fine', not those of 'in'"),
        (("steps", 9), {"op": "dense", "inputs": [0], "shape": [2**40]}, "does not hold the input's 1,088 elements"),
        (("steps",), [{}] * 20_000, "20,000 entries; the limit is 16,384"),
        (("outputs",), [], "must have outputs"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_false_structure_is_named(path, value, words, file):
    network, tensors = odd_network()
    write(file, edited(network, path, value), tensors)
    with pytest.raises(ValueError, match=f"network.safetensors: .*{words}"):
        sp.load(file)


FALSE_INT8 = [
    (("steps", 0, "scale"), 0, "a scale is 0"),
    (("steps", 0, "scale"), 1e-39, "a scale is"),
    (("steps", 2, "output_scale"), -1, "a scale is -1"),
    (("steps", 2, "output_scale"), 2e38, "a scale is"),
    (("steps", 2, "output_scale"), None, "input must be int8"),
    (("steps", 2, "weight"), "scale", "weight must be torch.int8"),
    (("steps", 2, "weight_scale"), None, 'has no "weight_scale"'),
    (("steps", 2, "weight_scale"), "short", r"weight_scale must have the shape \[16\]"),
    (("steps", 2, "channels"), 32, "weight must have the shape"),
    (("steps", 2), int8_network()[0]["steps"][2] | {"inputs": [1], "weight": "thin"}, "not both multiples of 16"),
    (("steps", 4, "inputs"), [0], "input must be int8"),
    (("steps", 4), {"op": "quantize", "inputs": [3], "scale": 1}, "an input is int8"),
    (("steps", 4), {"op": "max_pool", "inputs": [3], "rulebook": 0}, "an input is int8"),
    (("steps", 5, "residual"), 4, "must lie on the sites of 'in'"),
    (("steps", 6), {"op": "epilogue", "inputs": [5], "residual": 3}, "residual is int8"),
    (("steps", 5, "output_scale"), 0.04, "with one scale"),
    (("steps", 7, "inputs"), [6, 0], "with one scale"),
    (("outputs", 1, "value"), 8, "output 'b' is int8"),
]


def write_false_int8(file, path, value):
    network, tensors = int8_network()
    more = {"short": torch.ones(4), "thin": torch.ones(16, 9, 4, dtype=torch.int8)}
    write(file, edited(network, path, value), tensors | more)


def test_a_false_int8_step_is_named(file):
    for path, value, words in FALSE_INT8:
        write_false_int8(file, path, value)
        with pytest.raises(ValueError, match=f"network.safetensors: .*{words}"):
            sp.load(file)
    write(file, *int8_network(), version=1)
    with pytest.raises(ValueError, match="quantize, which format version 1 does not have"):
        sp.load(file)


@needs_program
def test_cpp_refuses_those_int8_steps(file, tmp_path):
    for path, value, _ in FALSE_INT8:
        write_false_int8(file, path, value)
        assert f"{file}: " in run_program(file, [cloud(9, 0)], "cpu", tmp_path).stderr, path


def test_a_damaged_container_is_named(file):
    network, tensors = odd_network()
    whole = VERSION_1.read_bytes()
    for spoil, words in [
        (lambda: write(file, network, tensors, version=3), "needs a later spconv"),
        (lambda: write(file, network, tensors, version=1), "sum_pool, which format version 1 does not have"),
        (lambda: write(file, "[" * 10**6, tensors), "not valid JSON"),
        (lambda: write(file, " " * 10**7, tensors), "length of the structure is 10,000,000"),
        (lambda: write(file, network, {"a": torch.ones(2).double()}), "'a' is F64"),
        (lambda: save_file(tensors, file), "has no spconv_version"),
        (lambda: file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1])), "checksum does not match"),
        (lambda: file.write_bytes(whole[:-1]), "truncated or damaged"),
        (lambda: file.write_bytes(b"\xff" * 7 + whole[7:]), "truncated or damaged"),
        (lambda: file.write_bytes(b""), "truncated or damaged"),
    ]:
        spoil()
        with pytest.raises(ValueError, match=words):
            sp.load(file)
    with pytest.raises(FileNotFoundError, match="absent"):
        sp.load(file.with_name("absent"))
    with pytest.raises(IsADirectoryError):
        sp.load(file.parent)


def test_damaged_bytes_are_refused_or_change_nothing(file):
    generator, whole, points = random.Random(0), VERSION_1.read_bytes(), cloud(30, 0)
    expected, refused = sp.load(VERSION_1)(points), 0
    for _ in range(300):
        file.write_bytes(damaged(whole, generator))
        try:
            loaded = sp.load(file)
        except ValueError:
            refused += 1
        else:
            assert_same_results(loaded(points), expected, share=0)
    assert refused > 250


def paths_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from paths_in(item, (*path, key))


@pytest.mark.parametrize("source", ["odd", "int8", "assorted", "later"])
def test_a_mutated_structure_is_refused_or_runs(source, file):
    if source == "later":
        sp.export(Later().eval(), cloud(50, 0), file, **LIMITS)
    made = {"odd": odd_network, "int8": int8_network}
    network, tensors = made[source]() if source in made else contents(file if source == "later" else VERSION_1)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    generator, (paths, own) = random.Random(0), zip(*paths_in(network), strict=True)
    strange = [None, -1, 0, 1, 2, 3, 2**31 - 1, 2**63, 10**400, 0.5, 1e39, True, "", "\ud800", [], {}, [[]]]
    ran = 0
    for _ in range(200):
        value = generator.choice(generator.choice([strange, own]))
        write(file, edited(network, generator.choice(paths), value), tensors)
        try:
            loaded = sp.load(file)
        except ValueError as error:
            assert len(str(error)) < 600
            continue
        if loaded.voxelize is not None and (batch_size := loaded._input[1]) < 10:
            loaded([cloud(20, 0)] * batch_size)
            ran += 1
    assert 5 < ran < 100


@needs_program
def test_cpp_refuses_what_load_refuses(file, tmp_path):
    sp.export(Later().eval(), cloud(50, 0), file, **LIMITS)
    network, tensors = contents(file)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    at = {step["op"]: ("steps", i) for i, step in enumerate(network["steps"])}
    join, submanifold = map([rulebook["kind"] for rulebook in network["rulebooks"]].index, ("join", "submanifold"))
    for path, value in [
        (("voxelizer", "voxels_per_cloud"), 0),
        (("voxelizer", "name"), "join (stacked)"),
        (("rulebooks", join, "scales"), [1, 2, 5]),
        (("rulebooks", join, "scales"), [1, 2]),
        (("rulebooks", join, "levels"), ["input", "input", "input"]),
        ((*at["join_levels"], "rulebook"), 0),
        ((*at["join_levels"], "inputs", 0), 1),
        ((*at["max_pool"], "rulebook"), join),
        ((*at["max_unpool"], "inputs", 1), 0),
        ((*at["max_unpool"], "inputs", 1), None),
        ((*at["average_unpool"], "rulebook"), submanifold),
        ((*at["global_pool"], "shape"), [7]),
        ((*at["sum_channels"], "channels"), 5),
        ((*at["layer_norm"], "scale"), network["steps"][at["convolution"][1]]["weight"]),
        ((*at["activation"], "function"), "tanh"),
        ((*at["permute"], "axes", 0), 7),
        ((*at["permute"], "view", 0), 1),
        ((*at["permute"], "inputs"), [0]),
    ]:
        write(file, edited(network, path, value), tensors)
        with pytest.raises(ValueError, match="network"):
            sp.load(file)
        assert f"{file}: " in run_program(file, [cloud(9, 0)], "cpu", tmp_path).stderr, path
