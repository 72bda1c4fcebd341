"""The registered operators: their schemas, fake kernels and derivatives."""

import pytest
import torch

from cases import random_sites
from spconv._native import _C
from spconv.pytorch._ops.operators import ops

pytestmark = pytest.mark.slow

needs_opcheck = pytest.mark.skipif(torch.__version__ < (2, 11), reason="the operators enter graphs from PyTorch 2.11")

KINDS = {"subm": _C.SUBMANIFOLD, "regular": _C.REGULAR, "transposed": _C.TRANSPOSED}


def rulebook_arguments(kind, device):
    sites = random_sites(12, (4, 5), duplicates=3, device=device)
    return sites.indices, sites.shape, sites.batch_size, KINDS[kind], [3, 2], [2, 2], [1, 1], [1, 1], [0, 0], 0


def leaf(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def conv_call(name, kind, device, groups=1):
    """The operator, its differentiable arguments and the others."""
    inverse = kind == "inverse"
    arguments = rulebook_arguments("regular" if inverse else kind, device)
    table, indices, first_row = ops.rulebook(*arguments)
    rows = len(arguments[0]), len(indices)
    layer = table, first_row, *rows, [3, 2] if kind == "subm" else [], inverse, False, False, groups
    x, y = leaf(device, rows[inverse], 2 * groups), leaf(device, rows[not inverse], 3 * groups)
    weight = leaf(device, 3 * groups, 3, 2, 2)
    return {
        "conv": (ops.conv, (x, weight, leaf(device, 3 * groups)), layer),
        "conv_input_gradient": (ops.conv_input_gradient, (y, weight), layer),
        "conv_weight_gradient": (ops.conv_weight_gradient, (x, y), (weight.detach(), *layer)),
    }[name]


every_conv_operator = pytest.mark.parametrize("name", ["conv", "conv_input_gradient", "conv_weight_gradient"])


@needs_opcheck
@pytest.mark.parametrize("kind", KINDS)
def test_rulebook_passes_opcheck(kind, device):
    torch.library.opcheck(ops.rulebook.default, rulebook_arguments(kind, device))


@needs_opcheck
@every_conv_operator
@pytest.mark.parametrize(("kind", "groups"), [("subm", 1), ("inverse", 2)])
def test_conv_passes_opcheck(name, kind, groups, device):
    operator, leaves, others = conv_call(name, kind, device, groups)
    torch.library.opcheck(operator.default, (*leaves, *others))


@every_conv_operator
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", ["subm", "regular", "inverse"])
def test_conv_derivatives(name, kind, groups, device):
    operator, leaves, others = conv_call(name, kind, device, groups)
    assert torch.autograd.gradcheck(lambda *leaves: operator(*leaves, *others), leaves, fast_mode=True)


def other_call(name, device):
    arguments = rulebook_arguments("regular", device)
    table, indices, _ = ops.rulebook(*arguments)
    pool = table, len(arguments[0]), len(indices)
    x, y_grad = leaf(device, pool[1], 3), leaf(device, pool[2], 3)
    y = ops.max_pool(x.detach(), *pool, False)
    return {
        "max_pool": (ops.max_pool, x, (*pool, False)),
        "max_pool_derivative": (ops.max_pool_derivative, y_grad, (x.detach(), y, *pool, True)),
        "avg_pool": (ops.avg_pool, x, (*pool, False)),
        "avg_pool backwards": (ops.avg_pool, y_grad, (*pool, True)),
        "sum_pool": (ops.sum_pool, x, (*pool, False)),
        "dense": (ops.dense, x, (*arguments[:3], True)),
        "dense_gradient": (ops.dense_gradient, leaf(device, 2, 4, 5, 3), (*arguments[:3], False)),
    }[name]


every_other_operator = pytest.mark.parametrize(
    "name", ["max_pool", "max_pool_derivative", "avg_pool", "avg_pool backwards", "sum_pool", "dense", "dense_gradient"]
)


@needs_opcheck
@every_other_operator
def test_pools_and_dense_pass_opcheck(name, device):
    operator, values, others = other_call(name, device)
    torch.library.opcheck(operator.default, (values, *others))


@every_other_operator
def test_pool_and_dense_derivatives(name, device):
    operator, values, others = other_call(name, device)
    assert torch.autograd.gradcheck(lambda values: operator(values, *others), values, fast_mode=True)


def test_misshapen_rulebook_is_refused(device):
    operator, leaves, (table, first_row, *scalars) = conv_call("conv", "subm", device)
    for tensors, cause in [
        ((table[:, :15], first_row), "cannot lead from 15 rows to 15"),
        ((table.long(), first_row), "the table must be as the rulebook operator gave it"),
        ((table, first_row[:4]), "not a submanifold rulebook"),
    ]:
        with pytest.raises(ValueError, match=cause):
            operator(*leaves, *tensors, *scalars)


@every_conv_operator
@pytest.mark.parametrize("kind", ["subm", "inverse"])
def test_a_copy_of_a_table_gives_the_same_bits(name, kind, device):
    """Saved-tensor hooks and compilers may copy it, and the copy does not carry the native rulebook."""
    operator, leaves, others = conv_call(name, kind, device)
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in others]
    assert torch.equal(operator(*leaves, *others), operator(*leaves, *copies))


def test_the_storage_of_indices_is_trusted_only_for_a_snapshot(device):
    arguments = rulebook_arguments("regular", device)
    indices = ops.rulebook(*arguments)[1]
    features, grid = torch.ones(len(indices), 1, device=device), ([2, 3], 2, True)
    assert torch.equal(ops.dense(features, indices, *grid, True), ops.dense(features, indices.clone(), *grid, True))
    indices[:, 1:] = 0  # as a compiler that reuses the buffer would
    assert ops.dense(features, indices, *grid).sum() == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_normalize_is_batch_norm(dtype, device):
    exact = torch.promote_types(dtype, torch.float32)
    x, scale, shift = (leaf(device, *shape).to(t) for shape, t in (((37, 5), dtype), ((5,), exact), ((5,), exact)))
    y, _, moments = ops.normalize(x, scale, shift, 1e-3)
    wide = x.double()
    expected = (wide - wide.mean(0)) / (wide.var(0, unbiased=False) + 1e-3).sqrt() * scale + shift
    upstream = torch.randn_like(y)
    torch.testing.assert_close(y, expected.to(dtype))
    torch.testing.assert_close(moments, torch.stack([wide.mean(0), wide.var(0)]).to(exact))
    actual, expected = (torch.autograd.grad(out, (x, scale, shift), upstream) for out in (y, expected))
    torch.testing.assert_close(actual, expected)
