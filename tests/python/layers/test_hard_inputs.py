"""Rules that hold for every kind of layer: empty and bad input, memory layouts, modes, devices and repeatability."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import spconv.pytorch as sp
from cases import (
    CONVS,
    LAYERS,
    assert_same,
    assert_same_bits,
    listed,
    outcome,
    random_sites,
    sparse,
    values,
)

every_layer = pytest.mark.parametrize("name", LAYERS)
every_conv = pytest.mark.parametrize("name", CONVS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@every_layer
def test_no_rows(name, dtype, device):
    layer, x = LAYERS[name](4).to(device, dtype), sparse(random_sites(0, device=device), 4, dtype)
    out, *gradients = outcome(layer, x)
    assert [g.shape for g in gradients] == [x.features.shape, *(p.shape for p in layer.parameters())]
    assert not any(t.any() for t in (out, *gradients))
    y = layer(x)
    if not isinstance(y, torch.Tensor):
        assert (y.features.shape, y.indices.shape) == ((0, 4), (0, 4))
        assert torch.equal(y.dense(), out.new_zeros(2, 4, *y.spatial_shape))


@pytest.mark.sanitizer
def test_a_layer_may_lose_every_row(device):
    down = sp.SparseConv3d(1, 3, 3, 2, indice_key="a").to(device)
    rest = sp.SparseSequential(
        sp.SubMConv3d(3, 3, 3), nn.BatchNorm1d(3), nn.ReLU(), sp.SparseInverseConv3d(3, 2, 3, "a")
    )
    x = listed([[0, 7, 2, 2]], [1], [8, 8, 8], device=device)
    middle = down(x)
    assert (middle.features.shape, middle.spatial_shape) == ((0, 3), [3, 3, 3])
    y = rest.to(device)(middle)
    y.features.sum().backward()
    assert torch.equal(y.indices, x.indices)
    assert torch.equal(y.features[0], rest[-1].bias)
    assert x.features.grad.tolist() == [[0]]
    assert all(p.grad is not None for p in (*down.parameters(), *rest.parameters()))


@pytest.mark.parametrize("make", [lambda *sizes: sp.SparseConv3d(4, 4, *sizes), sp.SparseMaxPool3d, sp.SparseAvgPool3d])
def test_no_room_for_the_kernel(make, device):
    with pytest.raises(ValueError, match=r"axis 0\D+2\D+3\D+2\D+0"):
        make((3, 1, 1), (2, 1, 1), 0).to(device)(sparse(random_sites(5, (2, 8, 8), device=device)))


@pytest.mark.parametrize(
    ("row", "value", "bound"),
    [([0, 50, 3, 1], 50, 4), ([0, 1, 3, -1], -1, 64), ([2, 1, 1, 1], 2, 2), ([0, 1, 2**32 + 1, 1], 2**32 + 1, 64)],
    ids=["large", "negative", "batch", "int64"],
)
@every_layer
def test_coordinates_outside_the_grid(name, row, value, bound, device):
    layer = LAYERS[name](4).to(device)
    indices = torch.tensor([[1, 0, 0, 0], row], dtype=torch.int64 if value > 2**31 else torch.int32, device=device)
    good = sparse(random_sites(device=device))
    expected = outcome(layer, good)
    bad = sp.SparseConvTensor(torch.ones(2, 4, device=device), indices, [4, 64, 64], 2)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"axis|batch") as error:
            layer(bad)
        assert str(value) in str(error.value)
        assert str(bound) in str(error.value)
    assert_same_bits(outcome(layer, good), expected)


@every_layer
def test_int64_indices(name, device):
    layer, x = LAYERS[name](4).to(device), sparse(random_sites(device=device))
    wide = sp.SparseConvTensor(x.features, x.indices.long(), x.spatial_shape, x.batch_size)
    assert_same_bits(outcome(layer, wide), outcome(layer, x))
    if not isinstance(layer(x), torch.Tensor):
        assert_same(layer(wide), layer(x))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.zeros(5, 4)}, TypeError, "int32.*float32"),
        ({"indices": [[0, 0, 0, 0]] * 5}, TypeError, "tensor, got list"),
        ({"indices": torch.zeros(5, 3).int()}, ValueError, r"\[rows, 4\].*\[5, 3\]"),
        ({"indices": torch.zeros(5).int()}, ValueError, r"indices.*\[5\]"),
        ({"features": torch.zeros(5)}, ValueError, r"features.*\[5\]"),
        ({"batch_size": 0}, ValueError, "batch_size.*0"),
    ],
)
def test_malformed_tensors(change, error, message):
    good = {
        "features": torch.zeros(5, 2),
        "indices": torch.zeros(5, 4).int(),
        "spatial_shape": [2] * 3,
        "batch_size": 1,
    }
    with pytest.raises(error, match=message):
        sp.SparseConvTensor(**good | change)


@every_layer
def test_row_counts_that_differ(name, device):
    x = sparse(random_sites(4, device=device), torch.ones(5, 4, device=device))
    with pytest.raises(ValueError, match="5 rows but indices have 4"):
        LAYERS[name](4).to(device)(x)


@pytest.mark.parametrize("name", [*CONVS, "max-pool", "avg-pool"])
def test_wrong_kind_of_input(name):
    with pytest.raises(ValueError, match=r"\[rows, 4\].*\[5, 3\]"):
        LAYERS[name](4)(sparse(random_sites(5, (4, 4))))
    with pytest.raises(TypeError, match="SparseConvTensor, got Tensor"):
        LAYERS[name](4)(torch.ones(5, 4))


@every_conv
def test_features_that_do_not_fit_the_weight(name, device):
    layer, sites = CONVS[name](4).to(device), random_sites(device=device)
    with pytest.raises(ValueError, match=r"(?=.*\b4\b)(?=.*\b6\b)"):
        layer(sparse(sites, 6))
    with pytest.raises(TypeError, match=r"(?i)(?=.*(float64|double))(?=.*float(32|\b))"):
        layer(sparse(sites, 4, torch.float64))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": 3}, ValueError, "groups 3"),
        ({"kernel_size": 0}, ValueError, "kernel_size"),
        ({"kernel_size": (3, 3)}, ValueError, "3 integers"),
        ({"kernel_size": 2.5}, TypeError, "2.5"),
        ({"stride": 0}, ValueError, "stride"),
        ({"padding": -1}, ValueError, "padding"),
        ({"dilation": 0}, ValueError, "dilation"),
        ({"in_channels": 0}, ValueError, "in_channels 0"),
    ],
)
def test_bad_settings_fail_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        sp.SparseConv3d(**{"in_channels": 8, "out_channels": 8, "kernel_size": 3} | options)


@pytest.mark.parametrize(
    ("shape", "kernel", "message"),
    [([2**31, 1, 1], 3, "2147483648"), ([2**30] * 3, 3, r"2\^63"), ([40] * 3, 33, "32768"), ([4, 0, 4], 3, "axis 1")],
)
def test_input_past_a_limit_is_refused(shape, kernel, message, device):
    with pytest.raises(ValueError, match=message):
        sp.SubMConv3d(1, 1, kernel).to(device)(listed([[0, 0, 0, 0]], [1], shape, device=device))


@every_layer
def test_too_many_rows_are_refused_before_any_copy(name, device):
    rows, one = 2**31 - 1023, torch.zeros(1, 4, device=device)
    x = sp.SparseConvTensor(one.expand(rows, 4), one.int().expand(rows, 4), [8] * 3, 1)
    with pytest.raises(ValueError, match=rf"{rows} rows.*{rows - 1}"):
        LAYERS[name](4).to(device)(x)


def test_too_many_points_are_refused_before_any_copy(device):
    voxelizer = sp.utils.PointToVoxel([1] * 3, [0, 0, 0, 4, 4, 4], 4, 10, 5, device)
    with pytest.raises(ValueError, match=rf"{2**31} rows.*{2**31 - 1024}"):
        voxelizer(torch.zeros(1, 4, device=device).expand(2**31, 4))


def test_the_limit_on_channels(device):
    def run(in_channels, out_channels):
        layer = sp.SubMConv1d(in_channels, out_channels, 3, bias=False).to(device)
        nn.init.ones_(layer.weight)
        return layer(listed([[0, 0]], [1] * in_channels, [2], device=device)).features

    assert run(2**15, 1).sum() == run(1, 2**15).sum() == 2**15
    for channels in (2**15 + 1, 1), (1, 2**15 + 1):
        with pytest.raises(ValueError, match="32768 channels, not 32769"):
            run(*channels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@every_layer
def test_memory_layout_does_not_matter(name, dtype, device):
    layer, sites = LAYERS[name](8).to(device, dtype), random_sites(device=device)
    # Small integers, since PyTorch's own GEMM sums in an order that depends on the layout.
    features = torch.randint(-3, 4, (len(sites), 8), device=device).to(dtype)
    for parameter in layer.parameters():
        parameter.data.random_(-1, 2)

    def run(features, indices, lay_out):
        y = values(layer(sp.SparseConvTensor(features.requires_grad_(), indices, sites.shape, sites.batch_size)))
        upstream = lay_out(y.detach().sign())
        return [y, *torch.autograd.grad(y, [features, *layer.parameters()], upstream)]

    def sliced(t):
        return torch.cat([t, t], -1)[..., : t.shape[-1]]

    def transposed(t):
        return t.transpose(0, -1).contiguous().transpose(0, -1)

    def misaligned(t):
        return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)

    expected = run(features.clone(), sites.indices, torch.clone)
    for lay_out in sliced, transposed, misaligned:
        for parameter in layer.parameters():
            parameter.data = lay_out(parameter.data)
        assert_same_bits(run(lay_out(features), lay_out(sites.indices), lay_out), expected)


@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
@every_conv
def test_eval_equals_train(name, autocast, device):
    layer, x = CONVS[name](4).to(device), sparse(random_sites(device=device))
    with torch.autocast(device, autocast, enabled=autocast is not None):
        trained, evaluated = outcome(layer.train(), x), outcome(layer.eval(), x)
        with torch.inference_mode():
            inferred = layer(sparse(random_sites(device=device), x.features)).features
    assert trained[0].dtype == (autocast or torch.float32)
    assert_same_bits(evaluated, trained)
    assert_same_bits(inferred, trained[0])


@pytest.mark.parametrize("duplicates", [0, 500])
@every_layer
def test_repeats_give_the_same_bits(name, duplicates, device):
    layer, sites = LAYERS[name](16).to(device), random_sites(3000, (10, 30, 30), 2, duplicates, device)
    features = sparse(sites, 16).features
    assert_same_bits(outcome(layer, sparse(sites, features)), outcome(layer, sparse(sites, features)))


def seeded_step(device):
    torch.manual_seed(0)
    net = sp.SparseSequential(sp.SubMConv3d(32, 32, 3), sp.SparseConv3d(32, 32, 3, 2, 1)).to(device)
    with torch.autocast(device):
        return outcome(net, sparse(random_sites(5000, (10, 40, 40), device=device), 32))


@pytest.mark.slow
def test_another_process_gets_the_same_bits(device, tmp_path):
    code = (
        "import sys; sys.path[:0] = sys.argv[3:]; import torch, test_hard_inputs as t; "
        f"torch.set_num_threads({torch.get_num_threads()}); torch.save(t.seeded_step(sys.argv[1]), sys.argv[2])"
    )
    folders = [*map(str, Path(__file__).parents[:2]), str(Path(sp.__file__).parents[2])]
    subprocess.run([sys.executable, "-c", code, device, tmp_path / "result", *folders], check=True)
    assert_same_bits(torch.load(tmp_path / "result", weights_only=True), seeded_step(device))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "pointwise"])
def test_the_order_of_input_rows_does_not_matter(name, device):
    layer, x = LAYERS[name](4).to(device).double(), sparse(random_sites(device=device), 4, torch.float64)
    a, b = layer(x), layer(x.select_by_index(torch.randperm(len(x.features), device=device)))
    torch.testing.assert_close(*(y if isinstance(y, torch.Tensor) else y.dense() for y in (a, b)))
    if name in ("regular", "transposed", "max-pool", "avg-pool"):
        assert a.indices.tolist() == b.indices.tolist() == sorted(a.indices.tolist())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@every_layer
def test_tracing_is_refused(name):
    layer, x = LAYERS[name](4).requires_grad_(False), sparse(random_sites())
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda features: values(layer(x.replace_feature(features))), x.features)


@pytest.mark.parametrize("missing", ["features", "indices"])
@pytest.mark.parametrize("name", ["subm", "max-pool", "dense"])
def test_a_tensor_without_data_is_refused(name, missing):
    x = sparse(random_sites())
    getattr(x, missing).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="without data"):
        LAYERS[name](4)(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["subm", "max-pool", "avg-pool", "dense"])
def test_a_forward_mode_tangent_is_refused_and_not_dropped(name):
    layer, x = LAYERS[name](4).requires_grad_(False), sparse(random_sites())
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        layer(x.replace_feature(forward_ad.make_dual(x.features, x.features)))


@pytest.mark.cuda
@every_conv
def test_a_layer_on_another_device(name):
    with pytest.raises(ValueError, match=r"(?=.*cuda)(?=.*cpu)"):
        CONVS[name](4)(sparse(random_sites(device="cuda")))


@pytest.mark.cuda
@every_layer
def test_indices_on_another_device(name):
    with pytest.raises(ValueError, match=r"(?=.*cuda)(?=.*cpu)"):
        LAYERS[name](4).cuda()(sparse(random_sites(), torch.ones(150, 4, device="cuda")))


@pytest.mark.cuda
@every_layer
def test_cuda_equals_the_cpu(name):
    layer, x = LAYERS[name](4).double().eval(), sparse(random_sites(duplicates=20), 4, torch.float64)
    expected = outcome(layer, x)
    torch.testing.assert_close(outcome(layer.cuda(), x.to("cuda")), expected, check_device=False)


@pytest.mark.cuda
@every_layer
def test_a_side_stream(name):
    layer, sites = LAYERS[name](16).cuda().half(), random_sites(device="cuda")
    x = sparse(sites, 16, torch.float16)
    expected = outcome(layer, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        features, indices = torch.zeros_like(x.features), torch.zeros_like(x.indices)
        torch.cuda._sleep(20_000_000)  # work queued on any other stream would now read the zeros
        late = sp.SparseConvTensor(features.copy_(x.features), indices.copy_(x.indices), sites.shape, sites.batch_size)
        actual = outcome(layer, late)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@pytest.mark.cuda
@every_layer
def test_a_gpu_that_is_not_the_current_one(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, x = LAYERS[name](4).double(), sparse(random_sites(), 4, torch.float64)
    expected = outcome(layer, x)
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    torch.testing.assert_close(outcome(layer.to("cuda:1"), x.to("cuda:1")), expected, check_device=False)
    assert torch.cuda.max_memory_allocated(0) == before


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", ["subm", "regular", "max-pool", "dense"])
def test_graph_capture_is_refused(name):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        layer, x = LAYERS[name](4).cuda(), sparse(random_sites(device="cuda"))
        expected = outcome(layer, x)
        fresh = sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)
        for tensor in fresh, x:  # the second has its sites already, which a graph would freeze
            with (
                pytest.raises(RuntimeError, match="CUDA graph"),
                torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
            ):
                layer(tensor)
        assert_same_bits(outcome(layer, fresh), expected)


@pytest.mark.parametrize("name", ["subm", "max-pool", "avg-pool", "dense"])
def test_a_gradient_that_pytorch_knows_to_be_zero(name, device):
    """The derivative of sgn, which a gradient penalty on an L1 loss meets, is a tensor without memory."""
    x = sparse(random_sites(device=device))
    features = x.features.detach().requires_grad_()
    out = LAYERS[name](4).to(device)(x.replace_feature(features))
    (gradient,) = torch.autograd.grad(getattr(out, "features", out).sgn().sum(), features)
    assert torch.equal(gradient, torch.zeros_like(features))


def test_second_derivative_of_a_max_pool_whose_result_is_then_overwritten(device):
    x = sparse(random_sites(device=device))
    results = []
    for overwrite in False, True:
        features = x.features.detach().requires_grad_()
        y = sp.SparseMaxPool3d(2)(x.replace_feature(features)).features
        upstream = torch.ones_like(y, requires_grad=True)
        (gradient,) = torch.autograd.grad(y, features, upstream, create_graph=True)
        y.add_(overwrite)
        results += torch.autograd.grad(gradient.sum(), upstream)
    assert results[0].any()
    assert torch.equal(*results)
