"""PyTorch's tools that look inside models: they see the features, or say what to do instead."""

import copy
import dataclasses
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import spconv
import spconv.pytorch as sp
from cases import CONVS, LAYERS, assert_same, listed, outcome, paths, random_sites, sparse, taking

close = torch.testing.assert_close


class Tagged(sp.SparseConvTensor):
    """A subclass whose constructor has other arguments."""

    def __init__(self, x, tag):
        super().__init__(x.features, x.indices, x.spatial_shape, x.batch_size)
        self.tag = tag


TENSORS = {
    "2.x": sparse,
    "1.x": lambda sites: sparse(sites, api=spconv),
    "subclass": lambda sites: Tagged(sparse(sites), "tag"),
}


def u_net(device):
    torch.manual_seed(1)
    down = sp.SparseSequential(sp.SparseConv3d(4, 8, 2, 2, indice_key="a"), nn.ReLU())
    return sp.SparseSequential(down, sp.SparseInverseConv3d(8, 4, 2, "a")).to(device)


@pytest.fixture
def one_rank(tmp_path, monkeypatch, device):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "gloo" if device == "cpu" else "nccl"
    distributed.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def with_ddp(model, device, dtype):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def with_fsdp1(model, device, dtype):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    options = {"device_id": torch.zeros(0, device=device).device, "use_orig_params": True}
    options["mixed_precision"] = MixedPrecision(param_dtype=dtype, cast_forward_inputs=True)
    model[0] = FullyShardedDataParallel(model[0], **options)
    return FullyShardedDataParallel(model, **options)


def with_fsdp2(model, device, dtype):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this PyTorch has no public FSDP2")
    mesh = distributed.device_mesh.init_device_mesh(device, (1,))
    for module in *model, model:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype))
    return model


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tensor", TENSORS)
@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(with_ddp, None), *((wrap, dtype) for wrap in (with_fsdp1, with_fsdp2) for dtype in (None, torch.bfloat16))],
)
def test_distributed_wrappers_see_the_features(one_rank, wrap, dtype, tensor, device):
    x = TENSORS[tensor](random_sites(device=device))
    plain, model = u_net(device).to(dtype), wrap(u_net(device), device, dtype)
    expected = plain(x.to(dtype))
    expected.features.float().square().sum().backward()
    for _ in range(2):
        model.zero_grad()
        y = model(x)
        assert type(y) is type(x) and getattr(y, "tag", None) == getattr(x, "tag", None)
        assert_same(y, expected)
        y.features.float().square().sum().backward()
        for actual, wanted in zip(model.parameters(), plain.parameters(), strict=True):
            gradient = actual.grad.full_tensor() if hasattr(actual.grad, "full_tensor") else actual.grad
            close(gradient.flatten(), wanted.grad.float().flatten())


@pytest.mark.parametrize("tensor", TENSORS)
def test_a_walk_over_dataclasses_finds_and_replaces_the_features(tensor):
    """Later releases of FSDP2 know no other way into an object."""
    down, up = u_net("cpu")
    y = down(TENSORS[tensor](random_sites()))
    fields = {field.name: getattr(y, field.name) for field in dataclasses.fields(y)}
    (name,) = (name for name, value in fields.items() if torch.is_tensor(value) and value.requires_grad)
    doubled = dataclasses.replace(y, **{name: 2 * fields[name]})
    assert type(doubled) is type(y) and vars(doubled).keys() == vars(y).keys()
    assert_same(up(doubled), up(y.replace_feature(2 * y.features)))


def add_in_place(x, y):
    x += y


def assign_indices(x, y):
    x.indices = x.indices.flip(0)


CHANGES = {
    "+=": add_in_place,
    "features edited": lambda x, y: x.features.mul_(2),
    "features assigned": lambda x, y: setattr(x, "_features", y.features),
    "indices edited": lambda x, y: x.indices[:, 1:].floor_divide_(2),
    "indices assigned": assign_indices,
    "shape": lambda x, y: setattr(x, "spatial_shape", [9, 9, 9]),
}
BLOCKS = {
    "convolutions": lambda: sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.ReLU(), sp.SubMConv3d(4, 4, 3)),
    "features alone": lambda: sp.SparseSequential(nn.Linear(4, 4), nn.Tanh()),
    "nested": lambda: sp.SparseSequential(checkpoint_wrapper(sp.SubMConv3d(4, 4, 3)), nn.Linear(4, 4)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("block", BLOCKS)
def test_checkpointing_refuses_an_input_that_has_changed(block, change, device):
    block, x = BLOCKS[block]().to(device), sparse(random_sites(device=device))
    if change == "indices edited":
        x = sp.SparseMaxPool3d(1)(x)  # whose indices are made only when read
    y = checkpoint(lambda: block(x), use_reentrant=False)
    CHANGES[change](x, y)
    with pytest.raises(RuntimeError, match=r"checkpointing.* changed"):
        y.features.square().sum().backward()


def test_checkpointing_1x_blocks(device):
    """They edit what they are given. That matters only if it is the checkpoint's own input."""
    layers = [spconv.SubMConv3d(4, 4, 3, indice_key="a"), nn.BatchNorm1d(4), nn.ReLU()]
    block, sites = spconv.SparseSequential(*layers).to(device), random_sites(device=device)
    x = sparse(sites, api=spconv)

    def twice(call):
        return torch.autograd.grad(call(call(x.clone())).features.square().sum(), list(block.parameters()))

    close(twice(lambda x: checkpoint(block, x, use_reentrant=False)), twice(block))
    block = spconv.SparseSequential(layers[1], layers[0])
    with pytest.raises(RuntimeError, match="checkpointing"):
        twice(lambda x: checkpoint(block, x, use_reentrant=False))
    close(twice(lambda x: checkpoint(lambda x: block(x.clone()), x.clone(), use_reentrant=False)), twice(block))


@pytest.mark.parametrize("change", CHANGES)
def test_reentrant_checkpointing_refuses_an_input_that_has_changed(change, device):
    block, x = sp.SubMConv3d(4, 4, 3).to(device), sparse(random_sites(device=device))
    with pytest.warns(UserWarning, match="use_reentrant=False"):
        y = checkpoint(lambda x, bias: block(x).features + bias, x, block.bias, use_reentrant=True)
    CHANGES[change](x, x.replace_feature(y.detach()))
    with pytest.raises(RuntimeError, match=r"checkpointing.* changed"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpointed_block_that_takes_only_the_sites_of_a_tensor(change, reentrant, device):
    block, x = sp.SubMConv3d(4, 4, 3).to(device), sparse(random_sites(device=device))
    features = x.features.clone().requires_grad_()
    expected = torch.autograd.grad(block(x.replace_feature(features)).features.square().sum(), features)[0]
    y = checkpoint(lambda f: block(x.replace_feature(f)).features, features, use_reentrant=reentrant)
    CHANGES[change](x, x.replace_feature(y.detach()))
    if change.startswith(("indices", "shape")):
        with pytest.raises(RuntimeError, match=r"checkpointing.* changed"):
            y.square().sum().backward()
    else:
        y.square().sum().backward()
        close(features.grad, expected)


def test_a_reentrant_1x_block_may_assign_its_features(device):
    block, x = spconv.SubMConv3d(4, 4, 3).to(device), sparse(random_sites(device=device), api=spconv)
    features = x.features.requires_grad_()

    def run(features):
        x.features = features
        return block(x).features

    expected = torch.autograd.grad(run(run(features)).square().sum(), features)[0]
    x.features = checkpoint(run, checkpoint(run, features, use_reentrant=True), use_reentrant=True)
    x.features.square().sum().backward()
    close(features.grad, expected)


@pytest.mark.parametrize("order", [1, 2])
def test_max_pooling_finds_its_winners_from_the_input(order, device):
    pool, x = sp.SparseMaxPool3d(2), sparse(random_sites(device=device))
    features = x.features.requires_grad_()

    def derivative(spoil):
        with torch.autograd.graph.saved_tensors_hooks(spoil, lambda saved: saved):
            y = pool(x).features
            y.data.copy_(spoil(y))
            upstream = torch.ones_like(y, requires_grad=True)
            (gradient,) = torch.autograd.grad(y, features, upstream, create_graph=True)
        return gradient if order == 1 else torch.autograd.grad(gradient.sum(), upstream)[0]

    close(derivative(lambda saved: saved if len(saved) == 150 else saved.bfloat16().float()), derivative(torch.clone))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, offload_wrapper, lambda m: torch.compile(m, backend="eager")])
def test_sequential_sees_through_wrappers(wrap):
    layers, x = [sp.SubMConv3d(4, 4, 3), nn.Linear(4, 4), sp.SparseReLU()], sparse(random_sites())
    wrapped = sp.SparseSequential(*(checkpoint_wrapper(wrap(layer)) for layer in layers))
    assert_same(wrapped(x), sp.SparseSequential(*layers)(x))


def test_assign_leaves_nothing_on_the_meta_device(device):
    def model(**options):
        voxelize = sp.Voxelize([0.25] * 3, [0, 0, 0, 1, 1, 1])
        return sp.SparseSequential(voxelize, sp.SparseConv3d(4, 4, 2, 2, **options), sp.SparseMaxPool3d(2, **options))

    with torch.device("meta"):
        loaded = model(record_voxel_count=True)
    loaded.load_state_dict(model().to(device).state_dict(), assign=True)
    assert not any(tensor.is_meta for tensor in (*loaded.parameters(), *loaded.buffers()))
    assert len(loaded.to(device)(torch.rand(99, 4, device=device)).features) == loaded[2].get_max_num_voxels() == 1


def test_sync_batchnorm_conversion_keeps_a_sparse_norm_sparse():
    model = nn.Sequential(sp.SparseBatchNorm(4), sp.SparseSequential(nn.BatchNorm1d(4), sp.SparseReLU())).eval()
    x = sparse(random_sites())
    converted = sp.modules.SparseSyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).eval()
    assert (type(converted[0]), type(converted[1][0])) == (sp.modules.SparseSyncBatchNorm, nn.SyncBatchNorm)
    close(converted(x).features, model(x).features)
    with pytest.raises(AttributeError, match="SparseSyncBatchNorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model).eval()(x)


@pytest.mark.parametrize("name", [*LAYERS, "norm"])
def test_backward_hooks_get_the_gradients_of_the_features(name, device):
    layer = (sp.SparseBatchNorm if name == "norm" else LAYERS[name])(4).to(device)
    model, x, seen = sp.SparseSequential(layer, nn.ReLU()), sparse(random_sites(device=device)), []
    out, gradient, *_ = outcome(model, x)
    handles = [
        layer.register_full_backward_pre_hook(lambda _, outputs: (3 * outputs[0],)),
        layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs[0], outputs[0].shape))),
        layer.register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],)),
    ]
    close(outcome(model, x)[1], 6 * gradient, rtol=1e-4, atol=1e-4)
    close(seen, [(3 * gradient, out.shape)], rtol=1e-4, atol=1e-4)
    for handle in handles:
        handle.remove()
    close(outcome(model, x)[1], gradient)
    assert not layer._forward_hooks and not layer._forward_pre_hooks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", [name for name in CONVS if name != "inverse"])
def test_flop_counter_and_profile_count_the_pairs(name, dtype, device):
    layer = CONVS[name](8).to(device, dtype)
    x = listed([[0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 1, 3]], [[1.0] * 8] * 3, [4, 4, 4], device=device).to(dtype)
    pairs = {"regular": 4 * (2 + 1 + 1), "transposed": 3 * 8, "pointwise": 3}.get(name, 7)
    flops = 2 * pairs * 8 * 8 // layer.groups
    for path in paths(device):
        with taking(layer, path), FlopCounterMode(display=False) as counter:
            y = sp.SparseSequential(layer, nn.ReLU())(x)
            assert counter.get_total_flops() == flops
            y.features.sum().backward(retain_graph=True)
        assert counter.get_total_flops() == 3 * flops
    with sp.profile(layer) as report:
        layer(x), layer(x)
    assert report.rows[0].flops == 2 * flops and "MFLOP" in str(report)


@pytest.mark.parametrize("api", [sp, spconv], ids=["2.x", "1.x"])
def test_a_saved_tensor_opens_with_weights_only(api, device):
    down = api.SparseSequential(api.SubMConv3d(4, 4, 3, indice_key="s", algo=sp.ConvAlgo.Native))
    down.extend([api.SparseConv3d(4, 4, 2, 2, indice_key="a"), sp.SparseMaxPool3d(1, indice_key="p")]).to(device)
    up, y = (
        api.SparseInverseConv3d(4, 4, 2, "a").to(device),
        down(sparse(random_sites(device=device), api=api)).detach(),
    )
    y.force_algo = sp.ConvAlgo.Native
    torch.save(y, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is type(y)
    assert_same(up(loaded), up(y))


def test_threads_share_an_unpickled_tensor(device):
    down, up = u_net(device).requires_grad_(False)
    y = down(sparse(random_sites(3000, (20, 20, 20), device=device)))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            for result in pool.map(up, [pickle.loads(pickle.dumps(y))] * 4):
                assert_same(result, up(y))


def test_a_relu_in_place_may_follow_a_backward_hook():
    layer, x, seen = sp.SubMConv3d(4, 4, 3), sparse(random_sites()), []
    model = sp.SparseSequential(layer, nn.ReLU(inplace=True))
    gradient = outcome(model, x)[1]
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0]))
    close(outcome(model, x)[1], gradient)
    close(seen, [gradient])


class OnPlainTensors(sp.SparseModule):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")


@needs_script
def test_a_sparse_module_of_plain_layers_can_be_scripted():
    model, x = OnPlainTensors(nn.Linear(4, 4)), torch.randn(3, 4)
    close(torch.jit.script(model)(x), model(x))
    with pytest.raises(RuntimeError, match="cannot compile SubMConv3d"):
        torch.jit.script(OnPlainTensors(sp.SubMConv3d(4, 4, 3)))


@needs_script
def test_scripting_names_the_way_forward():
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.script(nn.Sequential(sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4))))


def test_tools_that_cannot_be_served_name_the_way_forward():
    model, x = sp.SparseSequential(sp.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4)), sparse(random_sites())
    with pytest.raises(AttributeError, match="checkpoint slices"):
        checkpoint_sequential(model, 2, x, use_reentrant=False)

    def loss(features):
        return model[0](x.replace_feature(features)).dense().sum()

    for transformed, argument in (torch.func.grad(loss), x.features), (torch.func.vmap(loss), x.features[None]):
        with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad"):
            transformed(argument)
    assert_same(torch.func.functional_call(model[0], dict(model[0].named_parameters()), x), model[0](x))


def test_gradcheck_passes_a_sparse_argument_through():
    x, layer = sparse(random_sites()).double(), sp.SubMConv3d(4, 2, 3).double()
    arguments = x.features.requires_grad_(), x
    assert torch.autograd.gradcheck(lambda f, x: layer(x.replace_feature(f)).features, arguments, fast_mode=True)


def test_a_checkpointed_block_may_change_an_input_that_it_sets_itself():
    x = sparse(random_sites(), api=spconv).double()
    block, features = spconv.SparseSequential(nn.BatchNorm1d(4), spconv.SubMConv3d(4, 2, 3)).double(), x.features

    def run(features):
        x.features = features
        return block(x).features

    def gradients(y):
        return torch.autograd.grad(y.square().sum(), list(block.parameters()), retain_graph=True)

    expected, y = gradients(run(features)), checkpoint(run, features, use_reentrant=False)
    close(gradients(y), expected)
    x.spatial_shape = [size + 1 for size in x.spatial_shape]
    with pytest.raises(RuntimeError, match="checkpointing"):  # each recomputation is checked afresh
        gradients(y)


def test_a_checkpointed_block_may_compute_the_input_that_it_sets():
    x = sparse(random_sites(), api=spconv).double()
    conv, norm = spconv.SubMConv3d(4, 4, 3).double(), nn.BatchNorm1d(4).double()
    features, indices = x.features, x.indices

    def run(features):
        x.features, x.indices = norm(features), indices.flip(0)
        return conv(x).features

    def gradients(y):
        return torch.autograd.grad(y.square().sum(), [conv.weight, norm.weight])

    close(gradients(checkpoint(run, features, use_reentrant=False)), gradients(run(features)))
    # To a block that only reads it, what another block assigns is a change.
    y = checkpoint(lambda: conv(x).features, use_reentrant=False)
    with pytest.raises(RuntimeError, match="checkpointing"):
        gradients(checkpoint(run, y, use_reentrant=False))


@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
def test_what_converts_a_dataclass_leaves_a_sparse_tensor_whole(make):
    x = make(random_sites())
    batch = dataclasses.make_dataclass("Batch", ["x", "levels"])(x, [x])
    for copied in dataclasses.asdict(batch)["x"], dataclasses.astuple(batch)[1][0]:
        assert type(copied) is type(x)
        close((copied.features, copied.indices), (x.features, x.indices))


def test_a_subclass_that_is_a_dataclass_has_only_its_own_fields():
    @dataclasses.dataclass
    class Wrapped(sp.SparseConvTensor):
        source: sp.SparseConvTensor

        def __post_init__(self):
            x = self.source
            sp.SparseConvTensor.__init__(self, x.features, x.indices, x.spatial_shape, x.batch_size)

    x, layer = sparse(random_sites()), sp.SubMConv3d(4, 2, 3).double()
    close(layer(Wrapped(x.double())).features, layer(x.double()).features)
