"""The fused BatchNorm1d and ReLU, against PyTorch's own in fp64."""

from __future__ import annotations

import copy

import pytest
import torch
from torch import Tensor, nn

from spconv import _C

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# A rounding or two of the result, or for the wide types of a long sum, relative to the largest value.
TOLERANCE = {F16: 2e-3, BF16: 1.6e-2, F32: 2e-5, F64: 1e-12}


def fused(x: Tensor, norm: nn.BatchNorm1d, relu: bool) -> Tensor:
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var
    count = norm.num_batches_tracked if norm.training else None
    return _C.batch_norm(x, *state, count, norm.training or norm.running_mean is None, norm.momentum, norm.eps, relu)


def make_norm(channels: int, device: str, dtype: torch.dtype = F32, **options: bool) -> nn.BatchNorm1d:
    torch.manual_seed(channels)
    norm = nn.BatchNorm1d(channels, eps=1e-3, momentum=0.3, **options)
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name == "running_var" else -1, 1.5)
    return norm.to(device, dtype)


def make_rows(rows: int, channels: int, device: str, dtype: torch.dtype) -> Tensor:
    return (torch.randn(rows, channels, device=device) * 2 + torch.randn(channels, device=device)).to(dtype)


def assert_close(actual: Tensor, expected: Tensor, tolerance: float | None = None, terms: int = 1) -> None:
    """A sum of `terms` random values has the rounding error of its typical size, even where it happens to cancel."""
    bound = (tolerance or TOLERANCE[actual.dtype]) * max(expected.abs().max().item(), terms**0.5)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=bound)


def check(x: Tensor, norm: nn.BatchNorm1d, relu: bool) -> None:
    """Compares the result, the gradient of whatever requires one, and the running statistics."""
    exact_norm, exact_x = copy.deepcopy(norm).double(), x.detach().double().requires_grad_(x.requires_grad)
    y, exact_y = fused(x, norm, relu), exact_norm(exact_x)
    assert y.dtype == x.dtype
    assert_close(y, exact_y.relu() if relu else exact_y)

    upstream = torch.randn_like(y)
    y.backward(upstream)
    # The mask is the result's own, since a value within rounding of zero may fall on either side.
    exact_y.backward(upstream.double() * (y > 0) if relu else upstream.double())
    for tensor, exact in zip([x, *norm.parameters()], [exact_x, *exact_norm.parameters()], strict=True):
        assert (tensor.grad is None) == (exact.grad is None)
        if exact.grad is not None:
            assert tensor.grad.dtype == tensor.dtype
            assert_close(tensor.grad, exact.grad, terms=1 if tensor is x else len(x))
    for buffer, exact in zip(norm.buffers(), exact_norm.buffers(), strict=True):
        assert_close(buffer, exact) if buffer.is_floating_point() else torch.testing.assert_close(buffer, exact)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "parameter_dtype"), [(F16, F32), (BF16, F32), (F32, F32), (F64, F64)])
def test_matches_pytorch(device: str, dtype: torch.dtype, parameter_dtype: torch.dtype, training: bool) -> None:
    for rows, channels in [(3, 8), (700, 1), (333, 5), (257, 70), (5000, 16), (1500, 72), (900, 96), (600, 384)]:
        for relu in (False, True):
            norm = make_norm(channels, device, parameter_dtype).train(training)
            check(make_rows(rows, channels, device, dtype).requires_grad_(), norm, relu)


@pytest.mark.sanitizer
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "channels"), [(F16, 72), (BF16, 3)])
def test_16_bit_parameters(device: str, dtype: torch.dtype, channels: int, training: bool) -> None:
    norm = make_norm(channels, device, dtype).train(training)
    check(make_rows(900, channels, device, dtype).requires_grad_(), norm, True)


@pytest.mark.parametrize(("rows", "channels"), [(2_000_003, 16), (200_001, 64), (50_000, 384), (70, 9000)])
def test_sizes_that_fill_the_gpu(device: str, rows: int, channels: int) -> None:
    if device == "cpu":
        pytest.skip("only the GPU's tiling depends on the size")
    check(make_rows(rows, channels, device, F16).requires_grad_(), make_norm(channels, device), True)


@pytest.mark.parametrize("training", [True, False])
def test_optional_parts(device: str, training: bool) -> None:
    x = make_rows(300, 16, device, F32)
    for options in ({"affine": False}, {"track_running_stats": False}):
        check(x.clone().requires_grad_(), make_norm(16, device, **options).train(training), True)
    check(x.clone().requires_grad_(), make_norm(16, device).requires_grad_(False).train(training), True)
    check(x, make_norm(16, device).train(training), True)


@pytest.mark.parametrize("training", [True, False])
def test_same_bits_again_and_without_gradients(device: str, training: bool) -> None:
    x, norm = make_rows(3000, 32, device, F32).requires_grad_(), make_norm(32, device).train(training)
    upstream = torch.randn_like(x)
    runs = [(y := fused(x, norm, True), *torch.autograd.grad(y, [x, *norm.parameters()], upstream)) for _ in range(2)]
    assert all(map(torch.equal, *runs))
    with torch.inference_mode():
        assert torch.equal(fused(x, norm, True), y)


def test_mean_far_above_the_spread(device: str) -> None:
    norm = make_norm(8, device)
    x = torch.randn(20_000, 8, device=device) + 1000
    x[0] += 30
    norm.momentum = 1.0
    fused(x, norm, False)
    # The square of the mean has an fp32 rounding error of 0.06, so summing squares cannot pass.
    assert_close(norm.running_var, x.double().var(0), 1e-4)


def test_strided_and_unaligned_tensors(device: str) -> None:
    wide = make_rows(100, 17, device, F32)
    for x in (wide[:, 1:], wide.flatten()[1:1601].view(100, 16), wide[:16].t()):
        check(x.detach().requires_grad_(), make_norm(16, device), True)
    x, norm = wide[:, :16].clone().requires_grad_(), make_norm(16, device)
    y = fused(x, norm, True)
    (expanded,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert torch.equal(expanded, torch.autograd.grad(y, x, torch.ones_like(y))[0])


def test_nan_survives_the_relu_and_stays_in_its_place(device: str) -> None:
    x = make_rows(50, 8, device, F32)
    x[7, 2] = torch.nan
    assert torch.equal(fused(x, make_norm(8, device).eval(), True).isnan(), x.isnan())
    assert torch.equal(fused(x, make_norm(8, device), True).isnan(), x.isnan().any(0).expand_as(x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_second_derivatives(device: str, training: bool, affine: bool) -> None:
    norm, x = make_norm(8, device, affine=affine).train(training), make_rows(40, 8, device, F32)
    exact_norm, weights = copy.deepcopy(norm).double(), torch.randn_like(x)

    def derivatives(x: Tensor, y: Tensor, norm: nn.Module) -> tuple[Tensor, ...]:
        inputs = [x, *norm.parameters()]
        first = torch.autograd.grad((y.square() * weights).sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    exact_x = x.double().requires_grad_()
    expected = derivatives(exact_x, exact_norm(exact_x).relu(), exact_norm)
    for actual, exact in zip(derivatives(x.requires_grad_(), fused(x, norm, True), norm), expected, strict=True):
        assert_close(actual, exact)


def test_no_rows(device: str) -> None:
    norm = make_norm(8, device)
    before = norm.running_mean.clone()
    y = fused(torch.empty(0, 8, device=device, requires_grad=True), norm, True)
    y.sum().backward()
    assert y.shape == (0, 8)
    assert not norm.weight.grad.any()
    assert torch.equal(norm.running_mean, before)


def test_errors_are_pytorchs(device: str) -> None:
    norm = make_norm(8, device)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        fused(torch.ones(1, 8, device=device), norm, False)
    with pytest.raises(RuntimeError, match="should contain 16 elements not 8"):
        fused(torch.ones(4, 16, device=device), norm, False)
    with pytest.raises(RuntimeError, match="running_mean must be defined in evaluation mode"):
        _C.batch_norm(torch.ones(4, 8, device=device), None, None, None, None, None, False, 0.1, 1e-5, False)
    if device == "cuda":
        with pytest.raises(RuntimeError, match=r"(?i)cpu"):
            fused(torch.ones(4, 8, device=device), norm.cpu(), False)
