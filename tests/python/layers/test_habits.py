"""What users of PyTorch's dense layers expect of sparse ones, and limits that hold before anything is allocated."""

import pytest
import torch
from torch import nn

import spconv
import spconv.pytorch as sp
from cases import assert_same, random_sites, sparse

close = torch.testing.assert_close

ARGUMENTS = {
    "Inverse": (4, 4, 3, "key"),
    "Conv": (4, 4, 3),
    "Global": (),
    "Pool": (2,),
    "Unpool": (2, "key"),
    "GroupNorm": (2, 4),
    "Norm": (4,),
    "Voxelize": ([1], [0, 4]),
}
CLASSES = [
    (kind, arguments)
    for api in (sp, spconv)
    for name in api.__all__
    if isinstance(kind := getattr(api, name), type) and issubclass(kind, nn.Module) and "Table" not in name
    for arguments in [value for word, value in ARGUMENTS.items() if word in name][:1]
]


def test_every_layer_takes_device_and_dtype():
    assert len(CLASSES) > 40
    others = (sp.JoinLevels, ([1],)), (sp.pool.SparseGlobalMaxOrAvgPool, (True,)), (spconv.pool.SparseMaxPool, (3, 2))
    for kind, arguments in *CLASSES, *others:
        layer = kind(
            *arguments, device="meta", dtype=torch.float64, **({"affine": True} if "Inst" in str(kind) else {})
        )
        for tensor in *layer.parameters(), *layer.buffers():
            assert tensor.is_meta and tensor.dtype in (torch.float64, torch.int64), kind


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
def test_output_padding(api, device):
    layer, x = (
        api.SparseConvTranspose3d(4, 2, 3, 2, 1, bias=False, output_padding=1),
        sparse(random_sites(device=device)),
    )
    weight = layer.to(device, torch.float64).weight.permute((4, 0, 1, 2, 3) if api is sp else (3, 4, 0, 1, 2))
    close(layer(x.double()).dense(), nn.functional.conv_transpose3d(x.double().dense(), weight, None, 2, 1, 1))
    with pytest.raises(TypeError, match="transposed"):
        api.SparseConv3d(4, 2, 3, output_padding=1)


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
def test_sequential_as_a_list(api):
    a, b, c, d = layers = [api.SubMConv3d(4, 4, 3), nn.ReLU(), api.SubMConv3d(4, 4, 3), nn.Tanh()]
    model, x = api.SparseSequential(a).append(b).extend([c, d]), sparse(random_sites(), api=api)
    assert list(model) == layers and type(model[1:]) is type(model)
    assert_same(model[2:](model[:2](x)), model(x))
    tail = model[2:].append(a)
    assert [name for name, _ in tail.named_children()] == ["2", "3", "4"]
    model[-1] = b
    del model[0]
    assert list(model) == [b, c, b] and list(tail) == [c, d, a]
    with pytest.raises(IndexError):
        model[3] = a


def test_conversions_of_the_tensor(device):
    y = sp.SparseConv3d(4, 4, 2, 2, indice_key="a")(sparse(random_sites()))
    up, moved = sp.SparseInverseConv3d(4, 4, 2, "a"), getattr(y, device)()
    assert moved.device == moved.indices.device and moved.device.type == device
    dtypes = [x.dtype for x in (moved.half(), moved.bfloat16(), moved.double().float(), moved.double())]
    assert dtypes == [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    assert_same(up(moved.cpu()), up(y))
    y.device = "a program's own"
    assert y.shadow_copy().device == "a program's own"


@pytest.mark.cuda
def test_pin_memory():
    x = sparse(random_sites())
    (pinned,) = torch.utils.data.DataLoader([x], batch_size=None, pin_memory=True)
    assert pinned.features.is_pinned() and pinned.indices.is_pinned()
    assert_same(pinned.cuda(non_blocking=True).cpu(), x)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm_has_statistics_for_each_sample(groups, device):
    norm = sp.SparseGroupNorm(groups, 6, device=device, dtype=torch.float64)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x = sparse(random_sites(device=device), 6, torch.float64)
    x.batch_size = 3
    features, expected = x.features.requires_grad_(), torch.zeros_like(x.features)
    for rows in (x.indices[:, 0] == sample for sample in range(2)):
        expected[rows] = nn.functional.group_norm(features[rows].T[None], groups, norm.weight, norm.bias)[0].T
    actual = sp.SparseSequential(norm)(x).features
    close(actual, expected)
    close(*(torch.autograd.grad(y.sin().sum(), [features, *norm.parameters()]) for y in (actual, expected)))
    large = norm.half()(x.replace_feature((300 * features).half())).features  # whose squares overflow fp16
    close(large, expected.half(), rtol=1e-2, atol=1e-2)


def test_layer_norm(device):
    x = sparse(random_sites(device=device))
    close(sp.SparseLayerNorm(4, device=device)(x).features, nn.functional.layer_norm(x.features, [4]))


def on_grid(shape, batch_size=1):
    return sp.SparseConvTensor(torch.ones(1, 1), torch.zeros(1, 1 + len(shape), dtype=torch.int32), shape, batch_size)


PAIRS = torch.zeros(2, 1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
TOO_LARGE = {
    "channels": (lambda: sp.SubMConv3d(400_000, 400_000, 3), "32768"),
    "1.x channels": (lambda: spconv.SparseConv3d(4, 2**70, 3), "32768"),
    "taps": (lambda: sp.SparseConv3d(4096, 4096, 1001), "32768"),
    "kernel": (lambda: sp.SparseMaxPool3d(2**64), r"2\^31"),
    "stride": (lambda: sp.SparseConv1d(1, 1, 3, 2**70), r"2\^31"),
    "shape": (lambda: sp.SubMConv1d(1, 1, 3)(on_grid([2**64])), r"2\^31"),
    "batch": (lambda: on_grid([4], 2**64).dense(), r"2\^31"),
    "dense": (lambda: on_grid([2**31 - 1] * 2).replace_feature(torch.ones(1, 8)).dense(), r"2\^63"),
    "window": (lambda: sp.ops.get_indice_pairs(on_grid([4]).indices, 1, [4], None, 3, 1, 2**64, 1, 0), r"2\^31"),
    "rows": (lambda: sp.ops.indice_maxpool(torch.ones(1, 1), *PAIRS, 2**40), "num_activate_out"),
    "filters": (lambda: sp.ops.indice_conv(torch.ones(1, 1), torch.ones(1).expand(2**40, 1, 1), *PAIRS, 1), "32768"),
    "voxel grid": (lambda: sp.Voxelize([1], [0, 4], spatial_shape=[2**64]), r"2\^31"),
    "clouds": (lambda: sp.Voxelize([1], [0, 4])([torch.ones(1).expand(2**30, 99)] * 3), "limit"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_limit_is_named_before_anything_is_allocated(case):
    call, limit = TOO_LARGE[case]
    with pytest.raises(ValueError, match=limit):
        call()


def test_a_matrix_product_has_no_limit_on_its_channels():
    layer, x = sp.SubMConv3d(4, 40_000, 1, bias=False), sparse(random_sites(3))
    torch.testing.assert_close(layer(x).features, x.features @ layer.weight.view(4, -1))
