"""The torchsparse distribution against dense operations and lookups in a dict."""

import itertools
import pickle
import runpy

import pytest
import torch
from by_site import assert_same_with_gradients, cells, convolved, first_axis_fastest, floored, moved, sites
from torch.nn import functional

import torchsparse
import torchsparse.nn as spnn
import torchsparse.nn.functional as F
from torchsparse import SparseTensor, _interface


def tensor(coordinates, device, channels=3, **options):
    """From coordinates with the sample first."""
    features = torch.randn(len(coordinates), channels, dtype=torch.float64, device=device, requires_grad=True)
    return SparseTensor(features, coordinates.roll(0 if _interface.IS_2_1 else -1, 1).to(device), **options)


def sites_of(x):
    return sites(x.C.roll(0 if _interface.IS_2_1 else 1, 1))


def conv(device, *sizes, **options):
    return spnn.Conv3d(3, 3, *sizes, **options).to(device, torch.float64)


def in_tap_order(axes):
    return first_axis_fastest(axes) if all(len(axis) % 2 for axis in axes) else list(itertools.product(*axes))


def offsets(size, step=1):
    return in_tap_order([range(-((k - 1) // 2) * step, k // 2 * step + 1, step) for k in size])


@pytest.fixture
def interface_2_1(monkeypatch):
    monkeypatch.setattr(_interface, "IS_2_1", True)


@pytest.mark.parametrize("low", [-3, 0, 3])
@pytest.mark.parametrize(
    ("size", "stride"),
    [((3, 1, 5), 1), ((2, 3, 4), 1), ((2, 2, 2), 2), ((3, 3, 3), 3), ((3, 3, 3), 2), ((4, 4, 4), 2), ((1, 1, 1), 2)],
)
def test_down_and_up(size, stride, low, device):
    level = 1 + (low == 3)
    x = tensor(cells(80, 3, low, low + 6) * torch.tensor([1, level, level, level]).int(), device, stride=level)
    down, up = conv(device, size, stride), conv(device, size, stride, bias=True, transposed=True)
    y, fine, taps, step = down(x), sites_of(x), offsets(size, level), level * stride
    if stride == 1:
        coarse = fine
    elif size[0] == stride:
        coarse = sorted({(site[0], *(int(at / step) * step for at in site[1:])) for site in fine})
    else:
        reached = {moved(site, tap) for site in fine for tap in taps}
        coarse = sorted(site for site in reached if floored(site, [step] * 3) == site and min(site[1:]) >= low * level)
    assert (sites_of(y), y.s) == (coarse, (step,) * 3)
    assert_same_with_gradients(y.F, convolved(fine, x.F, coarse, taps, down.kernel), x.F, down.kernel)
    z = up(y)
    assert (z.C is x.C, z.s) == (True, x.s)
    assert_same_with_gradients(
        z.F, convolved(coarse, y.F, fine, taps, up.kernel, -1) + up.bias, x.F, up.kernel, up.bias
    )
    with torch.no_grad():
        torch.testing.assert_close(up(down(x)).F, z.F)


@pytest.mark.parametrize("far", [0, 2**31 - 9])
def test_duplicate_rows_each_get_their_sites_result(far, device):
    coordinates = cells(30, 3, 0, 4).repeat(2, 1)
    coordinates[coordinates[:, 0] == 1, 1:] += far
    x, layer = tensor(coordinates, device), conv(device, 2)
    expected = convolved(sites_of(x), x.F, sites_of(x), offsets([2] * 3), layer.kernel)
    assert_same_with_gradients(layer(x).F, expected, x.F, layer.kernel)


def test_a_strided_shortcut_has_its_branchs_rows(device):
    x = tensor(cells(80, 3, 0, 8), device)
    branch, shortcut = conv(device, 3, 2)(x), conv(device, 1, 2)
    expected = convolved(sites_of(x), x.F, sites_of(branch), [(0, 0, 0)], shortcut.kernel)
    torch.testing.assert_close((branch + shortcut(x)).F, branch.F + expected)


def test_maps_follow_edited_and_replaced_coordinates(device):
    x, layers = tensor(cells(80, 3, 0, 6), device), torch.nn.Sequential(conv(device, 3), conv(device, 2, 2))
    layers(x).C.zero_()
    for edit in lambda: None, lambda: x.C[:, 0].mul_(2), lambda: setattr(x, "C", x.C.flip(0)):
        edit()
        y, fresh = layers(x), layers(SparseTensor(x.F, x.C.clone()))
        assert torch.equal(y.C, fresh.C) and torch.equal(y.F, fresh.F)


def test_a_tensor_can_be_pickled_with_its_maps(device):
    y, up = conv(device, 2, 2)(tensor(cells(), device)).detach(), conv(device, 2, 2, transposed=True)
    assert torch.equal(up(pickle.loads(pickle.dumps(y))).F, up(y).F)


def test_samples_are_treated_apart(device):
    x, norm = tensor(cells(samples=3), device, 4), spnn.GroupNorm(2, 4).to(device, torch.float64)
    masks = [x.C[:, 3] == sample for sample in range(3)]
    assert_same_with_gradients(spnn.GlobalAvgPool()(x), torch.stack([x.F[mask].mean(0) for mask in masks]), x.F)
    assert_same_with_gradients(spnn.GlobalMaxPool()(x), torch.stack([x.F[mask].amax(0) for mask in masks]), x.F)
    assert_same_with_gradients(norm(x).F[masks[1]], functional.group_norm(x.F[masks[1]].t()[None], 2)[0].t(), x.F)


def test_points_to_voxels_and_back(device):
    points = torch.cat([torch.rand(300, 3) * 4 - 2, torch.randint(2, (300, 1))], 1).to(device)
    features = torch.randn(300, 2, dtype=torch.float64, device=device, requires_grad=True)
    homes = points.floor().int()
    coords = homes.unique(dim=0)[5:]  # so that some points have no voxel
    rows = F.sphashquery(F.sphash(homes), F.sphash(coords))
    means = F.spvoxelize(features, rows, F.spcount(rows.int(), len(coords)))
    assert_same_with_gradients(
        means, torch.stack([features[(homes == site).all(1)].mean(0) for site in coords]), features
    )

    corners = F.sphashquery(F.sphash(homes, spnn.utils.get_kernel_offsets(2, device=device)), F.sphash(coords))
    weights = F.calc_ti_weights(points, corners)
    hats = (1 - (points[:, None] - coords).abs()).clamp(min=0).prod(2)
    torch.testing.assert_close(weights.sum(0), hats.sum(1) / (hats.sum(1) + 1e-8), atol=1e-4, rtol=0)
    matrix = torch.zeros_like(hats).scatter_add_(1, corners.t().clamp(min=0), weights.t())
    torch.testing.assert_close(matrix * (hats.sum(1, keepdim=True) + 1e-8), hats)
    assert_same_with_gradients(F.spdevoxelize(means, corners.t(), weights.t()), matrix.double() @ means, features)


def test_no_rows(device):
    x = tensor(cells(0), device)
    layers = [
        conv(device, 3),
        spnn.BatchNorm(3),
        conv(device, 3, 2),
        spnn.GroupNorm(1, 3),
        conv(device, 3, 2, transposed=True),
    ]
    net = torch.nn.Sequential(*layers, conv(device, 2, 2)).to(device, torch.float64)
    y = net(x)
    assert (y.F.shape, y.C.shape, spnn.GlobalAvgPool()(y).shape) == ((0, 3), (0, 4), (0, 3))
    y.F.sum().backward()
    assert not any(weight.grad.any() for weight in net.parameters())
    none = F.sphashquery(F.sphash(cells(8).to(device)), F.sphash(y.C))
    assert not F.spdevoxelize(y.F, none[None], torch.ones(1, 8, device=device)).any()


def test_refusals_name_their_cause(device):
    x, rows = tensor(cells(), device), torch.full((60,), 7, device=device)
    for message, action in [
        ("padding.*TORCHSPARSE_INTERFACE", lambda: conv(device, 3, padding=1)),
        ("generative.*TORCHSPARSE_INTERFACE", lambda: conv(device, 2, 2, transposed=True, generative=True)),
        ("spatial_range.*TORCHSPARSE_INTERFACE", lambda: SparseTensor(x.F, x.C, spatial_range=(1, 2, 2, 2))),
        ("_caches.*TORCHSPARSE_INTERFACE", lambda: setattr(x, "_caches", None)),
        ("set_conv_mode.*TORCHSPARSE_INTERFACE", lambda: F.set_conv_mode),
        ("GPUHashTable.*TORCHSPARSE_INTERFACE", lambda: torchsparse.backend.GPUHashTable),
        ("SiLU.*TORCHSPARSE_INTERFACE", lambda: spnn.SiLU),
        ("groups", lambda: conv(device, 3, groups=3)),
        ("stride", lambda: conv(device, 3, 0)),
        ("earlier layer", lambda: conv(device, 2, 2, transposed=True)(SparseTensor(x.F, x.C, 2))),
        ("integers", lambda: conv(device, 3)(SparseTensor(x.F, x.C.float()))),
        (r"\[rows, 4\]", lambda: conv(device, 3)(SparseTensor(x.F, x.C[:, :3]))),
        ("rows", lambda: conv(device, 3)(spnn.utils.fapply(x, lambda features: features[1:]))),
        ("row by row", lambda: x + tensor(cells(1), device)),
        ("one of 7 rows", lambda: F.spvoxelize(x.F, rows, rows[:7])),
        ("int32", lambda: F.sphash(x.C.long())),
    ]:
        with torch.no_grad(), pytest.raises((TypeError, ValueError, AttributeError), match=message):
            action()


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 1, 0), (2, 1, 0), (2, 2, 0), (3, 2, 1), (3, 2, 0), (1, 2, 0)]
)
def test_2_1_equals_the_dense_convolution(size, stride, padding, device, interface_2_1):
    x = tensor(cells(100, 3, 0, 7), device, spatial_range=(2, 7, 7, 7))
    layer = conv(device, size, stride, padding)
    y, weight = layer(x), layer.kernel.view(size, size, size, 3, 3)
    weight = weight.permute(4, 3, 2, 1, 0) if size % 2 else weight.permute(4, 3, 0, 1, 2)
    sides = [(size - 1) // 2, size // 2] * 3 if stride == 1 else [padding] * 6
    array = functional.pad(x.dense().movedim(-1, 1), sides)
    active = functional.max_pool3d(array.abs().sum(1), size, stride) > 0
    assert sites_of(y) == (sites_of(x) if stride == 1 else sites(active.nonzero()))
    assert y.spatial_range == active.shape
    expected = functional.conv3d(array, weight, stride=stride).movedim(1, -1)[y.C.long().unbind(1)]
    assert_same_with_gradients(y.F, expected, x.F, layer.kernel)

    rebuilt = SparseTensor(y.F, y.C, y.s)
    x._caches.weights = "a program's own"
    rebuilt._caches = y._caches
    assert rebuilt._caches.weights == "a program's own"
    z = conv(device, size, stride, transposed=True)(rebuilt)
    assert (z.C is x.C, z.spatial_range) == (True, x.spatial_range)


def test_2_1_modes_and_generation(device, interface_2_1):
    x = tensor(torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 4, 0, 0]]).int(), device, stride=2)
    config = F.conv_config.get_default_conv_config()
    down, grow = conv(device, (2, 1, 1), (2, 1, 1), config=config), conv(device, 2, 2, 0, 1, False, True, True, config)
    assert down(x).C[:, 1].tolist() == [0]  # without a spatial_range the last cell is lost
    with pytest.raises(ValueError, match="hashmap"):
        grow(x)
    config.kmap_mode, config.downsample_mode = "hashmap", "minkowski"
    assert down(SparseTensor(x.F, x.C)).C[:, 1].tolist() == [0, 2]
    y, doubled = grow(x), sites(x.C * 2)
    assert sites_of(y) == sorted(moved(site, tap) for site in doubled for tap in offsets([2] * 3))
    assert_same_with_gradients(y.F, convolved(doubled, x.F, sites_of(y), offsets([2] * 3), grow.kernel), x.F)
    total = torchsparse.generative_add(x, SparseTensor(x.F[1:], x.C[1:], 2))
    torch.testing.assert_close(total.F, x.F * x.F.new_tensor([[1], [2], [2]]))


def test_the_switch_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("TORCHSPARSE_INTERFACE", "2.1")
    assert runpy.run_path(_interface.__file__)["IS_2_1"]
    monkeypatch.setenv("TORCHSPARSE_INTERFACE", "3")
    with pytest.raises(ImportError, match="TORCHSPARSE_INTERFACE"):
        runpy.run_path(_interface.__file__)


def test_the_sizes_of_a_layer_can_be_assigned(device):
    x, layer, expected = tensor(cells(40, 3, 0, 6), device), conv(device, 3), conv(device, 3, 2)
    layer.load_state_dict(expected.state_dict())
    layer.kernel_size, layer.stride, layer.dilation, layer.transposed = 3, 2, 1, False
    assert layer.stride == (2, 2, 2)
    torch.testing.assert_close((layer(x).F, layer(x).C), (expected(x).F, expected(x).C))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_2_1_hash_table(size, device, interface_2_1):
    known, asked = cells(300), cells(50, seed=1)
    table = torchsparse.backend.GPUHashTable(torch.zeros(600).long(), torch.zeros(600).int())
    table.insert_coords(known.roll(-1, 1).to(device))
    sizes, strides = (torchsparse.utils.make_tensor((k,) * 3, torch.int32, device) for k in (size, 1))
    found = table.lookup_coords(asked.roll(-1, 1).to(device), sizes, strides, size**3)
    number = {site: row for row, site in enumerate(sites(known), 1)}
    assert found.tolist() == [[number.get(moved(site, tap), 0) for tap in offsets([size] * 3)] for site in sites(asked)]


def test_spdownsample_gives_parents(device):
    from torchsparse.nn.functional.downsample import spdownsample  # the original's file

    coordinates = cells(60, 3, 0, 8) * torch.tensor([1, 2, 2, 2]).int()
    found = spdownsample(coordinates.roll(-1, 1).to(device), 2, 2, 2)
    assert sites(found.roll(1, 1)) == sorted({floored(site, [4] * 3) for site in sites(coordinates)})
